"""Text tables. One pass checks and counts the rows, and notes where each block of them begins."""

from __future__ import annotations

import copy
import io
import itertools
import re
from collections.abc import Iterator
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import IO

import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.base import Request
from ormf.pipeline.sources.boxes import Box
from ormf.pipeline.sources.fields import Field
from ormf.pipeline.sources.files import File
from ormf.pipeline.sources.formats.csv_labels import LabelColumn
from ormf.pipeline.sources.formats.csv_layout import TableLayout, is_comment, kind, split, work_out
from ormf.pipeline.sources.tables import table_source
from ormf.pipeline.sources.views import View

_BLOCK_CELLS = 1 << 17
_CELL_BYTES = 80  # a short Python string and a pointer to it
_SAMPLE_LINES, _FEWEST_SAMPLE_LINES, _SAMPLE_CHARACTERS = 200, 12, 1 << 19
_LONGEST_LINE = 1 << 25
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")
_TOTAL = re.compile(r"(grand )?totals?:?|sum", re.IGNORECASE)

Place = tuple[int, int]
"""A byte of the file, and the number of lines before it."""


def open_file(file: File, request: Request, resources: ExitStack) -> ArraySource:
    table = _Table(file, resources.enter_context(file.open()))
    layout, count = table.layout, table.n_rows
    shape = count, len(layout.features)
    values = Field(View(shape, np.float32, table.values), chunks=(table.block_rows, shape[1]))
    labels = [
        (column.name, View((count,), column.settle(), partial(table.labels, number)))
        for number, column in enumerate(table.columns)
    ]
    names = np.array([layout.header[at] for at in layout.features], dtype=str) if layout.header else None
    held_bytes = 2 * table.block_rows * layout.width * _CELL_BYTES
    source = table_source(values, names, labels, file.label, request, held_bytes)
    source.notes += tuple(table.notes)
    if layout.header is None and layout.labels:
        source.notes += (f"{file.label} seems to have no header, so its first row is a sample",)
    elif names is not None and all(kind(name) == "number" for name in names):
        source.notes += (
            f"The numbers in the first row of {file.label} are taken as the names of its columns",
        )
    if table.ends_without_newline and source.order[0] == 0:
        source.unsettled, source.modified = 1, file.modified_ns / 1e9
    return source


