"""When samples were taken: from their coordinates, or from the name of their file."""

from __future__ import annotations

import re
import zoneinfo
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ormf.pipeline.sources.extras import require

ANY_YEAR = xr.coders.CFDatetimeCoder(time_unit="us")
"""It keeps nanoseconds where they are stored, which reach only from 1678 to 2262."""
_LAST_HOUR = 10**7  # since 1970, which is within the years that Python has
_EPOCH = "seconds since 1970-01-01"
_SAME_CALENDAR = {"gregorian": "standard", "proleptic_gregorian": "standard"} | {
    "365_day": "noleap",
    "366_day": "all_leap",
}
DAY = r"(?<!\d)(19[7-9]\d|20\d\d)[-_./]?(0[1-9]|1[0-2])[-_./]?(0[1-9]|[12]\d|3[01])"
_HOUR, _SIXTY = r"([01]\d|2[0-3])", r"([0-5]\d)"
_CLOCK = rf"{_HOUR}[-_.:h]?{_SIXTY}(?:[-_.:m]?{_SIXTY}(?:\.?(\d{{3}}))?)?(?!\d)"
_NAMED_TIMES = [
    re.compile(rf"{DAY}(?:[-_ T.]{{0,3}}| at ){_CLOCK}[^/]*$"),  # cam_20240501_090500.mp4
    re.compile(rf"{DAY}/{_HOUR}/(?:[^/]+/)?{_SIXTY}\.{_SIXTY}()\.\w+$"),  # 2024-05-01/09/door/05.00.mp4
    # 2024-05-01/09.05.00.dav and 2024-05-01/door_090500.mp4, but not a counter as in clip_000012.mp4
    re.compile(rf"{DAY}/(?:.*/)?(?:[^/]*?[-_ ](?!0000))??(?=\d\d[-.:h]\d\d|\d\d_?\d\d_?\d\d){_CLOCK}[^/]*$"),
]
_UNIX_TIME = re.compile(r"(?<![^\W_])([12]\d{9})(\d{3})?(?![^\W_])[^/]*$")


def time_in_name(path: str) -> float | None:
    """The time of day that a path spells, as written, in seconds since 1970."""
    for pattern in _NAMED_TIMES:
        if found := pattern.search(path):
            *parts, milliseconds = (int(part or 0) for part in found.groups())
            try:
                return datetime(*parts, tzinfo=UTC).timestamp() + milliseconds / 1000  # type: ignore[arg-type, misc]
            except ValueError:  # the 30th of February
                return None
    found = _UNIX_TIME.search(path)
    seconds = int(found[1]) + int(found[2] or 0) / 1000 if found else None
    return seconds if seconds and seconds < 2**31 else None


def seconds_in(unit: str) -> float | None:
    """The length of a unit of time, such as ms or minute."""
    unit = re.sub(r"^(µ|μ|\\u00b5)", "u", unit.strip().lower())
    try:
        return pd.Timedelta(1, {"msec": "ms", "usec": "us", "d": "D"}.get(unit, unit)) / pd.Timedelta(1, "s")
    except ValueError:
        return None


def as_dates(seconds: Any) -> np.ndarray:
    """Seconds since 1970 as dates. None and NaN become NaT."""
    return np.round(np.asarray(seconds, np.float64) * 1e6).astype("M8[us]")


def calendar_of(times: Any) -> str | None:
    """The calendar of a coordinate that holds dates, decoded or not."""
    if times.dtype.kind == "M":
        return "standard"
    if " since " not in str(times.attrs.get("units")):
        return None
    name = str(times.attrs.get("calendar", "standard")).lower()
    return _SAME_CALENDAR.get(name, name)


def in_seconds(times: xr.Variable) -> np.ndarray:
    """Dates as seconds since 1970 in their own calendar, and durations as seconds. Other numbers stay as they are."""
    if times.dtype.kind in "Mm":
        values = times.values.astype(f"{times.dtype.kind}8[us]")
        return (values - np.zeros((), values.dtype)) / np.timedelta64(1, "s")
    if not calendar_of(times):
        return times.values.astype(np.float64)
    try:
        if unit := seconds_in(str(times.attrs["units"]).partition(" since ")[0]):
            origin = _counted(xr.Variable("step", [0], times.attrs), _EPOCH)[0]
            return np.round(origin + unit * times.values.astype(np.float64), 3)
        return _counted(times, _EPOCH)
    except ValueError:  # months or years, which have no length
        return np.full(times.shape, np.nan)


@cache
def _zones() -> list[Any]:
    return list(map(zoneinfo.ZoneInfo, zoneinfo.available_timezones()))


def is_repeated_somewhere(hour: float) -> bool:
    """Whether the clocks of any zone showed this hour since 1970 twice."""
    first = datetime(1970, 1, 1) + timedelta(hours=hour if 0 < hour < _LAST_HOUR else 12, minutes=45)
    zones = _zones() if first.hour in (23, 0, 1, 2, 3) else ()
    return any(zone.utcoffset(first) > zone.utcoffset(first.replace(fold=1)) for zone in zones)


def in_units_of(times: xr.Variable, like: xr.Variable) -> xr.Variable:
    """Dates that NumPy cannot hold are numbers, and each file may count them from a day of its own."""
    if calendar_of(like) is None or calendar_of(times) is None:
        return times
    if like.dtype.kind == "M":
        return times if times.dtype.kind == "M" else xr.Variable(times.dims, as_dates(in_seconds(times)))
    if times.dtype.kind == "M":
        times = xr.Variable(times.dims, in_seconds(times), like.attrs | {"units": _EPOCH})
    return xr.Variable(times.dims, _counted(times, like.attrs["units"]), like.attrs)


def _counted(times: xr.Variable, units: str) -> np.ndarray:
    values = times.values.astype(np.float64)
    if times.attrs["units"] != units and (known := np.isfinite(values)).any():
        cftime, calendar = require("cftime", "hdf5"), calendar_of(times)
        dates = cftime.num2date(values[known], times.attrs["units"], calendar)
        values[known] = cftime.date2num(dates, units, calendar)
    return values
