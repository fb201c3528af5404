"""Learning with an L1 penalty on the codes: the published algorithm, and sparse codes with found noise levels.

There is no prior and no growth. The first atoms are samples.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ormf.learner.fitting import Samples
from ormf.learner.likelihoods.base import Digest, Likelihood
from ormf.learner.likelihoods.gaussian import Gaussian
from ormf.learner.method import Method
from ormf.learner.misfits import Misfits
from ormf.learner.model import Model
from ormf.learner.online import Learner
from ormf.learner.summaries import Summaries
from ormf.settings import LearnerSettings

_WARM_UP = 40
_FORGETTING = 0.6


def _as_atoms(samples: np.ndarray, nonneg: bool) -> np.ndarray:
    atoms = np.where(np.isfinite(samples), samples, 0).astype(np.float64)
    atoms = np.maximum(atoms, 0) if nonneg else atoms
    return atoms / np.maximum(np.linalg.norm(atoms, axis=1, keepdims=True), 1e-300)


@dataclass(frozen=True)
class ExactLearner(Learner):
    """Minibatch t has the weight 1 / t, whatever its size."""

    @classmethod
    def started(
        cls,
        settings: LearnerSettings,
        likelihood: Likelihood[Any, Any],
        pilot: np.ndarray,
        max_rank: int,
        *_: Any,
    ) -> Self:
        rng, n_features, pilot = (
            np.random.default_rng(settings.seed),
            pilot.shape[1],
            likelihood.prepared(pilot),
        )
        rank = settings.rank or _found_rank(settings, pilot, max_rank)
        candidates = np.flatnonzero(np.nan_to_num(pilot, posinf=0, neginf=0).any(axis=1))
        candidates = candidates if len(candidates) else np.arange(len(pilot))
        atoms = _as_atoms(
            pilot[rng.choice(candidates, rank, replace=len(candidates) < rank)], settings.nonneg
        )
        model = Model.certain(atoms, np.ones(n_features), np.ones(n_features), np.ones(n_features, bool))
        model = likelihood.restored(**vars(model))
        return cls(
            settings, likelihood, model, Summaries.empty(rank, n_features), Misfits.none(n_features), rank
        )

    def take(self, digest: Digest[Summaries]) -> Self:
        return self.advance(digest)

    def _weighted_sum(self, digest: Digest[Summaries]) -> Summaries:
        return self.summaries + digest.summaries * (1 / digest.misfits.count)

    @property
    def counts_pilot(self) -> bool:
        return False


def _found_rank(settings: LearnerSettings, pilot: np.ndarray, max_rank: int) -> int:
    return int(
        Learner.started(LearnerSettings(seed=settings.seed), Gaussian(Method()), pilot, max_rank).model.rank
    )


@dataclass(frozen=True)
class SparseLearner(ExactLearner):
    """It starts far from its goal, so it forgets its first codes, and replaces atoms that find no use."""

    @classmethod
    def started(
        cls,
        settings: LearnerSettings,
        likelihood: Likelihood[Any, Any],
        pilot: np.ndarray,
        max_rank: int,
        *_: Any,
    ) -> Self:
        learner, pilot = super().started(settings, likelihood, pilot, max_rank), likelihood.prepared(pilot)
        samples, prior = Samples.of(pilot), learner.model.prior
        first = samples.first_model()
        floor = np.maximum(first.floor, 1e-4 * np.mean(np.abs(samples.centre) + first.noise))
        learner = replace(
            learner, model=replace(learner.model, noise=np.maximum(first.noise / 2, floor), floor=floor)
        )
        # Atoms find their places quickly only while each sample can afford very few of them.
        for number, factor in enumerate(np.geomspace(2, 1, _WARM_UP)):
            stricter = replace(prior, penalty=prior.penalty * factor)
            learner = replace(learner, model=replace(learner.model, prior=stricter), n_steps=1)
            digest = learner.digest(pilot)
            learner = learner.advance(digest)
            learner = learner._without_unused(digest) if number % 4 == 3 else learner
        return replace(learner, model=replace(learner.model, prior=prior), n_seen=0)

    def take(self, digest: Digest[Summaries]) -> Self:
        learner = self.advance(digest)
        return (
            learner._without_unused(digest)
            if self.n_steps % 4 == 3 and self._share(digest) > 0.05
            else learner
        )

    def _share(self, digest: Digest[Summaries]) -> float:
        half_life = self.settings.half_life or np.inf
        return max(
            (self.n_steps + 1) ** -_FORGETTING, min(1 - 0.5 ** (digest.misfits.count / half_life), 0.95)
        )

    def _weighted_sum(self, digest: Digest[Summaries]) -> Summaries:
        share = self._share(digest)
        return self.summaries * (1 - share) + digest.summaries * (share * 1024 / digest.misfits.count)

    def _without_unused(self, digest: Digest[Summaries]) -> Self:
        """Atoms that are hardly used, or that repeat another, become the samples that fit worst."""
        model, summaries, misfits = self.model, self.summaries, digest.misfits
        usage, gram = summaries.moments.diagonal(), model.whitened.gram
        is_twin = (np.abs(np.triu(gram, 1)) > 0.99).any(axis=0)
        slots = np.flatnonzero((usage <= 0.05 * np.median(usage)) | is_twin)[: len(misfits.rows)]
        atoms, kept = model.atoms.copy(), np.ones(model.rank)
        worst = np.argsort(-misfits.losses, kind="stable")[: len(slots)]
        atoms[slots], kept[slots] = _as_atoms(misfits.rows[worst], self.settings.nonneg), 0
        forgotten = {
            "scatter": summaries.scatter * np.outer(kept, kept),
            "neg_gradient": summaries.neg_gradient * kept[:, None],
        }
        summaries = replace(summaries, mean=summaries.mean * kept, **forgotten)
        return replace(self, model=replace(model, atoms=atoms), summaries=summaries)
