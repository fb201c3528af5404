"""Logistic regression on a random hidden layer. It bends as a small network does, and is convex and quick."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.special import expit

_CONVERGED = 0.1  # twice the log-likelihood that one more step would gain

LogOdds = Callable[[np.ndarray], np.ndarray]


def fit_log_odds(
    features: np.ndarray,
    labels: np.ndarray,
    offsets: np.ndarray,
    rng: np.random.Generator,
    hidden_units: int = 64,
) -> LogOdds:
    """Fit P(label) = expit(f(features) + offset) to `features` (example, feature), and return f.

    An offset is the log of how much likelier the example was to be drawn if true than if false, so that f is the
    log odds among all cases. The weights have a standard normal prior.
    """
    centre, spread = features.mean(axis=0), features.std(axis=0) + 0.01
    directions = rng.normal(0, len(centre) ** -0.5, (len(centre), hidden_units)).astype(np.float32)
    biases = rng.standard_normal(hidden_units, np.float32)

    def expanded(rows: np.ndarray) -> np.ndarray:
        rows = (rows - centre) / spread
        return np.column_stack([np.ones(len(rows), np.float32), rows, np.tanh(rows @ directions + biases)])

    def loss(weights: np.ndarray) -> float:
        logits = design @ weights + offsets
        return float(np.logaddexp(0, np.where(labels, -logits, logits)).sum() + weights @ weights / 2)

    design, level = expanded(features).astype(float), offsets.mean()
    weights, offsets = np.zeros(design.shape[1]), offsets - level
    while True:  # Newton's method
        fitted = expit(design @ weights + offsets)
        scaled = design * np.sqrt(fitted * (1 - fitted))[:, None]
        gradient = (fitted - labels) @ design + weights
        step, before = np.linalg.solve(scaled.T @ scaled + np.eye(len(weights)), gradient), loss(weights)
        if not step @ gradient > _CONVERGED:
            return lambda rows: expanded(rows) @ weights - level
        while loss(weights - step) > before:
            step /= 2
        weights -= step
