"""A table with a row for each reading, as one with a row for each time and a feature for each sensor and column."""

from __future__ import annotations

import tempfile
import zoneinfo
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from datetime import datetime, timedelta
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from natsort import natsorted

from ormf.errors import OrmfError
from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.fields import Field
from ormf.pipeline.sources.files import UnlikeError
from ormf.pipeline.sources.matching import look_alikes
from ormf.pipeline.sources.ranges import batches
from ormf.pipeline.sources.tables import keys, names
from ormf.pipeline.sources.tables.roles import Roles
from ormf.pipeline.sources.tables.wide import matrix_source, time_coords, value_dtype
from ormf.pipeline.sources.views import mapped

_MOST_CELLS_PER_READING = 1000
_HELD_BYTES = 64 << 20  # a block of rows in pandas, and the pages that it is spread over
_CELLS_AT_ONCE = 1 << 12  # each may lie on a page of its own
_HOUR = 3600 * 10**6


def check_long(roles: Roles) -> None:
    """That a file has the columns of the job's long table."""
    titles, wanted = {column.name for column in roles.table.columns}, roles.request.conventions.keys
    lacking = [name for name, usual in wanted.items() if usual is None and name not in titles]
    lacking += ["of times"] * (not roles.clock and keys.time_column(roles) is None)
    for name in lacking or ["of values"] * (not keys.value_columns(roles, wanted)):
        raise UnlikeError(
            f"{roles.table.label} has no column {name}, unlike the rest of the long table; remove it"
        )


