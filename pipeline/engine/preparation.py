"""Before any work: open the input, refuse what must be refused, and choose a plan that fits."""

from __future__ import annotations

import io
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd
from zarr.storage import FsspecStore, LocalStore

from ormf.errors import OrmfError
from ormf.kernels.threads import thread_count
from ormf.pipeline.engine import continuity
from ormf.pipeline.engine.cluster import connect
from ormf.pipeline.engine.figures import shape_text
from ormf.pipeline.engine.job import Job
from ormf.pipeline.engine.plan import Plan, library_bytes, memory_budget, size_text, too_large
from ormf.pipeline.engine.restaging import Restaged
from ormf.pipeline.events import Outcome
from ormf.pipeline.options import StoreOptions
from ormf.pipeline.sources import QUIET_SECONDS, Source, open_source
from ormf.pipeline.store.places import Folder, Place
from ormf.pipeline.store.record import read_record, require_record
from ormf.pipeline.store.verification import mismatched_samples

_CLOSER_LOOKS = 64


def _is_inside(inner: str, outer: str) -> bool:
    inner, outer = (each if "://" in each else Path(each).resolve().as_posix() for each in (inner, outer))
    return f"{inner.rstrip('/')}/".startswith(f"{outer.rstrip('/')}/")


def _stores_behind(lazy: Any) -> list[str]:
    """The zarr stores that an object reads. A pickler visits all that it holds, and nothing is written."""
    found = []

    class Visitor(cloudpickle.Pickler):
        def persistent_id(self, each: Any) -> int | None:
            if isinstance(each, LocalStore):
                found.append(str(each.root))
            elif isinstance(each, FsspecStore):
                found.append(each.fs.unstrip_protocol(each.path).removeprefix("file://"))
            return 0 if isinstance(each, np.ndarray | pd.DataFrame | LocalStore | FsspecStore) else None

    with suppress(Exception):  # what cannot be pickled, such as an open HDF5 file, is no zarr store
        Visitor(io.BytesIO()).dump(lazy)
    return found


