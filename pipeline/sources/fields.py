"""Stored arrays with their names and attributes, and what the CF conventions say that they mean."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from ormf.errors import OrmfError

_GAP_ATTRS = ("_FillValue", "missing_value")
_STORAGE_ATTRS = {*_GAP_ATTRS, "scale_factor", "add_offset", "coordinates", "bounds", "grid_mapping"}
_LONGEST_ATTR = 2000  # characters; some instruments keep whole documents in attributes
_MOST_LISTED = 20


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
    read_into: Callable[[tuple[slice, ...], np.ndarray], object] | None = None
    """Where the library can put a selection straight into an array, which spares a copy."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)


class Decoder:
    """Turns stored numbers into the values that `Source.read` returns."""

    def __init__(self, stored: Field, label: str) -> None:
        dtype = np.dtype(stored.array.dtype)
        if dtype.kind not in "biuf":
            kind = {"c": "complex numbers", "M": "dates", "m": "durations"}.get(dtype.kind, "text or records")
            raise OrmfError(f"{label} holds {kind}; ormf needs real numbers")
        attrs = stored.attrs
        self._gaps = gap_values(attrs, dtype)
        self._scale = float(np.ravel(attrs.get("scale_factor", 1))[0])
        self._offset = float(np.ravel(attrs.get("add_offset", 0))[0])
        self._unsigned = dtype.kind == "i" and str(attrs.get("_Unsigned")).lower() == "true"
        self._packed = (self._scale, self._offset) != (1, 0)
        masked = np.ma.isMaskedArray(getattr(stored.array, "_meta", stored.array))
        small = (dtype.kind == "u" or self._unsigned) and dtype.itemsize <= 2
        plain = small and not (self._gaps or self._packed or masked)
        self.dtype = np.dtype(f"u{dtype.itemsize}" if plain else "float32")
        self.scratch = 8 * self._packed + bool(self._gaps)
        """Bytes of working memory for each value."""
        self.changes_nothing = dtype == self.dtype and not self.scratch

    def __call__(self, raw: np.ndarray, out: np.ndarray) -> None:
        stored = values = np.ma.getdata(raw)
        if self._unsigned:
            values = values.view(values.dtype.str.replace("i", "u"))
        if self._packed:
            values = np.multiply(values, self._scale, dtype=np.float64)
            values += self._offset
        with np.errstate(over="ignore"):
            out[...] = values
        for gap in self._gaps:
            out[stored == gap] = np.nan
        if np.ma.is_masked(raw):
            out[np.ma.getmaskarray(raw)] = np.nan


def gap_values(attrs: Mapping[str, Any], dtype: np.dtype[Any]) -> list[Any]:
    """The stored values that stand for a gap, apart from NaN."""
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
        plain = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        plain = plain.decode(errors="replace") if isinstance(plain, bytes) else plain
        try:
            text = json.dumps(plain, allow_nan=False)
        except (TypeError, ValueError):
            continue
        if len(text) <= _LONGEST_ATTR:
            kept[str(name)] = json.loads(text)
    return kept


def coordinate(stored: Field, steps: Mapping[str, slice]) -> xr.Variable:
    """A coordinate in memory, cut to `steps`. Times that NumPy cannot hold stay numbers with units."""
    dims = stored.dims or ()
    values = np.asarray(stored.array[tuple(steps.get(dim, slice(None)) for dim in dims)])
    attrs = described(stored.attrs)
    if values.dtype.kind in "OST":
        return xr.Variable(dims, as_text(values), attrs)
    packing = {name: stored.attrs[name] for name in ("scale_factor", "add_offset") if name in stored.attrs}
    if values.dtype.kind == "f" and (gaps := gap_values(stored.attrs, values.dtype)):
        values = np.where(np.isin(values, gaps), np.nan, values)
    variable = xr.Variable(dims, values, attrs | packing)
    if not packing and " since " not in str(attrs.get("units")):
        return variable
    dataset = xr.Dataset({"values": variable})
    try:
        dates = xr.coders.CFDatetimeCoder(use_cftime=False)
        decoded = xr.decode_cf(dataset, decode_times=dates, decode_timedelta=False).load()
    except (ValueError, OverflowError):
        decoded = xr.decode_cf(dataset, decode_times=False, decode_timedelta=False)
    return xr.Variable(dims, decoded["values"].values, decoded["values"].attrs)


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


def choose(shapes: Mapping[str, Sequence[int]], likely: Iterable[str], var: str | None, label: str) -> str:
    """The variable that `--var` names, or else the only likely one."""
    likely = list(likely)
    if var is not None:
        name = var.strip("/")
        alike = [other for other in shapes if other.lower() == name.lower()]
        if name in shapes or len(alike) == 1:
            return name if name in shapes else alike[0]
    elif len(likely) == 1:
        return likely[0]
    if not likely and (var is None or not shapes):
        raise OrmfError(f"{label} holds no numeric array with two or more dimensions; give another input")
    names = likely or list(shapes)
    listed = ", ".join(f"{name} ({' × '.join(map(str, shapes[name]))})" for name in names[:_MOST_LISTED])
    listed += f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    problem = "holds several variables" if var is None else f"has no variable {var!r}"
    raise OrmfError(f"{label} {problem}; choose with --var from {listed}")


def choose_field(fields: Mapping[str, Field], var: str | None, label: str) -> tuple[str, dict[str, Field]]:
    """The variable to read from a file of several, and its coordinates."""
    helpers = {
        _beside(name, helper)
        for name, stored in fields.items()
        for attr in ("coordinates", "bounds", "climatology")
        for helper in _named(stored, attr)
    }
    likely = [
        name
        for name, stored in fields.items()
        if sum(size != 1 for size in stored.shape) >= 2 or (len(stored.shape) >= 2 and len(fields) == 1)
        if np.dtype(stored.array.dtype).kind in "biufc" and name not in helpers
        if not name.endswith(("_bnds", "_bounds"))
    ]
    if not likely:
        likely = [name for name, stored in fields.items() if len(stored.shape) >= 2 and name not in helpers]
    name = choose({name: stored.shape for name, stored in fields.items()}, likely, var, label)
    dims = fields[name].dims or ()
    coords = {}
    for other in (*dims, *_named(fields[name], "coordinates")):
        found = fields.get(_beside(name, other), fields.get(other))
        if found is None or found is fields[name] or found.dims is None:
            continue
        if set(found.dims) <= set(dims):
            coords[other] = found
    return name, coords


def _named(stored: Field, attr: str) -> list[str]:
    return str(described({"names": stored.attrs.get(attr, "")}).get("names", "")).split()


def _beside(name: str, other: str) -> str:
    group, slash, _ = name.rpartition("/")
    return group + slash + other
