"""One step of learning from some pictures, with their foreground as gaps.

The learner's coder fits the pictures on the grid's probes, and its test for recurring residuals proposes atoms.
With the codes known, each cell's atoms are a small ridge regression, and its noise is what that leaves.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ormf.kernels.compiling import kernel
from ormf.kernels.threads import map_pieces
from ormf.kernels.tiles import combine
from ormf.learner.coder import code
from ormf.learner.coding import Coding
from ormf.learner.directions import CLEAR, Residual
from ormf.learner.model import Model
from ormf.video.background import fitting, noise
from ormf.video.background.model import Background
from ormf.video.grid import GAP, rounded
from ormf.video.masks.windows import cut_out

_NOISE_INFLATION = (
    1.5  # times a cell's noise level, since what is clearly an object has been left out already
)
_CLIP, TAIL = (
    2.5,
    np.float32(2.5),
)  # a residual's influence is capped at so many levels, and 0 at so many caps
_LEAST_VARIANCE = 0.02  # of a code, so that the gain stays free
_NEW_ATOMS = 2
_FAINTEST = 0.5  # times the atom that noise alone would give, which is less than the levels' floors suggest
_OFF_CENTRE, _QUIET, _LOUD = 0.5, 0.5, 1.5  # in noise levels
_MOST_OFF = 0.01  # the share of the probes that may be off centre, quiet or loud
_FEW = 8  # pictures, which say little of a probe
_BLOCK_CELLS, _FEWEST_BLOCKS = 5120, 4
_STRIP = 512  # cells whose sums stay in the first-level cache
_BAND = 32  # rows whose noise is summed together, in the second-level cache

_ZERO, _ONE = np.float32(0), np.float32(1)


def _code_variances(mean_code: np.ndarray) -> np.ndarray:
    return np.maximum(1 - mean_code**2, _LEAST_VARIANCE)


def _code_probes(background: Background, pictures: np.ndarray, excluded: np.ndarray) -> Coding:
    """Code (picture, 3, y, x) with the learner, to which each plane of each probe is a feature."""
    grid, values = background.grid, background.grid.probed(pictures)
    batch = np.where(grid.probed(excluded)[:, None] | (values == GAP), np.nan, values + np.float32(grid.bias))
    levels = np.tile(_NOISE_INFLATION / grid.probed(background.inverse_noise).astype(np.float64), 3)
    atoms = grid.probed(background.atoms).astype(np.float64).reshape(-1, len(levels))
    model = Model.certain(atoms, levels, levels, np.ones(len(levels), bool))
    prior = background.mean_code, np.diag(_code_variances(background.mean_code))
    return code(model.with_codes(*prior), batch.reshape(len(pictures), -1))


def _recurring_patterns(coding: Coding) -> np.ndarray:
    """Return the orthonormal (picture, pattern) codes of what recurs in the residuals."""
    if np.count_nonzero(coding.row_weight) < 3:
        return np.empty((len(coding.codes), 0))
    codes, strengths = Residual.of(coding).recurring(False, _NEW_ATOMS, np.random.default_rng(0))
    return np.linalg.qr(codes[:, strengths > CLEAR])[0]


@kernel
def residual_sums(
    pictures: np.ndarray,
    excluded: np.ndarray,
    bias: np.float32,
    atoms: np.ndarray,
    inverse_noise: np.ndarray,
    codes: np.ndarray,
    clips: np.ndarray,
    factors: np.ndarray,
    first: int,
    out: np.ndarray,
) -> None:
    """Sum each picture's robust residuals times its `factors`, and its weights times the last, from cell `first`.

    `pictures` is (picture, 3, cell), `atoms` is (atom, 3 · cell), and `out` is (factor, 3, some cells) of zeros.
    """
    influences, weights = np.empty(_STRIP, np.float32), np.empty(_STRIP, np.float32)
    for plane in range(3):
        for at in range(0, out.shape[2], _STRIP):
            count, cell = min(_STRIP, out.shape[2] - at), first + at
            scales = inverse_noise[cell:]
            for i in range(len(pictures)):
                values, left_out, clip = pictures[i, plane, cell:], excluded[i, cell:], clips[i]
                combine(influences[:count], -bias, codes[i], atoms, plane * len(inverse_noise) + cell)
                for j in range(count):
                    residual = np.float32(values[j]) - influences[j]
                    size = abs(residual) * scales[j] / clip
                    weight = max(min(_ONE, TAIL - size), _ZERO) / max(size, _ONE)
                    weights[j] = _ZERO if left_out[j] | (values[j] == GAP) else weight
                    influences[j] = weights[j] * residual
                for k in range(len(out)):
                    sums, terms = out[k, plane, at:], influences if k < len(out) - 1 else weights
                    for j in range(count):
                        sums[j] += factors[i, k] * terms[j]


class _Regression:
    """The cells of some pictures, against a background at given codes."""

    def __init__(
        self, background: Background, pictures: np.ndarray, excluded: np.ndarray, codes: np.ndarray
    ) -> None:
        n_cells, self.shape = background.grid.n_cells, background.atoms.shape[1:]
        self.atoms, self.inverse_noise = (
            background.atoms.reshape(-1, 3, n_cells),
            background.inverse_noise.ravel(),
        )
        flat = (
            pictures.reshape(-1, 3, n_cells),
            excluded.reshape(-1, n_cells),
            np.float32(background.grid.bias),
        )
        self._inputs = (
            *flat,
            self.atoms.reshape(len(self.atoms), -1),
            self.inverse_noise,
            codes.astype(np.float32),
        )
        self.blocks = range(0, n_cells, min(_BLOCK_CELLS, -(-n_cells // _FEWEST_BLOCKS)))

    def sums(self, first: int, clips: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """Return `residual_sums` for the block that begins at cell `first`."""
        out = np.zeros((factors.shape[1], 3, min(self.blocks.step, self.blocks.stop - first)), np.float32)
        residual_sums(*self._inputs, clips.astype(np.float32), factors.astype(np.float32), first, out)
        return out

    def each_block(self, work: Callable[[int], np.ndarray]) -> np.ndarray:
        """Join each block's (atom, 3, cell) into (atom, 3, y, x)."""
        return np.concatenate(map_pieces(work, self.blocks), axis=2).reshape(-1, *self.shape)


