"""Samples with their times."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

DAY = 86400.0


@dataclass(frozen=True)
class Series:
    values: np.ndarray
    """(rows, features), with NaN for gaps."""
    times: np.ndarray
    """(rows,), in seconds since 1970 where there are dates, and else in any unit."""
    clock: np.ndarray
    """The same seconds as the local clock shows them, or NaN where there are no dates."""

    @classmethod
    def empty(cls) -> Series:
        return cls(np.zeros((0, 0), np.float32), np.zeros(0), np.zeros(0))

    @classmethod
    def counted(cls, values: np.ndarray) -> Series:
        """Take the rows to be one step apart."""
        return cls(values, np.arange(len(values), dtype=float), np.full(len(values), np.nan))

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, rows: slice | np.ndarray) -> Series:
        return Series(self.values[rows], self.times[rows], self.clock[rows])

    def __add__(self, later: Series) -> Series:
        """Append rows. Features that only they have are gaps in the earlier ones."""
        if not (len(self) and len(later)):
            return self if len(self) else later
        blank = np.full((len(self), later.values.shape[1] - self.values.shape[1]), np.nan, np.float32)
        values = np.vstack([np.hstack([self.values, blank]), later.values])
        return Series(values, np.r_[self.times, later.times], np.r_[self.clock, later.clock])

    def tail(self, count: int) -> Series:
        return self[max(len(self) - count, 0) :]

    @property
    def step(self) -> float:
        """The usual time from one row to the next."""
        steps = np.diff(np.sort(self.times))
        return float(np.median(steps[steps > 0])) if (steps > 0).any() else 1.0
