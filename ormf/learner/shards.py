"""The loop's work where the features are divided into shards, each a `Learner` on its own range of them.

Each shard codes the samples by itself. What it finds is evidence about the codes, and evidence adds. Under the sum,
a shard digests and encodes as any learner does. The start and growth take place on some features of every shard.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from ormf.batches import Range
from ormf.learner import stream
from ormf.learner.choosing import start_learner
from ormf.learner.coder import Coder, code
from ormf.learner.coding import Coding
from ormf.learner.constraints import FREE
from ormf.learner.domain import Domain
from ormf.learner.evidence import Evidence
from ormf.learner.features import Features, fit_features
from ormf.learner.gaussian_encoder import GaussianEncoder
from ormf.learner.likelihoods.gaussian import Gaussian
from ormf.learner.method import Method
from ormf.learner.misfits import Misfits
from ormf.learner.model import Model
from ormf.learner.online import LEAST_SURPRISE, Learner
from ormf.learner.rank.review import with_new_atoms
from ormf.learner.rank.start import liveliness, some_features
from ormf.learner.scoring import ScoreCalibration, calibration_size

Handle = Any
"""A value that stays where it was computed, such as a future."""

_GATHERED_FEATURES = 4096


class ShardExecutor(Protocol):
    """Functions get the values behind the handles that they are given."""

    @property
    def count(self) -> int: ...

    def read(self, rows: np.ndarray) -> list[Handle]:
        """Read each shard's features of these samples."""

    def each(self, function: Callable[..., Any], *inputs: Any) -> list[Handle]:
        """Call it for each shard. An input that is a list has an item for each."""

    def one(self, function: Callable[..., Any], *inputs: Handle) -> Handle: ...

    def total(self, parts: list[Handle]) -> Handle: ...

    def fetch(self, handles: list[Handle]) -> list[Any]: ...


class Shard(NamedTuple):
    learner: Learner
    calibration: ScoreCalibration

    @property
    def encoder(self) -> GaussianEncoder:
        encoder = self.learner.encoder
        assert isinstance(encoder, GaussianEncoder)
        return replace(encoder, calibration=self.calibration)


def with_features(learner: Learner, features: Features) -> Learner:
    """Give a learner other features. What it held of its own, by their positions, does not carry over."""
    misfits = Misfits.none(len(features.model.known))
    return replace(
        learner, model=features.model, summaries=features.summaries, misfits=misfits, domain=Domain()
    )


def rejoined(pieces: Sequence[tuple[Learner, slice | np.ndarray]]) -> Learner:
    """Put these features of these learners side by side."""
    parts = [Features(each.model, each.summaries).select(features) for each, features in pieces]
    return with_features(pieces[0][0], Features.side_by_side(parts))


def outline(shard: Shard) -> Learner:
    """Return all of a learner but its features."""
    return rejoined([(shard.learner, slice(1))])


def evidence_of(shard: Shard, batch: np.ndarray) -> Evidence:
    return Evidence.of(Coder(shard.learner.model).regressed(batch))


def _method(learner: Learner) -> Method:
    assert isinstance(learner.likelihood, Gaussian)
    return learner.likelihood.method


def _some_columns(count: int, seed: int, pilot: np.ndarray) -> np.ndarray:
    return pilot[
        :, some_features(liveliness(pilot, np.arange(len(pilot))), count, np.random.default_rng(seed))
    ]


def _start(course: stream.Course, *parts: np.ndarray) -> tuple[Learner, Coding]:
    pilot = np.hstack(parts)
    learner = start_learner(course.settings, pilot, course.backend, course.max_rank).padded()
    return learner, code(learner.model, pilot)


def _extend(started: tuple[Learner, Coding], pilot: np.ndarray) -> Shard:
    learner, coding = started
    return Shard(
        with_features(learner, fit_features(coding, pilot, _method(learner).constraint)), ScoreCalibration()
    )


class _Stepped(NamedTuple):
    shard: Shard
    surprise: np.ndarray


def _step(shard: Shard, batch: np.ndarray, evidence: Evidence) -> _Stepped:
    before = shard.learner
    digest = before.digest(batch, evidence)
    learner, is_new = before.advance(digest), ~before.model.known & np.isfinite(batch).any(axis=0)
    if is_new.any():
        fitted = fit_features(
            Coder(before.model)(batch, evidence), batch[:, is_new], _method(before).constraint
        )
        learner = with_features(learner, Features(learner.model, learner.summaries).with_part(is_new, fitted))
    return _Stepped(
        shard._replace(learner=learner), np.where(before.model.known, before.surprise(digest.misfits), 0)
    )


def _stepped_outline(stepped: _Stepped) -> tuple[Learner, float]:
    return outline(stepped.shard), float(stepped.surprise.max())


def _shard_of(stepped: _Stepped) -> Shard:
    return stepped.shard


def _surprised(count: int, shard: Shard, batch: np.ndarray, stepped: _Stepped) -> tuple[Learner, np.ndarray]:
    learner = shard.learner
    some = some_features(learner.model.known * (1 + np.clip(stepped.surprise, 0, 1e6)), count, learner.rng())
    return rejoined([(learner, some)]), batch[:, some]


