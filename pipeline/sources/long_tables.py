"""A table with a row for each reading (time, sensor, value), as one with a column for each sensor."""

from __future__ import annotations

import itertools
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd
from natsort import natsorted

from ormf.errors import OrmfError
from ormf.pipeline.sources.fields import Field
from ormf.pipeline.sources.matching import look_alikes
from ormf.pipeline.sources.views import View, deferred, mapped

_KEY = re.compile(
    r"(sensor|tag|channel|device|station|metric|variable|parameter|series|signal|meter|node|name)([ _]?(id|name|no))?",
    re.IGNORECASE,
)
_VALUE = re.compile(r"_?value|val|reading", re.IGNORECASE)
_ROWS_AT_ONCE = 1 << 16
_SAMPLED_TIMES = 32
_MOST_KEY_COLUMNS = 3
_MOST_CELLS_PER_READING = 1000
HELD_BYTES = 64 << 20  # a block of rows in pandas


@dataclass
class Wide:
    values: Field
    sensors: np.ndarray
    times: np.ndarray
    notes: list[str]


def widen(
    values: Field,
    names: Sequence[str],
    labels: Mapping[str, Any],
    time: str,
    label: str,
    resources: ExitStack,
) -> Wide | None:
    """None unless the table has one column of values, and others that tell readings of one time apart."""
    numbers = {name: _column(values.array, at) for at, name in enumerate(names[: _MOST_KEY_COLUMNS + 2])}
    value = _value_column(numbers) if len(numbers) == len(names) and values.shape[0] else None
    if value is None:
        return None
    columns = {**labels, **numbers}
    candidates = sorted(columns.keys() - {time, value}, key=lambda name: (not _KEY.fullmatch(name), name))
    if not candidates:
        return None
    times, sample = _survey(columns, time, candidates)
    keys = _keys(sample, time, candidates)
    if not keys:
        return None
    found = {sensor for rows in _blocks(columns, keys) for sensor in _sensors(rows, keys)[1]}
    shape, n_readings = (len(times), len(found)), values.shape[0]
    if len(names) > 1 and not _KEY.fullmatch(keys[0]) and 2 * n_readings < shape[0] * shape[1]:
        return None  # whole numbers that are measurements, not names
    if n_readings < 1.5 * len(times) or shape[0] * shape[1] > _MOST_CELLS_PER_READING * n_readings:
        raise OrmfError(f"The readings of {label} seldom share a time; round {time} to a common step")
    sensors = pd.Index(natsorted(found))

    def spread() -> View:
        wide = np.memmap(resources.enter_context(tempfile.TemporaryFile()), np.float64, "w+", shape=shape)  # noqa: SIM115
        view, step = mapped(wide), max(1, _ROWS_AT_ONCE // shape[1])
        for first in range(0, shape[0], step):
            wide[first : first + step] = np.nan
            view[:0, :0]  # which gives the pages back
        for rows in _blocks(columns, [time, value, *keys]):
            rows = rows.dropna(subset=[time, value])
            codes, own = _sensors(rows, keys)
            wide[np.searchsorted(times, rows[time].to_numpy()), sensors.get_indexer(own)[codes]] = rows[value]
            view[:0, :0]
        return view

    held_bytes = values.held_bytes + HELD_BYTES + 2 * times.nbytes
    note = f"The input is read as a long table, with a feature for each {' and '.join(keys)}"
    stored = Field(deferred(shape, np.float64, spread), held_bytes=held_bytes)
    return Wide(stored, sensors.to_numpy(str), times, [note, *look_alikes(list(sensors), "sensors")])


def _column(array: Any, at: int) -> View:
    return View(array.shape[:1], np.float64, lambda box: np.asarray(array[box[0], at : at + 1], float)[:, 0])


def _value_column(numbers: Mapping[str, View]) -> str | None:
    """The only column of numbers that cannot be names, or the one called value beside a sensor's name."""
    is_whole = {
        name: not (np.nan_to_num(each[(slice(0, 1000),)]) % 1).any() for name, each in numbers.items()
    }
    unnamed = [name for name in numbers if not (is_whole[name] and _KEY.fullmatch(name))]
    others = [name for name in unnamed if not is_whole[name]] if len(unnamed) == 2 else unnamed
    called = [name for name in unnamed if _VALUE.fullmatch(name)]
    return next((names[0] for names in (unnamed, called, others) if len(names) == 1), None)


def _blocks(columns: Mapping[str, Any], names: Sequence[str]) -> Iterator[pd.DataFrame]:
    for first in range(0, columns[names[0]].shape[0], _ROWS_AT_ONCE):
        yield pd.DataFrame({name: columns[name][(slice(first, first + _ROWS_AT_ONCE),)] for name in names})


def _survey(columns: Mapping[str, Any], time: str, others: list[str]) -> tuple[np.ndarray, pd.DataFrame]:
    """All times in order, and all rows of a few of them, wherever they stand."""
    times, sample = list[np.ndarray](), []
    for rows in _blocks(columns, [time, *others]):
        times.append(rows[time].dropna().drop_duplicates().to_numpy())
        sample.append(rows[rows[time].isin(times[0][:_SAMPLED_TIMES])])
        if sum(map(len, times[2:])) > len(times[min(1, len(times) - 1)]) + _ROWS_AT_ONCE:
            times[1:] = [np.unique(np.concatenate(times[1:]))]  # a table in order of sensor repeats them all
    return np.unique(np.concatenate(times)), pd.concat(sample).drop_duplicates()


def _keys(sample: pd.DataFrame, time: str, candidates: list[str]) -> list[str]:
    """The fewest columns that tell the readings of each time apart, and that are not just row numbers."""
    several_times = sample[time].nunique() > 1
    usable = [
        name
        for name in candidates
        if sample[name].nunique() > 1 and not (several_times and sample[name].is_unique)
    ]
    sample = sample[[time, *usable]].drop_duplicates()
    for count in range(1, _MOST_KEY_COLUMNS + 1):
        for keys in itertools.combinations(usable, count):
            if sample.duplicated([time, *keys]).mean() < 0.05:  # a few readings may be sent again
                return list(keys) if sample[time].duplicated().any() or _KEY.fullmatch(keys[0]) else []
    return []


def _sensors(rows: pd.DataFrame, keys: list[str]) -> tuple[np.ndarray, list[str]]:
    """The names of the sensors in some rows, after each row's place among them."""
    groups = rows.groupby(keys, sort=False, dropna=False)
    own = rows.loc[groups.cumcount() == 0, keys].itertuples(index=False)
    names = [
        " ".join(f"{part:.15g}" if isinstance(part, float) else str(part) for part in each) for each in own
    ]
    return groups.ngroup().to_numpy(), [" ".join(normalize("NFC", name).split()) for name in names]
