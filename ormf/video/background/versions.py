"""The dictionary as it is stored: at the frame's resolution, no finer than the input, and only when it is needed.

Masks always come from the newest background. Its codes are translated into those of the last version, which
is replaced once it can no longer show that background to within the noise.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ormf.video.background.learning import Scene, State
from ormf.video.background.model import Background
from ormf.video.grid import STEPS, Grid, rounded

OUTLIER_CUTOFF = 4.0
"""The residual, in noise levels, at which a value outside the mask is an outlier."""

_QUIET = 3 * STEPS  # the noise level from which rounding is in proportion to the noise
# A version's root mean square error, in noise levels, and the share of cells in which it is an outlier's.
_CLOSE, _ROUGH = (0.4, 1e-4), (2.0, 5e-3)


@dataclass(frozen=True)
class Version:
    """A stored dictionary. Its values are small multiples of a power of two, and its atoms are about 1 long."""

    grid: Grid
    cells: np.ndarray
    """(atom, 3, y, x): the mean of each atom in each cell."""
    pixels: np.ndarray
    """(atom, y, value): what the first few atoms have besides."""
    scales: np.ndarray
    """(atom,): the power of two by which each atom's working values were multiplied."""

    @classmethod
    def of(cls, scene: Scene, rank: int, is_plain: bool) -> Version:
        """Make a version with `rank` atoms or more. A plain version is only the usual background."""
        background, texture = scene.background, scene.detail.texture
        grid, atoms = background.grid, _wanted(background, is_plain)
        least = STEPS / 2 if grid.is_8_bit else 1
        # Leaves and water hold most of the bytes, and there the step may grow with the noise.
        steps = least * np.exp2(np.floor(-np.log2(background.inverse_noise * _QUIET).clip(max=0)))
        cells = np.zeros((max(rank, len(atoms)), *atoms.shape[1:]), np.float32)
        cells[: len(atoms)], pixels = rounded(atoms, steps), rounded(texture, least)[None][: len(texture)]
        squares = (
            np.einsum("kpyx,kpyx->k", cells, cells, dtype=np.float64)
            * grid.cell**2
            * min(grid.channels, 3)
            / 3
        )
        squares[0] += np.einsum("kyj,kyj->", pixels, pixels, dtype=np.float64)
        scales = np.exp2(-np.rint(np.log2(np.maximum(squares, 1)) / 2)).astype(np.float32)
        pixels = pixels.reshape(-1, grid.height, texture.shape[1])
        return cls.from_arrays(
            grid, {"version_cells": cells, "version_pixels": pixels, "version_scales": scales}
        )

    def arrays(self) -> State:
        cells, pixels = (_scaled(each, 1 / self.scales) for each in (self.cells, self.pixels))
        return {"version_cells": cells, "version_pixels": pixels, "version_scales": self.scales}

    @classmethod
    def from_arrays(cls, grid: Grid, state: State) -> Version:
        scales = state["version_scales"]
        return cls(
            grid, _scaled(state["version_cells"], scales), _scaled(state["version_pixels"], scales), scales
        )

    @cached_property
    def lines(self) -> np.ndarray:
        """The atoms as (atom, row of cells, value)."""
        return self.grid.lines(self.cells)

    def dictionary(self) -> np.ndarray:
        """Return the atoms at the frame's resolution, as (atom, feature)."""
        atoms = self.lines.repeat(self.grid.cell, axis=1)[:, : self.grid.height]
        atoms[: len(self.pixels)] += self.pixels
        return atoms.reshape(len(atoms), -1)

    def background(self, code: np.ndarray) -> np.ndarray:
        """Return the (y, x, channel) background at a code."""
        grid = self.grid
        image = np.tensordot(code, self.lines, 1).repeat(grid.cell, axis=0)[: grid.height]
        image += np.tensordot(code[: len(self.pixels)], self.pixels, 1)
        return image.reshape(grid.height, grid.width, grid.channels)

    def translation(self, background: Background) -> np.ndarray:
        """Return the matrix that takes codes of `background` to the nearest of this version."""
        grid = background.grid
        ours, theirs = (
            (grid.probed(atoms) * grid.probed(background.inverse_noise).astype(np.float64)).reshape(
                len(atoms), -1
            )
            for atoms in (self.cells, background.atoms)
        )
        return np.linalg.lstsq(ours.T, theirs.T, 1e-4)[0].T / grid.gain

    def represents(self, background: Background, codes: np.ndarray, is_plain: bool) -> bool:
        """Tell whether this version can stand for `background` in frames with such (frame, atom) codes."""
        if is_plain:
            background, codes = (
                replace(background, atoms=_wanted(background, True), mean_code=np.ones(1)),
                np.ones((1, 1)),
            )
        directions = np.asarray(np.linalg.qr(codes / np.sqrt(len(codes)), "r"))
        errors = np.tensordot(directions.astype(np.float32), background.atoms, 1)
        errors -= np.tensordot(
            (directions @ self.translation(background) * background.grid.gain).astype(np.float32),
            self.cells,
            1,
        )
        squares = np.einsum("kpyx,kpyx->yx", errors, errors) / 3 * background.inverse_noise**2
        most_error, most_wrong = _ROUGH if is_plain else _CLOSE
        return bool(squares.mean() <= most_error**2 and np.mean(squares > OUTLIER_CUTOFF**2) <= most_wrong)


def _scaled(atoms: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return np.asarray((atoms.T * scales[: len(atoms)]).T, order="C")


def _wanted(background: Background, is_plain: bool) -> np.ndarray:
    return (background.plate + np.float32(background.grid.bias))[None] if is_plain else background.atoms
