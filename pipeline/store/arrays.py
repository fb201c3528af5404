"""Arrays whose chunks are read and written without touching their metadata.

Chunks are encoded here, since zarr would copy each three times, sync none, and read a lost one as NaN.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import google_crc32c
import numpy as np
import zarr
from numcodecs import Blosc, VLenUTF8
from zarr.storage import StorePath

from ormf.pipeline.sources.threads import in_threads
from ormf.pipeline.store.places import Place

Codec = tuple[str, int, str]
"""Blosc's compressor, level and shuffle."""
Index = tuple[int, ...]

FAST: Codec = ("lz4", 5, "noshuffle")
CHUNK_NAME = re.compile(r"(c|\d+)(\.\d+)*")

# An array that must change as a whole is written under the other set of chunk names, and a commit switches.
_KEY_ENCODINGS = ("default", "v2")
_SHUFFLES = {"noshuffle": Blosc.NOSHUFFLE, "shuffle": Blosc.SHUFFLE, "bitshuffle": Blosc.BITSHUFFLE}


def array_metadata(
    dims: tuple[str, ...], shape: Index, chunks: Index, dtype: str, attrs: dict[str, Any], codec: Codec = FAST
) -> dict[str, Any]:
    """Zarr v3 metadata. `dtype` is a NumPy name or "string". Every chunk ends in a checksum."""
    if dtype == "string":
        fill: Any = ""
        codecs: list[dict[str, Any]] = [{"name": "vlen-utf8", "configuration": {}}]
    else:
        fill = {"f": "NaN", "b": False}.get(np.dtype(dtype).kind, 0)
        blosc = dict(zip(("cname", "clevel", "shuffle"), codec, strict=True))
        codecs = [
            {"name": "bytes", "configuration": {"endian": "little"}},
            {
                "name": "blosc",
                "configuration": blosc | {"typesize": np.dtype(dtype).itemsize, "blocksize": 0},
            },
        ]
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(shape),
        "data_type": dtype,
        "chunk_grid": {
            "name": "regular",
            "configuration": {"chunk_shape": [max(size, 1) for size in chunks]},
        },
        "chunk_key_encoding": {"name": _KEY_ENCODINGS[0], "configuration": {"separator": "."}},
        "fill_value": fill,
        "codecs": [*codecs, {"name": "crc32c"}],
        "attributes": attrs,
        "dimension_names": list(dims),
    }


def _corner(shape: Iterable[int]) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


