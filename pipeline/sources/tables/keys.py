"""Whether a table is long, with a row for each reading; which columns name its sensors; and their step."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from ormf.pipeline.sources.base import Conventions
from ormf.pipeline.sources.ranges import batches
from ormf.pipeline.sources.tables import names
from ormf.pipeline.sources.tables.roles import Roles

FILE = "file name"
"""A column that a file of a folder is given, for when nothing else names its sensor."""
FEW_VALUES = 4
"""With more columns of values than this, a row is a fair sample on its own."""
ROWS_AT_ONCE = 1 << 16
_SAMPLED_ROWS = 1 << 15
_MOST_KEYS, _MOST_CANDIDATES = 3, 12
_TIME = "\0time"  # no column has this name
_ROUND_STEPS = np.outer([1, 60], [1, 2, 3, 4, 5, 6, 10, 12, 15, 20, 30]).ravel().tolist()
_ROUND_STEPS += [3600 * hours for hours in (1, 2, 3, 4, 6, 8, 12, 24, 48, 72, 168)]


def ticks(times: np.ndarray) -> np.ndarray:
    """Dates as microseconds, so that any year fits. Other numbers become floats."""
    return times.astype("M8[us]").view(np.int64) if times.dtype.kind == "M" else times.astype(np.float64)


def time_column(roles: Roles) -> int | None:
    """Without dates, a column of numbers that is named like a time."""
    timed = (place for place in roles.labels if names.is_time_name(roles.name(place)))
    return next((at for at in timed if roles.label(at, roles.table.head).dtype.kind in "iuf"), None)


def blocks(roles: Roles) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Ranges of rows, each with which of them have a time, and those times as `ticks`."""
    place, width = None if roles.clock else time_column(roles), len(roles.table.columns)
    for start, stop in batches(0, roles.table.n_rows, max(ROWS_AT_ONCE * 8 // max(width, 8), 1)):
        times = roles.times(slice(start, stop)) if place is None else roles.label(place, slice(start, stop))
        yield slice(start, stop), times == times, ticks(times[times == times])


def as_name(label: Any) -> str:
    return " ".join(normalize("NFC", f"{label:.15g}" if isinstance(label, float) else str(label)).split())


def value_columns(roles: Roles, keys: Iterable[str]) -> list[int]:
    """Beside a column that is called the value, some only say more about that value."""
    places = [at for at in roles.features if roles.name(at) not in keys and roles.is_taken(at)]
    if roles.chosen is None and any(names.VALUE.fullmatch(roles.name(at)) for at in places):
        return [
            at
            for at in places
            if not (names.ABOUT_A_READING.fullmatch(roles.name(at)) or names.SENSOR.fullmatch(roles.name(at)))
        ]
    return places


def candidates(roles: Roles) -> list[int]:
    """The columns that may name sensors, the likeliest first."""
    table, known, place = (
        roles.table,
        roles.request.known_features,
        None if roles.clock else time_column(roles),
    )
    if not (roles.clock or place is not None) or sum(roles.name(at) in known for at in roles.features) > 1:
        return []
    found = [
        at
        for at in roles.labels
        if at != place and roles.label(at, slice(0, min(table.n_rows, 1))).dtype.kind != "M"
    ]
    numbers = [
        at
        for at in roles.features
        if len(roles.features) <= FEW_VALUES + 1 or names.SENSOR.fullmatch(roles.name(at))
    ]
    if numbers and len(roles.features) > 1:
        is_whole = ~(
            np.nan_to_num(table.numbers(table.head, numbers, np.float64), posinf=0.5, neginf=0.5) % 1
        ).any(axis=0)
        found += [
            at for at in itertools.compress(numbers, is_whole) if not names.VALUE.fullmatch(roles.name(at))
        ]
    found = [at for at in found if roles.name(at) and (roles.name(at) != FILE or len(roles.features) == 1)]

    def rank(at: int) -> tuple[Any, ...]:
        return (
            roles.name(at) == FILE,
            not names.SENSOR.fullmatch(roles.name(at)),
            at in roles.features,
            roles.name(at),
        )

    return sorted(found, key=rank)[:_MOST_CANDIDATES]


class Sample:
    """The earliest rows of a table, wherever in its files they stand."""

    def __init__(self, first: Roles) -> None:
        self._first, self._rows, self._end = first, list[pd.DataFrame](), np.inf
        self._names = [first.name(at) for at in candidates(first)]
        self._numbers = {first.name(at) for at in first.features} | {FILE}
        self._is_dated = first.clock is not None

    def add(self, roles: Roles) -> None:
        places = {roles.name(at): at for at in [*roles.labels, *roles.features]}
        for rows, is_timed, times in blocks(roles):
            if (is_early := times < self._end).any():
                kept = np.flatnonzero(is_timed)[is_early]
                columns = {
                    name: roles.label(places[name], rows)[kept] if name in places else ""
                    for name in self._names
                }
                self._rows.append(pd.DataFrame({_TIME: times[is_early], **columns}))
            if sum(map(len, self._rows)) > 2 * _SAMPLED_ROWS:
                every = pd.concat(self._rows)
                self._end = np.partition(every[_TIME], _SAMPLED_ROWS)[_SAMPLED_ROWS]
                is_late = (
                    every[_TIME] >= self._end
                    if every[_TIME].min() < self._end
                    else np.arange(len(every)) >= _SAMPLED_ROWS
                )
                self._rows, self._end = [every[~is_late]], self._end

    def settle(self, conventions: Conventions) -> None:
        """Fill in the keys and the step, if the table is long."""
        rows = pd.concat([*self._rows] or [pd.DataFrame(columns=[_TIME, *self._names])]).sort_values(
            _TIME, kind="stable"
        )
        for series in self._readings(rows.reset_index(drop=True)) if len(rows) else ():
            values = value_columns(self._first, series.keys)
            if values and self._is_long(series, values):
                # A sensor may yet come that differs only in a column which has been the same so far.
                usual = [
                    name for name in self._names if names.SENSOR.fullmatch(name) and name not in self._numbers
                ]
                conventions.keys = {
                    name: as_name(rows[name].iloc[0]) for name in usual if rows[name].nunique() == 1
                }
                conventions.keys |= dict.fromkeys(series.keys)
                plain = [
                    at for at in values if len(values) == 1 or names.VALUE.fullmatch(self._first.name(at))
                ]
                conventions.value = self._first.name(plain[0]) if plain else None
                conventions.step, conventions.shift = series.grid
                return

    def _readings(self, rows: pd.DataFrame) -> Iterator[_Series]:
        """Ways to cut the rows into sensors, the best first."""
        is_one_time = rows[_TIME].nunique() == 1
        usable = [
            name
            for name in self._names
            if rows[name].nunique() > 1 and (is_one_time or not rows[name].is_unique)
        ]
        series = _Series(rows, (), self._is_dated)
        named = [name for name in self._names if names.SENSOR.fullmatch(name) and name not in self._numbers]
        for name in named:
            if name in usable and (finer := series.by(name)).n_sensors > series.n_sensors:
                series = finer
        others = [name for name in usable if name not in series.keys]
        choices = (more for count in range(_MOST_KEYS + 1) for more in itertools.combinations(others, count))
        # A few readings may be sent again.
        for finer in (series.by(*more) for more in choices if FILE not in more or not named):
            if finer.repeated < 0.05:
                # Sensors that keep their own moments are not told apart by their times, but by their steady steps.
                if not finer.keys or finer.steadiness < 0.6:
                    yield from (each for name in others if (each := finer.by(name)).steadiness >= 0.6)
                yield from [finer] if finer.keys else []
        yield from [series if series.keys else series.by(*named[:1])] if named else []

    def _is_long(self, series: _Series, values: Sequence[int]) -> bool:
        is_named = all(names.SENSOR.fullmatch(key) for key in series.keys)
        are_numbers = bool(self._numbers & {*series.keys})
        is_value = len(values) == 1 and names.VALUE.fullmatch(self._first.name(values[0]))
        if len(values) == 1 and is_named and (is_value or not are_numbers):
            return series.repeated < 0.5
        n_times = len(np.unique(series.gridded()))
        per_time, is_shared = len(series.times) / n_times, not series.grid[0]
        if (
            per_time < 1.5
            or series.repeated > 0.25
            or (len(values) > FEW_VALUES and not is_named and series.n_sensors > n_times)
        ):
            return False
        if (
            are_numbers and not is_named
        ):  # whole numbers are names only if the same ones come at nearly every time
            return is_shared and per_time > 0.9 * series.n_sensors and (n_times > 1 or FILE in series.keys)
        if not is_shared:
            return series.steadiness >= 0.6 and (is_named or len(values) == 1)
        return per_time >= series.n_sensors / 2 or (not are_numbers and (is_named or len(values) == 1))


@dataclass(frozen=True)
class _Series:
    """Rows in order of time, cut into sensors by some of their columns."""

    rows: pd.DataFrame
    keys: tuple[str, ...]
    is_dated: bool

    def by(self, *more: str) -> _Series:
        return replace(self, keys=(*self.keys, *more))

    @cached_property
    def times(self) -> np.ndarray:
        return self.rows[_TIME].to_numpy()

    @cached_property
    def sensors(self) -> np.ndarray:
        if not self.keys:
            return np.zeros(len(self.rows), int)
        return self.rows.groupby(list(self.keys), sort=False, dropna=False).ngroup().to_numpy()

    @property
    def n_sensors(self) -> int:
        return int(self.sensors.max()) + 1

    @cached_property
    def steps(self) -> pd.Series:
        """Between each sensor's readings, with the sensor as the index."""
        order = np.argsort(self.sensors, kind="stable")
        sensors = self.sensors[order]
        return pd.Series(np.diff(self.times[order]), sensors[1:])[np.diff(sensors) == 0]

    @property
    def repeated(self) -> float:
        """The share of the rows that have the sensor and the time of another."""
        return float((self.steps == 0).sum() / len(self.rows))

    @property
    def steadiness(self) -> float:
        """The share of the steps that are near their sensor's usual one."""
        usual = self.steps.groupby(level=0).transform("median").to_numpy()
        return float(np.sum(np.abs(self.steps.to_numpy() - usual) < usual / 2) / len(self.rows))

    def gridded(self) -> np.ndarray:
        return on_grid(self.times, *self.grid)

    @cached_property
    def grid(self) -> tuple[int, int]:
        """A common step and its shift, or zeros if the sensors share their times as they are."""
        steps = self.steps[self.steps > 0] * (1 if self.is_dated else 10**6)
        if steps.empty:
            return 0, 0
        # The fastest sensor's, so that none is averaged, unless that would leave nearly all of the table empty.
        usual = steps.groupby(level=0).median()
        rates, choices = usual.to_numpy(), np.quantile(usual, np.linspace(0, 1, 21), method="lower")
        fastest = next(each for each in choices if np.minimum(each / rates, 1).mean() >= 0.1)
        step = _rounded(steps[steps.index.isin(usual.index[usual.between(fastest, 1.5 * fastest)])].median())
        times = self.times if self.is_dated else self.times * 1e6

        def crowding(shift: int) -> tuple[int, int]:
            slots = (times + shift) // step
            return int(pd.DataFrame({"slot": slots, "sensor": self.sensors}).duplicated().sum()), len(
                np.unique(slots)
            )

        if len(np.unique(times)) <= 1.02 * crowding(step // 2)[1]:
            return 0, 0
        return step, min(
            (step * twelfths // 12 for twelfths in (6, 0, 5, 4, 3, 2, 1, -1, -2, -3, -4, -5)), key=crowding
        )


def on_grid(times: np.ndarray, step: int, shift: int) -> np.ndarray:
    """Of `ticks`. The step counts microseconds, or millionths of a time that is no date."""
    if not step:
        return times
    return (
        (times + shift) // step * step
        if times.dtype.kind == "i"
        else (times * 1e6 + shift) // step * step / 1e6
    )


def _rounded(micros: float) -> int:
    """To a step that clocks are set to, if one is near, and else to two digits."""
    nearest = min(_ROUND_STEPS, key=lambda seconds: abs(np.log(micros / 1e6 / seconds)))
    if abs(micros / 1e6 / nearest - 1) < 0.08:
        return int(nearest * 10**6)
    unit = next((each * 10**6 for each in (86400, 3600, 60) if micros >= 2e6 * each), 1)
    return max(round(float(f"{micros / unit:.2g}") * unit), 1)
