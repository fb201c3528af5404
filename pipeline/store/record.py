"""All that a commit records, with the shape of every array at that commit.

Its own file is `state/record.json`. The root `zarr.json` is a copy for zarr's readers, who may rewrite it.
"""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from ormf.errors import OrmfError
from ormf.pipeline.store import listed
from ormf.pipeline.store.arrays import StoredArray
from ormf.pipeline.store.atomic import UNFINISHED
from ormf.pipeline.store.places import RECORD, ROOT, Place

FORMAT_VERSION = 2
GROUP = {"zarr_format": 3, "node_type": "group", "attributes": {}}


@dataclass
class Position:
    """Counts of stored samples, where encoded ≤ frozen ≤ learned ≤ target."""

    target: int = 0
    """Where the run that is under way ends, even if the input grows meanwhile."""
    learned: int = 0
    frozen: int = 0
    """The end of the last segment."""
    encoded: int = 0
    reencoded: int | None = None
    """How far encoding everything again has come, while that is under way."""
    versions: int = 0
    oldest_version: int = 0
    """The oldest version that a sample is encoded with."""
    minibatches: int = 0
    state: str | None = None
    """The state folder that learning goes on from."""
    frozen_state: str | None = None
    """The state folder at the end of the last segment."""
    has_changed: bool = False
    """Whether the segment under way must end in a new version."""


@dataclass
class Record:
    kind: str
    settings: dict[str, Any]
    plan: dict[str, int]
    input: dict[str, Any]
    position: Position = field(default_factory=Position)
    details: dict[str, Any] = field(default_factory=dict)
    totals: dict[str, float] = field(default_factory=dict)
    run: dict[str, Any] = field(default_factory=dict)
    """What the run that is under way has found so far."""
    runs: list[dict[str, Any]] = field(default_factory=list)
    """The figures of the last runs that ended."""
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
        attributes: dict[str, Any] = {"producer": "ormf"} | vars(self) | {"position": asdict(self.position)}
        members = {"kind": "inline", "must_understand": False, "metadata": dict(attributes.pop("arrays"))}
        return GROUP | {"attributes": attributes, "consolidated_metadata": members}

    def array(self, place: Place, name: str) -> StoredArray:
        if name == "outliers" and listed.NAME in self.arrays:
            return listed.ListedOutliers.of(place, self.arrays)
        return StoredArray(place, name, self.arrays[name])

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
        return math.prod(size for _, size in self.input["samples"][1:])

    @property
    def n_features(self) -> int:
        return math.prod(size for _, size in self.input["features"])

    @property
    def sample_dim(self) -> str:
        return str(self.arrays["codes"]["dimension_names"][0])

    def folders_in_use(self) -> set[str]:
        files = self.input.get("parts" if self.format_version == 1 else "ledger")
        return {name for name in (self.position.state, self.position.frozen_state, files) if name}

    def runs_along_samples(self, name: str) -> bool:
        return name == "outliers" or self.arrays[name].get("dimension_names", [])[:1] == [self.sample_dim]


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
    values = root["attributes"] | {"position": Position(**root["attributes"]["position"])}
    # A root that was consolidated again also lists the state, and arrays that others have added.
    members = root["consolidated_metadata"]["metadata"].items()
    values["arrays"] = {name: each for name, each in members if {"name": "crc32c"} in each.get("codecs", ())}
    record = Record(**{each.name: values[each.name] for each in fields(Record) if each.name in values})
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
