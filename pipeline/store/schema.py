"""The variables of a result, and how an input's dimensions and coordinates become theirs."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import xarray as xr

from ormf.pipeline.engine.plan import Plan
from ormf.pipeline.sources import Layout
from ormf.pipeline.store.arrays import array_metadata

FEATURES = "*features"
"""Stands for all of the input's feature dimensions."""

_NARROW_CHUNK = 2**14  # rows, for variables with a few values in each
_DICTIONARY_CHUNK = 2**21


@dataclass(frozen=True)
class Variable:
    along: Literal["sample", "version", "minibatch"]
    """The dimension along which it grows."""
    dims: tuple[str | tuple[str, int], ...]
    """The others: `FEATURES`, one feature dimension's name, "atom", or a new name with its size."""
    dtype: str
    description: str
    in_units: bool = False
    """Whether it has the input's units."""


USUAL_VARIABLES = {
    "dictionary_history": Variable(
        "version", ("atom", FEATURES), "float32", "every version of the dictionary"
    ),
    "dictionary_version": Variable("sample", (), "int32", "the version that each sample was encoded with"),
    "codes": Variable("sample", ("atom",), "float32", "how much of each atom is in each sample", True),
    "outliers": Variable(
        "sample", (FEATURES,), "float32", "the residual where it is an outlier, else 0", True
    ),
    "outlier_score": Variable("sample", (), "float32", "root mean square residual, in noise levels"),
    "learned_samples": Variable("minibatch", (), "int64", "samples learned after each minibatch"),
    "loss": Variable("minibatch", (), "float32", "mean loss of an entry, in squared noise levels"),
    "outlier_share": Variable("minibatch", (), "float32", "share of entries that were rejected"),
    "dictionary_change": Variable("minibatch", (), "float32", "how far the atoms moved"),
}
_RESERVED = {*USUAL_VARIABLES, "atom", "version", "minibatch", "dictionary", "low_rank", "state"}


class Schema:
    def __init__(self, layout: Layout, plan: Plan, extra: dict[str, Variable]) -> None:
        self.layout, self.plan, self.variables = layout, plan, USUAL_VARIABLES | extra
        own_dims = {dim[0] for each in extra.values() for dim in each.dims if isinstance(dim, tuple)}
        self._reserved = _RESERVED | extra.keys() | own_dims

    def stored_name(self, name: str) -> str:
        """The name of an input's dimension or coordinate, unless it is taken or cannot name a folder."""
        name = "".join(
            "_" if character in '/\\:*?"<>|' or character.isspace() else character for character in name
        )
        return (
            f"input_{name}" if name in self._reserved or name[:1] in ("", ".") or name[:2] == "__" else name
        )

    def _feature_chunks(self, wanted: int) -> dict[str, int]:
        chunks = dict(self.layout.features)
        for first in list(chunks)[:1]:
            most = max(wanted * chunks[first] // self.layout.n_features, 1)
            chunks[first] = math.ceil(chunks[first] / math.ceil(chunks[first] / most))  # of even size
        return chunks

    @property
    def chunk_features(self) -> int:
        """The features in one chunk, which is the finest division of them among writers."""
        return math.prod(self._feature_chunks(self.plan.chunk_features).values())

    def feature_axis(self, name: str) -> int | None:
        variable = self.variables[name]
        leading = len(self.layout.samples) if variable.along == "sample" else 1
        return leading + variable.dims.index(FEATURES) if FEATURES in variable.dims else None

    def is_wide(self, name: str) -> bool:
        return any(dim == FEATURES or dim in self.layout.features for dim in self.variables[name].dims)

    def metadata(self, name: str, rank: int) -> dict[str, Any]:
        """Of a variable that has no rows yet."""
        variable, layout = self.variables[name], self.layout
        feature_chunks = self._feature_chunks(self.plan.chunk_features)
        axes: list[tuple[str, int, int]] = []
        if variable.along == "sample":
            rows = self.plan.chunk_samples if self.is_wide(name) else _NARROW_CHUNK
            axes.append((self.stored_name(layout.sample_dim), 0, rows // layout.line))
            axes += [(self.stored_name(dim), size, size) for dim, size in list(layout.samples.items())[1:]]
        else:
            axes.append((variable.along, 0, 1 if self.is_wide(name) else _NARROW_CHUNK // 4))
        for dim in variable.dims:
            if isinstance(dim, tuple):
                axes.append((*dim, dim[1]))
            elif dim == "atom":
                most = _DICTIONARY_CHUNK // self.chunk_features if self.is_wide(name) else rank
                axes.append((dim, rank, min(rank, max(most, 1))))
            else:
                names = list(layout.features) if dim == FEATURES else [dim]
                axes += [
                    (self.stored_name(each), layout.features[each], feature_chunks[each]) for each in names
                ]
        attrs: dict[str, Any] = {"long_name": variable.description}
        if variable.in_units and " since " not in str(layout.attrs.get("units", " since ")):
            attrs["units"] = layout.attrs["units"]
        dims, shape, chunks = zip(*axes, strict=True)
        return array_metadata(dims, shape, chunks, variable.dtype, attrs)

    def coordinate(
        self, variable: xr.Variable, like: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Values to store and their metadata. `like` is the metadata of earlier rows of the same coordinate."""
        if self.layout.sample_dim in variable.dims:
            variable = variable.transpose(self.layout.sample_dim, ...)
        values, attrs = _encode(variable, like["attributes"] if like else {})
        dtype = "string" if values.dtype == object else values.dtype.name
        chunks = list(values.shape)
        if chunks:
            chunks[0] = max(_NARROW_CHUNK // max(math.prod(chunks[1:]), 1), 1)
            if variable.dims[0] != self.layout.sample_dim:
                chunks[0] = min(16 * chunks[0], values.shape[0])
        dims = tuple(self.stored_name(str(dim)) for dim in variable.dims)
        return values, array_metadata(dims, values.shape, tuple(chunks), dtype, attrs)


def _encode(variable: xr.Variable, earlier: dict[str, Any]) -> tuple[np.ndarray, dict[str, Any]]:
    """Times are whole counts of a fine unit since a fixed day, so that they stay exact whatever is appended."""
    values = np.asarray(variable.values)
    kept = {
        key: value
        for key, value in variable.attrs.items()
        if key not in ("bounds", "_FillValue", "coordinates")
    }
    attrs = json.loads(json.dumps(kept, default=lambda value: np.asarray(value).tolist()), parse_constant=str)
    if values.dtype.kind == "M":
        years = values[~np.isnat(values)].astype("M8[Y]").astype(np.int64) + 1970
        fits = bool(((years > 1700) & (years < 2250)).all())
        unit = earlier.get("units", "nanoseconds" if fits else "microseconds").split()[0]
        counts = values.astype("M8[ns]" if unit == "nanoseconds" else "M8[us]").astype(np.int64)
        return counts, attrs | {"units": f"{unit} since 1970-01-01", "calendar": "proleptic_gregorian"}
    if values.dtype.kind == "m":
        return values.astype("m8[ns]").astype(np.int64), attrs | {
            "units": "nanoseconds",
            "dtype": "timedelta64[ns]",
        }
    if values.dtype.kind in "biuf":
        return values.astype(values.dtype.newbyteorder("=")), attrs
    if calendar := values.size and getattr(values.flat[0], "calendar", None):
        import cftime

        units = "microseconds since 1970-01-01"
        counts = np.asarray(cftime.date2num(values, units, calendar), np.int64)
        return counts, attrs | {"units": units, "calendar": calendar}
    return values.astype(str).astype(object), attrs
