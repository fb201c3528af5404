"""Arrays and tables that are already Python objects."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ormf.errors import OrmfError
from ormf.pipeline.sources.base import Request, Source
from ormf.pipeline.sources.fields import Field, default_dims
from ormf.pipeline.sources.packing import Packing
from ormf.pipeline.sources.tables.opening import table_source
from ormf.pipeline.sources.tables.table import FrameTable, label_values
from ormf.pipeline.sources.variables import open_array, open_variables
from ormf.pipeline.sources.views import View, mapped

_LABEL = "The input"


def open_object(data: Any, request: Request) -> Source:
    library = type(data).__module__.partition(".")[0]
    if library == "zarr":
        from ormf.pipeline.sources.formats.zarr_stores import open_node

        return open_node(data, _LABEL, request)
    if isinstance(data, pd.DataFrame):
        source = table_source(FrameTable(data, _LABEL), request, resources := ExitStack())
        source.resources, source.variable = resources, None
        return source
    if isinstance(data, xr.Dataset):
        fields = {str(name): _labelled(array) for name, array in data.data_vars.items()}
        source = open_variables(fields, request, _LABEL)
        source.variable = None  # an object has no identity to add it to
        return source
    if isinstance(data, xr.DataArray):
        return open_array(_labelled(data), request, _LABEL)
    if isinstance(data, list | tuple):
        try:
            data = np.asarray(data)
        except ValueError:
            raise OrmfError("The input's rows differ in length; give a rectangular array") from None
    if not hasattr(data, "shape") or not hasattr(data, "dtype"):
        raise OrmfError(f"Cannot read a {type(data).__name__}; give a path, a URL, an array or a data frame")
    if library == "scipy":
        return _sparse(data, request)
    if library == "h5py":
        from ormf.pipeline.sources.formats.hdf5 import as_field

        return open_array(as_field(data), request, _LABEL)
    if isinstance(data, np.memmap) and data.mode in ("r", "r+", "w+"):
        return open_array(Field(mapped(data), order="F" if np.isfortran(data) else "C"), request, _LABEL)
    return open_array(Field(np.asarray(data) if isinstance(data, np.matrix) else data), request, _LABEL)


def _sparse(matrix: Any, request: Request) -> Source:
    from ormf.pipeline.sources import sparse

    if matrix.ndim != 2:
        raise OrmfError(f"The input is a sparse array of shape {matrix.shape}; reshape it to a matrix")
    by_rows = sparse.along_rows(default_dims(2), request.sample_dims, _LABEL)
    ready = matrix.format == ("csr" if by_rows else "csc")
    stored = sparse.loaded(matrix.shape, matrix.dtype, matrix.nnz, lambda: matrix, by_rows)
    return open_array(replace(stored, held_bytes=0) if ready else stored, request, _LABEL)


def _labelled(array: xr.DataArray) -> Field:
    coords = {str(name): _coordinate(each.variable) for name, each in array.coords.items()}
    return replace(_field(array.variable), coords=coords)


def _values(variable: xr.Variable) -> View:
    return View(variable.shape, variable.dtype, lambda box: variable[box].values)


def _field(variable: xr.Variable) -> Field:
    dims, attrs = tuple(map(str, variable.dims)), _attributes(variable)
    if variable.chunks is not None:
        return Field(variable.data, dims, attrs)
    preferred, chunks = variable.encoding.get("preferred_chunks", {}), None
    # Nothing public tells whether it is loaded. If this name goes, loaded arrays are read by their chunks too.
    if not getattr(variable, "_in_memory", False) and all(
        isinstance(preferred.get(dim), int) for dim in dims
    ):
        chunks = tuple(preferred[dim] for dim in dims)
    return Field(_values(variable), dims, attrs, chunks)


def _attributes(variable: xr.Variable) -> dict[str, Any]:
    """xarray unpacks the values, but leaves their valid range in the units of the stored numbers."""
    attrs = dict(variable.attrs)
    packing = Packing.of(np.dtype(variable.encoding.get("dtype", "f8")), attrs | variable.encoding)
    if packing.is_unsigned or (packing.is_scaled and "scale_factor" not in attrs):
        margin = 0.5 * (packing.dtype.kind != "f")
        ends = np.array([packing.low - margin, packing.high + margin]) * packing.scale + packing.offset
        attrs["valid_range"] = np.sort(ends)
    return attrs


def _coordinate(variable: xr.Variable) -> Field:
    variable = variable.to_base_variable()
    if not isinstance(variable.dtype, np.dtype):  # one of pandas' own types
        variable = xr.Variable(variable.dims, label_values(variable.data), variable.attrs)
    if variable.dtype == object and variable.size and hasattr(variable.values.flat[0], "calendar"):
        # Dates of a model calendar become numbers, in units that do not depend on which dates they are.
        variable.encoding = {"units": "seconds since 1970-01-01", "dtype": "float64"}
        variable = xr.coders.CFDatetimeCoder().encode(variable)
    return replace(_field(variable), array=_values(variable))
