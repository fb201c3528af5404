"""One run of a job on a store: the checks before it, its stretches of work, and its outcome."""

from __future__ import annotations

import copy
import os
import time
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import numpy as np

from ormf.errors import OrmfError
from ormf.kernels.threads import serial_blas, thread_count
from ormf.pipeline import continuity, events, figures
from ormf.pipeline.cluster import Cluster, connect
from ormf.pipeline.events import Outcome
from ormf.pipeline.job import Job
from ormf.pipeline.loop import Loop, encode_here
from ormf.pipeline.options import StoreOptions
from ormf.pipeline.plan import Plan, first_that_fits, library_bytes, memory_budget, size_text, too_large
from ormf.pipeline.restaging import Restaged
from ormf.pipeline.sources import QUIET_SECONDS, Source, open_source
from ormf.pipeline.store.places import Folder, Place, place_of
from ormf.pipeline.store.record import Record, read_record, require_record
from ormf.pipeline.store.schema import Schema
from ormf.pipeline.store.states import StateFolder
from ormf.pipeline.store.writer import Writer
from ormf.pipeline.verification import mismatched_samples

_CLOSER_LOOKS = 64
_FEW_SAMPLES = 50


def run_job(
    job_type: type[Job[Any]],
    input: Any,
    output: str | os.PathLike[str],
    options: StoreOptions,
    model: Place | None = None,
) -> Outcome:
    """Take what is new in `input` into the store at `output`. `input` is whatever `open_source` takes."""
    budget, place = memory_budget(options.memory), place_of(output)
    with ExitStack() as stack:
        if not options.dry_run:
            stack.enter_context(place.lock())
        stack.enter_context(serial_blas())
        run = _Run(job_type, input, place, options, model, stack)
        peak = run.choose_plan(budget)
        return run.describe_plan(peak, budget) if options.dry_run else run.execute()


def _is_inside(inner: str, outer: str) -> bool:
    return f"{inner.rstrip('/')}/".startswith(f"{outer.rstrip('/')}/")


