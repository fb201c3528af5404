"""A selection of a zarr array, decoded where it is wanted.

Whole local chunks bypass zarr, whose copies cost more than decoding. `benchmarks/reading.py` finds this at least
twice as fast for 1080p frames, and 1.4 times for rows of floats.
"""

from __future__ import annotations

from typing import Any

import numcodecs
import numpy as np
from zarr.buffer.cpu import NDBuffer
from zarr.codecs import BloscCodec, BytesCodec, ZstdCodec
from zarr.storage import LocalStore

from ormf.pipeline.sources.boxes import Box, extent
from ormf.recycling import Recycler

_DECOMPRESSORS = {BloscCodec: numcodecs.Blosc, ZstdCodec: numcodecs.Zstd}
_UNTOUCHED = np.frombuffer(b"\x8formf\xf1\x00\xa7", np.uint8)


def _decompressor(metadata: Any) -> Any:
    """The codec that alone turns a stored chunk into its values in C order, if there is one."""
    if metadata.zarr_format == 2:
        is_known = type(metadata.compressor) in _DECOMPRESSORS.values()
        return metadata.compressor if is_known and metadata.order == "C" and not metadata.filters else None
    first, last = metadata.codecs[0], type(metadata.codecs[-1])
    is_native = first in (BytesCodec(), BytesCodec(endian=None))
    return (
        _DECOMPRESSORS[last]() if is_native and len(metadata.codecs) == 2 and last in _DECOMPRESSORS else None
    )


def _read_chunk(array: Any, recycler: Recycler, box: Box, target: np.ndarray) -> bool:
    """Returns whether the box is one chunk in a local file, and has been read."""
    is_aligned = not any(side.start % size for side, size in zip(box, array.chunks, strict=True))
    is_chunk = (
        is_aligned
        and extent(box) == array.chunks
        and target.flags.c_contiguous
        and target.nbytes > _UNTOUCHED.size
    )
    codec = is_chunk and isinstance(array.store, LocalStore) and _decompressor(array.metadata)
    if not codec:
        return False
    index = tuple(side.start // size for side, size in zip(box, array.chunks, strict=True))
    path = array.store.root / array.path / array.metadata.encode_chunk_key(index)
    if not path.is_file():
        return False
    # A chunk that is too short leaves this mark, and goes to zarr for its error.
    raw = target.reshape(-1).view(np.uint8)
    raw[-_UNTOUCHED.size :] = _UNTOUCHED
    with path.open("rb", buffering=0) as file:
        stored = recycler.empty((max(path.stat().st_size, raw.size),), np.uint8)
        codec.decode(stored[: file.readinto(stored.data)], raw)
    return not np.array_equal(raw[-_UNTOUCHED.size :], _UNTOUCHED)


def read_into(array: Any, recycler: Recycler, box: Box, target: np.ndarray) -> None:
    """`target` has the array's dtype."""
    if not _read_chunk(array, recycler, box, target):
        array.get_basic_selection(box, out=NDBuffer.from_numpy_array(target))
