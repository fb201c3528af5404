"""A matrix job's `Surprise`: the rows that it is fitted to, and its part in the first score of each range."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, cast

from ormf.batches import Range
from ormf.learner.gaussian_encoder import GaussianEncoder
from ormf.learner.time.series import Series
from ormf.learner.time.timeline import Timeline, read_series
from ormf.monitoring.surprise import MOST_FEATURES, Surprise
from ormf.pipeline.engine.job import Encoded, Job
from ormf.pipeline.jobs.reading import JobExecutor, JobReader

ENDS = "ends"
"""The key in `Encoded.values` of a range's first and last row."""


def studied(
    timeline: Timeline,
    encoder: GaussianEncoder,
    segment: Range,
    terms: tuple[float, float, int],
    reader: JobReader,
) -> tuple[Timeline, Surprise | None]:
    """Return `Timeline.studied` under these `terms`, and a new surprise if that has measured any rows."""
    windows, noise = timeline.windows(encoder, segment, reader), encoder.model.noise
    timeline = timeline.studied(encoder, segment, *terms, windows)
    if not windows or len(noise) > MOST_FEATURES:
        return timeline, Surprise() if windows else None
    follows = len(windows) == 1 and timeline.stop == segment[0]
    return timeline, Surprise.fitted([timeline.recent] * follows + windows, noise)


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
