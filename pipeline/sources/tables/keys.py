"""Whether a table is long, with a row for each reading; which columns name its sensors; and their step."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from ormf.batches import batches
from ormf.pipeline.sources.base import Conventions
from ormf.pipeline.sources.tables import names
from ormf.pipeline.sources.tables.roles import Roles

FILE = "file name"
"""A column that a file of a folder is given, for when nothing else names its sensor."""
FEW_VALUES = 4
"""With more columns of values than this, a row is a fair sample on its own."""
ROWS_AT_ONCE = 1 << 16
_SAMPLED_ROWS = 1 << 15
_MOST_KEYS, _MOST_CANDIDATES = 3, 12
_STEADY = 0.6  # of the steps, where chance would put up to half near the usual one
_TIME = "\0time"  # no column has this name
_ROUND_STEPS = np.outer([1, 60], [1, 2, 3, 4, 5, 6, 10, 12, 15, 20, 30]).ravel().tolist()
_ROUND_STEPS += [3600 * hours for hours in (1, 2, 3, 4, 6, 8, 12, 24, 48, 72, 168)]


def ticks(times: np.ndarray) -> np.ndarray:
    """Dates as microseconds, so that any year fits. Other numbers become floats."""
    return times.astype("M8[us]").view(np.int64) if times.dtype.kind == "M" else times.astype(np.float64)


def blocks(roles: Roles) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Ranges of rows, each with which of them have a time, and those times as `ticks`."""
    size = max(ROWS_AT_ONCE * 8 // max(len(roles.table.columns), 8), 1)
    for rows in itertools.starmap(slice, batches(0, roles.table.n_rows, size)):
        times = roles.times(rows) if roles.elapsed is None else roles.label(roles.elapsed, rows)
        yield rows, times == times, ticks(times[times == times])


def as_name(label: Any) -> str:
    return " ".join(normalize("NFC", f"{label:.15g}" if isinstance(label, float) else str(label)).split())


def combined(columns: Iterable[Any], n_rows: int) -> np.ndarray:
    """A number from 0 on for each different row of these labels."""
    codes = np.zeros(n_rows, np.int64)
    for column in columns:
        own, labels = pd.factorize(column, use_na_sentinel=False)
        codes = pd.factorize(codes * len(labels) + own)[0]
    return codes


def value_columns(roles: Roles, keys: Container[str]) -> list[int]:
    """Beside a column that is called the value, some only say more about that value."""
    titles = {
        at: roles.name(at) for at in roles.features if roles.name(at) not in keys and roles.is_taken(at)
    }
    has_value = roles.chosen is None and any(map(names.VALUE.fullmatch, titles.values()))
    others = (names.ABOUT_A_READING, names.SENSOR) if has_value else ()
    return [at for at, name in titles.items() if not any(each.fullmatch(name) for each in others)]


def candidates(roles: Roles) -> list[str]:
    """The columns that may name sensors, the likeliest first. A job that has taken the table as wide goes on so."""
    table, features, places = roles.table, roles.features, roles.places
    is_wide = sum(roles.name(at) in roles.request.known_features for at in features) > 1
    if is_wide or not features or not (roles.clock or roles.elapsed is not None):
        return []
    found = [
        at for at in roles.labels if at != roles.elapsed and roles.label(at, table.head).dtype.kind != "M"
    ]
    for at in features if len(features) > 1 else ():
        is_narrow = len(features) <= FEW_VALUES + 1 and not names.VALUE.fullmatch(roles.name(at))
        if is_narrow or names.SENSOR.fullmatch(roles.name(at)):
            head = np.nan_to_num(table.numbers(table.head, [at], np.float64), posinf=0.5, neginf=0.5)
            found += [] if (head % 1).any() else [at]

    def rank(name: str) -> tuple[Any, ...]:
        return name == FILE, not names.SENSOR.fullmatch(name), places[name] in features, name

    return sorted({*map(roles.name, found)} - ({FILE} if len(features) > 1 else set()), key=rank)[
        :_MOST_CANDIDATES
    ]


class Sample:
    """The earliest rows of a table, wherever in its files they stand."""

    def __init__(self, first: Roles) -> None:
        self._first, self._rows, self._end = first, list[pd.DataFrame](), np.inf
        self._names, self._numbers = candidates(first), {FILE, *map(first.name, first.features)}
        self._named = [
            name for name in self._names if names.SENSOR.fullmatch(name) and name not in self._numbers
        ]
        few = (
            first.features if len(first.features) <= _MOST_CANDIDATES else []
        )  # a head may cost a whole chunk
        empty = {at for at in few if np.isnan(first.table.numbers(first.table.head, [at], np.float64)).all()}
        self._empty = empty if len(empty) < len(few) else set()

    def add(self, roles: Roles) -> None:
        for rows, is_timed, times in blocks(roles):
            if (is_early := times < self._end).any():
                kept, own = np.flatnonzero(is_timed)[is_early], roles.places.keys() & self._names
                columns = {name: roles.label(roles.places[name], rows)[kept] for name in own}
                self._rows.append(
                    pd.DataFrame({_TIME: times[is_early]} | dict.fromkeys(self._names, "") | columns)
                )
            if sum(map(len, self._rows)) > 2 * _SAMPLED_ROWS:
                earliest = pd.concat(self._rows).sort_values(_TIME, kind="stable")[:_SAMPLED_ROWS]
                self._rows, self._end = [earliest], earliest[_TIME].max()

    def settle(self, conventions: Conventions) -> None:
        """Fill in the keys and the step, if the table is long."""
        if not self._rows:
            return
        rows = pd.concat(self._rows).sort_values(_TIME, kind="stable", ignore_index=True)
        for series in self._ways(rows):
            values = [
                self._first.name(at)
                for at in value_columns(self._first, series.keys)
                if at not in self._empty
            ]
            if values and self._is_long(series, values):
                # A sensor may yet come that differs only in a column which has been the same so far.
                conventions.keys = {
                    key: as_name(rows[key][0]) for key in self._named if rows[key].nunique() == 1
                }
                conventions.keys |= dict.fromkeys(series.keys)
                conventions.value = next(
                    filter(names.VALUE.fullmatch, values), None if values[1:] else values[0]
                )
                conventions.step, conventions.shift = series.grid
                return

    def _ways(self, rows: pd.DataFrame) -> Iterator[_Series]:
        """To cut the rows into sensors, the best first: by what is named like one, and the fewest other columns."""
        is_one_time, series = rows[_TIME].nunique() == 1, _Series(rows, (), self._first.clock is not None)
        varied = (name for name in self._names if rows[name].nunique() > 1)
        others = [name for name in varied if is_one_time or not rows[name].is_unique]
        for name in self._named:
            if name in others and (finer := series.by(name)).n_sensors > series.n_sensors:
                series = finer
        others = [name for name in others if name not in series.keys and not (name == FILE and self._named)]
        choices = (more for count in range(_MOST_KEYS + 1) for more in itertools.combinations(others, count))
        # A few readings may be sent again.
        if found := next(
            (each for each in itertools.starmap(series.by, choices) if each.repeated < 0.05), None
        ):
            # Sensors that keep their own moments are told apart only by their steady steps.
            if not found.keys or found.steadiness < _STEADY:
                yield from (each for each in map(found.by, others) if each.steadiness >= _STEADY)
            yield from [found] if found.keys else []
        if self._named:
            yield series if series.keys else series.by(self._named[0])

    def _is_long(self, series: _Series, values: Sequence[str]) -> bool:
        is_named = all(names.SENSOR.fullmatch(key) for key in series.keys)
        are_numbers = bool(self._numbers & {*series.keys})
        is_value = len(values) == 1 and names.VALUE.fullmatch(values[0])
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
            return series.steadiness >= _STEADY and (is_named or len(values) == 1)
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
        return combined((self.rows[key] for key in self.keys), len(self.rows))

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
        alike = usual.index[usual.between(fastest, 1.5 * fastest)]
        step = _rounded(steps[steps.index.isin(alike)].median(), self.steadiness >= _STEADY)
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


def _rounded(micros: float, is_steady: bool) -> int:
    """To a step that clocks are set to, if one is near, and else to two digits."""
    nearest = min(_ROUND_STEPS, key=lambda seconds: abs(np.log(micros / 1e6 / seconds)))
    if abs(micros / 1e6 / nearest - 1) < (0.08 if is_steady else 0.3):
        return int(nearest * 10**6)
    unit = next((each * 10**6 for each in (86400, 3600, 60) if micros >= 2e6 * each), 1)
    return max(round(float(f"{micros / unit:.2g}") * unit), 1)
