"""One run of a job on a store, as stretches of work that each end in a commit."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ormf.batches import batches
from ormf.kernels.threads import serial_blas
from ormf.learner.search import reporting
from ormf.pipeline import events
from ormf.pipeline.changes import continuity
from ormf.pipeline.engine import adoption, untold
from ormf.pipeline.engine.ending import end_run
from ormf.pipeline.engine.job import Job
from ormf.pipeline.engine.loop import Loop, Model
from ormf.pipeline.engine.preparation import Preparation
from ormf.pipeline.events import Outcome
from ormf.pipeline.options import StoreOptions
from ormf.pipeline.sources.files import UnreadableError
from ormf.pipeline.sources.joined import set_aside
from ormf.pipeline.store import publishing
from ormf.pipeline.store.fields import Position
from ormf.pipeline.store.migration import migrate
from ormf.pipeline.store.places import Place, place_of
from ormf.pipeline.store.record import Record, read_record
from ormf.pipeline.store.schema import Schema
from ormf.pipeline.store.writer import Writer

_PATIENCE = 1.0  # seconds


def _rank_listener(position: Position) -> Callable[[int], None]:
    """Show a long search for the rank, which has no known end. It may be stopped while there is nothing to commit."""
    began, before, was_stopping = time.monotonic(), replace(position), events.stop_requested.is_set()

    def listen(rank: int) -> None:
        is_idle = (position.learned, position.encoded) == (before.learned, before.encoded)
        if is_idle and time.monotonic() - began >= _PATIENCE:
            tell = events.progress if was_stopping else events.checkpoint
            tell(f"trying rank {rank}", 0, position.target - position.learned, "samples")

    return listen


def run_job(
    job_type: type[Job[Any]],
    input: Any,
    output: str | os.PathLike[str],
    options: StoreOptions,
    model: Place | None = None,
) -> Outcome:
    """Take what is new in `input` into the store at `output`. `input` is whatever `open_source` takes."""
    return Run(job_type, input, output, options, model).finish()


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
        self.options = options
        self.loop: Loop | None = None
        self._preparation = partial(Preparation, job_type, input, options=options, model=model)
        self._faults: dict[str, str] = {}
        self._has_alerted = False
        self._notes: list[str] = []
        self._opened, self._must_prepare, self._has_advanced = ExitStack(), False, False
        with ExitStack() as stack:
            found = read_record(self.output)  # refuses a foreign path before a lock file is put beside it
            if not options.dry_run:
                stack.enter_context(self.output.lock())
                found = read_record(self.output)
            stack.enter_context(serial_blas())
            stack.enter_context(self._opened)
            self._begin(found)
            self._resources = stack.pop_all()

    def _begin(self, found: Record | None) -> None:
        """A result that overwrites another is a draft until it is whole, and is resumed like any other."""
        draft = self.output.within(publishing.DRAFT)
        try:
            self.place = draft if self.options.overwrite and found and found.position.learned else self.output
            self._prepare(None if self.options.overwrite else found)
        except continuity.Mismatch as mismatch:
            with suppress(continuity.Mismatch):
                if not self.options.overwrite and (drafted := read_record(draft)):
                    self.place = draft
                    return self._prepare(drafted)
            if not isinstance(mismatch, continuity.Misread):
                raise
            self.place = draft
            self._prepare(None)
            self.prepared.notes.append("An earlier release misread this input, so the result is made anew")
        if not self.options.dry_run:
            self.output.delete([publishing.DRAFT])
            self.place = self.output if self.place is self.output else self.output.within(publishing.DRAFT)

    def _prepare(self, earlier: Record | None) -> None:
        self._close_loop()
        self._opened.close()
        self.prepared: Preparation = self._preparation(
            self.place, earlier, faults=self._faults, stack=self._opened
        )
        self.prepared.notes += self._notes
        self._has_committed = self._must_prepare = False

    def keep_until_closed(self, model: ExitStack, notes: list[str]) -> None:
        """Take over a model that was made for this run, and what the user should be told of it."""
        self._resources.enter_context(model)
        self._notes, self.prepared.notes = notes, self.prepared.notes + notes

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

    def keep_alerts(self) -> None:
        """They could not be passed on, so the next run is to raise them again."""
        self._has_alerted = False

    def close(self) -> None:
        with self._resources:
            self._close_loop()
            if self._has_alerted:
                self.output.delete([untold.KEY])

    def finish(self) -> Outcome:
        with closing(self):
            while (outcome := events.stretch(self.advance)) is None:
                pass
        return outcome

    def advance(self) -> Outcome | None:
        """One stretch of work and its commit; None while there is more. After a failure it may be called again."""
        if self.options.dry_run:
            return self.describe()
        if events.stop_requested.is_set() and self._has_advanced:
            raise events.Stopped
        self._has_advanced = True
        if self._must_prepare:
            self._prepare(read_record(self.place))
        prepared = self.prepared
        if not prepared.source.layout.n_samples:
            return Outcome(self.place.label, {"New samples": "0"}, {"new_samples": 0}, self.describe().notes)
        try:
            return (prepared.cluster.persistently(self._stretch) if prepared.cluster else self._stretch)()
        except UnreadableError:
            if not self._find_faults():
                raise
            self._must_prepare = True
            return None

    def _find_faults(self) -> bool:
        """A file has proved unreadable past its beginning. Any others are found now, in one pass."""
        prepared, known = self.prepared, len(self._faults)
        source, line = prepared.source, prepared.source.layout.line
        encoded = prepared.earlier.position.encoded // line if prepared.earlier else 0
        spans = prepared.ledger.pending(encoded) if len(source.parts) > 1 else []
        for done, (name, _, start, length, *_) in enumerate(spans):
            events.checkpoint("checking", done, len(spans), "files")
            try:
                for first, last in batches(start * line, (start + length) * line, prepared.plan.batch):
                    source.read(first, last)
                    source.sample_coords(first // line, last // line)
            except UnreadableError as error:
                self._faults[name] = set_aside(error)
        return known < len(self._faults) < len(source.parts)

    def _open_record(self) -> tuple[Record, bool]:
        """The last commit's, and whether it has yet to hear of this run."""
        prepared, earlier = self.prepared, self.prepared.earlier
        if not earlier and not self._has_committed:
            described = continuity.describe(
                prepared.source, prepared.arguments["sample_dims"], self.place.label
            )
            return Record(prepared.job_type.kind, prepared.settings, prepared.plan, described), True
        record = read_record(self.place)
        assert record is not None
        publishing.tidy(self.place, record)
        is_behind = bool(earlier and record.input.ledger == earlier.input.ledger)
        migrate(self.place, record)
        return record, is_behind

    def _open_loop(self, record: Record, is_behind: bool) -> Loop:
        prepared, job = self.prepared, self.prepared.new_job()
        job.plan = prepared.plan
        writer = Writer(self.place, record, Schema(prepared.source.layout, record, job.variables()))
        if prepared.intake and is_behind:
            adoption.adopt(prepared, writer)
        model = Model.at(prepared.model) if prepared.model else None
        job.chunk_features = writer.schema.chunk_features
        if not record.run:
            adoption.take_note(prepared, record)
        return Loop(job, writer, prepared.source, prepared.ledger, model)

    def _needs_reencoding(self, record: Record) -> bool:
        position = record.position
        return self.options.reencode and position.oldest_version < position.versions - 1

    def _stretch(self) -> Outcome | None:
        """None while there is more to do. One that failed is tried again from the last commit."""
        prepared = self.prepared
        try:
            if self.loop is None:
                record, is_behind = self._open_record()
                if not (prepared.n_new or record.run or self._needs_reencoding(record)):
                    return self._without_work(record)
                events.progress("starting", 0, prepared.n_new)
                self.loop = self._open_loop(record, is_behind)
            loop, record = self.loop, self.loop.record
            if loop.is_done and self._needs_reencoding(record):
                loop.position.reencoded = 0
            with reporting(_rank_listener(loop.position)):
                loop.advance()
            self._has_committed = True
            if loop.is_done and not prepared.intake:  # the stopped run is finished; now for what is new
                self._must_prepare = True
            if not loop.is_done or self._must_prepare or self._needs_reencoding(record):
                return None
            return self._end(record, loop.alerts(), loop.commit)
        except BaseException:
            self._close_loop()
            raise

    def _without_work(self, record: Record) -> Outcome:
        """Nothing is written, unless files were touched, moved or deleted."""
        prepared, before = self.prepared, self.prepared.earlier
        assert before and prepared.intake
        adoption.take_note(prepared, record)

        def commit() -> None:
            is_same = (before.arrays, before.input) == (record.arrays, record.input)
            if not is_same or prepared.ledger.to_json() != prepared.settled.to_json():
                prepared.ledger.save(self.place, record)
                publishing.publish(self.place, record)

        return self._end(record, None, commit)

    def _end(self, record: Record, own_alerts: list[str] | None, commit: Callable[[], None]) -> Outcome:
        outcome = untold.with_untold(end_run(self.prepared, self.place, record, own_alerts), self.output)
        commit()
        if self.place is not self.output:
            publishing.promote(self.output)
        self._has_alerted = bool(outcome.alerts or outcome.figures["incidents"])
        return outcome