class _Run:
    def __init__(
        self,
        job_type: type[Job[Any]],
        input: Any,
        place: Place,
        options: StoreOptions,
        model: Place | None,
        stack: ExitStack,
    ) -> None:
        self.job_type, self.place, self.options, self.model, self.stack = (
            job_type,
            place,
            options,
            model,
            stack,
        )
        found = read_record(place)
        self.earlier = found if found and found.position.learned and not options.overwrite else None
        self.known_parts = continuity.load_parts(place, self.earlier)
        self.source = open_source(
            input, var=options.var, sample_dims=options.sample_dim, known_parts=self.known_parts
        )
        if self.source is not input:
            stack.enter_context(self.source)
        self.reader: Source = self.source
        self.notes = list(self.source.notes)
        self.cluster: Cluster | None = None
        self.job = job_type(self.source, options)
        self.settings = self.job.settings() | ({"model": model.label} if model else {})
        self._check()
        self.available = self._count_available()
        self.cluster = stack.enter_context(connect(options, input, self.source, place))
        self.loop: Loop | None = None
        self.found: dict[str, Any] | None = None

    def _check(self) -> None:
        source, label = self.source, self.place.label
        origin = (
            place_of(source.identity.removesuffix(f"#{source.variable}")).label
            if "://" not in source.identity
            else source.identity.split("#")[0]
        )
        if source.identity and (
            _is_inside(origin, label) or (_is_inside(label, origin) and not source.parts)
        ):
            raise OrmfError(f"The output {label} overlaps the input; choose a path beside it.")
        if not source.layout.n_features:
            raise OrmfError("The input has no features; check --var and --sample-dim.")
        if self.model:
            if _is_inside(label, self.model.label) or _is_inside(self.model.label, label):
                raise OrmfError(f"The output {label} overlaps the model; choose a path beside it.")
            known = require_record(self.model).input
            continuity.check_features(
                known, source.layout, self.model.label, "give data like the model's", by_name=False
            )
        if self.earlier:
            continuity.check_settings(self.earlier, self.job.kind, self.settings, label)
            touched = continuity.check_input(self.earlier, self.known_parts, source, label)
            encoded = [row for row in touched if row < self.earlier.position.encoded]
            some = np.array(encoded[:: 1 + len(encoded) // _CLOSER_LOOKS], int)
            for row in mismatched_samples(self.place, self.earlier, source, some):
                raise continuity.rewritten(row, row + 1, label)

    def _count_available(self) -> int:
        source, line = self.source, self.source.layout.line
        available, is_recent = source.layout.n_samples, time.time() - (source.modified or 0) < QUIET_SECONDS
        taken = self.earlier.position.target if self.earlier else 0
        if source.unsettled and is_recent and (self.earlier or self.options.live):
            available = max((available - source.unsettled) // line * line, taken)
            if waiting := source.layout.n_samples - available:
                self.notes.append(
                    f"The last {waiting:,} sample(s) may not be written yet, and wait for a later run"
                )
        if not available and not self.options.live:
            raise OrmfError("; ".join(["The input has no samples", *self.notes, "check the path and --var."]))
        return available

    def _new_job(self) -> Job[Any]:
        job = self.job_type(self.reader, self.options)
        return self.cluster.adapt(job) if self.cluster else job

    def choose_plan(self, budget: int) -> int:
        """Returns the peak memory."""
        position = self.earlier.position if self.earlier else None
        first = (
            position.encoded if position and position.reencoded is None and not self.options.reencode else 0
        )
        for _ in range(2):
            scratch = self.place.folder.parent if isinstance(self.place, Folder) else None
            self.reader = (
                Restaged(self.source, scratch, first) if self.source.needs_restaging else self.source
            )
            job = self.job = self._new_job()
            fixed = library_bytes() + self.reader.overhead_bytes
            plans = [Plan(**self.earlier.plan)] if self.earlier else job.plans()
            plan, peak = first_that_fits(((each, fixed + job.cost(each).memory) for each in plans), budget)
            if plan:
                self.plan = plan
                if self.reader is not self.source:
                    self.stack.enter_context(self.reader)
                return peak
            self.source.shrink()
        raise too_large(peak, budget)

    def describe_plan(self, peak: int, budget: int) -> Outcome:
        layout, cost = self.source.layout, self.job.cost(self.plan)
        new = self.available - (self.earlier.position.encoded if self.earlier else 0)
        disk, seconds = new * cost.disk_per_sample, 2 + new * cost.seconds_per_sample / thread_count()
        facts = {
            "Input": f"samples {figures.shape_text(layout.samples)}, features {figures.shape_text(layout.features)}, {layout.dtype}",
            "New samples": f"{new:,}, in minibatches of {self.plan.batch:,}",
            "Peak memory": f"{size_text(peak)} of the {size_text(budget)} allowed",
            "Disk": f"about {size_text(disk)}, depending on the outliers",
            "Time": f"about {seconds:.0f} s" if seconds < 120 else f"about {seconds / 60:,.0f} min",
        }
        if self.reader is not self.source:
            facts["Scratch space"] = (
                size_text(new * layout.n_features * layout.dtype.itemsize) + ", to reorder the chunks"
            )
        found = {"new_samples": new, "peak_memory": peak, "disk": disk, "seconds": seconds} | asdict(
            self.plan
        )
        return Outcome(self.place.label, facts, found, tuple(self.notes))

    def _open_loop(self) -> Loop:
        """From the last commit, which is also how a stretch that failed is tried again."""
        record = read_record(self.place) if self.earlier or self.has_committed else None
        if record is None:
            described = continuity.describe(self.source, self.options.sample_dim)
            record = Record(self.job.kind, self.settings, asdict(self.plan), described)
        job = self._new_job()
        job.plan = self.plan
        writer = Writer(self.place, record, Schema(self.source.layout, self.plan, job.variables()))
        self.attempt.callback(writer.close)
        self.attempt.callback(job.close)
        if record.arrays:
            writer.tidy()
        model = self.model and StateFolder(self.model, require_record(self.model).position.frozen_state or "")
        encoder = self.cluster.encoder(job, writer.schema) if self.cluster else encode_here
        return Loop(job, writer, encoder, model)

    def _set_target(self, loop: Loop) -> None:
        """An unfinished target is reached first, so that a resumed run makes the same segments."""
        record, position = loop.record, loop.position
        if not record.run:
            figures.begin_run(record)
        if loop.is_done and position.target < self.available:
            continuity.add_probes(record, self.source, position.target, self.available)
            position.target, loop.parts = self.available, self.source.parts
        elif loop.is_done and self.wants_reencoding:
            position.reencoded = 0
        if position.reencoded is not None and position.target >= self.available:
            self.is_reencoding = True

    def _has_work(self, record: Record) -> bool:
        position = record.position
        return position.encoded < self.available or position.reencoded is not None or self.wants_reencoding

    def _stretch(self) -> bool:
        """Returns whether there is more to do."""
        try:
            loop = self.loop = self.loop or self._open_loop()
            self.is_reencoding = False
            self._set_target(loop)
            loop.advance()
            self.has_committed = True
            if self.is_reencoding and loop.is_done:
                self.wants_reencoding = False
            if self._has_work(loop.record):
                return True
            self.found = figures.end_run(self.place, loop.record, self.source.layout.line)
            loop.commit()
            return False
        except BaseException:
            self.loop = None
            self.attempt.close()
            raise

    def execute(self) -> Outcome:
        self.has_committed = False
        self.wants_reencoding = self.options.reencode and self.earlier is not None
        self.attempt = self.stack.enter_context(ExitStack())
        record = self.earlier
        if record is None and not self.available:
            return Outcome(self.place.label, {"New samples": "0"}, {"new_samples": 0}, tuple(self.notes))
        if record is None or record.run or self._has_work(record):
            events.progress("starting", 0, self.available - (record.position.encoded if record else 0))
            while events.stretch(self.cluster.persistently(self._stretch) if self.cluster else self._stretch):
                if events.stop_requested.is_set():
                    raise events.Stopped
            assert self.loop is not None and self.found is not None
            return self._outcome(self.loop.record, self.found)
        Writer(self.place, record, Schema(self.source.layout, self.plan, self.job.variables())).tidy()
        idle = copy.deepcopy(record)
        figures.begin_run(idle)
        return self._outcome(record, figures.end_run(self.place, idle, self.source.layout.line))

    def _label(self, sample: int) -> str:
        layout = self.source.layout
        step, *others = np.unravel_index(sample, tuple(layout.samples.values()))
        coordinate = self.source.sample_coords(int(step), int(step) + 1).get(layout.sample_dim)
        value = step if coordinate is None or "units" in coordinate.attrs else coordinate.values[0]
        if isinstance(value, np.datetime64):
            value = np.datetime_as_string(value, unit="auto")
        return " ".join(f"{dim} {each}" for dim, each in zip(layout.samples, (value, *others), strict=True))

    def _outcome(self, record: Record, found: dict[str, Any]) -> Outcome:
        if found["infinite"]:
            self.notes.append(f"{found['infinite']:,} infinite value(s) were taken as gaps")
        is_first = found["new_samples"] == record.position.encoded
        if (
            is_first
            and "rank_evidence" in record.details
            and not record.settings.get("rank")
            and self.available < _FEW_SAMPLES
        ):
            self.notes.append(
                "The rank was chosen from few samples, and a store keeps its rank; if more will come, give --rank"
            )
        facts = figures.describe_run(record, found, [self._label(sample) for sample, _ in found["unusual"]])
        rank = {"rank": record.arrays["codes"]["shape"][-1], "samples": record.position.encoded}
        return Outcome(
            self.place.label, facts, found | rank, tuple(self.notes), tuple(found["alerts"]), is_store=True
        )
