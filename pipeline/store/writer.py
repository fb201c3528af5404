"""Writing rows and versions where no reader looks, until a commit shows them all at once.

That is past the committed shapes, or under names that the record does not give. Recovery is reading the
record, and writing over whatever lies past it.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ormf.batches import batches
from ormf.pipeline.sources.threads import in_threads
from ormf.pipeline.store import publishing
from ormf.pipeline.store.arrays import Slot, StoredArray
from ormf.pipeline.store.coordinates import Coordinates
from ormf.pipeline.store.places import Place
from ormf.pipeline.store.record import Record
from ormf.pipeline.store.schema import Schema, Variable

_BUFFER_BYTES = 4_000_000


class Writer:
    """Changes `record` as it writes; `commit` publishes it. The caller holds the place's lock."""

    def __init__(self, place: Place, record: Record, schema: Schema) -> None:
        self.place, self.record, self.schema = place, record, schema
        self._buffers: dict[str, tuple[int, list[np.ndarray]]] = {}
        self._buffered = 0
        self.coordinates = Coordinates(place, record, schema)
        self._latest_versions = record.position.versions

    def create(self, rank: int) -> None:
        """Claim the place, and declare the variables."""
        publishing.claim(self.place, self.record)
        self.record.arrays.update({name: self.schema.metadata(name, rank) for name in self.schema.variables})
        self.coordinates.write_fixed()

    def declare(self, variables: Mapping[str, Variable | None], rank: int) -> None:
        """Before a version is written: make room for new atoms, features and variables in all earlier rows."""
        self.schema.choose(variables)
        arrays, is_first = self.record.arrays, not self.record.position.versions
        for name, variable in self.schema.variables.items():
            wanted = self.schema.metadata(name, rank)
            if is_first and variable.along != "minibatch":
                arrays[name] = wanted
            elif name not in arrays or arrays[name]["shape"][1:] != wanted["shape"][1:]:
                self._enlarge(name, variable, wanted)

    def demand(self) -> None:
        """Store from now on the variables that wait for their first value."""
        for name, variable in self.schema.unused.items():
            self.schema.variables[name] = variable
            self._enlarge(name, variable, self.schema.metadata(name, self.record.rank))
        self.schema.unused = {}

    def _enlarge(self, name: str, variable: Variable, wanted: dict[str, Any]) -> None:
        self.flush()
        length, array = self._lengths()[variable.along], StoredArray(self.place, name, wanted)
        if name in self.record.arrays:
            array = self.array(name).with_length(length)
        shape, features = [length, *wanted["shape"][1:]], self.schema.feature_axis(name)
        if np.less(shape, array.shape).any():
            raise ValueError(f"{name} cannot shrink from {array.shape} to {shape}")
        if features is not None and variable.along == "version" and array.shape[0]:
            # An old version knows nothing of a new feature, whereas it has none of a new atom.
            array = array.enlarged((*array.shape[:features], *shape[features:]), np.nan)
        self.record.arrays[name] = array.enlarged(tuple(shape), variable.earlier).metadata
        self._latest_versions = 0 if variable.latest else self._latest_versions

    def _lengths(self) -> dict[str, int]:
        position = self.record.position
        lines = position.encoded // self.schema.layout.line
        return {"sample": lines, "version": position.versions, "minibatch": position.minibatches}

    def along(self, dim: str) -> list[str]:
        return [name for name, variable in self.schema.variables.items() if variable.along == dim]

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
        for name, rows in values.items():
            if name not in self._buffers and self.schema.is_wide(name):
                self.slot(name, index).write(rows)
            else:
                self._buffers.setdefault(name, (index, []))[1].append(rows)
                self._buffered += rows.nbytes + 200
        if self._buffered > _BUFFER_BYTES:
            self.flush()

    def keep_encoded(self, start: int, stop: int) -> None:
        """While all is encoded again: carry over the samples that the input no longer has."""
        line = self.schema.layout.line
        names = self.along("sample")
        self.flush()
        for first, last in batches(start, stop, self.schema.plan.batch):
            rows = {name: self.array(name).read(first // line, last // line) for name in names}
            self.append(first, {name: each.reshape(last - first, -1) for name, each in rows.items()})
        self.flush()

    def switch_to_reencoded(self) -> None:
        self.flush()
        for name in self.along("sample"):
            self.record.arrays[name] = self.array(name).with_other_keys().metadata
        self.record.position.reencoded = None

    def flush(self) -> None:
        buffers, self._buffers, self._buffered = self._buffers, {}, 0

        def write(name: str, index: int, pieces: list[np.ndarray]) -> None:
            self.slot(name, index).write(np.concatenate(pieces))

        in_threads([partial(write, name, *each) for name, each in buffers.items()], self.place.writers)

    def _publish_latest(self, name: str, latest_name: str) -> None:
        """Copy the last version's chunks, under the names that readers are not using."""
        history = self.array(name)
        description = history.metadata["attributes"]["long_name"].removeprefix("every version of the ")
        metadata = history.metadata | {
            "shape": list(history.shape[1:]),
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(history.chunks[1:])}},
            "dimension_names": history.metadata["dimension_names"][1:],
            "attributes": {"long_name": f"the latest {description}"},
            "chunk_key_encoding": self.record.arrays.get(latest_name, history.metadata)["chunk_key_encoding"],
        }
        latest, last = StoredArray(self.place, latest_name, metadata).with_other_keys(), history.shape[0] - 1
        latest.each_chunk(
            lambda index: self.place.copy(history.chunk_key((last, *index)), latest.chunk_key(index)),
            np.ndindex(latest.grid()),
        )
        self.record.arrays[latest_name] = latest.metadata

    def commit(self) -> None:
        self.flush()
        lengths = self._lengths()
        for name, variable in self.schema.variables.items():
            if name in self.record.arrays:  # a variable that is new to the store waits for `declare`
                self.record.arrays[name] = self.array(name).with_length(lengths[variable.along]).metadata
                if variable.latest and lengths["version"] > self._latest_versions:
                    self._publish_latest(name, variable.latest)
        publishing.publish(self.place, self.record)
        self._latest_versions = lengths["version"]
