"""Text tables, plain or compressed."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial

import numpy as np

from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.base import Request
from ormf.pipeline.sources.fields import Field
from ormf.pipeline.sources.files import File
from ormf.pipeline.sources.tables import table_source
from ormf.pipeline.sources.text.blocks import TextFile
from ormf.pipeline.sources.text.numbers import kind
from ormf.pipeline.sources.text.spill import Spill
from ormf.pipeline.sources.text.table import Index, TextTable
from ormf.pipeline.sources.views import View

_LIBRARY_BYTES = 32 << 20  # Arrow
_CELL_BYTES = 160  # as a Python string, as Arrow's, and as numbers
_BLOCK_COPIES = 8


def open_file(file: File, request: Request, resources: ExitStack) -> ArraySource:
    return open_text(TextFile(file, resources), file, request, resources)


def open_text(text: TextFile, file: File, request: Request, resources: ExitStack) -> ArraySource:
    memo = request.known and request.known.memo
    key = file.path, file.n_bytes, file.modified_ns
    layout, index = request.indexes.get(key, (None, memo and Index.from_json(memo)))
    table = TextTable(text, Spill(resources), layout, index)
    # The files of a folder are opened for each pass. They share a layout, which is kept once.
    request.indexes[key] = request.indexes.setdefault(repr(table.layout), table.layout), table.index
    layout, count = table.layout, table.n_rows
    shape = count, len(layout.features)
    values = Field(View(shape, np.float64, table.values), chunks=(table.block_rows, shape[1]))
    values.held_bytes = _LIBRARY_BYTES + table.block_rows * layout.width * _CELL_BYTES
    values.held_bytes += _BLOCK_COPIES * table.block_bytes
    labels = [
        (column.name, View((count,), table.dtypes[number], partial(table.labels, number)))
        for number, column in enumerate(table.index.labels)
    ]
    names = np.array([layout.header[at] for at in layout.features], dtype=str) if layout.header else None
    source = table_source(values, names, labels, file.label, request, resources)
    source.notes, source.alerts = (*source.notes, *table.index.notes), tuple(table.index.alerts)
    if layout.header is None and layout.labels:
        source.notes += (f"{file.label} seems to have no header, so its first row is a sample",)
    elif names is not None and all(kind(name) == "number" for name in names):
        source.notes += (
            f"The numbers in the first row of {file.label} are taken as the names of its columns",
        )
    if table.index.last_line_is_open and source.order[0] == 0:
        source.unsettled, source.modified = 1, file.modified_ns / 1e9
    if len(table.index.blocks) > 2:  # a smaller file is as quickly read again
        source.memo = table.index.to_json()
    return source