def _grown(old: Background, cells: _Regression, patterns: np.ndarray) -> Background:
    """Add an atom for each of the (picture, pattern) codes, from all that the old atoms leave."""
    count = len(patterns)
    factors = np.c_[patterns / np.sqrt(count), np.zeros(count)]
    return old.with_atoms(
        cells.each_block(lambda first: cells.sums(first, np.full(count, np.inf), factors)[:-1])
    )


def _refitted(cells: _Regression, coding: Coding, moments: np.ndarray, memory: float) -> np.ndarray:
    """Take a Newton step for the atoms. `moments` are the codes' mean second moments, the past's included.

    Each block's atoms have their own second moments as a prior, which switches off those that are absent from
    that part of the picture. A cell's Gram matrix is taken to be `moments` times the cell's weight.
    """
    root, weights = np.linalg.cholesky(moments).T, coding.row_weight
    factors = np.c_[coding.codes @ np.linalg.inv(root) * weights[:, None], weights]
    clips = _CLIP * _NOISE_INFLATION / np.sqrt(np.maximum(weights, 1e-30))

    def fit(first: int) -> np.ndarray:
        here, sums = slice(first, first + cells.blocks.step), cells.sums(first, clips, factors)
        atoms = root.astype(np.float32) @ cells.atoms[..., here].reshape(len(root), -1)
        sums, per_level = (
            sums.reshape(len(sums), -1),
            np.tile(cells.inverse_noise[here] / np.float32(_NOISE_INFLATION), 3),
        )
        counts = sums[-1] + np.float32(memory)
        scaled = atoms * (per_level * np.sqrt(counts / counts.sum()))
        variances, axes = np.linalg.eigh(scaled @ scaled.T.astype(np.float64))
        precisions = (1 / np.maximum(variances, 1e-6)).astype(np.float32)[:, None]
        axes = axes.astype(np.float32)
        return (axes @ (axes.T @ (atoms * counts + sums[:-1]) / (counts + precisions))).reshape(
            len(root), 3, -1
        )

    return cells.each_block(fit)


@kernel
def _band_products(
    pictures: np.ndarray,
    excluded: np.ndarray,
    codes: np.ndarray,
    atoms: np.ndarray,
    bias: float,
    ceiling: float,
    whitening: np.ndarray,
    freedom: np.ndarray,
    top: int,
    bottom: int,
) -> np.ndarray:
    """Sum `noise.add_products` over (picture, 3, y, x), in rows `top:bottom`."""
    box, size = (top, 0, bottom, pictures.shape[3]), (bottom - top) * pictures.shape[3]
    near, memory = cut_out(whitening, box, np.empty(8 * size, np.float32)), np.empty(3 * size, np.int16)
    sums, expected = np.zeros(near.shape, np.float32), np.empty(near[:3].shape, np.int16)
    left_out = np.empty(near.shape[1:], np.bool_)
    for i in range(len(pictures)):
        picture = cut_out(pictures[i], box, memory)
        for y in range(bottom - top):
            for x in range(left_out.shape[1]):
                left_out[y, x] = excluded[i, top + y, x] | (picture[0, y, x] == GAP)
        fitting.render(codes[i], atoms, bias, ceiling, (top, 0), picture, expected)
        noise.add_products(picture, expected, left_out, near, freedom[i], sums)
    return sums


