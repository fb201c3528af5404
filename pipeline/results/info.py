"""`ormf info`: what a store holds, from its root alone."""

from __future__ import annotations

import os

from ormf.errors import OrmfError
from ormf.pipeline.events import Outcome
from ormf.pipeline.results.facts import describe_store
from ormf.pipeline.store.places import place_of
from ormf.pipeline.store.record import read_record


def describe(path: str | os.PathLike[str]) -> Outcome:
    place = place_of(path)
    record = read_record(place)
    if record is None:
        raise OrmfError(f"There is no result at {place.label}; check the path.")
    chosen = [f"{name}={value}" for name, value in record.settings.items() if value]
    facts = {"Kind": record.kind, "Input": record.input.identity or "an array in memory"}
    facts |= {"Settings": ", ".join(chosen) or "the defaults"} | describe_store(record)
    facts["Variables"] = ", ".join(sorted(name for name in record.arrays if "/" not in name))
    return Outcome(place.label, facts, is_store=bool(record.position.versions))
