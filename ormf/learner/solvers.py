"""The small problem inside coding: given the weights of a sample's entries, the step that its codes take."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ormf.kernels import fused
from ormf.kernels.reference import code_gradient, pack, pair_products, unpack
from ormf.kernels.small import damped, solve_codes
from ormf.learner.model import Model
from ormf.learner.priors import LaplacePrior

MOSTLY = 0.65
"""A sample or a feature with less than this share of its entries needs a Gram matrix of its own."""
PAIR_ENTRIES = 2**21
"""The most entries in one array of products of pairs, which a matrix for each sample or feature needs."""
_NO_LEVERAGE = 0.02  # which changes a residual by a hundredth
_ROUNDING = 2e-6  # of a float32 Gram matrix, relative to its diagonal


def floats(array: np.ndarray) -> np.ndarray:
    """Return it as the kernels take it. Each other layout would compile them again."""
    return np.ascontiguousarray(array, np.float32)


class Move(NamedTuple):
    step: np.ndarray
    """The change in u, as (samples, rank)."""
    energy: np.ndarray
    """The squared length of the change in each sample's fit, in noise levels."""
    is_small: np.ndarray
    covariance: np.ndarray
    """The posterior covariance of u."""
    variance: np.ndarray | None = None
    """The variance of the fit at each entry, where the solver works it out for each sample."""


class SharedGram:
    """One Gram matrix for all samples, scaled by each one's mean weight. `kernels.sweeps` runs this solver."""

    sweeps = 16

    def __init__(self, model: Model) -> None:
        whitened = model.whitened
        self.basis, self.gains = floats(whitened.basis), floats(whitened.gram.diagonal())
        # Codes are shrunk as far as the atoms are uncertain.
        shrinkage = whitened.lift @ model.atom_covariance
        self.atom_covariance, self.bias = (
            floats(shrinkage @ whitened.lift.T),
            floats(shrinkage @ whitened.origin),
        )
        self.variance = (1 / (1 + self.gains))[None, :] @ (self.basis * self.basis)
        """The variance of the fit at each feature of a complete sample, as (1, features)."""
        # A step is small beside the codes' own error, which is `rank` in all, or beside the noise of wide data.
        self.tolerance = 0.1 * max(model.rank, 1e-3 * len(model.noise))
        self.has_leverage = bool(self.variance.max() > _NO_LEVERAGE)


class OwnGram(SharedGram):
    """A Gram matrix for each sample, for those that lack too much for the shared one. The covariance is packed."""

    @cached_property
    def constants(self) -> tuple[np.ndarray, np.ndarray]:
        """The prior's precision and the atoms' covariance as two packed columns; how often each pair is in a matrix."""
        both = np.stack([np.diag(1 + _ROUNDING * self.gains), self.atom_covariance])
        return floats(pack(both).T), floats(pack(2 - np.eye(len(self.basis))[None]).T)

    @cached_property
    def _first_pairs(self) -> np.ndarray:
        return pair_products(self.basis[:, : max(PAIR_ENTRIES // len(self.basis) ** 2, 64)])

    def _pairs(self) -> Iterator[tuple[slice, np.ndarray]]:
        width = self._first_pairs.shape[1]
        for start in range(0, self.basis.shape[1], width):
            block = slice(start, start + width)
            yield block, pair_products(self.basis[:, block]) if start else self._first_pairs

    def move(
        self, u: np.ndarray, influence: np.ndarray, weights: np.ndarray, mean_weight: np.ndarray
    ) -> Move:
        prior, twice = self.constants
        gradient = code_gradient(u, influence, mean_weight, self.basis, self.atom_covariance, self.bias)
        grams = prior @ np.hstack([np.ones_like(mean_weight), mean_weight]).T
        for block, pairs in self._pairs():  # with a sample in each column, as the kernel takes them
            grams += pairs @ weights[:, block].T
        step, covariance = fused.solve(grams.T, gradient)
        variance = np.hstack([covariance @ (twice * pairs) for _, pairs in self._pairs()])
        energy = np.abs(np.vecdot(step, gradient))
        return Move(step, energy, energy < self.tolerance, covariance, np.abs(variance))


class Lasso:
    """Codes under an L1 penalty. The Gram matrix of all features makes each step safe."""

    sweeps = 500

    def __init__(self, model: Model, prior: LaplacePrior) -> None:
        self.prior, self.gram, self.basis = prior, damped(model.whitened.gram), floats(model.whitened.basis)
        self.variance = np.zeros((1, len(model.noise)), np.float32)

    def _grams(self, weights: np.ndarray, mean_weight: np.ndarray) -> np.ndarray:
        """Where much weight is missing, a Gram matrix for each sample makes far longer steps, if it is cheap."""
        rank, n_features = self.basis.shape
        if rank > 16 or rank**2 * n_features > PAIR_ENTRIES or mean_weight.min() > MOSTLY:
            return self.gram
        return unpack(weights @ pair_products(self.basis).T) + 1e-5 * np.diag(self.gram.diagonal())

    def move(
        self, u: np.ndarray, influence: np.ndarray, weights: np.ndarray, mean_weight: np.ndarray
    ) -> Move:
        before, grams, prior = u.astype(np.float64), self._grams(weights, mean_weight), self.prior
        step = solve_codes(grams, influence @ self.basis.T, before, prior.penalty, prior.nonneg) - before
        left = np.vecdot(influence, influence) + 1e-4 * np.vecdot(before @ self.gram, before)
        energy = np.vecdot(step @ self.gram, step)
        return Move(
            floats(step), floats(np.minimum(energy, 1e38)), energy <= prior.tolerance**2 * left, 0 * u
        )
