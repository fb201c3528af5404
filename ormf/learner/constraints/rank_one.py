"""Atoms that are outer products over the feature dimensions, which makes the model a CP decomposition."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ormf.learner.constraints.base import Parts
from ormf.learner.constraints.nonneg import NonNegative
from ormf.learner.constraints.outer import (
    Factor,
    contract_terms,
    factors_of,
    gram_matrices,
    products,
)
from ormf.learner.model import Model
from ormf.learner.ridge import Atoms
from ormf.learner.summaries import OwnGrams, Summaries

_SWEEPS = 3


@dataclass(frozen=True)
class RankOne(Parts):
    """The factors are not kept: the atoms give them back."""

    shape: tuple[int, ...]

    def fit_atoms(self, model: Model, summaries: Summaries, own: OwnGrams | None) -> Atoms:
        """The summaries' quadratic, minimised over the factors of one dimension at a time."""
        if len(model.noise) != math.prod(self.shape):  # some features by themselves have no shape
            return super().fit_atoms(model, summaries, own)
        moments, mean_weight = summaries.moments, summaries.mean_weight
        weights = (mean_weight / model.noise**2).reshape(self.shape)
        targets = (moments @ model.atoms * mean_weight + summaries.neg_gradient) / model.noise**2
        factors = [Factor.certain(each) for each in factors_of(model.atoms, self.shape)]
        for _ in range(_SWEEPS):
            atom_covariance = np.zeros_like(moments)
            for mode, factor in enumerate(factors):
                grams = gram_matrices(weights, factors, mode)
                sums = contract_terms(
                    targets.T.reshape(*self.shape, -1), [each.mean for each in factors], mode
                )
                factors[mode] = factor.solved(grams * moments, sums, isinstance(self, NonNegative))
                atom_covariance += (
                    np.sum(grams * factors[mode].covariance, axis=0) / mean_weight[model.known].mean()
                )
        atoms = products([each.mean for each in factors])
        return Atoms(atoms, atom_covariance, atom_covariance, model.rank * sum(self.shape) / len(model.noise))


@dataclass(frozen=True)
class NonNegativeRankOne(RankOne, NonNegative):
    pass
