"""`factorize` with the features divided among a cluster's workers, so that only evidence about codes travels.

It is for a dictionary that no one worker can hold, and for an input whose chunks run along the samples. The
rank is the one that the start finds.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from ormf.device import Device
from ormf.learner import Learner, start_learner, state
from ormf.learner.coding import code
from ormf.learner.encoding import Encoder
from ormf.learner.features import Features, fit_features
from ormf.learner.model import Model
from ormf.learner.online import Digest
from ormf.learner.shards import Evidence, with_features
from ormf.learner.sizes import pilot_rows
from ormf.learner.start import liveliness, some_features
from ormf.learner.summaries import summarise
from ormf.pipeline.engine import workers
from ormf.pipeline.engine.cluster import Cluster
from ormf.pipeline.engine.job import Encoded, Learned
from ormf.pipeline.jobs.matrix import MatrixJob, load_learner
from ormf.pipeline.sources.base import runs
from ormf.pipeline.sources.ranges import Range, batches
from ormf.pipeline.store.arrays import Slot
from ormf.pipeline.store.fields import Plan
from ormf.pipeline.store.states import StateFolder
from ormf.settings import LearnerSettings
from ormf.totals import Totals

_PILOT_FEATURES = 4096


def _read(spec: workers.Spec, first: int, features: slice, rows: np.ndarray) -> np.ndarray:
    source = workers.columns(spec, first, features)
    pieces = (rows[run] for run in runs(rows - np.arange(len(rows))))
    return np.concatenate([source.read(int(each[0]), int(each[-1]) + 1, features) for each in pieces])


def _some_columns(count: int, seed: int, pilot: np.ndarray) -> np.ndarray:
    return pilot[
        :, some_features(liveliness(pilot, np.arange(len(pilot))), count, np.random.default_rng(seed))
    ]


def _start(job: MatrixJob, most: int, *parts: np.ndarray) -> tuple[Learner, Any]:
    pilot = np.hstack(parts)
    learner = start_learner(job.chosen, pilot, most=most).padded()
    return learner, code(learner.model, pilot)


def _extend(started: tuple[Learner, Any], pilot: np.ndarray) -> Learner:
    return with_features(started[0], fit_features(started[1], pilot))


def _evidence(shard: Learner, batch: np.ndarray) -> Evidence:
    return Evidence.of(shard.model, batch)


def _step(shard: Learner, batch: np.ndarray, evidence: Evidence) -> Learner:
    coding = evidence.coding(shard.model, batch)
    summaries, misfits = summarise(coding), replace(shard.misfits, count=len(batch))
    shard = shard.advance(
        Digest(
            summaries,
            replace(misfits, sums=summaries.observed[None]),
            float(summaries.squares @ shard.model.noise**-2),
        )
    )
    is_new = ~shard.model.known & np.isfinite(batch).any(axis=0)
    if not is_new.any():
        return shard
    return with_features(
        shard,
        Features(shard.model, shard.summaries).with_part(is_new, fit_features(coding, batch[:, is_new])),
    )


def _squared_lengths(shard: Learner) -> np.ndarray:
    return np.asarray(np.vecdot(shard.model.atoms, shard.model.atoms))


def _write_version(slots: dict[str, Slot], lengths: np.ndarray, features: slice, shard: Learner) -> None:
    atoms = np.pad(shard.model.atoms / lengths[:, None], ((0, shard.encoder.rank - len(lengths)), (0, 0)))
    slots["dictionary_history"].write(atoms[None], features)
    slots["noise_history"].write(shard.encoder.noise[None], features)


def _split(slot: Slot, features: slice, shard: Learner, batch: np.ndarray, evidence: Evidence) -> np.ndarray:
    """Writes the outliers. Returns each sample's codes and squared distance, and then the sums of `split`."""
    model = shard.model
    coding, kernels = evidence.coding(model, batch), model.method.device.kernels
    outliers, sums = kernels.split(
        batch, coding.z, coding.fit(), model.noise, model.method.noise_model.cutoff
    )
    slot.write(outliers, features)
    sums[:, 4:] *= model.noise.max() ** np.array([2, 2, 1, 1])
    return np.column_stack([coding.codes, np.vecdot(coding.u, coding.u), sums])


def _save(folder: StateFolder, features: slice, shard: Learner) -> None:
    folder.write(f"shard-{features.start}-{features.stop}", state.to_arrays(shard))


def _load(
    folder: StateFolder, settings: LearnerSettings, device: Device, most: int, features: slice
) -> Learner:
    """Shards encode under their own atoms, so they go back to the stored version if that is slightly older."""
    shard = load_learner(folder, settings, device, most, features)
    segment = folder.read("segment") if folder.format > 1 else {}
    if (older := state.values_under("model.", segment)) and not segment["is_learning"]:
        model, summaries = Model(shard.model.method, **older).select(features), shard.summaries
        return replace(
            shard, model=model, summaries=summaries.moved(model.atoms - shard.model.atoms, summaries.presence)
        )
    return shard


def _outline(shard: Learner) -> Learner:
    """All but its features."""
    return with_features(shard, Features(shard.model, shard.summaries).select(slice(1)))


