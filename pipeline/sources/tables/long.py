"""A table with a row for each reading, as one with a row for each time and a feature for each sensor and column."""

from __future__ import annotations

import itertools
import math
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from natsort import natsorted

from ormf.batches import batches
from ormf.errors import OrmfError
from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.base import Conventions, runs
from ormf.pipeline.sources.fields import Field
from ormf.pipeline.sources.files import UnlikeError
from ormf.pipeline.sources.matching import look_alikes
from ormf.pipeline.sources.tables import keys, names
from ormf.pipeline.sources.tables.roles import Roles
from ormf.pipeline.sources.tables.wide import matrix_source, time_coords, value_dtype
from ormf.pipeline.sources.times import is_repeated_somewhere
from ormf.pipeline.sources.views import mapped

_MOST_CELLS_PER_READING = 1000
_HELD_BYTES = 64 << 20  # a block of rows in pandas, and the pages that it is spread over
_CELLS_AT_ONCE = 1 << 21  # of the wide table, whose pages count as resident while they are written
_HOUR = 3600 * 10**6


def check_long(roles: Roles) -> None:
    """That a file has the columns of the job's long table."""
    titles, wanted = roles.places, roles.request.conventions.keys
    lacking = [name for name, usual in wanted.items() if usual is None and name not in titles]
    lacking += ["of times"] * (not roles.clock and roles.elapsed is None)
    for name in lacking or ["of values"] * (not keys.value_columns(roles, wanted)):
        problem = f"{roles.table.label} has no column {name}"
        raise UnlikeError(f"{problem}, unlike the rest of the long table; remove it")


class _Block(NamedTuple):
    """Some rows of one file."""

    times: np.ndarray
    sensors: np.ndarray
    offsets: np.ndarray
    values: np.ndarray
    columns: list[int]
    """The number of each column of `values`, among those of all files."""
    file: int


