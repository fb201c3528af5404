"""All the sweeps of coding under a shared Gram matrix, as one compiled loop.

It works on two samples at a time, which stay in the cache. BLAS would
spend longer on packing its operands than on these products.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ormf.kernels.compiling import kernel, leaf
from ormf.kernels.fused import narrow_row, weigh_row
from ormf.kernels.tiles import add_dots, new_tile

_ZERO, _ONE = np.float32(0), np.float32(1)
_WIDTH, _LANES = 512, 32


class Terms(NamedTuple):
    """Those of `solvers.SharedGram`, the first two `padded`."""

    basis: np.ndarray
    variance: np.ndarray
    gains: np.ndarray
    atom_covariance: np.ndarray
    bias: np.ndarray
    tolerance: float
    sweeps: int
    has_leverage: bool


@kernel
def padded(matrix: np.ndarray) -> np.ndarray:
    """In pieces of `_WIDTH` columns, with zeros up to whole vectors and to a multiple of four rows."""
    height, n_columns = (len(matrix) + 3) // 4 * 4, matrix.shape[1]
    count = (n_columns + _WIDTH - 1) // _WIDTH
    width = ((n_columns + count - 1) // count + _LANES - 1) // _LANES * _LANES
    pieces = new_tile(count * height, width).reshape(count, height, width)
    for k in range(len(matrix)):
        _scatter(matrix[k], pieces, k)
    return pieces


@leaf
def _scatter(row: np.ndarray, pieces: np.ndarray, k: int) -> None:
    for p in range(len(pieces)):
        rest = row[p * pieces.shape[2] :]
        for j in range(min(len(rest), pieces.shape[2])):
            pieces[p, k, j] = rest[j]


@leaf
def _gather(row: np.ndarray, pieces: np.ndarray, k: int) -> None:
    for p in range(len(pieces)):
        rest = row[p * pieces.shape[2] :]
        for j in range(min(len(rest), pieces.shape[2])):
            rest[j] = pieces[p, k, j]


@leaf
def _fit_pair(out: np.ndarray, u: np.ndarray, basis: np.ndarray) -> None:
    """out = u @ basis"""
    first, second = out[0], out[1]
    for k in range(0, len(basis), 4):
        a, b, c, d = basis[k], basis[k + 1], basis[k + 2], basis[k + 3]
        a0, b0, c0, d0 = u[0, k], u[0, k + 1], u[0, k + 2], u[0, k + 3]
        a1, b1, c1, d1 = u[1, k], u[1, k + 1], u[1, k + 2], u[1, k + 3]
        for j in range(len(first)):
            aj, bj, cj, dj = a[j], b[j], c[j], d[j]
            first[j] = (first[j] if k else _ZERO) + a0 * aj + b0 * bj + c0 * cj + d0 * dj
            second[j] = (second[j] if k else _ZERO) + a1 * aj + b1 * bj + c1 * cj + d1 * dj


@kernel
def settle(
    z: np.ndarray,
    u: np.ndarray,
    clip: np.ndarray,
    terms: Terms,
    tail: float,
    limits: tuple[float, float, float, float],
    n_known: int,
    least: float,
) -> tuple[np.ndarray, ...]:
    """Moves `u` and `clip`. Returns the weights, influences, sums and covariances; which samples are done; and
    which are so because they have under the `least` share of their entries, or lack one of high leverage."""
    basis, variance, gains, atom_covariance, bias, tolerance, sweeps, has_leverage = terms
    (count, rank), (n_pieces, depth, width) = u.shape, basis.shape
    weights, influence = np.empty(z.shape, np.float32), np.empty(z.shape, np.float32)
    sums, covariance = np.empty((count, 5), np.float32), np.empty(u.shape, np.float32)
    is_done, lacks = np.zeros(count, np.bool_), np.zeros(count, np.bool_)
    tiles = new_tile(6 * n_pieces, width).reshape(3, n_pieces, 2, width)
    pair_z, pair_weights, pair_fit = tiles[0], tiles[1], tiles[2]
    pair_u, steps, pulled = new_tile(2, depth), new_tile(2, depth), new_tile(2, atom_covariance.shape[1])
    pair_z.fill(np.nan)
    for top in range(0, count, 2):
        height = n_open = min(2, count - top)
        if has_leverage:
            pair_weights.fill(0)
        for row in range(height):
            _scatter(z[top + row], pair_z, row)
        for left in range(sweeps - 1, -1, -1):
            steps.fill(0)
            for row in range(height):
                for k in range(rank):
                    pair_u[row, k] = u[top + row, k]
                for k in range(0 if is_done[top + row] else 5):
                    sums[top + row, k] = 0
            for p in range(n_pieces):
                _fit_pair(pair_fit[p], pair_u, basis[p])
                for row in range(height):
                    i = top + row
                    if not is_done[i]:
                        entries = pair_z[p, row], pair_fit[p, row], pair_weights[p, row], variance[p, 0]
                        weigh_row(entries, clip[i], np.float32(tail), sums[i], has_leverage)
                add_dots(steps, pair_fit[p], basis[p], 2, depth, width)
            _fit_pair(pulled, pair_u, atom_covariance)
            for row in range(height):
                i = top + row
                if is_done[i]:
                    continue
                mean_weight, energy = sums[i, 1] / np.float32(n_known), _ZERO
                for k in range(rank):
                    gradient = steps[row, k] - u[i, k] - mean_weight * (pulled[row, k] + bias[k])
                    covariance[i, k] = _ONE / (_ONE + mean_weight * gains[k])
                    steps[row, k] = gradient * covariance[i, k]
                    energy += steps[row, k] * gradient
                wanted, is_steady = narrow_row(clip[i], sums[i], energy, limits)
                lacks[i] = sums[i, 0] < least * n_known or sums[i, 4] > 0
                is_done[i] = lacks[i] or (is_steady and energy < tolerance)
                if is_done[i] or not left:
                    n_open -= 1
                    _gather(weights[i], pair_weights, row)
                    _gather(influence[i], pair_fit, row)
                else:
                    clip[i] = wanted
                    for k in range(rank):
                        u[i, k] += steps[row, k]
            if not n_open:
                break
    return weights, influence, sums, covariance, is_done, lacks
