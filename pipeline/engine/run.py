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
from ormf.pipeline.store import migration, publishing
from ormf.pipeline.store.places import Place, place_of
from ormf.pipeline.store.record import Position, Record, read_record, require_record
from ormf.pipeline.store.schema import Schema
from ormf.pipeline.store.states import StateFolder
from ormf.pipeline.store.writer import Writer


def run_job(
    job_type: type[Job[Any]],
    input: Any,
    output: str | os.PathLike[str],
    options: StoreOptions,
    model: Place | None = None,
) -> Outcome:
    """Take what is new in `input` into the store at `output`. `input` is whatever `open_source` takes."""
    return Run(job_type, input, output, options, model).finish()


def _label(source: Source, sample: int) -> str:
    layout = source.layout
    step, *others = np.unravel_index(sample, tuple(layout.samples.values()))
    coordinate = source.sample_coords(int(step), int(step) + 1).get(layout.sample_dim)
    value = step if coordinate is None or "units" in coordinate.attrs else coordinate.values[0]
    if isinstance(value, np.datetime64):
        value = np.datetime_as_string(value, unit="auto")
    return " ".join(f"{dim} {each}" for dim, each in zip(layout.samples, (value, *others), strict=True))


class Run:
    """Holds the store's lock and the open input until it is closed."""

    def __init__(
        self,
        job_type: type[Job[Any]],
        input: Any,
        output: str | os.PathLike[str],
        options: StoreOptions,
        model: Place | None = None,
    ) -> None:
        self.output = self.place = place_of(output)
        self.loop: Loop | None = None
        with ExitStack() as stack:
            if not options.dry_run:
                read_record(self.output)  # refuses a foreign path before a lock file is put beside it
                stack.enter_context(self.output.lock())
                found = read_record(self.output)
                self.output.delete([publishing.DRAFT])
                if options.overwrite and found and found.position.learned:
                    self.place = self.output.within(publishing.DRAFT)
            stack.enter_context(serial_blas())
            self.prepared = Preparation(job_type, input, self.place, options, model, stack)
            self.source, self.has_record = self.prepared.source, self.prepared.earlier is not None
            self._resources = stack.pop_all()

    @property
    def position(self) -> Position:
        earlier = self.prepared.earlier
        return self.loop.position if self.loop else earlier.position if earlier else Position()

    def describe(self) -> Outcome:
        """The plan."""
        return self.prepared.describe()

    def _close_loop(self) -> None:
        loop, self.loop = self.loop, None
        if loop:
            loop.job.close()
            loop.writer.close()

    def close(self) -> None:
        with self._resources:
            self._close_loop()

    def finish(self) -> Outcome:
        with closing(self):
            while (outcome := events.stretch(self.advance)) is None:
                pass
        return outcome

    def _writer(self, record: Record, job: Job[Any]) -> Writer:
        if record.arrays:
            migration.migrate(self.place, record)
            publishing.tidy(self.place, record)
        return Writer(self.place, record, Schema(self.source.layout, record, job.variables()))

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
            own = loop.job.alerts(self.place, loop.record)
            found = figures.end_run(self.place, loop.record, self.source.layout.line)
            found["alerts"] = found["alerts"] if own is None else own
            loop.commit()
            if self.place is not self.output:
                publishing.promote(self.output)
            return self._outcome(loop.record, found)
        except BaseException:
            self._close_loop()
            raise

    def advance(self) -> Outcome | None:
        """One stretch of work and its commit; None while there is more. After a failure it may be called again."""
        prepared, record = self.prepared, self.prepared.earlier
        if prepared.options.dry_run:
            return self.describe()
        if events.stop_requested.is_set():
            raise events.Stopped
        if record is None and not prepared.available:
            return Outcome(self.place.label, {"New samples": "0"}, {"new_samples": 0}, tuple(prepared.notes))
        if record and not record.run and not self._has_work(record):
            self._writer(record, prepared.new_job()).close()
            figures.begin_run(record)
            return self._outcome(record, figures.end_run(self.place, record, self.source.layout.line))
        if self.loop is None:
            events.progress("starting", 0, prepared.n_new)
        return (prepared.cluster.persistently(self._stretch) if prepared.cluster else self._stretch)()

    def _outcome(self, record: Record, found: dict[str, Any]) -> Outcome:
        notes = list(self.prepared.notes)
        if found["infinite"]:
            notes.append(f"{found['infinite']:,} infinite value(s) were taken as gaps")
        facts = figures.describe_run(record, found, [_label(self.source, row) for row, _ in found["unusual"]])
        found = found | {"rank": record.rank, "samples": record.n_samples}
        alerts = (*found["alerts"], *getattr(self.source, "alerts", ()))
        return Outcome(self.place.label, facts, found, tuple(notes), alerts, is_store=True)
