"""What a zarr array's files tell of it: which rows are written, and which were written again."""

from __future__ import annotations

import json
import math
import posixpath
import re
import zlib
from collections import Counter
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.base import ALL_STEPS
from ormf.pipeline.sources.files import stamps_under
from ormf.pipeline.sources.growth import find_tail, leave_out, n_steps

_CHUNK_KEY = re.compile(r"(?:c[./])?(\d+(?:[./]\d+)*)")


@dataclass(frozen=True)
class Folder:
    """Where a store's files are."""

    fs: Any
    path: str


def settle(source: ArraySource, folder: Folder | None) -> None:
    """Only the array's content decides how much of it is offered, so that a copy reads the same."""
    array, axis, fill = source.stored.array, source.order[0], source.stored.fill
    steps, tail = n_steps(source), find_tail(source, fill, is_listed=True)
    is_gap = fill != fill or fill in source.packing.gaps
    is_finished = folder and _consolidated_shape(folder, array) == array.shape
    # Whole chunks of nothing but gaps have nothing to learn from, so waiting for them loses nothing.
    lacks_chunks = math.ceil(tail.valued / source.chunks[axis]) * source.chunks[axis] < steps
    if is_gap and lacks_chunks and not is_finished and (tail.valued or not tail.complete):
        leave_out(source, tail.valued, "are not written yet")
    source.unsettled = max(0, n_steps(source) - tail.complete) * source.layout.line
    if folder and "http" not in folder.fs.protocol:  # a web server lists nothing
        labels = [each.array.path for each in source.growing.values() if hasattr(each.array, "path")]
        source.stamps = cache(partial(_stamps, array, axis, labels, folder))  # type: ignore[method-assign]


def _stamps(array: Any, axis: int, labels: list[str], folder: Folder) -> np.ndarray:
    """One for each band of chunks that has any, one for all that says how to read them, and one for each label."""
    length, bands = (array.shards or array.chunks)[axis], Counter[int]()
    for key, stamp in stamps_under(folder.fs, posixpath.join(folder.path, array.path)).items():
        if found := _CHUNK_KEY.fullmatch(key):
            bands[int(re.split("[./]", found[1])[axis])] += stamp
    meaning = zlib.crc32(repr((array.dtype, array.fill_value, sorted(array.attrs.items()))).encode())
    stamps = [(band * length, (band + 1) * length, stamp) for band, stamp in bands.items()]
    stamps += [
        (0, 0, sum(stamps_under(folder.fs, posixpath.join(folder.path, each)).values())) for each in labels
    ]
    return np.array([(0, ALL_STEPS, meaning), *sorted(stamps)], np.int64)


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
