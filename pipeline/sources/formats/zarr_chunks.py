"""A selection of a zarr array, decoded where it is wanted.

Whole local chunks bypass zarr, whose copies cost more than decoding. `benchmarks/reading.py` finds this at least
twice as fast for 1080p frames, and 1.4 times for rows of floats.
"""

from __future__ import annotations

import os
from typing import Any

import numcodecs
import numpy as np
from zarr.buffer.cpu import NDBuffer
from zarr.codecs import BloscCodec, BytesCodec, ZstdCodec
from zarr.storage import LocalStore

from ormf.pipeline.sources.boxes import Box
from ormf.recycling import Recycler

_DECOMPRESSORS = {BloscCodec: numcodecs.Blosc, ZstdCodec: numcodecs.Zstd}
_UNTOUCHED = b"\x8formf\xf1\x00\xa7"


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


class ChunkReader:
    def __init__(self, array: Any) -> None:
        self._array, self._chunks, self._recycler = array, array.chunks, Recycler()
        self._codec: Any = isinstance(array.store, LocalStore) and _decompressor(array.metadata)
        self._folder, self._key = (
            self._codec and str(array.store.root / array.path),
            array.metadata.encode_chunk_key,
        )

    def __call__(self, box: Box, target: np.ndarray) -> None:
        """`target` has the array's dtype."""
        is_chunk = self._codec and target.shape == self._chunks and target.flags.c_contiguous
        if not (is_chunk and self._read_chunk(box, target.reshape(-1).view(np.uint8).data)):
            self._array.get_basic_selection(box, out=NDBuffer.from_numpy_array(target))

    def _read_chunk(self, box: Box, raw: memoryview) -> bool:
        """Return whether the box is one chunk in a file, and has been read."""
        index, offsets = zip(
            *(divmod(side.start, size) for side, size in zip(box, self._chunks, strict=True)), strict=True
        )
        if any(offsets) or len(raw) <= len(_UNTOUCHED):
            return False
        # A chunk that is too short leaves this mark, and goes to zarr for its error.
        raw[-len(_UNTOUCHED) :] = _UNTOUCHED
        try:
            with open(f"{self._folder}/{self._key(index)}", "rb", buffering=0) as file:  # noqa: PTH123 - for speed
                stored = self._recycler.empty(
                    (max(os.fstat(file.fileno()).st_size, len(raw)),), np.uint8
                ).data
                self._codec.decode(stored[: file.readinto(stored)], raw)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return False
        return bool(raw[-len(_UNTOUCHED) :] != _UNTOUCHED)
