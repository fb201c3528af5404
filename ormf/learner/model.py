"""The model for noise that is added to the values.

    x[i, j] = codes[i] · atoms[:, j] + noise[j] ε,   codes[i] ~ prior

The data's mean is an atom whose code has no variance, or it lies in the span of the others.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from ormf.learner.basis import WhitenedBasis, matrix_root, triangle
from ormf.learner.losses import RobustLoss
from ormf.learner.per_feature import each_feature_array, without_cache
from ormf.learner.priors import LaplacePrior, NormalPrior, Prior


@dataclass(frozen=True)
class Model:
    """Its arrays are float64, which holds a small signal on a large offset."""

    PER_FEATURE: ClassVar[tuple[str, ...]] = ("atoms", "noise", "floor", "known")

    atoms: np.ndarray
    """W, as (rank, features)."""
    noise: np.ndarray
    """Each feature's noise level, σ."""
    floor: np.ndarray
    """The least that `noise` may be."""
    known: np.ndarray
    """Which features have been learned. The others count as gaps."""
    mean: np.ndarray
    covariance: np.ndarray
    """The moments of the codes, as (rank,) and (rank, rank)."""
    posterior_covariance: np.ndarray
    """The covariance of a feature's column of W in noise levels, summed over the features: (rank, rank)."""
    atom_covariance: np.ndarray
    """The same sum as it enters a sample's coding. It is smaller, since the sample helped to fit its own features."""
    rejected_share: float = 1.0
    """The usual share of the entries that have no weight."""
    regimes: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """Where the codes are a mixture, each component's share of the second moments of (1, codes − mean)."""
    is_given: bool = False
    """Whether the atoms are the user's own."""
    prior: Prior = field(default_factory=NormalPrior)
    loss: RobustLoss = field(default_factory=RobustLoss)

    __getstate__ = without_cache

    @classmethod
    def certain(cls, atoms: np.ndarray, noise: np.ndarray, floor: np.ndarray, known: np.ndarray) -> Model:
        """Make a model whose atoms have no uncertainty, and whose codes are 0 until `with_codes` is called."""
        rank = len(atoms)
        return cls(atoms, noise, floor, known, np.zeros(rank), *np.zeros((3, rank, rank)))

    def with_codes(self, mean: np.ndarray, covariance: np.ndarray) -> Model:
        return replace(self, mean=mean, covariance=covariance, regimes=np.zeros(0))

    def combined(self, lift: np.ndarray) -> Model:
        """Replace the atoms by `lift @ atoms`. The caller gives the moments of their codes next."""
        posterior, met = (lift @ each @ lift.T for each in (self.posterior_covariance, self.atom_covariance))
        return replace(self, atoms=lift @ self.atoms, posterior_covariance=posterior, atom_covariance=met)

    def turned(self, turn: np.ndarray) -> Model:
        """Reorder and reflect the atoms by a signed permutation matrix."""
        return self.combined(turn).with_codes(turn @ self.mean, turn @ self.covariance @ turn.T)

    def extended(self, atoms: np.ndarray, variances: np.ndarray) -> Model:
        """Append atoms, whose codes have mean 0 and these variances."""
        posterior, met, covariance = (
            np.pad(each, (0, len(atoms)))
            for each in (self.posterior_covariance, self.atom_covariance, self.covariance)
        )
        covariance[self.rank :, self.rank :] = np.diag(variances)
        atoms = np.vstack([self.atoms, atoms])
        grown = replace(self, atoms=atoms, posterior_covariance=posterior, atom_covariance=met)
        return grown.with_codes(np.pad(self.mean, (0, len(variances))), covariance)

    def select(self, features: slice | np.ndarray) -> Model:
        share = self.known[features].sum() / max(self.known.sum(), 1)
        return replace(
            each_feature_array(self, lambda _, values: values[..., features]),
            posterior_covariance=self.posterior_covariance * share,
            atom_covariance=self.atom_covariance * share,
        )

    @property
    def rank(self) -> int:
        return len(self.atoms)

    @property
    def has_normal_codes(self) -> bool:
        return isinstance(self.prior, NormalPrior)

    def basis_along(self, origin: np.ndarray, lift: np.ndarray) -> WhitenedBasis:
        basis = lift @ self.atoms
        basis /= self.noise
        gram = basis @ basis.T + lift @ self.atom_covariance @ lift.T
        return WhitenedBasis(origin, lift, origin @ self.atoms, basis.astype(np.float32), gram)

    @cached_property
    def whitened(self) -> WhitenedBasis:
        """The coordinates in which the prior of the codes has its standard form."""
        if isinstance(self.prior, LaplacePrior):
            return self.basis_along(np.zeros(self.rank), self.prior.lift(self.atoms / self.noise))
        return self.basis_along(self.mean, self.prior.lift(self.covariance)).diagonalised()

    @cached_property
    def root(self) -> np.ndarray:
        """The upper triangular R with Rᵀ R = E[h hᵀ], under which codes have unit size.

        A first atom that holds a huge offset stays out of the other rows of R W."""
        stacked = np.vstack([self.mean, matrix_root(self.covariance)])
        sizes = np.linalg.norm(stacked, axis=0)
        return triangle(np.vstack([stacked, np.diag(np.where(sizes > 0, 1e-6 * sizes, 1.0))]))
