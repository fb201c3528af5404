"""`factorize`: any array, learned in one pass and encoded in another, or in the same once its model has settled."""

from __future__ import annotations

import pkgutil
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, cast

import numpy as np

from ormf.batches import Range
from ormf.errors import OrmfError
from ormf.learner import state, stream
from ormf.learner.encoding import Encoder, Encoding
from ormf.learner.fills import Fills
from ormf.learner.gaussian_encoder import GaussianEncoder
from ormf.learner.likelihoods.poisson import Poisson
from ormf.learner.online import Learner
from ormf.learner.time.filling import Timing
from ormf.learner.time.timeline import Timeline, without_time
from ormf.monitoring.incidents import Incident
from ormf.monitoring.marks import BAD, Mark, without_bad
from ormf.monitoring.state import Detector
from ormf.monitoring.surprise import Surprise
from ormf.pipeline import events
from ormf.pipeline.engine.ahead import Ahead
from ormf.pipeline.engine.executor import SavedState
from ormf.pipeline.engine.job import Destination, Encoded, Job, Learned
from ormf.pipeline.jobs import findings, surprises, tensor, unlearning
from ormf.pipeline.jobs.matrix_plans import WAITING_BYTES, MatrixPlanner
from ormf.pipeline.jobs.reading import JobExecutor, JobReader, ReadAhead, present, row_times
from ormf.pipeline.jobs.watching import Watching
from ormf.pipeline.options import FactorizeOptions
from ormf.pipeline.results import matrix_states
from ormf.pipeline.results.incidents import Log
from ormf.pipeline.sources import Source
from ormf.pipeline.sources.ranges import Ranges
from ormf.pipeline.store import checksums, listed
from ormf.pipeline.store.arrays import Slot
from ormf.pipeline.store.commit import Commit
from ormf.pipeline.store.fields import Details
from ormf.pipeline.store.places import Place
from ormf.pipeline.store.record import Record
from ormf.pipeline.store.schema import FEATURES, USUAL_VARIABLES, Variable
from ormf.pipeline.store.states import StateFolder
from ormf.settings import NOISE_MODELS, NoiseModel

_BOUNDS = "the least and the greatest value that each feature can have, and 1 if it is an angle in degrees"
_FILLS = "the estimate of each gap; NaN where a value was observed"


def stored_values(encoding: Encoding, fills: Fills | None) -> dict[str, Any]:
    values = {"codes": encoding.codes, "outliers": encoding.outliers, "outlier_score": encoding.score}
    return (
        values
        | {"largest_residual": encoding.largest}
        | ({"fills": fills.values, "fill_error": fills.errors} if fills else {})
    )


