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
from ormf.pipeline.sources.text.table import Index, TextTable
from ormf.pipeline.sources.views import View

_LIBRARY_BYTES = 32 << 20  # Arrow
_CELL_BYTES, _BLOCK_COPIES = 160, 8  # a cell as a Python string, as Arrow's, and as numbers


def open_file(
    file: File, request: Request, resources: ExitStack, text: TextFile | None = None
) -> ArraySource:
    memo, key = request.known and request.known.memo, (file.path, file.n_bytes, file.modified_ns)
    known = request.indexes.get(key, (None, memo and Index(**memo)))
    table = TextTable(text or TextFile(file, resources), resources, *known)
    # The files of a folder are opened for each pass. They share a layout, which is kept once.
    layout, index = request.indexes[key] = (
        request.indexes.setdefault(repr(table.layout), table.layout),
        table.index,
    )
    shape = table.starts[-1], len(layout.features)
    values = Field(View(shape, np.float64, table.values), chunks=(table.block_rows, shape[1]))
    values.held_bytes = _LIBRARY_BYTES + table.block_rows * layout.width * _CELL_BYTES
    values.held_bytes += _BLOCK_COPIES * max((stop - start for _, start, stop, _ in index.blocks), default=0)
    readers = {at: partial(table.labels, number) for number, at in enumerate(layout.labels)}
    labels = [
        (layout.name(at), View(shape[:1], read((slice(0, 0),)).dtype, read)) for at, read in readers.items()
    ]
    names = np.array([layout.name(at) for at in layout.features], dtype=str) if layout.header else None
    source = table_source(values, names, labels, file.label, request, resources)
    source.notes, source.alerts = (*source.notes, *index.notes), tuple(index.alerts)
    if layout.header is None and layout.labels:
        source.notes += ("The table seems to have no header, so its first row is a sample",)
    elif names is not None and all(kind(name) == "number" for name in names):
        source.notes += ("The numbers in the first row are taken as the names of the columns",)
    if index.last_line_is_open and source.order[0] == 0:
        source.unsettled, source.status.modified = 1, file.modified_ns / 1e9
    source.memo = vars(index) if len(index.blocks) > 2 else None  # a smaller file is as quickly read again
    return source
