"""A text table. One pass checks and counts its rows, and notes where each block of them lies."""

from __future__ import annotations

import bisect
import copy
import itertools
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ormf.errors import OrmfError
from ormf.pipeline.sources.boxes import Box, extent
from ormf.pipeline.sources.files import UnreadableError
from ormf.pipeline.sources.text import blocks
from ormf.pipeline.sources.text.labels import LabelColumn
from ormf.pipeline.sources.text.layout import TableLayout, is_comment, work_out
from ormf.pipeline.sources.text.numbers import Marks, find_marks, kind
from ormf.pipeline.sources.text.spill import Parsed, Spill

BLOCK_CELLS = 1 << 17
_MOST_ARROW_COLUMNS = 2000  # each costs Arrow kilobytes, so wider rows are cheaper to split with `csv`
_UNUSUAL_MARK = {";": r"(^|[^\d.:])\d+\.\d+[^.\d]", ",": r'"[^",]*\d,\d'}
_SAMPLE_LINES, _FEWEST_SAMPLE_LINES, _SAMPLE_BYTES = 200, 12, 1 << 18
_TOTAL = r"(?i:(grand )?totals?:?|sum)"


class Block(NamedTuple):
    start: int
    stop: int
    line: int
    """The number of lines above it."""
    n_rows: int = 0


@dataclass
class Index:
    """What the pass found. It is kept between runs, as JSON."""

    marks: Marks
    labels: list[LabelColumn]
    blocks: list[Block] = field(default_factory=list)
    last_line_is_open: bool = False
    notes: list[str] = field(default_factory=list)
    alerts: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, kept: dict[str, Any]) -> Index:
        labels, found = (
            [LabelColumn(**each) for each in kept["labels"]],
            [Block(*each) for each in kept["blocks"]],
        )
        return cls(
            Marks(**kept["marks"]), labels, found, kept["last_line_is_open"], kept["notes"], kept["alerts"]
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"blocks": [list(block) for block in self.blocks]}


