"""What time adds to a sample's outlier score: values that are far from the one before, or from the time of the week.

Only what lies beyond a margin counts, so ordinary samples keep the scores that the dictionary gives them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import add

import numpy as np

from ormf.kernels import order
from ormf.kernels.compiling import kernel, leaf
from ormf.kernels.energy import entry_energy
from ormf.learner.per_feature import by_columns
from ormf.learner.scoring import sizes
from ormf.learner.time.calendar import Calendar
from ormf.learner.time.series import DAY, Series

MOST_FEATURES = 1024
"""Of wider data, the rows that can be measured are too few to show a week."""
_MARGIN = np.float32(4)  # times a deviation's usual size
_JUMP_WEIGHT = np.float32(0.5)  # against the other deviation, which counts as a residual does
_FINEST, _FARTHEST = (
    0.1,
    8.0,
)  # of a feature's spread: the least usual size, and the most that the calendar takes
_SLOT, _LEAST_DAYS, _LEAST_ROWS = 1800.0, 5, 64
_ADJACENT = 1.5  # steps


@dataclass(frozen=True)
class Surprise:
    """The default knows nothing, and adds nothing."""

    centre: np.ndarray = field(default_factory=lambda: np.zeros(0))
    usual: np.ndarray = field(default_factory=lambda: np.zeros((1, 0)))
    """(slots of the week and one for rows without a date, features), with NaN where too few days have shown it."""
    factors: np.ndarray = field(default_factory=lambda: np.zeros((2, 0)))
    """One over the usual size of each feature's jumps, and of its deviations from `usual`."""
    step: float = 1.0

    @classmethod
    def fitted(cls, windows: Sequence[Series], noise: np.ndarray) -> Surprise:
        rows = reduce(add, windows)
        if len(rows) < _LEAST_ROWS:
            return cls()
        rows, width = rows[np.argsort(rows.times, kind="stable")], len(noise)
        step, is_seen = rows.step, np.isfinite(rows.values)
        values = np.where(is_seen, rows.values, np.nan)
        centre = order.medians(order.sorted_columns(values[:: 1 + len(rows) // 4096])).astype(float)
        z = np.clip((values - centre) / noise, -1e15, 1e15).astype(np.float32)
        (spread,) = by_columns(lambda block: [sizes(block)], z)
        calendar = Calendar.empty(max(step, _SLOT) if np.isfinite(rows.clock).all() else np.nan, width)
        calendar = calendar.with_rows(np.clip(z, -_FARTHEST * spread, _FARTHEST * spread), rows.clock)
        profile = np.where(calendar.counts.sum(axis=0) >= _LEAST_DAYS, calendar.profile, np.nan)
        usual = np.vstack([profile.reshape(-1, width), np.full(width, np.nan)])
        jumps = np.diff(z, axis=0)
        jumps[~_are_adjacent(rows.times, step)] = np.nan
        finest = _FINEST * spread
        deviations = z - usual[_cells(rows.clock, len(usual))]
        found = by_columns(lambda a, b, unit: [sizes(a / unit), sizes(b / unit)], jumps, deviations, finest)
        return cls(centre, usual * noise + centre, 1 / (np.array(found) * finest * noise), step)

    def raised(self, scores: np.ndarray, rows: Series, weight: float) -> np.ndarray:
        """Add to the scores of all `rows` but the first. Features that have come since it was fitted add nothing."""
        cells, are_adjacent = _cells(rows.clock, len(self.usual)), _are_adjacent(rows.times, self.step)
        values = np.ascontiguousarray(rows.values)
        found = _energies(values, are_adjacent, cells, self.centre, self.usual, self.factors)
        return np.hypot(scores, np.sqrt(weight * found), dtype=np.float32)


def _are_adjacent(times: np.ndarray, step: float) -> np.ndarray:
    steps = np.diff(times)
    return (steps > 0) & (steps < _ADJACENT * step)


def _cells(clock: np.ndarray, count: int) -> np.ndarray:
    """Return the places in `usual`, which has `count`. The week begins on a Monday, and 1970 on a Thursday."""
    slots = np.floor((clock / DAY + 3) * ((count - 1) // 7) + 0.5) % max(count - 1, 1)
    return np.nan_to_num(slots, nan=count - 1).astype(np.int64)


@leaf
def _excess(size: float) -> np.float32:
    is_beyond = _MARGIN < abs(size) < np.inf
    return entry_energy(np.float32(size)) - entry_energy(_MARGIN) if is_beyond else np.float32(0)


@kernel
def _energies(
    values: np.ndarray,
    are_adjacent: np.ndarray,
    cells: np.ndarray,
    centre: np.ndarray,
    usual: np.ndarray,
    factors: np.ndarray,
) -> np.ndarray:
    found = np.zeros(len(are_adjacent), np.float32)
    for t in range(1, len(values)):
        before, now, due = values[t - 1], values[t], usual[cells[t]]
        total, count, n_beyond = np.float32(0), 0, 0
        for j in range(len(centre)):  # this loop has no branches, and most rows need no other
            count += now[j] == now[j]
            n_beyond += abs(now[j] - due[j]) * factors[1, j] > _MARGIN
            n_beyond += abs(now[j] - before[j]) * factors[0, j] > _MARGIN
        for j in range(len(centre) if n_beyond else 0):
            total += _excess((now[j] - due[j]) * factors[1, j])
            # The way back from a fault is no fault.
            home = due[j] if due[j] == due[j] else centre[j]
            if are_adjacent[t - 1] and abs(now[j] - home) > abs(before[j] - home):
                total += _JUMP_WEIGHT * _excess((now[j] - before[j]) * factors[0, j])
        found[t - 1] = total / max(count, 1)
    return found
