"""`ormf verify`: a check of a store that relies on its format alone, not on the code that wrote it."""

from __future__ import annotations

import os
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any

import google_crc32c
import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline import events
from ormf.pipeline.changes.continuity import input_of
from ormf.pipeline.changes.reopening import reopen_input
from ormf.pipeline.events import Outcome
from ormf.pipeline.sources.threads import in_threads
from ormf.pipeline.store import checksums
from ormf.pipeline.store.agreement import agrees
from ormf.pipeline.store.commit import Commit, stored_steps
from ormf.pipeline.store.places import RECORD, Place, place_of
from ormf.pipeline.store.record import Record, require_record
from ormf.pipeline.store.states import StateFolder

_SAMPLES_CHECKED = 32
_FAULTS_NAMED = 5


def _chunk_fault(place: Place, key: str) -> str | None:
    data = place.get(key)
    if data is None:
        return f"{key} is missing"
    is_whole = len(data) > 4 and google_crc32c.value(data[:-4]) == int.from_bytes(data[-4:], "little")
    return None if is_whole else f"{key} is corrupted"


def _check_chunks(place: Place, record: Record) -> tuple[int, list[str]]:
    arrays = [record.array(place, name) for name in record.arrays]
    total = sum(int(np.prod(array.grid())) for array in arrays)
    keys = (array.chunk_key(index) for array in arrays for index in np.ndindex(array.grid()))
    faults: list[str] = []
    for done in range(0, total, 256):
        events.progress("checking", done, total, "chunks")
        faults += filter(
            None, in_threads([partial(_chunk_fault, place, key) for key in islice(keys, 256)], 8)
        )
    return total, faults


def _check_against_input(commit: Commit, input: Any) -> str:
    with ExitStack() as stack:
        source, changes = reopen_input(commit, stack, input)
        line, label = source.layout.line, commit.place.label
        if changes.differing:
            raise OrmfError(
                f"{changes.differing * line:,} sample(s) were rewritten in the input after {label} took them; "
                "run the job again to encode them anew."
            )
        present = [[start // line, stop // line] for start, stop in source.present]
        n_steps = source.present.size // line
        count = min(n_steps, 2 if source.needs_restaging else _SAMPLES_CHECKED)
        steps = (
            stored_steps(present, np.linspace(0, n_steps - 1, count).astype(int)).tolist() if count else []
        )
        wrong = [
            step * line
            for step in steps
            if not agrees(commit, slice(step, step + 1), source.read(step * line, (step + 1) * line)).all()
        ]
    if wrong:
        raise OrmfError(
            f"{len(wrong)} of {count} samples checked differ from the input, the first at {wrong[0]:,}; "
            "run the job with --overwrite."
        )
    return f"{count} checked, and they match the input"


def verify(path: str | os.PathLike[str], input: Any = None) -> Outcome:
    """Check every chunk of a result, and some of its samples against `input` or the input that it names."""
    place = place_of(path)
    record = require_record(place)
    total, faults = _check_chunks(place, record)
    if record.format_version > 1 and checksums.NAME not in record.arrays:  # this is the root's copy
        faults.append(f"{RECORD} is missing or corrupted")
    if faults:
        more = f" and {len(faults) - _FAULTS_NAMED} more" if len(faults) > _FAULTS_NAMED else ""
        named = ", ".join(faults[:_FAULTS_NAMED]) + more
        raise OrmfError(
            f"{place.label} is damaged: {named}; restore from a copy, or run the job with --overwrite."
        )
    for name, files in record.states.items():
        folder = StateFolder(place, name)
        for file in files or {"parts" if name == record.input.parts else "state", *folder.names()}:
            folder.read(file)
        if not files and record.kind != "video" and name != record.input.parts:  # format 1 lists none
            folder.read_features(slice(0, record.n_features))
    facts = {"Chunks": f"all {total:,} are present and whole"}
    input = input_of(Commit(place, record)) if input is None else input
    if input is None:
        return Outcome(
            place.label, facts, notes=("The input was not a file, so no samples were compared with it",)
        )
    facts["Samples"] = _check_against_input(Commit(place, record), input)
    return Outcome(place.label, facts)
