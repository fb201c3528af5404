"""A table's times: the columns that tell them, and the form in which they do.

The first rows say which forms a column may have. One pass then drops each form that any cell rules out.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ormf.batches import batches
from ormf.pipeline.sources.base import Conventions
from ormf.pipeline.sources.files import AmbiguousDatesError
from ormf.pipeline.sources.tables import dates, names
from ormf.pipeline.sources.tables.dates import ORDERS, Stamps
from ormf.pipeline.sources.tables.table import TEXT, TEXT_TYPES, Table

_ROWS_AT_ONCE = 1 << 16
_EPOCH_UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_EPOCHS = 1e8, 4.2e9  # seconds; 1973 to 2103. A count from the start of a run begins below that
_SERIAL_ZERO, _SERIALS = np.datetime64("1899-12-30", "s"), (18264, 55153)  # Excel's days; 1950 to 2050
_YEARS = np.datetime64("1800", "s"), np.datetime64("2200", "s")  # of a number whose digits are a date
# What a column may add to a date: its numbers' unit in seconds, and their limit.
_ADDENDS = {"day of year": (86400, 366), "hour": (3600, 24), "minute": (60, 59), "second": (1, 86400)}
_ADDENDS |= {"part of a day": (86400, 1)}
_NO_DAY = r"(?:1(?:899|900)-\S+ )?"  # which a spreadsheet puts before a time of day
_MIDNIGHT = np.datetime64(0, "s")


@dataclass
class Survey:
    """What the pass over a clock's cells found."""

    forms: list[str]
    """Those that fit."""
    failure: str = ""
    """The cell that ruled out the last one."""
    doubt: str = ""
    """A cell that the first form reads in one way, and another form in another."""
    spans: dict[str, list[float]] = field(default_factory=dict)
    """The earliest and the latest time in each form."""
    unit: str = "us"
    is_zoned: bool = False
    unknown_zone: str = ""
    n_blank: int = 0
    word: str = ""
    """The first cell that has words in place of a time."""


