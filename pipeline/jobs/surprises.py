"""A matrix job's `Surprise`: the rows that it is fitted to, and its part in the first score of each range."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import numpy as np

from ormf.batches import Range
from ormf.learner.time import study
from ormf.learner.time.series import Series
from ormf.learner.time.timeline import Timeline, read_series
from ormf.monitoring.surprise import MOST_FEATURES, Surprise
from ormf.pipeline.engine.job import Encoded, Job
from ormf.pipeline.jobs.reading import JobExecutor, JobReader

ENDS = "ends"
"""The key in `Encoded.values` of a range's first and last row."""


def fitted(timeline: Timeline, segment: Range, noise: np.ndarray, reader: JobReader) -> Surprise:
    """Fit the rows that the model of time is measured on."""
    if len(noise) > MOST_FEATURES:
        return Surprise()
    windows = [read_series(reader, *each) for each in study.windows(*segment, len(noise))]
    if len(windows) == 1 and timeline.stop == segment[0]:
        windows.insert(0, timeline.recent)
    return Surprise.fitted(windows, noise)


def joined(
    job: Job[Any], surprise: Surprise, weight: float, timeline: Timeline, ranges: Iterator[Encoded]
) -> Iterator[Encoded]:
    """Each range hands its last row to the next here, since reading one row more may mean decoding a chunk more."""
    before = None
    for each in ranges:
        if ends := cast(Series | None, each.values.pop(ENDS, None)):
            if not before and each.start == timeline.stop:
                before = timeline.recent.tail(1)
            if not before and each.start:
                before = JobExecutor(job).run(partial(read_series, start=each.start - 1, stop=each.start))
            scores = each.values["outlier_score"]
            scores[:1] = surprise.raised(scores[:1], (before or ends[:1]) + ends[:1], weight)
            before = ends[1:]
        yield each
        del each
