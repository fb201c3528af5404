"""How a text table is written, worked out from its first lines: its separator, header and labels."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mode

from ormf.errors import OrmfError
from ormf.pipeline.sources.files import UnreadableError
from ormf.pipeline.sources.tables.names import hints_at_time, is_label_name
from ormf.pipeline.sources.text.blocks import Rows
from ormf.pipeline.sources.text.numbers import kind

_DECORATED = re.compile(r"[-+(<>$€£¥'= ]*\d[\d.,' ]*[ )%$€£¥-]*|[-+]?[\d.,]+ [^\d\s]{1,4}")
_ANNOTATION = re.compile(r"#(group|datatype|default|constant|timezone|concat)\b")  # InfluxDB's
DATE = re.compile(
    r"\d\d?:\d\d|\d{4}-\d\d($|-\d)|\d{1,4}([-/.])\d{1,2}\2\d{1,4}(\D|$)"
    r"|\d{1,2}[ -][a-z]{3,9}[ -]\d{2,4}|[a-z]{3,9} \d{1,2}, \d{4}",
    re.IGNORECASE,
)
Row = list[str]
_FIT_LINES, _FIT_CELLS = 20, 200
_FEWEST_ORDERED = 8  # so many measurements are in order by chance once in 20,000 rows


@dataclass(frozen=True)
class TableLayout:
    separator: str
    first_line: int
    """The number of lines above the data."""
    header: list[str] | None
    units: list[str] | None
    width: int
    features: list[int]
    labels: list[int]
    unused: list[int]

    def name(self, column: int) -> str:
        return self.header[column] if self.header else ""


def is_comment(row: Sequence[str]) -> bool:
    """A first cell such as #12 or #DIV/0! begins a row like any other."""
    is_cell = len(row) > 1 and re.fullmatch(r"#[\w/]+[!?]?", row[0]) and not _ANNOTATION.match(row[0])
    return row[0].startswith("#") and not is_cell