class _Readings:
    """Those of all files, as numbers in a temporary file."""

    def __init__(self, resources: ExitStack) -> None:
        self._file, self._n_blocks = resources.enter_context(tempfile.TemporaryFile()), 0  # noqa: SIM115
        self.sensors: dict[str, int] = {}
        self.columns: dict[str, np.dtype[Any]] = {}
        self.units: dict[tuple[int, str], str] = {}
        self.hours = Counter[int]()
        """The readings in each hour, if their times have no zone."""
        self.n_rows, self.is_zoned = 0, False

    def add(self, roles: Roles) -> None:
        check_long(roles)
        roles.table.is_streamed = True
        usual, places = (
            roles.request.conventions.keys,
            {roles.name(at): at for at in [*roles.labels, *roles.features]},
        )
        values = keys.value_columns(roles, usual)
        for column in (roles.table.columns[at] for at in values):
            self.columns[column.name] = np.result_type(
                self.columns.get(column.name, column.dtype), column.dtype
            )
        columns = np.array([list(self.columns).index(roles.name(at)) for at in values])
        units = next((at for at in roles.labels if names.UNITS.fullmatch(roles.name(at))), None)
        self.is_zoned |= bool(roles.clock and roles.clock.survey.is_zoned)
        for rows, is_timed, times in keys.blocks(roles):
            labels = pd.DataFrame(
                {name: roles.label(places[name], rows)[is_timed] for name in usual if name in places}
            )
            codes = labels.groupby(list(labels), sort=False, dropna=False).ngroup().to_numpy()
            firsts = np.unique(codes, return_index=True)[1]
            own = [
                self._number(zip(labels, each, strict=True), usual)
                for each in labels.iloc[firsts].itertuples(index=False)
            ]
            given = [""] * len(own) if units is None else roles.label(units, rows)[is_timed][firsts]
            for sensor, said in zip(own, given, strict=True):
                for at in values:
                    is_plain = isinstance(said, str) and roles.name(at) == roles.request.conventions.value
                    self.units[sensor, roles.name(at)] = (is_plain and said) or roles.table.columns[at].units
            offsets = roles.offsets(rows)[is_timed] if roles.clock else np.zeros(len(times), np.int32)
            numbers = roles.values(rows, values, value_dtype(roles.request, self.columns.values()))[is_timed]
            for each in times, np.array(own, np.int32)[codes], offsets, columns, numbers:
                np.save(self._file, each)
            self._n_blocks, self.n_rows = self._n_blocks + 1, self.n_rows + len(times)
            if roles.clock:
                self.hours.update(pd.Series(times // _HOUR).value_counts().to_dict())

    def _number(self, labels: Iterable[tuple[str, Any]], usual: dict[str, str | None]) -> int:
        said = [text for name, label in labels if (text := keys.as_name(label)) != usual[name]]
        return self.sensors.setdefault(" ".join(said), len(self.sensors))

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        """Blocks of times, sensors, offsets, the numbers of the columns, and values."""
        self._file.seek(0)
        return ([np.load(self._file) for _ in range(5)] for _ in range(self._n_blocks))


@cache
def _is_repeated_somewhere(hour: int) -> bool:
    """Whether the clocks of any zone showed this hour since 1970 twice."""
    middle = datetime(1970, 1, 1) + timedelta(hours=hour, minutes=45)
    zones = map(zoneinfo.ZoneInfo, _zones()) if middle.hour in (23, 0, 1, 2, 3) else ()
    return any(zone.utcoffset(middle) > zone.utcoffset(middle.replace(fold=1)) for zone in zones)  # type: ignore[operator]


_zones = cache(zoneinfo.available_timezones)


class _Timeline:
    """Times that run on when the clocks go back, so that the readings of the repeated hour stay apart.

    Such an hour has far more readings than those beside it, and they differ.
    """

    def __init__(self, readings: _Readings, step: int, shift: int) -> None:
        self._readings, self._grid, count = readings, (step, shift), readings.hours
        self.is_gridded = bool(step)
        crowded = [hour for hour in count if count[hour] >= 1.5 * max(count[hour - 1], count[hour + 1]) > 0]
        hours = [
            hour
            for hour in crowded
            if step <= _HOUR and not readings.is_zoned and _is_repeated_somewhere(hour)
        ]
        found, first = [], 0
        for times, sensors, _, _, values in readings if hours else ():
            at = np.flatnonzero(np.isin(times // _HOUR, hours))
            total = np.nansum(values[at], axis=1, dtype=np.float64)
            found.append(pd.DataFrame({"time": times[at], "sensor": sensors[at], "value": total}, first + at))
            first += len(times)
        self.hours, self._second = list[int](), np.zeros(0, int)
        """The repeated hours, and the rows that belong to their second passing."""
        rows = pd.concat(found) if found else pd.DataFrame({"time": []})
        for hour, own in rows.groupby(rows["time"] // _HOUR):
            if own.duplicated().mean() < 0.45:
                by_sensor = own.groupby("sensor")["time"]
                has_gone_back = (by_sensor.diff() < 0).groupby(own["sensor"]).cummax()
                self.hours.append(int(hour))
                self._second = np.r_[
                    self._second, own.index[has_gone_back | own.duplicated(["time", "sensor"])]
                ]

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        """The readings' blocks, with these times on their grid."""
        first = 0
        for times, *others in self._readings:
            if self.hours:
                is_second = np.isin(first + np.arange(len(times)), self._second)
                times = times + _HOUR * (np.searchsorted(self.hours, times // _HOUR) + is_second)
            first += len(times)
            yield [keys.on_grid(times, *self._grid), *others]

    def on_the_clock(self, times: np.ndarray) -> np.ndarray:
        changes = (np.array(self.hours, np.int64) + np.arange(1, len(self.hours) + 1)) * _HOUR
        return times - _HOUR * np.searchsorted(changes, times, "right")

    def times(self) -> np.ndarray:
        """Each once, in order."""
        found: list[np.ndarray] = []
        for times, *_ in self:
            found.append(pd.unique(times))
            if sum(map(len, found[1:])) > len(found[0]):  # a table in order of sensor repeats them all
                found = [pd.unique(np.concatenate(found))]
        return np.unique(np.concatenate(found)) if found else np.zeros(0, np.int64)


def long_source(files: Iterable[Roles], resources: ExitStack) -> ArraySource:
    """Each file need be open only until the next is asked for."""
    readings, notes, alerts = _Readings(resources), list[str](), list[str]()
    for roles in files:
        readings.add(roles)
        notes, alerts = [*notes, *roles.status.notes], [*alerts, *roles.status.alerts]
        conventions, place = roles.request.conventions, None if roles.clock else keys.time_column(roles)
        coords = (
            time_coords(roles, None, () if readings.is_zoned else None)
            if place is None
            else {roles.name(place): Field(None)}
        )
        keyed = [at for at in [*roles.labels, *roles.features] if roles.name(at) in conventions.keys]
        roles.describe(
            [*keyed, *([] if place is None else [place])], keys.value_columns(roles, conventions.keys)
        )
    timeline = _Timeline(readings, conventions.step, conventions.shift)
    times, sensors = timeline.times(), natsorted(readings.sensors)
    if len(times) * len(sensors) > _MOST_CELLS_PER_READING * readings.n_rows:
        raise OrmfError(
            f"The readings of {roles.table.label} seldom share a time; round their times to a common step"
        )
    dtype = value_dtype(roles.request, readings.columns.values())
    ranks = np.argsort([readings.sensors[name] for name in sensors])
    wide, offsets, n_crowded = _spread(timeline, times, ranks, len(readings.columns), dtype, resources)

    by = " and ".join(name for name, usual in conventions.keys.items() if usual is None)
    notes.append(
        f"The input is read as a long table, with a feature for each {by}"
        + " and column" * (len(readings.columns) > 1)
    )
    if conventions.step:
        step = timedelta(microseconds=conventions.step) if place is None else f"{conventions.step / 1e6:g}"
        notes.append(
            f"The sensors report at their own moments, so their readings are put on a common step of {step}"
        )
    if n_crowded:
        how = "a step; their mean is taken" if conventions.step else "a time; the later row counts"
        notes.append(f"Some readings of one sensor share {how}")
    roles.status.notes, roles.status.alerts = (*notes, *look_alikes(sensors, "sensors")), tuple(alerts)
    roles.status.roles["Features"] += f", for each {by}"

    for field, values in zip(coords.values(), (timeline.on_the_clock(times), offsets), strict=False):
        field.array = values.view("M8[us]") if values.dtype == np.int64 else values
    pairs = [(sensor, column) for sensor in sensors for column in readings.columns]
    features = [sensor if column == conventions.value else f"{sensor} {column}" for sensor, column in pairs]
    kinds = [
        (
            readings.units.get((readings.sensors[sensor], column), ""),
            dtype if conventions.step else readings.columns[column],
        )
        for sensor, column in pairs
    ]
    stored = Field(wide, held_bytes=roles.table.held_bytes + _HELD_BYTES + 3 * times.nbytes)
    return matrix_source(roles, stored, coords, np.array(features, object), kinds)


def _spread(
    timeline: _Timeline,
    times: np.ndarray,
    ranks: np.ndarray,
    n_columns: int,
    dtype: Any,
    resources: ExitStack,
) -> tuple[Any, np.ndarray, int]:
    """The wide table in a temporary file; the offset of each time; and how many readings met another in their cell."""
    shape, offsets = (len(times), len(ranks) * n_columns), np.zeros(len(times), np.int32)
    if not len(times):
        return np.zeros(shape, dtype), offsets, 0
    files = resources.enter_context(tempfile.TemporaryFile()), tempfile.TemporaryFile()  # noqa: SIM115
    with files[1]:
        wide, counts = (
            np.memmap(file, kind, "w+", shape=shape) for file, kind in zip(files, (dtype, "u4"), strict=True)
        )
        views, n_crowded = (mapped(wide), mapped(counts)), 0
        for own, sensors, own_offsets, columns, values in timeline:
            rows = np.searchsorted(times, own)
            offsets[rows], is_known = own_offsets, ~np.isnan(values)
            cells = ((rows * shape[1] + ranks[sensors] * n_columns)[:, None] + columns)[is_known]
            order = np.argsort(cells, kind="stable")
            cells, values = cells[order], values[is_known][order]
            for part in (slice(*each) for each in batches(0, len(cells), _CELLS_AT_ONCE)):
                np.add.at(counts.reshape(-1), cells[part], np.uint32(1))
                if timeline.is_gridded:
                    np.add.at(wide.reshape(-1), cells[part], values[part])
                else:
                    wide.reshape(-1)[cells[part]] = values[part]
                for view in views:
                    view[:0, :0]  # which gives the pages back
        for start, stop in batches(0, shape[0], max(1, keys.ROWS_AT_ONCE // shape[1])):
            count = views[1][start:stop, :]
            block = views[0][start:stop, :]
            wide[start:stop] = np.where(
                count, block / np.maximum(count, 1) if timeline.is_gridded else block, np.nan
            )
            n_crowded += int(np.count_nonzero(count > 1))
    return views[0], offsets, n_crowded
