"""`factorize`: any array, learned in one pass and encoded in another."""

from __future__ import annotations

import math
from bisect import bisect
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ormf.device import Device, find_device
from ormf.errors import OrmfError
from ormf.learner import Learner, state, with_noise_for
from ormf.learner.counts.encoding import encode
from ormf.learner.encoding import Encoder
from ormf.learner.memory import model_bytes, sparse_bytes, start_bytes, step_bytes
from ormf.learner.model import Model
from ormf.learner.scoring import Gauge, gauge_size
from ormf.learner.shards import rejoined
from ormf.learner.sizes import glance_size, held_size, minibatch_size, pilot_rows, pilot_size
from ormf.pipeline.budget import Cost
from ormf.pipeline.engine.job import Encoded, Job, Learned
from ormf.pipeline.engine.scores import runs_along_time
from ormf.pipeline.jobs import steps, tensor, watching
from ormf.pipeline.jobs.rehearsal import rehearse
from ormf.pipeline.options import FactorizeOptions
from ormf.pipeline.sources import Source
from ormf.pipeline.sources.ranges import batches
from ormf.pipeline.store import checksums, listed
from ormf.pipeline.store.arrays import Slot
from ormf.pipeline.store.fields import Details, Plan
from ormf.pipeline.store.places import Place
from ormf.pipeline.store.record import Record
from ormf.pipeline.store.schema import FEATURES, USUAL_VARIABLES, Variable
from ormf.pipeline.store.states import StateFolder
from ormf.settings import LearnerSettings

_CHUNK_ENTRIES, _SPARSE_CHUNK_FEATURES = 2**21, 2**16
_PLANNED_RANK = 32  # a higher one takes the memory that the plan leaves