def work_out(lines: Sequence[str], label: str, separators: str) -> tuple[TableLayout, list[list[str]]]:
    """The layout, and the rows of data among `lines`."""
    shown = _without_outage(lines)
    separator = max(separators, key=lambda separator: _fit(shown, separator))
    numbered = list(Rows("\n".join(lines), separator))
    if not _fit(shown, separator):
        raise UnreadableError(f"{label} has no rows of numbers in two or more columns; give a table")
    # The later rows show what data looks like, whatever stands above it.
    filled = [row for _, row in numbered if not is_comment(row) and "number" in map(kind, row)]
    body = filled[len(filled) // 2 :]
    width = mode(map(len, body))
    body = [row for row in body if len(row) == width]
    kinds = [_column_kind(column) for column in zip(*body, strict=True)]

    dated = [at for at, column in enumerate(zip(*body, strict=True)) if all(map(DATE.match, column))][:1]
    start = next(n for n, (_, row) in enumerate(numbered) if row is body[0] or _is_data(row, kinds, dated))
    header, units = _header([row for _, row in numbered[:start]], body, kinds)
    later = [row for _, row in numbered[start + 1 :] if len(row) == width and not is_comment(row)]
    if header is None and later and _is_numeric_header(numbered[start][1], later, kinds):
        header, start = numbered[start][1], start + 1
    rows = [row for _, row in numbered[start:] if len(row) == width and not is_comment(row) and row != header]

    features, labels, unused = list[int](), list[int](), list[int]()
    for position, cells in enumerate(zip(*rows, strict=True)):
        name = header[position] if header else ""
        if not name and not any(cells) and (header or position in (0, width - 1)):
            unused.append(position)  # a margin, or a separator at the end of each line
        elif header and is_label_name(name, leading=not features and (bool(name) or not labels)):
            labels.append(position)
        elif _column_kind(cells) != "text":
            features.append(position)
        else:
            labels.append(position)
            texts = [cell for cell in cells if kind(cell) == "text"]
            if all(
                _DECORATED.fullmatch(text) and not DATE.match(text) for text in texts
            ):  # such as $3 or 12 kg
                problem = f"Column {name or position + 1} of {label} holds {texts[0]!r}"
                raise OrmfError(f"{problem}; write plain numbers, without units")
    first_line = numbered[start][0] - 1
    return TableLayout(separator, first_line, header, units, width, features, labels, unused), rows


def _header(above: list[Row], body: list[Row], kinds: list[str]) -> tuple[Row | None, Row | None]:
    """The fullest of the rows above the data, of those that name its time if any does; and the units below that."""
    width, n_filled = len(kinds), max(at + 1 for row in body for at, cell in enumerate(row) if cell)
    has_row_names = kinds[0] == "text" or all(row[0].isdigit() for row in body)
    is_dated = DATE.match(body[0][0]) and not DATE.match(body[0][1])
    rows = [
        _names(row, width, n_filled, has_row_names, bool(is_dated and hints_at_time(row[0]))) for row in above
    ]

    def rank(at: int) -> tuple[bool, int, bool]:
        is_timed = any(map(hints_at_time, itertools.compress(rows[at], (each == "text" for each in kinds))))
        return is_timed and any(rows[at][1:]), sum(map(bool, rows[at])), not is_comment(above[at])

    fitting = (at for at, row in enumerate(rows) if len(row) == width and not _ANNOTATION.match(above[at][0]))
    best = max(
        (at for at in fitting if sum(map(bool, rows[at])) >= max(1, n_filled // 2)), key=rank, default=None
    )
    if best is None or not any(rows[best][1:]):  # that is a title
        return None, None
    below = [re.sub(r"^[(\[](.*)[)\]]$|^-+$", r"\1", cell) for row in rows[best + 1 :][:1] for cell in row]
    has_units = (
        len(below) == width
        and below != rows[best]
        and not any(re.match(r"\d+[a-z]?$", cell) for cell in below)
    )
    return rows[best], below if has_units else None


def _without_outage(lines: Sequence[str]) -> Sequence[str]:
    """Drop the last lines if they have cells and no number, as while a logger's sensors are down."""
    for stop in range(len(lines), 0, -1):
        cells = re.split(r"[,;\t|]", lines[stop - 1], maxsplit=_FIT_CELLS)
        if any(kind(cell.strip('"')) == "number" for cell in cells[1:]):
            return lines[:stop]
        if lines[stop - 1].strip() and not any(kind(cell) == "gap" for cell in cells[1:]):
            break
    return lines


def _fit(lines: Sequence[str], separator: str) -> float:
    """How well `separator` cuts the last lines into numbers, in rows of one length."""
    every = [row for _, row in Rows("\n".join(lines[-_FIT_LINES:]), separator) if not is_comment(row)]
    rows = [row for row in every if len(row) > 1]
    kinds = Counter(kind(cell) for row in rows for cell in row[:_FIT_CELLS])
    if not kinds["number"]:
        return 0.0
    even = Counter(map(len, rows)).most_common(1)[0][1] / len(every)
    # Decimal commas and the spaces in labels also cut evenly, but leave the true separator in the cells.
    if separator in ", " and all(re.search(r"[\d\"][;\t]|[;\t][-\d]", "".join(row)) for row in rows):
        even /= 4
    elif separator == " " and any(re.search(r"[^\W\d]{2}[^\t]* \d[^\t]*\t", line) for line in lines[-3:]):
        even /= 4  # a label such as Site 5, before a tab
    elif separator == " " and all(
        any(re.search(r"[,|].", cell) and kind(cell) == "text" for cell in row) for row in rows
    ):
        even /= 4  # a date such as 12 Mar 2024, before a comma
    return even * (1 + kinds["number"] / (kinds["number"] + kinds["text"]))


def _column_kind(cells: Sequence[str]) -> str:
    """A sensor that is down may repeat one message in most of its rows."""
    distinct = list(dict.fromkeys(cells))
    kinds = Counter(map(kind, distinct[:: 1 + len(distinct) // _FIT_LINES]))
    return "text" if kinds["text"] > kinds["number"] else "number" if kinds["number"] else "gap"


def _is_data(row: list[str], kinds: list[str], dated: list[int]) -> bool:
    """Whether a row is data or a header of numbers, rather than a title or a header of words.

    A row such as `Serial,123` has no date in the column that is `dated` in the others.
    """
    if is_comment(row) or any(
        kind(row[at]) == "text" and not DATE.match(row[at]) for at in dated if at < len(row)
    ):
        return False
    found = Counter(kind(cell) for cell, usual in zip(row, kinds, strict=False) if usual != "text")
    if len(row) != len(kinds):
        return found["number"] > len(kinds) / 2 and not found["text"]
    if not found["number"] and not found["text"]:
        return any(map(DATE.match, row))
    return found["number"] >= max(found["text"], 1)


def _names(row: list[str], width: int, n_filled: int, has_row_names: bool, is_in_place: bool) -> list[str]:
    names = row
    if row[0].startswith("#") and (row[0] != "#" or len(row) != width):  # as numpy.savetxt writes a header
        names = [row[0].lstrip("# "), *row[1:]] if len(row) == width else row[1:]
    if len(names) >= n_filled and not any(names[width:]):  # separators may end the header, or each row
        return (names + [""] * width)[:width]
    if (
        has_row_names and len(names) == n_filled - 1
    ):  # as R writes a header, unless its first name is the time's
        return [*[""] * (not is_in_place), *names, *[""] * width][:width]
    return names


def _is_numeric_header(row: list[str], later: list[list[str]], kinds: list[str]) -> bool:
    """Columns may be named by numbers, such as wavelengths or years."""
    if len(row) != len(kinds):
        return False
    corner, below = row[0], [other[0] for other in later]
    if kinds[0] == "number" and kind(corner) == "text":
        return is_label_name(corner, leading=True) or (len(row) > 3 and _is_ordered(row[1:]))
    if kinds[0] == "text" and (
        is_label_name(corner, leading=True) or (DATE.match(below[0]) and not DATE.match(corner))
    ):
        return True
    cells = row[1:] if kinds[0] == "text" or not corner else row
    if cells == [str(number) for number in range(len(cells))] and len(cells) > 1:  # as pandas names columns
        return not corner or len(cells) >= _FEWEST_ORDERED or any("." in cell for cell in later[0])
    if not corner and all(below) and below == [str(number) for number in range(len(below))]:
        return True
    skipped = len(row) - len(cells)
    whole = [all(cell.isdigit() for cell in other[skipped:]) for other in [row, *later]]
    if skipped and len(cells) > 2 and len(later) > 2 and whole[0] and not any(whole[1:]):
        return _is_ordered(cells)
    ordered = len(cells) >= _FEWEST_ORDERED and _is_ordered(cells)
    return ordered and len(later) > 1 and not any(_is_ordered(other[skipped:]) for other in later)


def _is_ordered(cells: list[str]) -> bool:
    try:
        steps = [b - a for a, b in itertools.pairwise(float(cell.replace(",", ".")) for cell in cells)]
    except ValueError:
        return False
    return all(step > 0 for step in steps) or all(step < 0 for step in steps)
