"""The kernels in plain array code: the definition that `fused` is held to, and what a GPU runs.

A symmetric matrix is *packed*: a row that holds its upper triangle, in the order of `numpy.triu_indices`.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from array_api_compat import array_namespace

Array = Any  # of any library that follows the array API

LARGEST = 1e15
"""No entry counts as more noise levels than this, so that a sum of their squares fits float32."""
LEAST_FREEDOM = 1e-3
"""1 − leverage, below which float32 no longer tells it from 0."""
MOST_SQUARE = 16.0
"""Of an entry in spreads, in the share that is explained. One feature's long tail would else decide that share."""
HIGH_LEVERAGE = 0.4


def standardise(batch: Array, centre: Array, noise: Array) -> Array:
    """float32 distances from the centre in noise levels, and NaN for gaps and where the centre is NaN. It subtracts in
    float64."""
    xp = array_namespace(batch)
    values = xp.astype(batch, xp.float64)
    z = xp.clip((values - centre) / noise, -LARGEST, LARGEST)
    return xp.astype(xp.where(xp.isfinite(values), z, xp.nan), xp.float32)


def weigh(
    z: Array, fit: Array, weights: Array, variance: Array, clip: Array, tail: float
) -> tuple[Array, Array, Array]:
    """The influence and the weight of each entry, and five sums for each sample. It may write over `fit` and
    `weights`.

    An entry is judged by the residual that it would have if it were left out of `fit`, in which it had
    `weights`, and which has `variance`. Its weight is 1 up to its sample's `clip`; from there
    its influence is constant, and then falls to 0 at `tail` clips. What falls is the precision of that residual,
    with the fit's variance in it: an entry that all but decides a code would still do so at half its weight.

    The sums are: observed entries; weights; min(residual / clip, 1)²; the largest influence, in
    clips; and entries of high leverage that have lost weight.
    """
    xp = array_namespace(z)
    observed = ~xp.isnan(z)
    residual = xp.where(observed, z - fit, 0.0)
    freedom = xp.clip(1 - weights * variance, LEAST_FREEDOM, None)
    size = xp.clip(xp.abs(residual) / xp.sqrt(freedom * (freedom + variance)) / clip[:, None], 1e-30, None)
    inner = xp.clip(size, None, 1.0)
    bounded = xp.minimum(inner, xp.clip(tail - size, 0.0, None))
    weights = xp.where(observed, bounded * freedom / (size * freedom + (size - bounded) * variance), 0.0)
    sums = [
        xp.sum(xp.astype(observed, xp.float32), axis=1),
        xp.sum(weights, axis=1),
        xp.sum(inner * inner, axis=1),
        xp.max(bounded, axis=1),
        xp.sum(xp.astype((1 - weights) * variance > HIGH_LEVERAGE, xp.float32), axis=1),
    ]
    return weights * residual, weights, xp.stack(sums, axis=1)


def column_sums(z: Array, influence: Array, weights: Array, variance: Array, row_weight: Array) -> Array:
    """For each feature, with each sample counted by its `row_weight`: observed entries, weights, squared
    influences, and the degrees of freedom that the codes leave to those."""
    xp = array_namespace(z)
    freedom = weights * weights * xp.clip(1 - weights * variance, LEAST_FREEDOM, None)
    terms = (xp.astype(~xp.isnan(z), xp.float32), weights, influence * influence, freedom)
    return xp.stack([row_weight @ term for term in terms])


