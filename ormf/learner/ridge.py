"""The atoms that the summaries call for, where nothing constrains them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from ormf.kernels import fused
from ormf.kernels.reference import pack, unpack
from ormf.learner.basis import inverse
from ormf.learner.model import Model
from ormf.learner.summaries import OwnGrams, Summaries


@dataclass(frozen=True)
class Atoms:
    atoms: np.ndarray
    posterior_covariance: np.ndarray
    atom_covariance: np.ndarray
    parameters: np.ndarray | float
    """The degrees of freedom that each feature's atoms have used."""


class Ridge:
    """Each feature's regression on the codes, in noise levels and for codes of unit size.

    The prior on a feature's atoms is normal, with the second moments that all features' atoms have. It shrinks
    what little data supports, and switches off a direction that none does.
    """

    def __init__(self, model: Model, summaries: Summaries) -> None:
        self.model, self.mean_weight, root = model, summaries.mean_weight, model.root
        self.unit = unit = np.linalg.inv(root)
        mean = summaries.mean @ unit
        self.moments = unit.T @ summaries.scatter @ unit + summaries.count * np.outer(mean, mean)
        self.moments += 1e-9 * summaries.count * np.eye(model.rank)
        self.atoms = atoms = root @ model.atoms
        atoms /= model.noise
        self.share = self.mean_weight / max(self.mean_weight[model.known].mean(), 1e-300)
        sizes = (atoms * self.share) @ atoms.T + root @ model.posterior_covariance @ root.T
        self.prior = inverse(sizes / model.known.sum() + np.eye(model.rank) * 1e-6 / summaries.count)
        self.gradient = unit.T @ summaries.neg_gradient
        self.gradient /= model.noise
        self.gradient -= self.prior @ atoms

    def own_grams(self, own: OwnGrams) -> np.ndarray:
        """Those features' whole precision matrices, packed."""
        ridge = self.prior + 1e-5 * self.moments.max() * np.eye(self.model.rank)  # above float32's rounding
        grams = self.mean_weight[own.features, None].astype(np.float32) * pack(self.moments[None]).astype(
            np.float32
        )
        return grams + own.grams + pack(ridge[None]).astype(np.float32)

    def solve(self, own: OwnGrams | None) -> Atoms:
        model, mean_weight, rank = self.model, self.mean_weight, self.model.rank
        stiffness, axes = scipy.linalg.eigh(self.prior, self.moments, check_finite=False)
        variances = 1 / np.maximum(np.maximum(stiffness, 0)[:, None] + mean_weight, 1e-12)
        step = axes @ (variances * (axes.T @ self.gradient))
        parameters, share = mean_weight * variances.sum(axis=0), self.share.copy()
        if own:
            share[own.features] = 0
        posterior_covariance = atom_covariance = (axes * (variances @ share)) @ axes.T
        if own:
            which = own.features
            gradient = np.ascontiguousarray((self.gradient[:, which] + own.neg_gradient).T, np.float32)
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
            posterior_covariance, atom_covariance = (
                atom_covariance + weighted,
                atom_covariance + (met + met.T) / 2 / mean_weight[model.known].mean(),
            )
        step *= model.noise * model.known
        unit = self.unit
        return Atoms(
            model.atoms + unit @ step,
            unit @ posterior_covariance @ unit.T,
            unit @ atom_covariance @ unit.T,
            parameters,
        )