class TextTable:
    def __init__(
        self, text: blocks.TextFile, spill: Spill, layout: TableLayout | None, index: Index | None
    ) -> None:
        """`layout` and `index` are given where an earlier opening found them."""
        self._text, self._label, self._spill = text, text.label, spill
        sample = text.first_lines(_SAMPLE_LINES, _FEWEST_SAMPLE_LINES, _SAMPLE_BYTES)
        if len(sample) > 3 and not sample[-1].endswith(("\n", "\r")):
            sample.pop()  # a line that may be cut short would mislead
        self.layout, rows = (layout, []) if layout and index else work_out(sample, text.label)
        width = self.layout.width
        self._unused = sorted(set(range(width)) - {*self.layout.features, *self.layout.labels})
        self.block_rows = max(BLOCK_CELLS // width, 1)
        self.block_bytes = self.block_rows * max(map(len, sample[-3:])) + 1
        self._footer: OrmfError | None = None
        self._footer_line = 0
        if index:
            self.index = index
        else:
            names = self.layout.header or [""] * width
            marks = find_marks(self._marked_cells(rows), self.layout.separator, text.label)
            self.index = Index(marks, [LabelColumn(names[at]) for at in self.layout.labels])
            self._scan()
        self._parsed = lru_cache(maxsize=2)(self._load)
        self.dtypes = [column.settle(text.label) for column in self.index.labels]
        self._starts = [0, *itertools.accumulate(block.n_rows for block in self.index.blocks)]
        self.n_rows = self._starts[-1]

    def values(self, box: Box) -> np.ndarray:
        out, at = np.empty(extent(box)), 0
        for block, rows in self._under(box[0]):
            out[at : (at := at + rows.stop - rows.start)] = self._parsed(block)[0][rows, box[1]]
        return out

    def labels(self, number: int, box: Box) -> np.ndarray:
        column, dtype = self.index.labels[number], self.dtypes[number]
        cells = [self._parsed(block)[1][number][rows] for block, rows in self._under(box[0])]
        return np.concatenate(
            [np.empty(0, dtype), *(column.convert(c, self.index.marks, dtype) for c in cells)]
        )

    def _load(self, block: Block) -> Parsed:
        if (parsed := self._spill.get(block.start)) is None:
            parsed = self._parse(block, self._text.read(block.start, block.stop))[:2]
            self._spill.put(block.start, *parsed)
        return parsed

    def _under(self, rows: slice) -> Iterator[tuple[Block, slice]]:
        for number in range(bisect.bisect_right(self._starts, rows.start) - 1, len(self.index.blocks)):
            first, end = self._starts[number : number + 2]
            if first >= rows.stop:
                return
            yield self.index.blocks[number], slice(max(rows.start - first, 0), min(rows.stop, end) - first)

    def _blocks(self) -> Iterator[tuple[Block, bytes]]:
        line = 0
        for start, stop in self._text.blocks(self.block_bytes):
            data = self._text.read(start, stop)
            yield Block(start, stop, line), data
            line += blocks.count_lines(data)

    def _marked_cells(self, sample: list[list[str]]) -> Iterator[list[list[str]]]:
        """The sample's columns, and then those of each block with a mark that is not the usual decimal one."""
        positions = self.layout.features + self.layout.labels
        unusual = _UNUSUAL_MARK.get(self.layout.separator, r"\d,\d")
        yield [[row[at] for row in sample] for at in positions]
        for block, data in self._blocks():
            if data.endswith((b"\n", b"\r")) and pc.match_substring_regex(data, unusual).as_py():
                rows = [row for _, row in self._rows(block, data)]
                yield [[row[at] for row in rows] for at in positions]

    def _scan(self) -> None:
        index, n_bad, first_bad, self._footer = self.index, 0, "", None
        for block, data in self._blocks():
            is_open, labels = not data.endswith((b"\n", b"\r")), copy.deepcopy(index.labels)
            try:
                values, cells, is_bad = self._parse(block, data)
                if not len(values):
                    continue
                if self._footer and self._footer_line <= block.line:
                    raise self._footer
                for column, each, at in zip(labels, cells, self.layout.labels, strict=True):
                    is_bad[:, at] = column.survey(each, index.marks, self._label)
                if is_bad.any() and is_open:
                    raise UnreadableError
            except OrmfError as error:
                if not is_open or error is self._footer:
                    raise
                index.notes.append(f"The last line of {self._label} is cut short; a later run takes it")
                break
            if is_bad.any() and not n_bad:
                first_bad = self._described(block, data, *np.argwhere(is_bad)[0].tolist())
            self._spill.put(block.start, values, cells)
            index.blocks.append(block._replace(n_rows=len(values)))
            index.labels, index.last_line_is_open, n_bad = labels, is_open, n_bad + int(is_bad.sum())
        if self._footer:
            index.notes.append(
                f"Line {self._footer_line} of {self._label} begins a footer, which is left out"
            )
        if n_bad:
            more = f"It and {n_bad - 1:,} more cell(s) are gaps" if n_bad > 1 else "It is a gap"
            index.alerts.append(f"{first_bad}. {more} until the file is corrected")

    def _parse(self, block: Block, data: bytes) -> tuple[np.ndarray, list[Any], np.ndarray]:
        """A block's features, the text of its labels, and which of its cells make no sense."""
        layout, table = self.layout, self._regular_columns(block, data)
        rows = [row for _, row in self._rows(block, data)] if table is None else table
        if block.n_rows and block.n_rows != len(rows):
            raise OrmfError(f"{self._label} changed while it was read; run again")

        def cells(positions: list[int]) -> pa.Array:
            if table is None:
                return pa.array([row[at] for at in positions for row in rows], pa.string())
            return pa.concat_arrays([table.column(at).combine_chunks() for at in positions])

        features, is_bad = cells(layout.features), np.zeros((layout.width, len(rows)), bool)
        shape = len(layout.features), len(rows)
        if pa.types.is_floating(features.type):
            values = np.asarray(features)
        else:
            values, failed = self.index.marks.numbers(features)
            is_bad[layout.features] = failed.reshape(shape)
            for cell in pc.unique(features.filter(pa.array(failed))).to_pylist():
                if kind(cell) == "number":  # with the other decimal mark, so the others are in doubt too
                    at, row = divmod(pc.index(features, cell).as_py(), len(rows))
                    mark = "comma" if self.index.marks.decimal == "," else "point"
                    found = self._described(block, data, row, layout.features[at])
                    raise UnreadableError(f"{found}; write a number with a decimal {mark}, or leave it empty")
        return (
            values.reshape(shape).T,
            [pc.utf8_trim_whitespace(cells([at])) for at in layout.labels],
            is_bad.T,
        )

    def _regular_columns(self, block: Block, data: bytes) -> pa.Table | None:
        """The block as Arrow parses it, with numbers if they are plainly written, unless its rows need sorting out."""
        layout, features = self.layout, set(self.layout.features)
        body = blocks.without_first(data, layout.first_line - block.line)
        for numbers in (pa.float64(), pa.string()) if layout.width <= _MOST_ARROW_COLUMNS else ():
            types = [numbers if at in features else pa.string() for at in range(layout.width)]
            if (table := blocks.columns(body, layout.separator, types, self.index.marks.decimal)) is not None:
                return table if self._is_regular(table, body) else None
        return None

    def _is_regular(self, table: pa.Table, body: bytes) -> bool:
        """Whether every row is surely a sample, so that none needs a closer look."""
        layout = self.layout
        if not layout.features or body.count(b'"') % 2 or (layout.header_line and layout.header_line in body):
            return False
        if any(pc.any(pc.not_equal(table.column(at), "")).as_py() for at in self._unused):
            return False
        first = table.column(min(layout.features + layout.labels))
        if pa.types.is_floating(first.type):
            is_odd = pc.is_null(first)
        else:
            words = pc.utf8_trim_whitespace(first)
            if pc.any(pc.match_substring_regex(words, rf"^(#|{_TOTAL}$)")).as_py():
                return False
            is_odd = pc.invert(pc.match_substring_regex(words, r"^-?\d"))
        # A row that does not begin with a digit must have a number.
        for at in layout.features:
            if not pc.any(is_odd).as_py():
                break
            column = table.column(at)
            has_number = pc.match_substring_regex(column, r"^ *-?\d") if column.type == pa.string() else None
            is_odd = pc.and_not(is_odd, pc.is_valid(column) if has_number is None else has_number)
        return not pc.any(is_odd).as_py()

    def _rows(self, block: Block, data: bytes) -> Iterator[tuple[int, list[str]]]:
        """A block's samples with their line numbers: no comments, repeats of the header or footers."""
        layout, footer = self.layout, None
        header, width = layout.header, layout.width
        for above, row in blocks.split(blocks.lines(data), layout.separator):
            line, row = block.line + above + 1, [cell.strip() for cell in row]
            if len(row) > width and not any(row[width:]):
                del row[width:]
            elif len(row) < width and all(at in self._unused for at in range(len(row), width)):
                row += [""] * (width - len(row))
            if line <= layout.first_line or is_comment(row) or row == header:
                continue
            if self._is_footer(row):
                footer = footer or self._error(line, "is not a row of the table; remove it")
                if not self._footer:
                    self._footer, self._footer_line = footer, line
                continue
            if footer:
                raise footer
            if len(row) != width or any(row[at] for at in self._unused):
                expected = width - (len(self._unused) if len(row) == width else 0)
                raise self._error(line, f"has {len(row)} cells where the others have {expected}; correct it")
            if row[-1].count(layout.separator) >= width - 1 and "\n" in row[-1] and data.count(b'"') % 2:
                raise self._error(line, "opens a quote that is never closed; correct it")
            yield line, row

    def _is_footer(self, row: list[str]) -> bool:
        if row[0][:1].isdigit() or kind(row[0]) != "text":
            return False
        is_label = 0 in self.layout.labels and len(row) == self.layout.width
        is_sentence = not is_label or row[0].count(" ") > 2 or ":" in row[0]
        return bool(re.fullmatch(_TOTAL, row[0])) or (is_sentence and "number" not in map(kind, row))

    def _described(self, block: Block, data: bytes, row: int, column: int) -> str:
        line, cells = next(itertools.islice(self._rows(block, data), row, None))
        name = self.layout.header[column] if self.layout.header else column + 1
        return f"Line {line} of {self._label} has {cells[column][:40]!r} in column {name}"

    def _error(self, line: int, problem: str) -> OrmfError:
        return UnreadableError(f"Line {line} of {self._label} {problem}")
