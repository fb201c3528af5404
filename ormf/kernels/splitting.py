"""`reference.split` and the energies as one compiled call, from the input's values and their codes."""

from __future__ import annotations

from typing import Any

import numpy as np

from ormf.kernels.compiling import kernel, leaf
from ormf.kernels.energy import add_row_sums, position_row
from ormf.kernels.fused import least, most, scaling_for, standardise_row
from ormf.kernels.reference import LARGEST, MOST_SQUARE
from ormf.kernels.tiles import copy, fit_pair, new_tile, padded, prefetch

_ZERO, _ONE, _LARGEST, _MOST_SQUARE = map(np.float32, (0, 1, LARGEST, MOST_SQUARE))
_ROWS = 8  # that share a piece of the basis and of the terms while it is in the cache


def padded_terms(
    features: np.ndarray, limits: np.ndarray, noise: np.ndarray, spread: np.ndarray
) -> np.ndarray:
    """Put side by side all that `split` needs of each feature. The `features` are the scales of the energies."""
    with np.errstate(over="ignore"):
        rows = np.vstack([features, limits, noise, noise / noise.max(), 1 / spread], dtype=np.float32)
    return np.asarray(padded(rows))


@leaf
def _split_row(sums: np.ndarray, z: np.ndarray, fit: np.ndarray, terms: np.ndarray) -> bool:
    """The outliers take the place of the fit. Return whether `standardise` has cut an entry short."""
    count = outliers = unexplained = variation = outlier_mass = extreme = _ZERO
    largest = np.int32(0)
    for j in range(len(z)):
        observed, level = z[j] == z[j], fit[j]
        centred = z[j] if observed else _ZERO
        residual = centred - level if observed else _ZERO
        scale = _ONE + most(-terms[4, j] * level, terms[5, j] * level)
        is_regular = (residual >= -scale * terms[6, j]) & (residual <= scale * terms[7, j])
        regular, is_outlier = (residual if is_regular else _ZERO), (_ZERO if is_regular else _ONE)
        fit[j] = (residual - regular) * terms[8, j]
        count += _ONE if observed else _ZERO
        outliers += is_outlier
        size = np.float32(abs(regular)).view(np.int32)  # sizes sort as their bits do
        largest = np.int32(max(largest, size))
        unexplained += least((regular * terms[10, j]) ** 2, _MOST_SQUARE)
        variation += least(((centred if is_regular else _ZERO) * terms[10, j]) ** 2, _MOST_SQUARE)
        outlier_mass += abs(residual - regular) * terms[9, j]
        extreme += _ONE if abs(centred) >= _LARGEST else _ZERO
    sums[0], sums[1] = sums[0] + count, sums[1] + outliers
    sums[3] = max(sums[3], np.int32(largest).view(np.float32))
    sums[4], sums[5], sums[6] = sums[4] + unexplained, sums[5] + variation, sums[6] + outlier_mass
    return bool(extreme > 0)


@leaf
def _split_piece(
    i: int, at: int, values: np.ndarray, z: np.ndarray, fit: np.ndarray, given: Any, out: Any
) -> None:
    """Of sample i, from feature `at` on. `z` is spare room."""
    (terms, centre, noise, scaling, per_unit), (outliers, sums, energies, positions) = given, out
    standardise_row(z, values, scaling, at)
    z[len(values) :].fill(np.nan)
    add_row_sums(energies[i], z, fit, terms)
    if len(positions):
        position_row(positions[i, at : at + len(values)], z, fit, terms)
    is_cut_short = _split_row(sums[i], z, fit, terms)
    copy(outliers[i, at:], fit)
    for j in range(len(values) if is_cut_short else 0):
        if abs(z[j]) >= _LARGEST:
            rest = values[j] - centre[at + j] - z[j] * noise[at + j]
            outliers[i, at + j] += rest
            sums[i, 6] += abs(rest) * per_unit
    infinite = mass = 0.0
    for j in range(len(values)):
        size = abs(np.float64(values[j]))
        infinite += 1.0 if size == np.inf else 0.0
        mass += size if size < np.inf else 0.0
    sums[i, 2], sums[i, 7] = sums[i, 2] + infinite, sums[i, 7] + mass * per_unit


@leaf
def _split_all(
    batch: np.ndarray, u: np.ndarray, basis: np.ndarray, terms: np.ndarray, given: Any, tiles: Any, out: Any
) -> None:
    (n_pieces, _, width), (pair_u, fits, z) = basis.shape, tiles
    for first in range(0, len(batch), _ROWS):
        for p in range(n_pieces):
            at = p * width
            for top in range(first, min(first + _ROWS, len(batch)), 2):
                n_rows = min(2, len(batch) - top)
                for row in range(n_rows):
                    copy(pair_u[row], u[top + row])
                fit_pair(fits[0], fits[1], pair_u, basis[p])
                for i in range(top, top + n_rows):
                    prefetch(batch[i, at + width : at + 2 * width])
                    _split_piece(i, at, batch[i, at : at + width], z, fits[i - top], (terms[p], *given), out)


@kernel
def split(
    batch: np.ndarray,
    centre: np.ndarray,
    noise: np.ndarray,
    u: np.ndarray,
    basis: np.ndarray,
    terms: np.ndarray,
    outliers: np.ndarray,
    has_positions: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fill in the outliers, and return the sums of `reference.split`, those of the energies, and the positions.

    The fit is `u @ basis`, which is `padded`. The `terms` are those of `padded_terms`."""
    (count, n_features), (_, depth, width) = batch.shape, basis.shape
    sums, energies = np.zeros((count, 8)), np.zeros((count, 3), np.float32)
    positions = np.empty((count if has_positions else 0, n_features), np.float32)
    tiles = new_tile(2, depth), new_tile(2, width), new_tile(1, width)[0]
    _split_all(
        batch,
        u,
        basis,
        terms,
        (centre, noise, scaling_for(centre, noise), 1 / noise.max()),
        tiles,
        (outliers, sums, energies, positions),
    )
    return sums, energies, positions
