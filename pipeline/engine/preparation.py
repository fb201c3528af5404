"""Before any work: open the input, see what is new in it, refuse what must be refused, and choose a plan."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ormf.errors import OrmfError
from ormf.kernels.threads import thread_count
from ormf.pipeline.budget import Budget, size_text
from ormf.pipeline.changes import continuity, upgrading
from ormf.pipeline.changes.arranged import Arranged, Arrangement, stretches
from ormf.pipeline.changes.diff import diff
from ormf.pipeline.changes.intake import Intake, can_resume, take_in
from ormf.pipeline.changes.survey import survey
from ormf.pipeline.engine.cluster import connect
from ormf.pipeline.engine.job import Job
from ormf.pipeline.engine.paths import check_apart
from ormf.pipeline.events import Outcome
from ormf.pipeline.options import StoreOptions
from ormf.pipeline.results.facts import shape_text
from ormf.pipeline.sources import Source, open_source
from ormf.pipeline.sources.base import Conventions
from ormf.pipeline.sources.files import UnlikeError
from ormf.pipeline.sources.matching import feature_names
from ormf.pipeline.sources.restaging import Restaged
from ormf.pipeline.sources.summary import describe_reading
from ormf.pipeline.sources.tables import is_time_name
from ormf.pipeline.sources.tables.dates import ORDERS
from ormf.pipeline.store.checksums import Checksums
from ormf.pipeline.store.commit import Commit
from ormf.pipeline.store.fields import Plan, Position
from ormf.pipeline.store.ledger import Entry, Ledger
from ormf.pipeline.store.places import Folder, Place
from ormf.pipeline.store.publishing import DRAFT
from ormf.pipeline.store.record import Record, require_record

_LEAST_FEATURE_BYTES = 16  # of a sample, an atom, a noise level and an outlier


class Preparation:
    """What it opens stays open until `stack` closes."""

    def __init__(
        self,
        job_type: type[Job[Any]],
        input: Any,
        place: Place,
        earlier: Record | None,
        options: StoreOptions,
        model: Place | None,
        faults: Mapping[str, str],
        stack: ExitStack,
    ) -> None:
        """`faults` are files that proved unreadable after they had been opened, each with the reason."""
        self.job_type, self.place, self.options, self.model = job_type, place, options, model
        self.budget = Budget(options.memory)
        self.earlier = earlier if earlier and earlier.position.learned else None
        """The record to go on from."""
        self.ledger = Ledger.load(place, self.earlier) if self.earlier else Ledger()
        """As the run will commit it."""
        self._model = Commit(model, require_record(model)) if model else None
        self.input = self._open(input, stack)
        """As it lies in its files."""
        self.notes = list(self.input.notes)
        check_apart(input, self.input, place, model)
        self.intake: Intake | None = None
        """None where a stopped run is finished first, so that it makes the segments that it would have made."""
        self._check_job()
        with self._unless_misread():
            self._check_input()
            self.source = self._arrange(faults)
        """With its rows as they are stored."""
        if not self.source.layout.n_samples and not options.live:
            raise OrmfError("; ".join(["The input has no samples", *self.notes, "check the path and --var."]))
        known = self.arguments | {
            "known_parts": self.ledger.parts,
            "known_features": feature_names(self.input.layout) or (),
            "conventions": self.input.status.conventions,
        }
        self.cluster = stack.enter_context(
            connect(options, input, Arrangement.of(self.source, **known), self.source, place)
        )
        if self.cluster:
            self.budget.allowed = int(min(self.budget.allowed, self.cluster.memory))
        self.reader: Source = self.source
        """What jobs read: the source, or its restaged copy."""
        self.plan = self.budget.first_fitting(self._plans())
        if self.reader is not self.source:
            stack.enter_context(self.reader)
        elif not self.cluster:  # after the plan, which must not depend on the number of cores
            self.source.spread((self.budget.allowed - self.budget.peak) // 2)
            self.budget.held = self.source.overhead_bytes + Checksums.n_bytes
            self.budget.require(self.new_job().cost(self.plan).memory)

    def _open(self, input: Any, stack: ExitStack) -> Source:
        options, like = self.options, self._model or (self.earlier and Commit(self.place, self.earlier))
        sample_dims = options.sample_dim or (self.earlier.input.sample_dim if self.earlier else ())
        sizes = self.earlier.input.features if self.earlier else ()
        self.arguments: dict[str, Any] = {
            "var": options.var or (self.earlier and self.earlier.input.variable),
            "conventions": self._conventions(),
            "sample_dims": sample_dims,
            "known_sizes": sizes,
        }
        known: dict[str, Any] = {
            "known_parts": self.ledger.parts,
            "known_features": continuity.stored_features(like) if like else (),
            "room": self.budget.room // 2,
        }
        try:
            source = open_source(input, **self.arguments, **known)
        except UnlikeError:
            if not (self.earlier and upgrading.is_outdated(self.earlier)):
                raise
            source = open_source(input, **self.arguments)  # to see whether an earlier release misread it
        if isinstance(input, Source):
            return source
        layout, long = (
            stack.enter_context(source).layout,
            [dim for dim, n in source.layout.features.items() if n > 1],
        )
        may_grow = like or options.live or sample_dims or source.parts or is_time_name(layout.sample_dim)
        if (
            layout.n_samples == 1 and len(long) > 1 and not may_grow
        ):  # a first axis of length 1 is only a wrapping
            self.arguments["sample_dims"] = (long[0],)
            return stack.enter_context(open_source(input, **self.arguments))
        return source

    def _conventions(self) -> Conventions:
        """The job's own, or else its model's."""
        given, record = self.options.date_order, self.earlier or (self._model and self._model.record)
        conventions = upgrading.conventions_of(record) if record else Conventions()
        if given not in (None, *ORDERS):
            raise OrmfError(f"--date-order must be one of {', '.join(ORDERS)}, not {given!r}.")
        if not self.earlier:  # the model's data may have come from another logger
            return replace(conventions, date_order=given, dim=None)
        if given and conventions.date_order not in (None, given):
            raise continuity.Mismatch(
                f"The dates of {self.place.label} were read as {conventions.date_order}, not {given}; "
                "leave out --date-order, or give --overwrite to start over."
            )
        return replace(conventions, date_order=conventions.date_order or given)

    @contextmanager
    def _unless_misread(self) -> Iterator[None]:
        earlier, ledger, source = self.earlier, self.ledger, self.input
        try:
            yield
        except continuity.Mismatch as mismatch:
            if not (earlier and upgrading.is_outdated(earlier) and earlier.kind == "matrix"):
                raise
            origin, known = source.identity.removesuffix(f"#{source.variable}"), earlier.input
            is_asked_alike = known.variable == source.variable and known.sample_dim == [
                *self.arguments["sample_dims"]
            ]
            if not (is_asked_alike and continuity.input_of(Commit(self.place, earlier)) == origin):
                raise
            if upgrading.has_its_input(ledger, source):
                problem = f"An earlier release misread this input for {self.place.label}"
                raise continuity.Misread(f"{problem}; {continuity.START_OVER}.") from None
            hint = " An earlier release made it, and may have misread this table." * bool(source.status.roles)
            raise continuity.Mismatch(f"{mismatch}{hint}") from None

    def _check_job(self) -> None:
        source, model = self.input, self._model
        if not source.layout.n_features:
            raise OrmfError("The input has no features; check --var and --sample-dim.")
        # Before the job is made, which may itself allocate for each feature.
        least, budget = _LEAST_FEATURE_BYTES * source.layout.n_features, self.budget
        if least > 4 * max(budget.allowed, budget.libraries):
            raise OrmfError(
                f"A sample has {source.layout.n_features:,} features, which take at least {size_text(least)} of "
                f"memory, and {size_text(budget.allowed)} is allowed; check --sample-dim, or give fewer features."
            )
        self.settings = self.job_type(source, self.options).settings() | (
            {"model": model.place.label} if model else {}
        )
        if model:
            continuity.check_features(model, source.layout, "give data like the model's", by_name=False)
        if self.earlier:
            earlier = Commit(self.place, self.earlier)
            continuity.check_settings(earlier, self.job_type.kind, self.settings)
            if model and model.record.rank < self.earlier.rank:
                raise continuity.Mismatch(f"{model.place.label} was learned anew; {continuity.START_OVER}.")

    def _check_input(self) -> None:
        if self.earlier:
            continuity.check_samples(earlier := Commit(self.place, self.earlier), self.input)
            continuity.check_features(earlier, self.input.layout, continuity.START_OVER)

    def _arrange(self, faults: Mapping[str, str]) -> Arranged:
        source, earlier, line = self.input, self.earlier, self.input.layout.line
        width = self._model.record.n_features if self._model else source.layout.n_features
        if unknown := (feature_names(source.layout) or [])[width:]:
            self.notes.append(
                f"{len(unknown):,} feature(s) that the model lacks are left out, such as {unknown[0]}"
            )
        commit, position = (Commit(self.place, earlier), earlier.position) if earlier else (None, Position())
        self.settled = self.ledger.cut(position.encoded // line, position.frozen // line)
        is_unfinished = position.encoded < position.target or position.reencoded is not None
        with ExitStack() as scratch:
            reader = upgrading.reader_of(source, commit, replace(self.settled), scratch)
            is_unfinished &= not reader.is_read_anew
            if earlier and is_unfinished and can_resume(reader, self.ledger, earlier.n_features, faults):
                changes = diff(*survey(reader, faults))
                if reader.n_stored:
                    continuity.check_same_data(reader, changes)
                return self._view(changes.entries, reader.n_stored, earlier.n_features)
            if earlier and not reader.n_stored:
                if self.place.url.endswith(DRAFT):  # which must not replace a result with any other input's
                    continuity.check_same_data(reader, diff(*survey(reader, faults)))
                reader, self.earlier = upgrading.reader_of(source, None, Ledger(), scratch), None
            n_doubled, how = upgrading.undouble(reader), (self.options.live, self.job_type.learns_all)
            intake = self.intake = take_in(reader, *survey(reader, faults), width, *how)
            if self.earlier:
                continuity.check_same_data(reader, intake.changes)
        self.ledger, intake.events["doubled"] = intake.ledger, {"": n_doubled}
        if self.earlier and not self.ledger.fresh:  # new features wait for their first rows
            width = self.earlier.n_features
        return self._view(self.ledger.entries, reader.n_stored, width)

    def _view(self, entries: list[Entry], encoded: int, width: int) -> Arranged:
        """The stored rows where these files have them, and the run's own in the files that it takes them from."""
        pending = [(each.stored, each.length, each.name, each.step) for each in self.ledger.pending(encoded)]
        target = encoded + sum(length for _, length, _, _ in pending)
        return Arranged(self.input, stretches(entries, encoded) + pending, target, width)

    @property
    def n_new(self) -> int:
        return self.source.layout.n_samples - (self.earlier.position.encoded if self.earlier else 0)

    def new_job(self) -> Job[Any]:
        job = self._running_type(self.reader, self.options)
        if self.earlier:
            job.known_rank = self.earlier.rank
        elif self._model:
            job.known_rank = self._model.record.rank
        job.executor, job.budget = self.cluster or job.executor, self.budget.room
        return job

    def _plans(self) -> Iterator[tuple[Plan, int]]:
        """On a cluster, features are divided among the workers only if nothing else will do."""
        reads_old = self.options.reencode or (self.earlier and self.earlier.position.reencoded is not None)
        first = 0 if reads_old else self.source.layout.n_samples - self.n_new
        scratch = Path(self.place.label).parent if isinstance(self.place, Folder) else None
        sharded = self.job_type.sharded(self.options) if self.cluster else None
        copies = self.cluster.threads if self.cluster else 1  # each of a worker's threads opens the input
        for job_type in (self.job_type, self.job_type, sharded or self.job_type):
            needs_restaging = self.source.needs_restaging
            self.reader = Restaged(self.source, scratch, first) if needs_restaging else self.source
            self._running_type = sharded if sharded and needs_restaging else job_type
            self.budget.held = copies * self.reader.overhead_bytes + Checksums.n_bytes
            job = self.new_job()
            for plan in [self.earlier.plan] if self.earlier else job.plans():
                yield plan, job.cost(plan).memory
            self.source.shrink()

    def describe(self) -> Outcome:
        layout, job, new = self.input.layout, self.new_job(), self.n_new
        job.plan, cost = self.plan, job.cost(self.plan)
        cost = job.rehearsed(cost) if self.options.dry_run and new else cost
        width = self.cluster.width if self.cluster else thread_count()
        disk, seconds = (
            cost.fixed_disk + new * cost.disk_per_sample,
            cost.fixed_seconds + new * cost.seconds_per_sample / width,
        )
        facts = {
            "Input": f"samples {shape_text(layout.samples)}, features {shape_text(layout.features)}, {layout.dtype}",
            **(describe_reading(self.input) if self.job_type.kind in ("matrix", "video") else {}),
            "New samples": f"{new:,}, in minibatches of {self.plan.batch:,}",
            "Peak memory": str(self.budget),
            "Disk": f"about {size_text(disk)}, depending on the outliers",
            "Time": f"about {max(seconds, 1):.0f} s" if seconds < 120 else f"about {seconds / 60:,.0f} min",
        }
        if self.reader is not self.source:
            facts["Scratch space"] = (
                f"{size_text(new * layout.n_features * layout.dtype.itemsize)}, to reorder chunks"
            )
        found = {"new_samples": new, "peak_memory": self.budget.peak, "disk": disk, "seconds": seconds}
        return Outcome(
            self.place.label,
            facts,
            found | asdict(self.plan),
            (*self.notes, *(self.intake.notes(layout.line) if self.intake else ())),
        )
