"""Atoms in the unit ball, for codes under an L1 penalty."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ormf.learner.constraints.base import Constraint
from ormf.learner.model import Model
from ormf.learner.ridge import Atoms
from ormf.learner.summaries import OwnGrams, Summaries

_DESCENT_PASSES = 3


@dataclass(frozen=True)
class UnitBall(Constraint):
    """The published constraint: no atom is longer than 1."""

    nonneg: bool

    def fit_atoms(self, model: Model, summaries: Summaries, own: OwnGrams | None) -> Atoms:
        """Block coordinate descent on tr(Wᵀ A W) − 2 tr(Wᵀ B), from the last W."""
        a, atoms = summaries.moments, model.atoms.copy()
        b = summaries.neg_gradient + a @ atoms
        used = np.flatnonzero(a.diagonal() > 1e-12 * a.diagonal().max()).tolist()
        for k in used * _DESCENT_PASSES:
            atom = atoms[k] + (b[k] - a[k] @ atoms) / a[k, k]
            atom = np.maximum(atom, 0) if self.nonneg else atom
            atoms[k] = atom / max(np.linalg.norm(atom), 1.0)
        return Atoms(atoms, model.posterior_covariance, model.atom_covariance, 0.0)

    def mean_weight(self, summaries: Summaries) -> np.ndarray | float:
        return 1.0

    def lengths(self, model: Model) -> np.ndarray:
        return np.ones(model.rank)
