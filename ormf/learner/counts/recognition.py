"""Whether data are counts. Whole numbers are not enough: pixels, ratings and most sensors give those too."""

from __future__ import annotations

import numpy as np
from scipy.sparse import coo_array, issparse

from ormf.kernels.reference import Array

_LEAST_SIDE, _MOST_SIDE, _MOST_ENTRIES = 16, 256, 2**20
_HIGHEST_MEAN = 30.0  # past it, Poisson noise is as good as Gaussian, which is quicker to learn
STRAY = 0.01
"""The share of the values that may be negative, as marks of a fault are."""


def are_counts(samples: Array, seeks_parts: bool) -> bool:
    """Tell whether every feature of (samples, features) may be a count, or a sparse weight such as a word's.

    Where one `seeks_parts`, counts may also stray further than counting explains, as deep samples do."""
    if samples.shape[1] < _LEAST_SIDE or (
        not issparse(samples) and (np.floor(samples[:1]) < samples[:1]).any()
    ):
        return False
    if not issparse(samples):
        step = 1 + samples.size // _MOST_ENTRIES
        down = min(step, max(len(samples) // (4 * _LEAST_SIDE), 1))
        samples = samples[::down, :: -(-step // down)]
    entries = coo_array(samples, dtype=float)
    is_seen = np.isfinite(entries.data)
    values, features = entries.data[is_seen], entries.col[is_seen]
    # A feature with several negative values has a sign, and not just a mark for a fault.
    negatives = np.unique(np.c_[features, values][values < 0], axis=0)
    if not len(values) or np.mean(values < 0) > STRAY or (np.bincount(negatives[:, 0].astype(int)) > 2).any():
        return False
    if issparse(samples) and 2 * len(values) < np.prod(samples.shape):
        return True
    counts = entries.tocsr()[: _MOST_ENTRIES // samples.shape[1] + 1].toarray()
    counts = np.ma.masked_invalid(np.where(counts < 0, np.nan, counts))
    is_steady = counts.var(axis=0) < counts.mean(axis=0) * (1 - 8 / np.sqrt(counts.count(axis=0) + 1))
    if (values % 1).any() or values.max() < 2 or is_steady.any():
        return False
    ones, twos, threes = (np.count_nonzero(values == each) for each in (1, 2, 3))
    are_rare_events = (
        2 * len(values) < np.prod(samples.shape) and 4 * ones > len(values) and ones > twos > threes
    )
    return bool(are_rare_events) or _have_poisson_noise(counts.filled(np.nan), seeks_parts)


def _have_poisson_noise(samples: np.ndarray, only_where_low: bool) -> bool:
    """Tell whether what a low-rank fit leaves has the fit as its variance, where that is low and where it is high."""
    rows, columns = (np.linspace(0, size - 1, min(size, _MOST_SIDE)).astype(int) for size in samples.shape)
    counts = samples[np.ix_(rows, columns)]
    is_seen, counts = ~np.isnan(counts), np.nan_to_num(counts)
    means = counts.sum(axis=0) / np.maximum(is_seen.sum(axis=0), 1)
    level = np.quantile(counts[is_seen], 1 / 6) if only_where_low and is_seen.any() else np.median(means)
    if len(counts) < _LEAST_SIDE or not np.median(means) or level > _HIGHEST_MEAN:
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
    spare, thirds = np.prod(1 - kept / np.array(counts.shape)), np.array_split(np.argsort(fit), 3)
    ratios = np.array([squares[each].sum() / (spare * fit[each].sum() + 1e-9) for each in thirds])
    slack = 0.15 + 6 / np.sqrt(len(fit) + 1)
    return bool(
        (np.abs(ratios - 1) < slack).all() or (only_where_low and 1 - slack < ratios[0] < min(ratios[2], 3))
    )
