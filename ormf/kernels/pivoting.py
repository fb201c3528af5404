"""Non-negative least squares, solved exactly however alike the atoms are."""

from __future__ import annotations

import numpy as np

from ormf.kernels.compiling import kernel
from ormf.kernels.small import damped, eliminate
from ormf.kernels.threads import run_ranges


@kernel
def _pivot(grams: np.ndarray, targets: np.ndarray, found: np.ndarray, first: int, last: int) -> None:
    """Block principal pivoting (Júdice and Pires, 1994), from the entries of `found` that are positive."""
    rank = found.shape[1]
    matrix, vector = np.empty((rank, rank)), np.empty(rank)
    free, wrong = np.empty(rank, np.int64), np.empty(rank, np.int64)
    is_free = np.empty(rank, np.bool_)
    for i in range(first, last):
        gram, target, x = grams[min(i, len(grams) - 1)], targets[i], found[i]
        for k in range(rank):
            is_free[k] = x[k] > 0
        fewest, chances = rank + 1, 0
        for _ in range(20 * rank):
            size = 0
            for k in range(rank):
                free[size], x[k] = k, 0.0
                size += is_free[k]
            for row in range(size):
                vector[row] = target[free[row]]
                for column in range(row, size):
                    matrix[row, column] = gram[free[row], free[column]]
            eliminate(matrix, vector[:size])
            for row in range(size):
                x[free[row]] = vector[row]
            n_wrong = 0
            for k in range(rank):
                slope = target[k] - 1e-13 * abs(target[k])
                for row in range(0 if is_free[k] else size):
                    slope -= gram[k, free[row]] * vector[row]
                wrong[n_wrong] = k
                n_wrong += x[k] < 0 if is_free[k] else slope > 0
            if not n_wrong:
                break
            fewest, chances = (n_wrong, 3) if n_wrong < fewest else (fewest, chances - 1)
            for place in range(0 if chances > 0 else n_wrong - 1, n_wrong):  # one at a time cannot cycle
                is_free[wrong[place]] = not is_free[wrong[place]]


def solve_nonneg(gram: np.ndarray, targets: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """For each row, the x ≥ 0 that minimises ½ xᵀ G x − targetᵀ x. `gram` is one for all rows, or a stack."""
    grams = np.array(damped(gram, share=1e-12), order="C", ndmin=3, copy=None)
    targets, found = np.ascontiguousarray(targets, np.float64), np.array(guess, np.float64, order="C")
    run_ranges(
        lambda *rows: _pivot(grams, targets, found, *rows), len(found), found.size * found.shape[1] ** 2
    )
    return np.maximum(found, 0, out=found)


def nearest_nonneg(gram: np.ndarray, points: np.ndarray) -> np.ndarray:
    """For each row, the nearest point with no negative entry, in the metric of `gram` or of its own one."""
    rows, nearest = (points < 0).any(axis=1), np.array(points, np.float64)
    gram = damped(gram[rows] if gram.ndim == 3 else gram, share=1e-9)
    nearest[rows] = solve_nonneg(gram, (gram @ nearest[rows, :, None])[:, :, 0], nearest[rows])
    return nearest
