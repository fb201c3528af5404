"""All that the detector hands from one call to the next."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ormf.learner.time.series import Series
from ormf.monitoring.history import History
from ormf.monitoring.incidents import Incident
from ormf.monitoring.marks import Mark
from ormf.monitoring.model import Filter, Model
from ormf.monitoring.signs import Running
from ormf.monitoring.traces import Trace
from ormf.monitoring.usual import Tally, Usual

FIRST_FIT = 32
"""The rows that the first model is fitted to."""


@dataclass(frozen=True)
class Former:
    """What was normal before the last change that was adopted, so that its return is known."""

    number: int
    """Of the incident."""
    model: Model
    usual: Usual
    since: np.ndarray


@dataclass
class Detector:
    """A period is a day, or as many days as have enough rows. The functions that take a state never change it."""

    history: History
    since: np.ndarray
    """The row from which each channel is learned."""
    usual: Usual
    tally: Tally
    running: Running
    filter: Filter
    pauses: np.ndarray = field(default_factory=lambda: np.zeros((1, 2)))
    """The two longest steps between rows in each of the last periods, with the one under way."""
    newest: float = -np.inf
    """The latest time so far. A step from minus infinity is no pause."""
    model: Model | None = None
    former: Former | None = None
    n_rows: int = 0
    n_fitted: int = 0
    """The rows that had come when the model was fitted."""
    due: int = FIRST_FIT
    """The rows at the end of the period under way. The first periods are short, and grow."""
    period: int = 1
    """The rows of a whole one."""
    n_incidents: int = 0
    traces: tuple[Trace, ...] = ()
    incidents: tuple[Incident, ...] = ()
    """Those that are no longer open, while the history has their rows or a mark says that they were fine."""
    marks: tuple[Mark, ...] = ()

    @classmethod
    def blank(cls, width: int) -> Detector:
        """Return the state before the first row of so many channels."""
        parts = Usual.empty(width), Tally.empty(width), Running.blank(width), Filter.blank(width)
        return cls(History.empty(width), np.zeros(width, int), *parts)

    @property
    def width(self) -> int:
        return len(self.since)

    def padded(self, width: int) -> Detector:
        """Append channels that have never had a value. The model has yet to be fitted to them."""

        def pad(values: np.ndarray, blank: float = 0) -> np.ndarray:
            return np.pad(
                values, [(0, 0)] * (values.ndim - 1) + [(0, width - self.width)], constant_values=blank
            )

        def all_padded(part: Any) -> Any:
            return replace(part, **{name: pad(each) for name, each in vars(part).items() if np.ndim(each)})

        rows = self.history.rows
        return replace(
            self,
            history=replace(self.history, rows=Series(pad(rows.values, np.nan), rows.times, rows.clock)),
            since=pad(self.since),
            usual=replace(self.usual, sizes=pad(self.usual.sizes, np.nan)),
            tally=replace(self.tally, sums=pad(self.tally.sums)),
            running=all_padded(self.running),
            traces=tuple(map(all_padded, self.traces)),
            former=None,
        )
