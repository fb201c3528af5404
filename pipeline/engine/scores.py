"""Scores along time, which take in the recent past. It is done as samples are stored, one after another, so
it does not matter who encoded them or in what ranges."""

from __future__ import annotations

import numpy as np

from ormf.kernels.recent import running_scores
from ormf.pipeline.changes.arranged import Arranged
from ormf.pipeline.sources.base import Source
from ormf.pipeline.sources.tables import is_time_name
from ormf.pipeline.store.record import Record

_GLANCE = 256


def runs_along_time(source: Source) -> bool:
    """By the dimension's name, or by dates that rise. A late row or a change of the clock does not undo that."""
    layout = source.layout
    if layout.line != 1 or is_time_name(layout.sample_dim):
        return layout.line == 1
    times = source.sample_coords(max(layout.n_samples - _GLANCE, 0), layout.n_samples).get(layout.sample_dim)
    if times is None or not (times.dtype.kind == "M" or "calendar" in times.attrs):
        return False
    return bool(np.count_nonzero(times.values[1:] > times.values[:-1]) >= 0.9 * (len(times) - 1))


def with_recent_past(record: Record, view: Arranged, start: int, scores: np.ndarray) -> np.ndarray:
    """The record keeps the next sample's number and the level that it starts from. A sample that came late, and
    one that follows it, starts afresh, since what was stored before it is not its past."""
    stop, (expected, level) = start + len(scores), record.details.recent_score or (0, 1.0)
    cuts = [each for each in view.breaks if start <= each < stop and view.has(each - 1, each)]
    found = []
    for number, piece in enumerate(np.split(scores.astype(np.float32), np.array(cuts, int) - start)):
        smoothed, level = running_scores(piece, level if expected == start and not number else 1.0)
        found.append(smoothed)
    record.details.recent_score = stop, level
    return np.concatenate(found)
