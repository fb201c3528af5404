"""One step of the learner on some pictures, with what is hidden as gaps.

The pictures are coded on the grid's probes, and those codes are carried to each block of cells in turn.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ormf.kernels.compiling import kernel
from ormf.kernels.threads import map_pieces
from ormf.learner.coder import code
from ormf.learner.coding import Coding
from ormf.learner.constraints import FREE
from ormf.learner.model import Model
from ormf.learner.rank.directions import CLEAR, Residual
from ormf.learner.summaries import Summaries, summarise
from ormf.video.background import noise
from ormf.video.background.model import Background
from ormf.video.grid import GAP

_LENIENCE = 1.5  # times a cell's noise level, since what is clearly an object has been left out already
_LEAST_VARIANCE = 0.02  # of a code, so that the gain stays free
_NEW_ATOMS = 2
_FAINTEST = 0.5  # times the atom that noise alone would give, which is less than the levels' floors suggest
_OFF_CENTRE, _QUIET, _LOUD = 0.5, 0.5, 1.5  # in noise levels
_MOST_OFF = 0.01  # the share of the probes that may be
_FEW = 8  # pictures, which say little of a probe
_BLOCK_CELLS, _FEWEST_BLOCKS = 5120, 4
_BAND = 60  # rows whose noise is summed together, in the cache


@kernel
def _batch(pictures: np.ndarray, hidden: np.ndarray, bias: float, first: int, count: int) -> np.ndarray:
    """Some cells of (picture, plane, cell) as a minibatch. Each plane of a cell is a feature."""
    batch, offset = np.empty((len(pictures), 3, count), np.float32), np.float32(bias)
    for i in range(len(pictures)):
        for plane in range(3):
            values, left_out, out = pictures[i, plane, first:], hidden[i, first:], batch[i, plane]
            for j in range(count):
                is_gap = left_out[j] | (values[j] == GAP)
                out[j] = np.float32(np.nan) if is_gap else np.float32(values[j]) + offset
    return batch.reshape(len(pictures), -1)


@dataclass(frozen=True)
class _Cells:
    """Part of the background as the learner's model, and the same part of some pictures as a minibatch."""

    model: Model
    batch: np.ndarray

    @classmethod
    def of(
        cls, background: Background, pictures: np.ndarray, hidden: np.ndarray, block: slice | None
    ) -> _Cells:
        """Without a `block`, the probes."""
        grid, arrays = background.grid, (background.atoms, background.per_noise, pictures, hidden)
        flat = (each.reshape(*each.shape[:-2], -1) if block else grid.probed(each) for each in arrays)
        (atoms, per_noise, pictures, hidden), block = flat, block or slice(0, None)
        levels = np.tile(_LENIENCE / per_noise[block].astype(np.float64), 3)
        atoms = atoms[..., block].astype(np.float64).reshape(len(atoms), -1)
        model = Model.certain(atoms, levels, levels, np.ones(len(levels), bool))
        variances = np.maximum(1 - background.usual**2, _LEAST_VARIANCE)
        batch = _batch(pictures, hidden, grid.bias, block.start, len(levels) // 3)
        return cls(model.with_codes(background.usual, np.diag(variances)), batch)

    def grown(self, codes: np.ndarray, patterns: np.ndarray) -> _Cells:
        """With an atom for each pattern in what `codes` leave."""
        if not patterns.size:
            return self
        residuals = self.batch - codes.astype(np.float32) @ self.model.atoms.astype(np.float32)
        atoms = patterns.T.astype(np.float32) @ (np.fmax(residuals, 0) + np.fmin(residuals, 0))
        return _Cells(self.model.extended(atoms / np.sqrt(len(codes)), np.ones(len(atoms))), self.batch)

    def coded(self) -> Coding:
        return code(self.model, self.batch)

    def fitted(self, coding: Coding, memory: float) -> tuple[np.ndarray, Summaries]:
        """The atoms as (atom, plane, cell), under the codes of other cells, and the summaries."""
        model, counts = self.model, np.full(len(self.model.noise), memory)
        past = Summaries(
            memory,
            model.mean,
            memory * model.covariance,
            counts,
            counts,
            np.zeros_like(model.atoms),
            counts,
            counts,
        )
        summaries = past + summarise(coding.carried_to(model, self.batch))
        atoms = FREE.fit_atoms(model, summaries, None).atoms
        return atoms.astype(np.float32).reshape(len(atoms), 3, -1), summaries


def _patterns(coding: Coding, is_relit: bool) -> np.ndarray:
    """Orthonormal codes of the patterns that recur in the residuals. New light counts however strong it is."""
    if np.count_nonzero(coding.row_weight) < 3:
        return np.empty((len(coding.codes), 0))
    codes, strengths = Residual.of(coding).recurring(is_relit, _NEW_ATOMS, np.random.default_rng(0))
    return np.linalg.qr(codes[:, strengths > CLEAR])[0]


def _noise_sums(
    new: Background,
    pictures: np.ndarray,
    codes: np.ndarray,
    hidden: np.ndarray,
    white: np.ndarray,
    freedom: np.ndarray,
) -> np.ndarray:
    height = new.grid.shape[0]

    def band(first: int) -> np.ndarray:
        top = max(first - noise.PATCH_REACH, 0)
        rows = np.s_[..., top : first + _BAND + noise.PATCH_REACH, :]
        near = np.ascontiguousarray(white[rows])
        sums, left_out = np.zeros_like(near), hidden[rows] | (pictures[:, 0][rows] == GAP)
        for i, picture in enumerate(pictures[rows]):
            noise.add_products(*new.render(codes[i], picture, top), left_out[i], near, freedom[i], sums)
        return sums[:, first - top :][:, :_BAND]

    return np.concatenate(map_pieces(band, range(0, height, _BAND)), axis=1)


def is_settled(background: Background, pictures: np.ndarray, hidden: np.ndarray) -> bool:
    """Whether a step has nothing to learn: the residuals are centred, the size of the noise, and do not recur."""
    coding = _Cells.of(background, pictures, hidden, None).coded()
    residuals = _LENIENCE * np.nan_to_num(coding.z - coding.fit())
    counts = np.count_nonzero(coding.z == coding.z, axis=0)
    means, squares = (each.sum(axis=0) / np.maximum(counts, _FEW) for each in (residuals, residuals**2))
    floors = np.tile(noise.BRIGHTNESS_FLOOR * background.grid.probed(background.per_noise), 3)
    is_quiet = (np.sqrt(squares) + floors < _QUIET) & (counts >= _FEW)
    is_off = (np.abs(means) > _OFF_CENTRE) | (squares > _LOUD**2)
    return max(is_off.mean(), is_quiet.mean()) < _MOST_OFF and not _patterns(coding, False).size


def step(
    old: Background, pictures: np.ndarray, hidden: np.ndarray, is_relit: bool, memory: float, most: int
) -> tuple[Background, np.ndarray]:
    """Learn from pictures with their `hidden` cells left out, and return their new codes too.

    The old background counts as `memory` pictures. The new one has the atoms that stand out from the noise, up
    to `most`, the strongest first.
    """
    grid, probes = old.grid, _Cells.of(old, pictures, hidden, None)
    coding = probes.coded()
    growth = coding.codes, _patterns(coding, is_relit)
    coding = probes.grown(*growth).coded() if growth[1].size else coding

    # Each block has its own prior, which switches off the atoms that are absent from that part of the picture.
    block = min(_BLOCK_CELLS, -(-grid.n_cells // _FEWEST_BLOCKS))

    def fit(first: int) -> tuple[np.ndarray, np.ndarray]:
        cells = _Cells.of(old, pictures, hidden, slice(first, first + block))
        atoms, summaries = cells.grown(*growth).fitted(coding, memory)
        return atoms, summaries.moments / summaries.count

    blocks, (moments, *_) = zip(*map_pieces(fit, range(0, grid.n_cells, block)), strict=True)
    atoms = np.concatenate(blocks, axis=2).reshape(-1, 3, *grid.shape)

    root, count = np.linalg.cholesky(moments).T, memory + len(pictures)
    probed = root @ (grid.probed(atoms) * grid.probed(old.per_noise)).reshape(len(atoms), -1)
    energies, axes = np.linalg.eigh(probed @ probed.T)
    rank = np.clip(np.sum(energies > _FAINTEST**2 * probed.shape[1] / count), 1, most)
    axes = axes[:, ::-1][:, :rank]
    axes = axes * np.where(np.linalg.solve(root.T, coding.codes.sum(axis=0)) @ axes < 0, -1, 1)
    codes = np.ascontiguousarray(coding.codes @ np.linalg.solve(root, axes), np.float32)
    atoms = np.tensordot((axes.T @ root).astype(np.float32), atoms, 1)
    new = Background(grid, atoms, codes.mean(axis=0, dtype=np.float64), old.covariance.copy())

    # A picture that an atom was fitted to shows less than its share of the noise.
    freedom = np.maximum(1 - np.sum(codes**2, axis=1) / np.float32(count), 0)
    sums = _noise_sums(new, pictures, codes, hidden, old.white, freedom)
    new.covariance[:] = noise.blend(old.covariance, memory, sums)
    return new, codes
