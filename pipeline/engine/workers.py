"""What runs on a dask worker, and what a worker keeps from one task to the next."""

from __future__ import annotations

import ctypes
import os
import platform
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ormf.batches import Range
from ormf.errors import OrmfError
from ormf.kernels.threads import limit_threads, serial_blas
from ormf.learner.choosing import find_backend
from ormf.pipeline.changes.arranged import Arrangement
from ormf.pipeline.engine.executor import Work
from ormf.pipeline.engine.job import Job, Learned
from ormf.pipeline.options import StoreOptions
from ormf.pipeline.sources import Source
from ormf.pipeline.sources.restaging import Restaged
from ormf.pipeline.store.fields import Plan
from ormf.pipeline.store.places import ROOT, Place
from ormf.pipeline.store.states import StateFolder

T = TypeVar("T")


@dataclass(frozen=True)
class Spec:
    """How a worker opens the input of one run."""

    token: str
    input: str
    options: StoreOptions
    arrangement: Arrangement

    def open(self) -> Source:
        return self.arrangement.open(self.input)


@dataclass
class _Holdings:
    resources: ExitStack = field(default_factory=ExitStack)
    jobs: dict[int, Job[Any]] = field(default_factory=dict)
    """One for each of the worker's threads, with an input of its own."""
    states: dict[int, str] = field(default_factory=dict)
    """The name of the state that each has loaded."""
    columns: dict[Range, Source] = field(default_factory=dict)


_runs: dict[str, _Holdings] = {}


@dataclass(frozen=True)
class WorkerJob:
    """How a worker makes its own copy of the driver's job."""

    spec: Spec
    job_type: type[Job[Any]]
    plan: Plan
    state: StateFolder | None = None

    def __call__(self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(job, *arguments)`."""
        holdings, thread = _runs.setdefault(self.spec.token, _Holdings()), threading.get_ident()
        if thread not in holdings.jobs:
            job = self.job_type(holdings.resources.enter_context(self.spec.open()), self.spec.options)
            job.plan = self.plan
            holdings.jobs[thread] = holdings.resources.enter_context(closing(job))
        if self.state and holdings.states.get(thread) != self.state.name:
            holdings.jobs[thread].load(self.state)
            holdings.states[thread] = self.state.name
        return alone(function, holdings.jobs[thread], *arguments)


def _keep_freed_memory(n_bytes: int) -> None:
    """dask starts workers with glibc set to hand back every freed block. Clearing the pages of each temporary
    array then takes as long as all the rest, so a run sets it aside while it lasts."""
    if "MALLOC_TRIM_THRESHOLD_" in os.environ and platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 4 * n_bytes or int(os.environ["MALLOC_TRIM_THRESHOLD_"]))
        libc.mallopt(mmap_threshold, n_bytes or 2**17)


def forget(token: str) -> None:
    _keep_freed_memory(0)
    if holdings := _runs.pop(token, None):
        holdings.resources.close()


def look(spec: Spec, n_samples: int, place: Place, mark: str | None) -> str | None:
    """What keeps this worker from taking part, if anything."""
    _keep_freed_memory(2**24)
    try:
        find_backend(spec.options.device)
        with spec.open() as source:
            if source.layout.n_samples < n_samples:
                return "it sees a shorter input"
        place.get(ROOT)
    except (OrmfError, OSError) as error:
        return str(error)
    return None if mark is None or Path(mark).exists() else f"it does not see the folder of {place.label}"


def add_up(ranges: Sequence[Range], job: Job[Any], work: Work[T]) -> T:
    return reduce(add, (work.compute(job, *each, work.read(job, *each)) for each in ranges))


def alone(function: Callable[..., T], *arguments: Any) -> T:
    """Call it on one thread, since the worker's others have tasks of their own."""
    with limit_threads(1), serial_blas():
        return function(*arguments)


def merge(*parts: T) -> T:
    return reduce(add, parts)


@dataclass(frozen=True)
class Parcel(StateFolder):
    """A state that travels in memory."""

    files: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)

    def write(self, name: str, arrays: dict[str, np.ndarray]) -> None:
        self.files[name] = arrays

    def read(self, name: str) -> dict[str, np.ndarray]:
        return self.files[name]


def learn_segment(
    start: int, stop: int, state: StateFolder | None, parcel: Parcel, loaded: Job[Any]
) -> tuple[list[Learned], Parcel]:
    """On a job of its own, since the worker's own job's state must stay the one that it loaded."""
    with closing(type(loaded)(loaded.source, loaded.options)) as job:
        job.plan = loaded.plan
        if state:
            job.load(state)
        steps = list(job.learn(start, stop))
        job.save(parcel)
    return steps, parcel


def columns(spec: Spec, first: int, features: slice) -> Source:
    """The input, for reading these features. Where its chunks run along the samples, they are restaged."""
    holdings = _runs.setdefault(spec.token, _Holdings())
    if (key := (features.start, features.stop)) not in holdings.columns:
        source = holdings.resources.enter_context(spec.open())
        if source.needs_restaging:
            source = holdings.resources.enter_context(Restaged(source, None, first, features))
        holdings.columns[key] = source
    return holdings.columns[key]