@cache
def _places(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each entry of a matrix is in its packed row, and the other way round."""
    upper, places = np.triu_indices(size), np.zeros((size, size), int)
    places[upper] = np.arange(len(upper[0]))
    return np.maximum(places, places.T).ravel(), np.ravel_multi_index(upper, (size, size))


def unpack(packed: Array) -> Array:
    xp, size = array_namespace(packed), int(np.sqrt(2 * packed.shape[1]))
    return xp.reshape(xp.take(packed, xp.asarray(_places(size)[0]), axis=1), (packed.shape[0], size, size))


def pack(matrices: Array) -> Array:
    xp, (count, size, _) = array_namespace(matrices), matrices.shape
    return xp.take(xp.reshape(matrices, (count, size * size)), xp.asarray(_places(size)[1]), axis=1)


def pair_products(columns: Array) -> Array:
    """The outer product of each column with itself, packed, as (pairs, columns)."""
    xp = array_namespace(columns)
    return xp.concat([columns[k : k + 1, :] * columns[k:, :] for k in range(columns.shape[0])])


def has_many_outliers(observed: Array, weight: Array, usual_share: float) -> Array:
    """Which samples have lost far more weight than usual, from the first two sums of `weigh`."""
    usual = observed * usual_share
    return observed - weight > usual + 3 * usual**0.5 + 0.5


def heavy_tailed_cost(z: Array, u: Array, basis: Array) -> Array:
    """Each sample's negative log probability under Student's t, which can compare fits of any two scales."""
    xp = array_namespace(z)
    entries = xp.log1p(xp.where(xp.isnan(z), 0.0, z - u @ basis) ** 2 / 4)
    return xp.sum(entries, axis=1) + (2 + u.shape[1] / 2) * xp.log1p(xp.vecdot(u, u) / 4)


def code_gradient(
    u: Array, influence: Array, mean_weight: Array, basis: Array, atom_covariance: Array, bias: Array
) -> Array:
    """The gradient of each sample's log posterior in u. Uncertain atoms shrink the codes."""
    return influence @ basis.T - u - mean_weight * (u @ atom_covariance + bias)


def narrow(
    clip: Array, sums: Array, energy: Array, is_small: Array, limits: tuple[float, float, float, float]
) -> tuple[Array, Array]:
    """Each sample's next clip, and whether it has settled, from the sums of `weigh` and the energy of its step.

    `limits` are the least and the largest clip, the breakdown share, and how many features a step moves.
    """
    xp, (core, widest, breakdown, support) = array_namespace(clip), limits
    observed, saturated, largest = sums[:, 0], sums[:, 2], sums[:, 3]
    # A fixed-point step towards the M-estimate of the row scale, which holds a wild sample's clip up.
    crowding = (saturated / (xp.clip(observed, 1.0, None) * breakdown)) ** 1.5
    # While residuals are being clipped, the clip narrows little faster than the codes settle.
    moving = xp.where(largest > 0.99, xp.minimum(0.8 * clip, 2 * xp.sqrt(energy / support)), 0.0)
    wanted = xp.clip(xp.maximum(clip * xp.maximum(largest / 2, crowding), moving), core, widest)
    return wanted, is_small & ((wanted == clip) | (xp.abs(crowding - 1) < 0.15))


def solve(packed: Array, vectors: Array) -> tuple[Array, Array]:
    """For each positive definite matrix: its solution for a vector, and its inverse, packed."""
    xp = array_namespace(packed)
    inverse = xp.linalg.inv(unpack(packed))
    return (inverse @ vectors[:, :, None])[:, :, 0], pack(inverse)


def split(
    batch: Array, fit: Array, centre: Array, noise: Array, spread: Array, limits: Array
) -> tuple[Array, Array]:
    """The outliers in the input's units, and eight sums for each sample.

    The rows of `limits` are the slopes of the noise for a fit below and above the centre, and the cutoffs for a
    residual below and above the fit. `spread` is each feature's standard deviation in noise levels.

    The sums are: observed entries; outliers; infinite entries; the largest residual that is no outlier; over such
    entries, the squared residual and the squared distance from the centre, in spreads; and the absolute outliers and
    values, in units of the largest noise level.
    """
    xp, z = array_namespace(fit), standardise(batch, centre, noise)
    observed, values = ~xp.isnan(z), xp.astype(batch, noise.dtype)
    residual = xp.where(observed, z - fit, 0.0)
    scale = 1 + xp.where(fit < 0, -limits[0, :], limits[1, :]) * fit
    is_outlier = xp.abs(residual) > scale * xp.where(residual < 0, limits[2, :], limits[3, :])
    regular = observed & ~is_outlier
    is_cut_short = xp.abs(z) >= LARGEST  # by `standardise`
    whole = xp.where(is_cut_short, values - centre - fit * noise, xp.astype(residual, noise.dtype) * noise)
    outliers = xp.where(is_outlier, whole, 0.0)
    terms = [
        observed,
        is_outlier,
        xp.isinf(values),
        xp.clip(xp.where(regular, residual / spread, 0.0) ** 2, 0.0, MOST_SQUARE),
        xp.clip(xp.where(regular, z / spread, 0.0) ** 2, 0.0, MOST_SQUARE),
        xp.abs(outliers) / xp.max(noise),
        xp.where(xp.isfinite(values), xp.abs(values), 0.0) / xp.max(noise),
    ]
    sums = [xp.sum(xp.astype(term, noise.dtype), axis=1) for term in terms]
    sums.insert(3, xp.astype(xp.max(xp.where(regular, xp.abs(residual), 0.0), axis=1), noise.dtype))
    return xp.astype(outliers, xp.float32), xp.stack(sums, axis=1)