def _noise_sums(
    new: Background,
    pictures: np.ndarray,
    codes: np.ndarray,
    excluded: np.ndarray,
    whitening: np.ndarray,
    freedom: np.ndarray,
) -> np.ndarray:
    """Return the (8, y, x) sums of `noise.add_products` under the new background, a band of rows at a time."""
    grid, height = new.grid, new.grid.shape[0]

    def band(first: int) -> np.ndarray:
        top, bottom = max(first - noise.PATCH_REACH, 0), min(first + _BAND + noise.PATCH_REACH, height)
        sums = _band_products(
            pictures, excluded, codes, new.atoms, grid.bias, grid.ceiling, whitening, freedom, top, bottom
        )
        return np.asarray(sums[:, first - top :][:, :_BAND])

    return np.concatenate(map_pieces(band, range(0, height, _BAND)), axis=1)


def is_settled(background: Background, pictures: np.ndarray, excluded: np.ndarray) -> bool:
    """Tell whether a step has nothing to learn: the residuals are centred, the size of the noise, and do not recur."""
    coding = _code_probes(background, pictures, excluded)
    residuals = _NOISE_INFLATION * np.nan_to_num(coding.z - coding.fit())
    counts = np.count_nonzero(coding.z == coding.z, axis=0)
    means, squares = (each.sum(axis=0) / np.maximum(counts, _FEW) for each in (residuals, residuals**2))
    floors = np.tile(noise.BRIGHTNESS_FLOOR * background.grid.probed(background.inverse_noise), 3)
    is_quiet = (np.sqrt(squares) + floors < _QUIET) & (counts >= _FEW)
    is_off = (np.abs(means) > _OFF_CENTRE) | (squares > _LOUD**2)
    return max(is_off.mean(), is_quiet.mean()) < _MOST_OFF and not _recurring_patterns(coding).size


def step(
    old: Background, pictures: np.ndarray, excluded: np.ndarray, memory: float, most: int
) -> tuple[Background, np.ndarray]:
    """Learn from pictures with their `excluded` cells left out, and return their new codes too.

    The old background counts as `memory` pictures. The new one has the atoms that stand out from the noise, up
    to `most`, the strongest first.
    """
    grid, grown, coding = old.grid, old, _code_probes(old, pictures, excluded)
    if (patterns := _recurring_patterns(coding)).size:
        grown = _grown(old, _Regression(old, pictures, excluded, coding.codes), patterns)
        coding = _code_probes(grown, pictures, excluded)
    past = np.diag(_code_variances(grown.mean_code)) + np.outer(grown.mean_code, grown.mean_code)
    moments = memory * past + (coding.codes.T * coding.row_weight) @ coding.codes
    moments /= memory + coding.row_weight.sum()
    atoms = _refitted(_Regression(grown, pictures, excluded, coding.codes), coding, moments, memory)

    root, count = np.linalg.cholesky(moments).T, memory + len(pictures)
    probed = (grid.probed(atoms) * grid.probed(old.inverse_noise).astype(np.float64)).reshape(len(atoms), -1)
    energies, axes = np.linalg.eigh(probed @ probed.T)
    rank = np.clip(np.sum(energies > _FAINTEST**2 * probed.shape[1] / count), 1, most)
    axes = axes[:, ::-1][:, :rank]
    axes = axes * np.where(np.linalg.solve(root.T, coding.codes.sum(axis=0)) @ axes < 0, -1, 1)
    codes = np.ascontiguousarray(coding.codes @ np.linalg.solve(root, axes), np.float32)
    atoms = np.tensordot(axes.T.astype(np.float32), atoms, 1)
    new = Background(
        grid, rounded(atoms, grid.finest_step), codes.mean(axis=0, dtype=np.float64), old.noise_root
    )

    # A picture that an atom was fitted to shows less than its share of the noise.
    freedom = np.maximum(1 - np.sum(codes**2, axis=1) / np.float32(count), 0)
    sums = _noise_sums(new, pictures, codes, excluded, old.whitening, freedom)
    covariance = noise.blend(noise.covariance_of(old.noise_root), memory, sums)
    return replace(new, noise_root=noise.root_of(covariance)), codes
