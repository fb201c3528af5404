"""A job's source and executor, as the learner's loop asks for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np
import pandas as pd

from ormf.batches import Range
from ormf.kernels.threads import limit_threads
from ormf.learner.stream import Reader
from ormf.learner.time.series import Series
from ormf.monitoring.marks import Mark, without_bad
from ormf.pipeline.changes.arranged import Arranged
from ormf.pipeline.engine.ahead import Ahead
from ormf.pipeline.engine.executor import Work
from ormf.pipeline.engine.job import Encoded, Job
from ormf.pipeline.sources.ranges import Ranges
from ormf.pipeline.sources.restaging import Restaged

T = TypeVar("T")


@dataclass(frozen=True)
class JobReader:
    job: Job[Any]
    marks: tuple[Mark, ...] = ()
    """With the numbers of samples for times. What they call bad is read as gaps, or as counts of 0."""
    ahead: Ahead[Encoded] | None = None

    def read(self, start: int, stop: int) -> Any:
        source = self.job.source
        batch = (source.read_sparse if self.job.plan.nonzeros else source.read)(start, stop)
        if self.ahead:
            self.ahead.offer(start, stop, batch)
        return without_bad(batch, np.arange(start, stop), self.marks)

    def read_rows(self, rows: np.ndarray) -> Any:
        source = self.job.source
        batch = (source.read_sparse_rows if self.job.plan.nonzeros else source.read_rows)(rows)
        return without_bad(batch, rows, self.marks)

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


def present(job: Job[Any]) -> Ranges:
    """Return the stored samples that the input still has."""
    return cast(Arranged, job.source.source if isinstance(job.source, Restaged) else job.source).present


def row_times(job: Job[Any], start: int, stop: int) -> Series:
    """Return some samples' times without values. They are their numbers if they do not run along time."""
    blank = np.zeros((stop - start, 0))
    if job.scores_along_time:
        return JobReader(job).series(start, stop, blank)
    return replace(Series.counted(blank), times=np.arange(start, stop, dtype=float))


class ReadAhead:
    """Where each minibatch must wait for the one before, the next is read during its step."""

    def __init__(self, reader: JobReader, limit: int, pool: ThreadPoolExecutor) -> None:
        self._reader, self._size, self._limit, self._pool = reader, reader.job.plan.batch, limit, pool
        self._ahead: dict[Range, Future[Any]] = {}

    def read(self, start: int, stop: int) -> Any:
        batch = (self._ahead.get((start, stop)) or self._pool.submit(self._reader.read, start, stop)).result()
        following = stop, min(stop + self._size, self._limit)
        read = limit_threads(1)(self._reader.read)
        self._ahead = {following: self._pool.submit(read, *following)} if stop < self._limit else {}
        return batch

    def read_rows(self, rows: np.ndarray) -> Any:
        return self._reader.read_rows(rows)


def with_reader(task: Callable[..., T], marks: tuple[Mark, ...], job: Job[Any], *arguments: Any) -> T:
    return task(JobReader(job, marks, job.ahead), *arguments)


def _on_what_was_read(compute: Callable[[Any], T], job: Job[Any], start: int, stop: int, read: Any) -> T:
    return compute(read)


@dataclass(frozen=True)
class JobExecutor:
    job: Job[Any]
    marks: tuple[Mark, ...] = ()

    def run(self, task: Callable[[JobReader], T]) -> T:
        return self.job.executor.run(self.job, partial(with_reader, task, self.marks))

    def total(
        self, read: Callable[[Reader, int, int], Any], compute: Callable[[Any], T], ranges: Sequence[Range]
    ) -> T:
        work = Work(partial(with_reader, read, self.marks), partial(_on_what_was_read, compute))
        return self.job.executor.total(self.job, work, ranges)
