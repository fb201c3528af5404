"""The learner: each minibatch is coded, summarised, and folded into the model.

A `Learner` never changes. Each method returns another, so it can be shared among threads and sent to workers.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.optimize import linear_sum_assignment

from ormf.batches import stacked
from ormf.kernels.reference import Array
from ormf.learner.domain import Domain
from ormf.learner.encoding import Encoder
from ormf.learner.likelihoods.base import Digest, Likelihood
from ormf.learner.misfits import Misfits
from ormf.learner.per_feature import with_unknown_features, without_cache
from ormf.learner.sizes import held_like
from ormf.settings import LearnerSettings

LEAST_SURPRISE = 7.0
"""In standard deviations, of which the largest among a million features is about 5."""


@dataclass(frozen=True)
class Learner:
    """Call `started` with samples from all over the data, `step` with each other minibatch, then `encoder`."""

    settings: LearnerSettings
    likelihood: Likelihood[Any, Any]
    model: Any
    summaries: Any
    """Both are of the likelihood's own types."""
    misfits: Misfits
    """The recent samples that fit worst. A young learner holds all that it has seen."""
    max_rank: int
    """The rank that it may grow to."""
    min_rank: int = 0
    """The rank that its dictionary is padded to."""
    n_seen: int = 0
    n_steps: int = 0
    started_from: int = 0
    """The number of samples that the start had."""
    threshold: float = LEAST_SURPRISE
    """The surprise at which the misfits are reviewed."""
    evidence: np.ndarray = field(default_factory=lambda: np.zeros(0))
    held_out: np.ndarray = field(default_factory=lambda: np.full(3, np.nan))
    """Both are as in `FirstFit`."""
    curves: np.ndarray = field(default_factory=lambda: np.zeros(3))
    """The last step's mean loss of an entry, share of entries with no weight, and relative change of the atoms."""
    domain: Domain = field(default_factory=Domain)

    __getstate__ = without_cache

    def digest(self, batch: Array, *evidence: Any) -> Digest[Any]:
        """Code and summarise some samples: steps 1 and 2. A shard also gives all shards' `Evidence`."""
        return self._digester(self._readings(batch), *evidence)

    def _readings(self, batch: Array) -> Array:
        return self.domain.readings(self.likelihood.prepared(batch))

    def advance(self, digest: Digest[Any]) -> Self:
        """Update the model: step 3."""
        model, summaries = self.likelihood.update(self.model, self._weighted_sum(digest))
        moved, size = (np.vecdot(each, each) for each in (model.atoms - self.model.atoms, model.atoms))
        change = np.sqrt(np.mean(moved / np.maximum(size, 1e-300)))
        curves = np.array(
            [digest.loss / max(digest.misfits.entries, 1), digest.summaries.rejected_share, change]
        )
        counted = replace(self, n_seen=self.n_seen + digest.misfits.count, n_steps=self.n_steps + 1)
        return replace(counted, model=model, summaries=summaries, curves=curves)

    def step(self, batch: Array) -> Self:
        return self.take(self.digest(batch)) if batch.shape[0] else self

    def take(self, digest: Digest[Any]) -> Self:
        """`advance`, unless the samples bring something new: the model then grows from those that fit worst."""
        misfits = self.misfits + digest.misfits
        learner, surprise = self.advance(digest), self.surprise(misfits)
        threshold = max(0.9 * self.threshold, LEAST_SURPRISE)
        if surprise.max() > self.threshold:
            if not self.likelihood.keeps_sparse:  # a new code for "no reading" must not become an atom
                learner = replace(learner, domain=self.domain.with_codes_in(misfits.rows))
                misfits = replace(misfits, rows=learner.domain.readings(misfits.rows))
            grown = self.likelihood.review(
                self.model, self.summaries, misfits, surprise, self.max_rank, self.rng()
            )
            if grown:
                learner = replace(learner, model=grown[0], summaries=grown[1])
                misfits = misfits.without_sums()
            else:  # a review is costly, so one that found nothing is repeated only if the fit gets worse
                threshold = 2 * min(float(surprise.max()), 1e6)
        if misfits.count >= held_like(misfits.rows):
            misfits = Misfits.none(self.n_features)
        return replace(learner, misfits=misfits, threshold=threshold)

    def surprise(self, misfits: Misfits) -> np.ndarray:
        """Return by how many standard deviations each feature fits these samples worse than earlier ones."""
        return self.likelihood.surprise(self.model, self.summaries, misfits)

    def _weighted_sum(self, digest: Digest[Any]) -> Any:
        half_life = self.settings.half_life
        kept = max(0.5 ** (digest.misfits.count / half_life), 0.05) if half_life else 1
        return self.summaries * kept + digest.summaries

    def rng(self) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, self.n_seen])

    @cached_property
    def _digester(self) -> Callable[..., Digest[Any]]:
        return self.likelihood.digester(self.model)

    @cached_property
    def encoder(self) -> Encoder:
        encoder = self.likelihood.encoder(self.model, max(self.model.rank, self.min_rank))
        return replace(encoder, domain=self.domain)

    @property
    def n_features(self) -> int:
        return len(self.model.known)

    @property
    def has_gaps(self) -> bool:
        return bool((self.summaries.observed[self.model.known] < 0.9999 * self.summaries.count).any())

    @property
    def spare_factor(self) -> int:
        return self.likelihood.spare_factor(self.model, self.summaries)

    @property
    def optimism(self) -> float:
        """How much larger the error is on an entry that was not learned than on one that was.

        It is Akaike's ratio for a feature's regression on the codes. Each reading counts for half, since neighbouring
        samples are alike and the rank was chosen on them too."""
        observed = self.summaries.observed[self.model.known]
        return (
            float(np.exp(2 * min(self.model.rank / max(np.median(observed), 1), 1))) if len(observed) else 1.0
        )

    @property
    def counts_pilot(self) -> bool:
        """Whether the samples of the start count as learned. Those of a drifting input come again in their turn."""
        return not self.settings.half_life

    @property
    def is_young(self) -> bool:
        """Whether it still holds every sample that it has seen."""
        return self.n_seen == self.misfits.rows.shape[0] < held_like(self.misfits.rows)

    def without_samples(self) -> Self:
        return replace(self, misfits=Misfits.none(self.n_features))

    def share_of(self, count: int) -> float:
        """Return the share that the last `count` samples have in what it remembers."""
        return count / min(max(self.n_seen, 1), 2 * (self.settings.half_life or np.inf))

    def wants_restart(self, n_new: int) -> bool:
        """While it still holds every sample, it starts again each time that their number has doubled."""
        return self.is_young and self.counts_pilot and self.n_seen + n_new >= 2 * self.started_from

    @classmethod
    def started(
        cls,
        settings: LearnerSettings,
        likelihood: Likelihood[Any, Any],
        pilot: Array,
        max_rank: int,
        domain: Domain | None = None,
    ) -> Self:
        pilot, (count, n_features) = likelihood.prepared(pilot), pilot.shape
        domain = domain or Domain()
        domain = domain if likelihood.keeps_sparse else domain.extended(pilot)
        pilot = domain.readings(pilot)
        first = likelihood.start(pilot, settings.rank, max_rank, np.random.default_rng(settings.seed))
        misfits = Misfits.none(n_features)
        learner = cls(
            settings, likelihood, first.model, first.summaries, misfits, max_rank, settings.rank or 0
        )
        learner = replace(learner, domain=domain)
        if len(first.rows) > 64:
            learner = learner.step(pilot[np.setdiff1d(np.arange(count), first.rows)])
        if count < held_like(pilot) and learner.counts_pilot:
            misfits = replace(misfits, rows=pilot.copy(), losses=np.zeros(count), count=count)
        return replace(
            learner,
            misfits=misfits,
            n_seen=count * learner.counts_pilot,
            started_from=count,
            evidence=first.evidence,
            held_out=first.held_out,
            curves=np.array([first.loss, learner.summaries.rejected_share, 0.0]),
        )

    def restarted(self, pilot: Array) -> Self:
        """Start again from the held samples and these. Each atom takes the place and sign of the likest old one."""
        samples = stacked([self.misfits.rows, self.likelihood.prepared(pilot)])
        fresh = replace(
            self.started(self.settings, self.likelihood, samples, self.max_rank, self.domain),
            min_rank=self.min_rank,
        )
        if (
            fresh.encoder.dtype != np.float32
        ):  # an atom that holds a huge offset must stay first: see `Model.root`
            return fresh
        scales = np.nan_to_num(fresh.encoder.noise.astype(float), nan=np.inf) + 1e-300
        turn = _matching(self.model.atoms / scales, fresh.model.atoms / scales)
        return replace(fresh, model=fresh.model.turned(turn), summaries=fresh.summaries.turned(turn))

    def padded(self) -> Self:
        """From now on, keep at least the present number of atoms in the dictionary."""
        return replace(self, min_rank=max(self.min_rank, self.model.rank))

    def tested(self, batch: Array) -> Self:
        """Measure `held_out` on samples that it has not learned yet, if there are enough."""
        errors = self.likelihood.held_out(self.model, self._readings(batch), self.rng())
        return self if errors is None else replace(self, held_out=errors)

    def with_features(self, count: int) -> Self:
        """Append features that have never been observed."""
        model, summaries = (with_unknown_features(each, count) for each in (self.model, self.summaries))
        return replace(self, model=model, summaries=summaries, misfits=self.misfits.with_features(count))


def _matching(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Return the signed permutation that puts each new atom in the place of the old one that it is most like."""
    old, new = (each / np.maximum(np.linalg.norm(each, axis=1, keepdims=True), 1e-300) for each in (old, new))
    places, atoms = linear_sum_assignment(np.abs(old @ new.T), maximize=True)
    turn = np.eye(len(new))[np.r_[atoms, np.setdiff1d(np.arange(len(new)), atoms)]]
    turn[: len(atoms)] *= np.where(np.vecdot(old[places], new[atoms]) < 0, -1, 1)[:, None]
    return turn
