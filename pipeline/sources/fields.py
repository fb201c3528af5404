"""Stored arrays with their names and attributes. xarray applies the CF conventions to them."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import dask
import numpy as np
import xarray as xr
from xarray.core import indexing

from ormf.errors import OrmfError
from ormf.pipeline.sources.boxes import Box
from ormf.pipeline.sources.views import View

_GAP_ATTRS = ("_FillValue", "missing_value")
_PACKING_ATTRS = {"scale_factor": 1, "add_offset": 0}
_STORAGE_ATTRS = {*_GAP_ATTRS, *_PACKING_ATTRS, "coordinates", "bounds", "grid_mapping"}
_LONGEST_ATTR = 2000  # characters; some instruments keep whole documents in attributes
_LONGEST_COORDINATE = 1 << 28


@dataclass
class Field:
    """Anything that has `shape` and `dtype` and gives an array for a tuple of slices."""

    array: Any
    dims: tuple[str, ...] | None = None
    attrs: dict[str, Any] = field(default_factory=dict)
    chunks: tuple[int, ...] | None = None
    """The shape of the blocks that are decoded whole, if there are any."""
    order: str | None = None
    """C or F: how the values lie in their file, if they are in one and not in chunks."""
    read_into: Callable[[Box, np.ndarray], object] | None = None
    """Where the library can put a selection straight into an array, which spares a copy."""
    coords: dict[str, Field] = field(default_factory=dict)
    """The coordinates that the format attaches to the array."""
    fill: Any = None
    """What the array reads as where it was made longer and not yet written."""
    held_bytes: int = 0
    """Memory that the array's library keeps."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.array.dtype)


class _Lazy(xr.backends.BackendArray):
    def __init__(self, array: Any) -> None:
        self.array, self.shape, self.dtype = array, tuple(array.shape), np.dtype(array.dtype)

    def __getitem__(self, key: Any) -> Any:
        support = indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, support, self.array.__getitem__)


def decoded(stored: Field) -> Any:
    """The array unpacked and with NaN for its gaps, lazily. It is `stored.array` itself if nothing applies."""
    attrs: dict[str, Any] = {
        name: np.float64(np.ravel(stored.attrs.get(name, neutral))[0])
        for name, neutral in _PACKING_ATTRS.items()
    }
    attrs = {} if attrs == _PACKING_ATTRS else attrs
    gaps = np.array(gap_values(stored.attrs, stored.dtype), stored.dtype.newbyteorder("="))
    if (
        stored.dtype.kind == "i"
        and str(described({"is": stored.attrs.get("_Unsigned")})["is"]).lower() == "true"
    ):
        attrs["_Unsigned"], gaps = "true", gaps.view(f"u{gaps.itemsize}")
    if len(gaps):
        attrs["missing_value"] = gaps
    if not attrs:
        return stored.array
    is_dask = dask.is_dask_collection(stored.array)
    data = stored.array if is_dask else indexing.LazilyIndexedArray(_Lazy(stored.array))
    encoded = xr.Variable([f"axis {n}" for n in range(len(stored.shape))], data, attrs)
    with warnings.catch_warnings(action="ignore"):  # that there are several marks of a gap
        variable = xr.decode_cf(xr.Dataset({"values": encoded})).variables["values"]
    return (
        variable.data if is_dask else View(variable.shape, variable.dtype, lambda box: variable[box].values)
    )


def gap_values(attrs: Mapping[str, Any], dtype: np.dtype[Any]) -> list[Any]:
    """The stored values that stand for a gap, apart from NaN. Files often declare them in another type."""
    gaps = []
    for declared in (value for name in _GAP_ATTRS for value in np.ravel(attrs.get(name, []))):
        try:
            number = declared if isinstance(declared, np.number) else np.float64(declared)
        except (TypeError, ValueError):
            continue
        with np.errstate(over="ignore", invalid="ignore"):
            cast = number.astype(dtype)
        wrapped = "_Unsigned" in attrs and number.dtype.kind in "iu"
        if not np.isnan(number) and (dtype.kind == "f" or cast == number or wrapped):
            gaps.append(cast)
    return gaps


