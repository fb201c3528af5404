"""Tallies of each feature's values and residuals, from which its law is judged."""

from __future__ import annotations

import numpy as np

from ormf.kernels.compiling import kernel, leaf

OCTAVES = 20
"""Bin k holds residuals of 2^k to 2^(k + 1) noise levels. The first and the last also hold what lies beyond them."""


@leaf
def _isolation(row: np.ndarray, is_first: bool, repeats: int, distinct: int) -> float:
    """Return how far a sorted row's first or last value lies from the others, in their ranges; 0 if it is rare."""
    count = 1
    while count < len(row) and (row[count] == row[0] if is_first else row[-1 - count] == row[-1]):
        count += 1
    rest = row[count:] if is_first else row[: len(row) - count]
    steps = 0
    for k in range(1, len(rest)):
        steps += rest[k] != rest[k - 1]
        if steps >= distinct:
            break
    if count < repeats or steps < distinct:
        return 0.0
    # The range is twice that of the middle 80%, so that another code or some spikes do not widen it.
    low, high = np.float64(rest[len(rest) // 10]), np.float64(rest[-1 - len(rest) // 10])
    return ((low - row[0] if is_first else row[-1] - high) / (2 * (high - low)) - 0.25) if high > low else 0.0


@kernel
def isolated_ends(ordered: np.ndarray, repeats: int, distinct: int, least: float) -> np.ndarray:
    """Return each sorted row's least and greatest value, as (2, rows), where it is isolated, and else NaN."""
    found = np.full((2, len(ordered)), np.nan)
    for j in range(len(ordered)):
        first, stop = 0, ordered.shape[1]
        while stop and not ordered[j, stop - 1] < np.inf:
            stop -= 1
        while first < stop and ordered[j, first] == -np.inf:
            first += 1
        for side in range(2 if first < stop else 0):
            if _isolation(ordered[j, first:stop], side == 0, repeats, distinct) > least:
                found[side, j] = ordered[j, stop - 1 if side else first]
    return found


@kernel
def sums_by_level(z: np.ndarray, fit: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """For low, middle and high fits: the entries, their log absolute residuals and their fits, as (3, 3, features)."""
    sums = np.zeros((3, 3, z.shape[1]))
    for i in range(len(z)):
        for j in range(z.shape[1]):
            if z[i, j] == z[i, j]:
                level = fit[i, j] / spread[j]
                group = 1 + (level > 0.5) - (level < -0.5)
                sums[0, group, j] += 1
                sums[1, group, j] += np.log(abs(z[i, j] - fit[i, j]) + np.float32(0.1))
                sums[2, group, j] += level
    return sums


@kernel
def octave_counts(residuals: np.ndarray, is_counted: np.ndarray) -> np.ndarray:
    """Count each feature's negative and positive residuals by size, as (2, OCTAVES, features)."""
    counts, exponents = np.zeros((2, OCTAVES, residuals.shape[1]), np.float32), residuals.view(np.uint32)
    for i in range(len(residuals)):
        for j in range(residuals.shape[1]):
            if is_counted[i, j]:
                octave = min(max(int(exponents[i, j] >> 23 & 255) - 127, 0), OCTAVES - 1)
                counts[int(residuals[i, j] > 0), octave, j] += 1
    return counts
