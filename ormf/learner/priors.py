"""Priors on the codes. Each says in which coordinates a sample is coded."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ormf.learner.basis import matrix_root


@dataclass(frozen=True)
class NormalPrior:
    """Codes are normal, with the mean and covariance that the model has learned."""

    nonneg: bool = False
    """Whether it is truncated at zero."""
    spare_variance: float = 0.0
    """The share of each code's variance that is added to it, so that codes can leave the span of those seen."""

    def lift(self, covariance: np.ndarray) -> np.ndarray:
        """Return the map from a standard normal u to the centred codes."""
        return matrix_root(covariance + self.spare_variance * np.diag(covariance.diagonal()))


@dataclass(frozen=True)
class LaplacePrior:
    """An L1 penalty on the codes, which makes them sparse."""

    penalty: float
    """λ1 / 2."""
    nonneg: bool
    tolerance: float
    """The relative step at which the solver stops."""
    is_relative: bool = False
    """Whether the penalty is in noise levels."""

    def lift(self, scaled_atoms: np.ndarray) -> np.ndarray:
        """Return the map from the u that is penalised to the codes. The atoms are in noise levels."""
        lengths = np.linalg.norm(scaled_atoms, axis=1) if self.is_relative else np.ones(len(scaled_atoms))
        return np.diag(1 / np.where(lengths > 0, lengths, 1))


Prior = NormalPrior | LaplacePrior
