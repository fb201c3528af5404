"""Workbooks. A sheet may have titles and footers like a text table, but its cells and numbers are not in doubt."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from ormf.errors import OrmfError
from ormf.pipeline.sources.base import Request
from ormf.pipeline.sources.extras import require
from ormf.pipeline.sources.files import File
from ormf.pipeline.sources.text.blocks import TextFile
from ormf.pipeline.sources.text.numbers import EITHER, find_marks, kind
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
    titles = [sheet.name for sheet in sheets]
    asked = {name.strip().casefold() for name in split_names(request.var or "", titles)}
    named = [title for title in titles if title.casefold() in asked]
    shown = [sheet.name for sheet in sheets if sheet.visible == calamine.SheetVisibleEnum.Visible]
    shapes: dict[str, tuple[int, int]] = {}
    likely = []
    for name in named or shown:
        sheet = load(name)
        shapes[name] = sheet.height, sheet.width
        rows = islice(sheet.iter_rows(), _ROWS_AT_ONCE) if sheet.height else ()
        if sum(sum(type(cell) in (int, float) for cell in row) > 1 for row in rows) > 1:
            likely.append(name)
    filled = [name for name, shape in shapes.items() if min(shape) > 1]
    chosen = choose_one(shapes, likely or filled, ",".join(named) or None, file.label)
    sheet = sheet if chosen == name else load(chosen)
    table = TextTable(file, TextFile(file, resources, _text(sheet)), request, is_sheet=True)
    table.held_bytes += sheet.height * sheet.width * _CELL_BYTES
    table.sheet = chosen if named else None
    return table


def _marks(sheet: Any) -> dict[int, str]:
    """What to put for the mark in a text such as 1,234, as far as the sheet's other numbers in text show it."""
    cells = chain.from_iterable(islice(sheet.iter_rows(), _ROWS_AT_ONCE))
    texts = pa.array([cell for cell in cells if isinstance(cell, str) and kind(cell) == "number"], "string")
    with suppress(OrmfError):
        marks = find_marks([texts], 1, "\t", "")
        return {ord(marks[0]): "."} | dict.fromkeys(map(ord, marks[1:]), "")
    return {}


def _text(sheet: Any) -> Iterator[bytes]:
    def plain(cell: Any) -> Any:
        if isinstance(cell, float):  # as the library gives every number, but 7 may be a sensor's name
            return int(cell) if cell.is_integer() else cell
        return cell.translate(marks) if isinstance(cell, str) and EITHER.fullmatch(cell) else cell

    rows, marks = sheet.iter_rows(), _marks(sheet)
    while some := list(islice(rows, _ROWS_AT_ONCE)):
        csv.writer(text := io.StringIO()).writerows(map(plain, row) for row in some)
        yield text.getvalue().encode()
