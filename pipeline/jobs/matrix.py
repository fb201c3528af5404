"""`factorize`: any array, learned in one pass and encoded in another."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np

from ormf.device import find_device
from ormf.errors import OrmfError
from ormf.learner import Learner, start_learner, state
from ormf.learner.encoding import Encoder
from ormf.learner.model import Model
from ormf.learner.sizes import learner_bytes, minibatch_size, pilot_rows, pilot_size
from ormf.pipeline.engine.job import Encoded, Job, Learned
from ormf.pipeline.engine.overlap import WriteBehind, batches, read_ahead
from ormf.pipeline.engine.plan import Cost, Plan, library_bytes, memory_budget
from ormf.pipeline.options import FactorizeOptions
from ormf.pipeline.sources import Source
from ormf.pipeline.store.arrays import Slot
from ormf.pipeline.store.schema import FEATURES, USUAL_VARIABLES, Variable
from ormf.pipeline.store.states import StateFolder
from ormf.settings import LearnerSettings

_CHUNK_ENTRIES = 2**20
_PLANNED_RANK = 32  # a higher one takes the memory that the plan leaves


class MatrixJob(Job[FactorizeOptions]):
    kind = "matrix"
    options_type = FactorizeOptions

    def __init__(self, source: Source, options: FactorizeOptions) -> None:
        super().__init__(source, options)
        exact: Any = options.exact and tuple(map(float, options.exact))  # a store keeps them as text
        self.chosen = LearnerSettings(
            options.rank, options.nonneg, options.sparsity, exact, options.half_life, options.seed
        )
        self.chosen.check_size(source.layout.n_samples, source.layout.n_features)
        self.device = find_device(options.device)
        self.learner: Learner | None = None
        self.encoder: Encoder | None = None
        """Of the last stored version."""
        self.pilot = np.zeros(0, int)
        """The samples of this segment that the start has learned."""

    def settings(self) -> dict[str, Any]:
        """As text for the penalties, since JSON has no infinity."""
        settings = asdict(self.chosen)
        return settings | {"exact": settings["exact"] and [repr(penalty) for penalty in settings["exact"]]}

    def plans(self) -> Iterator[Plan]:
        layout, given = self.source.layout, self.chosen.rank
        batch, pilot = (
            minibatch_size(self.chosen, layout.n_features),
            pilot_size(self.chosen, layout.n_features),
        )
        chunk_features = max(_CHUNK_ENTRIES // batch, 1024)
        for shrink in (1, 2, 4, 8, 16):
            samples = max(batch // shrink // layout.line, 1) * layout.line
            rank = given or min(layout.n_features, max(_PLANNED_RANK // shrink, _PLANNED_RANK // 4))
            for prefetch in (2, 1):
                yield Plan(samples, samples, chunk_features, prefetch, max(pilot // shrink, 3 * rank), rank)

    @cached_property
    def most(self) -> int:
        """The highest rank that the memory budget has room for."""
        room = memory_budget(self.options.memory) - library_bytes() - self.source.overhead_bytes
        ranks = range(self.plan.max_rank, self.source.layout.n_features + 1)
        fitting = bisect(ranks, room, key=lambda rank: self.cost(replace(self.plan, max_rank=rank)).memory)
        return self.chosen.rank or self.plan.max_rank + max(fitting - 1, 0)

    def cost(self, plan: Plan) -> Cost:
        layout, rank = self.source.layout, max(self.known_rank or 0, plan.max_rank)
        batch, n_features = min(plan.batch, layout.n_samples), layout.n_features
        sample, pilot = n_features * layout.dtype.itemsize, min(plan.pilot, layout.n_samples)
        chunks = 4 * 4 * min(batch * n_features, 4 * _CHUNK_ENTRIES)
        streaming = batch * (sample * (plan.prefetch + 3) + 2 * 4 * n_features + 32 * rank) + chunks
        return Cost(
            memory=learner_bytes(max(pilot, batch), n_features, rank) + max(3 * pilot * sample, streaming),
            disk_per_sample=0.05 * n_features + 4 * min(rank, 10),  # at 1% outliers
            seconds_per_sample=n_features * 25e-9 + 5e-6,
        )

    @property
    def _frozen(self) -> Encoder:
        assert self.encoder is not None
        return self.encoder

    @property
    def rank(self) -> int:
        assert self.learner is not None
        return self.learner.encoder.rank

    def variables(self) -> dict[str, Variable]:
        description = "noise level of each feature; NaN where it was never observed"
        found = {"noise_history": Variable("version", (FEATURES,), "float32", description, in_units=True)}
        if self.encoder and self.encoder.dtype == np.float64:
            found |= {
                name: replace(USUAL_VARIABLES[name], dtype="float64")
                for name in ("codes", "dictionary_history")
            }
        return found

    def details(self) -> dict[str, Any]:
        assert self.learner is not None
        return {
            "rank_evidence": [float(f"{strength:.4g}") for strength in self.learner.evidence],
            "outlier_cutoff": self._frozen.model.method.noise_model.cutoff,
            "held_out": None if np.isnan(self.learner.held_out).any() else self.learner.held_out.tolist(),
            "supported_rank": self._frozen.model.rank,
            "is_short_of_memory": not self.chosen.rank
            and self.most <= self.rank < self.source.layout.n_features,
        }

    def _begin(self, start: int, stop: int) -> Learner:
        learner = self.learner and replace(self.learner, most=self.most)
        if learner and (len(self.pilot) or not learner.wants_restart(stop - start)):
            return learner
        rows = start + pilot_rows(stop - start, self.plan.pilot, self.options.seed)
        pilot = self.source.read_rows(rows)
        learner = (
            learner.restarted(pilot) if learner else start_learner(self.chosen, pilot, self.device, self.most)
        )
        self.pilot = rows if learner.counts_pilot else rows[:0]
        return learner

    def learn(self, start: int, stop: int) -> Generator[Learned]:
        learner = self._begin(start, stop)

        def read(first: int, last: int) -> tuple[Any, np.ndarray]:
            is_new = ~np.isin(np.arange(first, last), self.pilot)
            return self.source.read(first, last) if is_new.any() else None, is_new

        with closing(read_ahead(read, batches(start, stop, self.plan.batch), self.plan.prefetch)) as reads:
            for (_, end), (batch, is_new) in reads:
                if end == stop and is_new.any():
                    learner = learner.tested(batch[is_new])
                self.learner = learner = learner.step(batch, is_new)
                loss, rejected, change = learner.curves.tolist()
                yield Learned(end, end == stop, loss, rejected, change, end == stop and self._freeze())

    def _freeze(self) -> bool:
        """Whether the model has changed enough to be stored again."""
        assert self.learner is not None
        self.learner, self.pilot = self.learner.padded(), self.pilot[:0]
        is_changed = not (self.encoder and self.encoder.serves_for(self.learner.encoder))
        if is_changed:
            self.encoder = self.learner.encoder
        return is_changed

    def write_version(self, slots: dict[str, Slot], behind: WriteBehind) -> None:
        if self._frozen.dtype(0).itemsize > slots["dictionary_history"].array.dtype.itemsize:
            raise OrmfError(
                "The data has an offset too large for this store's float32; give --overwrite to start over."
            )
        slots["dictionary_history"].write(self._frozen.dictionary[None])
        slots["noise_history"].write(self._frozen.noise[None])

    def encode(self, start: int, stop: int, batch: Any) -> Encoded:
        encoding = self._frozen(batch)
        values = {"codes": encoding.codes, "outlier_score": encoding.score, "outliers": encoding.outliers}
        return Encoded(start, stop, values, encoding.totals)

    def add_features(self, count: int) -> None:
        assert self.learner is not None
        self.learner, self.encoder = self.learner.with_features(count), None

    def save(self, folder: StateFolder) -> None:
        assert self.learner is not None
        folder.write("state", state.to_arrays(self.learner))
        is_older = self.encoder is not None and self.encoder.model is not self.learner.model
        frozen = (
            state.to_arrays(self._frozen)
            if is_older
            else {"rank": np.array(self.encoder.rank if self.encoder else 0)}
        )
        folder.write("segment", frozen | {"pilot": self.pilot})

    def load(self, folder: StateFolder) -> None:
        if folder.format == 1:
            old = folder.read("state") | folder.read_features(slice(0, self.source.layout.n_features))
            self.learner = state.from_format_1(self.chosen, self.device, old, self.most)
            self.encoder = self.learner.encoder
            return
        self.learner = learner = state.from_arrays(self.chosen, self.device, folder.read("state"))
        segment = folder.read("segment")
        older, rank, self.pilot = (
            state.values_under("model.", segment),
            int(segment["rank"]),
            segment["pilot"],
        )
        self.encoder = (
            Encoder(Model(learner.model.method, **older) if older else learner.model, rank) if rank else None
        )
