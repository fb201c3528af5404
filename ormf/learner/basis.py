"""The coordinates in which samples are coded."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np


def triangle(matrix: np.ndarray) -> np.ndarray:
    """Return the R of the matrix's QR decomposition."""
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def matrix_root(covariance: np.ndarray) -> np.ndarray:
    """Return an L with Lᵀ L = `covariance`. The column of a variable that does not vary is exactly zero."""
    sizes = np.sqrt(np.maximum(covariance.diagonal(), 0))
    safe = np.where(sizes > 0, sizes, 1)
    values, vectors = np.linalg.eigh(covariance / safe / safe[:, None])
    return (vectors * np.sqrt(np.maximum(values, 0))).T * sizes


def inverse(matrix: np.ndarray) -> np.ndarray:
    """Invert a positive semidefinite matrix whose rows may differ in size by any factor."""
    sizes = np.sqrt(np.maximum(matrix.diagonal(), 1e-300))
    sizes = np.outer(sizes, sizes)
    return np.linalg.inv(matrix / sizes + 1e-12 * np.eye(len(matrix))) / sizes


@dataclass(frozen=True)
class WhitenedBasis:
    """With codes = origin + u @ lift, a sample is (x − centre) / noise = u @ basis + standard normal noise."""

    origin: np.ndarray
    """(rank,)"""
    lift: np.ndarray
    """(rank, rank)"""
    centre: np.ndarray
    """(features,), in the input's units."""
    basis: np.ndarray
    """(rank, features), in noise levels and float32."""
    gram: np.ndarray
    """The expectation of basis @ basisᵀ, given that the atoms are uncertain."""

    def diagonalised(self) -> WhitenedBasis:
        """Rotate u so that `gram` is diagonal, with the strongest direction first."""
        gains, axes = np.linalg.eigh(self.gram)
        axes, gram = axes.T[::-1], np.diag(np.maximum(gains[::-1], 0))
        return replace(self, lift=axes @ self.lift, basis=axes.astype(np.float32) @ self.basis, gram=gram)

    @cached_property
    def spread(self) -> np.ndarray:
        """Each feature's standard deviation in noise levels, where u is standard normal."""
        return np.sqrt(1 + np.einsum("kj,kj->j", self.basis, self.basis), dtype=np.float64)
