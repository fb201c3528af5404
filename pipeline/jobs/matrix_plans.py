"""The sizes at which a matrix job runs, and the memory and time that they take."""

from __future__ import annotations

import math
from bisect import bisect
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from ormf.learner import stream
from ormf.learner.choosing import find_backend, likelihood_for, with_noise_for
from ormf.learner.memory import model_bytes, smoothing_bytes, sparse_bytes, start_bytes, step_bytes
from ormf.learner.sizes import glance_size, held_size, minibatch_size, pilot_size
from ormf.pipeline.budget import Cost
from ormf.pipeline.engine.job import Job
from ormf.pipeline.engine.scores import runs_along_time
from ormf.pipeline.jobs import tensor
from ormf.pipeline.jobs.rehearsal import rehearse
from ormf.pipeline.options import FactorizeOptions
from ormf.pipeline.sources import Source
from ormf.pipeline.store.fields import Plan
from ormf.settings import LearnerSettings

_CHUNK_ENTRIES, _SPARSE_CHUNK_FEATURES = 2**21, 2**16
_WORTH_A_GPU = 2**30
_PLANNED_RANK = 32  # a higher one takes the memory that the plan leaves
WAITING_BYTES = 2**26
"""For the codes and scores of samples that are encoded ahead, until the step that read them ends."""


class MatrixPlanner(Job[FactorizeOptions]):
    """All of a matrix job that is known before it learns."""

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
        self.backend, self.scores_along_time = find_backend(options.device), runs_along_time(source)

    def _nonzeros(self) -> int:
        """The values in a sample, if it is to be read as sparse: those of a sparse input under Poisson noise."""
        source, count = self.source, min(self.source.layout.n_samples, glance_size(1, is_sparse=True))
        settings = self.chosen
        if settings.noise == "auto" and source.nonzeros and count:
            if self.budget < 0:
                return source.nonzeros  # too little memory is refused before anything is loaded
            settings = with_noise_for(settings, source.read_sparse(0, count))
        return source.nonzeros * likelihood_for(settings, source.layout.n_features).keeps_sparse

    def plans(self) -> Iterator[Plan]:
        layout, given, chunk = self.source.layout, self.chosen.rank, self.source.chunk_samples
        nonzeros = self._nonzeros()
        batch, pilot = (
            size(self.chosen, layout.n_features, nonzeros) for size in (minibatch_size, pilot_size)
        )
        chunk_features = _SPARSE_CHUNK_FEATURES if nonzeros else max(_CHUNK_ENTRIES // batch, 1024)
        # A GPU takes seconds to start, so only a large input gets the large minibatches that go to it.
        is_large = layout.n_samples * layout.n_features >= _WORTH_A_GPU and stream.may_merge(
            self.chosen, layout.n_features
        )
        larger = [(1, self.backend.batch_factor)] * (is_large and not nonzeros)
        for shrink, factor in [*larger, *((each, 1) for each in (1, 2, 4, 8, 16))]:
            # Minibatches of whole chunks can be read side by side.
            unit = (
                math.lcm(chunk, layout.line)
                if stream.may_merge(self.chosen, layout.n_features) and chunk <= 4 * batch // shrink**2
                else layout.line
            )
            samples = max(batch // shrink // unit, 1) * unit
            rank = given or min(layout.n_features, max(_PLANNED_RANK // shrink, _PLANNED_RANK // 2))
            plan = Plan(
                samples * factor, samples, chunk_features, max(pilot // shrink, 3 * rank), rank, nonzeros
            )
            yield plan
        yield from (replace(plan, max_rank=given or min(rank, fewer)) for fewer in (8, 4))

    @property
    def features_held(self) -> int:
        """The most that one task works on."""
        return self.source.layout.n_features

    def _peak(self, plan: Plan, rank: int, lanes: int, threads: int) -> int:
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
        lane += step_bytes(batch, n_features, rank, threads // lanes)
        lane += self.scores_along_time * smoothing_bytes(batch, n_features)
        starting = start_bytes(pilot, n_features, rank, size, threads)
        starting += tensor.extra_bytes(self.chosen.tensor, rank)
        held = 3 * min(held_size(n_features), layout.n_samples) * n_features * max(size, 4)
        held += WAITING_BYTES * (lanes > 1 and self.may_read_once(plan))
        return model_bytes(n_features, rank) + held + max(starting, lanes * lane)

    def may_read_once(self, plan: Plan) -> bool:
        """Tell whether a provisional encoder is possible: see `stream.learn`."""
        layout = self.source.layout
        is_possible = stream.may_merge(self.chosen, layout.n_features) and not (
            self.scores_along_time or plan.nonzeros
        )
        return is_possible and layout.n_samples >= 4 * plan.batch

    def _widths(self, plan: Plan) -> tuple[int, int]:
        """Return the lanes and the threads. Each gets as many as half of the memory holds; a worker's all work.

        A job that reads once has a lane for each thread to learn in, and another to encode in."""
        threads, rank = self.executor.threads, max(self.known_rank or 0, plan.max_rank)
        if self.executor.is_remote:
            return threads, threads
        room = (self.budget + self._peak(plan, rank, 1, 1)) / 2
        threads = next((n for n in range(threads, 1, -1) if self._peak(plan, rank, 1, n) <= room), 1)
        lanes = range(threads * (1 + self.may_read_once(plan)), 1, -1)
        return next((n for n in lanes if self._peak(plan, rank, n, threads) <= room), 1), threads

    @cached_property
    def _all_lanes(self) -> int:
        return self._widths(self.plan)[0]

    @property
    def lanes_ahead(self) -> int:
        return 0 if self.executor.is_remote else self._all_lanes // 2

    @property
    def lanes(self) -> int:
        return min(self._all_lanes - (self.ahead.lanes if self.ahead else 0), self.threads)

    @cached_property
    def threads(self) -> int:
        return self._widths(self.plan)[1]

    @cached_property
    def max_rank(self) -> int:
        """The highest rank that the memory budget has room for."""
        ranks = range(self.plan.max_rank, self.source.layout.n_features + 1)
        fitting = bisect(
            ranks, self.budget, key=lambda rank: self._peak(self.plan, rank, self._all_lanes, self.threads)
        )
        return self.chosen.rank or self.plan.max_rank + max(fitting - 1, 0)

    def cost(self, plan: Plan) -> Cost:
        n_features, rank = self.source.layout.n_features, max(self.known_rank or 0, plan.max_rank)
        if plan.nonzeros:
            seconds = plan.nonzeros * (100 + 15 * (self.chosen.rank or 10)) * 1e-9
            return Cost(
                self._peak(plan, rank, *self._widths(plan)), 16 + 4 * (self.chosen.rank or 10), seconds
            )
        return Cost(
            memory=self._peak(plan, rank, *self._widths(plan)),
            disk_per_sample=0.05 * n_features + 4 * min(rank, 10),  # at 1% outliers
            seconds_per_sample=n_features * 25e-9 + 5e-6,
        )

    def rehearsed(self, cost: Cost) -> Cost:
        return rehearse(self.source, self.plan, self.chosen, cost, self.known_rank)