class MatrixJob(MatrixPlanner):
    kind = "matrix"
    options_type = FactorizeOptions
    is_divisible = gives_checksums = True

    def __init__(self, source: Source, options: FactorizeOptions) -> None:
        super().__init__(source, options)
        self.progress = stream.Progress()
        self.timeline, self.surprise = Timeline(), Surprise()
        self.marks: list[Mark] = []
        self.is_tainted = False
        """Whether the dictionary may have learned what has since been marked bad."""
        self.model_place: Place | None = None
        self.corrections = Ranges(())

    def attach(self, commit: Commit, model: Place | None) -> None:
        self.marks, self.model_place = Log.of(commit).marks, model
        self.is_tainted = any(each.verdict == BAD for each in self.marks[commit.record.details.n_marks :])

    def settings(self) -> dict[str, Any]:
        """As text for the penalties, since JSON has no infinity. The noise model is kept with the state."""
        settings = {name: value for name, value in asdict(self.chosen).items() if name != "noise"}
        settings["tensor"] = self.options.tensor or None
        return settings | {"exact": settings["exact"] and [repr(penalty) for penalty in settings["exact"]]}

    @classmethod
    def sharded(cls, options: FactorizeOptions) -> type[Job[Any]] | None:
        is_counts = NOISE_MODELS.get(options.noise, NoiseModel()).is_for_counts
        is_whole = options.exact or options.sparsity or options.tensor or is_counts
        return None if is_whole else pkgutil.resolve_name("ormf.pipeline.jobs.sharded:ShardedJob")

    @cached_property
    def course(self) -> stream.Course:
        plan = self.plan
        chunk = self.source.chunk_samples
        return stream.Course(
            self.chosen, plan.batch, plan.pilot, self.max_rank, chunk, self.scores_along_time, self.backend
        )

    @property
    def learner(self) -> Learner:
        assert self.progress.learner is not None
        return self.progress.learner

    @property
    def encoder(self) -> Encoder:
        # New features may come with nothing to learn.
        return self.progress.provisional or self.progress.encoder or self.learner.encoder

    @property
    def rank(self) -> int:
        return self.learner.encoder.rank

    def variables(self) -> dict[str, Variable | None]:
        description = "noise level of each feature; NaN where it was never observed"
        found: dict[str, Variable | None] = {
            "noise_history": Variable("version", (FEATURES,), "float32", description, in_units=True)
        }
        found |= {
            "largest_residual": Variable(
                "sample", (), "float32", "the largest residual that is no outlier, in noise levels"
            ),
            "bounds_history": Variable(
                "version", (("bound", 3), FEATURES), "float32", _BOUNDS, earlier=np.nan
            ),
        }
        is_frozen = self.progress.provisional or self.progress.encoder
        dtype = np.dtype(self.encoder.dtype if is_frozen else np.float32).name
        for name, description, kind in (
            ("fills", _FILLS, dtype),
            ("fill_error", "the standard error of each fill", "float32"),
        ):
            found[name] = Variable(
                "sample", (FEATURES,), kind, description, True, earlier=np.nan, on_demand=True
            )
        if self.plan.nonzeros:
            description = "each sample's outliers, as feature:residual with spaces between"
            found |= {"outliers": None, listed.NAME: Variable("sample", (), "string", description, True)}
        found |= tensor.factor_variables(self.source.layout) if self.chosen.tensor else {}
        if dtype == "float64":
            found |= {
                name: replace(USUAL_VARIABLES[name], dtype="float64")
                for name in ("codes", "dictionary_history")
            }
        return found

    def describe(self, details: Details) -> None:
        findings.describe(details, self.learner, self.encoder, self.timeline.timing)
        details.n_marks = details.n_marks if self.is_tainted else len(self.marks)
        n_features = self.source.layout.n_features
        details.is_short_of_memory = not self.chosen.rank and self.max_rank <= self.rank < n_features

    def _steps(self, stack: ExitStack, stop: int, marks: tuple[Mark, ...]) -> stream.Steps:
        # The plan has seen that sparse samples are counts, and a stored learner keeps its own likelihood.
        settings = replace(self.chosen, noise=Poisson.name) if self.plan.nonzeros else self.chosen
        course = replace(self.course, settings=settings)
        if self.executor.is_remote or stream.may_merge(self.chosen, self.source.layout.n_features):
            return stream.Steps(course, JobExecutor(self, marks))
        pool = stack.enter_context(ThreadPoolExecutor(1, thread_name_prefix="ormf-read"))
        return stream.Steps(course, stream.InProcess(ReadAhead(JobReader(self, marks), stop, pool)))

    def learn(self, start: int, stop: int) -> Generator[Learned]:
        if self.is_tainted and self.progress.segment_start is None:
            self._learn_anew(start)
        self.is_tainted = False
        yield from self._learned(start, stop)

    def _learn_anew(self, stop: int) -> None:
        """Sums cannot give back what a grown or a robust model has taken, so it starts from what the input has.

        If that is little, the model that it has is the better one."""
        marks = unlearning.in_samples(self, self.marks, 0, stop)
        bad = Ranges(
            (int(each.start), int(each.end) + 1)
            for each in marks
            if each.verdict == BAD and not each.channels
        )
        ranges = [(first, last) for first, last, is_sound in (present(self) - bad).split(0, stop) if is_sound]
        if sum(last - first for first, last in ranges) < min(stop / 4, self.plan.pilot):
            return
        self.progress, self.timeline = stream.Progress(), replace(self.timeline, timing=Timing())
        for each in ranges:
            for step in self._learned(*each):
                events.checkpoint("learning anew", step.stop, stop, "samples")
        self.progress = replace(self.progress, encoder=None)

    def _learned(self, start: int, stop: int) -> Generator[Learned]:
        first = start if self.progress.segment_start is None else self.progress.segment_start
        marks = unlearning.in_samples(self, self.marks, first, stop)
        with ExitStack() as stack:
            steps, stored = self._steps(stack, stop, marks), self.progress.encoder
            for end, progress in stream.learn(steps, self.progress, start, stop):
                provisional = progress.provisional or self.progress.provisional
                self.progress = (
                    unlearning.with_rank(progress, self.known_rank or 0) if self.marks else progress
                )
                if end == stop:
                    self._study_gaps(first, stop, JobExecutor(self, marks))
                loss, rejected, change = self.learner.curves.tolist()
                serves = provisional is not None and (
                    provisional is self.encoder
                    if end == stop
                    else provisional.serves_for(self.learner.encoder)
                )
                yield Learned(end, end == stop, loss, rejected, change, self.encoder is not stored, serves)

    def open_ahead(self, destination: Destination) -> Ahead[Encoded] | None:
        """The errors of fills are known only when the segment has ended."""
        if not (lanes := self.lanes_ahead) or "fills" in destination.wide_slots:
            return None
        most_waiting = WAITING_BYTES // (4 * self.plan.batch * (2 * self.rank + 4))
        return Ahead(lambda *read: destination.write(self.encode(*read)), lanes, most_waiting)

    @property
    def _in_time(self) -> GaussianEncoder | None:
        """The encoder, if the samples run along time and the model of time can serve it."""
        encoder = self.encoder
        is_served = isinstance(encoder, GaussianEncoder) and encoder.model.has_normal_codes
        return cast(GaussianEncoder, encoder) if self.scores_along_time and is_served else None

    def _study_gaps(self, start: int, stop: int, executor: JobExecutor) -> None:
        learner, seed = self.learner, self.options.seed
        if encoder := self._in_time:
            share, recent = learner.share_of(stop - start), self.timeline.recent
            sound = replace(recent, values=without_bad(recent.values, recent.times, self.marks))
            given = (
                replace(self.timeline, recent=sound),
                encoder,
                (start, stop),
                (share, learner.optimism, seed),
            )
            studied, surprise = executor.run(partial(surprises.studied, *given))
            self.timeline, self.surprise = replace(studied, recent=recent), surprise or self.surprise
        elif (
            isinstance(self.encoder, GaussianEncoder)
            and learner.has_gaps
            and learner.share_of(stop - start) > 0.1
        ):
            rows = self.course.drawn(start, stop, self.encoder.calibration_size)
            self.timeline = executor.run(partial(without_time, self.encoder, rows, learner.optimism, seed))

    def alerts(self, place: Place, record: Record) -> list[str] | None:
        if self._in_time:
            advance = partial(self.timeline.advanced, record.position.encoded, self.source.layout.n_features)
            self.timeline, self.is_watching = JobExecutor(self).run(advance), True
        if record.run_under_way.first < record.position.encoded:
            self._follow(*Watching(self, Commit(place, record), self.model_place, self.corrections).run())
        return None

    def _follow(self, detector: Detector, changed: list[Incident]) -> None:
        if (
            not self.model_place
            and (learner := unlearning.following(self.learner, detector, changed)) is not self.learner
        ):
            self.progress, self.is_watching = replace(self.progress, learner=learner), True

    def write_version(self, slots: dict[str, Slot]) -> None:
        if self.encoder.dtype(0).itemsize > slots["dictionary_history"].array.dtype.itemsize:
            raise OrmfError(
                "The data has an offset too large for this store's float32; give --overwrite to start over."
            )
        slots["dictionary_history"].write(self.encoder.dictionary[None])
        slots["noise_history"].write(self.encoder.noise[None])
        slots["bounds_history"].write(self.encoder.bounds[None])
        if self.chosen.tensor:
            tensor.write_factors(slots, self.source.layout, self.encoder.dictionary)

    def read(self, start: int, stop: int, limit: int) -> Any:
        if encoder := self._in_time:
            times = row_times(self, start, stop) if len(self.surprise.centre) else None
            return *self.timeline.with_margins(encoder, (start, stop), limit, JobReader(self)), times
        return JobReader(self).read(start, stop)

    def encode(self, start: int, stop: int, batch: Any) -> Encoded:
        more: dict[str, Any] = {}
        if encoder := self._in_time:
            series, own, times = batch
            (encoding, fills), batch = self.timeline.encode(encoder, series, own), series.values[own]
            if times:
                rows, weight = replace(times, values=batch), encoder.calibration.weights[0]
                encoding.score[1:] = self.surprise.raised(encoding.score[1:], rows, weight)
                more[surprises.ENDS] = rows[np.array([0, -1])]
        else:
            encoding = self.encoder(batch)
            fills = (
                None
                if self.plan.nonzeros
                else self.encoder.fills(batch, encoding, self.timeline.timing.error_factor)
            )
        values = stored_values(encoding, fills) | {"checksum": checksums.of_rows(batch)} | more
        if self.plan.nonzeros:
            values[listed.NAME] = listed.as_lists(values.pop("outliers"))
        return Encoded(start, stop, values, encoding.totals)

    def encode_ranges(
        self, ranges: Iterable[Range], destination: Destination, saved_state: SavedState
    ) -> Iterator[Encoded]:
        """The last run's last gaps are filled again first, since a write ends the chunk that it is in."""
        first, *_ = head = list(islice(ranges := iter(ranges), 1))
        if (
            (encoder := self._in_time)
            and first[0] == self.timeline.stop
            and "fills" in destination.wide_slots
        ):
            fills = JobExecutor(self).run(partial(self.timeline.revised, encoder, destination.limit))
            for name, values in zip(("fills", "fill_error"), fills or (), strict=False):
                destination.slot(name, first[0] - len(values)).write(values)
        found = super().encode_ranges(chain(head, ranges), destination, saved_state)
        if encoder:
            found = surprises.joined(
                self, self.surprise, encoder.calibration.weights[0], self.timeline, found
            )
        yield from found

    def take_corrections(self, old: Ranges, new: Ranges) -> None:
        self.timeline, self.corrections = self.timeline.without(old), new

    def add_features(self, count: int) -> None:
        self.progress = replace(self.progress, learner=self.learner.with_features(count), encoder=None)

    def save(self, folder: StateFolder) -> None:
        folder.write("state", state.to_arrays(self.learner))
        matrix_states.save_segment(folder, self.progress)
        matrix_states.save_timeline(folder, self.timeline)
        if len(self.surprise.centre):
            folder.write("surprise", state.to_arrays(self.surprise))

    def load(self, folder: StateFolder) -> None:
        everything = slice(0, self.source.layout.n_features)
        progress = matrix_states.load_progress(
            folder, matrix_states.load_learner(folder, self.course, everything)
        )
        if calibration := matrix_states.shards_calibration(folder, everything):
            encoder = progress.encoder and replace(progress.encoder, calibration=calibration)
            progress = replace(progress, encoder=encoder, calibration=calibration)
        self.progress, self.timeline = progress, matrix_states.load_timeline(folder)
        kept = folder.read("surprise") if "surprise" in folder.names() else {}
        self.surprise = state.restored(Surprise, "", kept)

    def load_model(self, folder: StateFolder) -> None:
        own = self.timeline
        self.load(folder)
        self.timeline = replace(own, timing=replace(self.timeline.timing, n_pending=1))
