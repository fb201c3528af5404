"""A dataset in the terms that netCDF and its usual readers know."""

from __future__ import annotations

import json
from numbers import Number
from typing import Any

import numpy as np
import xarray as xr

_STORE_UNITS = ("nanoseconds", "microseconds")  # which few programs but xarray read


def _attributes(attrs: dict[Any, Any]) -> dict[Any, Any]:
    def is_plain(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return bool(value) and all(isinstance(each, Number) and is_plain(each) for each in value)
        return isinstance(value, str | Number | np.ndarray) and not isinstance(value, bool)

    return {name: value if is_plain(value) else json.dumps(value) for name, value in attrs.items()}


def _variable(variable: xr.Variable) -> xr.Variable:
    is_own = not variable.encoding.get("units", _STORE_UNITS[0]).startswith(_STORE_UNITS)
    encoding = {
        key: value for key, value in variable.encoding.items() if is_own and key in ("units", "calendar")
    }
    data = variable.data if variable.dtype.kind in "biuf" else variable.values
    return xr.Variable(
        variable.dims,
        data.astype(object) if data.dtype.kind == "T" else data,
        _attributes(variable.attrs),
        encoding,
    )


def portable(dataset: xr.Dataset) -> xr.Dataset:
    """Nested attributes become JSON text, and times are counted in the coarsest unit that is exact."""
    data, coords = (
        {name: _variable(dataset.variables[name]) for name in names} for names in (dataset, dataset.coords)
    )
    return xr.Dataset(data, coords, _attributes(dataset.attrs))
