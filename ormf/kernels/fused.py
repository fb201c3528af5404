"""The kernels of `reference`, compiled so that each is one pass with no temporary array.

They are serial, and release the GIL. The products with the dictionary between them are BLAS's.
"""

from __future__ import annotations

import numpy as np

from ormf.kernels.compiling import kernel, leaf
from ormf.kernels.reference import HIGH_LEVERAGE, LARGEST, LEAST_FREEDOM
from ormf.kernels.tiles import new_tile

_ZERO, _ONE, _TINY = np.float32(0), np.float32(1), np.float32(1e-30)
_LARGEST, _LEAST_FREEDOM, _HIGH_LEVERAGE = map(np.float32, (LARGEST, LEAST_FREEDOM, HIGH_LEVERAGE))
_STEPS = np.float32(2**30)  # a maximum vectorises only over integers
_LANES = 64


@leaf
def least(a: np.float32, b: np.float32) -> np.float32:
    return a if a < b else b


@leaf
def most(a: np.float32, b: np.float32) -> np.float32:
    return a if a > b else b


@kernel
def scaling_for(centre: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """The centre and one over the noise, as two rows that each begin on a cache line."""
    scaling = new_tile(2, (len(noise) + 7) // 8 * 16).view(np.float64)
    for j in range(len(noise)):
        scaling[0, j], scaling[1, j] = centre[j], 1 / noise[j]
    return scaling


@leaf
def standardise_row(z: np.ndarray, values: np.ndarray, scaling: np.ndarray, first: int) -> None:
    """The values are those of the features from the `first` on."""
    centre, per_noise = scaling[0, first:], scaling[1, first:]
    for j in range(len(values)):
        size = np.float32((values[j] - centre[j]) * per_noise[j])
        size = -_LARGEST if size < -_LARGEST else _LARGEST if size > _LARGEST else size  # which keeps NaN
        z[j] = size if abs(values[j]) < np.float32(np.inf) else np.float32(np.nan)


@kernel
def standardise(batch: np.ndarray, centre: np.ndarray, noise: np.ndarray) -> np.ndarray:
    z, scaling = np.empty(batch.shape, np.float32), scaling_for(centre, noise)
    for i in range(len(batch)):
        standardise_row(z[i], batch[i], scaling, 0)
    return z


@leaf
def _weigh_row(
    z: np.ndarray,
    fit: np.ndarray,
    weights: np.ndarray,
    variance: np.ndarray,
    limit: np.float32,
    end: np.float32,
    sums: np.ndarray,
    has_leverage: bool,
) -> None:
    count = present = saturated = lost = _ZERO
    largest = np.int32(0)
    for j in range(len(fit)):
        observed, uncertain = z[j] == z[j], variance[j]
        residual = z[j] - fit[j] if observed else _ZERO
        freedom = most(_ONE - weights[j] * uncertain, _LEAST_FREEDOM)
        spread = np.sqrt(freedom * (freedom + uncertain)) * limit if has_leverage else limit
        size = most(abs(residual) / spread, _TINY)
        inner = least(size, _ONE)
        bounded = least(inner, most(end - size, _ZERO))
        weight = bounded / size
        if has_leverage:
            weight = bounded * freedom / (size * freedom + (size - bounded) * uncertain)
        weight = (weight if size > _ONE else _ONE) if observed else _ZERO
        fit[j], weights[j] = weight * residual, weight
        count += _ONE if observed else _ZERO
        present += weight
        saturated += inner * inner
        largest = np.int32(max(largest, np.int32(bounded * _STEPS)))
        lost += _ONE if has_leverage and (_ONE - weight) * uncertain > _HIGH_LEVERAGE else _ZERO
    sums[0], sums[1], sums[2] = sums[0] + count, sums[1] + present, sums[2] + saturated
    sums[3], sums[4] = max(sums[3], largest / _STEPS), sums[4] + lost


@leaf
def weigh_row(
    entries: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    limit: np.float32,
    end: np.float32,
    sums: np.ndarray,
    has_leverage: bool,
) -> None:
    """Of z, fit, weights and variance. The influence takes the place of the fit, and `sums` go on from those of
    the row's earlier entries. Without leverage, the variance is taken to be 0."""
    if has_leverage:  # as a constant, so that each case is compiled to a loop of its own
        _weigh_row(*entries, limit, end, sums, True)
    else:
        _weigh_row(*entries, limit, end, sums, False)


@kernel
def weigh(
    z: np.ndarray,
    fit: np.ndarray,
    weights: np.ndarray,
    variance: np.ndarray,
    clip: np.ndarray,
    tail: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    sums, has_leverage = np.zeros((len(z), 5), np.float32), len(variance) > 1 or variance.any()
    for i in range(len(z)):
        entries = z[i], fit[i], weights[i], variance[min(i, len(variance) - 1)]
        weigh_row(entries, clip[i], np.float32(tail), sums[i], has_leverage)
    return fit, weights, sums


@leaf
def narrow_row(
    clip: np.float32, sums: np.ndarray, energy: np.float32, limits: tuple[float, float, float, float]
) -> tuple[np.float32, bool]:
    """The next clip, and whether it is steady."""
    core, widest, breakdown, support = limits
    crowding, largest = sums[2] / (max(sums[0], 1) * breakdown), sums[3]
    crowding *= np.sqrt(crowding)
    moving = min(0.8 * clip, 2 * np.sqrt(energy / support)) if largest > 0.99 else 0.0
    wanted = np.float32(min(max(clip * max(largest / 2, crowding), moving, core), widest))
    return wanted, wanted == clip or abs(crowding - 1) < 0.15


@kernel
def narrow(
    clip: np.ndarray,
    sums: np.ndarray,
    energy: np.ndarray,
    is_small: np.ndarray,
    limits: tuple[float, float, float, float],
) -> tuple[np.ndarray, np.ndarray]:
    wanted, is_settled = np.empty_like(clip), np.empty_like(is_small)
    for i in range(len(clip)):
        wanted[i], is_steady = narrow_row(clip[i], sums[i], energy[i], limits)
        is_settled[i] = is_small[i] and is_steady
    return wanted, is_settled


@leaf
def add_column_sums(
    sums: np.ndarray, entries: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray], counted: np.float32
) -> None:
    """Of one sample's z, influence, weights and variance."""
    z, influence, weights, variance = entries
    for j in range(len(z)):
        weight = weights[j]
        sums[0, j] += counted if z[j] == z[j] else _ZERO
        sums[1, j] += counted * weight
        sums[2, j] += counted * influence[j] * influence[j]
        sums[3, j] += counted * weight * weight * most(_ONE - weight * variance[j], _LEAST_FREEDOM)


@kernel
def column_sums(
    z: np.ndarray, influence: np.ndarray, weights: np.ndarray, variance: np.ndarray, row_weight: np.ndarray
) -> np.ndarray:
    sums = np.zeros((4, z.shape[1]), np.float32)
    for i in range(len(z)):
        add_column_sums(
            sums, (z[i], influence[i], weights[i], variance[min(i, len(variance) - 1)]), row_weight[i]
        )
    return sums


@leaf
def _sweep_out(
    matrix: np.ndarray, places: np.ndarray, column: np.ndarray, scaled: np.ndarray, product: np.ndarray
) -> None:
    """The sweep operator on every pivot, which leaves minus the inverse. The last axis is many matrices.

    `product` is multiplied by the fourth root of the determinant, which does not overflow.
    """
    size = len(places)
    for k in range(size):
        pivot = places[k, k]
        for a in range(size):
            place = places[a, k]
            for lane in range(_LANES):
                column[a, lane] = matrix[place, lane]
                scaled[a, lane] = matrix[place, lane] / matrix[pivot, lane]
        for a in range(size):
            for b in range(a, size):
                place = places[a, b]
                for lane in range(_LANES):
                    matrix[place, lane] -= scaled[a, lane] * column[np.uint64(b), lane]
        for a in range(size):
            place = places[a, k]
            for lane in range(_LANES):
                matrix[place, lane] = scaled[a, lane]
        for lane in range(_LANES):
            matrix[pivot, lane] = -_ONE / column[k, lane]
            product[lane] *= np.sqrt(np.sqrt(column[k, lane]))


@kernel
def _solve_columns(packed: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """With a matrix in each column. It is vectorised across them, since each is too small for that by itself."""
    (count, size), n_pairs = vectors.shape, len(packed)
    places, place = np.empty((size, size), np.uint64), 0
    for a in range(size):
        for b in range(a, size):
            places[a, b] = places[b, a] = place
            place += 1
    solutions, inverses = np.empty_like(vectors), np.empty_like(packed)
    matrix, given, found = new_tile(n_pairs, _LANES), new_tile(size, _LANES), new_tile(size, _LANES)
    roots = np.ones(count + _LANES)
    for top in range(0, count, _LANES):
        filled = min(_LANES, count - top)
        for pair in range(n_pairs):
            for lane in range(filled):
                matrix[pair, lane] = packed[pair, np.uint64(top + lane)]
            for lane in range(filled, _LANES):
                matrix[pair, np.uint64(lane)] = packed[pair, top]
        _sweep_out(matrix, places, given, found, roots[top : top + _LANES])
        for lane in range(filled):
            for a in range(size):
                given[a, lane], found[a, lane] = vectors[top + lane, a], _ZERO
        for a in range(size):
            for b in range(size):
                entry = places[a, b]
                for lane in range(_LANES):
                    found[a, lane] -= matrix[entry, lane] * given[b, lane]
        for lane in range(filled):
            for a in range(size):
                solutions[top + lane, a] = found[a, lane]
        for pair in range(n_pairs):
            for lane in range(filled):
                inverses[pair, np.uint64(top + lane)] = -matrix[pair, lane]
    return solutions, inverses, 4 * np.log(roots[:count])


def solve_with_logs(packed: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """With the log determinants. `packed` is not copied if it is in Fortran order."""
    solutions, inverses, logs = _solve_columns(np.ascontiguousarray(packed.T), vectors)
    return solutions, inverses.T, logs


def solve(packed: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    solutions, inverses, _ = solve_with_logs(packed, vectors)
    return solutions, inverses
