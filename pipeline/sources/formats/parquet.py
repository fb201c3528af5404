"""Parquet tables. A chunk is one column of one row group."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types
from pyarrow.parquet import ParquetFile

from ormf.pipeline.sources.base import Request
from ormf.pipeline.sources.boxes import overlaps
from ormf.pipeline.sources.files import File
from ormf.pipeline.sources.tables.table import TEXT, Column, Table

_LIBRARY_BYTES = 64 << 20  # Arrow, and what its allocator keeps for reuse
_COLUMN_CHUNK_BYTES = 1200  # the parsed footer's entry for one column of one row group
_LABEL_BYTES = 100  # a short text, in Arrow and as a Python object


def open_table(file: File, request: Request, resources: ExitStack) -> Table:
    return _ParquetTable(ParquetFile(resources.enter_context(file.open())), file.label)


def _dtype(kind: Any) -> np.dtype[Any]:
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return np.dtype(kind.to_pandas_dtype())
    return np.dtype("f8") if types.is_decimal(kind) else np.dtype("f4") if types.is_null(kind) else TEXT


class _Schema(NamedTuple):
    fields: list[Any]
    """Those that are not nested."""
    columns: list[Column]
    label_bytes: int
    """Of a row."""
    nested: list[str]


@lru_cache(maxsize=4)
def _described(serialized: bytes) -> _Schema:
    """The files of a folder mostly have one schema, and each is opened several times."""
    schema = pa.ipc.read_schema(pa.py_buffer(serialized))
    fields = [each for each in schema if not types.is_nested(each.type)]
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    columns = [Column(each.name, _dtype(each.type), each.name in index) for each in fields]
    texts = [each.type for each in fields if _dtype(each.type) == TEXT]
    label_bytes = sum(8 if types.is_temporal(each) else _LABEL_BYTES for each in texts)
    return _Schema(fields, columns, label_bytes, [each.name for each in schema if types.is_nested(each.type)])


class _ParquetTable(Table):
    def __init__(self, parquet: ParquetFile, label: str) -> None:
        sizes = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
        self._parquet, self._starts = parquet, [0, *itertools.accumulate(sizes)]
        self._fields, columns, label_bytes, nested = _described(parquet.schema_arrow.serialize().to_pybytes())
        self._last: dict[int, tuple[int, Any]] = {}
        """For each column of labels, or of a streamed table, the row group that was last read."""
        super().__init__(label, columns, self._starts[-1])
        self.chunks = max(sizes, default=1), 1
        self.held_bytes = _LIBRARY_BYTES + len(sizes) * (len(columns) + len(nested)) * _COLUMN_CHUNK_BYTES
        self.held_bytes += self.chunks[0] * label_bytes
        for name in nested[:1]:
            self.status.notes += (f"Column {name} of {label} holds lists or records, and is left out",)

    def numbers(self, rows: slice, places: Sequence[int], dtype: Any) -> np.ndarray:
        out, at = np.empty((rows.stop - rows.start, len(places)), dtype, order="F"), 0
        for group, own in overlaps(self._starts, rows):
            columns = (
                [self._column(group, at) for at in places]
                if self.is_streamed
                else self._columns(group, places)
            )
            for number, column in enumerate(columns):
                cells, target = column[own], out[at : at + own.stop - own.start, number]
                if cells.null_count and types.is_integer(cells.type):  # which Arrow would round to float64
                    target[:] = np.where(cells.is_null(), np.nan, cells.fill_null(0).to_numpy().astype(dtype))
                else:
                    target[:] = cells.to_numpy()
            at += own.stop - own.start
        return out

    def _columns(self, group: int, places: Sequence[int]) -> list[Any]:
        names = [self.columns[place].name for place in places]
        return list(self._parquet.read_row_group(group, names, use_threads=False).columns)

    def _column(self, group: int, place: int) -> Any:
        if self._last.get(place, [-1])[0] != group:
            self._last[place] = group, self._columns(group, [place])[0]
        return self._last[place][1]

    def _cells(self, rows: slice, place: int) -> Any:
        parts = [
            chunk
            for group, own in overlaps(self._starts, rows)
            for chunk in self._column(group, place)[own].chunks
        ]
        return pa.chunked_array(parts, self._fields[place].type)
