"""Arrays whose chunks are read and written without touching their metadata."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import google_crc32c
import numpy as np
import zarr
from numcodecs import Blosc
from zarr.storage import StorePath

from ormf.pipeline.store.places import Folder, Place

# An array that must change as a whole is written under the other set of chunk names, and a commit switches.
_KEY_ENCODINGS = ("default", "v2")
_BLOSC = Blosc("lz4", 5, Blosc.NOSHUFFLE)
_WRITERS = 3  # so that one compresses while others wait for the disk


def array_metadata(
    dims: tuple[str, ...], shape: tuple[int, ...], chunks: tuple[int, ...], dtype: str, attrs: dict[str, Any]
) -> dict[str, Any]:
    """Zarr v3 metadata. `dtype` is a NumPy name or "string". Every chunk ends in a checksum."""
    if dtype == "string":
        fill: Any = ""
        codecs: list[dict[str, Any]] = [{"name": "vlen-utf8", "configuration": {}}]
    else:
        kind, size = np.dtype(dtype).kind, np.dtype(dtype).itemsize
        fill = {"f": "NaN", "b": False}.get(kind, 0)
        blosc = {
            "cname": _BLOSC.cname,
            "clevel": _BLOSC.clevel,
            "shuffle": "noshuffle",
            "typesize": size,
            "blocksize": 0,
        }
        codecs = [
            {"name": "bytes", "configuration": {"endian": "little"}},
            {"name": "blosc", "configuration": blosc},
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


@dataclass(frozen=True)
class StoredArray:
    place: Place
    name: str
    metadata: dict[str, Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.metadata["shape"])

    @property
    def chunks(self) -> tuple[int, ...]:
        return tuple(self.metadata["chunk_grid"]["configuration"]["chunk_shape"])

    def with_length(self, length: int) -> StoredArray:
        return replace(self, metadata=self.metadata | {"shape": [length, *self.shape[1:]]})

    def with_other_keys(self) -> StoredArray:
        encoding = self.metadata["chunk_key_encoding"]
        other = _KEY_ENCODINGS[encoding["name"] == _KEY_ENCODINGS[0]]
        return replace(self, metadata=self.metadata | {"chunk_key_encoding": encoding | {"name": other}})

    def chunk_key(self, index: tuple[int, ...]) -> str:
        numbers = list(map(str, index))
        is_default = self.metadata["chunk_key_encoding"]["name"] == "default"
        return f"{self.name}/" + ".".join(["c", *numbers] if is_default else numbers or ["0"])

    def owns(self, file_name: str) -> bool:
        """Whether a file in the array's folder is its metadata, or a chunk under its present set of names."""
        is_default = self.metadata["chunk_key_encoding"]["name"] == "default"
        return file_name == "zarr.json" or (file_name[0] == "c" if is_default else file_name[0].isdigit())

    def grid(self) -> tuple[int, ...]:
        return tuple(math.ceil(size / chunk) for size, chunk in zip(self.shape, self.chunks, strict=True))

    def put_chunk(self, index: tuple[int, ...], values: np.ndarray) -> None:
        """Encode a numeric chunk as `array_metadata` says. zarr would copy it three times on the way."""
        chunk, dtype = values, np.dtype(self.metadata["data_type"]).newbyteorder("<")
        if values.shape != self.chunks:
            chunk = np.full(self.chunks, float(self.metadata["fill_value"]), dtype)
            chunk[tuple(map(slice, values.shape))] = values
        data = _BLOSC.encode(np.ascontiguousarray(chunk, dtype))
        self.place.put(self.chunk_key(index), data + google_crc32c.value(data).to_bytes(4, "little"))

    def open(self, read_only: bool = True) -> Any:
        path = StorePath(self.place.zarr_store(read_only), self.name)
        # Chunks of zeros are written too: a missing chunk is then always a fault, and skipping them is slower.
        config: Any = {"write_empty_chunks": True}
        return zarr.Array(zarr.AsyncArray(metadata=self.metadata, store_path=path, config=config))  # type: ignore[call-overload]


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
        stop = self.index + len(values) // self.line
        shape = [stop - self.index, *self.array.shape[1:]]
        selection = [slice(self.index, stop), *[slice(None)] * (len(shape) - 1)]
        if features is not None and self.feature_axis is not None and self.feature_axis < len(shape):
            step = math.prod(shape[self.feature_axis + 1 :])
            selection[self.feature_axis] = slice(features.start // step, features.stop // step)
            shape[self.feature_axis] = (features.stop - features.start) // step
        array, values = self.array.with_length(stop), values.reshape(shape)
        corner, chunks = [side.start or 0 for side in selection], array.chunks
        # On S3, zarr's concurrent requests are worth its copies.
        is_plain = isinstance(array.place, Folder) and array.metadata["data_type"] != "string"
        if not is_plain or np.remainder(corner, chunks).any():
            array.open(read_only=False)[tuple(selection)] = values
            return

        def put(index: tuple[int, ...]) -> None:
            box = tuple(slice(i * chunk, (i + 1) * chunk) for i, chunk in zip(index, chunks, strict=True))
            array.put_chunk(tuple((np.floor_divide(corner, chunks) + index).tolist()), values[box])

        counts = (math.ceil(size / chunk) for size, chunk in zip(shape, chunks, strict=True))
        with ThreadPoolExecutor(_WRITERS, thread_name_prefix="ormf-chunk") as pool:
            list(pool.map(put, np.ndindex(*counts)))
