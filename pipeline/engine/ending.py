"""What a run has to say when it ends."""

from __future__ import annotations

import re
from dataclasses import asdict

from ormf.kernels.threads import map_pieces
from ormf.pipeline.engine import deliveries, figures
from ormf.pipeline.engine.preparation import Preparation
from ormf.pipeline.engine.scores import runs_along_time
from ormf.pipeline.events import Outcome
from ormf.pipeline.results.stored import Stored
from ormf.pipeline.results.summary import doubts
from ormf.pipeline.sources.summary import describe_reading
from ormf.pipeline.store.places import Place
from ormf.pipeline.store.record import Record


def end_run(prepared: Preparation, place: Place, record: Record, own_alerts: list[str] | None) -> Outcome:
    """`own_alerts` are the job's, besides its news."""
    run = record.run_under_way
    found = figures.end_run(place, record)
    has_encoded = record.position.encoded > run.first
    # A fault of the input is an alert when it is first seen, and then a note for as long as it lasts.
    # It is known by its words without the input's folder, which may move.
    folder, told = re.sub(r"[^/]*([*?[].*)?$", "", prepared.input.identity), record.input.faults
    faults = {fault.replace(folder, ""): fault for fault in [*run.faults, *prepared.input.alerts]}
    found.alerts = [
        *(fault for key, fault in faults.items() if key not in told),
        *(own_alerts or ()),
        *(deliveries.note_run(record, has_encoded) if runs_along_time(prepared.source) else ()),
    ]
    record.input.faults = list(faults if has_encoded else dict.fromkeys([*told, *faults]))
    notes = [*run.notes, *prepared.notes, *(faults[key] for key in told if key in faults)]
    notes += [f"{found.infinite:,} infinite value(s) were taken as gaps"] * bool(found.infinite)
    notes += doubts(Stored(place, record)) if has_encoded else []
    labels = map_pieces(
        lambda each: figures.sample_label(prepared.source, record.order, each[0]), found.unusual
    )
    facts = figures.describe_run(record, found, labels)
    facts |= describe_reading(prepared.input) if record.kind in ("matrix", "video") else {}
    values = asdict(found) | {"rank": record.rank, "samples": record.n_samples}
    values["unusual"] = list(map(list, found.unusual))
    return Outcome(
        place.label, facts, values, tuple(dict.fromkeys(notes)), tuple(found.alerts), is_store=True
    )
