"""Workbooks. A sheet may have titles and footers like a text table, but its cells and numbers are not in doubt."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any

from ormf.pipeline.sources.base import Request
from ormf.pipeline.sources.extras import require
from ormf.pipeline.sources.files import File
from ormf.pipeline.sources.text.blocks import TextFile
from ormf.pipeline.sources.text.table import TextTable
from ormf.pipeline.sources.variables import choose_one, split_names

_ROWS_AT_ONCE = 256
_CELL_BYTES = 64  # the library holds a whole sheet


def open_table(file: File, request: Request, resources: ExitStack) -> TextTable:
    calamine = require("python_calamine", "tables")
    with file.open() as handle:
        book = calamine.load_workbook(handle)
    load = partial(book.get_sheet_by_name, load_merged_cells=False)
    sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == calamine.SheetTypeEnum.WorkSheet]
    # The other names of `var` are columns.
    asked = {
        name.strip().casefold() for name in split_names(request.var or "", [sheet.name for sheet in sheets])
    }
    named = [sheet.name for sheet in sheets if sheet.name.casefold() in asked]
    shapes: dict[str, tuple[int, int]] = {}
    likely = []
    for name in named or [
        sheet.name for sheet in sheets if sheet.visible == calamine.SheetVisibleEnum.Visible
    ]:
        sheet = load(name)
        shapes[name] = sheet.height, sheet.width
        rows = islice(sheet.iter_rows(), _ROWS_AT_ONCE) if sheet.height else ()
        if sum(sum(type(cell) in (int, float) for cell in row) > 1 for row in rows) > 1:
            likely.append(name)
    filled = [name for name, shape in shapes.items() if min(shape) > 1]
    chosen = choose_one(shapes, likely or filled, ",".join(named) or None, file.label)
    sheet = sheet if chosen == name else load(chosen)
    table = TextTable(file, TextFile(file, resources, _text(sheet)), request, resources, is_sheet=True)
    table.held_bytes += sheet.height * sheet.width * _CELL_BYTES
    table.sheet = chosen if named else None
    return table


def _text(sheet: Any) -> Iterator[bytes]:
    rows = sheet.iter_rows()
    while some := list(islice(rows, _ROWS_AT_ONCE)):
        text = io.StringIO()
        # The library gives every number as a float, but 7 may be a sensor's name.
        csv.writer(text).writerows(
            [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in row]
            for row in some
        )
        yield text.getvalue().encode()
