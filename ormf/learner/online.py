"""The learner: each minibatch is coded, summarised, and folded into the model.

A `Learner` never changes. Each method returns another, so it can be shared among threads and sent to workers.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import add
from typing import Self

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import issparse

from ormf.batches import stacked
from ormf.errors import OrmfError
from ormf.kernels.reference import Array
from ormf.kernels.threads import map_pieces
from ormf.learner import holdout
from ormf.learner.coding import HASTE
from ormf.learner.encoding import Encoder, too_large
from ormf.learner.model import Method, Model, with_unknown_features, without_cache
from ormf.learner.review import LEAST_SURPRISE, Misfits
from ormf.learner.sizes import held_like
from ormf.learner.steps import Steps, Summariser, steps_of
from ormf.learner.summaries import Summaries
from ormf.settings import LearnerSettings


@dataclass(frozen=True)
class Digest:
    """All that a step needs of some samples. Digests under one model add."""

    summaries: Summaries
    misfits: Misfits
    loss: float

    def __add__(self, other: Digest) -> Digest:
        return Digest(self.summaries + other.summaries, self.misfits + other.misfits, self.loss + other.loss)


@dataclass(frozen=True)
class Learner:
    """Call `started` with samples from all over the data, `step` with each other minibatch, then `encoder`."""

    settings: LearnerSettings
    model: Model
    summaries: Summaries
    misfits: Misfits
    """The recent samples that fit worst. A young learner holds all that it has seen."""
    most: int
    """The rank that it may grow to."""
    least: int = 0
    """The rank that it is padded to."""
    n_seen: int = 0
    n_steps: int = 0
    started_from: int = 0
    """The number of samples that the start had."""
    threshold: float = LEAST_SURPRISE
    """The surprise at which the misfits are looked into."""
    evidence: np.ndarray = field(default_factory=lambda: np.zeros(0))
    held_out: np.ndarray = field(default_factory=lambda: np.full(3, np.nan))
    """See `holdout.errors`."""
    curves: np.ndarray = field(default_factory=lambda: np.zeros(3))
    """Of the last step: the mean loss of an entry, the share that had no weight, and how far the atoms moved."""

    __getstate__ = without_cache

    def digest(self, batch: Array, is_new: np.ndarray | None = None) -> Digest:
        """Steps 1 and 2. Samples that are not new have been learned before, and are left out."""
        batch = batch if is_new is None or is_new.all() else batch[is_new]
        steps, summarise = self._steps, self._summariser
        batch = steps.prepared(batch)
        pieces = map_pieces(lambda rows: summarise(batch[rows, ...]), steps.blocks(self.model, batch))
        summaries, losses = zip(*pieces, strict=True)
        total, loss = reduce(add, summaries), np.concatenate(losses)
        return Digest(total, steps.misfits(self.model, batch, loss, total), float(loss.sum()))

    def advance(self, digest: Digest) -> Self:
        """Step 3."""
        n_new = digest.misfits.count
        model, summaries = self._steps.update(self.model, self._weighted_sum(digest))
        observed, weight = max(digest.summaries.observed.sum(), 1e-300), digest.summaries.weight.sum()
        moved, size = (np.vecdot(each, each) for each in (model.atoms - self.model.atoms, model.atoms))
        change = np.sqrt(np.mean(moved / np.maximum(size, 1e-300)))
        curves = np.array([digest.loss / max(digest.misfits.entries, 1), 1 - weight / observed, change])
        counts = {"n_seen": self.n_seen + n_new, "n_steps": self.n_steps + 1}
        return replace(self, model=model, summaries=summaries, curves=curves, **counts)  # type: ignore[arg-type]

    def step(self, batch: Array, is_new: np.ndarray | None = None) -> Self:
        if is_new is not None and not is_new.any():
            return self
        return self.take(self.digest(batch, is_new))

    def take(self, digest: Digest) -> Self:
        """`advance`, unless the samples bring something new: the model then grows from those that fit worst."""
        misfits = self.misfits + digest.misfits
        learner, surprise = self.advance(digest), self.surprise(misfits)
        threshold = max(0.9 * self.threshold, LEAST_SURPRISE)
        if surprise.max() > self.threshold:
            grown = self._steps.review(self.model, self.summaries, misfits, surprise, self.most, self._rng())
            if grown:
                learner = replace(learner, model=grown[0], summaries=grown[1])
                misfits = misfits.without_sums()
            else:  # what nothing can be done about is looked into again only if it gets worse
                threshold = 2 * min(float(surprise.max()), 1e6)
        if misfits.count >= held_like(misfits.rows):
            misfits = Misfits.none(len(self.model.noise))
        return replace(learner, misfits=misfits, threshold=threshold)

    def surprise(self, misfits: Misfits) -> np.ndarray:
        """By how many standard deviations each feature fits these samples worse than earlier ones."""
        return self._steps.surprise(self.model, self.summaries, misfits)

    def _weighted_sum(self, digest: Digest) -> Summaries:
        half_life = self.settings.half_life
        kept = max(0.5 ** (digest.misfits.count / half_life), 0.05) if half_life else 1
        return self.summaries * kept + digest.summaries

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, self.n_seen])

    @property
    def _steps(self) -> Steps:
        return steps_of(self.model.method)

    @cached_property
    def _summariser(self) -> Summariser:
        return self._steps.summariser(self.model, 0.0 if self.settings.exact else HASTE)

    @cached_property
    def encoder(self) -> Encoder:
        return self._steps.encoder_type(self.model, max(self.model.rank, self.least))

    @property
    def counts_pilot(self) -> bool:
        """Whether the samples of the start count as learned. Those of a drifting input come again in their turn."""
        return not self.settings.half_life

    @property
    def is_young(self) -> bool:
        """Whether it still holds every sample that it has seen."""
        return self.n_seen == self.misfits.rows.shape[0] < held_like(self.misfits.rows)

    def without_samples(self) -> Self:
        return replace(self, misfits=Misfits.none(len(self.model.noise)))

    def share_of(self, count: int) -> float:
        """That the last `count` samples have in what it remembers."""
        return count / min(max(self.n_seen, 1), 2 * (self.settings.half_life or np.inf))

    def wants_restart(self, n_new: int) -> bool:
        """While it still holds every sample, it starts again each time that their number has doubled."""
        return self.is_young and self.counts_pilot and self.n_seen + n_new >= 2 * self.started_from

    @classmethod
    def started(cls, settings: LearnerSettings, method: Method, pilot: Array, most: int) -> Self:
        rng, steps, count = np.random.default_rng(settings.seed), steps_of(method), pilot.shape[0]
        pilot = steps.prepared(pilot)
        entries = steps.set_aside(pilot, rng)
        hidden = holdout.hidden(pilot, entries) if entries else pilot
        first = steps.start(method, hidden, settings.rank, most, rng, whole=pilot)
        misfits = Misfits.none(pilot.shape[1])
        learner = cls(
            settings, first.model, first.summaries, misfits, most, settings.rank or 0, evidence=first.evidence
        )
        is_new = np.ones(count, bool)
        is_new[first.rows] = False
        if len(first.rows) > 64 and is_new.any():
            learner = learner.step(hidden, is_new)
        if count < held_like(pilot) and learner.counts_pilot:
            misfits = replace(misfits, rows=pilot.copy(), losses=np.zeros(count), count=count)
        errors = holdout.errors(learner.model, pilot, entries) if entries else learner.held_out
        seen = count * learner.counts_pilot
        curves = np.array([first.loss, learner.model.rejected, 0.0])
        return replace(
            learner, misfits=misfits, n_seen=seen, started_from=count, held_out=errors, curves=curves
        )

    def restarted(self, pilot: Array) -> Self:
        """From the held samples and these, with each atom in the place and sign of the one that it is most like."""
        fresh = self.started(
            self.settings,
            self.model.method,
            stacked([self.misfits.rows, self._steps.prepared(pilot)]),
            self.most,
        )
        old, new = (each.model.atoms / fresh.model.noise for each in (self, fresh))
        turn = (
            _matching(old, new) if fresh.encoder.dtype == np.float32 else np.eye(len(new))
        )  # see `Model.root`
        model = fresh.model.combined(turn).with_codes(
            turn @ fresh.model.mean, turn @ fresh.model.covariance @ turn.T
        )
        return replace(fresh, model=model, summaries=fresh.summaries.turned(turn), least=self.least)

    def padded(self) -> Self:
        """From now on, its dictionary has no fewer atoms than at present."""
        return replace(self, least=max(self.least, self.model.rank))

    def tested(self, batch: Array) -> Self:
        """With its errors on some entries of samples that it has not learned yet, if there are enough."""
        if not (entries := self._steps.set_aside(batch, self._rng())):
            return self
        errors = holdout.errors(self.model, batch, entries)
        return self if np.isnan(errors[0]) else replace(self, held_out=errors)

    def with_features(self, count: int) -> Self:
        """With more features, which have never been observed."""
        model, summaries = (
            with_unknown_features(self.model, count),
            with_unknown_features(self.summaries, count),
        )
        return replace(self, model=model, summaries=summaries, misfits=self.misfits.with_features(count))


def _matching(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The signed permutation that puts each new atom in the place of the old one that it is most like."""
    old, new = (each / np.maximum(np.linalg.norm(each, axis=1, keepdims=True), 1e-300) for each in (old, new))
    places, atoms = linear_sum_assignment(np.abs(old @ new.T), maximize=True)
    turn = np.eye(len(new))[np.r_[atoms, np.setdiff1d(np.arange(len(new)), atoms)]]
    turn[: len(atoms)] *= np.where(np.vecdot(old[places], new[atoms]) < 0, -1, 1)[:, None]
    return turn


