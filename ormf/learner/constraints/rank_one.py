"""Atoms that are outer products over the feature dimensions, which makes the model a CP decomposition."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ormf.learner.constraints.base import Parts
from ormf.learner.constraints.nonneg import NonNegative
from ormf.learner.constraints.outer import (
    SPARE_VARIANCE,
    Factor,
    contract_terms,
    factors_of,
    gram_matrices,
    products,
)
from ormf.learner.model import Frame, Model
from ormf.learner.summaries import OwnGrams, Summaries
from ormf.learner.update import Atoms

_SWEEPS = 3


@dataclass(frozen=True)
class RankOne(Parts):
    """The factors are not kept: the atoms give them back."""

    shape: tuple[int, ...]

    def frame(self, model: Model) -> Frame:
        wider = model.covariance + SPARE_VARIANCE * np.diag(model.covariance.diagonal())
        return Frame.whitened(model.with_codes(model.mean, wider))

    def fit_atoms(self, model: Model, summaries: Summaries, own: OwnGrams | None) -> Atoms:
        """The summaries' quadratic, minimised over the factors of one dimension at a time."""
        if len(model.noise) != math.prod(self.shape):  # some features by themselves have no shape
            return super().fit_atoms(model, summaries, own)
        moments, presence = summaries.moments, summaries.presence
        weights = (presence / model.noise**2).reshape(self.shape)
        targets = (moments @ model.atoms * presence + summaries.slope) / model.noise**2
        factors = [Factor.certain(each) for each in factors_of(model.atoms, self.shape)]
        for _ in range(_SWEEPS):
            doubt = np.zeros_like(moments)
            for mode, factor in enumerate(factors):
                grams = gram_matrices(weights, factors, mode)
                sums = contract_terms(
                    targets.T.reshape(*self.shape, -1), [each.mean for each in factors], mode
                )
                factors[mode] = factor.solved(grams * moments, sums, isinstance(self, NonNegative))
                doubt += np.sum(grams * factors[mode].covariance, axis=0) / presence[model.known].mean()
        atoms = products([each.mean for each in factors])
        return Atoms(atoms, doubt, doubt, model.rank * sum(self.shape) / len(model.noise))


@dataclass(frozen=True)
class NonNegativeRankOne(RankOne, NonNegative):
    pass
