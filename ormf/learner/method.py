"""What varies between one kind of factorization under Gaussian noise and another."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from ormf.kernels.reference import LARGEST
from ormf.learner.constraints import Constraint, NonNegative, NonNegativeRankOne, RankOne, UnitBall
from ormf.learner.constraints.outer import SPARE_VARIANCE
from ormf.learner.losses import RobustLoss
from ormf.learner.model import Model
from ormf.learner.priors import LaplacePrior, NormalPrior, Prior
from ormf.settings import LearnerSettings


@dataclass(frozen=True)
class Method:
    """A prior on the codes, a constraint on the atoms, and a loss on the residuals."""

    prior: Prior = field(default_factory=NormalPrior)
    constraint: Constraint = field(default_factory=Constraint)
    loss: RobustLoss = field(default_factory=RobustLoss)
    finds_rank: bool = True
    """Whether no rank was given. One that was is used for whatever predicts hidden data at all."""

    @classmethod
    def of(cls, settings: LearnerSettings, n_features: int) -> Method:
        nonneg, finds_rank = settings.nonneg, not settings.rank
        if settings.tensor:
            kind = NonNegativeRankOne if nonneg else RankOne
            return cls(NormalPrior(nonneg, SPARE_VARIANCE), kind(settings.tensor), finds_rank=finds_rank)
        if settings.exact:
            on_codes, on_outliers = (each / 2 for each in settings.exact)
            # With no outliers, the first solution is all but the last.
            prior = LaplacePrior(on_codes, nonneg, tolerance=1e-4 if math.isfinite(on_outliers) else 0.02)
            return cls(
                prior, UnitBall(nonneg), RobustLoss.huber(min(on_outliers, LARGEST), min(on_outliers, 1e30))
            )
        if sparsity := settings.sparsity_for(n_features):
            # What sparse codes cannot afford yet is still worth learning from, so the tail is long.
            return cls(
                LaplacePrior(sparsity, nonneg, 0.1, is_relative=True), UnitBall(nonneg), RobustLoss(tail=10.0)
            )
        return cls(NormalPrior(nonneg), NonNegative() if nonneg else Constraint(), finds_rank=finds_rank)

    def applied_to(self, model: Model) -> Model:
        return replace(model, prior=self.prior, loss=self.loss)
