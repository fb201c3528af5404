"""Step 2: all that the update needs of some coded samples. Summaries under one model add."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from ormf.kernels import fused
from ormf.kernels.reference import pack, pair_products, unpack
from ormf.learner.basis import WhitenedBasis
from ormf.learner.coding import Coding
from ormf.learner.model import Model
from ormf.learner.solvers import MOSTLY, PAIR_ENTRIES, floats
from ormf.learner.sums import Sums


@dataclass(frozen=True)
class Summaries(Sums):
    """Sums over samples, each counted by its `row_weight`.

    In the surrogate loss tr(Wᵀ A W) − 2 tr(Wᵀ B), feature j's own A is taken to be A times its `mean_weight`."""

    PER_FEATURE: ClassVar[tuple[str, ...]] = ("neg_gradient", "observed", "weight", "squares", "freedom")

    neg_gradient: np.ndarray
    """B − A W at the model's atoms, as (rank, features). It rounds far better than B."""
    squares: np.ndarray
    """Each feature's sum of squared influences, in the input's units."""
    freedom: np.ndarray
    """The degrees of freedom of `squares`."""

    @classmethod
    def empty(cls, rank: int, n_features: int) -> Summaries:
        observed, weight, squares, freedom = np.zeros((4, n_features))
        moments = np.zeros(rank), np.zeros((rank, rank))
        return cls(0.0, *moments, observed, weight, np.zeros((rank, n_features)), squares, freedom)

    @property
    def moments(self) -> np.ndarray:
        """A, the sum of the codes' second moments."""
        return self.scatter + self.count * np.outer(self.mean, self.mean)

    @property
    def mean_weight(self) -> np.ndarray:
        return self.weight / (self.count or 1)

    def moved(self, change: np.ndarray, mean_weight: np.ndarray | float) -> Summaries:
        """Follow atoms that have moved by `change`."""
        pulled = self.moments @ change
        pulled *= mean_weight
        return replace(self, neg_gradient=np.subtract(self.neg_gradient, pulled, out=pulled))


def summarise(coding: Coding) -> Summaries:
    weight, root = coding.row_weight, coding.model.root
    sums = fused.column_sums(coding.z, coding.influence, coding.weights, coding.variance, floats(weight))
    # Codes of any size fit float32 when they are divided by their usual sizes.
    products = floats(coding.codes.T * weight / np.linalg.norm(root, axis=0)[:, None]) @ coding.influence
    return from_sums(
        coding.model, coding.whitened, coding.u, weight, coding.covariance_sum(weight), products, sums
    )


def from_sums(
    model: Model,
    whitened: WhitenedBasis,
    u: np.ndarray,
    row_weight: np.ndarray,
    covariance: np.ndarray,
    products: np.ndarray,
    sums: np.ndarray,
) -> Summaries:
    """Finish a summary in float64, from the weighted sums over samples that a back end has taken in float32.

    They are of the covariances of u; of the scaled codes times the influences, as (rank, features); and those of
    `column_sums`."""
    lift, count, sizes = whitened.lift, float(row_weight.sum()), np.linalg.norm(model.root, axis=0)[:, None]
    observed, weight, squares, freedom = sums.astype(np.float64)
    centre, covariance = row_weight @ u / (count or 1), lift.T @ covariance @ lift
    apart = (u - centre) @ lift
    neg_gradient = covariance / sizes @ model.atoms
    neg_gradient *= -weight / (count or 1) / model.noise
    neg_gradient += products
    neg_gradient *= sizes
    neg_gradient *= model.noise
    mean, scatter = whitened.origin + centre @ lift, (apart.T * row_weight) @ apart + covariance
    return Summaries(count, mean, scatter, observed, weight, neg_gradient, squares * model.noise**2, freedom)


@dataclass(frozen=True)
class OwnGrams:
    """For features with many gaps, what their share of the summaries misses. It is in the units of
    `Model.root`, is too large to keep, and serves only while the samples are at hand."""

    features: np.ndarray
    grams: np.ndarray
    """What is to be added to each feature's A, packed."""
    neg_gradient: np.ndarray

    @classmethod
    def of(cls, coding: Coding, for_all: bool = False) -> OwnGrams | None:
        model, row_weight = coding.model, coding.row_weight.astype(np.float32)
        observed = np.count_nonzero(coding.z == coding.z, axis=0)
        features = np.flatnonzero(((observed < MOSTLY * len(row_weight)) | for_all) & (observed > 0))
        if not len(features) or max(len(features), len(row_weight)) * model.rank**2 > 4 * PAIR_ENTRIES:
            return None
        weights = coding.weights[:, features]
        excess = (weights - row_weight @ weights / (row_weight.sum() or 1)).T * row_weight
        design, lift = (
            np.linalg.solve(model.root.T, each.T) for each in (coding.codes, coding.whitened.lift)
        )
        lift = lift.astype(np.float32)
        covariances = excess @ pack(lift @ coding.covariance_matrices() @ lift.T)
        atoms = (model.root @ model.atoms[:, features] / model.noise[features]).T.astype(np.float32)
        neg_gradient = -(unpack(covariances) @ atoms[:, :, None])[:, :, 0].T
        return cls(features, covariances + excess @ pair_products(design.astype(np.float32)).T, neg_gradient)
