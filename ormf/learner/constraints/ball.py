"""Atoms in the unit ball, for codes under an L1 penalty."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ormf.learner.constraints.base import Constraint
from ormf.learner.model import Frame, Model
from ormf.learner.solvers import Lasso, Solver
from ormf.learner.summaries import OwnGrams, Summaries
from ormf.learner.update import Atoms

_DESCENT_PASSES = 3


@dataclass(frozen=True)
class UnitBall(Constraint):
    """The published constraint: atoms no longer than 1, and an L1 penalty on codes in place of their prior."""

    shrink: float
    """λ1 / 2."""
    nonneg: bool
    tolerance: float
    is_relative: bool = False
    """`shrink` is in noise levels."""

    def frame(self, model: Model) -> Frame:
        lengths = (
            np.linalg.norm(model.atoms / model.noise, axis=1) if self.is_relative else np.ones(model.rank)
        )
        return Frame.along(model, np.zeros(model.rank), np.diag(1 / np.where(lengths > 0, lengths, 1)))

    def solvers(self, model: Model) -> tuple[Solver, Solver | None]:
        return Lasso(model, self.shrink, self.nonneg, self.tolerance), None

    def fit_atoms(self, model: Model, summaries: Summaries, own: OwnGrams | None) -> Atoms:
        """Block coordinate descent on tr(Wᵀ A W) − 2 tr(Wᵀ B), from the last W."""
        a, atoms = summaries.moments, model.atoms.copy()
        b = summaries.slope + a @ atoms
        used = np.flatnonzero(a.diagonal() > 1e-12 * a.diagonal().max()).tolist()
        for k in used * _DESCENT_PASSES:
            atom = atoms[k] + (b[k] - a[k] @ atoms) / a[k, k]
            atom = np.maximum(atom, 0) if self.nonneg else atom
            atoms[k] = atom / max(np.linalg.norm(atom), 1.0)
        return Atoms(atoms, model.uncertainty, model.doubt, 0.0)

    def presence(self, summaries: Summaries) -> np.ndarray | float:
        return 1.0

    def lengths(self, model: Model) -> np.ndarray:
        return np.ones(model.rank)
