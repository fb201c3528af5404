"""A text table. One pass checks and counts its rows, and notes where each block of them lies."""

from __future__ import annotations

import itertools
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from ormf.errors import OrmfError
from ormf.pipeline.sources.boxes import Box, overlaps
from ormf.pipeline.sources.files import UnreadableError
from ormf.pipeline.sources.text.blocks import Rows, TextFile, matching
from ormf.pipeline.sources.text.labels import converted, narrowed, possible_types
from ormf.pipeline.sources.text.layout import TableLayout, is_comment, work_out
from ormf.pipeline.sources.text.numbers import find_marks, kind, numbers

BLOCK_CELLS = 1 << 17
_SAMPLE_LINES, _MOST_SPILLED_BYTES = 200, 1 << 30
_UNUSUAL_MARK = {";": r"(^|[^\d.:])\d+\.\d+[^.\d]", ",": r'"[^",]*\d,\d'}
_TOTAL = r"(?i:(grand )?totals?:?|sum)"


@dataclass
class Index:
    """What the pass found, as JSON values that are kept between runs."""

    marks: str
    types: list[list[str]]
    """Those that fit each column of labels."""
    blocks: list[list[int]] = field(default_factory=list)
    """The lines above each, its range of bytes, and its number of samples."""
    last_line_is_open: bool = False
    notes: list[str] = field(default_factory=list)
    alerts: list[str] = field(default_factory=list)


