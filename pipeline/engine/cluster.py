"""A job's graphs on dask.distributed. Workers read the input and write the result; the driver commits."""

from __future__ import annotations

import math
import os
import sys
import tempfile
import time
import uuid
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from ormf.batches import Range
from ormf.errors import OrmfError
from ormf.pipeline.changes.arranged import Arrangement
from ormf.pipeline.engine import workers
from ormf.pipeline.engine.executor import Executor, SavedState, Work
from ormf.pipeline.engine.job import Job, Learned
from ormf.pipeline.options import StoreOptions
from ormf.pipeline.sources import Source, require
from ormf.pipeline.sources.files import redact
from ormf.pipeline.store.places import Folder, Place
from ormf.pipeline.store.states import StateFolder

T = TypeVar("T")

_CONNECT_SECONDS = 10
_WAIT_SECONDS = 60
"""For workers to come, or to go on after a pause."""
_ATTEMPTS = 5
_PAUSE_SHARE = 0.8  # of its memory limit, at which dask pauses a worker
_FAN_IN = 8


@contextmanager
def connect(
    options: StoreOptions, input: Any, arrangement: Arrangement, source: Source, place: Place
) -> Iterator[Cluster | None]:
    """The cluster that the options name, or else the active client's, or None."""
    if not isinstance(input, str | os.PathLike):
        if options.cluster:
            raise OrmfError(
                "Workers cannot read an object in this process; write it to zarr and give the path."
            )
        yield None
        return
    with ExitStack() as stack:
        client = None
        if options.cluster:
            distributed = require("distributed", "cluster")
            try:
                client = distributed.Client(options.cluster, timeout=_CONNECT_SECONDS, set_as_default=False)
            except (OSError, ValueError):
                raise OrmfError(
                    f"No dask scheduler answers at {redact(options.cluster)}; check the address, and that it runs."
                ) from None
            stack.enter_context(closing(client))
        elif "distributed" in sys.modules:
            with suppress(ValueError):
                client = sys.modules["distributed"].default_client()
        if client is None:
            yield None
            return
        path = os.fspath(input)
        path = path if "://" in path else os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111 - globs too
        spec = workers.Spec(uuid.uuid4().hex, path, options, arrangement)
        stack.callback(client.run, workers.forget, spec.token, on_error="ignore")
        cluster = Cluster(client, spec)
        cluster.check(source, place)
        yield cluster


class Member(NamedTuple):
    address: str
    threads: int
    memory_limit: float
    is_paused: bool


