"""Stored arrays with their names and attributes, and their coordinates as xarray's variables."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import xarray as xr

from ormf.errors import OrmfError
from ormf.pipeline.sources.boxes import Box
from ormf.pipeline.sources.packing import PACKING_ATTRS, Packing

LINKS = ("bounds", "climatology", "grid_mapping")
"""The attributes that name the variables which say where and when the values are."""
_STORAGE_ATTRS = {*PACKING_ATTRS, "coordinates", "bounds", "grid_mapping"}
_LONGEST_ATTR = 2000  # characters; some instruments keep whole documents in attributes
_PROJECTION_ATTRS = ("crs_wkt", "spatial_ref")  # which are kept at any length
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
        if len(text) <= _LONGEST_ATTR or name in _PROJECTION_ATTRS:
            kept[str(name)] = json.loads(text)
    return kept


def text_of(attrs: Mapping[str, Any], name: str) -> str:
    return str(described({"text": attrs.get(name, "")}).get("text", ""))


def encoding_of(stored: Field) -> dict[str, Any]:
    """What `described` and `coordinate` leave out, and a copy of the file needs again."""
    names = (*LINKS, *(("units", "calendar") if holds_dates(stored) else ()))
    encoding: dict[str, Any] = {name: text for name in names if (text := text_of(stored.attrs, name))}
    return encoding | ({"dtype": stored.dtype.newbyteorder("=")} if "units" in encoding else {})


def holds_dates(stored: Field) -> bool:
    return stored.dtype.kind == "M" or " since " in str(stored.attrs.get("units"))


def coordinate(stored: Field, steps: Mapping[str, slice]) -> xr.Variable:
    """A coordinate in memory, cut to `steps`. Dates that NumPy cannot hold stay numbers with units."""
    dims, attrs = stored.dims or (), described(stored.attrs)
    if not steps and math.prod(stored.shape) > _LONGEST_COORDINATE:
        raise OrmfError(
            f"The input has {math.prod(stored.shape):,} labels along {dims[0]}; give a part of it"
        )
    values = _labels(stored, tuple(steps.get(dim, slice(None)) for dim in dims))
    if values.dtype.kind in "OST":
        return xr.Variable(dims, as_text(values), attrs)
    if values.dtype.kind in "fiu" and values.size and holds_dates(stored):
        first = np.nan_to_num(_labels(stored, tuple(slice(0, 1) for _ in dims))).item()
        if (dates := _dates(values, math.floor(first), attrs)) is not None:
            return xr.Variable(
                dims, dates, {k: v for k, v in attrs.items() if k not in ("units", "calendar")}
            )
    return xr.Variable(dims, values, attrs)


def _labels(stored: Field, box: Box) -> np.ndarray:
    """Whole numbers stay whole unless they are scaled. Longitudes often break the range that they declare."""
    numbers = np.asarray(stored.array[box])
    if numbers.dtype.kind not in "fiu":
        return numbers
    packing = replace(Packing.of(stored.dtype, stored.attrs), low=-math.inf, high=math.inf)
    if packing.is_plain or not (packing.is_scaled or numbers.dtype.kind == "f"):
        return numbers
    packing.unpack(numbers, values := np.empty(numbers.shape, "f8" if packing.is_scaled else packing.dtype))
    return values


@lru_cache(maxsize=1024)
def _start_and_step(first: int, units: str, calendar: str) -> tuple[np.datetime64, np.timedelta64] | None:
    coder, attrs = (
        xr.coders.CFDatetimeCoder(use_cftime=False, time_unit="us"),
        {"units": units, "calendar": calendar},
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            start, second = coder.decode(xr.Variable("time", [first, first + 1], attrs)).values
    except (ValueError, OverflowError):
        return None
    return start, np.timedelta64(second - start)


def _dates(counts: np.ndarray, first: int, attrs: dict[str, Any]) -> np.ndarray | None:
    """Only the `first` count decides the type, so that every part of a coordinate has the same one."""
    if not (found := _start_and_step(first, str(attrs.get("units")), str(attrs.get("calendar", "standard")))):
        return None
    start, step = found
    steps = (counts.astype(np.float64 if counts.dtype.kind == "f" else np.int64) - first) * step.astype(
        np.int64
    )
    return start + np.round(steps).astype(step.dtype)


def as_text(values: np.ndarray) -> np.ndarray:
    """As objects, since an array of strings is as wide in every cell as in its longest."""
    texts = [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values.ravel().tolist()]
    return np.array(texts, dtype=object).reshape(values.shape)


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
