"""Columns as CSV that is safe in a spreadsheet, or as Parquet. Both are written some rows at a time."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as arrow
from pyarrow import parquet

from ormf.pipeline.exports.tables import Columns
from ormf.pipeline.spreadsheet import as_text
from ormf.pipeline.store.atomic import replacing

_MARK = b"ormf export"
_ATOMS = re.compile(rb"(,atom_\d+)+")
_CSV_CELLS = 2**18


def _csv_rows(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode(errors="replace")


def _cells(values: np.ndarray) -> list[Any]:
    if values.dtype.kind == "M":
        is_whole = (values == values.astype("M8[s]"))[~np.isnat(values)].all()
        text = np.char.replace(np.datetime_as_string(values, "s" if is_whole else None), "T", " ")
    elif values.dtype.kind == "m":
        text = (values / np.timedelta64(1, "s")).astype(str)
    elif values.dtype.kind == "O":
        return [as_text(str(value)) for value in values]
    else:
        text = values.astype(str)
    return list(np.where(values != values, "", text).tolist())


def is_our_csv(head: bytes, columns: Columns) -> bool:
    """CSV has no room for a mark, so it takes the very header that we would write, at any rank.

    Earlier releases wrote no errors and no offsets, and the first ended a table of events at `pixels`."""
    older = [
        name
        for name in columns
        if name != "utc_offset" and not (name.endswith("_error") and f"{name[:-6]}_flag" in columns)
    ]
    header, without = (_ATOMS.sub(b",atoms", _csv_rows([map(as_text, each)])) for each in (columns, older))
    return _ATOMS.sub(b",atoms", head).startswith(
        (header, without, re.sub(rb",pixels,track\b.*", b",pixels\r", header))
    )


def write_csv(path: Path, pieces: Iterable[Columns]) -> int:
    count = 0
    with replacing(path) as file:
        for number, columns in enumerate(pieces):
            file.write(b"" if number else _csv_rows([map(as_text, columns)]))
            length, step = len(next(iter(columns.values()))), max(_CSV_CELLS // len(columns), 1)
            for start in range(0, length, step):
                cells = [_cells(values[start : start + step]) for values in columns.values()]
                file.write(_csv_rows(zip(*cells, strict=True)))
            count += length
    return count


def is_our_parquet(path: Path) -> bool:
    try:
        return bool((parquet.read_schema(path).metadata or {}).get(b"producer") == _MARK)
    except (arrow.ArrowException, OSError):
        return False


def write_parquet(path: Path, pieces: Iterable[Columns]) -> int:
    count, writer = 0, None
    with replacing(path) as file, ExitStack() as stack:
        for columns in pieces:
            arrays = [
                arrow.array(list(map(str, values)), arrow.string()) if values.dtype == object else values
                for values in columns.values()
            ]
            table = arrow.table(arrays, list(columns), metadata={b"producer": _MARK})
            writer = writer or stack.enter_context(parquet.ParquetWriter(file, table.schema))
            writer.write_table(table)
            count += len(table)
    return count
