"""Learning from samples that are drawn rather than stored: an image's patches, a network's motifs."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ormf.errors import OrmfError
from ormf.kernels.threads import serial_blas
from ormf.pipeline import events
from ormf.pipeline.changes.continuity import START_OVER
from ormf.pipeline.engine.run import run_job
from ormf.pipeline.events import Outcome
from ormf.pipeline.jobs.matrix import MatrixJob
from ormf.pipeline.options import FactorizeOptions
from ormf.pipeline.output_files import Location
from ormf.pipeline.sources.base import ALL_FEATURES, Layout, Source
from ormf.pipeline.store.fields import Plan
from ormf.pipeline.store.places import Place, place_of
from ormf.pipeline.store.record import Record, read_record, require_record

BATCH = 256


class DrawnSamples(Source):
    """`draw(start, stop)` must give the same rows whenever it is asked, so that a run resumes identically."""

    def __init__(
        self,
        draw: Callable[[int, int], np.ndarray],
        samples: dict[str, int],
        features: dict[str, int],
        identity: str,
        content: Iterable[np.ndarray],
        attrs: dict[str, object],
    ) -> None:
        digest = hashlib.blake2b(digest_size=8)
        for array in content:
            digest.update(np.ascontiguousarray(array).data)
        self._draw, self.identity = draw, identity
        self.layout = Layout(
            samples, features, np.dtype(np.float32), attrs=attrs | {"digest": digest.hexdigest()}
        )

    def read(self, start: int, stop: int, features: slice = ALL_FEATURES) -> np.ndarray:
        out, features = self._allocate(start, stop, features)
        out[:] = self._draw(start, stop)[:, features]
        return out


def learning_bytes(n_features: int, rank: int) -> int:
    """For a job that plans before it has anything to draw from."""
    blank = DrawnSamples(np.arange, {"sample": 2**20}, {"feature": n_features}, "", (), {})
    job = SampledJob(blank, FactorizeOptions(rank=rank, exact=(1.0, 1.0)))
    return job.cost(next(job.plans())).memory


class SampledJob(MatrixJob):
    """Its one plan does not depend on the memory budget, so neither does the dictionary."""

    def settings(self) -> dict[str, object]:
        described = {name: value for name, value in self.source.layout.attrs.items() if name != "digest"}
        return super().settings() | described

    def plans(self) -> Iterator[Plan]:
        rank = self.options.rank or 0
        yield Plan(BATCH, BATCH, self.source.layout.n_features, max(2 * BATCH, rank), rank)

    def alerts(self, place: Place, record: Record) -> None:
        """Samples that are drawn at random have no history."""

    @classmethod
    def into_store(cls, source: DrawnSamples, store: Location, options: FactorizeOptions) -> Outcome:
        place = place_of(store)
        earlier = read_record(place)
        known = earlier.input if earlier and earlier.kind == cls.kind and not options.overwrite else None
        if (
            known
            and known.identity == source.identity
            and known.attrs["digest"] != source.layout.attrs["digest"]
        ):
            raise OrmfError(f"{source.identity} has changed since {place.label} was made; {START_OVER}.")
        return run_job(cls, source, store, options)

    @classmethod
    def in_memory(cls, source: DrawnSamples, options: FactorizeOptions) -> np.ndarray:
        """The dictionary that `into_store` would store."""
        job, total = cls(source, options), source.layout.n_samples
        job.plan = next(job.plans())
        with serial_blas():
            for step in job.learn(0, total):
                events.checkpoint("learning", step.stop, total, "samples")
        return job.encoder.dictionary.reshape(-1, *source.layout.features.values())

    @classmethod
    def stored_dictionary(cls, store: Location, command: str) -> np.ndarray:
        place = place_of(store)
        record = require_record(place)
        if record.kind != cls.kind:
            raise OrmfError(f"{place.label} holds a {record.kind} dictionary; give one made by `{command}`.")
        return np.asarray(record.array(place, "dictionary_history").open()[record.position.versions - 1])
