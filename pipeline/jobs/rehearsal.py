"""What a dry run foretells of time and disk, from the whole job in small on a few of the input's samples."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numcodecs import Blosc

from ormf.errors import OrmfError
from ormf.kernels.threads import limit_threads
from ormf.learner.choosing import start_learner
from ormf.learner.sizes import held_size
from ormf.pipeline.budget import Cost
from ormf.pipeline.sources import Source
from ormf.pipeline.store.fields import Plan
from ormf.settings import LearnerSettings

T = TypeVar("T")

_ROWS, _FEATURES = 1024, 1024
_METADATA_BYTES = 40_000


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def rehearse(source: Source, plan: Plan, settings: LearnerSettings, cost: Cost) -> Cost:
    (n_samples, n_features), count = (
        (source.layout.n_samples, source.layout.n_features),
        min(plan.batch, source.layout.n_samples),
    )
    if source.needs_restaging or count * n_features > 2**25:
        return cost
    batch, reading = _timed(lambda: source.read(n_samples - count, n_samples))
    some = np.ascontiguousarray(batch[-_ROWS:, :: -(-n_features // _FEATURES)])
    with limit_threads(1):
        try:
            encoder = start_learner(settings, some, max_rank=plan.max_rank).encoder
        except OrmfError:  # the whole input may be better than these samples
            return cost
        encoder(some[:2])
        outliers, encoding = _timed(lambda: Blosc("lz4", 5, Blosc.NOSHUFFLE).encode(encoder(some).outliers))
    entry, rank = encoding / some.size, encoder.rank
    held = (
        min(n_samples, held_size(n_features))
        * (n_samples < held_size(n_features))
        * source.layout.dtype.itemsize
    )
    return replace(
        cost,
        disk_per_sample=len(outliers) / some.size * n_features + 4 * rank + 8,
        seconds_per_sample=2 * reading / max(count, min(source.chunk_samples, n_samples))
        + 2 * entry * n_features,
        # Two copies of the dictionary in float32, and the state's atoms and slope in float64.
        fixed_disk=n_features * (24 * rank + 60 + held) + _METADATA_BYTES,
        fixed_seconds=0.3 + 8 * entry * min(plan.pilot, n_samples) * n_features,
    )
