"""Candidates for atoms of counts: the sums of clusters of samples, and the halves of atoms."""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array

from ormf.batches import with_values
from ormf.learner.directions import leading

_CLUSTERED, _TRIES, _ROUNDS = 4096, 6, 12


def sample_numbers(counts: csr_array) -> np.ndarray:
    """Return the row of each stored entry."""
    return np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))


def _limits(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return, for each of these positive values, three times the upper quartile of its group."""
    sizes = np.bincount(groups)
    # Positive floats sort as their bits do.
    keys = np.sort(groups.astype(np.int64) << 32 | values.view(np.int32))
    high = keys.astype(np.int32).view(np.float32)[np.maximum(np.cumsum(sizes) - 2 - sizes // 4, 0)]
    return np.asarray(3 * np.where(sizes > 2, high, np.median(high[sizes > 0]) if len(values) else 0)[groups])


def without_bursts(counts: csr_array) -> csr_array:
    """Cut each value that is far above the others of its feature, and fill each gap as if there were one atom.

    A rare feature's values may all be bursts, so they are also held to the others of their samples."""
    (n_samples, n_features), is_gap, seen = counts.shape, np.isnan(counts.data), counts.data > 0
    values, samples, features = np.nan_to_num(counts.data), sample_numbers(counts), counts.indices[seen]
    cut = np.minimum(values[seen], _limits(values[seen], features))
    is_rare = 2 * np.bincount(features)[features] < n_samples
    values[seen] = np.where(is_rare, np.minimum(cut, _limits(cut, samples[seen])), cut)
    if is_gap.any():
        features, rows = counts.indices[is_gap], samples[is_gap]
        observed = np.maximum(n_samples - np.bincount(features, minlength=n_features), 1)
        rates = np.bincount(counts.indices, values, n_features) / observed
        shown = np.maximum(rates.sum() - np.bincount(rows, rates[features], n_samples), 1e-3 * rates.sum())
        values[is_gap] = rates[features] * (np.bincount(samples, values, n_samples) / (shown + 1e-300))[rows]
    return with_values(counts, values)


def spectrum(counts: csr_array, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the samples along their leading directions, as (samples, count), and the strength of each direction
    over the last's. The counts have no gaps, and are scaled so that Poisson noise is alike everywhere.

    Rare features and shallow samples are scaled up less, or each would be a direction of its own."""
    sums = (counts.astype(np.float64).sum(axis=axis) for axis in (1, 0))
    by_sample, by_feature = (1 / np.sqrt(each + 0.2 * each.mean() + 1e-300) for each in sums)
    values = counts.data * by_sample[sample_numbers(counts)] * by_feature[counts.indices]
    left, squares = leading(with_values(counts, values.astype(np.float32)), count, rng, rounds=5)
    return (left * np.sqrt(squares)).astype(np.float32), np.sqrt(squares / squares[-1])


def tilts(ratios: csr_array, codes: np.ndarray, atoms: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return how each atom differs most between the samples that use it, as (rank, features), in noise levels.

    `ratios` are the counts over their fit. This is a power iteration for each atom, in which the samples take one of
    two sides, so that no few of them decide it."""

    def centred(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.asarray(values - np.sum(values * weights, axis=0) / (weights.sum(axis=0) + 1e-30))

    found = rng.standard_normal(atoms.T.shape, np.float32)
    for _ in range(_ROUNDS):
        sides = np.sign(centred(ratios @ (found * atoms.T), codes))
        found = centred(ratios.T @ (centred(sides, codes) * codes), atoms.T)
    return np.asarray((found / np.sqrt(codes.sum(axis=0) + 1e-30)).T)


def _members(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return 1 where a centre is a point's nearest and 0 elsewhere, as (centres, points)."""
    return np.asarray((points @ centres.T).argmax(axis=1) == np.arange(len(centres))[:, None], np.float32)


def _centres(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Run k-means on the unit sphere, seeded greedily with far points."""
    apart, centres = points.any(axis=1) * 2.0, np.zeros((count, points.shape[1]), np.float32)
    for k in range(count):
        chances = apart + 1e-12
        tried = points[rng.choice(len(points), 4, p=chances / chances.sum())]
        aparts = np.clip(1 - tried @ points.T, 0, apart)
        centres[k], apart = (each[aparts.sum(axis=1).argmin()] for each in (tried, aparts))
    for _ in range(_ROUNDS):
        centres = _members(points, centres) @ points + 1e-6 * centres
        centres /= np.linalg.norm(centres, axis=1, keepdims=True) + 1e-30
    return centres


def cluster_sums(counts: csr_array, points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Cluster the samples by their `points` in the `spectrum`, and return the sums as (count, features)."""
    points = points[:, :count] / (np.linalg.norm(points[:, :count], axis=1, keepdims=True) + 1e-30)
    some = points[rng.permutation(len(points))[:_CLUSTERED]]
    best = max(
        (_centres(some, count, rng) for _ in range(_TRIES)), key=lambda e: (some @ e.T).max(axis=1).sum()
    )
    return np.asarray(_members(points, best).astype(np.float64) @ counts)
