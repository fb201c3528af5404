"""netCDF, classic and version 4."""

from __future__ import annotations

import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from xarray.backends.netCDF4_ import NETCDF4_PYTHON_LOCK

from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.base import Request, Source
from ormf.pipeline.sources.boxes import Box
from ormf.pipeline.sources.extras import require
from ormf.pipeline.sources.fields import Field
from ormf.pipeline.sources.files import File
from ormf.pipeline.sources.formats import hdf5
from ormf.pipeline.sources.growth import settle_file
from ormf.pipeline.sources.variables import open_variables
from ormf.pipeline.sources.views import View, spelled

_H5PY_FILTERS = {1, 2, 3, 4, 5, 6, 32000}  # HDF5's own, and LZF


def open_file(file: File, request: Request, resources: ExitStack) -> Source:
    with file.open() as handle:
        is_classic = handle.read(3) == b"CDF"
    if not is_classic:
        # Version 4 is HDF5. Unlike netCDF's library, h5py reads it remotely and without locking its writer out.
        with ExitStack() as attempt:
            found = hdf5.datasets(hdf5.open_root(file, attempt), file, request.var)
            if all(_filters(dataset) <= _H5PY_FILTERS for dataset in found.values()):
                resources.enter_context(attempt.pop_all())
                return hdf5.open_datasets(found, file, request)
    path = file.path
    if not file.is_local:
        path = f"{resources.enter_context(tempfile.TemporaryDirectory())}/copy.nc"
        with file.open() as remote, Path(path).open("wb") as copy:
            shutil.copyfileobj(remote, copy)
    with NETCDF4_PYTHON_LOCK:  # the library is not thread-safe, and xarray may be using it too
        root = require("netCDF4", "hdf5").Dataset(path)
        resources.callback(_close, root)
        fields = {name: _field(variable) for name, variable in _variables(root, "")}
        attrs = {name: root.getncattr(name) for name in root.ncattrs()}
        unlimited = {name for name, dim in root.dimensions.items() if dim.isunlimited()}
    # The library makes up zeros for the missing end of a classic file.
    if is_classic and file.n_bytes < sum(math.prod(f.shape) * f.dtype.itemsize for f in fields.values()):
        raise EOFError("it is shorter than its header says")

    def settle(source: ArraySource) -> None:
        if source.layout.sample_dim in unlimited:
            settle_file(source)

    return open_variables(fields, request, file.label, settle=settle, attrs=attrs)


def _filters(dataset: Any) -> set[int]:
    properties = dataset.id.get_create_plist()
    return {properties.get_filter(number)[0] for number in range(properties.get_nfilters())}


def _close(root: Any) -> None:
    with NETCDF4_PYTHON_LOCK:
        root.close()


def _variables(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, variable in group.variables.items():
        yield prefix + name, variable
    for name, child in group.groups.items():
        yield from _variables(child, f"{prefix}{name}/")


def _field(variable: Any) -> Field:
    variable.set_auto_maskandscale(False)
    variable.set_auto_chartostring(False)
    attrs = {name: variable.getncattr(name) for name in variable.ncattrs()}
    dtype = np.dtype(object if variable.dtype is str else variable.dtype)
    if (mark := hdf5.unwritten_mark(dtype)) is not None:
        attrs.setdefault("_FillValue", mark)
    chunks = tuple(found) if isinstance(found := variable.chunking(), list) else None
    if chunks:
        variable.set_var_chunk_cache(size=hdf5.CHUNK_CACHE_BYTES)

    def read(box: Box) -> np.ndarray:
        with NETCDF4_PYTHON_LOCK:
            return np.asarray(variable[box or ...])

    array, dims = View(variable.shape, dtype, read), variable.dimensions
    if dtype == "S1" and len(dims) > 1:
        return Field(spelled(array), dims[:-1], attrs)
    return Field(array, dims, attrs, chunks, "C", fill=attrs.get("_FillValue"), held_bytes=hdf5.LIBRARY_BYTES)
