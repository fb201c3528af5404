"""What each column of a table is: its time, a label or a feature."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pandas as pd

from ormf.errors import OrmfError
from ormf.pipeline.sources.base import Conventions, Request
from ormf.pipeline.sources.files import AmbiguousDatesError, UnreadableError
from ormf.pipeline.sources.matching import listed
from ormf.pipeline.sources.tables import clocks, names
from ormf.pipeline.sources.tables.clocks import Clock
from ormf.pipeline.sources.tables.dates import Stamps
from ormf.pipeline.sources.tables.table import TEXT, FrameTable, Table, label_values
from ormf.pipeline.sources.variables import split_names

_INFLUX_BOOKKEEPING = {"result", "table", "_start", "_stop"}
_FLUXNET_GAP = -9999
_FEWEST_STEPS = 4  # of 1 in a row, which counts of events may take by chance
_MOST_LOGGED = 500  # columns. A wider table, as of sample_1 to sample_9000, is no logger's
_NEAR = np.timedelta64(32, "D")  # the most between a row's time and the end of its period


def check_chosen(request: Request, label: str) -> None:
    """On a first run, each name of `--var` must be that of a column in some file."""
    seen = request.seen_columns
    for name in split_names(request.var, seen) if request.var and seen and not request.known_features else ():
        if name.strip().casefold() not in map(str.casefold, seen):
            raise OrmfError(f"{label} has no column {name!r}; choose with --var from {listed([*seen], 20)}")


def times_in(frame: pd.DataFrame, conventions: Conventions) -> np.ndarray | None:
    """The time of each row, in the frame's own order, if that can be told."""
    with suppress(OrmfError):
        if clock := Roles(FrameTable(frame, "The labels"), Request(conventions=conventions)).clock:
            return clock.read(slice(0, len(frame))).times
    return None