class _Readings:
    """Those of all files, as numbers in a temporary file."""

    def __init__(self, scratch: Any) -> None:
        self._scratch, self._blocks = scratch, list[tuple[Any, ...]]()
        self.sensors: dict[str, int] = {}
        self.columns: dict[str, np.dtype[Any]] = {}
        self.units: dict[tuple[int, str], str] = {}
        self.hours = Counter[int]()
        """The readings in each hour."""
        self.n_rows, self.is_zoned = 0, False

    def add(self, roles: Roles, file: int) -> None:
        check_long(roles)
        table, conventions = roles.table, roles.request.conventions
        values, table.is_streamed = keys.value_columns(roles, conventions.keys), True
        dtype = value_dtype(roles.request, [table.columns[at].dtype for at in values])
        self.is_zoned |= bool(roles.clock and roles.clock.survey.is_zoned)
        for rows, is_timed, times in keys.blocks(roles):
            offsets = roles.offsets(rows) if roles.clock else np.zeros(len(is_timed), np.int32)
            numbers = roles.values(rows, values, dtype)[is_timed]
            # A column with nothing in it, as of remarks, is no measurement of each sensor.
            is_used = ~np.isnan(numbers).all(axis=0) | [roles.name(at) == conventions.value for at in values]
            columns = [self._column(roles, at) for at in itertools.compress(values, is_used)]
            sensors = self._sensors(roles, rows, is_timed, values)
            arrays = times, sensors, offsets[is_timed], numbers[:, is_used]
            forms = [(each.dtype, each.shape) for each in arrays]
            self._blocks.append((self._scratch.tell(), forms, columns, file))
            self._scratch.writelines(each.tobytes() for each in arrays)
            self.n_rows += len(times)
            hours, counts = np.unique(times // _HOUR if roles.clock else [], return_counts=True)
            self.hours.update(dict(zip(hours.tolist(), counts.tolist(), strict=True)))

    def _column(self, roles: Roles, place: int) -> int:
        name, dtype = roles.name(place), roles.table.columns[place].dtype
        self.columns[name] = np.result_type(self.columns.get(name, dtype), dtype)
        return list(self.columns).index(name)

    def _sensors(self, roles: Roles, rows: slice, is_timed: np.ndarray, values: list[int]) -> np.ndarray:
        """The number of each row's sensor. Its name and its units are noted."""
        conventions, places = roles.request.conventions, roles.places
        labels = {key: roles.label(places[key], rows)[is_timed] for key in conventions.keys if key in places}
        codes = keys.combined(labels.values(), int(is_timed.sum()))
        units = [roles.label(places[name], rows)[is_timed] for name in places if names.UNITS.fullmatch(name)]
        numbers = []
        for row in np.unique(codes, return_index=True)[1].tolist():
            words = ((keys.as_name(each[row]), conventions.keys[key]) for key, each in labels.items())
            name = " ".join(word for word, usual in words if word != usual)
            numbers.append(self.sensors.setdefault(name, len(self.sensors)))
            said = units[0][row] if units and isinstance(units[0][row], str) else ""
            for at in values:
                own = said if roles.name(at) == conventions.value else ""
                self.units[numbers[-1], roles.name(at)] = own or roles.table.columns[at].units
        return np.array(numbers, np.int32)[codes]

    def __iter__(self) -> Iterator[_Block]:
        for start, forms, columns, file in self._blocks:
            self._scratch.seek(start)
            arrays = [np.empty(shape, dtype) for dtype, shape in forms]
            for each in arrays:
                self._scratch.readinto(each.reshape(-1).view(np.uint8))
            yield _Block._make([*arrays, columns, file])


def _second_passing(rows: pd.DataFrame) -> np.ndarray:
    """Of the rows of one hour, those that came after the clocks went back. None do if they were only sent twice."""
    is_copy = rows.duplicated(["time", "sensor", "value"])
    # Files that overlap each have both passings.
    series = [rows["sensor"], rows["file"] * (is_copy.mean() > 0.3)]
    has_gone_back = (rows["time"].groupby(series).diff() < 0).groupby(series).cummax()
    is_second = has_gone_back | (rows.groupby([*series, "time"]).cumcount() > 0)
    return rows.index[is_second & ((is_second & ~is_copy).sum() > 0.1 * (~is_copy).sum())].to_numpy()


class _Timeline:
    """Times that run on when the clocks go back, so that the readings of the repeated hour stay apart.

    Such an hour has far more readings than those beside it.
    """

    def __init__(self, readings: _Readings, conventions: Conventions) -> None:
        step, count = conventions.step, readings.hours
        self._readings, self._grid, self.is_gridded = readings, (step, conventions.shift), bool(step)
        crowded = [hour for hour in count if count[hour] >= 1.5 * max(count[hour - 1], count[hour + 1]) > 0]
        may_go_back, found, first = step <= _HOUR and not readings.is_zoned, [], 0
        hours = [hour for hour in crowded if may_go_back and is_repeated_somewhere(hour)]
        for block in readings if hours else ():
            at = np.flatnonzero(np.isin(block.times // _HOUR, hours))
            total = np.nansum(block.values[at], axis=1, dtype=np.float64)
            columns = {"time": block.times[at], "sensor": block.sensors[at], "value": total}
            found.append(pd.DataFrame(columns | {"file": block.file}, first + at))
            first += len(block.times)
        groups = (rows := pd.concat(found)).groupby(rows["time"] // _HOUR) if found else ()
        self._seconds = {hour: second for hour, own in groups if len(second := _second_passing(own))}
        """For each repeated hour, the rows of its second passing."""

    def __iter__(self) -> Iterator[_Block]:
        """The readings, with these times on their grid."""
        first = 0
        for block in self._readings:
            times = block.times
            if self._seconds:
                is_second = np.isin(first + np.arange(len(times)), np.concatenate([*self._seconds.values()]))
                times = times + _HOUR * (np.searchsorted([*self._seconds], times // _HOUR) + is_second)
            first += len(times)
            yield block._replace(times=keys.on_grid(times, *self._grid))

    def on_the_clock(self, times: np.ndarray) -> np.ndarray:
        changes = [(hour + count) * _HOUR for count, hour in enumerate(self._seconds, 1)]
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
    with tempfile.TemporaryFile() as scratch:
        readings, notes, alerts = _Readings(scratch), list[str](), list[str]()
        for number, roles in enumerate(files):
            readings.add(roles, number)
            notes += roles.status.notes
            alerts += roles.status.alerts
            coords = time_coords(roles, None, readings.is_zoned or None)
        conventions, timeline = roles.request.conventions, _Timeline(readings, roles.request.conventions)
        times, sensors = timeline.times(), natsorted(readings.sensors)
        if len(times) * len(sensors) > _MOST_CELLS_PER_READING * readings.n_rows:
            problem = f"The readings of {roles.table.label} seldom share a time"
            raise OrmfError(f"{problem}; round their times to a common step")
        dtype = value_dtype(roles.request, readings.columns.values())
        ranks = np.argsort([readings.sensors[name] for name in sensors])
        wide = _scratch_matrix((len(times), len(sensors) * len(readings.columns)), dtype, resources)
        offsets, is_crowded = _spread(timeline, times, ranks * len(readings.columns), wide)

    notes += [*_describe(roles, len(readings.columns), is_crowded), *look_alikes(sensors, "sensors")]
    roles.status.notes, roles.status.alerts = tuple(dict.fromkeys(notes)), tuple(alerts)
    for field, values in zip(coords.values(), (timeline.on_the_clock(times), offsets), strict=False):
        field.array = values.view("M8[us]") if values.dtype == np.int64 else values
    features, kinds = [], []
    for sensor, (column, own) in itertools.product(sensors, readings.columns.items()):
        features.append(sensor if column == conventions.value else f"{sensor} {column}")
        units = readings.units.get((readings.sensors[sensor], column), "")
        kinds.append((units, np.dtype(np.float64) if conventions.step else own))
    stored = Field(mapped(wide), held_bytes=roles.table.held_bytes + _HELD_BYTES + 3 * times.nbytes)
    return matrix_source(roles, stored, coords, np.array(features, object), kinds)


def _describe(roles: Roles, n_columns: int, is_crowded: bool) -> Iterator[str]:
    """Fill in the summary, and give the notes."""
    conventions, time = roles.request.conventions, roles.elapsed
    labels = [at for name, at in roles.places.items() if name in conventions.keys or at == time]
    roles.describe(labels, keys.value_columns(roles, conventions.keys))
    by = " and ".join(name for name, usual in conventions.keys.items() if usual is None)
    roles.status.roles["Features"] += f", for each {by}"
    yield f"The input is read as a long table, with a feature for each {by}" + " and column" * (n_columns > 1)
    if conventions.step:
        step = timedelta(microseconds=conventions.step) if time is None else f"{conventions.step / 1e6:g}"
        yield f"The sensors report at their own moments, so their readings are put on a common step of {step}"
    if is_crowded:
        how = "a step; their mean is taken" if conventions.step else "a time; the later row counts"
        yield f"Some readings of one sensor share {how}"


def _scratch_matrix(shape: tuple[int, int], dtype: Any, resources: ExitStack) -> np.ndarray:
    """Of zeros."""
    if math.prod(shape) <= keys.ROWS_AT_ONCE:
        return np.zeros(shape, dtype)
    return np.memmap(resources.enter_context(tempfile.TemporaryFile()), dtype, "w+", shape=shape)


def _spread(
    timeline: _Timeline, times: np.ndarray, firsts: np.ndarray, wide: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Fill `wide`, where each sensor has its first column at `firsts`.

    Returns the offset of each time, and whether any readings met in one cell.
    """
    offsets, is_crowded = np.zeros(len(times), np.int32), False
    with ExitStack() as resources:
        counts = _scratch_matrix((len(times), wide.shape[1]), np.uint32, resources)
        views = mapped(wide), mapped(counts)
        for block in timeline:
            rows, is_known = np.searchsorted(times, block.times), ~np.isnan(block.values)
            offsets[rows] = block.offsets
            starts = rows * wide.shape[1] + firsts[block.sensors]
            cells = np.add.outer(starts, np.array(block.columns, np.int64))[is_known]
            order = np.argsort(cells, kind="stable")
            cells, values = cells[order], block.values[is_known][order]
            for part in runs(cells // _CELLS_AT_ONCE):
                np.add.at(counts.reshape(-1), cells[part], np.uint32(1))
                (np.add.at if timeline.is_gridded else np.put)(wide.reshape(-1), cells[part], values[part])
                for view in views:
                    view[:0, :0]  # which gives the pages back
        for start, stop in batches(0, len(times), max(1, keys.ROWS_AT_ONCE // max(wide.shape[1], 1))):
            total, count = (view[start:stop, :] for view in views)
            found = total / np.maximum(count, 1) if timeline.is_gridded else total
            wide[start:stop] = np.where(count, found, np.nan)
            is_crowded |= bool((count > 1).any())
    return offsets, is_crowded
