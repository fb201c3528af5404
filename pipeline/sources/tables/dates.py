"""Dates and times as people and loggers write them.

Arrow parses ISO 8601. For the rest, pandas needs one format and knows too few, and dateutil guesses for each cell
on its own. So Arrow takes out the clock, and what is left, of which a column has few kinds, is read word by word.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

ORDERS = ("dmy", "mdy", "ymd")
"""Of day, month and year. A date that leaves no doubt, such as 2024-05-20, is the same in all three."""

_LANGUAGES = (
    "january february march april may june july august september october november december",
    "januar februar märz april mai juni juli august september oktober november dezember",
    "jänner februari mrz april mei juni juli augustus september oktober november december",
    "janvier février mars avril mai juin juillet août septembre octobre novembre décembre",
    "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre",
    "gennaio febbraio mrt aprile maggio giugno luglio agosto settembre ottobre novembre dicembre",
    "janeiro fevereiro março abril maio junho julho agosto setembro outubro novembro dezembro",
)
_MONTHS = {
    name[:length]: number
    for names in _LANGUAGES
    for number, name in enumerate(names.split(), 1)
    for length in (3, 4, len(name))
}
_FILLER = re.compile(r"(mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}|st|nd|rd|th|of|at|de|um|uhr|[th年月日]")
# Where several countries use one abbreviation, it is left out, unless RFC 5322 gives it to North America.
_HOURS = (
    "Z+0 UT+0 UTC+0 GMT+0 WET+0 CET+1 MEZ+1 BST+1 WEST+1 WAT+1 CEST+2 MESZ+2 EET+2 SAST+2 EEST+3 MSK+3 EAT+3 "
    "AWST+8 HKT+8 SGT+8 JST+9 KST+9 ACST+9.5 AEST+10 ACDT+10.5 AEDT+11 NZST+12 NZDT+13 "
    "BRT-3 EDT-4 EST-5 CDT-5 CST-6 MDT-6 MST-7 PDT-7 PST-8 AKDT-8 AKST-9 HST-10"
)
_ZONES = {name: float(hours) for name, hours in re.findall(r"([A-Z]+)(\S+)", _HOURS)}
_OFFSET = re.compile(r"\s*(?:UTC|GMT)?\s?([-+−])(0?\d|1[0-4])(?::?(00|30|45))?(?!\d)(\s*[\[(].*| [A-Z]+)?")
_END_OF_PERIOD = r"(:\d\d\D*) [-–] .*"
_CLOCK = (
    r"^(?P<before>(?:.*?\D)??)(?P<hour>\d\d?):(?P<minute>\d\d?)(?::(?P<second>\d\d?)(?:[.,:](?P<fraction>\d+))?)?"
    r"\pZ?(?P<half>(?i:[ap]\.?\pZ?m\b\.?))?(?P<after>.*)$"
)
# The date before a clock that has no colon, such as 1030 or 10.30.
_NO_COLON = r"^(\d{8}[T _-]?|(?:[^-/., :]+[-/., ]+){2}\d+[T _-]+)"
_REWRITES = (
    (rf"{_NO_COLON}(\d\d?)[.h-]?(\d\d)[.m-]?(\d\d)(\D.*)?$", r"\1 \2:\3:\4\5"),
    (rf"{_NO_COLON}(\d\d?)[.h-]?(\d\d)([^\d:].*)?$", r"\1 \2:\3\4"),
    (rf"{_NO_COLON}(\d\d?)([^\d:.][^:]*)?$", r"\1 \2:00\3"),
    (r"^([^:]+)$", r"\1 0:00"),
)
_NO_DAY = np.iinfo(np.int64).min
_EPOCH = date(1970, 1, 1).toordinal()


class Stamps(NamedTuple):
    times: np.ndarray
    """In UTC where a cell has a zone, and otherwise as written. NaT for a cell that is no time."""
    offsets: np.ndarray
    """The seconds by which each cell's own clock is ahead of `times`."""
    unknown_zone: str = ""
    """One that was passed over."""

    @classmethod
    def plain(cls, times: np.ndarray) -> Stamps:
        return cls(times, np.zeros(len(times), np.int32))

    def plus(self, time_of_day: Stamps) -> Stamps:
        times, offsets, zone = time_of_day
        return Stamps(self.times + times, self.offsets + offsets, self.unknown_zone or zone)


def parse(cells: Any, orders: Sequence[str], unit: str = "us") -> list[Stamps]:
    """Arrow text, read in each of these `ORDERS`."""
    with suppress(pa.ArrowInvalid):
        is_utc = pc.all(pc.ends_with(cells, "Z")).as_py()
        iso = cells.cast(pa.timestamp(unit, "UTC" if is_utc else None)).to_numpy(zero_copy_only=False)
        return [Stamps.plain(iso)] * len(orders)
    coded = cells.fill_null("").dictionary_encode()
    seconds, fraction, rest = _without_clock(coded.dictionary)
    dates = [_date(text) for text in rest.dictionary.to_pylist()]
    numbers = np.array([each[0] for each in dates], np.int64).reshape(-1, 1 + len(ORDERS))
    numbers, each_cell = numbers[np.asarray(rest.indices)], np.asarray(coded.indices)
    offsets, zone = numbers[:, 0], max((each[1] for each in dates), default="")
    clock = (seconds - offsets).astype("m8[s]") + fraction.astype(f"m8[{unit}]")
    days = (numbers[:, 1 + ORDERS.index(order)] for order in orders)
    times = (np.where(seconds < 0, _NO_DAY, each).astype("M8[D]") + clock for each in days)
    return [Stamps(each[each_cell], offsets.astype(np.int32)[each_cell], zone) for each in times]