class Roles:
    """Its rows run from the oldest to the newest, even if the file begins with the newest."""

    def __init__(self, table: Table, request: Request) -> None:
        self.table, self.status, self.request = table, table.status, request
        titles = [column.name for column in table.columns]
        self.gaps = [_FLUXNET_GAP] * ("TIMESTAMP_START" in titles)
        self.chosen = self._chosen(titles)
        """The columns that `--var` names, if it names any."""
        bookkeeping = _INFLUX_BOOKKEEPING if "_time" in titles else ()
        self._left_out = {at for at, name in enumerate(titles) if name in bookkeeping}
        found = [clock for clock in clocks.candidates(table) if not self._left_out & {*clock.columns}]
        self.clock = self._main_clock(found)
        self.features: list[int] = []
        self.labels: dict[int, Callable[[slice], np.ndarray]] = {}
        """Each column that is neither the time nor a feature, with what reads its rows as the file has them."""
        self._sort_out({each.places[0]: each for each in found if len(each.places) == 1 and not each.addends})
        self.places = {self.name(at): at for at in [*self.labels, *self.features]}
        steps = np.diff(self.clock.head).astype(np.int64) if self.clock else np.zeros(0)
        self.is_reversed = bool(np.count_nonzero(steps < 0) > 3 * np.count_nonzero(steps > 0))
        timed = (at for at in self.labels if names.is_time_name(titles[at]) and not self.clock)
        self.elapsed = next((at for at in timed if self._has_numbers(at)), None)
        """Without a `clock`, a column of numbers that is named like a time."""
        self._stamps = lru_cache(maxsize=1)(self._read_stamps)

    def _chosen(self, titles: list[str]) -> set[int] | None:
        sheet, var, places = self.table.sheet, self.request.var, {name: at for at, name in enumerate(titles)}
        asked = [name.strip() for name in split_names(var, {*places, sheet or ""})] if var else []
        self.request.seen_columns.update(dict.fromkeys(filter(None, [*titles, sheet]) if asked else ()))
        self.variable = sheet if sheet and len(asked) == 1 else self.request.var
        if len(asked) == bool(sheet):
            return None
        places = {name.casefold(): at for name, at in places.items()} | places
        return {at for name in asked if (at := places.get(name, places.get(name.casefold()))) is not None}

    def _main_clock(self, found: list[Clock]) -> Clock | None:
        table, conventions = self.table, self.request.conventions
        found = [clocks.with_time_of_day(each) for each in found]
        fine_days = [each.days[0] for each in found if (each.days != each.head).any()]

        def rank(clock: Clock) -> tuple[bool, ...]:
            name, is_in_path = table.columns[clock.places[0]].name, table.is_constant(clock.places[0])
            is_coarser = (clock.days == clock.head).all() and np.isin(clock.days[:1], fine_days).any()
            is_still = len(np.unique(clock.head)) < 2 and not names.is_time_name(name)
            chosen = name not in self.request.sample_dims, name != conventions.dim
            return *chosen, is_in_path, bool(is_coarser), is_still, bool(names.END.fullmatch(name))

        for clock in sorted(found, key=rank) if len(found) > 1 else found:
            if clock.survey.forms:
                self._report(clock)
                return self._without_cut_line(clock.settled(conventions))
            problem = f"{clock.survey.failure!r} in {table.label} is not a date like those above it"
            if names.is_time_name(table.columns[clock.places[0]].name):
                raise UnreadableError(f"{problem}; correct it")
            self.status.notes += (f"{problem}, so column {clock.name} is not taken as the time",)
        for place, column in enumerate(table.columns) if not found and table.n_rows else ():
            if column.dtype == TEXT and names.is_time_name(column.name) and not self._has_numbers(place):
                note = f"Column {column.name} holds no dates that ormf can read, so the rows have no time"
                self.status.notes += (f"{note}; write them like 2024-05-20 14:30:00",)
        return None

    def _has_numbers(self, place: int) -> bool:
        return _labels(self.table, place, self.table.head).dtype.kind in "iuf"

    def _report(self, clock: Clock) -> None:
        survey, label = clock.survey, self.table.label
        if survey.word:
            problem = f"{label} has {survey.word[:40]!r} in column {clock.name}"
            self.status.alerts += (f"{problem}, so that row has no time",)
        elif survey.n_blank:
            self.status.notes += (f"{survey.n_blank:,} row(s) of {label} have no time",)
        if survey.unknown_zone:
            note = f"The time zone {survey.unknown_zone} is unknown or ambiguous, so times stay as written"
            self.status.notes += (note,)

    def _without_cut_line(self, clock: Clock) -> Clock:
        table = self.table
        if self.status.unsettled and np.isnat(clock.read(slice(table.n_rows - 1, table.n_rows)).times[0]):
            table.n_rows, self.status.unsettled, self.status.modified = table.n_rows - 1, 0, None
            self.status.notes += (f"The last line of {table.label} is cut short; a later run takes it",)
        return clock

    def _sort_out(self, others: dict[int, Clock]) -> None:
        table, taken = self.table, self._left_out.union(self.clock.columns if self.clock else ())
        for place, column in enumerate(table.columns):
            if place in taken:
                continue
            is_label = column.dtype == TEXT or column.is_label
            is_label = is_label or bool(column.name and names.is_label_name(column.name, not self.features))
            if column.dtype != TEXT and self.chosen and place in self.chosen:
                self.features.append(place)
            elif place in others and (clock := self._other_clock(others[place], is_label)):
                self.labels[place] = partial(_times, clock)
            elif is_label or self._is_counter(place):
                self.labels[place] = partial(_labels, table, place)
            else:
                self.features.append(place)

    def _other_clock(self, clock: Clock, is_label: bool) -> Clock | None:
        """Numbers that could be measurements are dates only if they keep near the table's time."""
        is_near = self.clock and (np.abs(clock.head[:1, None] - self.clock.head[:1]) < _NEAR).any()
        if (is_label or is_near) and not self.table.is_constant(clock.places[0]) and clock.survey.forms:
            with suppress(AmbiguousDatesError):
                return clock.settled(replace(self.request.conventions))
        return None

    def _is_counter(self, place: int) -> bool:
        """By its name and its steps of 1. A file that is too short to show those follows the others."""
        name, counters = self.name(place), self.request.conventions.counters
        if name not in counters and len(self.table.columns) <= _MOST_LOGGED and names.hints_at_counter(name):
            steps = np.diff(self.table.numbers(self.table.head, [place], np.float64)[:, 0])
            n_counted = max(np.sum(steps == 1), np.sum(steps == -1))
            counters += [name] if n_counted > max(0.9 * len(steps), _FEWEST_STEPS) else []
        return name in counters

    def name(self, place: int) -> str:
        return self.table.title(place)

    def is_taken(self, place: int) -> bool:
        return self.chosen is None or place in self.chosen

    def _in_order(self, read: Callable[[slice], Any], rows: slice) -> np.ndarray:
        end = self.table.n_rows
        return read(slice(end - rows.stop, end - rows.start))[::-1] if self.is_reversed else read(rows)

    def _read_stamps(self, start: int, stop: int) -> Stamps:
        assert self.clock
        return self.clock.read(slice(start, stop))

    def times(self, rows: slice) -> np.ndarray:
        return self._in_order(lambda rows: self._stamps(rows.start, rows.stop).times, rows)

    def offsets(self, rows: slice) -> np.ndarray:
        return self._in_order(lambda rows: self._stamps(rows.start, rows.stop).offsets, rows)

    def label(self, place: int, rows: slice) -> np.ndarray:
        """Of any column but the time's."""
        return self._in_order(self.labels.get(place, partial(_labels, self.table, place)), rows)

    def values(self, rows: slice, places: Sequence[int], dtype: Any) -> np.ndarray:
        values = self._in_order(lambda rows: self.table.numbers(rows, places, dtype), rows)
        return np.where(np.isin(values, self.gaps), np.nan, values) if self.gaps else values

    def describe(self, labels: Sequence[int], features: Sequence[int]) -> None:
        """For the run's summary."""
        used = {*labels, *features, *(self.clock.columns if self.clock else ())}
        others = [place for place in range(len(self.table.columns)) if place not in used]
        for role, places in ("Labels", labels), ("Features", features), ("Left out", others):
            self.status.roles[role] = listed(list(map(self.name, places)))
        if self.clock:
            order = self.request.conventions.date_order if self.clock.survey.doubt else None
            remarks = [f"read as {order}"] * bool(order) + ["in UTC"] * self.clock.survey.is_zoned
            remarks += ["newest row first"] * self.is_reversed
            self.status.roles["Time"] = ", ".join([self.clock.name, *remarks])


def _times(clock: Clock, rows: slice) -> np.ndarray:
    return clock.read(rows).times


def _labels(table: Table, place: int, rows: slice) -> np.ndarray:
    return label_values(table.cells(rows, place))