@dataclass(frozen=True)
class Clock:
    table: Table
    places: tuple[int, ...]
    """Of the date: one column, or the year and any month and day."""
    forms: tuple[str, ...]
    """Those that it may have, the best first: typed, one of the `ORDERS`, digits, serial, parts or an epoch's unit."""
    addends: tuple[tuple[int, str], ...] = ()
    """The columns that add the time of day, each with its form."""
    unit: str = "us"

    @property
    def columns(self) -> list[int]:
        return [*self.places, *(place for place, _ in self.addends)]

    @property
    def name(self) -> str:
        return " + ".join(map(self.table.title, self.columns))

    @cached_property
    def head(self) -> np.ndarray:
        """The times among the first rows, in the form that most of them fit."""
        found = (each.times for each in self._in_each_form(self.table.head))
        return max((times[~np.isnat(times)] for times in found), key=len)

    @property
    def days(self) -> np.ndarray:
        return self.head.astype("M8[D]")

    def read(self, rows: slice) -> Stamps:
        return self._in_each_form(rows)[0]

    def _in_each_form(self, rows: slice) -> list[Stamps]:
        cells = [self.table.cells(rows, place) for place in self.places]
        if self.forms[0] in ORDERS:
            found = dates.parse(cells[0].cast(pa.string()), self.forms, self.unit)
        elif self.forms[0] == "typed":
            found = [_typed(cells[0])]
        else:
            if cells[1:] and cells[1].type in TEXT_TYPES:
                cells[1] = dates.month_numbers(cells[1])
            numbers = list(map(as_numbers, cells))
            found = [Stamps.plain(_counted(numbers, form).astype(f"M8[{self.unit}]")) for form in self.forms]
        for place, form in self.addends:
            added = _added(self.table.cells(rows, place), form)
            found = [each.plus(added) for each in found]
        return found

    def _texts(self, rows: slice) -> list[Any]:
        return [self.table.cells(rows, place).cast(pa.string()).fill_null("") for place in self.columns]

    def text(self, rows: slice) -> Any:
        """The cells, as a user sees them."""
        return pc.binary_join_element_wise(*self._texts(rows), " ")

    @cached_property
    def survey(self) -> Survey:
        """A last line that may be cut short has no say."""
        if self.forms == ("typed",) and not self.addends:
            zone = getattr(self.table.cells(self.table.head, self.places[0]).type, "tz", None)
            return Survey(["typed"], is_zoned=zone not in (None, "UTC", "+00:00"))
        if (key := str(self.columns)) not in self.table.memo:
            survey = Survey(list(self.forms))
            for start, stop in batches(0, self.table.n_rows - self.table.status.unsettled, _ROWS_AT_ONCE):
                if survey.forms:
                    replace(self, forms=tuple(survey.forms))._look_at(slice(start, stop), survey)
            self.table.memo[key] = asdict(survey)
        return Survey(**self.table.memo[key])

    def _look_at(self, rows: slice, survey: Survey) -> None:
        found = dict(zip(self.forms, self._in_each_form(rows), strict=True))
        wrong = {form: np.isnat(each.times) for form, each in found.items()}
        if (is_blank := np.all(list(wrong.values()), axis=0)).any():
            is_blank &= ~np.all([_matching(cells, r"\d") for cells in self._texts(rows)], axis=0)
            words = self.text(rows).filter(is_blank & _matching(self.text(rows), r"\pL{4}|#"))
            survey.n_blank += int(is_blank.sum())
            survey.word = survey.word or "".join(words[:1].to_pylist())
        survey.forms = [form for form in self.forms if not (wrong[form] & ~is_blank).any()]
        if not survey.forms:
            last = max((each & ~is_blank).argmax() for each in wrong.values())
            survey.failure = self.text(rows)[last].as_py()
        for form in survey.forms if not is_blank.all() else ():
            seconds = found[form].times[~is_blank].astype("M8[s]").astype(np.int64)
            seen = [*survey.spans.get(form, ()), int(seconds.min()), int(seconds.max())]
            survey.spans[form] = [min(seen), max(seen)]
            is_other = (found[form].times != found[survey.forms[0]].times) & ~is_blank
            if is_other.any() and not survey.doubt:
                survey.doubt = self.text(rows)[is_other.argmax()].as_py()
            survey.is_zoned |= bool(found[form].offsets.any())
            survey.unknown_zone = survey.unknown_zone or found[form].unknown_zone
        is_fine = self.forms[0] in ORDERS and _matching(self._texts(rows)[0], r"[.,]\d{6}0*[1-9]").any()
        survey.unit = "ns" if is_fine or survey.forms == ["ns"] else survey.unit

    def settled(self, conventions: Conventions) -> Clock:
        """In the one form that is meant. An order of day and month that the cells show stays with the job."""
        survey, forms = self.survey, self.survey.forms
        if forms[0] in ORDERS and conventions.date_order in forms:
            forms = [str(conventions.date_order)]
        elif forms[0] in ORDERS and survey.doubt:
            forms = self._likely(forms)
            if len(forms) > 1 and self._differ(forms):
                first = "its year or its day" if "ymd" in forms else "its day or its month"
                raise AmbiguousDatesError(
                    f"In {self.table.label}, {survey.doubt!r} may have {first} first; "
                    f"give --date-order {' or '.join(forms)}"
                )
        if len(forms) == 1 and forms[0] in ORDERS:
            conventions.date_order = conventions.date_order or forms[0]
        return replace(self, forms=(forms[0],), unit=survey.unit)

    def _likely(self, forms: list[str]) -> list[str]:
        """Dots put the day before the month. Two digits are seldom a year that comes first."""
        survey = self.survey
        if "dmy" in forms and re.search(r"\d\. ?\d\d?\. ?\d", survey.doubt):
            forms = [form for form in forms if form != "mdy"]
        if "ymd" not in forms or len(forms) == 1:
            return forms
        lengths = {form: survey.spans[form][1] - survey.spans[form][0] for form in forms}
        own, other = lengths.pop("ymd"), min(lengths.values())
        if own < other:  # the last number moves fastest
            return ["ymd"] if len(np.unique(self.days)) < len(np.unique(self.head)) else forms
        return forms if own == other and re.search(r"\d-\d\d-\d", survey.doubt) else forms[:-1]

    def _differ(self, forms: list[str]) -> bool:
        """Whether they read any cell differently. Only dates such as 05/05 are the same in two orders."""
        for start, stop in batches(0, self.table.n_rows, _ROWS_AT_ONCE):
            first, *others = replace(self, forms=tuple(forms))._in_each_form(slice(start, stop))
            if not all(np.array_equal(each.times, first.times, equal_nan=True) for each in others):
                return True
        return False


def _matching(cells: Any, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(cells, pattern))


