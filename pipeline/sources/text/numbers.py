"""Numbers as people and spreadsheets write them."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ormf.errors import OrmfError
from ormf.pipeline.sources.tables.names import is_time_name
from ormf.pipeline.sources.text.blocks import matching

_GAPS = ["", "na", "n/a", "#n/a", "nan", "null", "none", "-", "--", "–", "—", "?", ".", ",", "<na>"]
# What spreadsheets and plant historians write in place of a reading.
_FAULT = re.compile(
    r"#[\w/]+[!?]|bad( input)?|(i/o|scan) (timeout|off)|(comm|calc) fail(ed)?|no data|shutdown"
)
_WORDS = dict.fromkeys(_GAPS, "nan") | {"true": "1", "false": "0"}
_NUMBER = re.compile(
    r"[+-]?((\d+|[1-9]\d{0,2}(?P<group>[,.' ])\d{3}((?P=group)\d{3})*)([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|[+-]?inf(inity)?"
)


EITHER = re.compile(r"[^\w.,]*[1-9]\d{0,2}[.,]\d{3}[^\w.,]*")
"""A number whose mark may be a decimal one, or stand between thousands."""


def _plain(cell: str) -> str:
    """A cell in lower case, with ordinary digits, spaces and minus signs, and no percent sign."""
    text = unicodedata.normalize("NFKC", cell).replace("−", "-").replace("’", "'").lower()
    negative = re.fullmatch(r"\(([\d.,' ]+)\)|([\d.,' ]*[.,]\d+|\d+)-", text := text.rstrip("% ") or text)
    return f"-{negative[1] or negative[2]}" if negative else text


@lru_cache(maxsize=1 << 14)
def kind(cell: str) -> str:
    """number, gap or text."""
    if (text := _plain(cell)) in _GAPS or _FAULT.fullmatch(text):
        return "gap"
    return "number" if text in _WORDS or _NUMBER.fullmatch(text) else "text"


def _number(cell: str, is_grouped: bool) -> tuple[float, bool]:
    match = _NUMBER.fullmatch(text := _plain(cell))
    if (group := match and match["group"]) and group != "." and (is_grouped or group != "," or "." in text):
        text = text.replace(group, "")
    with suppress(ValueError):
        return float(_WORDS.get(text, text)), False
    return np.nan, True


def _on_its_own(cell: str) -> tuple[float, bool]:
    """The last of its marks is the decimal one, unless it has just a comma that could stand between thousands."""
    if "," in cell and EITHER.fullmatch(cell):
        return np.nan, True
    is_comma = cell.count(",") == 1 and cell.rfind(",") > cell.rfind(".")
    return _number(cell.translate(str.maketrans(".,", ",.")) if is_comma else cell, True)


def numbers(cells: Any, marks: str) -> tuple[np.ndarray, np.ndarray]:
    """Arrow text as numbers, and which cells are neither numbers nor gaps.

    `marks` is the decimal mark, and then the other if that stands between thousands. A sheet has none: its
    numbers have points, and a cell of text is a number only if it can be just one.
    """
    if marks[:1] == "," and len(cells):
        valid, offsets, text = cells.buffers()
        swapped = pa.py_buffer(text.to_pybytes().translate(bytes.maketrans(b".,", b",.")))
        cells = pa.Array.from_buffers(cells.type, len(cells), [valid, offsets, swapped], offset=cells.offset)
    values, is_bad = np.full(len(cells), np.nan), np.zeros(len(cells), bool)
    with suppress(pa.ArrowInvalid):
        is_gap = pc.is_in(cells, pa.array(["", "NA"]))
        return np.asarray(
            (pc.if_else(is_gap, "nan", cells) if is_gap.true_count else cells).cast("f8")
        ), is_bad
    text, whole = pc.ascii_rtrim(cells, "% "), r"\d+|[1-9]\d{0,2}(,\d{3})+" if marks[1:] else r"\d+"
    is_usual = matching(text, rf"^-?({whole})(\.\d*)?([eE][+-]?\d+)?$")
    values[is_usual] = pc.replace_substring(text.filter(is_usual), ",", "").cast("f8")
    others = pc.dictionary_encode(cells.filter(~is_usual))
    read = partial(_number, is_grouped=len(marks) > 1) if marks else _on_its_own
    found = np.array(list(map(read, others.dictionary.to_pylist()))).reshape(-1, 2)
    values[~is_usual], is_bad[~is_usual] = found[np.asarray(others.indices)].T
    return values, is_bad


def label_types(name: str) -> list[str]:
    """Those that a column of labels may have, the best first. A time is a float, so that a finer step can follow."""
    return [*("float", "int")[:: 1 if is_time_name(name) else -1], "text"]


def as_labels(cells: Any, form: str, marks: str) -> Any | None:
    """Arrow text in one of the `label_types`, or None if a cell rules it out. An ID such as 007 is text."""
    if form == "text":
        return cells
    if len(cells) and kind(cells[0].as_py()) == "text":  # which spares a look at each of the others
        return None
    if form == "int":
        return cells.cast("int64") if matching(cells, r"^-?(0|[1-9]\d{0,17}|[1-8]\d{18})$").all() else None
    values, is_bad = numbers(cells, marks)
    is_bad |= matching(cells, r"^0\d+$") | (np.isfinite(values) & (np.abs(values) >= 2**53))
    return None if is_bad.any() else pa.array(values)


def find_marks(blocks: Iterable[Any], width: int, separator: str, label: str) -> str:
    """Look at the cells of each block in turn, until one shows which mark is the decimal one."""
    votes, doubtful, grouping = Counter[str](), dict[str, str](), set[str]()
    has_hundreds = np.zeros(width, bool)

    def columns(pattern: str) -> np.ndarray:
        return matching(cells, rf"^[^\w.,]*{pattern}[^\w.,]*$").reshape(-1, width)

    for cells in blocks:
        if not matching(cells, ",").any() and matching(cells, r"^-?\d+\.(\d\d?|\d{4,})$").any():
            return "." + "," * (separator == ",")  # the usual case, which spares the rest
        has_hundreds |= columns(r"\d{3}").any(axis=0)
        for mark, other in ".,", ",.":
            thousands = rf"[1-9]\d{{0,2}}[{mark}]\d{{3}}"
            is_either, is_group = columns(thousands), columns(rf"{thousands}([{mark}]\d{{3}})*[{other}]\d+")
            is_group |= columns(rf"{thousands}([{mark}]\d{{3}})+")
            is_decimal = columns(rf"(\d[\d\pZ'’]*)?[{mark}]\d+([eE][+-]?\d+)?") & ~is_either
            votes += {mark: is_decimal.sum(), other: is_group.sum()}
            # Whoever wrote 900 for 900.000 would have written 1.1 for 1.100.
            is_round = columns(rf"[1-9]\d{{0,2}}[{mark}]\d\d0").any(axis=0) & ~is_decimal.any(axis=0)
            grouping |= {mark} if is_group.any() or (is_round & has_hundreds).any() else set()
            doubtful |= (
                {mark: cells[is_either.argmax()].as_py()} if is_either.any() and mark not in doubtful else {}
            )
        if votes:
            break
    decimal = max(votes, key=votes.__getitem__, default="," if separator == ";" else ".")
    other, name = (".", "point") if decimal == "," else (",", "comma")
    if not votes and other in doubtful.keys() - grouping:
        raise OrmfError(
            f"In {label}, {doubtful[other]!r} may have a decimal {name} or a thousands separator; "
            "save it with commas between cells, decimal points and no thousands separators"
        )
    return decimal + other * (other in grouping or (other == separator and bool(votes)))
