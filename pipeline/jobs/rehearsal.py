"""What a dry run foretells of time and disk, from the whole job in small on a few of the input's samples."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from numcodecs import Blosc

from ormf.errors import OrmfError
from ormf.kernels.threads import limit_threads
from ormf.learner.choosing import start_learner
from ormf.learner.encoding import Encoder
from ormf.learner.search import reporting
from ormf.learner.sizes import held_size, pilot_rows
from ormf.pipeline.budget import Cost
from ormf.pipeline.sources import Source
from ormf.pipeline.store.fields import Plan
from ormf.settings import LearnerSettings

T = TypeVar("T")

_ROWS, _ENTRIES = 1024, 2**23
_LONGEST_START = 10.0  # seconds
_METADATA_BYTES = 40_000
_FEATURE_BYTES = 370  # its sums, its law and its part of the detector


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def _start(settings: LearnerSettings, pilot: Any, max_rank: int) -> tuple[Encoder | None, float]:
    """Return the first model and its seconds. A long start is cut short, and is taken to be a third done."""
    began = time.perf_counter()

    def check(rank: int) -> None:
        if time.perf_counter() - began > _LONGEST_START:
            raise TimeoutError

    try:
        with reporting(check):
            return _timed(lambda: start_learner(settings, pilot, max_rank=max_rank).encoder)
    except TimeoutError:
        return None, 3 * _LONGEST_START


def rehearse(
    source: Source, plan: Plan, settings: LearnerSettings, cost: Cost, known_rank: int | None
) -> Cost:
    """Improve on `cost`, which comes from sizes alone. A job with a `known_rank` has no start to make."""
    n_samples, n_features = source.layout.n_samples, source.layout.n_features
    count, width = min(plan.batch, n_samples), plan.nonzeros or n_features
    if source.needs_restaging or count * width > 4 * _ENTRIES:
        return cost
    rows = pilot_rows(
        n_samples, min(plan.pilot, max(_ENTRIES // width, 64)), settings.seed, source.chunk_samples
    )
    pilot = (source.read_sparse_rows if plan.nonzeros else source.read_rows)(rows)
    pilot = pilot if settings.tensor or plan.nonzeros else pilot[:, :: 1 + pilot.size // (2 * _ENTRIES)]
    try:
        encoder, starting = _start(settings, pilot, known_rank or min(4 * plan.max_rank, n_features))
    except OrmfError:  # the whole input may be better than these samples
        return cost
    cost = replace(cost, fixed_seconds=0.3 + starting * (not known_rank))
    if plan.nonzeros or encoder is None:
        return cost
    some, reading = pilot[:_ROWS], _timed(lambda: source.read(n_samples - count, n_samples))[1]
    with limit_threads(1):
        encoder(some[:2])
        outliers, encoding = _timed(lambda: Blosc("lz4", 5, Blosc.NOSHUFFLE).encode(encoder(some).outliers))
    entry, rank = encoding / some.size, encoder.rank
    unrehearsed = (min(plan.pilot, n_samples) * n_features - pilot.size) * (not known_rank)
    held = n_samples * (n_samples < held_size(n_features)) * source.layout.dtype.itemsize
    return replace(
        cost,
        disk_per_sample=len(outliers) / some.size * n_features + 4 * rank + 8,
        seconds_per_sample=2 * reading / max(count, min(source.chunk_samples, n_samples))
        + 2 * entry * n_features,
        # Two copies of the dictionary in float32, and the state's atoms and slope in float64.
        fixed_disk=n_features * (24 * rank + _FEATURE_BYTES + held) + _METADATA_BYTES,
        fixed_seconds=cost.fixed_seconds + 8 * entry * max(unrehearsed, 0),
    )
