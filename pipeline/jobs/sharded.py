"""`factorize` with the features divided among a cluster's workers, so that only evidence about codes travels.

It is for a dictionary that no one worker can hold, and for an input whose chunks run along the samples.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from ormf.batches import Range
from ormf.learner.evidence import Evidence
from ormf.learner.shards import Shard, ShardSteps
from ormf.learner.stream import Progress
from ormf.monitoring.marks import Mark
from ormf.pipeline.engine import workers
from ormf.pipeline.engine.cluster import Cluster
from ormf.pipeline.engine.executor import SavedState
from ormf.pipeline.engine.job import Destination, Encoded
from ormf.pipeline.jobs.matrix import MatrixJob, stored_values
from ormf.pipeline.jobs.reading import JobExecutor
from ormf.pipeline.jobs.watching import Watching
from ormf.pipeline.results import matrix_states
from ormf.pipeline.sources.base import runs
from ormf.pipeline.store.arrays import Slot
from ormf.pipeline.store.commit import Commit
from ormf.pipeline.store.fields import Plan
from ormf.pipeline.store.places import Place
from ormf.pipeline.store.record import Record
from ormf.pipeline.store.states import StateFolder
from ormf.totals import Totals


def _read(spec: workers.Spec, first: int, rows: np.ndarray, features: slice) -> np.ndarray:
    source = workers.columns(spec, first, features)
    pieces = (rows[run] for run in runs(rows - np.arange(len(rows))))
    return np.concatenate([source.read(int(each[0]), int(each[-1]) + 1, features) for each in pieces])


@dataclass(frozen=True)
class _OnWorkers:
    """The shards' executor. Its handles are futures."""

    cluster: Cluster
    addresses: list[str]
    features: list[slice]
    first: int
    """The first sample that the run reads."""

    @property
    def count(self) -> int:
        return len(self.addresses)

    def read(self, rows: np.ndarray) -> list[Any]:
        return self.each(partial(_read, self.cluster.spec, self.first, rows), self.features)

    def each(self, function: Callable[..., Any], *inputs: Any) -> list[Any]:
        return [
            self.cluster.submit(
                workers.alone,
                function,
                *(each[k] if isinstance(each, list) else each for each in inputs),
                on=address,
            )
            for k, address in enumerate(self.addresses)
        ]

    def one(self, function: Callable[..., Any], *inputs: Any) -> Any:
        return self.cluster.submit(workers.alone, function, *inputs)

    def total(self, parts: list[Any]) -> Any:
        return self.cluster.merged(parts)

    def fetch(self, handles: list[Any]) -> list[Any]:
        return [self.cluster.result(future, handles) for future in handles]


def _squared_lengths(shard: Shard) -> np.ndarray:
    return np.asarray(np.vecdot(shard.learner.model.atoms, shard.learner.model.atoms))


def _write_version(slots: dict[str, Slot], lengths: np.ndarray, features: slice, shard: Shard) -> None:
    encoder = shard.encoder
    atoms = np.pad(encoder.model.atoms / lengths[:, None], ((0, encoder.rank - len(lengths)), (0, 0)))
    slots["dictionary_history"].write(atoms[None], features)
    slots["noise_history"].write(encoder.noise[None], features)
    slots["bounds_history"].write(encoder.bounds[None], features)


def _encode(
    destination: Destination,
    rows: Range,
    lengths: np.ndarray,
    features: slice,
    shard: Shard,
    batch: np.ndarray,
    evidence: Evidence,
) -> Encoded:
    """Write the shard's wide variables. Its score is returned as its part of the whole sample's squared score."""
    encoder, seen = shard.encoder, np.isfinite(batch).sum(axis=1)
    encoding = encoder(batch, evidence)
    values = stored_values(encoding, encoder.fills(batch, encoding))
    values["codes"][:, : len(lengths)] *= lengths / encoder.lengths
    values["outlier_score"] = encoding.score**2 * seen / np.maximum(evidence.observed, 1)
    return destination.write(Encoded(*rows, values, encoding.totals), features)


