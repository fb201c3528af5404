"""Whether the empty end of a zarr array is data, from the order in which its files were written."""

from __future__ import annotations

import itertools
import json
import math
import posixpath
import time
from dataclasses import dataclass
from typing import Any

from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.base import QUIET_SECONDS
from ormf.pipeline.sources.fields import gap_values
from ormf.pipeline.sources.files import modified_ns
from ormf.pipeline.sources.growth import find_tail, follow_coordinates, leave_out, n_steps

_UNWRITTEN = "are not written yet"


@dataclass(frozen=True)
class Folder:
    """Where a store's files are."""

    fs: Any
    path: str

    def written(self, key: str) -> float | None:
        try:
            return modified_ns(self.fs.info(posixpath.join(self.path, key))) / 1e9
        except FileNotFoundError:
            return None


def settle(source: ArraySource, folder: Folder | None) -> None:
    array, axis = source.stored.array, source.order[0]
    times = source.growing.get(source.layout.sample_dim)
    follow_coordinates(source, times and _fill(times.array))
    steps, fill = n_steps(source), _fill(array)
    tail = find_tail(source, fill)
    complete = tail.complete
    is_gap = fill != fill or fill in gap_values(source.stored.attrs, array.dtype)

    unwritten = False
    if folder is not None:
        v2 = array.metadata.zarr_format == 2
        shaped = folder.written(posixpath.join(array.path, ".zarray" if v2 else "zarr.json")) or 0.0
        valued = (tail.last_value and folder.written(_chunk_key(array, tail.last_value))) or 0.0
        source.modified = max(shaped, valued) or None
        recent = time.time() - max(shaped, valued) < QUIET_SECONDS
        listed_shape, listed = _consolidated(folder, array)
        if listed_shape == array.shape and listed >= valued >= shaped > 0:
            return  # consolidating is the last thing that a writer does
        if listed_shape and listed_shape[axis] < steps and recent:
            # An append is under way, whose chunks arrive in any order.
            complete = max(listed_shape[axis], _first_hole(folder, source, listed_shape[axis], complete))
            unwritten = True
        elif shaped > valued > 0 and recent:
            # Resizing rewrites the metadata. So does setting an attribute, which proves nothing.
            unwritten = is_gap or not set(array.attrs) - {"_ARRAY_DIMENSIONS"}
    if unwritten:
        leave_out(source, complete, _UNWRITTEN)
    elif is_gap and (tail.last_value or not complete):
        # Whole chunks of nothing but gaps have nothing to learn from, so waiting for them loses nothing.
        valued_steps = tail.last_value[axis] + 1 if tail.last_value else 0
        if math.ceil(valued_steps / source.chunks[axis]) * source.chunks[axis] < steps:
            leave_out(source, valued_steps, _UNWRITTEN)
    source.unsettled = max(0, n_steps(source) - complete) * source.layout.line


def _fill(array: Any) -> Any:
    return 0 if array.fill_value is None else array.fill_value


def _chunk_key(array: Any, index: tuple[int, ...]) -> str:
    grid = tuple(i // size for i, size in zip(index, array.shards or array.chunks, strict=True))
    return posixpath.join(array.path, array.metadata.encode_chunk_key(grid))


def _consolidated(folder: Folder, array: Any) -> tuple[tuple[int, ...] | None, float]:
    """The array's shape in the consolidated metadata, and when that was written."""
    v2 = array.metadata.zarr_format == 2
    key = ".zmetadata" if v2 else "zarr.json"
    try:
        root = json.loads(folder.fs.cat_file(posixpath.join(folder.path, key)))
        entry = (
            root["metadata"][f"{array.path}/.zarray"]
            if v2
            else root["consolidated_metadata"]["metadata"][array.path]
        )
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return None, 0.0
    return tuple(entry["shape"]), folder.written(key) or 0.0


def _first_hole(folder: Folder, source: ArraySource, first: int, end: int) -> int:
    """The first step of `first:end` that lacks a chunk which the step before `first` has."""
    array, axis = source.stored.array, source.order[0]
    sizes = array.shards or array.chunks
    corners = [range(0, size, chunk) for size, chunk in zip(array.shape, sizes, strict=True)]

    def stored(step: int) -> set[int]:
        indices = itertools.product(*corners[:axis], [step], *corners[axis + 1 :])
        return {n for n, index in enumerate(indices) if folder.written(_chunk_key(array, index)) is not None}

    usual = stored(max(first - 1, 0))
    bands = range(first + -first % sizes[axis], end, sizes[axis])
    return next((step for step in bands if not usual <= stored(step)), end)
