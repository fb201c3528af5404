"""The variables of a result, and how an input's dimensions and coordinates become theirs."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import numpy as np
import xarray as xr

from ormf.pipeline.sources import Layout
from ormf.pipeline.sources.fields import as_text
from ormf.pipeline.store import checksums
from ormf.pipeline.store.arrays import FAST, Codec, array_metadata
from ormf.pipeline.store.record import Record

FEATURES = "*features"
"""Stands for all of the input's feature dimensions."""

_NARROW_CHUNK = 2**14  # rows, for variables with a few values in each
_NARROW_CHUNK_BYTES = 2**20
_NARROW_VALUES = 2**12
_DICTIONARY_CHUNK = 2**21
_NOT_A_FOLDER = re.compile(r"|\..*|__.*|(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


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
    codec: Codec = FAST
    earlier: Any = 0
    """What the rows that were stored before it, or before one of its own dimensions grew, have in it."""
    latest: str | None = None
    """For a variable along `version`, a name under which its last version is stored too."""
    on_demand: bool = False
    """Whether it is stored only once some sample has a value in it. Until then, and where none has, it is NaN."""


USUAL_VARIABLES = {
    "dictionary_history": Variable(
        "version", ("atom", FEATURES), "float32", "every version of the dictionary", latest="dictionary"
    ),
    "dictionary_version": Variable("sample", (), "int32", "the version that each sample was encoded with"),
    "codes": Variable("sample", ("atom",), "float32", "how much of each atom is in each sample", True),
    "outliers": Variable(
        "sample", (FEATURES,), "float32", "the residual where it is an outlier, else 0", True
    ),
    "outlier_score": Variable("sample", (), "float32", "how improbable the sample is; about 1 if ordinary"),
    checksums.NAME: Variable("sample", (), "uint32", "a checksum of the sample as it was read; 0 if unknown"),
    "learned_samples": Variable("minibatch", (), "int64", "samples learned after each minibatch"),
    "loss": Variable("minibatch", (), "float32", "mean loss of an entry, in squared noise levels"),
    "outlier_share": Variable("minibatch", (), "float32", "share of entries that were rejected"),
    "dictionary_change": Variable("minibatch", (), "float32", "how far the atoms moved"),
}
_RESERVED = {*USUAL_VARIABLES, "atom", "version", "minibatch", "dictionary", "low_rank", "state", "zarr.json"}
_RESERVED |= {"fills", "fill_error"}


class Schema:
    def __init__(self, layout: Layout, record: Record, extra: Mapping[str, Variable | None]) -> None:
        self.layout, self.record, self.plan = layout, record, record.plan
        self.choose(extra)

    def choose(self, extra: Mapping[str, Variable | None]) -> None:
        """The job's variables: more of them, others in place of the usual ones, or None to leave one out."""
        named = {name: each for name, each in {**USUAL_VARIABLES, **extra}.items() if each}
        self.unused = {
            name: each for name, each in named.items() if each.on_demand and name not in self.record.arrays
        }
        self.variables = {name: each for name, each in named.items() if name not in self.unused}

    def stored_name(self, given: str) -> str:
        """The name of an input's dimension or coordinate, unless it is taken or cannot name a folder.

        Many disks take names that differ in case, in the spelling of an accent, or by a last dot, for one.
        """
        names = self.record.names
        if given not in names:
            own = [
                (name, each.latest or "", *(dim[0] for dim in each.dims if isinstance(dim, tuple)))
                for name, each in self.variables.items()
            ]
            taken = {folded(name) for name in chain(_RESERVED, names.values(), *own)}
            name = re.sub(r'[/\\:*?"<>|\s]', "_", given)
            dims = (each.get("dimension_names", ()) for each in self.record.arrays.values())
            # Format 1 has no list of names, and avoided fewer.
            is_stored = name in {*self.record.arrays, *chain(*dims)} - set(
                chain(_RESERVED, names.values(), *own)
            )
            while not is_stored and (folded(name) in taken or _NOT_A_FOLDER.fullmatch(name)):
                name = f"input_{name}"
            names[given] = name
        return names[given]

    def _feature_chunks(self) -> dict[str, int]:
        chunks, wanted = dict(self.layout.features), self.plan.chunk_features
        history = self.record.arrays.get("dictionary_history")
        if history and history["dimension_names"][2:] == list(map(self.stored_name, chunks)):
            return dict(zip(chunks, history["chunk_grid"]["configuration"]["chunk_shape"][2:], strict=True))
        for first in list(chunks)[:1]:
            most = max(wanted * chunks[first] // self.layout.n_features, 1)
            chunks[first] = math.ceil(chunks[first] / math.ceil(chunks[first] / most))  # of even size
        return chunks

    @property
    def chunk_features(self) -> int:
        """The features in one chunk, which is the finest division of them among writers."""
        return math.prod(self._feature_chunks().values())

    def feature_axis(self, name: str) -> int | None:
        variable = self.variables[name]
        leading = len(self.layout.samples) if variable.along == "sample" else 1
        return leading + variable.dims.index(FEATURES) if FEATURES in variable.dims else None

    def is_wide(self, name: str) -> bool:
        dims = self.variables[name].dims
        is_large = math.prod(dim[1] for dim in dims if isinstance(dim, tuple)) > _NARROW_VALUES
        return is_large or any(dim == FEATURES or dim in self.layout.features for dim in dims)

    def metadata(self, name: str, rank: int) -> dict[str, Any]:
        """Of a variable that has no rows yet."""
        variable, layout, is_wide = self.variables[name], self.layout, self.is_wide(name)
        feature_chunks = self._feature_chunks()
        axes: list[tuple[str, int, int]] = []
        for dim in variable.dims:
            if isinstance(dim, tuple):
                axes.append((*dim, dim[1]))
            elif dim == "atom":
                room = max(1 << (rank - 1).bit_length(), 4)  # for the rank to grow into
                axes.append(
                    (dim, rank, min(room, _DICTIONARY_CHUNK // self.chunk_features) if is_wide else room)
                )
            else:
                names = list(layout.features) if dim == FEATURES else [dim]
                axes += [
                    (self.stored_name(each), layout.features[each], feature_chunks[each]) for each in names
                ]
        itemsize = 8 if variable.dtype == "string" else np.dtype(variable.dtype).itemsize
        row_bytes = math.prod(max(chunk, 1) for _, _, chunk in axes) * itemsize
        narrow = min(_NARROW_CHUNK, _NARROW_CHUNK_BYTES // row_bytes)
        if variable.along == "sample":
            rows = self.plan.chunk_samples if is_wide else narrow
            inner = [(self.stored_name(dim), size, size) for dim, size in list(layout.samples.items())[1:]]
            axes = [(self.stored_name(layout.sample_dim), 0, rows // layout.line), *inner, *axes]
        else:
            axes = [(variable.along, 0, 1 if is_wide or variable.latest else narrow // 4), *axes]
        attrs: dict[str, Any] = {"long_name": variable.description}
        if variable.in_units and " since " not in str(layout.attrs.get("units", " since ")):
            attrs["units"] = layout.attrs["units"]
        dims, shape, chunks = zip(*axes, strict=True)
        return array_metadata(dims, shape, chunks, variable.dtype, attrs, variable.codec)

    def coordinate(
        self, variable: xr.Variable, like: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Values to store and their metadata. `like` is the metadata of earlier rows of the same coordinate."""
        if self.layout.sample_dim in variable.dims:
            variable = variable.transpose(self.layout.sample_dim, ...)
        values, attrs = encode_labels(variable, like["attributes"] if like else {})
        dtype = "string" if values.dtype == object else values.dtype.name
        chunks = list(values.shape)
        if chunks:
            chunks[0] = max(_NARROW_CHUNK // max(math.prod(chunks[1:]), 1), 1)
            if variable.dims[0] != self.layout.sample_dim:
                chunks[0] = min(16 * chunks[0], values.shape[0])
        dims = tuple(self.stored_name(str(dim)) for dim in variable.dims)
        return values, array_metadata(dims, values.shape, tuple(chunks), dtype, attrs)


def folded(name: str) -> str:
    """The same for any two names that some disk takes for one."""
    return unicodedata.normalize("NFC", name).casefold().rstrip(".")


def encode_labels(variable: xr.Variable, earlier: dict[str, Any]) -> tuple[np.ndarray, dict[str, Any]]:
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
        unit = "nanoseconds" if fits and not earlier.get("units", "").startswith("micro") else "microseconds"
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
    return as_text(values), attrs