def check_pilot(pilot: Array, nonneg: bool, are_counts: bool = False) -> None:
    if issparse(pilot):
        pilot = np.r_[pilot.data, np.zeros(int(pilot.nnz < np.prod(pilot.shape)))]
    values = pilot.ravel()[:: 1 + 2 * (pilot.size // 200_000)]
    values = values[np.isfinite(values)].astype(np.float64)
    if not len(values) and not np.isfinite(pilot).any():
        raise OrmfError(
            "The samples hold only gaps (NaN or infinite); check the variable and its fill value."
        )
    if len(values) and np.median(np.abs(values)) > np.finfo(np.float32).max:
        raise too_large()
    if are_counts and len(values) and (share := np.mean(values < 0)) > 0.01:
        raise OrmfError(
            f"{share:.0%} of the values are negative, so they are not counts; give noise gaussian."
        )
    if nonneg and len(values):
        # Noise and outliers may dip below zero. Data whose body does has no non-negative factors.
        limit = np.quantile(np.abs(values), 0.9)
        values = np.clip(values, -limit, limit)
        if np.sum(np.minimum(values, 0) ** 2) > 0.15 * np.sum(values**2):
            share = np.mean(values < 0)
            raise OrmfError(
                f"{share:.0%} of the values are negative, so non-negative factors cannot fit; drop nonneg."
            )
