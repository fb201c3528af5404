"""Constraints on the factors. Each says how codes are solved for, and how atoms are."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ormf.kernels.reference import unpack
from ormf.kernels.small import damped, nearest_nonneg, solve_codes
from ormf.learner.coding import Coding
from ormf.learner.model import Frame, Model, triangle
from ormf.learner.solvers import PAIR_ENTRIES, Lasso, Own, Shared, Solver
from ormf.learner.summaries import OwnGrams, Summaries
from ormf.learner.update import Atoms, Ridge

_ALTERNATIONS = 30
_DESCENT_PASSES = 3


@dataclass(frozen=True)
class Constraint:
    """None: the factors have only their priors."""

    def frame(self, model: Model) -> Frame:
        return Frame.whitened(model)

    def solvers(self, model: Model) -> tuple[Solver, Solver | None]:
        """The first, and one for the samples that it does not settle."""
        return Shared(model), Own(model)

    def confine_codes(self, coding: Coding) -> Coding:
        return coding

    def fit_atoms(self, model: Model, summaries: Summaries, own: OwnGrams | None) -> Atoms:
        return Ridge(model, summaries).solve(own)

    def presence(self, summaries: Summaries) -> np.ndarray | float:
        """The share of A that is each feature's."""
        return summaries.presence

    def lengths(self, model: Model) -> np.ndarray:
        """What each atom is divided by for the stored dictionary."""
        lengths = np.linalg.norm(model.atoms, axis=1)
        return np.where(lengths > 0, lengths, 1)

    def adopt(self, coding: Coding) -> Model:
        """A first model under the constraint, from samples that were fitted without it."""
        return coding.model

    def newcomers(self, outside: np.ndarray, atoms: np.ndarray, count: int) -> np.ndarray:
        """`count` atoms to add to a model, from a fit with these `atoms` whose strongest directions outside that
        model are the rows of `outside`."""
        return outside[:count]


@dataclass(frozen=True)
class NonNegative(Constraint):
    """Each free solution moves to the nearest non-negative one, in the metric of its posterior."""

    def confine_codes(self, coding: Coding) -> Coding:
        frame, rank = coding.frame, coding.model.rank
        codes = coding.codes.copy()
        # A code that does not vary has no direction in the frame, and is held where it is.
        inverse = np.linalg.pinv(frame.lift, rcond=1e-9)
        groups = np.where(coding.own, 1 + (np.cumsum(coding.own) - 1) // max(PAIR_ENTRIES // rank**2, 1), 0)
        for group in np.unique(groups[(codes < 0).any(axis=1)]):
            rows = groups == group
            if group:
                precision = np.linalg.inv(unpack(coding.covariances[rows[coding.own]]).astype(np.float64))
            else:
                precision = frame.gram + np.eye(rank)
            codes[rows] = nearest_nonneg(inverse @ precision @ inverse.T, codes[rows])
        return coding.with_codes((codes - frame.origin) @ inverse, codes)

    def fit_atoms(self, model: Model, summaries: Summaries, own: OwnGrams | None) -> Atoms:
        ridge = Ridge(model, summaries)
        free, root = ridge.solve(own), model.root
        atoms = nearest_nonneg(root.T @ (ridge.moments + ridge.prior) @ root, free.atoms.T)
        if own:
            grams = root.T @ unpack(ridge.own_grams(own)) @ root
            atoms[own.features] = nearest_nonneg(grams, free.atoms.T[own.features])
        return replace(free, atoms=np.ascontiguousarray(atoms.T))

    def adopt(self, coding: Coding) -> Model:
        """The most extreme samples are the first atoms, and then both factors are fitted to the low-rank part."""
        model = coding.model
        usable = coding.trust > 0.5 * np.median(coding.trust)
        codes, scaled = coding.codes[usable], model.atoms / (model.noise * coding.frame.spread)
        points = codes @ triangle(scaled.T).T
        mass = np.abs(codes @ scaled.sum(axis=1))
        # Of a faint sample, the direction is mostly noise.
        left = codes[_extremes(points / (mass + 0.1 * mass.mean() + 1e-300)[:, None], model.rank)]
        atoms, weights = np.maximum(left @ scaled, 0), np.zeros((len(codes), model.rank))
        for _ in range(_ALTERNATIONS):
            gram = damped(atoms @ atoms.T)
            weights = solve_codes(gram, codes @ (scaled @ atoms.T) - weights @ gram, weights, nonneg=True)
            gram = damped(weights.T @ weights)
            atoms = solve_codes(gram, scaled.T @ (codes.T @ weights) - atoms.T @ gram, atoms.T, nonneg=True).T
        atoms = np.ascontiguousarray(atoms) * (model.noise * coding.frame.spread)
        first = Model.certain(
            replace(model.method, constraint=self), atoms, model.noise, model.floor, model.known
        )
        mean = weights.mean(axis=0)
        return first.with_codes(
            mean, (weights - mean).T @ (weights - mean) / len(weights) + np.diag(1e-6 * mean**2)
        )

    def newcomers(self, outside: np.ndarray, atoms: np.ndarray, count: int) -> np.ndarray:
        lengths = np.maximum(np.linalg.norm(atoms, axis=1, keepdims=True), 1e-300)
        return atoms[_extremes(atoms @ outside[:count].T / lengths, count)]


def _extremes(points: np.ndarray, count: int) -> list[int]:
    """Successive projections: each is the point that is furthest from the span of those before."""
    points, chosen = points.copy(), []
    for _ in range(count):
        chosen.append(int(np.argmax(np.vecdot(points, points))))
        axis = points[chosen[-1]] / (np.linalg.norm(points[chosen[-1]]) or 1)
        points -= np.outer(points @ axis, axis)
    return chosen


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
