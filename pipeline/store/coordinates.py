"""The input's labels, as the store's coordinates."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from ormf.errors import OrmfError
from ormf.pipeline.store.arrays import Slot, StoredArray, array_metadata
from ormf.pipeline.store.places import Place
from ormf.pipeline.store.record import Record
from ormf.pipeline.store.schema import Schema

_NO_TIME = np.iinfo(np.int64).min


def _no_label(array: StoredArray) -> Any:
    is_time = array.metadata["attributes"].keys() & {"calendar", "dtype"}
    return {"O": "", "f": np.nan}.get(array.dtype.kind, _NO_TIME if is_time else 0)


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
        return np.array(rows.tolist(), str).astype(object) if wider.kind == "O" else rows.astype(wider)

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
        """Those that do not run along the samples. They change only when features are added."""
        for given, variable in self.schema.layout.coords.items():
            name = self.schema.stored_name(given)
            values, metadata = self.schema.coordinate(variable)
            array = StoredArray(self.place, name, metadata)
            if name in self.record.arrays:
                if self.array(name).shape == array.shape:
                    continue
                encoding = self.array(name).with_other_keys().metadata["chunk_key_encoding"]
                array = replace(array, metadata=metadata | {"chunk_key_encoding": encoding})
            array.write(values, (0,) * values.ndim)
            self._add_coordinate(array)

    def _add_coordinate(self, array: StoredArray) -> None:
        if array.name not in self.record.arrays and array.metadata["dimension_names"] != [array.name]:
            self.record.coordinates = f"{self.record.coordinates} {array.name}".strip()
        self.record.arrays[array.name] = array.metadata

    def append(self, start: int, stop: int, coordinates: dict[str, xr.Variable]) -> None:
        """A label may begin and end with any row, and is blank in the others."""
        arrays = self.record.arrays
        for given, variable in coordinates.items():
            name = self.schema.stored_name(given)
            values, metadata = self.schema.coordinate(variable, arrays.get(name))
            if name not in arrays:
                array = StoredArray(self.place, name, metadata).with_length(0)
                self._add_coordinate(array.enlarged((start, *array.shape[1:]), _no_label(array)))
            array, values = _reconciled(self.array(name).with_length(start), values, metadata, given)
            Slot(array, start).write(values)
            arrays[name] = array.with_length(stop).metadata
        for name in arrays.keys() - self.schema.variables.keys():
            if self.record.runs_along_samples(name) and (array := self.array(name)).shape[0] < stop:
                arrays[name] = array.enlarged((stop, *array.shape[1:]), _no_label(array)).metadata
