"""The label columns of a text table, as numbers, times or text."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from ormf.errors import OrmfError
from ormf.pipeline.sources.tables import is_time_name
from ormf.pipeline.sources.text.layout import DATE
from ormf.pipeline.sources.text.numbers import Marks, kind

_EXACT_IN_FLOAT = 2**53
_SERIAL_ZERO, _SERIALS = np.datetime64("1899-12-30", "ns"), (18264, 55153)  # Excel's days; 1950 to 2050
_DATE_NAME = re.compile(r"date([ _]?time)?|time[ _]?stamp|day", re.IGNORECASE)
_DAY_SECONDS = 86400


@dataclass
class LabelColumn:
    """Sees the whole column once, to settle its type, and then converts any part of it. Cells are Arrow text."""

    name: str
    integers: bool = True
    numbers: bool = True
    serials: bool = True
    """Whether every number could be a spreadsheet's count of days."""
    has_hours: bool = False
    largest: float = 0
    formats: list[str] | None = None
    doubtful: str | None = None

    def survey(self, cells: Any, marks: Marks, label: str) -> np.ndarray:
        """Returns which cells of a column of dates hold something else."""
        self.integers = self.integers and _matching(cells, r"^-?(0|[1-9]\d*)$").all().item()
        if self.numbers:
            # One cell spares the work on a column of words. An ID such as 007 is text.
            self.numbers = kind(cells[0].as_py()) != "text" and not _matching(cells, r"^0\d+$").any()
        if self.numbers:
            values, is_bad = marks.numbers(cells)
            self.numbers = not is_bad.any()
            self._survey_numbers(values[np.isfinite(values)])
        if self.formats is None:
            first = next((cell for cell in cells[:100].to_pylist() if kind(cell) != "gap"), None)
            self.formats = None if first is None else _date_formats(first)
        return self._survey_dates(cells, label) if self.formats else np.zeros(len(cells), bool)

    def _survey_numbers(self, values: np.ndarray) -> None:
        self.largest = max(self.largest, float(np.abs(values).max(initial=0)))
        seconds = values * _DAY_SECONDS
        self.serials &= bool(((values > _SERIALS[0]) & (values < _SERIALS[1])).all())
        if self.name.lower() == "time":  # it may be seconds, unless it steps by awkward parts of a day
            self.serials &= bool((np.abs(seconds - seconds.round()) < 0.01).all())
            self.has_hours |= bool((np.abs(values - values.round(3)) > 1e-6).any())

    def _survey_dates(self, cells: Any, label: str) -> np.ndarray:
        parsed = {form: _as_times(cells, form) for form in self.formats or ()}
        failed = np.flatnonzero(np.any([np.isnat(times) for times in parsed.values()], axis=0))
        texts = dict(zip(failed.tolist(), cells.take(failed).to_pylist(), strict=True))
        dated = [row for row, text in texts.items() if text[:1].isdigit() or DATE.match(text)]
        self.formats = [form for form, times in parsed.items() if not np.isnat(times[dated]).any()]
        if not self.formats:
            cell = texts[max(dated[np.isnat(times[dated]).argmax()] for times in parsed.values())]
            raise OrmfError(f"{cell!r} in {label} is not a date like those above it; correct it")
        first, last = parsed[self.formats[0]], parsed[self.formats[-1]]
        differ = np.flatnonzero(first.view(np.int64) != last.view(np.int64))
        self.doubtful = self.doubtful or (cells[differ[0]].as_py() if len(differ) else None)
        return np.isnat(first) & _matching(cells, r"\pL{4}|#")

    def settle(self, label: str) -> np.dtype[Any]:
        if self.formats and len(self.formats) > 1 and self.doubtful:
            raise OrmfError(
                f"In {label}, {self.doubtful!r} may have its day or its month first; write dates as YYYY-MM-DD"
            )
        is_named = self.has_hours or _DATE_NAME.fullmatch(self.name)
        if self.formats or (self.numbers and self.serials and self.largest and is_named):
            return np.dtype("M8[ns]")
        # Whole times are kept as floats, so that rows with a finer step can follow.
        if self.integers and not (is_time_name(self.name) and self.largest < _EXACT_IN_FLOAT):
            return np.dtype(np.int64 if self.largest < 2**63 else object)
        return np.dtype(np.float64 if self.numbers else object)

    def convert(self, cells: Any, marks: Marks, dtype: np.dtype[Any]) -> np.ndarray:
        if self.formats:
            return _as_times(cells, self.formats[0])
        if dtype.kind == "M":
            return _SERIAL_ZERO + np.round(marks.numbers(cells)[0] * _DAY_SECONDS).astype("m8[s]")
        if dtype.kind == "f":
            return marks.numbers(cells)[0]
        return np.asarray(cells.cast(pa.int64()) if dtype.kind == "i" else cells, dtype)


def _matching(cells: Any, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(cells, pattern))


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


def _as_times(cells: Any, form: str) -> np.ndarray:
    times = pd.to_datetime(np.asarray(cells, object), format=form, utc=True, errors="coerce")
    return times.tz_localize(None).as_unit("ns").to_numpy()
