"""What runs on a dask worker, and what a worker keeps from one call to the next."""

from __future__ import annotations

import threading
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ormf.device import find_device
from ormf.errors import OrmfError
from ormf.kernels.threads import limit_threads, serial_blas
from ormf.pipeline.engine.arranged import Arrangement
from ormf.pipeline.engine.job import Encoded, Job
from ormf.pipeline.engine.overlap import Range
from ormf.pipeline.engine.plan import Plan
from ormf.pipeline.options import StoreOptions
from ormf.pipeline.sources import Source
from ormf.pipeline.store.arrays import Slot
from ormf.pipeline.store.places import ROOT, Place
from ormf.pipeline.store.states import StateFolder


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
    jobs: dict[int, tuple[str, Job[Any]]] = field(default_factory=dict)
    """For each of the worker's threads, a job and the name of the state that it has loaded."""


_runs: dict[str, _Holdings] = {}


def forget(token: str) -> None:
    if holdings := _runs.pop(token, None):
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
