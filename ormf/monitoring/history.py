"""The rows that the detector learns from: a bounded sample of the last weeks, and the last rows in full."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ormf.learner.time.series import Series

_ENTRIES, _FEWEST_ROWS, _MOST_ROWS = 2**19, 256, 2**14
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, and keep step with no cycle
_AROUND = 64  # rows on either side of an incident's start, which are kept to draw it


@dataclass(frozen=True)
class History:
    rows: Series
    numbers: np.ndarray
    """Of the rows in the stream."""

    @classmethod
    def empty(cls, width: int) -> History:
        return cls(Series(np.zeros((0, width)), np.zeros(0), np.zeros(0)), np.zeros(0, int))

    @property
    def capacity(self) -> int:
        """The most rows that thinning leaves."""
        return int(np.clip(_ENTRIES // self.rows.values.shape[1], _FEWEST_ROWS, _MOST_ROWS))

    @property
    def latest(self) -> Series:
        """The last rows, which thinning spares."""
        return self.rows.tail(self.capacity // 8)

    def with_rows(self, rows: Series, first: int) -> History:
        return History(self.rows + rows, np.r_[self.numbers, first + np.arange(len(rows))])

    def between(self, first: int, last: int) -> slice:
        """Return the places of the rows from one number to another, both included."""
        return slice(*np.searchsorted(self.numbers, [first, last + 1]).tolist())

    def thinned(self, oldest: int, starts: Sequence[int]) -> History:
        """Drop the rows before number `oldest`, and others if there are too many. Those around `starts` go last."""
        ranks = self.numbers * _GOLDEN % 1
        for start in starts[-self.capacity // (8 * _AROUND) :]:
            ranks[self.between(start - _AROUND, start + _AROUND)] = -1
        ranks[-len(self.latest) :], ranks[self.numbers < oldest] = -2, 2
        kept = np.sort(np.argsort(ranks, kind="stable")[: min(self.capacity, np.count_nonzero(ranks < 2))])
        return History(self.rows[kept], self.numbers[kept])
