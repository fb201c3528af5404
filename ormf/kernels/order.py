"""Order statistics of many features at once. Each takes sorted rows that end in their NaN."""

from __future__ import annotations

import numpy as np

from ormf.kernels.compiling import kernel, leaf
from ormf.kernels.threads import run_ranges


def sorted_columns(samples: np.ndarray, which: np.ndarray | None = None) -> np.ndarray:
    """Return the columns of (samples, features), or those of the mask `which`, as sorted rows."""
    columns = samples.T if which is None or which.all() else samples.T[which]
    ordered = np.empty(columns.shape, np.result_type(samples, np.float32))

    def sort(first: int, last: int) -> None:
        ordered[first:last] = columns[first:last]
        ordered[first:last].sort(axis=1)

    run_ranges(sort, len(ordered), 4 * ordered.size)
    return ordered


@leaf
def _count(row: np.ndarray) -> int:
    count = len(row)
    while count and not row[count - 1] < np.inf:
        count -= 1
    return count


@kernel
def medians(ordered: np.ndarray) -> np.ndarray:
    """Zero for an empty row."""
    found = np.zeros(len(ordered))
    for i in range(len(ordered)):
        row = ordered[i]
        count = _count(row)
        if count:
            found[i] = np.float64(row[(count - 1) // 2]) / 2 + np.float64(row[count // 2]) / 2
    return found


@kernel
def dense_moments(ordered: np.ndarray) -> np.ndarray:
    """The mean and the standard deviation of what lies near each row's shortest half, as two rows. Outliers on
    one side move neither."""
    found = np.zeros((2, len(ordered)))
    for i in range(len(ordered)):
        row = ordered[i]
        count = _count(row)
        half, length, centre = count // 2, np.inf, 0.0
        for start in range(count - half):
            apart = np.float64(row[start + half]) - row[start]
            if apart < length:
                length, centre = apart, row[start] + apart / 2
        near = first = second = 0.0
        for k in range(count):
            distance = row[k] - centre
            is_near = abs(distance) <= 2 * length
            near += 1.0 if is_near else 0.0
            first += distance if is_near else 0.0
            second += distance * distance if is_near else 0.0
        if near:
            found[0, i] = centre + first / near
            found[1, i] = np.sqrt(max(second / near - (first / near) ** 2, 0.0))
    return found


@kernel
def rounding_steps(ordered: np.ndarray) -> np.ndarray:
    """The least step between the values of each row in which several values recur, else 0. For whole numbers
    it is at most 1, so that a drawing of two shades is not taken for a measurement that was rounded."""
    steps = np.zeros(len(ordered))
    for i in range(len(ordered)):
        row, least, recurring, is_whole, was_tied = ordered[i], np.inf, 0, True, False
        for k in range(1, _count(row)):
            step = np.float64(row[k]) - row[k - 1]
            least = min(least, step) if step > 0 else least
            recurring += step == 0 and not was_tied
            was_tied, is_whole = step == 0, is_whole and step == np.floor(step)
        if recurring > 1:
            steps[i] = 1.0 if is_whole else least
    return steps
