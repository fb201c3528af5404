"""netCDF, classic and version 4."""

from __future__ import annotations

import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
import xarray as xr

from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.base import Request, Source
from ormf.pipeline.sources.boxes import Box
from ormf.pipeline.sources.extras import require
from ormf.pipeline.sources.fields import Field
from ormf.pipeline.sources.files import File
from ormf.pipeline.sources.formats import hdf5, hdf5_chunks
from ormf.pipeline.sources.growth import settle_file
from ormf.pipeline.sources.packing import UNWRITTEN
from ormf.pipeline.sources.variables import open_variables
from ormf.pipeline.sources.views import View, spelled

_H5PY_FILTERS = {1, 2, 3, 4, 5, 6, 32000}  # HDF5's own, and LZF
_CLASSIC_SIZES = dict(enumerate((1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8), 1))  # by the number of the type


def open_file(file: File, request: Request, resources: ExitStack) -> Source:
    with file.open() as handle:
        is_classic = handle.read(3) == b"CDF"
        # The library would make up zeros for the missing end.
        if is_classic and file.n_bytes < _classic_size(handle):
            raise EOFError("it is shorter than its header says")
    if not is_classic:
        # Version 4 is HDF5. Unlike netCDF's library, h5py reads it remotely and without locking its writer out.
        with ExitStack() as attempt:
            found = hdf5.datasets(hdf5.open_root(file, attempt), file, request.var)
            if all(_H5PY_FILTERS.issuperset(hdf5_chunks.filters(dataset)) for dataset in found.values()):
                resources.enter_context(attempt.pop_all())
                return hdf5.open_datasets(found, file, request, is_netcdf=True)
    path = file.path
    if not file.is_local:
        path = f"{resources.enter_context(tempfile.TemporaryDirectory())}/copy.nc"
        with file.open() as remote, Path(path).open("wb") as copy:
            shutil.copyfileobj(remote, copy)
    require("netCDF4", "hdf5")
    # The library is not thread-safe, and this store has the lock under which xarray itself uses it.
    store = xr.backends.NetCDF4DataStore.open(path)
    resources.callback(store.close)
    root = store.ds
    with store.lock:
        fields = {name: _field(store, name, variable) for name, variable in _variables(root, "")}
        attrs = {name: root.getncattr(name) for name in root.ncattrs()}
        unlimited = {name for name, dim in root.dimensions.items() if dim.isunlimited()}

    def settle(source: ArraySource) -> None:
        if source.layout.sample_dim in unlimited:
            settle_file(source)

    return open_variables(fields, request, file.label, settle=settle, attrs=attrs)


def _classic_size(handle: IO[bytes]) -> int:
    """Where the last value ends, from a header that is read up to its version. No library tells the offsets."""

    def number(size: int) -> int:
        if len(data := handle.read(size)) < size:
            raise EOFError("it ends in its header")
        return int.from_bytes(data)

    def entries() -> Iterator[None]:
        """Each is a name, which is passed over, and then what the caller reads."""
        for _ in range(number(4 + width) % 256**width):
            handle.seek(_padded(number(width)), os.SEEK_CUR)
            yield

    def skip_attributes() -> None:
        for _ in entries():
            handle.seek(_padded(_CLASSIC_SIZES[number(4)] * number(width)), os.SEEK_CUR)

    version = number(1)
    width = 8 if version == 5 else 4
    n_records, lengths = number(width), [number(width) for _ in entries()]
    skip_attributes()
    fixed, records = list[tuple[int, int]](), list[tuple[int, int]]()
    for _ in entries():
        shape = [lengths[number(width)] for _ in range(number(width))]
        skip_attributes()
        size, _, begin = _CLASSIC_SIZES[number(4)], number(width), number(4 if version == 1 else 8)
        (records if 0 in shape else fixed).append((begin, size * math.prod(filter(None, shape))))
    stride = sum(_padded(size) if len(records) > 1 else size for _, size in records)
    is_counted = 0 < n_records < 256**width - 1  # a stream does not say how many records it has
    last = [(begin + (n_records - 1) * stride, size) for begin, size in records if is_counted]
    return max(map(sum, fixed + last), default=0)


def _padded(size: int) -> int:
    return size + -size % 4


def _variables(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, variable in group.variables.items():
        yield prefix + name, variable
    for name, child in group.groups.items():
        yield from _variables(child, f"{prefix}{name}/")


def _field(store: Any, path: str, variable: Any) -> Field:
    attrs = {name: variable.getncattr(name) for name in variable.ncattrs()}
    dtype = np.dtype(object if variable.dtype is str else variable.dtype)
    if (fill := attrs.get("_FillValue")) is None and (fill := hdf5.unwritten_mark(dtype)) is not None:
        attrs[UNWRITTEN] = fill
    chunks = tuple(found) if isinstance(found := variable.chunking(), list) else None
    if chunks:
        variable.set_var_chunk_cache(size=hdf5.CHUNK_CACHE_BYTES)

    def read(box: Box) -> np.ndarray:
        root = store.ds  # which is opened again if xarray has had too many files open
        with store.lock:
            root[path].set_auto_maskandscale(False)
            root[path].set_auto_chartostring(False)
            return np.asarray(root[path][box or ...])

    array, dims = View(variable.shape, dtype, read), variable.dimensions
    if dtype == "S1" and len(dims) > 1:
        return Field(spelled(array), dims[:-1], attrs)
    return Field(array, dims, attrs, chunks, "C", fill=fill, held_bytes=hdf5.LIBRARY_BYTES)
