"""`factorize`: any array, learned in one pass and encoded in another."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from ormf.device import find_device
from ormf.learner import Learner
from ormf.pilot import MAX_RANK
from ormf.pipeline.engine.job import Encoded, Job, Learned
from ormf.pipeline.engine.overlap import Range, WriteBehind, batches, read_ahead
from ormf.pipeline.engine.plan import Cost, Plan
from ormf.pipeline.options import FactorizeOptions
from ormf.pipeline.sources import Source
from ormf.pipeline.store.arrays import Slot
from ormf.pipeline.store.schema import FEATURES, Variable
from ormf.pipeline.store.states import StateFolder
from ormf.regression import GRAM_ENTRIES
from ormf.settings import LearnerSettings
from ormf.shard import Shard
from ormf.start import PILOT_FEATURES, minibatch_size, pilot_rows, pilot_size

_CHUNK_ENTRIES = 2**20
_LEAST_AUTOMATIC_RANK = 16


def _save_shard(shard: Shard, folder: StateFolder) -> None:
    folder.write_features(shard.features, shard.state())


def _load_shard(shard: Shard, folder: StateFolder) -> None:
    shard.restore(folder.read_features(shard.features))


def _write_shard(shard: Shard, slots: dict[str, Slot]) -> None:
    slots["dictionary_history"].write(shard.fetch("atoms")[None], shard.features)
    noise = np.where(shard.fetch("count") > 0, shard.fetch("noise"), np.nan)
    slots["noise_history"].write(noise[None], shard.features)


class MatrixJob(Job[FactorizeOptions]):
    kind = "matrix"
    options_type = FactorizeOptions

    def __init__(self, source: Source, options: FactorizeOptions) -> None:
        super().__init__(source, options)
        exact: Any = options.exact and tuple(map(float, options.exact))  # a store keeps them as text
        settings = LearnerSettings(
            options.rank, options.nonneg, options.sparsity, exact, options.half_life, options.seed
        )
        self.device = find_device(options.device)
        self.learner = Learner(settings, source.layout.n_features, device=self.device)

    def settings(self) -> dict[str, Any]:
        """As text for the penalties, since JSON has no infinity."""
        settings = asdict(self.learner.settings)
        return settings | {"exact": settings["exact"] and [repr(penalty) for penalty in settings["exact"]]}

    def plans(self) -> Iterator[Plan]:
        settings, layout = self.learner.settings, self.source.layout
        batch, pilot = (
            minibatch_size(settings, layout.n_features),
            pilot_size(settings, layout.n_features),
        )
        chunk_features = max(_CHUNK_ENTRIES // batch, 1024)
        rank = settings.rank or min(MAX_RANK, max(layout.n_features // 2, 1))
        for shrink in (1, 2, 4, 8, 16):
            samples = max(batch // shrink // layout.line, 1) * layout.line
            most = settings.rank or max(rank // shrink, min(rank, _LEAST_AUTOMATIC_RANK))
            for prefetch in (2, 1):
                yield Plan(samples, samples, chunk_features, prefetch, max(pilot // shrink, 3 * most), most)

    @property
    def features_held(self) -> int:
        """The most features that one process works on."""
        return self.source.layout.n_features

    def cost(self, plan: Plan) -> Cost:
        layout, rank, n_features = self.source.layout, self.known_rank or plan.max_rank, self.features_held
        sample = n_features * layout.dtype.itemsize
        # The atoms, their slope, their change and their next value; and a score of vectors over the features.
        dictionary = 4 * n_features * (4 * rank + 20)
        pilot = min(plan.batch if self.known_rank else plan.pilot, layout.n_samples)
        # The pilot fit copies its own features about twenty times, and solves for many rows at once.
        fitted = min(n_features, PILOT_FEATURES)
        starting = pilot * (sample + 80 * fitted) + 32 * GRAM_ENTRIES + 40_000_000
        batch = min(plan.batch, layout.n_samples)
        chunks = 4 * 4 * min(batch * n_features, 4 * _CHUNK_ENTRIES)
        streaming = batch * (sample * (plan.prefetch + 3) + 2 * 4 * n_features + 32 * rank**2) + chunks
        return Cost(
            memory=dictionary + max(starting, streaming) + 20_000_000,
            disk_per_sample=0.25 * layout.n_features + 4 * min(rank, 10),  # at 5% outliers
            seconds_per_sample=layout.n_features * 40e-9 + 20e-6,
        )

    @property
    def rank(self) -> int:
        return self.learner.rank

    def variables(self) -> dict[str, Variable]:
        description = "noise level of each feature; NaN where it was never observed"
        return {"noise_history": Variable("version", (FEATURES,), "float32", description, in_units=True)}

    def details(self) -> dict[str, Any]:
        evidence = [float(f"{strength:.4g}") for strength in self.learner.strengths]
        return {"rank_evidence": evidence, "outlier_cutoff": self.learner.cutoff}

    def read(self, start: int, stop: int, limit: int) -> Any:
        return self.device.stage(self.source.read(start, stop))

    def read_pilot(self, rows: np.ndarray) -> Any:
        return self.source.read_rows(rows)

    def minibatches(self, ranges: Iterator[Range]) -> Generator[tuple[Range, Any]]:
        return read_ahead(partial(self.read, limit=self.source.layout.n_samples), ranges, self.plan.prefetch)

    def learn(self, start: int, stop: int) -> Generator[Learned]:
        learner = self.learner
        if not learner.rank:
            learner.start(
                self.read_pilot(pilot_rows(stop, self.plan.pilot, self.options.seed)), self.plan.max_rank
            )
            learner.unload()
        with closing(self.minibatches(batches(start, stop, self.plan.batch))) as reads:
            for (_, end), batch in reads:
                step = learner.step(batch)
                if end == stop:
                    learner.freeze()
                yield Learned(end, end == stop, step.loss, step.outlier_share, step.change)

    def write_version(self, slots: dict[str, Slot], behind: WriteBehind) -> None:
        self.learner.shards.map(_write_shard, slots)

    def encode(self, start: int, stop: int, batch: Any) -> Encoded:
        encoding = self.learner.encode(batch)
        values = {"codes": encoding.codes, "outlier_score": encoding.score}
        if batch is not None:
            values["outliers"] = self.learner.outliers
        return Encoded(start, stop, values, encoding.totals)

    def save(self, folder: StateFolder) -> None:
        folder.write("state", self.learner.state())
        self.learner.shards.map(_save_shard, folder)

    def load(self, folder: StateFolder) -> None:
        self.learner.restore(folder.read("state"))
        self.learner.shards.map(_load_shard, folder)
