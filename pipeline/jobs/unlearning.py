"""What the alerts change in a job's dictionary: marks keep entries from it, and a lasting change replaces a fit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ormf.batches import batches
from ormf.learner.online import Learner
from ormf.learner.stream import Progress
from ormf.monitoring.incidents import Incident, Status
from ormf.monitoring.learning import LOCAL_SHARE, quiet_rows
from ormf.monitoring.marks import Mark
from ormf.monitoring.signs import STILL
from ormf.monitoring.state import Detector
from ormf.pipeline.engine.job import Job
from ormf.pipeline.jobs.reading import row_times

_TIMES_AT_ONCE = 2**18


def in_samples(job: Job[Any], marks: Sequence[Mark], start: int, stop: int) -> tuple[Mark, ...]:
    """Return the marks on some stored samples, with their numbers for times. Late rows may split one."""
    found: list[list[Mark]] = [[] for _ in marks]
    for first, last in batches(start, stop, _TIMES_AT_ONCE) if marks else ():
        times = row_times(job, first, last).times
        for own, mark in zip(found, marks, strict=True):
            edges = first + np.flatnonzero(
                np.diff(np.r_[False, (mark.start <= times) & (times <= mark.end), False])
            )
            own += [replace(mark, start=low, end=high - 1) for low, high in edges.reshape(-1, 2).tolist()]
    return tuple(each for own in found for each in own)


def with_rank(progress: Progress, rank: int) -> Progress:
    """Pad a dictionary that was learned anew, since a store's rank never falls."""
    learner, encoder = progress.learner, progress.encoder
    if learner and learner.min_rank < rank:
        progress = replace(progress, learner=replace(learner, min_rank=rank))
    return (
        replace(progress, encoder=replace(encoder, rank=rank))
        if encoder and encoder.rank < rank
        else progress
    )


def following(learner: Learner, detector: Detector, changed: Sequence[Incident]) -> Learner:
    """Fit the features of changes that were adopted or undone to the rows that the detector now takes for usual.

    They are too far off for the robust fit to follow. Where many have changed, the dictionary grows by itself."""
    which = np.zeros(detector.width, bool)
    for incident in changed:
        if incident.status in (Status.ADOPTED, Status.RETURNED):
            which[[each.channel for each in incident.findings if each.sign != STILL]] = True
    if (
        not 0 < which.mean() <= LOCAL_SHARE
        or type(learner) is not Learner
        or detector.width != learner.n_features
    ):
        return learner
    rows = quiet_rows(detector).values
    rows = rows[np.isfinite(rows[:, which]).all(axis=1)][-detector.history.capacity // 8 :]
    if not len(rows) or learner.likelihood.keeps_sparse or learner.settings.tensor:
        return learner
    model = replace(learner.model, known=learner.model.known & ~which)
    return replace(replace(learner, model=model).without_samples().step(rows), n_seen=learner.n_seen)
