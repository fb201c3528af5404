"""Compressed chunks of an HDF5 dataset, decoded outside the library, whose one lock would hold up all other files."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ormf.pipeline.sources.boxes import Box, tiles, within

_DEFLATE, _SHUFFLE = 1, 2
_LEAST_CHUNK_BYTES = 16 << 10  # for smaller ones, Python would take longer than zlib


def filters(dataset: Any) -> list[int]:
    properties = dataset.id.get_create_plist()
    return [properties.get_filter(number)[0] for number in range(properties.get_nfilters())]


def reader(dataset: Any) -> Callable[[Box, np.ndarray], None] | None:
    """What fills an array with a box of the dataset, if it is compressed as netCDF's usually are."""
    chunks, dtype = dataset.chunks, dataset.dtype
    if not chunks or dtype.kind not in "iuf" or np.prod(chunks) * dtype.itemsize < _LEAST_CHUNK_BYTES:
        return None
    # A file that is being written has chunks that only the library knows how to wait for.
    if (used := filters(dataset)) not in ([_DEFLATE], [_SHUFFLE, _DEFLATE]) or dataset.file.swmr_mode:
        return None
    return partial(_read_into, dataset, chunks, _SHUFFLE in used)


def _read_into(
    dataset: Any, chunks: tuple[int, ...], is_shuffled: bool, box: Box, target: np.ndarray
) -> None:
    for tile in tiles(box, chunks, 1):
        corner = tuple(side.start - side.start % size for side, size in zip(tile, chunks, strict=True))
        try:
            is_raw, data = dataset.id.read_direct_chunk(corner)
        except (OSError, RuntimeError):  # it was never written, or the library will say what is wrong
            is_raw = True
        if is_raw:
            target[within(tile, box)] = dataset[tile]
            continue
        values = np.empty(chunks, dataset.dtype)
        data = zlib.decompress(data, bufsize=values.nbytes)
        planes = np.frombuffer(data, np.uint8).reshape(values.itemsize if is_shuffled else 1, -1)
        for number, plane in enumerate(planes):
            values.reshape(-1).view(np.uint8)[number :: len(planes)] = plane
        whole = tuple(slice(first, first + size) for first, size in zip(corner, chunks, strict=True))
        target[within(tile, box)] = values[within(tile, whole)]
