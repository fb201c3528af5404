"""One version of the background, and how a frame is compared with it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from threading import get_ident

import numpy as np

from ormf.kernels.compiling import kernel
from ormf.kernels.threads import share_out, thread_count
from ormf.recycling import Recycler
from ormf.video.background import fitting, noise
from ormf.video.grid import Grid, read_only, shrink_frames
from ormf.video.masks import labelling, regions

GROUP = 9
"""Frames that share one reading of the atoms. One more than a power of two, which leaves room for the halo."""

_N_PROBES = 2048
# Neighbouring cells err together, so the probes hold less evidence than their number says.
_PRIOR_WEIGHT = 4.0


@kernel
def _label(
    pictures: np.ndarray,
    backgrounds: np.ndarray,
    white: np.ndarray,
    rules: labelling.Rules,
    limits: regions.Limits,
    scratch: np.ndarray,
    kinds: np.ndarray,
    scores: np.ndarray,
) -> None:
    """One call for many frames, since each return to Python waits for the GIL."""
    evidence, bonds = scratch[0], scratch[1:]
    for i in range(len(pictures)):
        scores[i] = labelling.weigh(pictures[i], backgrounds[i], white, rules, bonds, evidence)
        labelling.bind(pictures[i], backgrounds[i], rules, bonds)
        labelling.settle(evidence, bonds, rules, kinds[i])
        regions.fill_holes(kinds[i], limits.hole)
        regions.classify(pictures[i], backgrounds[i], white, limits, kinds[i])


@dataclass(frozen=True)
class Comparison:
    codes: np.ndarray
    kinds: np.ndarray
    """For each frame and cell, zero or the kind of region that it lies in."""
    scores: np.ndarray
    """Each frame's root mean square residual, in noise levels."""


@dataclass(frozen=True)
class Background:
    grid: Grid
    dictionary: np.ndarray
    """(atom, feature), in the input's units."""
    usual: np.ndarray
    """The mean code."""
    spread: np.ndarray
    """The root mean square of each atom's code: A is the diagonal matrix of their squares."""
    covariance: np.ndarray
    """(7, y, x): the noise of each cell, as `noise.PAIRS` of the working planes, and that of its patch."""

    def arrays(self) -> dict[str, np.ndarray]:
        scale = np.array([self.grid.black, self.grid.level, self.grid.ceiling])
        names = ("dictionary", "usual", "spread", "covariance")
        return {"scale": scale} | {name: getattr(self, name) for name in names}

    @classmethod
    def from_arrays(cls, shape: tuple[int, int, int], arrays: dict[str, np.ndarray]) -> Background:
        grid = Grid(*shape, *arrays["scale"].tolist())
        return cls(grid, arrays["dictionary"], arrays["usual"], arrays["spread"], arrays["covariance"])

    @cached_property
    def atoms(self) -> np.ndarray:
        return self.grid.atoms(self.dictionary)

    @cached_property
    def white(self) -> np.ndarray:
        return noise.whitening(self.covariance, self.plate)

    @cached_property
    def plate(self) -> np.ndarray:
        """The working picture of the usual background."""
        return np.tensordot(self.usual.astype(np.float32), self.atoms, 1) - np.float32(self.grid.bias)

    @property
    def per_noise(self) -> np.ndarray:
        """One over each cell's noise level, in working values."""
        return self.white[6]

    @cached_property
    def probes(self) -> np.ndarray:
        """The cells that codes come from: one from each of equal stretches of the picture."""
        edges = np.linspace(0, self.grid.n_cells, min(_N_PROBES, self.grid.n_cells) + 1).astype(np.int64)
        return np.random.default_rng(0).integers(edges[:-1], edges[1:])

    def probed(self, pictures: np.ndarray) -> np.ndarray:
        """The values at the probes, in place of the last two axes."""
        return pictures.reshape(*pictures.shape[:-2], -1).take(self.probes, axis=-1)

    @cached_property
    def _regression(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """For codes in grey levels, so that float32 holds the sums at any scale of the input."""
        rank, level, per_noise = len(self.usual), self.grid.level, self.probed(self.per_noise)
        atoms = np.zeros((3, -(-rank // 4) * 4, len(self.probes)), np.float32)
        atoms[:, :rank] = (self.probed(self.atoms) * level * per_noise).swapaxes(0, 1)
        stiffness = _PRIOR_WEIGHT / np.maximum(self.spread / level, 1e-3) ** 2
        return self.probes, per_noise, atoms, self.usual / level, stiffness

    def code(self, pictures: np.ndarray) -> np.ndarray:
        codes = np.empty((len(pictures), len(self.usual)), np.float32)
        fitting.fit_codes(pictures, self.grid.bias, *self._regression, codes)
        return codes * np.float32(self.grid.level)

    def render(self, codes: np.ndarray, pictures: np.ndarray) -> np.ndarray:
        """The working pictures of the backgrounds, which also fill the gaps of `pictures`."""
        out = np.empty_like(pictures)
        fitting.render(codes, self.atoms, self.grid.bias, self.grid.ceiling, pictures, out)
        return out

    def compare(
        self, frames: np.ndarray | Sequence[np.ndarray], recycler: Recycler | None = None
    ) -> Comparison:
        """Code and label frames, given as rows or as an array of working pictures."""
        grid, n_frames = self.grid, len(frames)
        codes, scores = np.empty((n_frames, len(self.usual)), np.float32), np.empty(n_frames, np.float32)
        empty = (recycler or Recycler()).empty
        kinds = empty((n_frames, *grid.shape), np.uint8, "kinds")
        atoms, white, _ = self.atoms, self.white, self._regression  # worked out once, not on each thread
        rules = labelling.RULES, regions.Limits.for_cells(grid.n_cells)

        group = min(GROUP, -(-n_frames // thread_count()))

        def work(first: int, last: int) -> None:
            here, thread = slice(first, last), get_ident()
            buffers = empty((2, group, 3, *grid.shape), np.int16, ("pictures", thread))
            scratch = empty((4, *grid.shape), np.float32, ("scratch", thread))
            pictures, backgrounds = buffers[:, : last - first]
            for frame, picture in zip(frames[here], pictures, strict=True):
                if frame.dtype == np.int16:
                    picture[:] = frame
                else:
                    image = read_only(grid.images(frame[None]))
                    shrink_frames(image, grid.cell, grid.gain, grid.bias, picture[None])
            codes[here] = self.code(pictures)
            fitting.render(codes[here], atoms, grid.bias, grid.ceiling, pictures, backgrounds)
            _label(pictures, backgrounds, white, *rules, scratch, kinds[here], scores[here])

        share_out(work, n_frames, group, n_frames * frames[0].size)
        return Comparison(codes, kinds, scores)
