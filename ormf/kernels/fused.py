"""The kernels of `reference`, compiled so that each is one pass with no temporary array.

They are serial, and release the GIL. The products with the dictionary between them are BLAS's.
"""

from __future__ import annotations

import numpy as np

from ormf.kernels.compiling import kernel, leaf
from ormf.kernels.reference import HIGH_LEVERAGE, LARGEST, LEAST_FREEDOM, MOST_SQUARE
from ormf.kernels.tiles import new_tile

_ZERO, _ONE, _TINY = np.float32(0), np.float32(1), np.float32(1e-30)
_LARGEST, _LEAST_FREEDOM, _HIGH_LEVERAGE = map(np.float32, (LARGEST, LEAST_FREEDOM, HIGH_LEVERAGE))
_STEPS = np.float32(2**30)  # a maximum vectorises only over integers
_MOST_SQUARE = np.float32(MOST_SQUARE)
_LANES = 64


@leaf
def _least(a: np.float32, b: np.float32) -> np.float32:
    return a if a < b else b


@leaf
def _most(a: np.float32, b: np.float32) -> np.float32:
    return a if a > b else b


@kernel
def standardise(batch: np.ndarray, centre: np.ndarray, noise: np.ndarray) -> np.ndarray:
    z, per_noise = np.empty(batch.shape, np.float32), 1 / noise
    for i in range(len(batch)):
        for j in range(len(noise)):
            value = np.float64(batch[i, j])
            size = _least(_most(np.float32((value - centre[j]) * per_noise[j]), -_LARGEST), _LARGEST)
            z[i, j] = size if abs(value) < np.inf else np.float32(np.nan)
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
        freedom = _most(_ONE - weights[j] * uncertain, _LEAST_FREEDOM)
        spread = np.sqrt(freedom * (freedom + uncertain)) * limit if has_leverage else limit
        size = _most(abs(residual) / spread, _TINY)
        inner = _least(size, _ONE)
        bounded = _least(inner, _most(end - size, _ZERO))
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


@kernel
def column_sums(
    z: np.ndarray, influence: np.ndarray, weights: np.ndarray, variance: np.ndarray, row_weight: np.ndarray
) -> np.ndarray:
    sums = np.zeros((4, z.shape[1]), np.float32)
    for i in range(len(z)):
        row, counted = np.uint64(min(i, len(variance) - 1)), row_weight[i]
        for j in range(z.shape[1]):
            weight = weights[i, j]
            sums[0, j] += counted if z[i, j] == z[i, j] else _ZERO
            sums[1, j] += counted * weight
            sums[2, j] += counted * influence[i, j] * influence[i, j]
            sums[3, j] += counted * weight * weight * _most(_ONE - weight * variance[row, j], _LEAST_FREEDOM)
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


@leaf
def _split_row(z: np.ndarray, fit: np.ndarray, terms: np.ndarray, sums: np.ndarray) -> None:
    """`terms` are the limits, then the noise, the same over the largest, and the inverse spread."""
    count = outliers = unexplained = variation = outlier_mass = extreme = _ZERO
    largest = np.int32(0)
    for j in range(len(z)):
        observed, level = z[j] == z[j], fit[j]
        centred = z[j] if observed else _ZERO
        residual = centred - level if observed else _ZERO
        scale = _ONE + _most(-terms[0, j] * level, terms[1, j] * level)
        is_regular = (residual >= -scale * terms[2, j]) & (residual <= scale * terms[3, j])
        regular, is_outlier = (residual if is_regular else _ZERO), (_ZERO if is_regular else _ONE)
        fit[j] = (residual - regular) * terms[4, j]
        count += _ONE if observed else _ZERO
        outliers += is_outlier
        largest = np.int32(
            max(largest, np.float32(abs(regular)).view(np.int32))
        )  # these sort as their bits do
        unexplained += _least((regular * terms[6, j]) ** 2, _MOST_SQUARE)
        variation += _least(((centred if is_regular else _ZERO) * terms[6, j]) ** 2, _MOST_SQUARE)
        outlier_mass += abs(residual - regular) * terms[5, j]
        extreme += _ONE if abs(centred) >= _LARGEST else _ZERO
    sums[0], sums[1], sums[2], sums[3] = count, outliers, extreme, np.int32(largest).view(np.float32)
    sums[4], sums[5], sums[6] = unexplained, variation, outlier_mass


@kernel
def split(
    batch: np.ndarray,
    z: np.ndarray,
    fit: np.ndarray,
    noise: np.ndarray,
    spread: np.ndarray,
    limits: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    sums, per_unit, terms = np.empty((len(z), 8)), 1 / noise.max(), np.empty((7, len(noise)), np.float32)
    for j in range(len(noise)):
        for k in range(4):
            terms[k, j] = limits[k, j]
        terms[4, j], terms[5, j], terms[6, j] = noise[j], noise[j] * per_unit, 1 / spread[j]
    for i in range(len(z)):
        _split_row(z[i], fit[i], terms, sums[i])
        for j in range(len(noise) if sums[i, 2] else 0):
            if abs(z[i, j]) >= _LARGEST:
                fit[i, j] = batch[i, j]
                sums[i, 6] += (abs(batch[i, j]) - _LARGEST * noise[j]) * per_unit
        infinite = mass = 0.0
        for j in range(len(noise)):
            size = abs(np.float64(batch[i, j]))
            infinite += 1.0 if size == np.inf else 0.0
            mass += size if size < np.inf else 0.0
        sums[i, 2], sums[i, 7] = infinite, mass * per_unit
    return fit, sums
