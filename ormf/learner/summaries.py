"""Step 2: all that the update needs of some coded samples. Summaries under one model add."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from ormf.kernels.reference import pack, unpack
from ormf.learner.coding import Coding
from ormf.learner.model import each_feature_array
from ormf.learner.solvers import MOSTLY, PAIR_ENTRIES, pair_products


@dataclass(frozen=True)
class Summaries:
    """Sums over samples, each counted by its trust. Feature j's own A is taken to be A times its `presence`."""

    PER_FEATURE: ClassVar[tuple[str, ...]] = ("slope", "observed", "weight", "squares", "freedom")

    count: float
    mean: np.ndarray
    """Of the codes."""
    scatter: np.ndarray
    """Of the codes about their mean, with their covariances."""
    slope: np.ndarray
    """B − A W at the model's atoms, which rounds far better than B."""
    observed: np.ndarray
    weight: np.ndarray
    squares: np.ndarray
    """Of the influences, in the input's units."""
    freedom: np.ndarray
    """The degrees of freedom of `squares`."""

    @classmethod
    def empty(cls, rank: int, n_features: int) -> Summaries:
        per_feature = np.zeros((4, n_features))
        return cls(0.0, np.zeros(rank), np.zeros((rank, rank)), np.zeros((rank, n_features)), *per_feature)

    @property
    def moments(self) -> np.ndarray:
        """A."""
        return self.scatter + self.count * np.outer(self.mean, self.mean)

    @property
    def presence(self) -> np.ndarray:
        return self.weight / (self.count or 1)

    def __add__(self, other: Summaries) -> Summaries:
        count, apart = self.count + other.count, other.mean - self.mean
        share = other.count / (count or 1)
        scatter = self.scatter + other.scatter + self.count * share * np.outer(apart, apart)
        sums = (getattr(self, name) + getattr(other, name) for name in self.PER_FEATURE)
        return Summaries(count, self.mean + share * apart, scatter, *sums)

    def __mul__(self, factor: float) -> Summaries:
        """The same with each sample counted `factor` times."""
        if factor == 1:
            return self
        sums = (getattr(self, name) * factor for name in self.PER_FEATURE)
        return Summaries(self.count * factor, self.mean, self.scatter * factor, *sums)

    def extended(self, count: int) -> Summaries:
        """For more atoms, of which these samples have none."""
        mean, scatter = np.pad(self.mean, (0, count)), np.pad(self.scatter, (0, count))
        return replace(self, mean=mean, scatter=scatter, slope=np.pad(self.slope, ((0, count), (0, 0))))

    def select(self, features: slice | np.ndarray) -> Summaries:
        return each_feature_array(self, lambda _, values: values[..., features])

    def turned(self, turn: np.ndarray) -> Summaries:
        """For atoms that are reordered or reflected by the orthogonal `turn`."""
        return replace(
            self, mean=turn @ self.mean, scatter=turn @ self.scatter @ turn.T, slope=turn @ self.slope
        )

    def moved(self, change: np.ndarray, presence: np.ndarray | float) -> Summaries:
        """The same summaries for atoms that have moved by `change`."""
        pulled = self.moments @ change
        pulled *= presence
        return replace(self, slope=np.subtract(self.slope, pulled, out=pulled))


def summarise(coding: Coding, counted: np.ndarray | float = 1.0) -> Summaries:
    model, codes, trust = coding.model, coding.codes, coding.trust * counted
    device, lift, count = model.method.device, coding.frame.lift, float(trust.sum())
    get, floats = device.get, device.floats
    sums = device.kernels.column_sums(
        coding.z, coding.influence, coding.weights, coding.variance, floats(trust)
    )
    observed, weight, squares, freedom = get(sums).astype(np.float64)
    centre = trust @ coding.u / (count or 1)
    doubt = lift.T @ coding.covariance_sum(trust) @ lift
    apart = (coding.u - centre) @ lift
    sizes = np.linalg.norm(model.root, axis=0)  # codes of any size fit float32 when divided by these
    slope = doubt / sizes[:, None] @ model.atoms
    slope *= -weight / (count or 1) / model.noise
    slope += get(floats(codes.T * trust / sizes[:, None]) @ coding.influence)
    slope *= sizes[:, None]
    slope *= model.noise
    scatter = (apart.T * trust) @ apart + doubt
    mean = coding.frame.origin + centre @ lift
    return Summaries(count, mean, scatter, slope, observed, weight, squares * model.noise**2, freedom)


@dataclass(frozen=True)
class OwnGrams:
    """For features with many gaps, what their share of the summaries misses. It is in the units of
    `Model.root`, is too large to keep, and serves only while the samples are at hand."""

    features: np.ndarray
    grams: np.ndarray
    """To add to each one's A, packed."""
    slope: np.ndarray

    @classmethod
    def of(cls, coding: Coding, for_all: bool = False) -> OwnGrams | None:
        model, trust = coding.model, coding.trust.astype(np.float32)
        observed = np.count_nonzero(coding.z == coding.z, axis=0)
        features = np.flatnonzero(((observed < MOSTLY * len(trust)) | for_all) & (observed > 0))
        if not len(features) or max(len(features), len(trust)) * model.rank**2 > 4 * PAIR_ENTRIES:
            return None
        weights = coding.weights[:, features]
        excess = (weights - trust @ weights / (trust.sum() or 1)).T * trust
        design, lift = (np.linalg.solve(model.root.T, each.T) for each in (coding.codes, coding.frame.lift))
        lift = lift.astype(np.float32)
        doubts = excess @ pack(lift @ coding.covariance_matrices() @ lift.T)
        atoms = (model.root @ model.atoms[:, features] / model.noise[features]).T.astype(np.float32)
        slope = -(unpack(doubts) @ atoms[:, :, None])[:, :, 0].T
        return cls(features, doubts + excess @ pair_products(design.astype(np.float32), np).T, slope)
