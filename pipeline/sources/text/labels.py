"""Label columns. Each begins with the types that it may have, and drops those that a cell rules out."""

from __future__ import annotations

import re
import warnings
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from ormf.errors import OrmfError
from ormf.pipeline.sources.tables import is_time_name
from ormf.pipeline.sources.text.blocks import matching
from ormf.pipeline.sources.text.layout import DATE
from ormf.pipeline.sources.text.numbers import kind, numbers

_SERIAL_ZERO, _SERIALS = np.datetime64("1899-12-30", "ns"), (18264, 55153)  # Excel's days; 1950 to 2050


def possible_types(name: str, cells: Any, marks: str) -> list[str]:
    """From a column's first cells: formats of dates, or some of serial, int, float and text, the best first."""
    first = next((cell for cell in cells.to_pylist() if kind(cell) != "gap"), "")
    if DATE.match(first):
        with warnings.catch_warnings(action="ignore"):
            guesses = [guess_datetime_format(first, dayfirst=is_first) for is_first in (True, False)]
        if short := re.fullmatch(r"\d\d?([-/.])\d\d?\1\d\d", first):  # pandas does not guess two-digit years
            guesses = [short[1].join(order) for order in (("%d", "%m", "%y"), ("%m", "%d", "%y"))]
        guesses = ["ISO8601"] if re.match(r"\d{4}-\d\d", first) else list(dict.fromkeys(guesses))
        usual = (form for form in guesses if form and not re.match(r"%Y.%d|%m\.", form))
        if formats := [form for form in usual if not np.isnat(_as_times([first], form)[0])]:
            return formats
    if kind(first) == "text":
        return ["text"]
    days = np.nan_to_num(numbers(cells, marks)[0], posinf=0, neginf=0)
    # A time may be seconds, unless it steps by awkward parts of a day.
    has_hours = (
        np.abs(days - days.round(3)).max() > 1e-6 and np.abs((days * 86400 + 0.5) % 1 - 0.5).max() < 0.01
    )
    is_dated = re.fullmatch(r"(?i)date([ _]?time)?|time[ _]?stamp|day" + "|time" * bool(has_hours), name)
    # Whole times are kept as floats, so that rows with a finer step can follow.
    return ["serial"] * bool(is_dated and first) + [
        *("float", "int")[:: 1 if is_time_name(name) else -1],
        "text",
    ]


def converted(cells: Any, form: str, marks: str) -> tuple[np.ndarray, np.ndarray]:
    """Arrow text in one of those types, and which cells rule it out."""
    if form == "text":
        return np.asarray(cells, object), np.zeros(len(cells), bool)
    if form == "int":  # an ID such as 007 is text
        is_whole = matching(cells, r"^-?(0|[1-9]\d{0,17}|[1-8]\d{18})$")
        return np.asarray(pc.if_else(is_whole, cells, "0").cast("int64")), ~is_whole
    if form not in ("float", "serial"):
        times = _as_times(cells, form)
        return times, np.isnat(times) & matching(cells, r"(?i)^(\d|[a-z]{3,9} \d{1,2}, \d{4})")
    values, is_bad = numbers(cells, marks)
    if form == "float":
        return values, is_bad | matching(cells, r"^0\d+$") | (np.isfinite(values) & (np.abs(values) >= 2**53))
    is_bad |= (values <= _SERIALS[0]) | (values >= _SERIALS[1])
    return _SERIAL_ZERO + np.round(np.where(is_bad, 0, values) * 86400).astype("m8[s]"), is_bad


def narrowed(forms: list[str], cells: Any, marks: str, label: str) -> tuple[list[str], np.ndarray, str]:
    """The types that still fit; which cells are words among dates; and a date that can be read in two ways."""
    tried = {form: converted(cells, form, marks) for form in forms if form != "text"}
    fitting = [form for form in forms if form == "text" or not tried[form][1].any()]
    if not fitting:
        cell = cells[max(is_bad.argmax() for _, is_bad in tried.values())].as_py()
        raise OrmfError(f"{cell!r} in {label} is not a date like those above it; correct it")
    if "text" in forms:
        return fitting, np.zeros(len(cells), bool), ""
    first, last = tried[fitting[0]][0], tried[fitting[-1]][0]
    differing = cells.filter(first.view(np.int64) != last.view(np.int64))
    return fitting, np.isnat(first) & matching(cells, r"\pL{4}|#"), "".join(differing[:1].to_pylist())


def _as_times(cells: Any, form: str) -> np.ndarray:
    times = pd.to_datetime(np.asarray(cells, object), format=form, utc=True, errors="coerce")
    return times.tz_localize(None).as_unit("ns").to_numpy()
