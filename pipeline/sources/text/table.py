"""A text table. One pass checks and counts its rows, and notes where each block of them lies."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from ormf.errors import OrmfError
from ormf.pipeline.sources.base import Request
from ormf.pipeline.sources.boxes import overlaps
from ormf.pipeline.sources.files import File, UnreadableError
from ormf.pipeline.sources.tables.names import hints_at_time, is_label_name
from ormf.pipeline.sources.tables.table import TEXT, Column, Table
from ormf.pipeline.sources.text.blocks import SEPARATORS, TextFile, matching
from ormf.pipeline.sources.text.layout import DATE, TableLayout, work_out
from ormf.pipeline.sources.text.numbers import as_labels, find_marks, kind, label_types
from ormf.pipeline.sources.text.parsing import Block, Parser
from ormf.pipeline.sources.text.spill import Spill

BLOCK_CELLS = 1 << 17
_SAMPLE_LINES = 200
_UNUSUAL_MARK = {";": r"(^|[^\d.:])\d+\.\d+[^.\d]", ",": r'"[^",]*\d,\d'}
_LIBRARY_BYTES = 32 << 20  # Arrow
_CELL_BYTES, _BLOCK_COPIES = 160, 8  # a cell as a Python string, as Arrow's, and as numbers
_DTYPES = {"int": np.dtype(np.int64), "float": np.dtype(np.float64), "text": TEXT}


@dataclass
class Index:
    """What the pass found, as JSON values that are kept between runs."""

    marks: str
    labels: list[int]
    """The columns that are kept as text. The whole file may show others than its first lines did."""
    types: list[list[str]]
    """Those that fit each of them."""
    blocks: list[list[int]] = field(default_factory=list)
    """The lines above each, its range of bytes, and its number of samples."""
    last_line_is_open: bool = False
    notes: list[str] = field(default_factory=list)
    alerts: list[str] = field(default_factory=list)
    memo: dict[str, Any] = field(default_factory=dict)


class TextTable(Table):
    def __init__(self, file: File, text: TextFile, request: Request, is_sheet: bool = False) -> None:
        self._text, self._is_sheet = text, is_sheet
        self._spill: Spill = request.indexes.get(Spill) or request.indexes.setdefault(
            Spill, Spill(request.scratch)
        )
        self._values, self._labels = lru_cache(2)(self._load_values), lru_cache(2)(self._load_labels)
        memo, key = request.known and request.known.memo, (file.path, file.stamp)
        self._file_key = key
        layout, index = request.indexes.get(key) or self._study(Index(**memo) if memo else None)
        # The files of a folder are opened for each pass. They share a layout, which is kept once.
        request.indexes[key] = request.indexes.setdefault(repr(layout), layout), index
        self._index, self._parser = index, Parser(layout, index.marks, text.label)
        self._starts = [0, *itertools.accumulate(block[-1] for block in index.blocks)]
        self._places = sorted(layout.features + layout.labels)
        self._feature_at, self._label_at = (
            {at: n for n, at in enumerate(each)} for each in (layout.features, layout.labels)
        )
        types = {at: _DTYPES[forms[0]] for at, forms in zip(layout.labels, index.types, strict=True)}
        columns = [
            Column(
                layout.name(at),
                types.get(at, _DTYPES["float"]),
                at in types,
                layout.units[at] if layout.units else "",
            )
            for at in self._places
        ]
        super().__init__(text.label, columns, self._starts[-1])
        self.chunks, self.memo = (max(BLOCK_CELLS // layout.width, 1), layout.width), index.memo
        self.held_bytes = _LIBRARY_BYTES + self.chunks[0] * layout.width * _CELL_BYTES
        self.held_bytes += _BLOCK_COPIES * max(
            (stop - start for _, start, stop, _ in index.blocks), default=0
        )
        self.status.notes, self.status.alerts = tuple(index.notes), tuple(index.alerts)
        if layout.header is None and layout.labels:
            self.status.notes += ("The table seems to have no header, so its first row is a sample",)
        elif (
            layout.header
            and layout.features
            and all(kind(layout.name(at)) == "number" for at in layout.features)
        ):
            self.status.notes += ("The numbers in the first row are taken as the names of the columns",)
        if index.last_line_is_open:
            self.status.unsettled, self.status.modified = 1, file.modified_ns / 1e9
        self.status.memo = (
            vars(index) if len(index.blocks) > 2 else None
        )  # a smaller file is as quickly read again

    def numbers(self, rows: slice, places: Sequence[int], dtype: Any) -> np.ndarray:
        taken = np.array([self._feature_at.get(self._places[place], -1) for place in places])
        out, at = np.empty((rows.stop - rows.start, len(places)), dtype), 0
        is_run = taken[0] >= 0 and (np.diff(taken) == 1).all()
        for block, own in overlaps(self._starts, rows) if taken.max() >= 0 else ():
            out[at : at + own.stop - own.start] = self._values(block)[
                own, slice(taken[0], taken[-1] + 1) if is_run else taken
            ]
            at += own.stop - own.start
        for number in np.flatnonzero(taken < 0).tolist():  # a label that `--var` has made a feature
            out[:, number] = self._cells(rows, places[number])
        return out

    def _cells(self, rows: slice, place: int) -> Any:
        if (number := self._label_at.get(self._places[place])) is None:
            return pa.array(self.numbers(rows, [place], np.float64)[:, 0])
        parts = [self._labels(block)[number][own] for block, own in overlaps(self._starts, rows)]
        return as_labels(
            pa.concat_arrays([pa.array([], "string"), *parts]),
            self._index.types[number][0],
            self._index.marks,
        )

    def _key(self, number: int, parser: Parser) -> Hashable:
        """A block is parsed anew if other columns prove to be the labels."""
        return self._file_key, number, *parser.layout.labels

    def _load_values(self, number: int) -> np.ndarray:
        kept = self._spill.values(self._key(number, self._parser))
        return self._parse_again(number).values if kept is None else kept

    def _load_labels(self, number: int) -> list[Any]:
        kept = self._spill.labels(self._key(number, self._parser))
        return self._parse_again(number).labels if kept is None else kept

    def _parse_again(self, number: int) -> Block:
        above, start, stop, n_rows = self._index.blocks[number]
        block = self._parser.parse(self._text.read(start, stop), above)
        if len(block.values) != n_rows:
            raise OrmfError(f"{self.label} changed while it was read; run again")
        return self._spill.keep(self._key(number, self._parser), block)

    def _study(self, index: Index | None) -> tuple[TableLayout, Index]:
        lines, label = self._text.first_lines(_SAMPLE_LINES), self._text.label
        layout, sample = work_out(lines, label, "," if self._is_sheet else SEPARATORS)
        if index is None:
            size = max(BLOCK_CELLS // layout.width, 1) * (statistics.median_high(map(len, lines[-3:])) + 1)
            cells = self._marked_cells(Parser(layout, "", label), sample, size)
            marks = "" if self._is_sheet else find_marks(cells, layout.width, layout.separator, label)
            index = self._scan(Parser(layout, marks, label), sample, size)
            if index.labels != layout.labels:
                index = self._scan(Parser(_with_labels(layout, index.labels), marks, label), None, size)
        return _with_labels(layout, index.labels), index

    def _marked_cells(self, parser: Parser, sample: list[list[str]], block_bytes: int) -> Iterator[Any]:
        """The sample's, and then those of each block with a mark that is not the usual decimal one."""
        yield pa.array(itertools.chain(*sample), "string")
        unusual = _UNUSUAL_MARK.get(parser.layout.separator, r"\d,\d")
        for text, above, _, _ in self._text.blocks(block_bytes):
            if text.endswith("\n") and matching([text], unusual)[0]:
                yield parser.samples(text, above).columns(range(parser.layout.width))

    def _scan(self, parser: Parser, sample: list[list[str]] | None, block_bytes: int) -> Index:
        """With a `sample`, columns that it has shown wrongly change between features and the index's labels."""
        layout, label, n_bad, first_bad = parser.layout, parser.label, 0, ""
        index = Index(parser.marks, layout.labels, [label_types(layout.name(at)) for at in layout.labels])
        tally = _Tally(layout, sample) if sample else None
        for text, *place in self._text.blocks(block_bytes):
            is_open = not text.endswith("\n")
            try:
                block = parser.parse(text, place[0])
                if is_open and block.n_bad:
                    raise UnreadableError
            except OrmfError:
                if not is_open:
                    raise
                index.notes.append(f"The last line of {label} is cut short; a later run takes it")
                break
            if parser.footer and block.last_line > parser.footer:
                raise UnreadableError(f"Line {parser.footer} of {label} is not a row of the table; remove it")
            if len(block.values):
                self._spill.keep(self._key(len(index.blocks), parser), block)
                index.blocks.append([*place, len(block.values)])
                index.types = [
                    [form for form in forms if as_labels(cells, form, index.marks) is not None]
                    for forms, cells in zip(index.types, block.labels, strict=True)
                ]
                index.last_line_is_open, n_bad, first_bad = (
                    is_open,
                    n_bad + block.n_bad,
                    first_bad or block.first_bad,
                )
                if tally:
                    tally.add(block)
        if parser.footer:
            index.notes.append(f"Line {parser.footer} of {label} begins a footer, which is left out")
        if n_bad:
            more = f"It and {n_bad - 1:,} more cell(s) are gaps" if n_bad > 1 else "It is a gap"
            index.alerts.append(f"{first_bad}. {more} until the file is corrected")
        return replace(index, labels=tally.labels()) if tally else index


