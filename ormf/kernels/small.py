"""The small problem of every step: a quadratic in `rank` unknowns for each sample."""

from __future__ import annotations

import numpy as np

from ormf.kernels.compiling import kernel, leaf
from ormf.kernels.threads import run_ranges

# Relative damping. It keeps a direction that the data says nothing about where it started.
_DAMPING = 1e-6
_NEGLIGIBLE = 1e-8
_MAX_PASSES = 200
_TOLERANCE = 1e-3


@kernel
def _descend(
    grams: np.ndarray, pull: np.ndarray, codes: np.ndarray, shrink: float, nonneg: bool, first: int, last: int
) -> None:
    """Coordinate descent, until a pass gains a negligible share of what the first one did."""
    rank = np.uint64(codes.shape[1])
    diagonal, inverse, slope = np.empty(rank), np.empty(rank), np.empty(rank)
    for i in range(first, last):
        gram, code = grams[min(i, len(grams) - 1)], codes[i]
        for k in range(rank):
            diagonal[k], slope[k] = gram[k, k], pull[i, k]
            inverse[k] = 1 / gram[k, k] if gram[k, k] > 0 else 0.0
        first_gain = 0.0
        for _ in range(_MAX_PASSES):
            gain = 0.0
            for k in range(rank):
                target = code[k] * diagonal[k] + slope[k]
                size = max((target if nonneg else abs(target)) - shrink, 0.0)
                if size == 0 and code[k] == 0:
                    continue
                step = (size if target > 0 else -size) * inverse[k] - code[k]
                code[k] += step
                gain += step * step * diagonal[k]
                for other in range(rank):
                    slope[other] -= step * gram[k, other]
            first_gain = max(first_gain, gain)
            if gain <= _TOLERANCE**2 * first_gain:
                break


@leaf
def eliminate(matrix: np.ndarray, vector: np.ndarray) -> None:
    """Solve with a positive definite matrix, which is overwritten. The solution replaces `vector`."""
    size = np.uint64(len(vector))  # unsigned indices spare the test for a negative one
    for k in range(size):
        for row in range(np.uint64(k + 1), size):
            factor = matrix[k, row] / matrix[k, k]
            vector[row] -= factor * vector[k]
            for column in range(row, size):
                matrix[row, column] -= factor * matrix[k, column]
    for k in range(len(vector) - 1, -1, -1):
        for column in range(np.uint64(k + 1), size):
            vector[k] -= matrix[k, column] * vector[column]
        vector[k] /= matrix[k, k]


@kernel
def _eliminate_each(grams: np.ndarray, vectors: np.ndarray, first: int, last: int) -> None:
    for i in range(first, last):
        eliminate(grams[i].copy(), vectors[i])


def damped(gram: np.ndarray, share: float = _DAMPING) -> np.ndarray:
    """Make Gram matrices invertible by a small share of their diagonal."""
    diagonal = np.diagonal(gram, axis1=-2, axis2=-1)
    diagonal = diagonal + _NEGLIGIBLE * diagonal.max(axis=-1, keepdims=True)
    out = gram.astype(np.float64)
    np.einsum("...kk->...k", out)[...] += np.where(diagonal > 0, share * diagonal, 1.0)
    return out


def solve_codes(
    gram: np.ndarray, pull: np.ndarray, codes: np.ndarray, shrink: float = 0.0, nonneg: bool = False
) -> np.ndarray:
    """For each row, the h that minimises ½ dᵀ G d − pullᵀ d + shrink ‖h‖₁, where d = h − codes.

    `gram` is one positive definite matrix for all rows, or a stack with one for each.
    """
    if gram.ndim == 2 and not (shrink or nonneg):
        return codes + pull @ np.linalg.inv(gram)
    grams = np.array(gram, np.float64, order="C", ndmin=3, copy=None)
    slopes, solved = np.array(pull, np.float64, order="C"), np.array(codes, np.float64, order="C")
    if not (shrink or nonneg):
        run_ranges(lambda *rows: _eliminate_each(grams, slopes, *rows), len(slopes), grams.size)
        return solved + slopes
    run_ranges(
        lambda *rows: _descend(grams, slopes, solved, float(shrink), bool(nonneg), *rows),
        len(solved),
        solved.size * gram.shape[-1] * 4,
    )
    return solved
