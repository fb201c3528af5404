"""Recursions along time. Each takes up its state where the last call left it, so cuts change nothing."""

from __future__ import annotations

import numpy as np

from ormf.kernels.compiling import compiled

MEMORY = 8
"""The samples over which evidence adds up."""
_MOST_ECHO = 2.0  # times a sample's own score, so that a gross fault is over when it ends
_LONG_MEMORY = 400
_LARGEST_PULL = 3.0  # of one sample on the long mean, so that a fault does not become the level
_BEND = 5.0  # past this, a deviation counts by its logarithm


@compiled()
def running_scores(scores: np.ndarray, level: float) -> tuple[np.ndarray, float]:
    """Scores whose squares are a running mean from `level` on, and the level for the samples that follow."""
    found = np.empty(len(scores), np.float32)
    for i in range(len(scores)):
        own = np.float64(scores[i]) ** 2
        level = min(level + (own - level) / MEMORY, max(_MOST_ECHO**2 * own, 1.0))
        found[i] = np.sqrt(level)
    return found, level


def compressed(deviations: np.ndarray) -> np.ndarray:
    return (_BEND * np.arcsinh(deviations / _BEND)).astype(np.float32)


@compiled()
def excursions(deviations: np.ndarray, means: np.ndarray) -> np.ndarray:
    """How far each column's short mean is both from its long mean and from 0. `means` has the two as rows."""
    found = np.zeros(deviations.shape, np.float32)
    for i in range(len(deviations)):
        for j in range(deviations.shape[1]):
            value = deviations[i, j]
            if value == value:
                means[0, j] += (value - means[0, j]) / MEMORY
                means[1, j] += min(max(value - means[1, j], -_LARGEST_PULL), _LARGEST_PULL) / _LONG_MEMORY
                found[i, j] = min(abs(means[0, j] - means[1, j]), abs(means[0, j]))
    return found


def standstills(values: np.ndarray, last: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For how many samples each column has kept its value or had none. It had kept `last` for `counts`."""
    before, steps = np.vstack([last, values[:-1]]), np.arange(len(values))[:, None]
    is_same = (values == before) | (np.isnan(values) & np.isnan(before))
    return steps - np.maximum.accumulate(np.where(is_same, -1 - counts, steps), axis=0)