class TextTable:
    def __init__(
        self, text: TextFile, resources: ExitStack, layout: TableLayout | None, index: Index | None
    ) -> None:
        """`layout` and `index` are given where an earlier opening found them."""
        self._text, self._label, self._footer = text, text.label, 0
        # A job reads its input several times, so the first blocks are kept as they were parsed.
        self._spill, self._lock = resources.enter_context(tempfile.TemporaryFile()), threading.Lock()  # noqa: SIM115
        self._room = min(_MOST_SPILLED_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)
        self._spilled: dict[int, int] = {}
        sample = [] if layout else text.first_lines(_SAMPLE_LINES)
        self.layout, rows = (layout, []) if layout else work_out(sample, text.label)
        self.block_rows = max(BLOCK_CELLS // self.layout.width, 1)
        self.index = index or self._scan(rows, self.block_rows * max(map(len, sample[-3:])) + 1)
        self.starts = [0, *itertools.accumulate(block[-1] for block in self.index.blocks)]
        self._parsed = lru_cache(maxsize=2)(self._load)

    def values(self, box: Box) -> np.ndarray:
        parts = [self._parsed(block)[0][rows, box[1]] for block, rows in overlaps(self.starts, box[0])]
        return np.concatenate([np.empty((0, box[1].stop - box[1].start)), *parts])

    def labels(self, number: int, box: Box) -> np.ndarray:
        parts = [self._parsed(block)[1][number][rows] for block, rows in overlaps(self.starts, box[0])]
        cells = pa.concat_arrays([pa.array([], "string"), *parts])
        return converted(cells, self.index.types[number][0], self.index.marks)[0]

    def _load(self, block: int) -> tuple[np.ndarray, list[Any]]:
        with self._lock:
            if block in self._spilled:
                self._spill.seek(self._spilled[block])
                return np.load(self._spill), pa.ipc.open_stream(self._spill).read_next_batch().columns
        above, start, stop, n_rows = self.index.blocks[block]
        rows = self._samples(self._text.read(start, stop), above)
        if len(rows.lines) != n_rows:
            raise OrmfError(f"{self._label} changed while it was read; run again")
        return self._keep(block, *self._parse(rows, self.index.marks)[:2])

    def _keep(self, block: int, values: np.ndarray, labels: list[Any]) -> tuple[np.ndarray, list[Any]]:
        batch = pa.record_batch(labels, names=[""] * len(labels))
        with self._lock:
            if (end := self._spill.seek(0, 2)) + values.nbytes + batch.nbytes < self._room:
                np.save(self._spill, values)
                with pa.ipc.new_stream(self._spill, batch.schema) as stream:
                    stream.write(batch)
                self._spilled[block] = end
        return values, labels

    def _marked_cells(self, sample: list[list[str]], block_bytes: int) -> Iterator[Any]:
        """The sample's, and then those of each block with a mark that is not the usual decimal one."""
        yield pa.array(itertools.chain(*sample), "string")
        unusual = _UNUSUAL_MARK.get(self.layout.separator, r"\d,\d")
        for text, above, _, _ in self._text.blocks(block_bytes):
            if text.endswith("\n") and matching([text], unusual)[0]:
                yield self._samples(text, above).columns(range(self.layout.width))

    def _scan(self, sample: list[list[str]], block_bytes: int) -> Index:
        layout, label, n_bad, first_bad, doubts = self.layout, self._label, 0, "", dict[int, str]()
        marks = find_marks(self._marked_cells(sample, block_bytes), layout.width, layout.separator, label)
        firsts = {at: pa.array([row[at] for row in sample], "string") for at in layout.labels}
        index = Index(marks, [possible_types(layout.name(at), cells, marks) for at, cells in firsts.items()])
        for text, *place in self._text.blocks(block_bytes):
            is_open, types = not text.endswith("\n"), []
            try:
                rows = self._samples(text, place[0])
                values, labels, is_bad = self._parse(rows, marks)
                for at, forms, cells in zip(layout.labels, index.types, labels, strict=True):
                    fitting, is_bad[:, at], date = narrowed(forms, cells, marks, label)
                    doubts[at] = doubts.get(at) or date
                    types.append(fitting)
                if is_open and is_bad.any():
                    raise UnreadableError
            except OrmfError:
                if not is_open:
                    raise
                index.notes.append(f"The last line of {label} is cut short; a later run takes it")
                break
            if self._footer and rows.lines.max(initial=0) > self._footer:
                raise UnreadableError(f"Line {self._footer} of {label} is not a row of the table; remove it")
            first_bad = first_bad or (self._described(rows, is_bad) if is_bad.any() else "")
            if len(values):
                self._keep(len(index.blocks), values, labels)
                index.blocks.append([*place, len(values)])
                index.types, index.last_line_is_open, n_bad = types, is_open, n_bad + int(is_bad.sum())
        for at, forms in zip(layout.labels, index.types, strict=True):
            if doubts.get(at) and len(forms) > 1:
                problem = f"In {label}, {doubts[at]!r} may have its day or its month first"
                raise OrmfError(f"{problem}; write dates as YYYY-MM-DD")
        if self._footer:
            index.notes.append(f"Line {self._footer} of {label} begins a footer, which is left out")
        if n_bad:
            more = f"It and {n_bad - 1:,} more cell(s) are gaps" if n_bad > 1 else "It is a gap"
            index.alerts.append(f"{first_bad}. {more} until the file is corrected")
        return index

    def _parse(self, rows: Rows, marks: str) -> tuple[np.ndarray, list[Any], np.ndarray]:
        """A block's features, the text of its labels, and which of its cells make no sense."""
        layout, shape = self.layout, (len(rows.lines), len(self.layout.features))
        values, failed = numbers(cells := rows.columns(layout.features), marks)
        is_bad, odd = np.zeros((shape[0], layout.width), bool), cells.filter(failed).unique().to_pylist()
        # A number with the other decimal mark puts all the others in doubt.
        if odd := [cell for cell in odd if kind(cell) == "number"]:
            is_bad[:, layout.features] = np.reshape(np.asarray(cells) == odd[0], shape)
            mark, problem = "comma" if marks[0] == "," else "point", self._described(rows, is_bad)
            raise UnreadableError(f"{problem}; write a number with a decimal {mark}, or leave it empty")
        if failed.any():
            is_bad[:, layout.features] = failed.reshape(shape)
        return values.reshape(shape), [rows.columns([at]) for at in layout.labels], is_bad

    def _samples(self, text: str, above: int) -> Rows:
        layout, rows = self.layout, Rows(text, self.layout.separator, above)
        first, is_odd = min(layout.features + layout.labels, default=0), rows.widths != layout.width
        # Only a row that begins with a number or a short name is surely no comment, header or footer.
        wordy = r"^[^\d].*(:| .* .* )" if first in layout.labels else r"^[^-\d]"
        header = f"|^[# ]*{re.escape(layout.name(first))}$" if layout.header else ""
        is_odd |= rows.matching([first], f"^(#|$|{_TOTAL}$)|{wordy}{header}")
        is_odd |= rows.matching(layout.unused, ".")
        rows.sift(layout.first_line, is_odd, self._is_sample, self._label)
        return rows

    def _is_sample(self, line: int, row: list[str]) -> bool:
        layout, width, count = self.layout, self.layout.width, len(row)
        fits = {*range(count, width)} <= {*layout.unused} and not any(row[width:])
        row = (row + [""] * width)[:width] if fits else row
        if is_comment(row) or row == layout.header:
            return False
        is_name = 0 in layout.labels and fits and row[0].count(" ") < 3 and ":" not in row[0]
        is_sentence = kind(row[0]) == "text" and not row[0][0].isdigit() and not is_name
        if re.fullmatch(_TOTAL, row[0]) or (is_sentence and "number" not in map(kind, row)):
            self._footer = self._footer or line
            return False
        if not fits or any(row[at] for at in layout.unused):
            problem = f"has {count} cells where the others have {width - fits * len(layout.unused)}"
            raise UnreadableError(f"Line {line} of {self._label} {problem}; correct it")
        return True

    def _described(self, rows: Rows, is_bad: np.ndarray) -> str:
        row, at = np.argwhere(is_bad)[0].tolist()
        column = self.layout.name(at) or at + 1
        return f"Line {rows.lines[row]} of {self._label} has {rows[row][at][:40]!r} in column {column}"