def _with_labels(layout: TableLayout, labels: list[int]) -> TableLayout:
    return replace(layout, labels=labels, features=sorted({*layout.features, *layout.labels} - {*labels}))


class _Tally:
    """A sensor may begin with nothing but messages, and a column of remarks with nothing at all."""

    def __init__(self, layout: TableLayout, sample: list[list[str]]) -> None:
        self._layout, self._worded = layout, set[int]()
        self._empty = [
            number for number, at in enumerate(layout.features) if not any(row[at] for row in sample)
        ]
        self._lead = {
            number: 0
            for number, at in enumerate(layout.labels)
            if layout.name(at)
            and not (is_label_name(layout.name(at), True) or hints_at_time(layout.name(at)))
            if not DATE.match(sample[0][at])
        }
        """For each column of text, by how many its different numbers outnumber its different words."""

    def add(self, block: Block) -> None:
        self._empty = [number for number in self._empty if np.isnan(block.values[:, number]).all()]
        self._worded |= block.worded
        for number in self._lead:
            cells = block.labels[number].unique()
            self._lead[number] += 2 * int(matching(cells, r"^[-+]?(0|[1-9]\d*)([.,]\d+)?$").sum()) - len(
                cells
            )

    def labels(self) -> list[int]:
        layout = self._layout
        remarks = [layout.features[number] for number in self._empty if number in self._worded]
        return sorted(
            [*remarks, *(at for number, at in enumerate(layout.labels) if self._lead.get(number, 0) <= 0)]
        )
