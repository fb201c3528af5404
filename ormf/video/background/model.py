"""The background of a segment, on the working grid: a few atoms, and the noise of each cell."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from ormf.video.background import fitting, noise
from ormf.video.grid import STEPS, Grid, rounded

_DISTRICT = 0.2  # of the picture's size
RESTLESS, GREY_RESTLESS = 10 * STEPS, 14 * STEPS
"""The noise level above which scenery is taken to move, as leaves and water do. Grey values match others by
chance more often than colours do, so their test begins later."""


@dataclass(frozen=True)
class Background:
    """A low-rank model of a scene's working pictures, with the noise of each cell."""

    grid: Grid
    atoms: np.ndarray
    """(atom, 3, y, x), scaled so that codes have a mean square of one. Their sum, less `bias`, is a picture."""
    mean_code: np.ndarray
    noise_root: np.ndarray
    """(7, y, x): the noise of each cell and of its patch, as `noise.root_of` gives it."""

    def arrays(self) -> dict[str, np.ndarray]:
        scale = np.array([self.grid.black, self.grid.level, self.grid.ceiling])
        return {"scale": scale, "atoms": self.atoms, "usual": self.mean_code, "noise_root": self.noise_root}

    @classmethod
    def from_arrays(cls, shape: tuple[int, int, int], arrays: dict[str, np.ndarray]) -> Background:
        grid = Grid(*shape, *arrays["scale"].tolist())
        return cls(grid, arrays["atoms"], arrays["usual"], arrays["noise_root"])

    def with_atoms(self, atoms: np.ndarray) -> Background:
        """Append (atom, 3, y, x), with mean codes of 0."""
        joined = np.concatenate([self.atoms, rounded(atoms, self.grid.finest_step)], dtype=np.float32)
        return replace(self, atoms=joined, mean_code=np.pad(self.mean_code, (0, len(atoms))))

    @cached_property
    def whitening(self) -> np.ndarray:
        """The (8, y, x) planes of `noise.whitening_planes`."""
        return noise.whitening_planes(noise.covariance_of(self.noise_root), self.plate)

    @cached_property
    def plate(self) -> np.ndarray:
        """The clean plate: the (3, y, x) picture of the background at its mean code."""
        return np.tensordot(self.mean_code.astype(np.float32), self.atoms, 1) - np.float32(self.grid.bias)

    @cached_property
    def is_grey(self) -> bool:
        return bool(np.ptp(self.grid.probed(self.plate), axis=0).mean() < STEPS / 2)

    @property
    def inverse_noise(self) -> np.ndarray:
        """The (y, x) reciprocal of each cell's noise level, in working values."""
        return self.whitening[6]

    @cached_property
    def is_restless(self) -> np.ndarray:
        """Whether the scenery moves all around each (y, x) cell. Someone who lingers raises only a patch of noise."""
        side = self.grid.length(_DISTRICT) | 1
        return cv2.blur(1 / self.inverse_noise, (side, side)) > (GREY_RESTLESS if self.is_grey else RESTLESS)

    @cached_property
    def regression(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The arguments of `fitting.fit_codes` that depend only on the background."""
        grid, rank = self.grid, len(self.mean_code)
        inverse_noise = grid.probed(self.inverse_noise)
        atoms = np.zeros((3, -(-rank // 4) * 4, len(inverse_noise)), np.float32)
        atoms[:, :rank] = (grid.probed(self.atoms) * inverse_noise).swapaxes(0, 1)
        return grid.probes, inverse_noise, atoms, self.mean_code

    def code(self, pictures: np.ndarray) -> np.ndarray:
        """Return the (picture, atom) codes of (picture, 3, y, x)."""
        codes = np.empty((len(pictures), len(self.mean_code)), np.float32)
        fitting.fit_codes(pictures, self.grid.bias, *self.regression, codes)
        return codes

    def render(self, code: np.ndarray, picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a (3, y, x) picture with the background in its gaps, and that background."""
        filled, out, grid = picture.copy(), np.empty(picture.shape, np.int16), self.grid
        fitting.render(code.astype(np.float32), self.atoms, grid.bias, grid.ceiling, (0, 0), filled, out)
        return filled, out
