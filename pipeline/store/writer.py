"""The commit protocol.

Rows and states are written where no reader looks: past the committed shapes, or under names that the root
does not give. Replacing the root then shows them all at once. Recovery is reading the root, and writing
over whatever lies past it.
"""

from __future__ import annotations

import json
import uuid
from contextlib import suppress
from dataclasses import replace

import numpy as np
import xarray as xr

from ormf.errors import OrmfError
from ormf.pipeline.engine.overlap import WriteBehind
from ormf.pipeline.store.arrays import Slot, StoredArray
from ormf.pipeline.store.places import ROOT, UNFINISHED, Place
from ormf.pipeline.store.record import GROUP, Record
from ormf.pipeline.store.schema import Schema
from ormf.pipeline.store.states import STATES, StateFolder

_BUFFER_BYTES = 4_000_000


def _write_all(pairs: list[tuple[Slot, np.ndarray]]) -> None:
    for slot, rows in pairs:
        slot.write(rows)


class Writer:
    """Changes `record` as it writes; `commit` publishes it. The caller holds the place's lock."""

    def __init__(self, place: Place, record: Record, schema: Schema) -> None:
        self.place, self.record, self.schema = place, record, schema
        self._published = dict(record.arrays)
        self._behind, self.versions_behind = WriteBehind(), WriteBehind()
        self._buffers: dict[str, tuple[int, list[np.ndarray]]] = {}
        self._buffered = 0

    def create(self, rank: int) -> None:
        """Claim the place, dropping any result that it held, and declare the variables."""
        self.place.replace_root(replace(self.record, position=type(self.record.position)()).to_json())
        self.place.delete([name for name in self.place.names() if name != ROOT])
        self.place.put(f"{STATES}/{ROOT}", json.dumps(GROUP).encode())
        arrays = self.record.arrays
        arrays.update({name: self.schema.metadata(name, rank) for name in self.schema.variables})
        for name, variable in self.schema.layout.coords.items():
            values, metadata = self.schema.coordinate(variable)
            self._add_coordinate(self.schema.stored_name(name), metadata).open(read_only=False)[...] = values

    def _add_coordinate(self, name: str, metadata: dict[str, object]) -> StoredArray:
        self.record.arrays[name] = metadata
        if metadata["dimension_names"] != [name]:
            self.record.coordinates = f"{self.record.coordinates} {name}".strip()
        return self.array(name)

    def array(self, name: str) -> StoredArray:
        return self.record.array(self.place, name)

    def slot(self, name: str, index: int) -> Slot:
        """Where rows from `index` on go. For a variable along samples, that is a sample's number."""
        array, line = self.array(name), 1
        if self.schema.variables[name].along == "sample":
            line = self.schema.layout.line
            array = array if self.record.position.reencoded is None else array.with_other_keys()
        return Slot(array, index // line, line, self.schema.feature_axis(name))

    def append(self, index: int, values: dict[str, np.ndarray]) -> None:
        """Rows that follow the last ones given. Narrow ones are gathered, to be written in few large chunks."""
        wide = [(self.slot(name, index), rows) for name, rows in values.items() if self.schema.is_wide(name)]
        if wide:
            self._behind.submit(_write_all, wide)
        for name, rows in values.items():
            if not self.schema.is_wide(name):
                self._buffers.setdefault(name, (index, []))[1].append(rows)
                self._buffered += rows.nbytes + 200
        if self._buffered > _BUFFER_BYTES:
            self.flush()

    def append_coordinates(self, index: int, coordinates: dict[str, xr.Variable]) -> None:
        for given, variable in coordinates.items():
            name = self.schema.stored_name(given)
            values, metadata = self.schema.coordinate(variable, self.record.arrays.get(name))
            if name not in self.record.arrays:
                self._add_coordinate(name, metadata)
            stored = self.record.arrays[name]
            if stored["attributes"].get("units") != metadata["attributes"].get("units"):
                raise OrmfError(f"The units of {given} have changed since the last run; give --overwrite.")
            if stored["data_type"] != metadata["data_type"]:
                values = self._widen(name, index, values, metadata)
            Slot(self.array(name), index).write(values)
            self.record.arrays[name] = self.array(name).with_length(index + len(values)).metadata

    def _widen(self, name: str, length: int, values: np.ndarray, metadata: dict[str, object]) -> np.ndarray:
        """Whole numbers may be followed by fractions, and numbers by text. Returns `values` in the wider type."""
        old = self.array(name).with_length(length)
        is_text = "string" in (old.metadata["data_type"], metadata["data_type"])
        wider = "string" if is_text else np.result_type(old.metadata["data_type"], values.dtype).name

        def convert(rows: np.ndarray) -> np.ndarray:
            return np.array(rows.tolist(), str).astype(object) if is_text else rows.astype(wider)

        if wider != old.metadata["data_type"]:
            fresh = self.schema.coordinate(xr.Variable(old.metadata["dimension_names"], convert(values)))[1]
            kept = {key: fresh[key] for key in ("data_type", "codecs", "fill_value")}
            new = replace(old, metadata=old.metadata | kept).with_other_keys()
            Slot(new, 0).write(convert(old.open()[:]))
            self.record.arrays[name] = new.metadata
        return convert(values)

    def switch_to_reencoded(self) -> None:
        self.flush()
        for name, variable in self.schema.variables.items():
            if variable.along == "sample":
                self.record.arrays[name] = self.array(name).with_other_keys().metadata
        self.record.position.reencoded = None

    def new_state(self) -> StateFolder:
        return StateFolder(self.place, uuid.uuid4().hex[:12])

    def flush(self) -> None:
        buffers, self._buffers, self._buffered = self._buffers, {}, 0
        for name, (index, pieces) in buffers.items():
            self.slot(name, index).write(np.concatenate(pieces))
        self._behind.wait()

    def _publish_dictionary(self) -> None:
        """Copy the last version's chunks to `dictionary`, under the names that readers are not using."""
        history = self.array("dictionary_history")
        grid = {"name": "regular", "configuration": {"chunk_shape": list(history.chunks[1:])}}
        dims, attrs = history.metadata["dimension_names"][1:], {"long_name": "the latest dictionary"}
        changes = {
            "shape": list(history.shape[1:]),
            "chunk_grid": grid,
            "dimension_names": dims,
            "attributes": attrs,
        }
        latest = StoredArray(
            self.place, "dictionary", self.record.arrays.get("dictionary", history.metadata | changes)
        )
        latest = latest.with_other_keys()
        for index in np.ndindex(latest.grid()):
            chunk = self.place.get(history.chunk_key((history.shape[0] - 1, *index)))
            if chunk is None:
                raise OSError(f"a chunk of the dictionary did not reach {self.place.label}")
            self.place.put(latest.chunk_key(index), chunk)
        self.record.arrays["dictionary"] = latest.metadata

    def commit(self) -> None:
        self.flush()
        self.versions_behind.wait()
        position, arrays = self.record.position, self.record.arrays
        lines = position.encoded // self.schema.layout.line
        lengths = {"sample": lines, "version": position.versions, "minibatch": position.minibatches}
        is_new_version = position.versions > self.array("dictionary_history").shape[0]
        for name, variable in self.schema.variables.items():
            arrays[name] = self.array(name).with_length(lengths[variable.along]).metadata
        if is_new_version:
            self._publish_dictionary()
        self.place.replace_root(self.record.to_json())
        for name, metadata in arrays.items():
            if metadata != self._published.get(name):
                self.place.put(f"{name}/{ROOT}", json.dumps(metadata).encode())
        self._published = dict(arrays)
        wanted = {ROOT, position.state, position.frozen_state, self.record.input.get("parts")}
        self.place.delete([f"{STATES}/{name}" for name in self.place.names(STATES) if name not in wanted])

    def tidy(self) -> None:
        """Finish what an earlier run left: metadata behind the root's, and files that nothing refers to."""
        self.place.delete([name for name in self.place.names() if name.endswith(UNFINISHED)])
        for name, metadata in self.record.arrays.items():
            if json.loads(self.place.get(f"{name}/{ROOT}") or "null") != metadata:
                self.place.put(f"{name}/{ROOT}", json.dumps(metadata).encode())
            # A reader may still be on the dictionary before this one.
            if name != "dictionary" and self.record.position.reencoded is None:
                array = self.array(name)
                self.place.delete(
                    [f"{name}/{file}" for file in self.place.names(name) if not array.owns(file)]
                )

    def close(self) -> None:
        for behind in (self._behind, self.versions_behind):
            with suppress(OSError):  # only a run that has already failed has a write under way
                behind.wait()
            behind.close()
