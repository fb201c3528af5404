"""What runs on a dask worker, and what a worker keeps from one call to the next."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ormf.device import find_device
from ormf.errors import OrmfError
from ormf.kernels.threads import limit_threads, serial_blas
from ormf.pipeline.engine.arranged import Arrangement
from ormf.pipeline.engine.job import Encoded, Job
from ormf.pipeline.engine.overlap import Range, WriteBehind
from ormf.pipeline.engine.plan import Plan
from ormf.pipeline.engine.restaging import Restaged
from ormf.pipeline.options import StoreOptions
from ormf.pipeline.sources import Source
from ormf.pipeline.store.arrays import Slot
from ormf.pipeline.store.places import ROOT, Place
from ormf.pipeline.store.states import StateFolder
from ormf.shard import Shard


@dataclass(frozen=True)
class Spec:
    """How a worker opens the input of one run."""

    token: str
    input: str
    options: StoreOptions
    arrangement: Arrangement

    def open(self) -> Source:
        return self.arrangement.open(self.input)


@dataclass(frozen=True)
class Order:
    """All that encoding a range of samples needs."""

    spec: Spec
    job_type: type[Job[Any]]
    plan: Plan
    state: StateFolder
    slots: dict[str, Slot]
    limit: int


@dataclass
class _Holdings:
    resources: ExitStack = field(default_factory=ExitStack)
    shards: dict[str, ReadingShard] = field(default_factory=dict)
    """By worker, since several may share a process."""
    jobs: dict[int, tuple[str, Job[Any]]] = field(default_factory=dict)
    """For each of the worker's threads, a job and the name of the state that it has loaded."""


_runs: dict[str, _Holdings] = {}


def forget(token: str) -> None:
    if holdings := _runs.pop(token, None):
        for shard in holdings.shards.values():
            shard.close()
        holdings.resources.close()


def look(spec: Spec, n_samples: int, place: Place, mark: str | None) -> str | None:
    """What keeps this worker from taking part, if anything."""
    try:
        find_device(spec.options.device)
        with spec.open() as source:
            if source.layout.n_samples < n_samples:
                return "it sees a shorter input"
        place.get(ROOT)
    except (OrmfError, OSError) as error:
        return str(error)
    return None if mark is None or Path(mark).exists() else f"it does not see the folder of {place.label}"


def encode(order: Order, ranges: list[Range]) -> list[Encoded]:
    holdings, thread = _runs.setdefault(order.spec.token, _Holdings()), threading.get_ident()
    if thread not in holdings.jobs:
        source = holdings.resources.enter_context(order.spec.open())
        holdings.jobs[thread] = "", order.job_type(source, order.spec.options)
    loaded, job = holdings.jobs[thread]
    job.plan = order.plan
    if loaded != order.state.name:
        job.load(order.state)
        holdings.jobs[thread] = order.state.name, job

    def slot(name: str, start: int) -> Slot:
        return replace(order.slots[name], index=start // order.slots[name].line)

    narrow = []
    with limit_threads(1), serial_blas():  # the worker's other threads have tasks of their own
        for encoded in job.encode_ranges(ranges, order.limit, slot):
            for name in order.slots:
                slot(name, encoded.start).write(encoded.values.pop(name))
            narrow.append(encoded)
    return narrow


class ReadingShard(Shard):
    """A shard that reads its own features from the input, and writes its own outliers."""

    def __init__(self, spec: Spec, features: slice, first: int) -> None:
        super().__init__(features, find_device(spec.options.device))
        self.input = spec.open()
        self.source = (
            Restaged(self.input, None, first, features) if self.input.needs_restaging else self.input
        )
        self.behind = WriteBehind()
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="ormf-read")
        self._ahead: tuple[Range, Future[Any]] | None = None

    def _read(self, start: int, stop: int) -> Any:
        return self.device.stage(self.source.read(start, stop, self.features))

    def take(self, samples: Range, following: Range | None) -> None:
        is_ready = self._ahead is not None and self._ahead[0] == samples
        reading = self._ahead[1] if self._ahead and is_ready else self._reader.submit(self._read, *samples)
        self._ahead = following and (following, self._reader.submit(self._read, *following))
        self.load(reading.result())

    def take_rows(self, rows: np.ndarray) -> None:
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        self.load(
            np.concatenate([self.source.read(int(run[0]), int(run[-1]) + 1, self.features) for run in runs])
        )

    def write_outliers(self, slot: Slot) -> None:
        self.behind.submit(slot.write, self.outliers, self.features)

    def finish_writing(self) -> None:
        self.behind.wait()

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self.behind.close()
        self.source.close()
        self.input.close()


async def hold_shard(spec: Spec, ranges: dict[str, slice], first: int, dask_worker: Any) -> None:
    """Coroutines leave the worker's event loop free, so that it goes on answering its scheduler."""
    shards, address = _runs.setdefault(spec.token, _Holdings()).shards, dask_worker.address
    if address in shards:
        await asyncio.to_thread(shards.pop(address).close)
    if address in ranges:
        shards[address] = await asyncio.to_thread(ReadingShard, spec, ranges[address], first)


async def call_shard(
    token: str, function: Callable[..., Any], arguments: tuple[Any, ...], dask_worker: Any
) -> tuple[Any, Exception | None] | None:
    """The answer or the error, so that a failure here is told from a lost connection. None without a shard."""
    shard = _runs.get(token, _Holdings()).shards.get(dask_worker.address)

    def call() -> tuple[Any, Exception | None]:
        try:
            with limit_threads(dask_worker.state.nthreads), serial_blas():
                return function(shard, *arguments), None
        except Exception as error:
            return None, error

    return await asyncio.to_thread(call) if shard else None