def as_numbers(cells: Any) -> np.ndarray:
    """With NaN for what is no number. Whole numbers stay exact if all cells have one."""
    return np.asarray(pd.to_numeric(cells.to_numpy(zero_copy_only=False), errors="coerce"))


def _typed(cells: Any) -> Stamps:
    times = cells.to_numpy(zero_copy_only=False)
    times, offsets = times if times.dtype == "M8[ns]" else times.astype("M8[us]"), np.zeros(len(cells))
    if getattr(cells.type, "tz", None):
        local = cells.to_pandas().dt.tz_localize(None).to_numpy()
        offsets = np.nan_to_num((local - times) / np.timedelta64(1, "s"))
    return Stamps(times, offsets.astype(np.int32))


def _counted(columns: list[np.ndarray], form: str) -> np.ndarray:
    numbers, no_time = columns[0], np.datetime64("NaT", "s")
    if form == "parts":
        year, month, day = [*columns, np.ones(1), np.ones(1)][:3]
        digits = (dates.full_year(year) * 100.0 + month) * 100 + day
        return dates.from_digits(np.where(np.maximum(month, day) < 100, digits, 0))
    if form == "digits":
        times = dates.from_digits(numbers)
        return np.where((times >= _YEARS[0]) & (times < _YEARS[1]), times, no_time)
    if form == "serial":
        is_valid = (numbers > _SERIALS[0]) & (numbers < _SERIALS[1])
        return _SERIAL_ZERO + np.round(np.where(is_valid, numbers, np.nan) * 86400).astype("m8[s]")
    is_valid = (numbers > _EPOCHS[0] * _EPOCH_UNITS[form]) & (numbers < _EPOCHS[1] * _EPOCH_UNITS[form])
    whole, rest = np.divmod(np.where(is_valid, numbers, 0), 1)
    micros = np.round(rest * 1e6 / _EPOCH_UNITS[form]).astype("m8[us]")
    return np.where(is_valid, whole.astype(np.int64).astype(f"M8[{form}]") + micros, no_time)


def _added(cells: Any, form: str) -> Stamps:
    """A time of day, as a duration."""
    if form == "text":
        text = pc.replace_substring_regex(cells.cast(pa.string()), f"^{_NO_DAY}(.)", r"1970-01-01 \1")
        (found,) = dates.parse(text, ["ymd"])
        return found._replace(times=found.times - _MIDNIGHT)
    if form == "duration":
        return Stamps.plain(cells.to_numpy(zero_copy_only=False).astype("m8[us]"))
    numbers, (size, most) = as_numbers(cells), _ADDENDS.get(form, (0, 10 ** len(form) - 1))
    numbers = np.where((numbers >= 0) & (numbers <= most), numbers, np.nan)
    if form not in _ADDENDS:  # hhmm or hhmmss
        return Stamps.plain(dates.from_digits(19700101 * 10 ** len(form) + numbers) - _MIDNIGHT)
    seconds = np.round((numbers - (form == "day of year")) * size, 6 if form == "second" else 0)
    return Stamps.plain(np.round(seconds * 1e6).astype("m8[us]"))


def candidates(table: Table) -> Iterator[Clock]:
    """Each column whose first cells are dates, and a date that is spread over several."""
    is_named = any(names.is_time_name(column.name) for column in table.columns)
    for place, column in enumerate(table.columns):
        if column.dtype == TEXT or not (place or is_named) or names.hints_at_time(column.name):
            clock = Clock(table, (place,), _forms(table, place))
            if clock.forms == ("typed",) or (clock.forms and _has_times(clock)):
                yield clock
    if year := _parts(table, ["year"], []):
        used = [year[0][0]]
        parts = _parts(table, ["month", "day"], used) or _parts(table, ["day of year"], used)
        places = tuple(place for place, part in year + parts if part != "day of year")
        clock = Clock(table, places, ("parts",), tuple(each for each in parts if each[1] == "day of year"))
        if parts and len(clock.head) > table.head.stop / 2:
            yield clock


