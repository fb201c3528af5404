"""Non-negative codes of adjacency patterns under a fixed dictionary of motifs."""

from __future__ import annotations

import numpy as np

from ormf.kernels.pivoting import solve_nonneg
from ormf.kernels.small import damped

BATCH = 2048
"""Patterns that are coded at once."""


class Motifs:
    """A dictionary of shape (atom, node_a, node_b)."""

    def __init__(self, dictionary: np.ndarray) -> None:
        self.rank, self.size = dictionary.shape[:2]
        self.atoms = ((dictionary + dictionary.transpose(0, 2, 1)) / 2).astype(np.float32)
        self._rows = self.atoms.reshape(self.rank, -1)
        self._gram = damped(self._rows.astype(np.float64) @ self._rows.T)
        self._inverse = np.linalg.inv(self._gram)

    def code(self, patterns: np.ndarray) -> np.ndarray:
        """Non-negative least squares. An L1 penalty would pull the approximations away from 0 and 1."""
        targets = patterns @ self._rows.T
        return solve_nonneg(self._gram, targets, guess=targets @ self._inverse).astype(np.float32)
