"""The root `zarr.json`: all that a commit records, and the shape of every array at that commit."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from ormf.errors import OrmfError
from ormf.pipeline.store.arrays import StoredArray
from ormf.pipeline.store.places import ROOT, UNFINISHED, Place

FORMAT_VERSION = 1
GROUP = {"zarr_format": 3, "node_type": "group", "attributes": {}}


@dataclass
class Position:
    """Counts of samples, where encoded ≤ frozen ≤ learned ≤ target."""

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
    """The state folder of the last version."""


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
    arrays: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each array's metadata."""

    def to_json(self) -> bytes:
        attributes = {"format_version": FORMAT_VERSION, "producer": "ormf"} | asdict(self)
        members = {"kind": "inline", "must_understand": False, "metadata": attributes.pop("arrays")}
        return json.dumps(GROUP | {"attributes": attributes, "consolidated_metadata": members}).encode()

    def array(self, place: Place, name: str) -> StoredArray:
        return StoredArray(place, name, self.arrays[name])


def read_record(place: Place) -> Record | None:
    """None if the place is empty. Anything else but a result of ours is refused."""
    data = place.get(ROOT)
    if data is None and all(name.endswith(UNFINISHED) for name in place.names()):
        return None
    try:
        root = json.loads(data or b"")
        attributes = root["attributes"]
        version = attributes["format_version"] if attributes["producer"] == "ormf" else None
    except (ValueError, KeyError, TypeError):
        version = None
    if version is None:
        raise OrmfError(f"{place.label} holds something that is not an ormf result; choose another path.")
    if version > FORMAT_VERSION:
        raise OrmfError(
            f"{place.label} has store format {version}, newer than this ormf's {FORMAT_VERSION}; upgrade ormf."
        )
    values = attributes | {"position": Position(**attributes["position"])}
    values["arrays"] = root["consolidated_metadata"]["metadata"]
    return Record(**{each.name: values[each.name] for each in fields(Record)})


def require_record(place: Place) -> Record:
    """The record of a result that has at least one version."""
    record = read_record(place)
    if record is None:
        raise OrmfError(f"There is no result at {place.label}; check the path.")
    if not record.position.versions:
        raise OrmfError(f"{place.label} has no dictionary yet; run its job again until it ends.")
    return record