def _forms(table: Table, place: int) -> tuple[str, ...]:
    cells, name = table.cells(table.head, place), table.columns[place].name
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        return ("typed",)
    if cells.type in TEXT_TYPES:
        written = [cell for cell in cells[:32].to_pylist() if cell and re.search(r"\d", cell)]
        if not all(re.fullmatch(r"\d+(\.\d+)?", cell) for cell in written):
            return ORDERS if any(re.search(r"\d\D+\d|\d{4}", cell) for cell in written) else ()
    elif not (pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)):
        return ()
    numbers, units = as_numbers(cells), names.words(name) & _EPOCH_UNITS.keys()
    days = numbers[np.isfinite(numbers)].astype(np.float64)
    if not len(days) or not (names.hints_at_time(name) or (not place and _is_even(days))):
        return ()
    # A time may be seconds, unless it steps by awkward parts of a day.
    has_hours = np.abs(days - days.round(3)).max() > 1e-6
    has_hours &= np.abs((days * 86400 + 0.5) % 1 - 0.5).max() < 0.01
    is_serial = re.fullmatch(r"(?i)date([ _]?time)?|time[ _]?stamp|day" + "|time" * bool(has_hours), name)
    forms = [*units] or ["digits", *_EPOCH_UNITS, *["serial"] * bool(is_serial)]
    return tuple(form for form in forms if not np.isnat(_counted([days], form)).any())


def _is_even(numbers: np.ndarray) -> bool:
    """Whether most steps are one and the same, and longer than a counter's."""
    steps, counts = np.unique(np.diff(numbers), return_counts=True)
    return len(numbers) > 8 and counts.max() > 0.8 * len(numbers) and abs(steps[counts.argmax()]) > 1


def _has_times(clock: Clock) -> bool:
    """Whether most of the first cells with a digit are times. What may be an ID or a duration must be in order too."""
    name, cells = clock.name, clock.text(clock.table.head)
    steps = np.sign(np.diff(clock.head).astype(np.int64))
    is_spelled = names.hints_at_time(name) or _matching(cells, r"\d{4}|:").any()
    is_sure = (clock.forms[0] in ORDERS and is_spelled) or names.is_time_name(name)
    is_ordered = abs(steps.sum()) >= 0.8 * np.abs(steps).sum()
    return 2 * len(clock.head) > _matching(cells, r"\d").sum() and bool(is_sure or is_ordered)


def _parts(table: Table, wanted: list[str], used: list[int]) -> list[tuple[int, str]]:
    """The first column that is named as each of these parts of a date, until one is missing."""
    found, titles = list[tuple[int, str]](), [each.name.lower() for each in table.columns]
    least = [titles.index("min")] if "min" in titles and "max" in titles else []  # which is no minute
    for part in wanted:
        taken = {*used, *least, *(place for place, _ in found)}
        named = (at for at, each in enumerate(table.columns) if names.DATE_PARTS[part].fullmatch(each.name))
        if (place := next((at for at in named if at not in taken), None)) is None:
            break
        found.append((place, part))
    return found


def _times_of_day(clock: Clock) -> Iterator[list[tuple[int, str]]]:
    """The columns that may add one to the clock's date, each with its form, the likeliest first."""
    table = clock.table
    for place, (name, dtype, *_) in enumerate(table.columns):
        is_named = names.hints_at_time(name) or names.DATE_PARTS["hour"].fullmatch(name)
        if place in clock.columns or not (is_named or (dtype == TEXT and place == clock.places[0] + 1)):
            continue
        cells = table.cells(table.head, place)
        if pa.types.is_duration(cells.type):
            yield [(place, "duration")]
        elif pa.types.is_time(cells.type) or (dtype == TEXT and np.isnan(as_numbers(cells)).all()):
            if re.match(rf"{_NO_DAY}\d\d?([:.h]\d| ?[AaPp])", str(next(iter(cells.drop_null()), ""))):
                yield [(place, "text")]
        elif names.is_time_name(name):
            yield from ([(place, form)] for form in ("part of a day", "hour", "hhmm", "hhmmss", "second"))
    parts = _parts(table, ["hour", "minute", "second"], clock.columns)
    if parts and table.title(parts[0][0]).lower() != "hhmm":
        yield from (parts[:count] for count in range(len(parts), 0, -1))
    yield from ([(place, "hhmm")] for place, _ in parts[:1])


def with_time_of_day(clock: Clock) -> Clock:
    """A date that has none takes that of other columns. Numbers must also tell its rows apart, or may be durations."""
    days = clock.days
    for addends in _times_of_day(clock) if len(days) and (days == clock.head).all() else ():
        timed = replace(clock, addends=(*clock.addends, *addends))
        is_telling = len(np.unique(timed.head)) > len(np.unique(days)) or len(days) == 1
        if addends[0][1] in ("text", "duration"):
            if len(timed.head) >= len(days) / 2:
                return timed
        elif len(timed.head) >= 0.98 * len(days) and (is_telling or clock.forms == ("parts",)):
            return timed
    return clock