class Cluster(Executor):
    is_remote = True

    def __init__(self, client: Any, spec: workers.Spec) -> None:
        self.client, self.spec = client, spec

    def present(self) -> list[Member]:
        try:
            if not self.client.nthreads():  # waiting would not count the paused ones
                self.client.wait_for_workers(1, timeout=_WAIT_SECONDS)
        except TimeoutError:
            raise OrmfError("The dask scheduler has no workers; start some with `dask worker`.") from None
        return [
            Member(address, each["nthreads"], each["memory_limit"] or math.inf, each["status"] == "paused")
            for address, each in self.client.scheduler_info(n_workers=-1)["workers"].items()
        ]

    @cached_property
    def members(self) -> list[Member]:
        """As they were when the run began."""
        return self.present()

    @property
    def threads(self) -> int:
        return max(each.threads for each in self.members)

    @property
    def width(self) -> int:
        return sum(each.threads for each in self.members)

    @property
    def memory(self) -> float:
        """What each worker can hold."""
        return min(each.memory_limit for each in self.members) * _PAUSE_SHARE

    def check(self, source: Source, place: Place) -> None:
        """Before any work: every worker reads the same input, and sees what is written at the output."""
        assert self.members
        with ExitStack() as stack:
            mark = None
            if isinstance(place, Folder) and not self.spec.options.dry_run:
                mark = stack.enter_context(
                    tempfile.NamedTemporaryFile(dir=place.folder.parent, prefix=".ormf-")
                ).name
            answers = self.client.run(
                workers.look, self.spec, source.layout.n_samples, place, mark, on_error="return"
            )
        for address, problem in answers.items():
            if problem:
                raise OrmfError(
                    f"The worker at {address} cannot take part ({str(problem).rstrip('.')}); "
                    "every worker needs ormf, and input and output on storage that all of them share."
                )

    def submit(self, function: Callable[..., Any], *arguments: Any, on: str | None = None) -> Any:
        """`on` is the worker that should run it, while that lives."""
        placed = {"workers": [on], "allow_other_workers": True} if on else {}
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "Sending large graph"
            )  # a model; scattered, it would die with a worker
            return self.client.submit(function, *arguments, pure=False, **placed)

    def result(self, future: Any, others: Sequence[Any] = ()) -> Any:
        """If it fails, `others` are waited for: a task that ran on would write after the lock is released."""
        distributed, paused_since = require("distributed", "cluster"), math.inf
        while True:
            try:
                return future.result(timeout=_WAIT_SECONDS / 12)
            except Exception:
                if future.status != "pending":
                    with suppress(Exception):
                        distributed.wait(list(others), timeout=_WAIT_SECONDS)
                    raise
            paused = [each.address for each in self.present() if each.is_paused]
            paused_since = min(paused_since, time.monotonic()) if paused else math.inf
            if time.monotonic() - paused_since > _WAIT_SECONDS / 2:
                self.client.cancel([future, *others])
                raise OrmfError(
                    f"The worker at {paused[0]} is paused for want of memory; give it more, or give a lower "
                    "--memory with --overwrite, and run again."
                )

    def _on_worker(self, job: Job[Any], state: StateFolder | None = None) -> workers.WorkerJob:
        return workers.WorkerJob(self.spec, type(job), job.plan, state)

    def run(self, job: Job[Any], function: Callable[[Any], T]) -> T:
        result: T = self.result(self.submit(self._on_worker(job), function))
        return result

    def total(
        self, job: Job[Any], work: Work[T], ranges: Sequence[Range], saved_state: SavedState | None = None
    ) -> T:
        """Each task takes neighbouring ranges, so that few chunks are read twice."""
        shared, on_worker = (
            self.submit(workers.merge, work),
            self._on_worker(job, saved_state() if saved_state else None),
        )
        # Left to itself, dask would keep the tasks on the worker that has `shared`.
        homes = [each.address for each in self.present() if not each.is_paused for _ in range(each.threads)]
        homes = (homes or [""]) * 2
        count = min(len(ranges), len(homes))
        groups = (ranges[len(ranges) * k // count : len(ranges) * (k + 1) // count] for k in range(count))
        parts = [
            self.submit(on_worker, partial(workers.add_up, group), shared, on=home)
            for group, home in zip(groups, homes, strict=False)
        ]
        result: T = self.result(self.merged(parts), parts)
        return result

    def merged(self, parts: list[Any]) -> Any:
        """The future sum of these futures, in their order."""
        while len(parts) > 1:
            parts = [
                self.submit(workers.merge, *parts[k : k + _FAN_IN]) for k in range(0, len(parts), _FAN_IN)
            ]
        return parts[0]

    def learn(
        self, job: Job[Any], start: int, stop: int, place: Place, saved_state: SavedState | None
    ) -> Generator[Learned]:
        """A job that cannot divide a step learns each segment on one worker."""
        if job.is_divisible:
            yield from job.learn(start, stop)
            return
        state, parcel = (
            saved_state() if saved_state else None,
            workers.Parcel(place, StateFolder.new(place).name),
        )
        steps, parcel = self.run(job, partial(workers.learn_segment, start, stop, state, parcel))
        job.load(parcel)
        yield from steps

    def persistently(self, work: Callable[[], T]) -> Callable[[], T]:
        """`work`, begun again from the last commit when a worker is lost."""
        lost = (CancelledError, require("distributed", "cluster").KilledWorker)

        def attempts() -> T:
            for _ in range(_ATTEMPTS):
                with suppress(*lost):
                    return work()
            raise OrmfError(
                "Workers keep dying; see their logs, give them more memory, and run again to resume."
            )

        return attempts