def _new_codes(max_rank: int, *parts: tuple[Learner, np.ndarray]) -> tuple[Model, np.ndarray, Coding] | None:
    """If these features call for new atoms, return the grown model, the old atoms' codes, and the new ones' coding."""
    learner, batch = (
        rejoined([(each, slice(None)) for each, _ in parts]),
        np.hstack([each for _, each in parts]),
    )
    old, misfits = learner.model.rank, learner.digest(batch).misfits
    if not (grown := with_new_atoms(_method(learner), learner.model, misfits, max_rank, learner.rng())):
        return None
    codes = code(grown, batch).codes[:, :old]
    added = grown.combined(np.eye(grown.rank)[old:]).with_codes(
        grown.mean[old:], grown.covariance[old:, old:]
    )
    return grown, codes, code(added, batch - codes @ grown.atoms[:old])


def _grow(shard: Shard, batch: np.ndarray, found: tuple[Model, np.ndarray, Coding]) -> Shard:
    (grown, codes, coding), learner = found, shard.learner
    constraint = _method(learner).constraint if learner.model.prior.nonneg else FREE
    atoms = (
        fit_features(coding, batch - codes @ learner.model.atoms, constraint).model.atoms
        * learner.model.known
    )
    model = learner.model.extended(atoms, np.zeros(len(atoms))).with_codes(grown.mean, grown.covariance)
    return shard._replace(
        learner=replace(learner, model=model, summaries=learner.summaries.extended(len(atoms)))
    )


def _calibrate(is_timed: bool, share: float, shard: Shard, rows: np.ndarray, evidence: Evidence) -> Shard:
    encoder = shard.encoder.calibrated(rows, is_timed, shard.calibration, share, evidence)
    return Shard(shard.learner.padded(), encoder.calibration)


def _with_threshold(threshold: float, shard: Shard) -> Shard:
    return shard._replace(learner=replace(shard.learner, threshold=threshold))


@dataclass
class ShardSteps(stream.Steps):
    """The learner that the loop sees is only an outline. `shards` are the handles of the real ones."""

    executor: ShardExecutor  # type: ignore[assignment]
    n_features: int
    shards: list[Handle] = field(default_factory=list)

    @property
    def _gathered(self) -> int:
        return max(_GATHERED_FEATURES // self.executor.count, 16)

    def agreed(self, batch: list[Handle]) -> Handle:
        """Sum the shards' evidence about the codes of these samples."""
        return self.executor.total(self.executor.each(evidence_of, self.shards, batch))

    def outline(self) -> Learner:
        learner: Learner = self.executor.fetch([self.executor.one(outline, self.shards[0])])[0]
        return learner

    def start(self, learner: Learner | None, rows: np.ndarray) -> Learner:
        executor, pilots = self.executor, self.executor.read(rows)
        parts = executor.each(partial(_some_columns, self._gathered, self.course.settings.seed), pilots)
        self.shards = executor.each(_extend, executor.one(partial(_start, self.course), *parts), pilots)
        return self.outline()

    def may_merge(self, learner: Learner) -> bool:
        return False

    def step(self, learner: Learner, pilot: np.ndarray, samples: Range, is_last: bool) -> Learner:
        executor, rows = self.executor, np.arange(*samples)[stream.is_unlearned(pilot, *samples)]
        if not len(rows):
            return learner
        batch, threshold = executor.read(rows), max(0.9 * learner.threshold, LEAST_SURPRISE)
        stepped = executor.each(_step, self.shards, batch, self.agreed(batch))
        outlines, surprises = zip(*executor.fetch(executor.each(_stepped_outline, stepped)), strict=True)
        if max(surprises) > learner.threshold and learner.model.rank < learner.max_rank and len(rows) > 2:
            parts = executor.each(partial(_surprised, self._gathered), self.shards, batch, stepped)
            found = executor.one(partial(_new_codes, learner.max_rank), *parts)
            if executor.fetch([executor.one(bool, found)])[0]:
                self.shards = executor.each(_grow, self.shards, batch, found)
                stepped = executor.each(_step, self.shards, batch, self.agreed(batch))
                outlines = executor.fetch(executor.each(_stepped_outline, stepped))[0][:1]
            else:
                threshold = 2 * min(max(surprises), 1e6)
        self.shards = executor.each(partial(_with_threshold, threshold), executor.each(_shard_of, stepped))
        return replace(outlines[0], threshold=threshold, max_rank=learner.max_rank)

    def frozen(self, progress: stream.Progress, learner: Learner, segment: Range) -> stream.Progress:
        rows = self.executor.read(self.course.drawn(*segment, calibration_size(self.n_features)))
        calibrate = partial(_calibrate, self.course.is_timed, learner.share_of(len(range(*segment))))
        self.shards = self.executor.each(calibrate, self.shards, rows, self.agreed(rows))
        return replace(progress, encoder=learner.encoder)
