"""A block of a text table's lines, as numbers and labels."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ormf.pipeline.sources.files import UnreadableError
from ormf.pipeline.sources.text.blocks import Rows, count_lines, matching
from ormf.pipeline.sources.text.layout import TableLayout, is_comment
from ormf.pipeline.sources.text.numbers import kind, numbers

_TOTAL = r"(?i:(grand )?totals?:?|sum)"
_USUAL_GAPS = ["", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "-"]
_MOST_ARROW_COLUMNS = 1000  # beyond which its work for each column of a block outweighs its speed


class Block(NamedTuple):
    values: np.ndarray
    labels: list[Any]
    """As Arrow text."""
    last_line: int
    n_bad: int = 0
    """The cells of features that are no numbers."""
    first_bad: str = ""
    worded: frozenset[int] = frozenset()
    """The features that have text other than a logger's usual faults."""


class Parser:
    def __init__(self, layout: TableLayout, marks: str, label: str) -> None:
        self.layout, self.marks, self.label = layout, marks, label
        self.footer = 0
        """The line at which one was seen to begin."""
        self._first = min(layout.features + layout.labels, default=0)
        header = f"|^[# ]*{re.escape(layout.name(self._first))}$" if layout.header else ""
        self._odd_start = f"^(#|{_TOTAL}$){header}"

    def parse(self, text: str, above: int) -> Block:
        """`above` is the number of lines before the text."""
        layout = self.layout
        is_plain = layout.separator != " " and layout.features and layout.width <= _MOST_ARROW_COLUMNS
        return (is_plain and self._tidy(text, above)) or self._untidy(self.samples(text, above))

    def _tidy(self, text: str, above: int) -> Block | None:
        """By Arrow's reader, if each line is a row of plain numbers and nothing else."""
        layout, names = self.layout, list(map(str, range(self.layout.width)))
        skipped = max(layout.first_line - above, 0)
        types = dict.fromkeys(names, pa.string()) | {names[at]: pa.float64() for at in layout.features}
        data = text.split("\n", skipped)[-1].encode()
        try:
            # Not `read_csv`, which puts its own handler of signals in place of the job's.
            reader = csv.open_csv(
                pa.py_buffer(data),
                csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
                csv.ParseOptions(delimiter=layout.separator),
                csv.ConvertOptions(
                    column_types=types, null_values=_USUAL_GAPS, decimal_point=self.marks[:1] or "."
                ),
            )
            table = reader.read_all().combine_chunks()
        except pa.ArrowInvalid:
            return None
        if not 0 < len(table) == count_lines(data):
            return None
        values = table.select(layout.features).to_batches()[0].to_tensor(null_to_nan=True).to_numpy()
        texts = {
            at: pc.utf8_trim_whitespace(table.column(at).chunk(0)) for at in layout.labels + layout.unused
        }
        is_odd = np.isnan(values[:, 0])
        is_odd[is_odd] = np.isnan(values[is_odd]).all(axis=1)
        if self._first in texts:
            is_odd = (is_odd & ~matching(texts[self._first], r"^\d")) | matching(
                texts[self._first], self._odd_start
            )
        elif kind(name := layout.name(self._first)) == "number":
            is_odd |= values[:, 0] == numbers(pa.array([name]), self.marks)[0]
        for at, cells in texts.items():
            is_odd |= matching(cells, "." if at in layout.unused else '^"')
        return (
            None
            if is_odd.any()
            else Block(values, [texts[at] for at in layout.labels], above + skipped + len(table))
        )

    def _untidy(self, rows: Rows) -> Block:
        layout, shape = self.layout, (len(rows.lines), len(self.layout.features))
        values, failed = numbers(cells := rows.columns(layout.features), self.marks)
        labels = [rows.columns([at]) for at in layout.labels]
        block = Block(values.reshape(shape), labels, int(rows.lines.max(initial=0)))
        if not failed.any():
            return block
        kinds = {cell: kind(cell) for cell in cells.filter(failed).unique().to_pylist()}
        # A number with the other decimal mark puts all the others in doubt.
        for odd in (cell for cell in kinds if kinds[cell] == "number" and self.marks):
            mark, problem = (
                "comma" if self.marks[0] == "," else "point",
                self._described(rows, pc.index(cells, odd).as_py()),
            )
            raise UnreadableError(f"{problem}; write a number with a decimal {mark}, or leave it empty")
        is_word = np.asarray(
            pc.is_in(cells, pa.array([cell for cell in kinds if kinds[cell] == "text"], pa.string()))
        )
        worded = frozenset(np.flatnonzero(is_word.reshape(shape).any(axis=0)).tolist())
        return block._replace(
            n_bad=int(failed.sum()), first_bad=self._described(rows, int(failed.argmax())), worded=worded
        )

    def samples(self, text: str, above: int) -> Rows:
        layout, rows = self.layout, Rows(text, self.layout.separator, above)
        # Only a row that begins with a number or a short name is surely no comment, header or footer.
        wordy = r"^[^\d].*(:| .* .* )" if self._first in layout.labels else r"^[^-\d]"
        is_odd = (rows.widths != layout.width) | rows.matching([self._first], f"^$|{wordy}|{self._odd_start}")
        is_odd |= rows.matching(layout.unused, ".")
        rows.sift(layout.first_line, is_odd, self._is_sample, self.label)
        return rows

    def _is_sample(self, line: int, row: list[str]) -> bool:
        layout, width, count = self.layout, self.layout.width, len(row)
        fits = {*range(count, width)} <= {*layout.unused} and not any(row[width:])
        row = row + [""] * (width - count)
        if is_comment(row) or row[:width] in (layout.header, layout.units):
            return False
        is_name = 0 in layout.labels and fits and row[0].count(" ") < 3 and ":" not in row[0]
        is_sentence = kind(row[0]) == "text" and not row[0][0].isdigit() and not is_name
        if re.fullmatch(_TOTAL, row[0]) or (is_sentence and "number" not in map(kind, row)):
            self.footer = self.footer or line
            return False
        if not fits or any(row[at] for at in layout.unused):
            problem = f"has {count} cells where the others have {width - fits * len(layout.unused)}"
            raise UnreadableError(f"Line {line} of {self.label} {problem}; correct it")
        return True

    def _described(self, rows: Rows, cell: int) -> str:
        """A cell of the features, which are counted row by row."""
        row, at = cell // len(self.layout.features), self.layout.features[cell % len(self.layout.features)]
        column = self.layout.name(at) or at + 1
        return f"Line {rows.lines[row]} of {self.label} has {rows[row][at][:40]!r} in column {column}"