class ShardedJob(MatrixJob):
    """Its learner is only an outline, and each shard is a future on its worker."""

    executor: Cluster
    usual_noise = "gaussian"

    @property
    def features_held(self) -> int:
        return math.ceil(self.source.layout.n_features / len(self.executor.members))

    def _peak(self, plan: Plan, rank: int, lanes: int, threads: int) -> int:
        return super()._peak(plan, rank, 1, threads)

    @cached_property
    def _workers(self) -> _OnWorkers:
        """A worker and a run of whole chunks for each thread, so that no two write the same chunk."""
        n_features, chunk = self.source.layout.n_features, self.chunk_features
        addresses = [each.address for each in self.executor.present() for _ in range(each.threads)]
        n_chunks = math.ceil(n_features / chunk)
        count = min(len(addresses), n_chunks)
        edges = [min(n_chunks * k // count * chunk, n_features) for k in range(count + 1)]
        homes = [addresses[k * len(addresses) // count] for k in range(count)]
        features = [slice(*ends) for ends in pairwise(edges)]
        return _OnWorkers(self.executor, homes, features, getattr(self.source, "first", 0))

    @cached_property
    def _sharded(self) -> ShardSteps:
        return ShardSteps(self.course, self._workers, self.source.layout.n_features)

    def _steps(self, stack: ExitStack, stop: int, marks: tuple[Mark, ...]) -> ShardSteps:
        self.progress = replace(self.progress, encoder=None)  # only the shards' latest atoms can encode
        return self._sharded

    def _on_shards(self, function: Callable[..., Any], *inputs: Any) -> list[Any]:
        """Return `function(features, shard, *inputs)` of each."""
        return self._workers.fetch(
            self._workers.each(function, self._workers.features, self._sharded.shards, *inputs)
        )

    def _lengths(self) -> np.ndarray:
        lengths = np.sqrt(
            sum(self._workers.fetch(self._workers.each(_squared_lengths, self._sharded.shards)))
        )
        return np.where(lengths > 0, lengths, 1)

    def write_version(self, slots: dict[str, Slot]) -> None:
        self._on_shards(partial(_write_version, slots, self._lengths()))

    def _study_gaps(self, start: int, stop: int, executor: JobExecutor) -> None:
        """No one process has a whole sample, so each is filled by itself."""

    def encode_ranges(
        self, ranges: Iterable[Range], destination: Destination, saved_state: SavedState
    ) -> Iterator[Encoded]:
        lengths = self._lengths()
        for rows in ranges:
            batch = self._workers.read(np.arange(*rows))
            parts = self._on_shards(
                partial(_encode, destination, rows, lengths), batch, self._sharded.agreed(batch)
            )
            scores, largest = (
                [each.values[name] for each in parts] for name in ("outlier_score", "largest_residual")
            )
            values = parts[0].values | {
                "outlier_score": np.sqrt(sum(scores)),
                "largest_residual": np.max(largest, axis=0),
            }
            yield Encoded(*rows, values, sum((each.totals for each in parts), Totals()))

    def attach(self, commit: Commit, model: Place | None) -> None:
        """Shards read their own columns, past the marks, so only the alerts follow those."""
        self.model_place = model

    def alerts(self, place: Place, record: Record) -> None:
        if record.run_under_way.first < record.position.encoded:
            Watching(self, Commit(place, record), self.model_place, self.corrections).run()

    def save(self, folder: StateFolder) -> None:
        self._on_shards(partial(matrix_states.save_shard, folder))
        matrix_states.save_segment(folder, self.progress)
        self._load_shards(
            folder
        )  # a lost shard is then read again, where dask would repeat all that led to it

    def _load_shards(self, folder: StateFolder) -> None:
        load = partial(matrix_states.load_shard, folder, self.course)
        self._sharded.shards = self._workers.each(load, self._workers.features)
        self._lengths()

    def load(self, folder: StateFolder) -> None:
        self._load_shards(folder)
        learner = self._sharded.outline()
        progress = matrix_states.load_progress(folder, learner)
        is_frozen = progress.encoder and progress.segment_start is None
        self.progress = Progress(
            learner,
            learner.encoder if is_frozen else None,
            segment_start=progress.segment_start,
            pilot=progress.pilot,
        )
