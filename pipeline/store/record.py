"""All that a commit records, with the shape of every array at that commit.

Its own file is `state/record.json`. The root `zarr.json` is a copy for zarr's readers, who may rewrite it.
"""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter

from ormf.errors import OrmfError
from ormf.pipeline.store import listed
from ormf.pipeline.store.arrays import StoredArray
from ormf.pipeline.store.atomic import UNFINISHED
from ormf.pipeline.store.fields import Details, Input, Plan, Position, RunFigures, RunState
from ormf.pipeline.store.places import RECORD, ROOT, Place
from ormf.totals import Totals

FORMAT_VERSION = 3
GROUP = {"zarr_format": 3, "node_type": "group", "attributes": {}}


@dataclass
class Record:
    kind: str
    settings: dict[str, Any]
    plan: Plan
    input: Input
    position: Position = field(default_factory=Position)
    details: Details = field(default_factory=Details)
    totals: Totals = field(default_factory=Totals)
    """Over all stored samples."""
    run: RunState | None = None
    runs: list[RunFigures] = field(default_factory=list)
    """The last that ended."""
    coordinates: str = ""
    """Where xarray looks for the names of coordinates that are not dimensions."""
    names: dict[str, str] = field(default_factory=dict)
    """The stored name of each of the input's dimensions and coordinates."""
    order: list[list[int]] = field(default_factory=list)
    """The result, as ranges of the stored steps of the first sample dimension."""
    states: dict[str, list[str]] = field(default_factory=dict)
    """The files of each state folder that is in use."""
    obsolete: list[str] = field(default_factory=list)
    """Arrays of an overwritten result that may still have to be deleted."""
    format_version: int = FORMAT_VERSION
    arrays: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each array's metadata."""

    def root(self) -> dict[str, Any]:
        """As the metadata of a zarr group."""
        attributes = {"producer": "ormf"} | asdict(replace(self, arrays={}))
        attributes["run"] = attributes["run"] or {}
        del attributes["arrays"]
        members = {"kind": "inline", "must_understand": False, "metadata": dict(self.arrays)}
        return GROUP | {"attributes": attributes, "consolidated_metadata": members}

    def array(self, place: Place, name: str) -> StoredArray:
        if name == "outliers" and listed.NAME in self.arrays:
            return listed.ListedOutliers.of(place, self.arrays)
        return StoredArray(place, name, self.arrays[name])

    @property
    def run_under_way(self) -> RunState:
        assert self.run is not None
        return self.run

    @property
    def rank(self) -> int:
        return int(self.arrays["codes"]["shape"][-1])

    @property
    def n_steps(self) -> int:
        """Of the result, along its first sample dimension."""
        return sum(stop - start for start, stop in self.order)

    @property
    def is_in_order(self) -> bool:
        """Whether the stored arrays are the result as they stand."""
        return len(self.order) < 2 and self.n_steps == self.arrays["codes"]["shape"][0]

    @property
    def n_samples(self) -> int:
        return self.n_steps * self.line

    @property
    def line(self) -> int:
        """Samples in a step."""
        return math.prod(size for _, size in self.input.samples[1:])

    @property
    def n_features(self) -> int:
        return math.prod(size for _, size in self.input.features)

    @property
    def sample_dim(self) -> str:
        return str(self.arrays["codes"]["dimension_names"][0])

    def folders_in_use(self) -> set[str]:
        files = self.input.parts if self.format_version == 1 else self.input.ledger
        names = self.position.state, self.position.frozen_state, files, self.details.watch
        return {str(name) for name in names if name}

    def runs_along_samples(self, name: str) -> bool:
        return name == "outliers" or self.arrays[name].get("dimension_names", [])[:1] == [self.sample_dim]


_RECORDS = TypeAdapter(Record)


def _parse(data: bytes | None, place: Place) -> dict[str, Any] | None:
    """The group's metadata, if it is that of a result."""
    try:
        root: dict[str, Any] = json.loads(data or b"")
        version = root["attributes"]["format_version"] if root["attributes"]["producer"] == "ormf" else None
    except (ValueError, KeyError, TypeError):
        return None
    if version and version > FORMAT_VERSION:
        raise OrmfError(
            f"{place.label} has store format {version}, newer than this ormf's {FORMAT_VERSION}; upgrade ormf."
        )
    return root if version else None


def read_record(place: Place) -> Record | None:
    """None if the place is empty. Anything else but a result of ours is refused."""
    copy = _parse(place.get(ROOT), place)
    root = _parse(place.get(RECORD), place) or copy
    if root is None:
        if all(name.endswith(UNFINISHED) for name in place.names()):
            return None
        raise OrmfError(f"{place.label} holds something that is not an ormf result; choose another path.")
    values = root["attributes"] | {"run": root["attributes"]["run"] or None}
    # A root that was consolidated again also lists the state, and arrays that others have added.
    members = root["consolidated_metadata"]["metadata"].items()
    values["arrays"] = {name: each for name, each in members if {"name": "crc32c"} in each.get("codecs", ())}
    record = _RECORDS.validate_python(values)
    if not record.order and record.format_version == 1 and record.arrays:
        record.order = [[0, record.arrays["codes"]["shape"][0]]]
        record.states = {name: [] for name in record.folders_in_use()}
    return record


def require_record(place: Place) -> Record:
    """The record of a result that has at least one version."""
    record = read_record(place)
    if record is None:
        raise OrmfError(f"There is no result at {place.label}; check the path.")
    if not record.position.versions:
        raise OrmfError(f"{place.label} has no dictionary yet; run its job again until it ends.")
    return record
