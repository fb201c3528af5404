"""The one loop: learn a segment, freeze its dictionary, encode it, and commit every so often.

A segment that has a provisional dictionary is encoded ahead, as it is learned. That changes no result.
"""

from __future__ import annotations

import time
import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ormf.batches import Range, batches
from ormf.pipeline import events
from ormf.pipeline.changes.arranged import Arranged
from ormf.pipeline.engine import figures, scores
from ormf.pipeline.engine.job import Demand, Destination, Encoded, Job, Learned
from ormf.pipeline.sources.ranges import Ranges
from ormf.pipeline.store import checksums
from ormf.pipeline.store.commit import Commit
from ormf.pipeline.store.fields import EncodedAhead
from ormf.pipeline.store.ledger import NOWHERE, Ledger
from ormf.pipeline.store.places import Place
from ormf.pipeline.store.record import require_record
from ormf.pipeline.store.states import StateFolder
from ormf.pipeline.store.writer import Writer

COMMIT_SECONDS = 10.0
"""The work that a kill can cost. Commits that take long themselves are spaced further apart."""

_COORDINATE_ROWS = 2**18


class Model(NamedTuple):
    """Another store's last state, and what tells the version of its dictionary from any other."""

    state: StateFolder
    version: str

    @classmethod
    def at(cls, place: Place) -> Model:
        record = require_record(place)
        history, last = record.array(place, "dictionary_history"), record.position.versions - 1
        chunk = place.get(history.chunk_key((last, *[0] * (len(history.shape) - 1)))) or b""
        return cls(StateFolder(place, str(record.position.frozen_state)), f"{last} {zlib.crc32(chunk)}")