def _without_clock(cells: Any) -> tuple[np.ndarray, np.ndarray, Any]:
    """The seconds of the day, or -1; the rest of a second; and the text around the clock, as a dictionary array."""
    cells = pc.replace_substring_regex(pc.utf8_trim_whitespace(cells), _END_OF_PERIOD, r"\1")
    for pattern, replacement in () if pc.all(pc.match_substring(cells, ":")).as_py() else _REWRITES:
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    found = pc.extract_regex(cells, _CLOCK)
    parts = {field.name: each.fill_null("") for field, each in zip(found.type, found.flatten(), strict=True)}
    parts["fraction"] = pc.utf8_rpad(pc.utf8_slice_codeunits(parts["fraction"], 0, 9), 9, "0")
    hour, minute, second, fraction = (
        np.asarray(pc.utf8_lpad(parts[name], 1, "0").cast("int64"))
        for name in ("hour", "minute", "second", "fraction")
    )
    is_am, is_pm = (np.asarray(pc.starts_with(parts["half"], letter, ignore_case=True)) for letter in "ap")
    hour = np.where((is_am | is_pm) & (hour <= 12), hour % 12 + 12 * is_pm, hour)
    seconds = (hour * 60 + minute) * 60 + second
    is_valid = (minute < 60) & (second <= 60) & (seconds <= 86400)  # 24:00 ends the day
    joint = pa.scalar("\n", parts["before"].type)
    rest = pc.binary_join_element_wise(parts["before"], parts["after"], joint).dictionary_encode()
    return np.where(is_valid, seconds, -1), fraction.astype("m8[ns]"), rest


@lru_cache(maxsize=1 << 12)
def _date(text: str) -> tuple[tuple[int, ...], str]:
    """The offset in seconds, then the day since 1970 in each order; and a zone that is not known.

    `text` has a line end where its clock was.
    """
    before, _, after = text.partition("\n")
    offset, unknown, month, numbers = 0.0, "", 0, list[str]()
    if found := _OFFSET.match(after):
        offset = (int(found[2]) + int(found[3] or 0) / 60) * (1 if found[1] == "+" else -1)
        after = after[found.end() :]
    for word in re.findall(r"\d+|[^\W\d_]+|\+", f"{before} {after}"):
        if word.isdecimal():
            numbers.append(word)
        elif word.upper() in _ZONES:
            offset = _ZONES[word.upper()]
        elif word.lower() in _MONTHS and not month:
            month = _MONTHS[word.lower()]
        elif re.fullmatch("[A-Z]{2,4}T", word) and word in after:
            unknown = word
        elif not _FILLER.fullmatch(word.lower()):
            return (0, *[_NO_DAY] * len(ORDERS)), ""
    if len(numbers) == 1 and not month and (compact := re.fullmatch(r"(\d{4})(\d\d)(\d\d)", numbers[0])):
        numbers = list(compact.groups())
    return (round(offset * 3600), *(_day(numbers, month, order) for order in ORDERS)), unknown


def _day(numbers: list[str], month: int, order: str) -> int:
    if numbers and len(numbers[0]) == 4:
        order = "ymd"
    elif month:
        order = "dmy"
    is_month = len(numbers) + bool(month) == 2  # such as 2024-05 or May 2024
    letters = order.replace("m", "" if month else "m").replace("d", "" if is_month else "d")
    parts = dict(zip(letters, numbers, strict=False))
    if len(numbers) != len(letters) or len(parts["y"]) not in (4, 4 if is_month else 2):
        return _NO_DAY
    year = int(parts["y"] if len(parts["y"]) == 4 else full_year(int(parts["y"])))
    try:
        return date(year, month or int(parts["m"]), int(parts.get("d", 1))).toordinal() - _EPOCH
    except (ValueError, OverflowError):
        return _NO_DAY


def from_digits(numbers: np.ndarray) -> np.ndarray:
    """Numbers such as 202504, 20250401 or 202504010015 as times in seconds, and NaT for others."""
    is_whole = (numbers % 1 == 0) & (numbers >= 1e5) & (numbers < 1e14)
    digits = np.where(is_whole, numbers, 1e5).astype(np.int64)
    length = np.log10(digits).astype(np.int64) + 1
    full = digits * 10 ** (14 - length) + (length == 6) * 10**6
    month, day, hour, minute, second = (full // 10**power % 100 for power in (8, 6, 4, 2, 0))
    months = ((full // 10**10 - 1970) * 12 + month - 1).astype("M8[M]")
    days, seconds = months.astype("M8[D]") + (day - 1), (hour * 60 + minute) * 60 + second
    is_valid = is_whole & (length % 2 == 0) & (month >= 1) & (month <= 12) & (days.astype("M8[M]") == months)
    is_valid &= (minute < 60) & (second < 60) & (seconds <= 86400)
    return np.where(is_valid, days + seconds.astype("m8[s]"), np.datetime64("NaT", "s"))


def month_numbers(cells: Any) -> Any:
    """Arrow text with the names of months replaced by their numbers."""
    coded = cells.dictionary_encode()
    numbers = [str(_MONTHS.get(name.lower(), name)) for name in coded.dictionary.to_pylist()]
    return pa.array(numbers, pa.string()).take(coded.indices)


def full_year(year: Any) -> Any:
    """Two digits are a year from 1950 to 2049."""
    return np.where(year < 100, 1950 + (year - 50) % 100, year)
