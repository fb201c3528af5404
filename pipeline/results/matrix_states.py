"""A matrix job's progress in a state folder, and back from any store format."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ormf.learner import state
from ormf.learner.domain import Domain
from ormf.learner.encoding import Encoder
from ormf.learner.online import Learner
from ormf.learner.scoring import ScoreCalibration
from ormf.learner.shards import Shard, rejoined
from ormf.learner.stream import Course, Progress
from ormf.learner.time.timeline import Timeline
from ormf.pipeline.store.commit import Commit
from ormf.pipeline.store.states import StateFolder
from ormf.settings import LearnerSettings


def save_segment(folder: StateFolder, progress: Progress) -> None:
    """Save all but the learner. The stored version's model is saved only where it is not the learner's."""
    arrays = {
        "pilot": progress.pilot,
        "stride": np.array(progress.stride),
        "first": np.array(progress.segment_start or 0),
        "rank": np.array(progress.encoder.rank if progress.encoder else 0),
        "is_learning": np.array(progress.segment_start is not None),
    }
    if progress.encoder and progress.learner and progress.encoder.model is not progress.learner.model:
        arrays |= state.to_arrays(progress.encoder.model, "model.")
    if provisional := progress.provisional:
        own = {} if provisional is progress.encoder else state.to_arrays(provisional, "provisional.")
        arrays |= own | {"has_provisional": np.array(True)}
    folder.write("segment", arrays | state.to_arrays(progress.calibration, "calibration."))


def _read_segment(folder: StateFolder, learner: Learner) -> state.Arrays:
    segment = folder.read("segment")
    return state.upgraded(segment, learner.likelihood.keeps_sparse) if folder.format == 2 else segment


def load_progress(folder: StateFolder, learner: Learner) -> Progress:
    if folder.format == 1:
        return Progress(learner, learner.encoder)
    segment, likelihood = _read_segment(folder, learner), learner.likelihood
    calibration, older = (
        state.restored(ScoreCalibration, "calibration.", segment),
        state.values_under("model.", segment),
    )
    encoder = likelihood.encoder(
        likelihood.restored(**older) if older else learner.model, int(segment["rank"])
    )
    stored = replace(encoder, calibration=calibration, domain=learner.domain) if encoder.rank else None
    provisional = stored if "has_provisional" in segment else None
    if "provisional.rank" in segment:
        model = likelihood.restored(**state.values_under("provisional.model.", segment))
        provisional = replace(
            likelihood.encoder(model, int(segment["provisional.rank"])),
            calibration=state.restored(ScoreCalibration, "provisional.calibration.", segment),
            domain=state.restored(Domain, "provisional.domain.", segment),
        )
    first = int(segment["first"]) if segment["is_learning"] else None
    return Progress(
        learner, stored, calibration, first, segment["pilot"], int(segment["stride"]), provisional
    )


def _pieces(folder: StateFolder, features: slice) -> list[tuple[str, slice]]:
    """Return the files that hold these features, each with its own range of them."""
    saved = sorted(
        tuple(map(int, name.split("-")[1:])) for name in folder.names() if name.startswith("shard-")
    )
    files = [(f"shard-{first}-{last}", first, last) for first, last in saved] or [("state", 0, features.stop)]
    return [
        (name, slice(max(features.start, first) - first, min(features.stop, last) - first))
        for name, first, last in files
        if first < features.stop and features.start < last
    ]


def load_learner(folder: StateFolder, course: Course, features: slice) -> Learner:
    """Load any range of features, however they were divided when they were saved."""
    settings, backend = course.settings, course.backend
    if folder.format == 1:
        old = folder.read("state") | folder.read_features(features)
        return state.from_format_1(settings, backend, old, course.max_rank or 0)
    pieces = [
        (state.from_arrays(settings, backend, folder.read(name)), own)
        for name, own in _pieces(folder, features)
    ]
    return (
        pieces[0][0]
        if len(pieces) == 1 and pieces[0][1] == slice(0, pieces[0][0].n_features)
        else rejoined(pieces)
    )


def shards_calibration(folder: StateFolder, features: slice) -> ScoreCalibration | None:
    """Return that of these features, if shards saved the folder with theirs."""
    pieces = [
        (name, own) for name, own in _pieces(folder, features) if f"calibration-{name}" in folder.names()
    ]
    parts = [
        state.restored(ScoreCalibration, "", folder.read(f"calibration-{name}")).select(own)
        for name, own in pieces
    ]
    return ScoreCalibration.side_by_side(parts) if parts else None


def save_shard(folder: StateFolder, features: slice, shard: Shard) -> None:
    name = f"shard-{features.start}-{features.stop}"
    folder.write(name, state.to_arrays(shard.learner))
    folder.write(f"calibration-{name}", state.to_arrays(shard.calibration))


def load_shard(folder: StateFolder, course: Course, features: slice) -> Shard:
    """Shards encode under their own atoms, so they go back to the stored version if that is slightly older."""
    learner = load_learner(folder, course, features)
    if calibration := shards_calibration(folder, features):
        return Shard(learner, calibration)
    progress, summaries = load_progress(folder, learner), learner.summaries
    if progress.encoder and progress.encoder.model is not learner.model and progress.segment_start is None:
        model = progress.encoder.model.select(features)
        summaries = summaries.moved(model.atoms - learner.model.atoms, summaries.mean_weight)
        learner = replace(learner, model=model, summaries=summaries)
    return Shard(learner, progress.calibration.select(features))


def save_timeline(folder: StateFolder, timeline: Timeline) -> None:
    folder.write("timeline", state.to_arrays(timeline))


def load_timeline(folder: StateFolder) -> Timeline:
    return (
        state.restored(Timeline, "", folder.read("timeline")) if "timeline" in folder.names() else Timeline()
    )


def stored_timeline(commit: Commit) -> tuple[Encoder | None, Timeline]:
    """Return the latest version's encoder, and the timeline that goes with it."""
    record, given = commit.record, commit.record.settings
    settings = LearnerSettings(
        **{name: given.get(name) for name in ("rank", "nonneg", "sparsity", "half_life")},  # type: ignore[arg-type]
        exact=given.get("exact") and tuple(map(float, given["exact"])),
        tensor=tuple(size for _, size in record.input.features) if given.get("tensor") else None,
    )
    folder, course = StateFolder(commit.place, str(record.position.frozen_state)), Course(settings, 0, 0)
    learner = load_learner(folder, course, slice(0, record.n_features))
    return load_progress(folder, learner).encoder, load_timeline(folder)
