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
from ormf.pipeline.sources.base import Request
from ormf.pipeline.sources.boxes import Box
from ormf.pipeline.sources.extras import require
from ormf.pipeline.sources.fields import Field, choose_field
from ormf.pipeline.sources.files import File
from ormf.pipeline.sources.formats import hdf5
from ormf.pipeline.sources.growth import settle_file
from ormf.pipeline.sources.views import View


def open_file(file: File, request: Request, resources: ExitStack) -> ArraySource:
    path = file.path
    if not file.is_local:
        # The library reads only local files. Version 4 is HDF5, which h5py can read in parts.
        with file.open() as remote:
            if remote.read(3) != b"CDF":
                return hdf5.open_file(file, request, resources)
            remote.seek(0)
            path = f"{resources.enter_context(tempfile.TemporaryDirectory())}/copy.nc"
            with Path(path).open("wb") as copy:
                shutil.copyfileobj(remote, copy)
    netcdf4 = require("netCDF4", "hdf5")
    with NETCDF4_PYTHON_LOCK:  # the library is not thread-safe, and xarray may be using it too
        root = netcdf4.Dataset(path)
        resources.callback(_close, root)
        variables = dict(_variables(root, ""))
        fields = {name: _field(variable, netcdf4.default_fillvals) for name, variable in variables.items()}
        name, coords = choose_field(fields, request.var, file.label)
        unlimited = {dim.name for dim in variables[name].get_dims() if dim.isunlimited()}
        classic = root.data_model.startswith("NETCDF3")
    # The library makes up zeros for the missing end of a classic file.
    if classic and file.n_bytes < sum(math.prod(f.shape) * f.array.dtype.itemsize for f in fields.values()):
        raise EOFError("it is shorter than its header says")
    source = ArraySource(
        fields[name], file.label, request.sample_dims, coords, threads=1, held_bytes=hdf5.LIBRARY_BYTES
    )
    source.variable = name
    if source.layout.sample_dim in unlimited:
        times = coords.get(source.layout.sample_dim)
        fill = _fill(fields[name], netcdf4.default_fillvals)
        settle_file(source, fill, times and _fill(times, netcdf4.default_fillvals), file)
    return source


def _close(root: Any) -> None:
    with NETCDF4_PYTHON_LOCK:
        root.close()


def _variables(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, variable in group.variables.items():
        yield prefix + name, variable
    for name, child in group.groups.items():
        yield from _variables(child, f"{prefix}{name}/")


def _fill(stored: Field, defaults: dict[str, Any]) -> Any:
    return stored.attrs.get("_FillValue", defaults.get(stored.array.dtype.str[1:]))


def _field(variable: Any, defaults: dict[str, Any]) -> Field:
    variable.set_auto_maskandscale(False)
    attrs = {name: variable.getncattr(name) for name in variable.ncattrs()}
    dtype = np.dtype(object if variable.dtype is str else variable.dtype)
    if dtype.kind in "fi" and dtype.itemsize > 1 and "scale_factor" not in attrs and "_Unsigned" not in attrs:
        # What was never written. Packed and unsigned values may use their whole range.
        attrs.setdefault("_FillValue", dtype.type(defaults[dtype.str[1:]]))
    chunks = variable.chunking()
    if isinstance(chunks, list):
        variable.set_var_chunk_cache(size=hdf5.CHUNK_CACHE_BYTES)
    shape, dims = variable.shape, variable.dimensions
    spelled = dtype == "S1" and len(shape) > 1  # a classic file holds text as one letter in each cell
    variable.set_auto_chartostring(False)

    def read(box: Box) -> np.ndarray:
        with NETCDF4_PYTHON_LOCK:
            values = np.asarray(variable[box or ...])
        return np.ascontiguousarray(values).view(f"S{shape[-1]}")[..., 0] if spelled else values

    if spelled:
        return Field(View(shape[:-1], f"S{shape[-1]}", read), dims[:-1], attrs)
    return Field(
        View(shape, dtype, read), dims, attrs, tuple(chunks) if isinstance(chunks, list) else None, "C"
    )
