"""Recursions along time. Each takes up its state where the last call left it, so cuts change nothing."""

from __future__ import annotations

import numpy as np

from ormf.kernels.compiling import compiled

MEMORY = 6
"""The samples over which evidence adds up."""
_MOST_ECHO = 3.0  # times a sample's own score, so that a gross fault is over when it ends


@compiled()
def running_scores(scores: np.ndarray, level: float) -> tuple[np.ndarray, float]:
    """Scores whose squares are a running mean from `level` on, and the level for the samples that follow."""
    found = np.empty(len(scores), np.float32)
    for i in range(len(scores)):
        own = np.float64(scores[i]) ** 2
        level = min(level + (own - level) / MEMORY, max(_MOST_ECHO**2 * own, 1.0))
        found[i] = np.sqrt(level)
    return found, level
