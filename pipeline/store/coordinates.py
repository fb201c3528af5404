"""The input's labels, as the store's coordinates."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from ormf.errors import OrmfError
from ormf.pipeline.sources.fields import as_text
from ormf.pipeline.sources.times import in_units_of
from ormf.pipeline.store.arrays import Slot, StoredArray, array_metadata
from ormf.pipeline.store.places import Place
from ormf.pipeline.store.record import Record
from ormf.pipeline.store.schema import Schema

_NO_TIME = np.iinfo(np.int64).min
_TIME_TYPES = {
    "nanoseconds since 1970-01-01": "M8[ns]",
    "microseconds since 1970-01-01": "M8[us]",
    "nanoseconds": "m8[ns]",
}


def _no_label(array: StoredArray) -> Any:
    is_time = array.metadata["attributes"].keys() & {"calendar", "dtype"}
    return {"O": "", "f": np.nan}.get(array.dtype.kind, _NO_TIME if is_time else 0)


def _in_stored_units(variable: xr.Variable, metadata: dict[str, Any]) -> xr.Variable:
    """Each file may count the dates of a model calendar from a day of its own."""
    if variable.dtype.kind not in "iuf" or variable.attrs.get("units") == metadata["attributes"].get("units"):
        return variable
    return in_units_of(variable, xr.Variable((), 0.0, metadata["attributes"]))


def decoded(values: np.ndarray, metadata: dict[str, Any]) -> xr.Variable:
    """Some values of a stored coordinate, with its dates and durations as NumPy's."""
    attrs = metadata["attributes"]
    dtype = _TIME_TYPES.get(attrs.get("units"), "") if values.dtype == np.int64 else ""
    is_time = dtype and (attrs.get("calendar") == "proleptic_gregorian" or "dtype" in attrs)
    return xr.Variable("step", values.view(dtype)) if is_time else xr.Variable("step", values, attrs)


def _reconciled(
    old: StoredArray, values: np.ndarray, metadata: dict[str, Any], given: str
) -> tuple[StoredArray, np.ndarray]:
    """A coordinate and its next values, in one type.

    Whole numbers may be followed by fractions, numbers by text, and times by ones too distant for nanoseconds.
    """
    units = [
        str(each["attributes"].get("units")).replace("nano", "micro") for each in (old.metadata, metadata)
    ]
    if units[0] != units[1]:
        raise OrmfError(f"The units of {given} have changed since the last run; give --overwrite.")
    is_coarser = old.metadata["attributes"].get("units") != metadata["attributes"].get("units")
    wider = np.result_type(old.dtype, values.dtype)

    def convert(rows: np.ndarray) -> np.ndarray:
        return as_text(rows) if wider.kind == "O" else rows.astype(wider)

    if wider == old.dtype and not is_coarser:
        return old, convert(values)
    rows, dims = convert(old.read(0, old.shape[0])), tuple(old.metadata["dimension_names"])
    dtype = "string" if wider.kind == "O" else wider.name
    fresh = array_metadata(dims, old.shape, old.chunks, dtype, metadata["attributes"])
    new = replace(old, metadata=fresh | {"chunk_key_encoding": old.metadata["chunk_key_encoding"]})
    new = new.with_other_keys()
    Slot(new, 0).write(np.where(rows == _NO_TIME, rows, rows // 1000) if is_coarser else rows)
    return new, convert(values)


@dataclass(frozen=True)
class Coordinates:
    place: Place
    record: Record
    schema: Schema

    def array(self, name: str) -> StoredArray:
        return self.record.array(self.place, name)

    def write_fixed(self) -> None:
        """Those that do not run along the samples."""
        for given, variable in self.schema.layout.coords.items():
            values, metadata = self.schema.coordinate(variable)
            array = StoredArray(self.place, self.schema.stored_name(given), metadata)
            array.write(values, (0,) * values.ndim)
            self._add_coordinate(array)

    def add_features(self, start: int) -> None:
        layout = self.schema.layout
        ((dim, stop),) = layout.features.items()
        labels = {name: each[start:] for name, each in layout.coords.items() if each.dims == (dim,)}
        self.append(dim, start, stop, labels)

    def shift(self, given: str, shifts: list[tuple[int, int, float]]) -> None:
        """Add to ranges of a coordinate."""
        array = self.array(self.schema.stored_name(given))
        values = array.read(0, array.shape[0])
        for start, stop, amount in shifts:
            values[start:stop] += amount
        Slot(array.with_other_keys(), 0).write(values)
        self.record.arrays[array.name] = array.with_other_keys().metadata

    def rewrite(self, given: str, variable: xr.Variable) -> None:
        """Replace a coordinate along the samples, whatever its type was."""
        name, (values, metadata) = self.schema.stored_name(given), self.schema.coordinate(variable)
        array = StoredArray(self.place, name, metadata)
        if name in self.record.arrays:
            keys = {"chunk_key_encoding": self.record.arrays[name]["chunk_key_encoding"]}
            array = replace(array, metadata=metadata | keys).with_other_keys()
        Slot(array, 0).write(values)
        self._add_coordinate(array)

    def _add_coordinate(self, array: StoredArray) -> None:
        if array.name not in self.record.arrays and array.metadata["dimension_names"] != [array.name]:
            self.record.coordinates = f"{self.record.coordinates} {array.name}".strip()
        self.record.arrays[array.name] = array.metadata

    def append(self, dim: str, start: int, stop: int, coordinates: dict[str, xr.Variable]) -> None:
        """A label may begin and end with any row, and is blank in the others."""
        arrays = self.record.arrays
        for given, variable in coordinates.items():
            name = self.schema.stored_name(given)
            variable = _in_stored_units(variable, arrays[name]) if name in arrays else variable
            values, metadata = self.schema.coordinate(variable, arrays.get(name))
            if name not in arrays:
                array = StoredArray(self.place, name, metadata).with_length(0)
                self._add_coordinate(array.enlarged((start, *array.shape[1:]), _no_label(array)))
            array, values = _reconciled(self.array(name).with_length(start), values, metadata, given)
            Slot(array, start).write(values)
            arrays[name] = array.with_length(stop).metadata
        for name in arrays.keys() - self.schema.variables.keys():
            runs_along = arrays[name].get("dimension_names", [])[:1] == [self.schema.stored_name(dim)]
            if runs_along and (array := self.array(name)).shape[0] < stop:
                arrays[name] = array.enlarged((stop, *array.shape[1:]), _no_label(array)).metadata