@dataclass(frozen=True)
class StoredArray:
    place: Place
    name: str
    metadata: dict[str, Any]

    @cached_property
    def shape(self) -> Index:
        return tuple(self.metadata["shape"])

    @cached_property
    def chunks(self) -> Index:
        return tuple(self.metadata["chunk_grid"]["configuration"]["chunk_shape"])

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        name = self.metadata["data_type"]
        return np.dtype(object) if name == "string" else np.dtype(name).newbyteorder("<")

    def with_length(self, length: int) -> StoredArray:
        return replace(self, metadata=self.metadata | {"shape": [length, *self.shape[1:]]})

    def with_other_keys(self) -> StoredArray:
        encoding = self.metadata["chunk_key_encoding"]
        other = _KEY_ENCODINGS[encoding["name"] == _KEY_ENCODINGS[0]]
        return replace(self, metadata=self.metadata | {"chunk_key_encoding": encoding | {"name": other}})

    def chunk_key(self, index: Index) -> str:
        numbers = list(map(str, index))
        is_default = self.metadata["chunk_key_encoding"]["name"] == "default"
        return f"{self.name}/" + ".".join(["c", *numbers] if is_default else numbers or ["0"])

    def owns(self, chunk_name: str) -> bool:
        """Whether a chunk in the array's folder is under its present set of names."""
        return (chunk_name[0] == "c") == (self.metadata["chunk_key_encoding"]["name"] == "default")

    def grid(self) -> Index:
        return tuple(math.ceil(size / chunk) for size, chunk in zip(self.shape, self.chunks, strict=True))

    @cached_property
    def _codec(self) -> Any:
        if self.dtype == object:
            return VLenUTF8()
        blosc = self.metadata["codecs"][1]["configuration"]
        block = 2**20 * (blosc["cname"] == "zstd")  # Blosc's own are tiny, and each costs zstd a context
        return Blosc(blosc["cname"], blosc["clevel"], _SHUFFLES[blosc["shuffle"]], block)

    def _blank_chunk(self) -> np.ndarray:
        """What lies past the shape is zero, so that an array can grow into it as it is."""
        return np.full(self.chunks, "" if self.dtype == object else 0, self.dtype)

    def put_chunk(self, index: Index, values: np.ndarray) -> None:
        chunk = values
        if values.shape != self.chunks:
            chunk = self._blank_chunk()
            chunk[_corner(values.shape)] = values
        data = bytes(self._codec.encode(np.ascontiguousarray(chunk, self.dtype)))
        self.place.put(self.chunk_key(index), data + google_crc32c.value(data).to_bytes(4, "little"))

    def get_chunk(self, index: Index) -> np.ndarray:
        data = self.place.get(self.chunk_key(index)) or b""
        if len(data) <= 4 or google_crc32c.value(data[:-4]) != int.from_bytes(data[-4:], "little"):
            raise self.place.damaged(self.chunk_key(index))
        values = self._codec.decode(data[:-4])
        return (values if self.dtype == object else np.frombuffer(values, self.dtype)).reshape(self.chunks)

    def each_chunk(self, work: Callable[[Index], None], indices: Iterable[Index]) -> None:
        indices = iter(indices)
        while some := list(itertools.islice(indices, 1024)):
            in_threads([partial(work, index) for index in some], self.place.writers)

    def read(self, start: int, stop: int) -> np.ndarray:
        """A range of the first axis. A lost chunk is an error."""
        step, out = self.chunks[0], np.empty((stop - start, *self.shape[1:]), self.dtype)

        def take(index: Index) -> None:
            low, high = max(start, index[0] * step), min(stop, (index[0] + 1) * step)
            others = (slice(i * n, (i + 1) * n) for i, n in zip(index[1:], self.chunks[1:], strict=True))
            target = out[(slice(low - start, high - start), *others)]
            target[...] = self.get_chunk(index)[low - index[0] * step :][_corner(target.shape)]

        rows = range(start // step, math.ceil(stop / step) if stop > start else 0)
        self.each_chunk(take, itertools.product(rows, *map(range, self.grid()[1:])))
        return out

    def write(self, values: np.ndarray, corner: Index) -> None:
        """`corner` is a chunk's on every axis but the first. Rows after these in their last chunk are not kept."""
        chunks = self.chunks
        first = [at // size for at, size in zip(corner, chunks, strict=True)]

        def put(index: Index) -> None:
            offsets = [i * size - at for i, size, at in zip(index, chunks, corner, strict=True)]
            box: Any = [slice(max(at, 0), at + size) for at, size in zip(offsets, chunks, strict=True)]
            piece = values[(*box, ...)]
            if offsets and offsets[0] < 0:
                earlier = self.get_chunk(index)[_corner((-offsets[0], *piece.shape[1:]))]
                piece = np.concatenate([earlier, piece.astype(self.dtype)])
            self.put_chunk(index, piece)

        ends = [math.ceil((at + n) / size) for at, n, size in zip(corner, values.shape, chunks, strict=True)]
        self.each_chunk(put, itertools.product(*map(range, first, ends)) if values.size else ())

    def enlarged(self, shape: Index, value: Any) -> StoredArray:
        """With `value` in all that is new. A reader of the smaller array sees no change."""
        larger = replace(self, metadata=self.metadata | {"shape": list(shape)})

        def used(sizes: Index, index: Index) -> list[int]:
            return [
                min(max(n - i * size, 0), size) for n, i, size in zip(sizes, index, self.chunks, strict=True)
            ]

        def fill(index: Index) -> None:
            old, new = used(self.shape, index), used(shape, index)
            if old == new:
                return
            chunk = self._blank_chunk()
            chunk[_corner(new)] = value
            if all(old):
                stored = self.get_chunk(index)
                chunk[_corner(old)] = stored[_corner(old)]
                if chunk[_corner(new)].tobytes() == stored[_corner(new)].tobytes():
                    return
            self.put_chunk(index, chunk)

        self.each_chunk(fill, np.ndindex(larger.grid()))
        return larger

    def open(self) -> Any:
        path = StorePath(self.place.zarr_store(), self.name)
        return zarr.Array(zarr.AsyncArray(metadata=self.metadata, store_path=path))  # type: ignore[call-overload]


@dataclass(frozen=True)
class Slot:
    """A position along an array's first axis at which any process may write, past the committed shape."""

    array: StoredArray
    index: int
    line: int = 1
    """Rows of the values that make one step along the first axis."""
    feature_axis: int | None = None
    """The first of the axes that are features."""

    def write(self, values: np.ndarray, features: slice | None = None) -> None:
        """`features` is a flat range of whole chunks. Rows after these in their last chunk are not kept."""
        self.array.place.check_lock()
        shape = [len(values) // self.line, *self.array.shape[1:]]
        corner = [self.index] + [0] * (len(shape) - 1)
        if features is not None and self.feature_axis is not None and self.feature_axis < len(shape):
            step = math.prod(shape[self.feature_axis + 1 :])
            corner[self.feature_axis] = features.start // step
            shape[self.feature_axis] = (features.stop - features.start) // step
        self.array.write(values.reshape(shape), tuple(corner))