class MatrixJob(Job[FactorizeOptions]):
    kind = "matrix"
    options_type = FactorizeOptions
    is_divisible = True
    usual_noise = "auto"

    def __init__(self, source: Source, options: FactorizeOptions) -> None:
        super().__init__(source, options)
        exact: Any = options.exact and tuple(map(float, options.exact))  # a store keeps them as text
        noise = self.usual_noise if options.noise == "auto" else options.noise
        self.chosen = LearnerSettings(
            options.rank, options.nonneg, options.sparsity, exact, options.half_life, options.seed, noise
        )
        if options.tensor:
            self.chosen = replace(self.chosen, tensor=tensor.feature_shape(source.layout))
        self.chosen.check_size(source.layout.n_samples, source.layout.n_features)
        self.device = find_device(options.device)
        self.learner: Learner | None = None
        self.encoder: Encoder | None = None
        """Of the last stored version."""
        self.pilot = np.zeros(0, int)
        """The samples of this segment that the start has learned."""
        self.is_learning = False
        """Whether a segment is under way."""
        self.segment = range(0)
        """The samples that are being learned, or were last."""
        self.gauge, self.scores_along_time = Gauge(), runs_along_time(source)
        self.watched: state.Arrays = {}
        """The watch's state."""
        self.stride = 1
        """The minibatches that the next step may take."""

    def settings(self) -> dict[str, Any]:
        """As text for the penalties, since JSON has no infinity. The noise model is kept with the state."""
        settings = {name: value for name, value in asdict(self.chosen).items() if name != "noise"}
        settings["tensor"] = self.options.tensor or None
        return settings | {"exact": settings["exact"] and [repr(penalty) for penalty in settings["exact"]]}

    def _nonzeros(self) -> int:
        """The values in a sample, if it is to be read as sparse: those of a sparse input under Poisson noise."""
        source, count = self.source, min(self.source.layout.n_samples, glance_size(1, is_sparse=True))
        if not (source.nonzeros and count) or self.chosen.noise == "gaussian":
            return 0
        if self.chosen.noise == "poisson" or self.budget < 0:
            return source.nonzeros  # too little memory is refused before anything is loaded
        return source.nonzeros * (
            with_noise_for(self.chosen, source.read_sparse(0, count)).noise == "poisson"
        )

    def plans(self) -> Iterator[Plan]:
        layout, given, chunk = self.source.layout, self.chosen.rank, self.source.chunk_samples
        nonzeros = self._nonzeros()
        batch, pilot = (
            size(self.chosen, layout.n_features, nonzeros) for size in (minibatch_size, pilot_size)
        )
        chunk_features = _SPARSE_CHUNK_FEATURES if nonzeros else max(_CHUNK_ENTRIES // batch, 1024)
        for shrink in (1, 2, 4, 8, 16):
            # Minibatches of whole chunks can be read side by side.
            unit = (
                math.lcm(chunk, layout.line)
                if steps.may_merge(self.chosen, layout.n_features) and chunk <= 4 * batch // shrink**2
                else layout.line
            )
            samples = max(batch // shrink // unit, 1) * unit
            rank = given or min(layout.n_features, max(_PLANNED_RANK // shrink, _PLANNED_RANK // 2))
            plan = Plan(samples, samples, chunk_features, max(pilot // shrink, 3 * rank), rank, nonzeros)
            yield plan
        yield from (replace(plan, max_rank=given or min(rank, fewer)) for fewer in (8, 4))

    @classmethod
    def sharded(cls, options: FactorizeOptions) -> type[Job[Any]] | None:
        from ormf.pipeline.jobs.sharded import ShardedJob

        is_whole = options.exact or options.sparsity or options.tensor or options.noise == "poisson"
        return None if is_whole else ShardedJob

    @property
    def features_held(self) -> int:
        """The most that one task works on."""
        return self.source.layout.n_features

    def _peak(self, plan: Plan, rank: int, lanes: int) -> int:
        layout, n_features = self.source.layout, self.features_held
        batch, pilot, size = (
            min(plan.batch, layout.n_samples),
            min(plan.pilot, layout.n_samples),
            layout.dtype.itemsize,
        )
        if plan.nonzeros:
            nonzeros = max(plan.nonzeros, self.source.nonzeros)
            work = max(
                sparse_bytes(pilot, n_features, rank, nonzeros, True),
                lanes * sparse_bytes(batch, n_features, rank, nonzeros),
            )
            return model_bytes(n_features, rank) + work
        # A lane holds a minibatch, the next, its outliers, and a chunk of them on its way to the store.
        lane = batch * n_features * (2 * size + 4) + 8 * min(batch * n_features, _CHUNK_ENTRIES)
        lane += step_bytes(batch, n_features, rank, self.executor.threads // lanes)
        starting = start_bytes(pilot, n_features, rank, size, self.executor.threads)
        starting += tensor.extra_bytes(self.chosen.tensor, rank)
        held = 3 * min(held_size(n_features), layout.n_samples) * n_features * max(size, 4)
        return model_bytes(n_features, rank) + held + max(starting, lanes * lane)

    def _lanes(self, plan: Plan) -> int:
        """One for each thread, if they take no more than half of the memory. A worker's threads all work."""
        threads, rank = self.executor.threads, max(self.known_rank or 0, plan.max_rank)
        room = (self.budget + self._peak(plan, rank, 1)) / 2
        fitting = (lanes for lanes in range(threads, 1, -1) if self._peak(plan, rank, lanes) <= room)
        return threads if self.executor.is_remote else next(fitting, 1)

    @cached_property
    def lanes(self) -> int:
        return self._lanes(self.plan)

    @cached_property
    def most(self) -> int:
        """The highest rank that the memory budget has room for."""
        ranks = range(self.plan.max_rank, self.source.layout.n_features + 1)
        fitting = bisect(ranks, self.budget, key=lambda rank: self._peak(self.plan, rank, self.lanes))
        return self.chosen.rank or self.plan.max_rank + max(fitting - 1, 0)

    def cost(self, plan: Plan) -> Cost:
        n_features, rank = self.source.layout.n_features, max(self.known_rank or 0, plan.max_rank)
        if plan.nonzeros:
            seconds = plan.nonzeros * (100 + 15 * (self.chosen.rank or 10)) * 1e-9
            return Cost(self._peak(plan, rank, self._lanes(plan)), 16 + 4 * (self.chosen.rank or 10), seconds)
        return Cost(
            memory=self._peak(plan, rank, self._lanes(plan)),
            disk_per_sample=0.05 * n_features + 4 * min(rank, 10),  # at 1% outliers
            seconds_per_sample=n_features * 25e-9 + 5e-6,
        )

    def rehearsed(self, cost: Cost) -> Cost:
        return cost if self.plan.nonzeros else rehearse(self, cost)

    @property
    def _frozen(self) -> Encoder:
        assert self.learner is not None
        return self.encoder or self.learner.encoder  # new features may come with nothing to learn

    @property
    def rank(self) -> int:
        assert self.learner is not None
        return self.learner.encoder.rank

    def variables(self) -> dict[str, Variable | None]:
        description = "noise level of each feature; NaN where it was never observed"
        found: dict[str, Variable | None] = {
            "noise_history": Variable("version", (FEATURES,), "float32", description, in_units=True)
        }
        if self.plan.nonzeros:
            description = "each sample's outliers, as feature:residual with spaces between"
            found |= {"outliers": None, listed.NAME: Variable("sample", (), "string", description, True)}
        found |= tensor.factor_variables(self.source.layout) if self.chosen.tensor else {}
        if self.encoder and self.encoder.dtype == np.float64:
            found |= {
                name: replace(USUAL_VARIABLES[name], dtype="float64")
                for name in ("codes", "dictionary_history")
            }
        return found

    def describe(self, details: Details) -> None:
        assert self.learner is not None
        held_out, n_features = self.learner.held_out, self.source.layout.n_features
        details.rank_evidence = [float(f"{strength:.4g}") for strength in self.learner.evidence]
        details.noise = self.learner.settings.noise
        details.outlier_cutoff = self._frozen.model.method.noise_model.cutoff
        details.held_out = None if np.isnan(held_out).any() else tuple(held_out.tolist())
        details.supported_rank = self._frozen.model.rank
        details.is_short_of_memory = not self.chosen.rank and self.most <= self.rank < n_features

    def _begin(self, start: int, stop: int) -> Learner:
        learner = self.learner and replace(self.learner, most=self.most)
        if learner and (self.is_learning or not learner.wants_restart(stop - start)):
            return learner
        rows = start + pilot_rows(stop - start, self.plan.pilot, self.options.seed, self.source.chunk_samples)
        learner = self.executor.run(self, partial(steps.begin, learner, rows, self.most))
        self.pilot = rows if learner.counts_pilot else rows[:0]
        return learner

    def learn(self, start: int, stop: int) -> Generator[Learned]:
        self.segment = range(self.segment.start if self.is_learning else start, stop)
        self.learner, self.is_learning = self._begin(start, stop), True
        ranges = list(batches(start, stop, self.plan.batch))
        with closing(steps.through(self, self.learner, ranges)) as taken:
            for end, self.learner in taken:
                loss, rejected, change = self.learner.curves.tolist()
                yield Learned(end, end == stop, loss, rejected, change, end == stop and self._freeze())

    def _freeze(self) -> bool:
        """Whether the model has changed enough to be stored again."""
        assert self.learner is not None
        self.learner, self.pilot, self.is_learning = self.learner.padded(), self.pilot[:0], False
        is_changed = not (self.encoder and self.encoder.serves_for(self.learner.encoder))
        if is_changed:
            self.gauge = self._measure(self.learner)
            self.encoder = replace(self.learner.encoder, gauge=self.gauge)
        return is_changed

    def _measure(self, learner: Learner) -> Gauge:
        if learner.settings.noise == "poisson":  # its score is a deviance, which needs no gauge
            return self.gauge
        count = min(self.plan.pilot, gauge_size(self.source.layout.n_features))
        rows = self.segment.start + pilot_rows(
            len(self.segment), count, self.options.seed, self.source.chunk_samples
        )
        share = learner.share_of(len(self.segment))
        return self.executor.run(self, partial(steps.gauged, rows, share, learner.encoder, self.gauge))

    def alerts(self, place: Place, record: Record) -> list[str] | None:
        return None if self.chosen.tensor else watching.alerts(self, record)  # it refits single features

    def write_version(self, slots: dict[str, Slot]) -> None:
        if self._frozen.dtype(0).itemsize > slots["dictionary_history"].array.dtype.itemsize:
            raise OrmfError(
                "The data has an offset too large for this store's float32; give --overwrite to start over."
            )
        slots["dictionary_history"].write(self._frozen.dictionary[None])
        slots["noise_history"].write(self._frozen.noise[None])
        if self.chosen.tensor:
            tensor.write_factors(slots, self.source.layout, self._frozen.dictionary)

    def read(self, start: int, stop: int, limit: int) -> Any:
        return (self.source.read_sparse if self.plan.nonzeros else self.source.read)(start, stop)

    def encode(self, start: int, stop: int, batch: Any) -> Encoded:
        encoding = encode(self._frozen, batch)
        values = {"codes": encoding.codes, "outlier_score": encoding.score, "outliers": encoding.outliers}
        if self.plan.nonzeros:
            values[listed.NAME] = listed.as_lists(values.pop("outliers"))
        if self.is_twin or self.plan.nonzeros:
            values["checksum"] = checksums.of_rows(batch)
        return Encoded(start, stop, values, encoding.totals)

    def add_features(self, count: int) -> None:
        assert self.learner is not None
        self.learner, self.encoder = self.learner.with_features(count), None

    def save(self, folder: StateFolder) -> None:
        assert self.learner is not None
        folder.write("state", state.to_arrays(self.learner))
        self._save_segment(folder)
        if self.watched:
            folder.write("watch", self.watched)

    def _save_segment(self, folder: StateFolder) -> None:
        """With the stored version's model, where that is not the learner's."""
        arrays = {
            "pilot": self.pilot,
            "stride": np.array(self.stride),
            "first": np.array(self.segment.start),
            "rank": np.array(0),
            "is_learning": np.array(self.is_learning),
        }
        if self.encoder and self.learner:
            is_older = self.encoder.model is not self.learner.model and not self.is_sharded
            arrays |= state.to_arrays(self.encoder) if is_older else {"rank": np.array(self.encoder.rank)}
        folder.write("segment", arrays | state.to_arrays(self.gauge, "gauge."))

    def load(self, folder: StateFolder) -> None:
        everything = slice(0, self.source.layout.n_features)
        self.learner = load_learner(folder, self.chosen, self.device, self.plan.max_rank, everything)
        self._load_segment(folder)
        # `apply` loads its own state and then the model's, whose watch serves only until it has one of its own.
        if not (self.watched or self.is_twin) and "watch" in folder.names():
            self.watched = folder.read("watch")

    def _load_segment(self, folder: StateFolder) -> None:
        assert self.learner is not None
        if folder.format == 1:
            self.encoder = self.learner.encoder
            return
        segment, model = folder.read("segment"), self.learner.model
        self.pilot, self.stride, rank = segment["pilot"], int(segment["stride"]), int(segment["rank"])
        self.is_learning, self.segment = bool(segment["is_learning"]), range(int(segment["first"]), 0)
        self.gauge = Gauge(**state.values_under("gauge.", segment))
        if older := state.values_under("model.", segment):
            model = Model(model.method, **older)
        self.encoder = type(self.learner.encoder)(model, rank, self.gauge) if rank else None


def load_learner(
    folder: StateFolder, settings: LearnerSettings, device: Device, most: int, features: slice
) -> Learner:
    """For any range of features, however they were divided when they were saved."""
    if folder.format == 1:
        return state.from_format_1(
            settings, device, folder.read("state") | folder.read_features(features), most
        )
    saved = [tuple(map(int, name.split("-")[1:])) for name in folder.names() if name.startswith("shard-")]
    pieces = []
    for first, last in sorted(saved) or [(0, features.stop)]:
        name = f"shard-{first}-{last}" if saved else "state"
        wanted = slice(max(features.start, first) - first, min(features.stop, last) - first)
        if wanted.start < wanted.stop:
            pieces.append((state.from_arrays(settings, device, folder.read(name)), wanted))
    is_whole = len(pieces) == 1 and pieces[0][1] == slice(0, len(pieces[0][0].model.noise))
    return pieces[0][0] if is_whole else rejoined(pieces)
