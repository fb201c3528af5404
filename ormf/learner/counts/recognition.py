"""Whether data are counts. Whole numbers are not enough: pixels, ratings and most sensors give those too."""

from __future__ import annotations

import numpy as np
from scipy.sparse import issparse

from ormf.kernels.reference import Array

_LEAST_SIDE, _MOST_SIDE = 16, 256
_HIGHEST_MEAN = 30.0  # past it, Poisson noise is as good as Gaussian, which is quicker to learn
_STRAY = 0.01  # of the values may be negative, as marks of a fault are


def are_counts(samples: Array) -> bool:
    """Sparse values that are not negative, as word weights are; or whole numbers with the marks of counting."""
    if not issparse(samples) and (np.floor(samples[:1]) < samples[:1]).any():
        return False
    values = samples.data if issparse(samples) else samples[samples != 0]
    values = values[np.isfinite(values)]
    if not len(values) or np.mean(values < 0) > _STRAY or samples.shape[1] < _LEAST_SIDE:
        return False
    if issparse(samples):
        if 2 * len(values) < np.prod(samples.shape):
            return True
        samples = samples[: 2**22 // samples.shape[1] + 1].toarray()
    if (values % 1).any() or values.max() < 2:
        return False
    return _are_rare_events(samples, values) or _have_poisson_noise(samples)


def _are_rare_events(samples: np.ndarray, values: np.ndarray) -> bool:
    """Mostly zeros, then mostly ones, and ever fewer of each number; and no feature steadier than chance allows."""
    ones, twos, threes = (np.count_nonzero(values == each) for each in (1, 2, 3))
    is_seen = np.isfinite(samples)
    seen = np.maximum(is_seen.sum(axis=0), 1)
    if not (2 * len(values) < seen.sum() and 4 * ones > len(values) and ones > twos > threes):
        return False
    means = np.sum(samples, axis=0, dtype=float, where=is_seen) / seen
    variances = np.sum(np.square(samples, dtype=float), axis=0, where=is_seen) / seen - means**2
    return bool(np.mean(variances < means * (0.8 - 4 / np.sqrt(seen))) < _STRAY)


def _have_poisson_noise(samples: np.ndarray) -> bool:
    """What a low-rank fit leaves has the fit as its variance, where that is low and where it is high."""
    rows, columns = (np.linspace(0, size - 1, min(size, _MOST_SIDE)).astype(int) for size in samples.shape)
    counts = samples[np.ix_(rows, columns)].astype(float)
    is_seen = (counts >= 0) & (counts < np.inf)
    counts[~is_seen] = 0
    means = counts.sum(axis=0) / np.maximum(is_seen.sum(axis=0), 1)
    if min(counts.shape) < _LEAST_SIDE or not 0 < np.median(means) < _HIGHEST_MEAN:
        return False
    fit, rank = np.broadcast_to(means, counts.shape), min(counts.shape) // 4
    usable = is_seen & (counts < 10 * means + 10)
    for _ in range(3):
        filled = np.where(usable, counts, fit)
        scale = np.sqrt(np.outer(filled.mean(axis=1), filled.mean(axis=0))) + 1e-9
        left, values, right = np.linalg.svd(filled / scale, full_matrices=False)
        # A direction at the level of the noise is left in it.
        kept = min(int(np.sum(values > 2.9 * np.median(values))), rank) or 1
        fit = np.maximum((left[:, :kept] * values[:kept]) @ right[:kept] * scale, 0)
        usable = is_seen & (np.abs(np.sqrt(counts) - np.sqrt(fit)) < 2.5)
    squares, fit = (counts - fit)[usable] ** 2, fit[usable]
    spare = np.prod(1 - kept / np.array(counts.shape))
    thirds = np.array_split(np.argsort(fit), 3)
    slack = 0.15 + 6 / np.sqrt(len(fit) + 1)
    return all(abs(squares[each].sum() / (spare * fit[each].sum() + 1e-9) - 1) < slack for each in thirds)
