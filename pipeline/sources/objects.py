"""Arrays and tables that are already Python objects."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import dask
import numpy as np
import xarray as xr

from ormf.errors import OrmfError
from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.base import Request, Source
from ormf.pipeline.sources.dask_arrays import DaskSource
from ormf.pipeline.sources.fields import Field, choose_field

_LABEL = "The input"


def open_object(data: Any, request: Request) -> Source:
    library = type(data).__module__.partition(".")[0]
    if library == "zarr":
        from ormf.pipeline.sources.zarr_stores import open_node

        return open_node(data, _LABEL, request)
    if isinstance(data, xr.Dataset):
        fields = {str(name): _field(array.variable) for name, array in data.data_vars.items()}
        data = data[choose_field(fields, request.var, _LABEL)[0]]
    if isinstance(data, xr.DataArray):
        coords = {str(name): _coordinate(array.variable) for name, array in data.coords.items()}
        return _array(_field(data.variable), request, coords)
    if isinstance(data, list | tuple):
        try:
            data = np.asarray(data)
        except ValueError:
            raise OrmfError("The input's rows differ in length; give a rectangular array") from None
    if not hasattr(data, "shape") or not hasattr(data, "dtype"):
        raise OrmfError(f"Cannot read a {type(data).__name__}; give a path, a URL, an array or a data frame")
    chunks = getattr(data, "chunks", None) if library == "h5py" else None
    return _array(
        Field(np.asarray(data) if isinstance(data, np.matrix) else data, chunks=chunks), request, {}
    )


def _array(stored: Field, request: Request, coords: dict[str, Field]) -> Source:
    if dask.is_dask_collection(stored.array):
        return DaskSource(stored, _LABEL, request.sample_dims, coords)
    return ArraySource(stored, _LABEL, request.sample_dims, coords)


class _Values:
    """A variable that xarray has not loaded, which gives NumPy arrays for its slices."""

    def __init__(self, variable: xr.Variable) -> None:
        self._variable, self.shape, self.dtype = variable, variable.shape, variable.dtype

    def __getitem__(self, box: tuple[slice, ...]) -> np.ndarray:
        return self._variable[box].values


def _field(variable: xr.Variable) -> Field:
    dims = tuple(map(str, variable.dims))
    if variable.chunks is not None:
        return Field(variable.data, dims, dict(variable.attrs))
    preferred = variable.encoding.get("preferred_chunks", {})
    chunks = None
    if not variable._in_memory and all(isinstance(preferred.get(dim), int) for dim in dims):
        chunks = tuple(preferred[dim] for dim in dims)
    return Field(_Values(variable), dims, dict(variable.attrs), chunks)


def _coordinate(variable: xr.Variable) -> Field:
    variable = variable.to_base_variable()
    if variable.dtype == object and variable.size and hasattr(variable.values.flat[0], "calendar"):
        # Dates of a model calendar become numbers, in units that do not depend on which dates they are.
        variable.encoding = {"units": "seconds since 1970-01-01", "dtype": "float64"}
        variable = xr.coders.CFDatetimeCoder().encode(variable)
    return replace(_field(variable), array=_Values(variable))