class Loop:
    def __init__(
        self,
        job: Job[Any],
        writer: Writer,
        view: Arranged,
        ledger: Ledger,
        model: Model | None,
    ) -> None:
        """With a `model`, that state is taken as it is and nothing is learned."""
        self.job, self.writer, self.model = job, writer, model
        self.record, self.position = writer.record, writer.record.position
        self.view, self.ledger, line = view, ledger, view.layout.line
        self._unlearned = Ranges((start * line, stop * line) for start, stop in ledger.unlearned)
        self._checksums = checksums.Checksums(self.position.encoded)
        view.checksums = None if job.gives_checksums else self._checksums
        self._is_saved = True
        self._deadline, self._commit_seconds = 0.0, 0.0
        self._with_coordinates = self.position.encoded
        job.attach(Commit(writer.place, self.record), model.state.place if model else None)
        if self.position.state:
            job.load(StateFolder(writer.place, self.position.state))
            if corrections := [each for each in ledger.fresh if each.replaces != NOWHERE]:
                old = Ranges(
                    (each.replaces * line, (each.replaces + each.length) * line) for each in corrections
                )
                new = Ranges((each.stored * line, (each.stored + each.length) * line) for each in corrections)
                job.take_corrections(old, new)
                self._is_saved = False

    @property
    def is_done(self) -> bool:
        return self.position.encoded == self.position.target and self.position.reencoded is None

    def advance(self) -> None:
        """One stretch of work, and its commit."""
        position = self.position
        self._deadline = time.monotonic() + max(COMMIT_SECONDS, COMMIT_SECONDS and 25 * self._commit_seconds)
        while not self.is_done:
            try:
                if position.encoded < position.frozen:
                    self._encode(position.encoded, position.frozen)
                elif position.frozen < position.target:
                    self._learn()
                else:
                    self._encode_again()
            except Demand:
                self.job.close_ahead()
                self._drop_ahead()
                self.writer.demand()
                if position.reencoded:  # the rows that were encoded again lack the new variables
                    position.reencoded, self.record.run_under_way.reencoded_totals = 0, None
            if self._is_time_to_commit():
                break
        began = time.monotonic()
        self.commit()
        self._commit_seconds = time.monotonic() - began

    def _is_time_to_commit(self) -> bool:
        return time.monotonic() >= self._deadline or events.stop_requested.is_set()

    def _adopt_model(self, model: Model) -> Generator[Learned]:
        self.job.load_model(model.state)
        is_new = self.record.details.model_version != model.version
        yield Learned(self.position.target, True, new_version=is_new)

    def _learn(self) -> None:
        position, job = self.position, self.job
        if self.model and self.record.details.model_state == self.model.state.name:
            position.learned = position.frozen = position.target
            return
        ranges = self._unlearned.split(position.learned, position.target)
        start, stop = next(((a, b) for a, b, is_skipped in ranges if not is_skipped), (0, 0))
        if start == stop and not self.model:
            position.learned = position.target
            self._freeze(False)
            return
        if position.versions and position.learned == position.frozen and not (job.learns_all or self.model):
            self.saved_state()  # to go back to, should the rows of the next segment leave the input
        is_whole = not any(
            is_skipped for *_, is_skipped in self._unlearned.split(position.encoded, position.target)
        )
        with closing(
            self._adopt_model(self.model)
            if self.model
            else job.executor.learn(
                job, start, stop, self.writer.place, self.saved_state if position.learned else None
            )
        ) as steps:
            for step in steps:
                if not self.record.arrays:  # nothing is written until the job has shown that it can learn
                    self.writer.create(job.rank)
                position.learned, self._is_saved = step.stop, False
                position.has_changed |= step.ends_segment and step.new_version
                if not self.model:
                    self._record_curves(step)
                is_last = step.ends_segment or self._is_time_to_commit()
                if step.is_provisional and is_whole:
                    self._encode_ahead(step, is_last)
                if step.ends_segment or not step.is_provisional:
                    job.close_ahead()
                # Rows that are not learned do not end a segment.
                if step.ends_segment and (step.stop < stop or step.stop == position.target):
                    self._freeze(step.is_provisional)
                self._report("learning")
                if is_last:
                    return

    def _encode_ahead(self, step: Learned, is_last: bool) -> None:
        position, job, run = self.position, self.job, self.record.run_under_way
        if not (job.ahead or step.ends_segment):
            if not position.versions:
                self.writer.declare(job.variables(), job.rank)
            # Arrays that have rows are enlarged only for a version that is certain.
            if job.rank == self.record.rank and not self._is_missing_a_variable():
                job.ahead = job.open_ahead(self._destination())
        if job.ahead:
            run.ahead = run.ahead or EncodedAhead(
                position.encoded, self.record.totals, run.totals, run.unusual
            )
            others = partial(self._encoded, self._destination())
            for encoded in job.ahead.taken(self._ranges(run.ahead.stop, step.stop), others, is_last):
                self._store(encoded, step.new_version or position.has_changed)

    def _drop_ahead(self) -> None:
        """Its rows may be written over only once a commit has given them up."""
        if self.record.run_under_way.ahead:
            self.writer.flush()
            self.record.run_under_way.ahead, self._deadline = None, 0.0

    def _record_curves(self, step: Learned) -> None:
        curves = {name: getattr(step, name) for name in ("loss", "outlier_share", "dictionary_change")}
        values = {
            name: np.array([value]) for name, value in (curves | {"learned_samples": step.stop}).items()
        }
        self.writer.append(self.position.minibatches, values)
        self.position.minibatches += 1

    def _is_missing_a_variable(self) -> bool:
        named = self.job.variables().items()
        return any(each and not each.on_demand and name not in self.record.arrays for name, each in named)

    def _freeze(self, is_provisional: bool) -> None:
        position, job, writer = self.position, self.job, self.writer
        if is_provisional:
            figures.keep_ahead(self.record)
        self._drop_ahead()
        if position.has_changed or not position.versions or self._is_missing_a_variable():
            writer.declare(job.variables(), job.rank)
            slots = {name: writer.slot(name, position.versions) for name in writer.along("version")}
            job.write_version(slots)
            position.versions += 1
        position.frozen, position.has_changed = position.learned, False
        position.frozen_state = position.state if self._is_saved else position.frozen_state
        self.job.describe(self.record.details)
        if self.model:
            details = self.record.details
            details.model_state, details.model_version = self.model.state.name, self.model.version

    def _destination(self) -> Destination:
        writer = self.writer
        slots = {name: writer.slot(name, 0) for name in writer.along("sample") if writer.schema.is_wide(name)}
        return Destination(slots, frozenset(writer.schema.unused), self.position.target)

    def _encoded(self, destination: Destination, ranges: Iterable[Range]) -> Iterator[Encoded]:
        return self.job.encode_ranges(ranges, destination, self.saved_state)

    def _ranges(self, start: int, stop: int) -> Iterator[Range]:
        """They end when it is time to commit, and those that are under way are then finished."""
        for each in batches(start, stop, self.job.plan.batch):
            if each[0] > start and self._is_time_to_commit() and each not in (self.job.ahead or ()):
                return
            yield each

    def _encode(self, start: int, stop: int) -> None:
        for encoded in self._encoded(self._destination(), self._ranges(start, stop)):
            self._store(encoded)
            self._report("encoding")
            del encoded

    def _store(self, encoded: Encoded, is_of_next_version: bool = False) -> None:
        job, values = self.job, encoded.values
        version = self.position.versions - 1 + is_of_next_version
        sums = (
            values.pop("checksum")
            if "checksum" in values
            else self._checksums.take(encoded.start, encoded.stop)
        )
        if job.scores_along_time and not job.has_own_scores:
            own = values["outlier_score"]
            values["outlier_score"] = scores.with_recent_past(self.record, self.view, encoded.start, own)
        versions = np.full(encoded.stop - encoded.start, version, np.int32)
        self.writer.append(encoded.start, values | {"dictionary_version": versions, checksums.NAME: sums})
        figures.add_encoded(self.record, encoded)

    def _encode_again(self) -> None:
        position = self.position
        start, stop, is_present = next(self.view.present.split(position.reencoded or 0, position.encoded))
        self._checksums.restart(start)
        if is_present:
            self._encode(start, stop)
        else:
            self.writer.keep_encoded(start, stop)
            position.reencoded = stop
        if position.reencoded == position.encoded:
            self.writer.switch_to_reencoded()
            self._checksums.restart(position.encoded)
            position.oldest_version = position.versions - 1
            run = self.record.run_under_way
            self.record.totals, run.reencoded_totals = run.reencoded_totals or self.record.totals, None

    def _report(self, phase: str) -> None:
        position, first = self.position, self.record.run_under_way.first
        if position.reencoded is not None:
            events.progress("encoding again", position.reencoded or 0, position.target)
        else:  # learning and encoding each count for half
            ahead = self.record.run_under_way.ahead
            done = (position.learned + (ahead.stop if ahead else position.encoded)) // 2
            events.progress(phase, done - first, position.target - first)

    def alerts(self) -> list[str] | None:
        """The job's. What it has learned in finding them goes into the next commit."""
        found = self.job.alerts(self.writer.place, self.record)
        self._is_saved &= not self.job.is_watching
        return found

    def saved_state(self) -> StateFolder:
        """The job's present state, in the store."""
        position = self.position
        if not self._is_saved:
            folder = StateFolder.new(self.writer.place)
            self.job.save(folder)
            position.state, self._is_saved = folder.name, True
            if position.learned == position.frozen:
                position.frozen_state = folder.name
        assert position.state is not None
        return StateFolder(self.writer.place, position.state)

    def commit(self) -> None:
        layout, encoded = self.view.layout, self.position.encoded
        for start, stop in batches(
            self._with_coordinates // layout.line, encoded // layout.line, _COORDINATE_ROWS
        ):
            self.writer.coordinates.append(
                layout.sample_dim, start, stop, self.view.sample_coords(start, stop)
            )
        self._with_coordinates = encoded
        if not self.record.input.ledger:
            self.ledger.save(self.writer.place, self.record)
        self.saved_state()
        self.record.order = self.ledger.order(encoded // layout.line)
        self.writer.commit()
