"""`ormf verify`: a check of a store that relies on its format alone, not on the code that wrote it."""

from __future__ import annotations

import math
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import google_crc32c
import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline import events
from ormf.pipeline.engine import continuity
from ormf.pipeline.events import Outcome
from ormf.pipeline.sources import Source, open_source
from ormf.pipeline.store.commit import Commit
from ormf.pipeline.store.places import Place, place_of
from ormf.pipeline.store.record import Record, require_record
from ormf.pipeline.store.states import StateFolder

_SAMPLES_CHECKED = 32
_FAULTS_NAMED = 5
_MOST_GREY_LEVELS = 8.0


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
    with ThreadPoolExecutor(8) as pool:
        for done in range(0, total, 256):
            events.progress("checking", done, total, "chunks")
            faults += filter(None, pool.map(lambda key: _chunk_fault(place, key), islice(keys, 256)))
    return total, faults


def agrees(commit: Commit, steps: slice, values: np.ndarray) -> np.ndarray:
    """For each entry of these samples, whether low-rank part plus outliers is as near as the method promises."""
    values, details = values.astype(np.float64), commit.record.details
    if "outliers" not in commit:
        return np.ones(values.shape, bool)
    low_rank, outliers = (
        each.reshape(values.shape) for each in (commit.low_rank(steps), commit["outliers"][steps])
    )
    error, observed = np.abs(values - low_rank - outliers), np.isfinite(values)
    if "noise_history" not in commit:  # a video promises only a frame's mean error
        limit = details.get("mean_error_limit", _MOST_GREY_LEVELS * details.get("grey_level", 1.0))
        mean = np.where(observed, error, 0).sum(axis=1) / np.maximum(observed.sum(axis=1), 1)
        return np.broadcast_to((mean <= limit)[:, None], values.shape)
    versions, used = np.unique(commit["dictionary_version"][steps], return_inverse=True)
    noise = commit["noise_history"].oindex[versions].reshape(len(versions), -1)[used.ravel()]
    allowed = np.where(outliers == 0, 1.01 * details["outlier_cutoff"] * noise.astype(np.float64), 0)
    rounding = 1e-4 * (np.abs(values) + np.abs(low_rank))
    return ~(error > allowed + rounding)


def mismatched_samples(place: Place, record: Record, source: Source, samples: np.ndarray) -> list[int]:
    """The samples for which low-rank part plus outliers is further from the input than the method allows."""
    commit, line = Commit(place, record), source.layout.line

    def matches(step: int) -> bool:
        return bool(agrees(commit, slice(step, step + 1), source.read(step * line, (step + 1) * line)).all())

    return [sample for sample in samples.tolist() if not matches(sample // line)]


def _check_against_input(place: Place, record: Record, input: Any) -> int:
    known, parts = record.input, continuity.load_parts(place, record)
    with open_source(
        input, var=known["variable"], sample_dims=known["sample_dim"], known_parts=parts
    ) as source:
        source.identity = known["identity"]  # a copy of the input elsewhere will do
        continuity.check_input(record, parts, source, place.label)
        encoded = record.position.encoded
        count = min(encoded, 2 if source.needs_restaging else _SAMPLES_CHECKED)
        samples = np.linspace(0, encoded - 1, count).astype(int)
        if wrong := mismatched_samples(place, record, source, samples):
            raise OrmfError(
                f"{len(wrong)} of {count} samples checked differ from the input, the first at {wrong[0]:,}; "
                "run the job with --overwrite."
            )
    return count


def verify(path: str | os.PathLike[str], input: Any = None) -> Outcome:
    """Check every chunk of a result, and some of its samples against `input` or the input that it names."""
    place = place_of(path)
    record = require_record(place)
    total, faults = _check_chunks(place, record)
    if faults:
        more = f" and {len(faults) - _FAULTS_NAMED} more" if len(faults) > _FAULTS_NAMED else ""
        named = ", ".join(faults[:_FAULTS_NAMED]) + more
        raise OrmfError(
            f"{place.label} is damaged: {named}; restore from a copy, or run the job with --overwrite."
        )
    for name, files in record.states.items():
        folder = StateFolder(place, name)
        for file in files or {"parts" if name == record.input["parts"] else "state", *folder.names()}:
            folder.read(file)
        if not files and record.kind != "video" and name != record.input["parts"]:  # format 1 lists none
            folder.read_features(slice(0, math.prod(size for _, size in record.input["features"])))
    facts = {"Chunks": f"all {total:,} are present and whole"}
    input = input_of(record) if input is None else input
    if input is None:
        return Outcome(
            place.label, facts, notes=("The input was not a file, so no samples were compared with it",)
        )
    facts["Samples"] = f"{_check_against_input(place, record, input)} checked, and they match the input"
    return Outcome(place.label, facts)


def input_of(record: Record) -> str | None:
    """The path or URL that a store's samples were read from."""
    if record.kind not in ("matrix", "video"):
        return None
    return str(record.input["identity"]).removesuffix(f"#{record.input['variable']}") or None
