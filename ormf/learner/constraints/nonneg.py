"""Non-negative factors, whose atoms are the parts that the samples are mixed from."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ormf.kernels.pivoting import nearest_nonneg, solve_nonneg
from ormf.kernels.reference import unpack
from ormf.learner import directions
from ormf.learner.coding import Coding
from ormf.learner.constraints import cone
from ormf.learner.constraints.base import Parts
from ormf.learner.model import Model
from ormf.learner.ridge import Atoms, Ridge
from ormf.learner.search import TRAIL, count_parts
from ormf.learner.summaries import OwnGrams, Summaries

_ENOUGH = 2048  # samples to place a cone around


@dataclass(frozen=True)
class NonNegative(Parts):
    """Each free solution moves to the nearest non-negative one, in the metric of its posterior."""

    def fit_atoms(self, model: Model, summaries: Summaries, own: OwnGrams | None) -> Atoms:
        ridge = Ridge(model, summaries)
        free, root = ridge.solve(own), model.root
        atoms = nearest_nonneg(root.T @ (ridge.moments + ridge.prior) @ root, free.atoms.T)
        if own:
            grams = root.T @ unpack(ridge.own_grams(own)) @ root
            atoms[own.features] = nearest_nonneg(grams, free.atoms.T[own.features])
        return replace(free, atoms=np.ascontiguousarray(atoms.T))

    def rank_limit(self, coding: Coding, left: np.ndarray) -> int:
        model, edge = coding.model, _edge(coding)
        energies = np.linalg.svd(model.root @ (model.atoms / model.noise), compute_uv=False) ** 2 / edge
        energies = np.sort(np.r_[energies, left[left > 1] ** 2, 0])[::-1]
        return count_parts(energies, TRAIL * coding.whitened.gram.trace() / edge)

    def adopt(self, coding: Coding, max_rank: int) -> Model:
        """The tightest cone that holds the low-rank part, but for what the residual shows to be chance."""
        model = coding.model
        codes = coding.codes[coding.row_weight >= 0.5 * np.median(coding.row_weight)]
        # Samples stray within the span of the atoms as far as they do in the strongest direction outside it.
        strength = directions.Residual.of(coding).recurring(False, 1, np.random.default_rng(0))[1][0]
        stray = np.sqrt(1 + max(strength**2 - 1, 0) * _edge(coding))
        codes = codes[:: 1 + len(codes) // _ENOUGH]
        atoms, weights = cone.tightest(codes, model.atoms / model.noise, stray, max_rank)
        first = Model.certain(atoms * model.noise, model.noise, model.floor, model.known)
        mean = weights.mean(axis=0)
        return first.with_codes(
            mean, (weights - mean).T @ (weights - mean) / len(weights) + np.diag(1e-6 * mean**2)
        )

    def mixtures(self, atoms: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return solve_nonneg(atoms @ atoms.T, targets @ atoms.T, np.zeros((len(targets), len(atoms))))


def _edge(coding: Coding) -> float:
    """The most energy that noise alone gives a direction, for each sample."""
    return float(1 + np.sqrt(coding.model.known.sum() / len(coding.u))) ** 2
