"""Whether the empty end of a zarr array is data. Only its content decides, so that a copy reads the same."""

from __future__ import annotations

import itertools
import json
import math
import posixpath
from dataclasses import dataclass
from typing import Any

from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.fields import gap_values
from ormf.pipeline.sources.files import modified_ns
from ormf.pipeline.sources.growth import find_tail, leave_out, n_steps

_MOST_CHUNKS_SOUGHT = 4096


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
    array, axis, fill = source.stored.array, source.order[0], source.stored.fill
    steps, tail = n_steps(source), find_tail(source)
    complete, listed_shape = tail.complete, None
    if folder is not None:
        metadata = posixpath.join(array.path, ".zarray" if array.metadata.zarr_format == 2 else "zarr.json")
        keys = [metadata, *([_chunk_key(array, tail.last_value)] if tail.last_value else [])]
        source.modified = max(folder.written(key) or 0.0 for key in keys) or None
        listed_shape = _consolidated_shape(folder, array)
        if listed_shape and listed_shape[axis] < steps:
            # An append may be under way, whose chunks arrive in any order.
            complete = max(listed_shape[axis], _first_hole(folder, source, listed_shape[axis], complete))
    is_gap = fill != fill or fill in gap_values(source.stored.attrs, array.dtype)
    if is_gap and listed_shape != array.shape and (tail.last_value or not complete):
        # Whole chunks of nothing but gaps have nothing to learn from, so waiting for them loses nothing.
        valued_steps = tail.last_value[axis] + 1 if tail.last_value else 0
        if math.ceil(valued_steps / source.chunks[axis]) * source.chunks[axis] < steps:
            leave_out(source, valued_steps, "are not written yet")
    source.unsettled = max(0, n_steps(source) - complete) * source.layout.line


def _chunk_key(array: Any, index: tuple[int, ...]) -> str:
    grid = tuple(i // size for i, size in zip(index, array.shards or array.chunks, strict=True))
    return posixpath.join(array.path, array.metadata.encode_chunk_key(grid))


def _consolidated_shape(folder: Folder, array: Any) -> tuple[int, ...] | None:
    v2 = array.metadata.zarr_format == 2
    try:
        root = json.loads(
            folder.fs.cat_file(posixpath.join(folder.path, ".zmetadata" if v2 else "zarr.json"))
        )
        entries = root["metadata"] if v2 else root["consolidated_metadata"]["metadata"]
        return tuple(entries[f"{array.path}/.zarray" if v2 else array.path]["shape"])
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return None


def _first_hole(folder: Folder, source: ArraySource, first: int, end: int) -> int:
    """The first step of `first:end` that lacks a chunk which the step before `first` has."""
    array, axis = source.stored.array, source.order[0]
    sizes = array.shards or array.chunks
    corners = [range(0, size, chunk) for size, chunk in zip(array.shape, sizes, strict=True)]
    corners[axis] = range(first + -first % sizes[axis], end, sizes[axis])
    if not 0 < math.prod(map(len, corners)) <= _MOST_CHUNKS_SOUGHT:
        return end

    def stored(step: int) -> set[int]:
        indices = itertools.product(*corners[:axis], [step], *corners[axis + 1 :])
        return {n for n, index in enumerate(indices) if folder.written(_chunk_key(array, index)) is not None}

    usual = stored(max(first - 1, 0))
    return next((step for step in corners[axis] if not usual <= stored(step)), end)