class Preparation:
    """What it opens stays open until `stack` closes."""

    def __init__(
        self,
        job_type: type[Job[Any]],
        input: Any,
        place: Place,
        options: StoreOptions,
        model: Place | None,
        stack: ExitStack,
    ) -> None:
        self.job_type, self.place, self.options, self.model = job_type, place, options, model
        self.budget = memory_budget(options.memory)
        found = read_record(place)
        self.earlier = found if found and found.position.learned and not options.overwrite else None
        """The record to go on from."""
        self.known_parts = continuity.load_parts(place, self.earlier)
        self.source = open_source(
            input, var=options.var, sample_dims=options.sample_dim, known_parts=self.known_parts
        )
        if self.source is not input:
            stack.enter_context(self.source)
        self.notes = list(self.source.notes)
        self.settings = job_type(self.source, options).settings() | ({"model": model.label} if model else {})
        self._check_paths(input)
        self._check_continuity()
        self.available = self._count_available()
        self.cluster = stack.enter_context(connect(options, input, self.source, place))
        self.reader: Source = self.source
        """What jobs read: the source, or its restaged copy."""
        self.plan, self.peak = self._choose_plan()
        if self.reader is not self.source:
            stack.enter_context(self.reader)

    def _check_paths(self, input: Any) -> None:
        source, label = self.source, self.place.label
        origin = source.identity.removesuffix(f"#{source.variable}")
        is_read = any(_is_inside(each, label) for each in ([origin] if origin else _stores_behind(input)))
        if is_read or (origin and _is_inside(label, origin) and not source.parts):
            raise OrmfError(f"The output {label} overlaps the input; choose a path beside it.")
        if self.model and (_is_inside(label, self.model.label) or _is_inside(self.model.label, label)):
            raise OrmfError(f"The output {label} overlaps the model; choose a path beside it.")

    def _check_continuity(self) -> None:
        source, label, earlier = self.source, self.place.label, self.earlier
        if not source.layout.n_features:
            raise OrmfError("The input has no features; check --var and --sample-dim.")
        if self.model:
            known, remedy = require_record(self.model).input, "give data like the model's"
            continuity.check_features(known, source.layout, self.model.label, remedy, by_name=False)
        if earlier:
            continuity.check_settings(earlier, self.job_type.kind, self.settings, label)
            touched = continuity.check_input(earlier, self.known_parts, source, label)
            encoded = [row for row in touched if row < earlier.position.encoded]
            some = np.array(encoded[:: 1 + len(encoded) // _CLOSER_LOOKS], int)
            for row in mismatched_samples(self.place, earlier, source, some):
                raise continuity.rewritten(row, row + 1, label)

    def _count_available(self) -> int:
        source, line = self.source, self.source.layout.line
        available, is_recent = source.layout.n_samples, time.time() - (source.modified or 0) < QUIET_SECONDS
        if source.unsettled and is_recent and (self.earlier or self.options.live):
            taken = self.earlier.position.target if self.earlier else 0
            available = max((available - source.unsettled) // line * line, taken)
            if waiting := source.layout.n_samples - available:
                self.notes.append(
                    f"The last {waiting:,} sample(s) may not be written yet, and wait for a later run"
                )
        if not available and not self.options.live:
            raise OrmfError("; ".join(["The input has no samples", *self.notes, "check the path and --var."]))
        return available

    @property
    def n_new(self) -> int:
        return self.available - (self.earlier.position.encoded if self.earlier else 0)

    def new_job(self) -> Job[Any]:
        job = self.job_type(self.reader, self.options)
        if self.earlier:
            job.known_rank = self.earlier.rank
        elif self.model:
            job.known_rank = require_record(self.model).rank
        return self.cluster.adapt(job) if self.cluster else job

    def peak_of(self, job: Job[Any], plan: Plan) -> int:
        return library_bytes() + self.reader.overhead_bytes + job.cost(plan).memory

    def _choose_plan(self) -> tuple[Plan, int]:
        reads_old = self.options.reencode or (self.earlier and self.earlier.position.reencoded is not None)
        first = 0 if reads_old else self.available - self.n_new
        scratch = Path(self.place.label).parent if isinstance(self.place, Folder) else None
        peaks = []
        for _ in range(2):
            self.reader = (
                Restaged(self.source, scratch, first) if self.source.needs_restaging else self.source
            )
            job = self.new_job()
            for plan in [Plan(**self.earlier.plan)] if self.earlier else job.plans():
                peaks.append(self.peak_of(job, plan))
                if peaks[-1] <= self.budget:
                    return plan, peaks[-1]
            self.source.shrink()
        raise too_large(min(peaks), self.budget)

    def describe(self) -> Outcome:
        layout, cost, new = self.source.layout, self.new_job().cost(self.plan), self.n_new
        disk, seconds = new * cost.disk_per_sample, 2 + new * cost.seconds_per_sample / thread_count()
        facts = {
            "Input": f"samples {shape_text(layout.samples)}, features {shape_text(layout.features)}, {layout.dtype}",
            "New samples": f"{new:,}, in minibatches of {self.plan.batch:,}",
            "Peak memory": f"{size_text(self.peak)} of the {size_text(self.budget)} allowed",
            "Disk": f"about {size_text(disk)}, depending on the outliers",
            "Time": f"about {seconds:.0f} s" if seconds < 120 else f"about {seconds / 60:,.0f} min",
        }
        if self.reader is not self.source:
            facts["Scratch space"] = (
                f"{size_text(new * layout.n_features * layout.dtype.itemsize)}, to reorder chunks"
            )
        found = {"new_samples": new, "peak_memory": self.peak, "disk": disk, "seconds": seconds}
        return Outcome(self.place.label, facts, found | asdict(self.plan), tuple(self.notes))
