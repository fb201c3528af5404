"""What the summaries of all likelihoods have in common: they are sums over samples, and so they add."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from ormf.learner.per_feature import each_feature_array


@dataclass(frozen=True)
class Sums:
    PER_FEATURE: ClassVar[tuple[str, ...]]
    """Its arrays of shape (features,) or (rank, features)."""

    count: float
    mean: np.ndarray
    """The mean of the codes, as (rank,)."""
    scatter: np.ndarray
    """The sum of squares of the codes about their mean, with their posterior covariances: (rank, rank)."""
    observed: np.ndarray
    """The number of each feature's entries."""
    weight: np.ndarray
    """The sum of their weights, of which an outlier has none."""

    @property
    def rejected_share(self) -> float:
        return max(1 - float(self.weight.sum() / max(self.observed.sum(), 1e-300)), 0.0)

    def __add__(self, other: Self) -> Self:
        count, apart = self.count + other.count, other.mean - self.mean
        share = other.count / (count or 1)
        scatter = self.scatter + other.scatter + self.count * share * np.outer(apart, apart)
        total = each_feature_array(self, lambda name, values: values + getattr(other, name))
        return replace(total, count=count, mean=self.mean + share * apart, scatter=scatter)

    def __mul__(self, factor: float) -> Self:
        """Count each sample `factor` times."""
        if factor == 1:
            return self
        scaled = each_feature_array(self, lambda _, values: values * factor)
        return replace(scaled, count=self.count * factor, scatter=self.scatter * factor)

    def select(self, features: slice | np.ndarray) -> Self:
        return each_feature_array(self, lambda _, values: values[..., features])

    def turned(self, turn: np.ndarray) -> Self:
        """Follow codes that become `turn @ codes`, as when atoms are reordered or reflected."""
        turned = each_feature_array(self, lambda _, values: turn @ values if values.ndim > 1 else values)
        return replace(turned, mean=turn @ self.mean, scatter=turn @ self.scatter @ turn.T)

    def extended(self, count: int) -> Self:
        """Make room for more atoms, whose codes are 0 in these samples."""
        return self.turned(np.eye(len(self.mean) + count, len(self.mean))) if count else self
