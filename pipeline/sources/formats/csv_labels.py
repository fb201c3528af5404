"""The label columns of a text table, as numbers, times or text."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from ormf.errors import OrmfError
from ormf.pipeline.sources.formats.csv_layout import DATE, TableLayout, kind
from ormf.pipeline.sources.tables import is_time_name

_INTEGER = re.compile(r"-?(0|[1-9]\d*)")
_EXACT_IN_FLOAT = 2**53


class LabelColumn:
    """Sees the whole column once, to settle its type, and then converts any part of it."""

    def __init__(self, name: str, table: TableLayout, label: str) -> None:
        self.name, self._table, self._label = name, table, label
        self._numbers = self._integers = True
        self._largest = 0
        self._formats: list[str] | None = None
        self._doubtful: str | None = None

    def survey(self, cells: Sequence[str]) -> None:
        cells = [cell for cell in cells if kind(cell) != "gap"] if not self._integers else cells
        self._integers = self._integers and all(_INTEGER.fullmatch(cell) for cell in cells)
        if self._integers:
            self._largest = max(self._largest, *(abs(int(cell)) for cell in cells))
            return
        cells = [cell for cell in cells if kind(cell) != "gap"]
        if self._numbers:
            try:
                self._numbers = not any(re.fullmatch(r"0\d+", cell) for cell in cells)  # an ID such as 007
                self._as_numbers(cells)
            except ValueError:
                self._numbers = False
        if cells and self._formats is None:
            self._formats = _date_formats(cells[0])
        if cells and self._formats:
            parsed = {form: _as_times(cells, form) for form in self._formats}
            self._formats = [form for form, times in parsed.items() if not np.isnat(times).any()]
            if not self._formats:
                cell = cells[max(int(np.isnat(times).argmax()) for times in parsed.values())]
                raise OrmfError(f"{cell!r} in {self._label} is not a date like those above it; correct it")
            differ = np.flatnonzero(parsed[self._formats[0]] != parsed[self._formats[-1]])
            self._doubtful = self._doubtful or (cells[differ[0]] if len(differ) else None)

    def settle(self) -> np.dtype[Any]:
        if self._formats and len(self._formats) > 1 and self._doubtful:
            raise OrmfError(
                f"In {self._label}, {self._doubtful!r} may have its day or its month first; "
                "write dates as YYYY-MM-DD"
            )
        # Whole times are kept as floats, so that rows with a finer step can follow.
        as_floats = is_time_name(self.name) and self._largest < _EXACT_IN_FLOAT
        if self._integers and not as_floats:
            self.dtype = np.dtype(np.int64 if self._largest < 2**63 else object)
        else:
            self.dtype = np.dtype("M8[ns]" if self._formats else np.float64 if self._numbers else object)
        return self.dtype

    def convert(self, cells: Sequence[str]) -> np.ndarray:
        if self._formats:
            return _as_times(cells, self._formats[0])
        return self._as_numbers(cells) if self.dtype.kind == "f" else np.array(cells, self.dtype)

    def _as_numbers(self, cells: Sequence[str]) -> np.ndarray:
        return np.array([self._table.number(cell) for cell in cells], np.float64)


def _date_formats(cell: str) -> list[str]:
    """The formats in which `cell` is a date. A later day above 12 tells day-first from month-first."""
    if not DATE.match(cell):
        return []
    if re.match(r"\d{4}-\d\d", cell):
        formats: list[Any] = ["ISO8601"]
    elif short := re.fullmatch(r"\d\d?([-/.])\d\d?\1\d\d", cell):  # pandas does not guess two-digit years
        formats = [short[1].join(order) for order in (("%d", "%m", "%y"), ("%m", "%d", "%y"))]
    else:
        with warnings.catch_warnings(action="ignore"):
            formats = [guess_datetime_format(cell, dayfirst=first) for first in (True, False)]
    formats = [form for form in dict.fromkeys(formats) if form and not re.match("%Y.%d|%m\\.", form)]
    return [form for form in formats if not np.isnat(_as_times([cell], form)[0])]


def _as_times(cells: Sequence[str], form: str) -> np.ndarray:
    times = pd.to_datetime(list(cells), format=form, utc=True, errors="coerce")
    return times.tz_localize(None).as_unit("ns").to_numpy()
