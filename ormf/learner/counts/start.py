"""The first model for counts. The directions that recur across samples give the rank, clusters of samples along
them give the first atoms, and the three steps go on from there."""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array

from ormf.batches import with_values
from ormf.learner.counts.em import CountCoder, refit
from ormf.learner.counts.model import CountModel, CountSummaries
from ormf.learner.first_fit import FirstFit

_CLEAR = 4.0  # standard errors
_STRONG = 2.0  # times the noise
_FIRST_LOOK, _MOST_PASSES = 40, 100
_CLUSTERED, _TRIES, _ROUNDS = 4096, 6, 12


def _unit(values: np.ndarray) -> float:
    """The size of one count: 1, unless the values have been scaled."""
    positive = values[values > 0]
    return float(np.quantile(positive, 0.1, method="lower")) if (positive % 1).any() else 1.0


def _limits(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each value, three times the upper quartile of its group's, which are positive."""
    sizes = np.bincount(groups)
    keys = np.sort(
        groups.astype(np.int64) << 32 | values.view(np.int32)
    )  # positive floats sort as their bits do
    high = keys.astype(np.int32).view(np.float32)[np.maximum(np.cumsum(sizes) - 2 - sizes // 4, 0)]
    return np.asarray(3 * np.where(sizes > 2, high, np.median(high[sizes > 0]) if len(values) else 0)[groups])


def _tamed(counts: csr_array, is_strict: bool) -> csr_array:
    """With each gap filled as if there were one atom, and no value far above the others of its feature. In a rare
    feature those may all be bursts; so if `is_strict`, none far above the others of its sample either."""
    (n_samples, n_features), is_gap, seen = counts.shape, np.isnan(counts.data), counts.data > 0
    values, samples = np.nan_to_num(counts.data), np.repeat(np.arange(n_samples), np.diff(counts.indptr))
    for groups in (counts.indices, samples)[: 1 + is_strict]:
        values[seen] = np.minimum(values[seen], _limits(values[seen], groups[seen]))
    if is_gap.any():
        features, rows = counts.indices[is_gap], samples[is_gap]
        observed = np.maximum(n_samples - np.bincount(features, minlength=n_features), 1)
        rates = np.bincount(counts.indices, values, n_features) / observed
        shown = np.maximum(rates.sum() - np.bincount(rows, rates[features], n_samples), 1e-3 * rates.sum())
        values[is_gap] = rates[features] * (np.bincount(samples, values, n_samples) / (shown + 1e-300))[rows]
    return with_values(counts, values)


def _standardised(counts: csr_array) -> csr_array:
    """Scaled so that Poisson noise is alike everywhere. Rare features and shallow samples are scaled up less, or
    each would be a direction of its own."""
    sums = (counts.astype(np.float64).sum(axis=axis) for axis in (1, 0))
    by_sample, by_feature = (1 / np.sqrt(each + 0.2 * each.mean() + 1e-300) for each in sums)
    values = counts.data * np.repeat(by_sample, np.diff(counts.indptr)) * by_feature[counts.indices]
    return with_values(counts, values.astype(np.float32))


def _directions(matrix: csr_array, count: int, rng: np.random.Generator) -> np.ndarray:
    """The first right singular vectors, in columns, by subspace iteration."""
    right = rng.standard_normal((matrix.shape[1], min(count + 6, *matrix.shape)), np.float32)
    for _ in range(5):
        right = matrix.T @ np.linalg.qr(matrix @ right)[0]
    return np.asarray(np.linalg.svd(right, full_matrices=False)[0][:, :count])


def _strengths(matrix: csr_array, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """How the directions of half of the samples show in the other half: relative to the noise, and in standard
    errors. Only the products of two features count, so that neither bursts nor overdispersion do."""
    order = rng.permutation(matrix.shape[0])
    first, second = matrix[order[::2]], matrix[order[1::2]].astype(np.float64)
    axes, squares = _directions(first, count, rng).astype(np.float64), second.power(2)
    along = second @ axes
    gram = along.T @ along
    # Each feature's noise is what the directions before have left of it.
    explained = axes * (2 * (second.T @ along) - axes @ (2 * np.triu(gram, 1) + np.diag(gram.diagonal())))
    left, spare = (
        np.maximum(whole - np.cumsum(parts, axis=1) + parts, 1e-6 * whole)
        for whole, parts in ((squares.sum(axis=0)[:, None], explained), (1, axes**2))
    )
    chance, by_sample = np.sum(axes**2 * left / spare, axis=0) + 1e-300, squares @ axes**2
    strengths = gram.diagonal() / chance - 1
    return strengths, strengths * by_sample.sum(axis=0) / np.sqrt(2 * np.sum(by_sample**2, axis=0) + 1e-300)


def _found_rank(matrix: csr_array, max_rank: int, rng: np.random.Generator) -> tuple[int, np.ndarray]:
    """In real counts the directions have no end, so one counts only if it stands out from the last ones."""
    look = _FIRST_LOOK
    while True:
        strengths, clarity = _strengths(matrix, look, rng)
        if len(strengths) < look or look >= max_rank or np.median(strengths[-4:]) < _STRONG:
            break
        look *= 2
    least = np.clip(3 * np.median(strengths[-4:]) * (len(strengths) == look), 0.3, _STRONG)
    evidence = np.sqrt(np.maximum(np.minimum(strengths / least, clarity / _CLEAR), 0))
    rank = int(np.clip(np.sum(evidence > 1), 1, max_rank))
    return rank, np.sort(evidence)[::-1][: rank + 4]


def _clusters(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Labels from the best of some tries of k-means on the sphere, each seeded greedily with far points."""
    points = points / (np.linalg.norm(points, axis=1, keepdims=True) + 1e-30)
    some, found = points[rng.permutation(len(points))[:_CLUSTERED]], []
    for _ in range(_TRIES):
        apart, centres = some.any(axis=1) * 2.0, np.zeros((count, some.shape[1]), np.float32)
        for k in range(count):
            chances = apart + 1e-12
            tried = some[rng.choice(len(some), 4, p=chances / chances.sum())]
            aparts = np.clip(1 - tried @ some.T, 0, apart)
            centres[k], apart = (each[aparts.sum(axis=1).argmin()] for each in (tried, aparts))
        for _ in range(_ROUNDS):
            centres = _members((some @ centres.T).argmax(axis=1), count) @ some + 1e-6 * centres
            centres /= np.linalg.norm(centres, axis=1, keepdims=True) + 1e-30
        found.append(((some @ centres.T).max(axis=1).sum(), centres))
    return np.asarray((points @ max(found, key=lambda each: each[0])[1].T).argmax(axis=1))


def _members(labels: np.ndarray, count: int) -> np.ndarray:
    return np.asarray(labels == np.arange(count)[:, None], np.float32)


def _fitted(
    counts: csr_array, tamed: csr_array, rank: int, rng: np.random.Generator
) -> tuple[CountModel, CountSummaries]:
    (n_samples, n_features), matrix = counts.shape, _standardised(tamed)
    labels = _clusters(matrix @ _directions(matrix, rank, rng), rank, rng)
    atoms = _members(labels, rank).astype(np.float64) @ tamed
    atoms += 0.1 * atoms.mean(axis=0) * rng.uniform(0.9, 1.1, atoms.shape)  # no two alike, and none ruled out
    sizes, unit = atoms.sum(axis=1) + 1e-300, _unit(counts.data)
    known = np.bincount(counts.indices[np.isnan(counts.data)], minlength=n_features) < n_samples
    model = CountModel(
        atoms / sizes[:, None],
        np.full(n_features, unit),
        unit,
        known,
        sizes / n_samples,
        np.zeros((rank, rank)),
    )
    return refit(model, counts, _MOST_PASSES)


def start(counts: csr_array, rank: int | None, max_rank: int, rng: np.random.Generator) -> FirstFit:
    tamed, evidence = _tamed(counts, is_strict=True), np.zeros(0)
    first = rank or _found_rank(_standardised(tamed), max_rank, rng)[0]
    model, summaries = _fitted(counts, tamed, first, rng)
    if rank is None:  # taming bends the counts, and now the fit can tell the bursts
        coder = CountCoder(model)
        coding = coder(counts, sweeps=20)
        is_regular = coding.kept == coding.counts.data
        cleaned = with_values(
            counts, np.where(is_regular, coding.kept, coding.rates) * np.float32(coder.unit)
        )
        rank, evidence = _found_rank(_standardised(cleaned), max_rank, rng)
        if rank != first:
            model, summaries = _fitted(counts, cleaned, rank, rng)
    coder = CountCoder(model)
    loss = float(coder.losses(coder(counts[:: 1 + counts.shape[0] // 256])).mean())
    return FirstFit(model, summaries, np.arange(counts.shape[0]), loss, evidence)
