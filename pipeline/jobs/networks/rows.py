"""The rows of a list of nodes, in one file or many: its labels as numbers, and its times."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa

from ormf.errors import OrmfError
from ormf.pipeline.jobs.networks.edge_lists import Columns, are_numbers, parquet_columns, text_columns
from ormf.pipeline.sources.base import Conventions, Request
from ormf.pipeline.sources.files import File, children, locate, opening, redact
from ormf.pipeline.sources.tables.clocks import as_numbers
from ormf.pipeline.sources.tables.names import hints_at_time
from ormf.pipeline.sources.tables.roles import Roles
from ormf.pipeline.sources.tables.table import FrameTable

SizeCheck = Callable[[int, int], None]
"""Is told the numbers of nodes and of stored edges, as soon as they are known, and may refuse."""


@dataclass
class Listed:
    name: str
    labels: list[str]
    nodes: np.ndarray
    """Positions in `labels`, as (row, 2 or 3)."""
    times: np.ndarray | None
    """Of each row: dates, or else the numbers that stand for them."""
    is_grouped: bool
    """Whether each row is a group and one of its nodes."""
    has_more_columns: bool
    notes: list[str] = field(default_factory=list)


def read_rows(
    location: str | os.PathLike[str],
    check_size: SizeCheck,
    n_ends: int = 2,
    dates: Conventions | None = None,
    is_live: bool = False,
) -> Listed:
    """With `dates`, which says how to read them, each row must have a time. A table of groups may have one."""
    numbers, nodes, times, n_rows = dict[str, int](), [np.zeros((0, n_ends), np.int32)], [], 0
    with opening(redact(os.fspath(location))):
        place, matches = locate(location)
        files = [place] if not place.is_folder else children(place) if matches is None else matches
    files = [each for each in files if each is place or not (each.is_folder or each.is_temporary)]
    if place.is_zarr or not files:
        raise OrmfError(f"{place.label} holds no list of nodes; give an edge list, a .mtx or a .mat file")
    for file in files:
        with opening(file.label), ExitStack() as resources:
            table = (
                parquet_columns(file, resources, n_ends)
                if file.suffix in (".parquet", ".pq")
                else text_columns(file, resources, n_ends, is_live)
            )
            timed, cells = _time_columns(table, is_needed=dates is not None), []
            for column in table.blocks:
                nodes.append(_numbers(column(table.ends), numbers, file).reshape(-1, n_ends))
                cells.append(pa.table({name: column([at]) for name, at in timed.items()}))
                check_size(len(numbers), n_rows := n_rows + len(nodes[-1]))
            if any(cells):
                times.append(_times(pa.concat_tables(cells), file, dates or Conventions()))
    has_times = sum(map(len, times)) == n_rows > 0 and len({each.dtype for each in times}) == 1
    found = Listed(
        place.label,
        list(numbers),
        np.vstack(nodes),
        np.concatenate(times) if has_times else None,
        table.is_grouped,
        table.width > max(table.ends) + 1,
    )
    if n_rows == table.width > 3 and len(numbers) <= 2 and are_numbers(numbers):
        raise OrmfError(
            f"{found.name} looks like an adjacency matrix; save it as a list of edges, .mtx or .mat"
        )
    is_new = n_rows > 1 and found.nodes[1:].min() >= n_ends  # the first row's labels come no more
    if is_new and not table.header and not are_numbers(found.labels[:n_ends]):
        found.notes.append(
            f"The first row of {found.name} is taken as nodes; if it is a header, write it as source,target"
        )
    return found


def _numbers(cells: pa.Array, numbers: dict[str, int], file: File) -> np.ndarray:
    """The number of each cell's label. A new label gets the next."""
    if cells.null_count:
        raise OrmfError(f"A row of {file.label} lacks a node; complete it or remove it")
    coded = cells.dictionary_encode()
    known = [numbers.setdefault(label, len(numbers)) for label in coded.dictionary.to_pylist()]
    return np.array(known, np.int32)[np.asarray(coded.indices)]


def _time_columns(table: Columns, is_needed: bool) -> dict[str, int]:
    """Those that may tell the time, by name. Where no name does, the last column stands in, as in SNAP and KONECT."""
    others = [at for at in range(table.width) if at not in table.ends and (is_needed or table.is_grouped)]
    named = {name: at for at, name in enumerate(table.header or ()) if at in others and hints_at_time(name)}
    return named or {"time" if at == others[-1] else f"column {at + 1}": at for at in others * is_needed}


def _times(cells: pa.Table, file: File, dates: Conventions) -> np.ndarray:
    table = FrameTable(cells.to_pandas(types_mapper=pd.ArrowDtype), file.label)
    clock, rows = Roles(table, Request(conventions=dates)).clock, slice(0, len(cells))
    times = clock.read(rows).times.astype("M8[us]") if clock else as_numbers(cells[-1]).astype(float)
    if np.isnan(times).any():
        raise OrmfError(
            f"Row {np.isnan(times).argmax() + 1:,} of {file.label} has no time that ormf can read; write it like "
            "2024-05-20 14:30:00, in a column named time"
        )
    return times