def described(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that still hold once values are decoded, as JSON values."""
    kept = {}
    for name, value in attrs.items():
        if str(name).startswith("_") or name in _STORAGE_ATTRS:
            continue
        plain = np.squeeze(value).tolist() if isinstance(value, np.ndarray | np.generic) else value
        plain = plain.decode(errors="replace") if isinstance(plain, bytes) else plain
        try:
            text = json.dumps(plain, allow_nan=False)
        except (TypeError, ValueError):
            continue
        if len(text) <= _LONGEST_ATTR:
            kept[str(name)] = json.loads(text)
    return kept


def holds_dates(stored: Field) -> bool:
    return stored.dtype.kind == "M" or " since " in str(stored.attrs.get("units"))


def coordinate(stored: Field, steps: Mapping[str, slice]) -> xr.Variable:
    """A coordinate in memory, cut to `steps`. Dates that NumPy cannot hold stay numbers with units."""
    dims, attrs = stored.dims or (), described(stored.attrs)
    if not steps and math.prod(stored.shape) > _LONGEST_COORDINATE:
        raise OrmfError(
            f"The input has {math.prod(stored.shape):,} labels along {dims[0]}; give a part of it"
        )
    is_plain = stored.dtype.kind not in "fiu" or not (
        stored.dtype.kind == "f" or "scale_factor" in stored.attrs
    )
    array = stored.array if is_plain else decoded(stored)
    values = np.asarray(array[tuple(steps.get(dim, slice(None)) for dim in dims)])
    if values.dtype.kind in "OST":
        return xr.Variable(dims, as_text(values), attrs)
    if values.dtype.kind in "fiu" and values.size and holds_dates(stored):
        first = np.nan_to_num(np.asarray(array[tuple(slice(0, 1) for _ in dims)])).item()
        if (dates := _dates(values, math.floor(first), attrs)) is not None:
            return xr.Variable(
                dims, dates, {k: v for k, v in attrs.items() if k not in ("units", "calendar")}
            )
    return xr.Variable(dims, values, attrs)


def _dates(counts: np.ndarray, first: int, attrs: dict[str, Any]) -> np.ndarray | None:
    """Only the `first` count decides the type, so that every part of a coordinate has the same one."""
    coder = xr.coders.CFDatetimeCoder(use_cftime=False, time_unit="us")
    try:
        with warnings.catch_warnings(action="ignore"):
            start, second = coder.decode(xr.Variable("time", [first, first + 1], attrs)).values
    except (ValueError, OverflowError):
        return None
    step = np.timedelta64(second - start)
    steps = (counts.astype(np.float64 if counts.dtype.kind == "f" else np.int64) - first) * step.astype(
        np.int64
    )
    return start + np.round(steps).astype(step.dtype)


def as_text(values: np.ndarray) -> np.ndarray:
    texts = [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values.ravel().tolist()]
    return np.array(texts, dtype=str).reshape(values.shape)


def default_dims(ndim: int) -> tuple[str, ...]:
    return ("sample", "feature") if ndim == 2 else ("sample", *(f"dim_{i}" for i in range(1, ndim)))


def sample_axes(dims: Sequence[str], asked: Sequence[str], label: str) -> list[int]:
    """The axes that `--sample-dim` names: by default `time` where there is one, else the first."""
    folded = [dim.lower() for dim in dims]
    axes = []
    for name in asked:
        if name in dims:
            axes.append(dims.index(name))
        elif name.lower() in folded:
            axes.append(folded.index(name.lower()))
        elif name.removeprefix("-").isdecimal() and -len(dims) <= int(name) < len(dims):
            axes.append(int(name) % len(dims))
        else:
            known = f"{', '.join(dims)}, or an axis from 0 to {len(dims) - 1}"
            raise OrmfError(f"{label} has no dimension {name!r}; --sample-dim takes {known}")
    if len(set(axes)) < len(axes):
        raise OrmfError(f"--sample-dim names one dimension of {label} twice; give each once")
    if max(len(axes), 1) >= len(dims):
        raise OrmfError(f"{label} has no dimension left for features; it needs one besides its samples'")
    return axes or [folded.index("time") if "time" in folded else 0]


def require_first_axis(dims: Sequence[str], asked: Sequence[str], label: str) -> None:
    """Refuse another `--sample-dim` for a format that can only be read along its first."""
    if asked and [name.lower() for name in asked] != ["time"] and sample_axes(dims, asked, label) != [0]:
        raise OrmfError(f"{label} can only be read one {dims[0]} at a time; leave out --sample-dim")


def refuse_var(var: str | None, label: str) -> None:
    if var is not None:
        raise OrmfError(f"{label} holds one array, and no variable {var!r}; leave out --var")
