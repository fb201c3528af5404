"""Parquet tables. A chunk is one column of one row group."""

from __future__ import annotations

import itertools
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from pyarrow import types
from pyarrow.parquet import ParquetFile

from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.base import Request
from ormf.pipeline.sources.boxes import Box, extent, overlaps
from ormf.pipeline.sources.fields import Field
from ormf.pipeline.sources.files import File
from ormf.pipeline.sources.tables import is_label_name, label_values, table_source
from ormf.pipeline.sources.views import View

_LIBRARY_BYTES = 64 << 20  # Arrow, and what its allocator keeps for reuse
_COLUMN_CHUNK_BYTES = 1200  # the parsed footer's entry for one column of one row group
_LABEL_BYTES = 100  # a short text, in Arrow and as a Python object


def open_file(file: File, request: Request, resources: ExitStack) -> ArraySource:
    parquet = ParquetFile(resources.enter_context(file.open()))
    sizes = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
    starts = [0, *itertools.accumulate(sizes)]
    schema = parquet.schema_arrow
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    numeric = types.is_integer, types.is_floating, types.is_boolean, types.is_decimal, types.is_null
    features: list[str] = []
    for column in schema:
        is_label = column.name in index or is_label_name(column.name, leading=not features)
        if any(test(column.type) for test in numeric) and not is_label:
            features.append(column.name)

    is_single = (types.is_float32, types.is_float16, types.is_boolean, types.is_null)
    singles = all(any(test(schema.field(name).type) for test in is_single) for name in features)
    dtype = np.float32 if singles else np.float64

    def read(box: Box) -> np.ndarray:
        out, at = np.empty(extent(box), dtype, order="F"), 0
        for group, rows in overlaps(starts, box[0]):
            table = parquet.read_row_group(group, features[box[1]], use_threads=False)[rows]
            for number, column in enumerate(table.columns):
                out[at : at + len(table), number] = column.to_numpy()
            at += len(table)
        return out

    def labels_in(name: str) -> View:
        @lru_cache(maxsize=1)
        def column(group: int) -> Any:
            return parquet.read_row_group(group, [name], use_threads=False).column(0)

        def read(box: Box) -> np.ndarray:
            parts = [column(group)[rows].to_pandas() for group, rows in overlaps(starts, box[0])]
            return label_values(pd.concat(parts)) if parts else np.empty(0, dtype)

        kind = schema.field(name).type
        dates = types.is_timestamp(kind) or types.is_date(kind)
        dtype = np.dtype("M8[ns]" if dates else object)
        return View((starts[-1],), dtype, read)

    chosen = set(features)
    labels = [
        (c.name, labels_in(c.name)) for c in schema if c.name not in chosen and not types.is_nested(c.type)
    ]
    tallest = max(sizes, default=1)
    values = Field(View((starts[-1], len(features)), dtype, read), chunks=(tallest, 1))
    values.held_bytes = _LIBRARY_BYTES + len(sizes) * len(schema) * _COLUMN_CHUNK_BYTES
    values.held_bytes += tallest * sum(8 if view.dtype.kind == "M" else _LABEL_BYTES for _, view in labels)
    source = table_source(values, np.array(features, dtype=str), labels, file.label, request, resources)
    if nested := [column.name for column in schema if types.is_nested(column.type)]:
        source.notes += (f"Column {nested[0]} of {file.label} holds lists or records, and is left out",)
    return source
