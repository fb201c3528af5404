"""One run of a job on a store, as stretches of work that each end in a commit."""

from __future__ import annotations

import os
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

import numpy as np

from ormf.kernels.threads import serial_blas
from ormf.pipeline import events
from ormf.pipeline.engine import continuity, figures
from ormf.pipeline.engine.job import Job
from ormf.pipeline.engine.loop import Encoder, Loop, encode_here
from ormf.pipeline.engine.preparation import Preparation
from ormf.pipeline.events import Outcome
from ormf.pipeline.options import StoreOptions
from ormf.pipeline.sources import Source
from ormf.pipeline.store.places import Place, place_of
from ormf.pipeline.store.record import Record, read_record, require_record
from ormf.pipeline.store.schema import Schema
from ormf.pipeline.store.states import StateFolder
from ormf.pipeline.store.writer import Writer

_FEW_SAMPLES = 50


def run_job(
    job_type: type[Job[Any]],
    input: Any,
    output: str | os.PathLike[str],
    options: StoreOptions,
    model: Place | None = None,
) -> Outcome:
    """Take what is new in `input` into the store at `output`. `input` is whatever `open_source` takes."""
    place = place_of(output)
    with ExitStack() as stack:
        if not options.dry_run:
            read_record(place)  # refuses a foreign path before a lock file is put beside it
            stack.enter_context(place.lock())
        stack.enter_context(serial_blas())
        prepared = Preparation(job_type, input, place, options, model, stack)
        if options.dry_run:
            return prepared.describe()
        return stack.enter_context(closing(_Run(prepared))).execute()


def _label(source: Source, sample: int) -> str:
    layout = source.layout
    step, *others = np.unravel_index(sample, tuple(layout.samples.values()))
    coordinate = source.sample_coords(int(step), int(step) + 1).get(layout.sample_dim)
    value = step if coordinate is None or "units" in coordinate.attrs else coordinate.values[0]
    if isinstance(value, np.datetime64):
        value = np.datetime_as_string(value, unit="auto")
    return " ".join(f"{dim} {each}" for dim, each in zip(layout.samples, (value, *others), strict=True))


class _Run:
    def __init__(self, prepared: Preparation) -> None:
        self.prepared, self.place, self.source = prepared, prepared.place, prepared.source
        self.has_record = prepared.earlier is not None
        self.loop: Loop | None = None

    def close(self) -> None:
        loop, self.loop = self.loop, None
        if loop:
            loop.job.close()
            loop.writer.close()

    def _writer(self, record: Record, job: Job[Any]) -> Writer:
        writer = Writer(self.place, record, Schema(self.source.layout, self.prepared.plan, job.variables()))
        if record.arrays:
            writer.tidy()
        return writer

    def _open_loop(self) -> Loop:
        """From the last commit, which is also how a stretch that failed is tried again."""
        prepared, job = self.prepared, self.prepared.new_job()
        record = read_record(self.place) if self.has_record else None
        if record is None:
            described = continuity.describe(self.source, prepared.options.sample_dim)
            record = Record(job.kind, prepared.settings, asdict(prepared.plan), described)
        job.plan, writer, model = prepared.plan, self._writer(record, job), None
        if prepared.model:
            model = StateFolder(prepared.model, str(require_record(prepared.model).position.frozen_state))
        encoder: Encoder = encode_here
        if prepared.cluster:
            whole = prepared.job_type(prepared.reader, prepared.options)
            fits_a_worker = prepared.peak_of(whole, prepared.plan) <= prepared.budget
            encoder = prepared.cluster.share_out(job, writer.schema, fits_a_worker)
        return Loop(job, writer, encoder, model)

    def _needs_reencoding(self, record: Record) -> bool:
        return (
            self.prepared.options.reencode and record.position.oldest_version < record.position.versions - 1
        )

    def _has_work(self, record: Record) -> bool:
        position = record.position
        is_behind = position.encoded < self.prepared.available or position.reencoded is not None
        return is_behind or self._needs_reencoding(record)

    def _set_target(self, loop: Loop) -> None:
        """An unfinished target is reached first, so that a resumed run makes the same segments."""
        record, position, available = loop.record, loop.position, self.prepared.available
        if not record.run:
            figures.begin_run(record)
        if loop.is_done and position.target < available:
            continuity.add_probes(record, self.source, position.target, available)
            position.target, loop.parts = available, self.source.parts
        elif loop.is_done and self._needs_reencoding(record):
            position.reencoded = 0

    def _stretch(self) -> Outcome | None:
        """None while there is more to do."""
        try:
            loop = self.loop = self.loop or self._open_loop()
            self._set_target(loop)
            loop.advance()
            self.has_record = True
            if self._has_work(loop.record):
                return None
            found = figures.end_run(self.place, loop.record, self.source.layout.line)
            loop.commit()
            return self._outcome(loop.record, found)
        except BaseException:
            self.close()
            raise

    def execute(self) -> Outcome:
        prepared, record = self.prepared, self.prepared.earlier
        if record is None and not prepared.available:
            return Outcome(self.place.label, {"New samples": "0"}, {"new_samples": 0}, tuple(prepared.notes))
        if record and not record.run and not self._has_work(record):
            self._writer(record, prepared.new_job()).close()
            figures.begin_run(record)
            return self._outcome(record, figures.end_run(self.place, record, self.source.layout.line))
        events.progress("starting", 0, prepared.n_new)
        work = prepared.cluster.persistently(self._stretch) if prepared.cluster else self._stretch
        while (outcome := events.stretch(work)) is None:
            if events.stop_requested.is_set():
                raise events.Stopped
        return outcome

    def _outcome(self, record: Record, found: dict[str, Any]) -> Outcome:
        notes, rank = list(self.prepared.notes), record.arrays["codes"]["shape"][-1]
        if found["infinite"]:
            notes.append(f"{found['infinite']:,} infinite value(s) were taken as gaps")
        if not (self.prepared.earlier or self.prepared.model or record.settings.get("rank")):
            if found["new_samples"] < _FEW_SAMPLES:
                notes.append(
                    "The rank was chosen from few samples, and a store keeps its rank; if more will come, give --rank"
                )
            elif rank == self.prepared.plan.max_rank < self.source.layout.n_features // 2:
                notes.append(
                    f"{rank} is the highest rank that is chosen unasked in this memory; --rank can give more"
                )
        facts = figures.describe_run(record, found, [_label(self.source, row) for row, _ in found["unusual"]])
        found = found | {"rank": rank, "samples": record.position.encoded}
        return Outcome(self.place.label, facts, found, tuple(notes), tuple(found["alerts"]), is_store=True)
