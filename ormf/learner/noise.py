"""Each feature's noise level."""

from __future__ import annotations

import numpy as np

from ormf.learner.model import Model
from ormf.learner.summaries import Summaries

FINEST = 2e-5
"""The least noise that coding in float32 can resolve, as a share of a feature's spread."""
LEAST_SPARE = 0.03
"""A feature whose residuals keep less of its noise than this all but decides a code, and cannot show its noise."""


def noise_levels(model: Model, summaries: Summaries, parameters: np.ndarray | float) -> np.ndarray:
    """Estimate each feature's level, shrunk towards what the other features make likely.

    `parameters` are the degrees of freedom that each feature's atoms have used."""
    weight, sizes = np.maximum(summaries.weight, 1e-300), model.whitened.spread * model.noise
    floor = np.maximum(model.floor, FINEST * sizes)
    freedom = summaries.freedom * np.maximum(1 - parameters / weight, 0.02)
    levels = np.maximum(np.sqrt(summaries.squares / np.maximum(freedom, 1e-300)), floor)
    spare = summaries.freedom / weight
    levels = pooled(levels, freedom * spare, sizes, levels > floor)
    least = np.maximum(floor, model.noise / np.where(spare < LEAST_SPARE, 1, 4))
    return np.where(freedom > 0, np.maximum(levels, least), model.noise)


def pooled(levels: np.ndarray, freedom: np.ndarray, sizes: np.ndarray, is_noisy: np.ndarray) -> np.ndarray:
    """Empirical Bayes on log levels. Their prior is a line in the log of the features' sizes, which is flat
    where all have one unit and rises with 1 where each has its own, and is as wide as they scatter about it."""
    which = is_noisy & (freedom > 0)
    if np.count_nonzero(which) < 4:
        return levels
    x, sampling = np.log(sizes[which]), 1 / (2 * freedom[which])
    y, weights = np.log(levels[which]) + np.minimum(sampling, 0.5), 1 / (sampling + 0.1)
    weights /= weights.sum()
    x -= weights @ x
    line = weights @ y + x * np.clip((weights * x) @ y / max(weights @ x**2, 1e-12), 0, 1)
    scatter = max(weights @ ((y - line) ** 2 - sampling), 1e-3)
    levels = levels.copy()
    levels[which] = np.exp(line + (y - line) * scatter / (scatter + sampling))
    return levels
