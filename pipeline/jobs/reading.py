"""A job's source and executor, as the learner's loop asks for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from ormf.batches import Range
from ormf.kernels.threads import limit_threads
from ormf.learner.stream import Reader
from ormf.learner.time.series import Series
from ormf.pipeline.engine.executor import Work
from ormf.pipeline.engine.job import Job

T = TypeVar("T")


@dataclass(frozen=True)
class JobReader:
    job: Job[Any]

    def read(self, start: int, stop: int) -> Any:
        source = self.job.source
        return (source.read_sparse if self.job.plan.nonzeros else source.read)(start, stop)

    def read_rows(self, rows: np.ndarray) -> Any:
        source = self.job.source
        return (source.read_sparse_rows if self.job.plan.nonzeros else source.read_rows)(rows)

    def series(self, start: int, stop: int, values: np.ndarray) -> Series:
        """Rows count as one step apart where their labels are neither dates nor numbers."""
        source, times, clock = (
            self.job.source,
            np.arange(start, stop, dtype=float),
            np.full(stop - start, np.nan),
        )
        coords = source.sample_coords(start, stop)
        labels = coords[source.layout.sample_dim].values if source.layout.sample_dim in coords else times
        if labels.dtype.kind in "Mm":
            times = (labels - np.zeros((), labels.dtype)) / np.timedelta64(1, "s")
        elif labels.dtype.kind in "iuf":
            times = labels.astype(float)
        # A row that has left the input has no time, and no values either.
        times = pd.Series(times).ffill().bfill().fillna(0).to_numpy()
        if labels.dtype.kind == "M":
            clock = times + np.nan_to_num(
                coords["utc_offset"].values.astype(float) if "utc_offset" in coords else 0
            )
        return Series(values, times, clock)


class ReadAhead:
    """Where each minibatch must wait for the one before, the next is read during its step."""

    def __init__(self, job: Job[Any], limit: int, pool: ThreadPoolExecutor) -> None:
        self._reader, self._size, self._limit, self._pool = JobReader(job), job.plan.batch, limit, pool
        self._ahead: dict[Range, Future[Any]] = {}

    def read(self, start: int, stop: int) -> Any:
        batch = (self._ahead.get((start, stop)) or self._pool.submit(self._reader.read, start, stop)).result()
        following = stop, min(stop + self._size, self._limit)
        read = limit_threads(1)(self._reader.read)
        self._ahead = {following: self._pool.submit(read, *following)} if stop < self._limit else {}
        return batch

    def read_rows(self, rows: np.ndarray) -> Any:
        return self._reader.read_rows(rows)


def with_reader(task: Callable[..., T], job: Job[Any], *arguments: Any) -> T:
    return task(JobReader(job), *arguments)


def _on_what_was_read(compute: Callable[[Any], T], job: Job[Any], start: int, stop: int, read: Any) -> T:
    return compute(read)


@dataclass(frozen=True)
class JobExecutor:
    job: Job[Any]

    def run(self, task: Callable[[JobReader], T]) -> T:
        return self.job.executor.run(self.job, partial(with_reader, task))

    def total(
        self, read: Callable[[Reader, int, int], Any], compute: Callable[[Any], T], ranges: Sequence[Range]
    ) -> T:
        work = Work(partial(with_reader, read), partial(_on_what_was_read, compute))
        return self.job.executor.total(self.job, work, ranges)