class ShardedJob(MatrixJob):
    """`learner` is only an outline, and each shard is a future on its worker."""

    is_sharded = True
    executor: Cluster
    shards: list[Any]
    usual_noise = "gaussian"

    @property
    def features_held(self) -> int:
        return math.ceil(self.source.layout.n_features / len(self.executor.members))

    def _peak(self, plan: Plan, rank: int, lanes: int) -> int:
        return super()._peak(plan, rank, 1)

    @cached_property
    def _homes(self) -> list[tuple[str, slice]]:
        """A worker and a run of whole chunks for each thread, so that no two write the same chunk."""
        layout = self.source.layout
        addresses = [each["address"] for each in self.executor.present() for _ in range(each["threads"])]
        chunk = self.chunk_features
        n_chunks = math.ceil(layout.n_features / chunk)
        count = min(len(addresses), n_chunks)
        edges = [min(n_chunks * k // count * chunk, layout.n_features) for k in range(count + 1)]
        return [
            (addresses[k * len(addresses) // count], slice(*ends)) for k, ends in enumerate(pairwise(edges))
        ]

    def _each(self, function: Callable[..., Any], *inputs: Any, with_range: bool = False) -> list[Any]:
        """A task for each shard. An input that is a list has an item for each."""
        return [
            self.executor.submit(
                partial(function, features) if with_range else function,
                *(each[k] if isinstance(each, list) else each for each in inputs),
                on=address,
            )
            for k, (address, features) in enumerate(self._homes)
        ]

    def _gather(self, futures: list[Any]) -> list[Any]:
        return [self.executor.result(future, futures) for future in futures]

    def _rows(self, rows: np.ndarray) -> list[Any]:
        return self._each(
            partial(_read, self.executor.spec, getattr(self.source, "first", 0)), rows, with_range=True
        )

    def _agreed(self, batches: list[Any]) -> Any:
        return self.executor.merged(self._each(_evidence, self.shards, batches))

    def _take_outline(self) -> Learner:
        learner: Learner = self.executor.result(self.executor.submit(_outline, self.shards[0]))
        self.learner = learner
        return learner

    def learn(self, start: int, stop: int) -> Generator[Learned]:
        self.is_learning, self.encoder = True, None
        if self.learner is None:
            rows = start + pilot_rows(stop - start, self.plan.pilot, self.options.seed)
            pilots, count = self._rows(rows), max(_PILOT_FEATURES // len(self._homes), 16)
            parts = self._each(partial(_some_columns, count, self.options.seed), pilots)
            started = self.executor.submit(self.executor.twin(self), _start, self.most, *parts)
            self.shards = self._each(_extend, started, pilots)
            self.pilot = rows if self._take_outline().counts_pilot else rows[:0]
        for first, end in batches(start, stop, self.plan.batch):
            if len(rows := np.setdiff1d(np.arange(first, end), self.pilot)):
                batch = self._rows(rows)
                self.shards = self._each(_step, self.shards, batch, self._agreed(batch))
            loss, rejected, change = self._take_outline().curves.tolist()
            if end == stop:
                self._freeze()
            yield Learned(end, end == stop, loss, rejected, change)

    def _freeze(self) -> bool:
        assert self.learner is not None
        self.encoder, self.pilot, self.is_learning = (
            Encoder(self.learner.model, self.rank),
            self.pilot[:0],
            False,
        )
        return True

    def _lengths(self) -> np.ndarray:
        lengths = np.sqrt(sum(self._gather(self._each(_squared_lengths, self.shards))))
        return np.where(lengths > 0, lengths, 1)

    def write_version(self, slots: dict[str, Slot]) -> None:
        self._gather(
            self._each(partial(_write_version, slots, self._lengths()), self.shards, with_range=True)
        )

    def encode_ranges(self, ranges: Iterable[Range], slot: Callable[[str, int], Slot]) -> Iterator[Encoded]:
        lengths = self._lengths()
        for start, stop in ranges:
            batch, split = self._rows(np.arange(start, stop)), partial(_split, slot("outliers", start))
            parts = self._gather(self._each(split, self.shards, batch, self._agreed(batch), with_range=True))
            codes, distances = parts[0][:, : len(lengths)] * lengths, parts[0][:, len(lengths)]
            sums = np.sum(parts, axis=0)[:, len(lengths) + 1 :]
            score = np.sqrt((sums[:, 3] + distances) / np.maximum(sums[:, 0], 1))
            values = {"codes": np.pad(codes, ((0, 0), (0, self.rank - len(lengths)))), "outlier_score": score}
            yield Encoded(start, stop, values, Totals(*np.delete(sums.sum(axis=0), 3).tolist()))

    def save(self, folder: StateFolder) -> None:
        self._gather(self._each(partial(_save, folder), self.shards, with_range=True))
        self._save_segment(folder)
        self._load_shards(
            folder
        )  # a lost shard is then read again, where dask would repeat all that led to it

    def _load_shards(self, folder: StateFolder) -> None:
        self.shards = self._each(partial(_load, folder, self.chosen, self.device, self.most), with_range=True)
        self._gather(self._each(_squared_lengths, self.shards))

    def load(self, folder: StateFolder) -> None:
        self._load_shards(folder)
        model = self._take_outline().model
        self._load_segment(folder)
        self.encoder = Encoder(model, self.rank) if self.encoder and not self.is_learning else None
