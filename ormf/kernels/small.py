"""The small problem of every step: a quadratic in `rank` unknowns for each sample."""

from __future__ import annotations

import numpy as np

from ormf.kernels.threads import run_ranges
from ormf.kernels.tiles import kernel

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
    rank = codes.shape[1]
    for i in range(first, last):
        gram, slope, code = grams[min(i, len(grams) - 1)], pull[i], codes[i]
        first_gain = 0.0
        for _ in range(_MAX_PASSES):
            gain = 0.0
            for k in range(rank):
                target = code[k] * gram[k, k] + slope[k]
                size = max((target if nonneg else abs(target)) - shrink, 0.0)
                step = (size if target > 0 else -size) / gram[k, k] - code[k] if gram[k, k] > 0 else 0.0
                if step != 0:
                    code[k] += step
                    gain += step * step * gram[k, k]
                    for other in range(rank):
                        slope[other] -= step * gram[k, other]
            first_gain = max(first_gain, gain)
            if gain <= _TOLERANCE**2 * first_gain:
                break


def damped(gram: np.ndarray, scale: np.ndarray | None = None) -> np.ndarray:
    """Make Gram matrices invertible by a small share of `scale`, which is their own diagonal by default."""
    diagonal = np.diagonal(gram, axis1=-2, axis2=-1) if scale is None else scale
    diagonal = diagonal + _NEGLIGIBLE * diagonal.max(axis=-1, keepdims=True)
    return gram + np.eye(gram.shape[-1]) * np.where(diagonal > 0, _DAMPING * diagonal, 1.0)[..., None]


def solve_codes(
    gram: np.ndarray, pull: np.ndarray, codes: np.ndarray, shrink: float = 0.0, nonneg: bool = False
) -> np.ndarray:
    """For each row, the h that minimises ½ dᵀ G d − pullᵀ d + shrink ‖h‖₁, where d = h − codes.

    `gram` is one positive definite matrix for all rows, or a stack with one for each.
    """
    if not (shrink or nonneg):
        if gram.ndim == 2:
            return codes + pull @ np.linalg.inv(gram)
        return codes + np.linalg.solve(gram, pull[..., None])[..., 0]
    grams = np.array(gram, np.float64, order="C", ndmin=3)
    slopes, solved = np.array(pull, np.float64, order="C"), np.array(codes, np.float64, order="C")
    run_ranges(
        lambda *rows: _descend(grams, slopes, solved, float(shrink), bool(nonneg), *rows),
        len(solved),
        solved.size * gram.shape[-1] * 4,
    )
    return solved
