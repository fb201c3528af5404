"""`factorize` with the features divided among dask workers, so that only partial sums travel."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any, TypeVar

import numpy as np

from ormf.pipeline import workers
from ormf.pipeline.job import Encoded
from ormf.pipeline.matrix_job import MatrixJob
from ormf.pipeline.options import FactorizeOptions
from ormf.pipeline.overlap import Range
from ormf.pipeline.sources import Source
from ormf.pipeline.store.arrays import Slot
from ormf.pipeline.workers import ReadingShard, Spec

T = TypeVar("T")

_START_SECONDS = 120


class WorkerLost(ConnectionError):
    """A worker that held a shard is gone."""


class RemoteShards:
    """Shards that live in dask actors, which are called directly rather than through the scheduler."""

    def __init__(self, client: Any, spec: Spec, ranges: dict[str, slice], first: int) -> None:
        self.client, self.actors = client, []
        threads = client.nthreads()
        try:
            self.futures = [
                client.submit(
                    workers.ShardHost,
                    spec,
                    features,
                    first,
                    threads.get(address, 1),
                    workers=[address],
                    actor=True,
                    pure=False,
                )
                for address, features in ranges.items()
            ]
            self.actors = [future.result(timeout=_START_SECONDS) for future in self.futures]
        except TimeoutError as error:
            raise WorkerLost from error

    def map(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        try:
            calls = [actor.call(function, arguments) for actor in self.actors]
        except (ValueError, RuntimeError) as error:  # how dask says that an actor's worker has died
            raise WorkerLost from error
        answers = []
        for call in calls:
            try:
                answers.append(call.result())
            except (OSError, ValueError, RuntimeError) as error:
                answers.append((None, WorkerLost(str(error))))
        for _, error in answers:
            if error is not None:
                raise error
        return [answer for answer, _ in answers]

    def close(self) -> None:
        with suppress(OSError):
            self.map(ReadingShard.close)
        self.client.cancel(self.futures)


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
