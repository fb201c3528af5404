"""The model for counts, and its summaries.

    mean[i, j] = codes[i] · atoms[:, j]
    variance[i, j] = mean[i, j] · dispersion[j] · (1 + depth[i] / concentration)

A sample's depth is its total, so the variance is b · mean + c · mean², as under a Dirichlet-multinomial law.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from ormf.learner.sums import Sums


@dataclass(frozen=True)
class CountModel:
    PER_FEATURE: ClassVar[tuple[str, ...]] = ("atoms", "dispersion", "known")

    atoms: np.ndarray
    """W, as (rank, features)."""
    dispersion: np.ndarray
    """Each feature's variance over its mean. For a Poisson feature that is `unit`."""
    unit: float
    """The size of one count, which is 1 unless the values have been scaled."""
    known: np.ndarray
    """Which features have been learned. The others count as gaps."""
    mean: np.ndarray
    covariance: np.ndarray
    """The moments of the codes, as (rank,) and (rank, rank), each over its sample's `1 + depth / concentration`."""
    concentration: float = math.inf
    """The depth at which a sample strays as far from its mixture of the atoms as counting moves it."""

    @property
    def rank(self) -> int:
        return len(self.atoms)

    def extended(self, atoms: np.ndarray) -> CountModel:
        """Append atoms that no sample has used yet."""
        mean, covariance = (np.pad(each, (0, len(atoms))) for each in (self.mean, self.covariance))
        return replace(self, atoms=np.vstack([self.atoms, atoms]), mean=mean, covariance=covariance)

    def turned(self, turn: np.ndarray) -> CountModel:
        """Reorder the atoms by a permutation matrix."""
        return replace(
            self, atoms=turn @ self.atoms, mean=turn @ self.mean, covariance=turn @ self.covariance @ turn.T
        )


@dataclass(frozen=True)
class CountSummaries(Sums):
    PER_FEATURE: ClassVar[tuple[str, ...]] = ("surplus", "observed", "weight", "squares", "rates")

    surplus: np.ndarray
    """The counts that each atom was given of each feature, less those that it expects: (rank, features)."""
    squares: np.ndarray
    """Each feature's sum of squared residuals."""
    rates: np.ndarray
    """Each feature's sum of fitted means."""
