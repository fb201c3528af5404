"""The one learner. `docs/method.md` has its model, and which name here is which symbol there."""

from __future__ import annotations

import math
from dataclasses import replace

from ormf.batches import dense
from ormf.device import Device
from ormf.kernels.reference import LARGEST, Array
from ormf.learner.constraints import Constraint, NonNegative, NonNegativeRankOne, RankOne, UnitBall
from ormf.learner.counts.poisson import Poisson
from ormf.learner.counts.recognition import are_counts
from ormf.learner.model import Method
from ormf.learner.noise import CUTOFF, Huber, NoiseModel
from ormf.learner.online import Learner, check_pilot
from ormf.learner.sparse import ExactLearner, SparseLearner
from ormf.settings import LearnerSettings

__all__ = ["CUTOFF", "Learner", "learner_type", "method_for", "start_learner", "with_noise_for"]


def method_for(settings: LearnerSettings, n_features: int, device: Device) -> Method:
    if settings.noise == "poisson":
        return Method(Poisson(), Constraint(), Device())  # its steps keep both factors non-negative
    if settings.tensor:
        kind = NonNegativeRankOne if settings.nonneg else RankOne
        return Method(NoiseModel(), kind(not settings.rank, settings.tensor), device)
    if settings.exact:
        shrink, core = settings.exact[0] / 2, min(settings.exact[1] / 2, LARGEST)
        # With no outliers, the first solution is all but the last.
        constraint = UnitBall(
            shrink, settings.nonneg, tolerance=1e-4 if math.isfinite(settings.exact[1]) else 0.02
        )
        return Method(Huber(core, cutoff=min(settings.exact[1] / 2, 1e30)), constraint, device)
    if sparsity := settings.sparsity_for(n_features):
        # What sparse codes cannot afford yet is still worth learning from, so the tail is long.
        return Method(
            NoiseModel(tail=10.0), UnitBall(sparsity, settings.nonneg, 0.1, is_relative=True), device
        )
    return Method(NoiseModel(), NonNegative(not settings.rank) if settings.nonneg else Constraint(), device)


def learner_type(settings: LearnerSettings, n_features: int) -> type[Learner]:
    return ExactLearner if settings.exact else SparseLearner if settings.in_ball(n_features) else Learner


def with_noise_for(settings: LearnerSettings, samples: Array) -> LearnerSettings:
    """With the noise model that suits these samples, unless one was given."""
    if settings.noise != "auto":
        return settings
    may_count = settings.allows_poisson and not settings.in_ball(samples.shape[1])
    return replace(settings, noise="poisson" if may_count and are_counts(samples) else "gaussian")


def start_learner(
    settings: LearnerSettings, pilot: Array, device: Device | None = None, most: int | None = None
) -> Learner:
    """A learner that has made its first model from `pilot`. `most` is the highest rank that memory allows."""
    settings = with_noise_for(settings, pilot)
    pilot = pilot if settings.noise == "poisson" else dense(pilot)
    check_pilot(pilot, settings.nonneg, settings.noise == "poisson")
    n_features = pilot.shape[1]
    method = method_for(settings, n_features, device or Device())
    return learner_type(settings, n_features).started(
        settings, method, pilot, settings.rank or most or n_features
    )
