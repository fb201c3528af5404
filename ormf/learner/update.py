"""Step 3: the model that the summaries call for."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg

from ormf.kernels import fused
from ormf.kernels.reference import pack, unpack
from ormf.learner.model import Model
from ormf.learner.summaries import OwnGrams, Summaries


def update(model: Model, summaries: Summaries, own: OwnGrams | None = None) -> tuple[Model, Summaries]:
    """Also returns the summaries, for the new atoms."""
    if not summaries.weight.any():
        return model, summaries
    constraint = model.method.constraint
    fitted = constraint.fit_atoms(model, summaries, own)
    changed = replace(
        model,
        atoms=fitted.atoms,
        noise=model.method.noise_model.levels(model, summaries, fitted.parameters),
        mean=summaries.mean,
        covariance=summaries.scatter / summaries.count,
        uncertainty=fitted.uncertainty,
        doubt=fitted.doubt,
        rejected=max(1 - float(summaries.weight.sum() / summaries.observed.sum()), 0.0),
    )
    return changed, summaries.moved(fitted.atoms - model.atoms, constraint.presence(summaries))


@dataclass(frozen=True)
class Atoms:
    atoms: np.ndarray
    uncertainty: np.ndarray
    doubt: np.ndarray
    parameters: np.ndarray | float
    """The degrees of freedom that each feature's atoms have used."""


def inverse(matrix: np.ndarray) -> np.ndarray:
    """Of a positive semidefinite matrix whose rows may differ in size by any factor."""
    sizes = np.sqrt(np.maximum(matrix.diagonal(), 1e-300))
    sizes = np.outer(sizes, sizes)
    return np.linalg.inv(matrix / sizes + 1e-12 * np.eye(len(matrix))) / sizes


class Ridge:
    """Each feature's regression on the codes, in noise levels and for codes of unit size.

    The prior on a feature's atoms is normal, with the second moments that all features' atoms have. It shrinks
    what little data supports, and switches off a direction that none does.
    """

    def __init__(self, model: Model, summaries: Summaries) -> None:
        self.model, self.presence, root = model, summaries.presence, model.root
        self.unit = unit = np.linalg.inv(root)
        mean = summaries.mean @ unit
        self.moments = unit.T @ summaries.scatter @ unit + summaries.count * np.outer(mean, mean)
        self.moments += 1e-9 * summaries.count * np.eye(model.rank)
        self.atoms = atoms = root @ model.atoms
        atoms /= model.noise
        self.share = self.presence / max(self.presence[model.known].mean(), 1e-300)
        sizes = (atoms * self.share) @ atoms.T + root @ model.uncertainty @ root.T
        self.prior = inverse(sizes / model.known.sum() + np.eye(model.rank) * 1e-6 / summaries.count)
        self.gradient = unit.T @ summaries.slope
        self.gradient /= model.noise
        self.gradient -= self.prior @ atoms

    def own_grams(self, own: OwnGrams) -> np.ndarray:
        """Those features' whole precision matrices, packed."""
        ridge = self.prior + 1e-5 * self.moments.max() * np.eye(self.model.rank)  # above float32's rounding
        grams = self.presence[own.features, None].astype(np.float32) * pack(self.moments[None]).astype(
            np.float32
        )
        return grams + own.grams + pack(ridge[None]).astype(np.float32)

    def solve(self, own: OwnGrams | None) -> Atoms:
        model, presence, rank = self.model, self.presence, self.model.rank
        stiffness, axes = scipy.linalg.eigh(self.prior, self.moments, check_finite=False)
        variances = 1 / np.maximum(np.maximum(stiffness, 0)[:, None] + presence, 1e-12)
        step = axes @ (variances * (axes.T @ self.gradient))
        parameters, share = presence * variances.sum(axis=0), self.share.copy()
        if own:
            share[own.features] = 0
        uncertainty = doubt = (axes * (variances @ share)) @ axes.T
        if own:
            which = own.features
            gradient = np.ascontiguousarray((self.gradient[:, which] + own.slope).T, np.float32)
            steps, covariances = fused.solve(self.own_grams(own), gradient)
            step[:, which] = steps.T
            parameters[which] = rank - covariances @ pack((self.prior * (2 - np.eye(rank)))[None])[0].astype(
                np.float32
            )
            weighted, plain = unpack(
                np.stack([self.share[which], np.ones(len(which))], dtype=np.float32) @ covariances
            )
            # What all samples meet together is the sum of each feature's A times its covariance.
            met = np.linalg.solve(self.moments, len(which) * np.eye(rank) - self.prior @ plain)
            uncertainty, doubt = doubt + weighted, doubt + (met + met.T) / 2 / presence[model.known].mean()
        step *= model.noise * model.known
        unit = self.unit
        return Atoms(
            model.atoms + unit @ step, unit @ uncertainty @ unit.T, unit @ doubt @ unit.T, parameters
        )
