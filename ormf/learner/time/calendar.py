"""The profile of each series over the day and the week, on the local clock.

At each time of day, a series' seven weekdays are normal. They have a part in common, a part that working days share and
another that weekend days do, and a part of their own. The variances of the three are the series' own, and are found by
the method of moments. So a series with no such rhythm has a flat profile.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ormf.learner.time.series import DAY

_MOST_SLOTS, _MOST_CELLS = 288, 2**21
_IS_WEEKEND = np.arange(7) >= 5
_PARTS = np.stack([np.ones((7, 7)), _IS_WEEKEND[:, None] == _IS_WEEKEND, np.eye(7)])
_BLOCK = 2**14  # systems that are solved at once


@dataclass(frozen=True)
class Calendar:
    """Sums over days, which add. A day's rows within one slot count as one reading, their mean."""

    counts: np.ndarray
    sums: np.ndarray
    """Both are (weekday, slot, series). There are no slots where rows have no dates, or are over a day apart."""
    squares: np.ndarray
    """(weekday, series)"""

    @classmethod
    def empty(cls, step: float, n_series: int) -> Calendar:
        """`step` is in seconds, or NaN."""
        slots = min(round(DAY / step), _MOST_SLOTS, _MOST_CELLS // (7 * n_series)) if step < 1.5 * DAY else 0
        return cls(np.zeros((7, slots, n_series)), np.zeros((7, slots, n_series)), np.zeros((7, n_series)))

    @property
    def n_slots(self) -> int:
        return int(self.counts.shape[1])

    def slots(self, clock: np.ndarray) -> np.ndarray:
        """Return the nearest slot of each time, counted from 1970."""
        return np.floor(clock * (self.n_slots / DAY) + 0.5).astype(np.int64)

    def with_rows(self, values: np.ndarray, clock: np.ndarray) -> Calendar:
        """Add (rows, series) in order of time, with NaN for gaps."""
        if not (self.n_slots and len(values)):
            return self
        slots = self.slots(clock)
        firsts, is_seen = np.flatnonzero(np.diff(slots, prepend=slots[0] - 1)), values == values
        seen = np.add.reduceat(is_seen, firsts, dtype=np.float64)
        means = np.add.reduceat(np.where(is_seen, values, 0), firsts) / np.maximum(seen, 1)
        cells = (slots[firsts] + 3 * self.n_slots) % (7 * self.n_slots)
        places = (cells[:, None] * values.shape[1] + np.arange(values.shape[1])).ravel()
        counts, sums, squares = (
            np.bincount(places, each.ravel(), self.sums.size).reshape(self.sums.shape)
            for each in (seen > 0, means, means**2)
        )
        return Calendar(self.counts + counts, self.sums + sums, self.squares + squares.sum(axis=1))

    def __mul__(self, factor: float) -> Calendar:
        return Calendar(self.counts * factor, self.sums * factor, self.squares * factor)

    @cached_property
    def _variances(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each series' mean; the variances of its three parts, as (3, series); and that of the rest."""
        counts, total = self.counts, np.maximum(self.counts.sum(axis=(0, 1)), 1e-9)
        mean = self.sums.sum(axis=(0, 1)) / total
        sums = self.sums - counts * mean
        squares = self.squares - mean * (2 * self.sums - counts * mean).sum(axis=1)
        # Products of the readings of two different days at one time of day.
        products = np.einsum("asj,bsj->abj", sums, sums) - np.eye(7)[:, :, None] * squares
        pairs = np.einsum("asj,bsj->abj", counts, counts) - np.eye(7)[:, :, None] * counts.sum(axis=1)
        kinds, whole = _PARTS - np.r_[_PARTS[1:], np.zeros((1, 7, 7))], squares.sum(axis=0) / total + 1e-30
        n_pairs = np.maximum(np.tensordot(kinds, pairs, 2), 0)
        shared = np.tensordot(kinds, products, 2) / np.maximum(n_pairs, 1)
        # A slow drift makes some days alike by chance, at every time of day.
        chance = np.maximum(whole - shared.max(axis=0), 0) / np.sqrt(n_pairs / (2 * self.n_slots) + 1)
        shared = np.clip(np.maximum.accumulate(shared - chance), 0, whole)
        return mean, np.diff(shared, axis=0, prepend=0), np.maximum(whole - shared[-1], 0.002 * whole)

    @cached_property
    def profile(self) -> np.ndarray:
        """The posterior mean, as (weekday, slot, series)."""
        if not self.n_slots:
            return self.sums
        (mean, parts, rest), profile = self._variances, np.zeros_like(self.sums)
        which = np.flatnonzero(parts.any(axis=0))
        for some in np.array_split(which, 1 + len(which) * self.n_slots // _BLOCK):
            prior = np.tensordot((parts / rest)[:, some].T, _PARTS, 1)[:, None]
            counts, sums = (
                self.counts[..., some].T[..., None],
                (self.sums[..., some] - self.counts[..., some] * mean[some]).T,
            )
            profile[..., some] = (prior @ np.linalg.solve(counts * prior + np.eye(7), sums[..., None]))[
                ..., 0
            ].T
        return profile + mean

    @property
    def variances(self) -> np.ndarray:
        """The parts of each series' variance that follow the day and the week, as (2, series)."""
        parts = self._variances[1] if self.n_slots else np.zeros((3, self.sums.shape[2]))
        return np.stack([parts[0], parts[1] + parts[2]])

    def at(self, clock: np.ndarray, series: slice) -> np.ndarray | float:
        """Return some series' profiles at these times, as (rows, series), interpolated between slots."""
        if not self.n_slots:
            return 0.0
        clock = np.nan_to_num(clock)  # rows that have left the input have no time, and no values either
        week, place = (
            self.profile.reshape(7 * self.n_slots, -1)[:, series],
            (clock / DAY + 3) * self.n_slots + 1e-6,
        )
        before, past = place.astype(np.int64), (place % 1)[:, None]
        return np.asarray(week[before % len(week)] * (1 - past) + week[(before + 1) % len(week)] * past)

    def is_attended(self, clock: np.ndarray) -> np.ndarray:
        """Tell whether rows come at these times. Nights and weekends that have always been missing will be again."""
        if not self.n_slots:
            return np.ones(len(clock), bool)
        counts, slots = self.counts.max(axis=2), self.slots(clock)
        by_slot, by_day = counts.sum(axis=0), counts.max(axis=1)
        is_open = (by_slot[slots % self.n_slots] > 0) | (by_slot.max() < 2)
        return np.asarray(is_open & ((by_day[(slots // self.n_slots + 3) % 7] > 0) | (by_day.max() < 2)))
