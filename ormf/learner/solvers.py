"""The small problem inside coding: given the weights of a sample's entries, the step that its codes take."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from ormf.kernels.reference import Array, pack, unpack
from ormf.kernels.small import damped, solve_codes
from ormf.kernels.sweeps import Terms, padded
from ormf.learner.model import Model

MOSTLY = 0.65
"""A sample or a feature with less than this share of its entries needs a Gram matrix of its own."""
PAIR_ENTRIES = 2**21
"""The most entries in one array of products of pairs, which a matrix for each sample or feature needs."""
_NO_LEVERAGE = 0.02  # which changes a residual by a hundredth
_ROUNDING = 2e-6  # of a float32 Gram matrix, relative to its diagonal


def pair_products(columns: Array, xp: Array) -> Array:
    """The outer product of each column with itself, packed, as (pairs, columns)."""
    return xp.concat([columns[k : k + 1, :] * columns[k:, :] for k in range(columns.shape[0])])


class Move(NamedTuple):
    step: Array
    energy: Array
    """The squared length of the change in each sample's fit, in noise levels."""
    is_small: Array
    covariance: Array
    """Of u."""
    variance: Array = None
    """Of the fit at each entry, where the solver works it out for each sample."""


class Solver(Protocol):
    sweeps: int
    """The most that it is given."""
    basis: Array
    variance: Array
    """Of the fit at each feature, as (1, features)."""

    def move(self, u: Array, influence: Array, weights: Array, presence: Array) -> Move: ...


class Shared:
    """One Gram matrix for all samples, scaled by each one's mean weight. The covariance is its diagonal."""

    sweeps = 16

    def __init__(self, model: Model) -> None:
        frame, self.device = model.frame, model.method.device
        floats, gains = self.device.floats, frame.gram.diagonal()
        self.basis, self.gains = floats(frame.basis), floats(gains)
        # Codes are shrunk as far as the atoms are uncertain.
        doubt = frame.lift @ model.doubt
        self.doubt, self.bias = floats(doubt @ frame.lift.T), floats(doubt @ frame.origin)
        self.variance = (1 / (1 + self.gains))[None, :] @ (self.basis * self.basis)
        # A step is small beside the codes' own error, which is `rank` in all, or beside the noise of wide data.
        self.tolerance = 0.1 * max(model.rank, 1e-3 * len(model.noise))

    @cached_property
    def terms(self) -> Terms:
        """As the compiled sweeps take them."""
        basis, variance, doubt = map(padded, (self.basis, self.variance, self.doubt))
        rules = self.tolerance, self.sweeps, bool(self.variance.max() > _NO_LEVERAGE)
        return Terms(basis, variance, self.gains, np.hstack(doubt), self.bias, *rules)

    def gradient(self, u: Array, influence: Array, presence: Array) -> Array:
        return influence @ self.basis.T - u - presence * (u @ self.doubt + self.bias)

    def move(self, u: Array, influence: Array, weights: Array, presence: Array) -> Move:
        gradient, covariance = self.gradient(u, influence, presence), 1 / (1 + presence * self.gains)
        step = gradient * covariance
        energy = self.device.xp.vecdot(step, gradient)
        return Move(step, energy, energy < self.tolerance, covariance)


class Own(Shared):
    """A Gram matrix for each sample, for those that lack too much for the shared one. The covariance is packed."""

    @cached_property
    def _constants(self) -> tuple[Array, Array]:
        """The prior and the doubt as two columns, and how often each pair is in a matrix."""
        rank, floats = self.basis.shape[0], self.device.floats
        prior = np.diag(1 + _ROUNDING * self.device.get(self.gains))
        both = np.stack([prior, self.device.get(self.doubt)])
        return floats(pack(both).T), floats(pack(2 - np.eye(rank)[None]).T)

    @cached_property
    def _first_pairs(self) -> Array:
        rank, n_features = self.basis.shape
        return pair_products(
            self.basis[:, : min(max(PAIR_ENTRIES // rank**2, 64), n_features)], self.device.xp
        )

    def _pairs(self) -> Iterator[tuple[slice, Array]]:
        width, n_features = self._first_pairs.shape[1], self.basis.shape[1]
        for start in range(0, n_features, width):
            block = slice(start, min(start + width, n_features))
            yield block, pair_products(self.basis[:, block], self.device.xp) if start else self._first_pairs

    def move(self, u: Array, influence: Array, weights: Array, presence: Array) -> Move:
        xp, (prior, twice) = self.device.xp, self._constants
        gradient, grams = self.gradient(u, influence, presence), None
        for block, pairs in self._pairs():  # with a sample in each column, as the kernel takes them
            part = pairs @ weights[:, block].T
            grams = part if grams is None else grams + part
        grams += prior @ xp.concat([xp.ones_like(presence), presence], axis=1).T
        step, covariance = self.device.kernels.solve(grams.T, gradient)
        variance = xp.concat([covariance @ (twice * pairs) for _, pairs in self._pairs()], axis=1)
        energy = xp.abs(xp.vecdot(step, gradient))
        return Move(step, energy, energy < self.tolerance, covariance, xp.abs(variance))


class Lasso:
    """Codes under an L1 penalty, in place of a prior. The Gram matrix of all features makes each step safe."""

    sweeps = 500

    def __init__(self, model: Model, shrink: float, nonneg: bool, tolerance: float) -> None:
        self.device, self.gram = model.method.device, damped(model.frame.gram)
        self.shrink, self.nonneg, self.tolerance = shrink, nonneg, tolerance
        self.basis = self.device.floats(model.frame.basis)
        self.variance = self.device.floats(np.zeros((1, len(model.noise))))

    def _grams(self, weights: Array, presence: Array) -> np.ndarray:
        """Where much weight is missing, a Gram matrix for each sample makes far longer steps, if it is cheap."""
        xp, (rank, n_features) = self.device.xp, self.basis.shape
        if rank > 16 or rank**2 * n_features > PAIR_ENTRIES or xp.min(presence) > MOSTLY:
            return self.gram
        return self.device.get(unpack(weights @ pair_products(self.basis, xp).T)) + 1e-5 * np.diag(
            self.gram.diagonal()
        )

    def move(self, u: Array, influence: Array, weights: Array, presence: Array) -> Move:
        get, floats = self.device.get, self.device.floats
        before, gradient = get(u).astype(np.float64), get(influence @ self.basis.T)
        step = (
            solve_codes(self._grams(weights, presence), gradient, before, self.shrink, self.nonneg) - before
        )
        left = get(self.device.xp.vecdot(influence, influence)) + 1e-4 * np.vecdot(before @ self.gram, before)
        energy = np.vecdot(step @ self.gram, step)
        is_small = self.device.put(energy <= self.tolerance**2 * left)
        return Move(floats(step), floats(np.minimum(energy, 1e38)), is_small, 0 * u)