class _Table:
    def __init__(self, file: File, handle: IO[bytes]) -> None:
        self._file = file
        self._text = io.TextIOWrapper(handle, "utf-8", errors="surrogateescape", newline="")
        self._place: Place = 0, 0
        self._line_ended = True
        self.notes: list[str] = []
        self.layout: TableLayout = work_out(self._sample(), file.label)
        header = self.layout.header or [""] * self.layout.width
        self.columns = [LabelColumn(header[at], self.layout, file.label) for at in self.layout.labels]
        self._unused = sorted(set(range(self.layout.width)) - {*self.layout.features, *self.layout.labels})
        self.block_rows = max(1, _BLOCK_CELLS // self.layout.width)
        self._labels_of = lru_cache(maxsize=1)(self._block_labels)
        self._scan()

    def _lines(self, place: Place) -> Iterator[str]:
        """The lines from `place`, up to the length that the file had when it was opened."""
        self._text.seek(place[0])
        self._place = place
        size = self._file.n_bytes
        while self._place[0] < size and (line := self._text.readline(_LONGEST_LINE)):
            at, number = self._place
            if len(line) == _LONGEST_LINE:
                raise OrmfError(
                    f"Line {number + 1} of {self._file.label} is over 32 MB; save it as .npy or zarr"
                )
            end = at + len(line)
            if not line.isascii() or "\0" in line or end > size:
                stored = line.encode(errors="surrogateescape")[: size - at]
                end, line = at + len(stored), stored.decode(errors="surrogateescape").lstrip("\ufeff")
                if _NOT_UTF8.search(line) and (end < size or line.endswith(("\n", "\r")) or not number):
                    raise OrmfError(
                        f"Line {number + 1} of {self._file.label} is not UTF-8; save it as CSV UTF-8"
                    )
            self._place, self._line_ended = (end, number + 1), line.endswith(("\n", "\r"))
            yield line

    def _sample(self) -> list[str]:
        lines: list[str] = []
        for line in itertools.islice(self._lines((0, 0)), _SAMPLE_LINES):
            if self._line_ended or len(lines) < 3:  # a line that may be cut short would mislead
                lines.append(line)
            if len(lines) >= _FEWEST_SAMPLE_LINES and self._place[0] > _SAMPLE_CHARACTERS:
                break
        return lines

    def _rows(self, place: Place) -> Iterator[list[str]]:
        """The rows from `place`, without blank ones, comments and repeats of the header."""
        header, width = self.layout.header, self.layout.width
        for row in split(self._lines(place), self.layout.separator):
            if len(row) > width and not any(map(str.strip, row[width:])):
                del row[width:]
            elif len(row) < width and all(at in self._unused for at in range(len(row), width)):
                row += [""] * (width - len(row))
            if not any(map(str.strip, row)) or is_comment(row):
                continue
            if not (header and row[0].strip() == header[0] and list(map(str.strip, row)) == header):
                yield row

    def _scan(self) -> None:
        self._place = 0, 0
        for _ in itertools.islice(self._lines(self._place), self.layout.first_line):
            pass
        self._starts = [self._place]
        self.n_rows, self.ends_without_newline = 0, False
        labels: list[list[str]] = []
        values = np.empty(len(self.layout.features), np.float32)
        footer: OrmfError | None = None
        for row in self._rows(self._place):
            if self._is_footer(row):
                footer = footer or self._error("is not a row of the table; remove it")
                self.notes = [f"Line {self._place[1]} of {self._file.label} is a footer, and is left out"]
                continue
            if footer:
                raise footer
            try:
                self._convert(row, values)
                if not self._line_ended:  # the cut may be in a date
                    self._survey(labels)
                    for column, at in zip(self.columns, self.layout.labels, strict=True):
                        copy.copy(column).survey([row[at].strip()])
            except OrmfError:
                if self._line_ended or len(row) > self.layout.width:
                    raise
                self.notes.append(f"The last line of {self._file.label} is cut short; a later run takes it")
                break
            labels.append([row[at].strip() for at in self.layout.labels])
            self.n_rows, self.ends_without_newline = self.n_rows + 1, not self._line_ended
            if self.n_rows % self.block_rows == 0:
                self._starts.append(self._place)
                self._survey(labels)
        self._survey(labels)

    def _survey(self, labels: list[list[str]]) -> None:
        for column, cells in zip(self.columns, zip(*labels, strict=True), strict=False):
            column.survey(cells)
        labels.clear()

    def _is_footer(self, row: list[str]) -> bool:
        first = row[0].strip()
        if first[:1].isdigit() or kind(first) != "text":
            return False
        is_label = 0 in self.layout.labels and len(row) == self.layout.width
        if _TOTAL.fullmatch(first):
            return True
        alone = not any(kind(cell) == "number" for cell in row)
        return alone and (not is_label or first.count(" ") > 2 or ":" in first) and self._line_ended

    def _convert(self, row: list[str], out: np.ndarray) -> None:
        layout = self.layout
        if len(row) != layout.width or any(row[at].strip() for at in self._unused):
            expected = layout.width - (len(self._unused) if len(row) == layout.width else 0)
            raise self._error(f"has {len(row)} cells where the others have {expected}; correct it")
        cells = [row[at] for at in layout.features]
        try:
            plain = cells if layout.decimal == "." else [c.replace(".", "?").replace(",", ".") for c in cells]
            numbers = list(map(float, plain))
        except ValueError:
            numbers = [self._number(row, at) for at in layout.features]
        with np.errstate(over="ignore"):
            out[:] = numbers

    def _number(self, row: list[str], at: int) -> float:
        try:
            return self.layout.number(row[at])
        except ValueError:
            name = self.layout.header[at] if self.layout.header else at + 1
            mark = "comma" if self.layout.decimal == "," else "point"
            raise self._error(
                f"has {row[at][:40]!r} in column {name}; "
                f"write a number with a decimal {mark}, or leave it empty"
            ) from None

    def _error(self, problem: str) -> OrmfError:
        return OrmfError(f"Line {self._place[1]} of {self._file.label} {problem}")

    def _block_rows(self, block: int) -> Iterator[list[str]]:
        count = min(self.block_rows, self.n_rows - block * self.block_rows)
        rows = self._rows(self._starts[block])
        for _ in range(count):
            if (row := next(rows, None)) is None:
                raise OrmfError(f"{self._file.label} got shorter while it was read; run again")
            yield row

    def _block_labels(self, block: int) -> list[np.ndarray]:
        cells = [[row[at].strip() for at in self.layout.labels] for row in self._block_rows(block)]
        return [c.convert(part) for c, part in zip(self.columns, zip(*cells, strict=True), strict=True)]

    def _blocks(self, rows: slice) -> tuple[range, slice]:
        """The blocks under `rows`, and where those rows lie in them."""
        blocks = range(rows.start // self.block_rows, -(-rows.stop // self.block_rows))
        first = blocks.start * self.block_rows
        return blocks, slice(rows.start - first, rows.stop - first)

    def values(self, box: Box) -> np.ndarray:
        blocks, rows = self._blocks(box[0])
        out = np.empty((rows.stop, len(self.layout.features)), np.float32)
        parsed = itertools.chain.from_iterable(map(self._block_rows, blocks))
        for target, row in zip(out, parsed, strict=False):
            self._convert(row, target)
        return out[rows, box[1]]

    def labels(self, number: int, box: Box) -> np.ndarray:
        blocks, rows = self._blocks(box[0])
        parts = [self._labels_of(block)[number] for block in blocks]
        return np.concatenate([np.empty(0, self.columns[number].dtype), *parts])[rows]
