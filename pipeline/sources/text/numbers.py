"""Numbers as people and spreadsheets write them."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ormf.errors import OrmfError

_GAPS = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "--", "–", "—", "?", ".", "<na>"}
# What spreadsheets and plant historians write in place of a reading.
_FAULT = re.compile(
    r"#[\w/]+[!?]|bad( input)?|(i/o|scan) (timeout|off)|(comm|calc) fail(ed)?|no data|shutdown"
)
_WORDS = {"true": 1.0, "false": 0.0}
_SIGNS = str.maketrans({"−": "-", "’": "'"})
_ACCOUNTS_NEGATIVE = re.compile(r"\(([\d.,' ]+)\)|([\d.,' ]*[.,]\d+|\d+)-")
_SIMPLE = re.compile(r"-?[0-9]+([.,][0-9]+)?")
_NUMBER = re.compile(
    r"[+-]?((\d+|\d{1,3}(?P<group>[,.' ])\d{3}((?P=group)\d{3})*)([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|[+-]?inf(inity)?"
)
_ENOUGH_VOTES = 8  # in one column
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def _plain(cell: str) -> str:
    """A cell in lower case, with ordinary digits, spaces and minus signs, and no percent sign."""
    text = unicodedata.normalize("NFKC", cell).translate(_SIGNS).strip().lower()
    text = text[:-1].rstrip() if text.endswith("%") and text != "%" else text
    negative = _ACCOUNTS_NEGATIVE.fullmatch(text)
    return f"-{negative[1] or negative[2]}" if negative else text


@lru_cache(maxsize=1 << 14)
def kind(cell: str) -> str:
    """number, gap or text."""
    if _SIMPLE.fullmatch(cell):
        return "number"
    text = _plain(cell)
    if text in _GAPS or _FAULT.fullmatch(text):
        return "gap"
    return "number" if text in _WORDS or _NUMBER.fullmatch(text) else "text"


@dataclass(frozen=True)
class Marks:
    decimal: str = "."
    grouped: bool = False
    """Whether the other of point and comma stands between thousands."""

    def number(self, cell: str) -> float:
        text = _plain(cell)
        if text in _GAPS or text in _WORDS:
            return _WORDS.get(text, float("nan"))
        match = _NUMBER.fullmatch(text)
        group = match and match["group"]
        is_sure = group and (self.grouped or group in "' " or self.decimal in text or text.count(group) > 1)
        if group and is_sure and group != self.decimal and text.lstrip("+-")[0] != "0":
            text = text.replace(group, "")
        if self.decimal == "," and "." in text:
            raise ValueError(cell)
        return float(text.replace(self.decimal, "."))

    def numbers(self, cells: Any) -> tuple[np.ndarray, np.ndarray]:
        """An Arrow array of text as numbers, and which of its cells are neither numbers nor gaps."""
        point, group = re.escape(self.decimal), ",."[self.decimal == ","]
        whole = rf"\d+|[1-9]\d{{0,2}}(\{group}\d{{3}})+" if self.grouped else r"\d+"
        text = pc.ascii_rtrim(pc.ascii_trim_whitespace(cells), "% ")
        is_usual = pc.match_substring_regex(text, rf"^-?({whole})({point}\d*)?([eE][+-]?\d+)?$")
        usual = pc.replace_substring(pc.replace_substring(text.filter(is_usual), group, ""), ",", ".")
        values, is_bad = np.full(len(cells), np.nan), np.zeros(len(cells), bool)
        is_usual = np.asarray(is_usual)
        values[is_usual] = np.asarray(usual.cast(pa.float64()))
        others = pc.dictionary_encode(cells.filter(pa.array(~is_usual)))
        found = np.array([self._tried(cell) for cell in others.dictionary.to_pylist()]).reshape(-1, 2)
        values[~is_usual], is_bad[~is_usual] = found[np.asarray(others.indices)].T
        return values, is_bad

    def _tried(self, cell: str) -> tuple[float, bool]:
        try:
            return self.number(cell), False
        except ValueError:
            return np.nan, True


def find_marks(blocks: Iterable[Iterable[Sequence[str]]], separator: str, label: str) -> Marks:
    """Look at the columns of each block in turn, until one shows which mark is the decimal one."""
    votes: Counter[str] = Counter()
    doubtful: dict[str, str] = {}
    grouping: set[str] = set()
    hundreds: set[int] = set()
    for block in blocks:
        for position, column in enumerate(block):
            own: Counter[str] = Counter()
            round_thousands, unseen = set(), ""
            for cell in column:
                if unseen not in cell:
                    continue
                text = cell if _SIMPLE.fullmatch(cell) else _plain(cell)
                marks = [letter for letter in text if letter in ".,"] if _NUMBER.fullmatch(text) else None
                if not marks:
                    hundreds |= {position} if marks is not None and len(text.lstrip("+-")) == 3 else set()
                elif _THOUSANDS.fullmatch(text):
                    doubtful.setdefault(marks[0], text)
                    round_thousands |= {marks[0]} if text.endswith("0") else set()
                elif len(marks) > 1:
                    grouping.add(marks[0])
                    own[",."[marks[0] == ","]] += 1
                else:
                    own[marks[0]] += 1
                    if own[marks[0]] == _ENOUGH_VOTES:
                        unseen = ",."[
                            marks[0] == ","
                        ]  # only cells with the other mark can still tell anything
            votes += own
            # Whoever wrote 900 for 900.000 would have written 1.1 for 1.100.
            grouping |= round_thousands - own.keys() if position in hundreds else set()
        if votes:
            decimal = votes.most_common(1)[0][0]
            return Marks(decimal, bool(grouping - {decimal}) or decimal + separator == ".,")
    usual = "," if separator == ";" else "."
    other = ",."[usual == ","]
    if other in doubtful and other not in grouping:
        raise OrmfError(
            f"In {label}, {doubtful[other]!r} may have a decimal {'comma' if other == ',' else 'point'} or a "
            "thousands separator; save it with commas between cells, decimal points and no thousands separators"
        )
    return Marks(usual, other in grouping)
