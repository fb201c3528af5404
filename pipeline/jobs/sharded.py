"""`factorize` with the features divided among dask workers, so that only partial sums travel."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any, TypeVar

import numpy as np

from ormf.pipeline.engine import workers
from ormf.pipeline.engine.job import Encoded
from ormf.pipeline.engine.overlap import Range
from ormf.pipeline.engine.workers import ReadingShard, Spec
from ormf.pipeline.jobs.matrix import MatrixJob
from ormf.pipeline.options import FactorizeOptions
from ormf.pipeline.sources import Source
from ormf.pipeline.store.arrays import Slot

T = TypeVar("T")


class WorkerLost(ConnectionError):
    """A worker that held a shard is gone."""


class RemoteShards:
    """A shard on each worker. A call to all of them is one round trip, and makes no task."""

    def __init__(self, client: Any, spec: Spec, ranges: dict[str, slice], first: int) -> None:
        self.client, self.spec, self.addresses = client, spec, list(ranges)
        self._run(workers.hold_shard, spec, ranges, first)

    def _run(self, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        # Sent to whichever workers there are: naming a dead one would mean waiting for a timeout.
        answers: dict[str, Any] = self.client.run(function, *arguments, on_error="return")
        for address in self.addresses:
            answer = answers.get(address, WorkerLost(address))
            if isinstance(answer, Exception):
                raise WorkerLost(address) if isinstance(answer, OSError) else answer
        return answers

    def map(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        answers = self._run(workers.call_shard, self.spec.token, function, arguments)
        values: list[Any] = []
        for address in self.addresses:
            value, error = answers[address] or (None, WorkerLost(address))
            if error is not None:
                raise error
            values.append(value)
        return values

    def close(self) -> None:
        with suppress(OSError):
            self._run(workers.hold_shard, self.spec, {}, 0)


class ShardedJob(MatrixJob):
    def __init__(
        self, source: Source, options: FactorizeOptions, client: Any, spec: Spec, addresses: list[str]
    ) -> None:
        super().__init__(source, options)
        self.client, self.spec, self.addresses = client, spec, addresses
        self.remote: RemoteShards | None = None

    @property
    def features_held(self) -> int:
        return math.ceil(self.source.layout.n_features / len(self.addresses))

    def spread(self, chunk_features: int) -> None:
        """Give each worker a run of whole chunks, so that no two write the same one."""
        n_features = self.source.layout.n_features
        n_chunks = math.ceil(n_features / chunk_features)
        addresses = self.addresses[:n_chunks]
        edges = [
            min(round(n_chunks * i / len(addresses)) * chunk_features, n_features)
            for i in range(len(addresses) + 1)
        ]
        ranges = {address: slice(*ends) for address, ends in zip(addresses, pairwise(edges), strict=True)}
        self.learner.shards = self.remote = RemoteShards(
            self.client, self.spec, ranges, getattr(self.source, "first", 0)
        )

    def read_pilot(self, rows: np.ndarray) -> None:
        self.learner.shards.map(ReadingShard.take_rows, rows)

    def minibatches(self, ranges: Iterable[Range]) -> Generator[tuple[Range, Any]]:
        for samples, following in pairwise(chain(ranges, [None])):
            assert samples is not None
            self.learner.shards.map(ReadingShard.take, samples, following)
            yield samples, None

    def encode_ranges(
        self, ranges: Iterable[Range], limit: int, slot: Callable[[str, int], Slot]
    ) -> Iterator[Encoded]:
        for samples, _ in self.minibatches(ranges):
            encoded = self.encode(*samples, None)
            self.learner.shards.map(ReadingShard.write_outliers, slot("outliers", encoded.start))
            yield encoded
        self.learner.shards.map(ReadingShard.finish_writing)

    def close(self) -> None:
        if self.remote:
            self.remote.close()
