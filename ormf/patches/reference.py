"""`Predictor.predict` in plain NumPy, one patch and one regression at a time. Tests hold the kernel to it."""

from __future__ import annotations

import itertools

import numpy as np

from ormf.patches.prediction import EVEN_SHARE, FAINT, MISFIT, Prediction, corners, stride


def predict(
    dictionary: np.ndarray, values: np.ndarray, ignored: np.ndarray, grain: float, shift: int
) -> Prediction:
    rank, size, _, channels = dictionary.shape
    atoms = (dictionary - dictionary.mean(axis=(1, 2), keepdims=True)).reshape(rank, -1)
    atoms = atoms / np.linalg.norm(atoms, axis=1, keepdims=True)
    with_constants = np.vstack([atoms, np.tile(np.eye(channels), size * size)])
    sums = np.zeros((4, *values.shape))
    starts = (corners(length, size, stride(size, channels), shift) for length in values.shape[:2])
    for top, left in itertools.product(*starts):
        box = np.s_[top : top + size, left : left + size]
        mean = values[box].mean(axis=(0, 1)) + np.zeros_like(values[box])
        x = (values[box] - mean).ravel()
        length = np.linalg.norm(x) + FAINT * np.sqrt(len(x))
        likeness = (atoms @ x / length) ** 4
        prior = np.r_[likeness / likeness.sum() + EVEN_SHARE / rank, np.ones(channels)]
        floor = MISFIT + (grain / length) ** 2
        precision = 1 / (floor + ignored[box].ravel())
        gram = (with_constants * precision) @ with_constants.T + np.diag(1 / prior)
        pull = with_constants @ (precision * x)
        approximation = np.linalg.solve(gram, pull) @ with_constants
        from_others, variance = np.empty((2, len(x)))
        for i, column in enumerate(with_constants.T):
            solved = np.linalg.solve(gram - precision[i] * np.outer(column, column), column)
            from_others[i] = solved @ (pull - precision[i] * x[i] * column)
            variance[i] = (solved @ column + floor) * length**2
        terms = [mean.ravel() + from_others, variance, mean.ravel() + approximation, np.ones_like(x)]
        sums[:, *box] += (np.array(terms) / variance).reshape(4, *mean.shape)
    return Prediction(*(sums[:3] / sums[3]))
