"""What coding finds: the posterior of each sample's codes, and the weight of each entry."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ormf.kernels import fused
from ormf.kernels.compiling import read_only
from ormf.kernels.pivoting import nearest_nonneg
from ormf.kernels.reference import unpack
from ormf.learner.basis import WhitenedBasis
from ormf.learner.model import Model
from ormf.learner.solvers import PAIR_ENTRIES, floats

_ALL = slice(None)


@dataclass(frozen=True)
class Coding:
    model: Model
    whitened: WhitenedBasis
    z: np.ndarray
    """The minibatch in noise levels from the centre, as (samples, features), with NaN for gaps."""
    codes: np.ndarray
    """The posterior means, as (samples, rank)."""
    u: np.ndarray
    """The same in the whitened basis."""
    weights: np.ndarray
    influence: np.ndarray
    """Each residual times its weight."""
    variance: np.ndarray
    """The variance of the fit at each entry, or one row of them for all samples."""
    row_weight: np.ndarray
    """1 / row scale². It is less than 1 for a sample that fits badly as a whole, and 0 for an empty one."""
    loss: np.ndarray
    """Each sample's sum of squared residuals, cut off at the core."""
    diagonals: np.ndarray
    """The posterior variances of u, for the samples that shared a Gram matrix."""
    own: np.ndarray
    """Which samples had a Gram matrix of their own."""
    covariances: np.ndarray
    """The posterior covariances of those samples' u, packed."""

    def covariance_sum(self, row_weight: np.ndarray) -> np.ndarray:
        own = (row_weight[self.own].astype(np.float32) @ self.covariances)[None]
        return np.diag((row_weight * ~self.own) @ self.diagonals) + unpack(own)[0]

    def covariance_matrices(self, rows: slice | np.ndarray = _ALL) -> np.ndarray:
        """Return the posterior covariances of u, as (samples, rank, rank)."""
        matrices, own = (
            self.diagonals[rows, :, None] * np.eye(self.u.shape[1], dtype=np.float32),
            self.own[rows],
        )
        matrices[own] = unpack(self.covariances[(np.cumsum(self.own) - 1)[rows][own]])
        return matrices

    def fit(self) -> np.ndarray:
        """Return the low-rank part, in the units of `z`."""
        return np.asarray(floats(self.u) @ floats(self.whitened.basis))

    def with_codes(self, u: np.ndarray, codes: np.ndarray) -> Coding:
        """Keep the weights, and take other codes."""
        moved = replace(self, u=u, codes=codes)
        return replace(moved, influence=np.where(self.weights > 0, self.weights * (self.z - moved.fit()), 0))

    def carried_to(self, model: Model, batch: np.ndarray) -> Coding:
        """Keep the codes, and weigh other features of these samples, which had no say in them."""
        whitened = model.basis_along(self.whitened.origin, self.whitened.lift)
        z, variance = Scaling(model, whitened)(batch), np.zeros((1, batch.shape[1]), np.float32)
        clip = floats(model.loss.core / np.sqrt(np.maximum(self.row_weight, 1e-30)))
        fit = floats(self.u) @ whitened.basis
        influence, weights, sums = fused.weigh(z, fit, np.zeros_like(z), variance, clip, model.loss.tail)
        weighed = replace(self, z=z, weights=weights, influence=influence, variance=variance)
        return replace(weighed, model=model, whitened=whitened, loss=row_weights(model, sums, clip)[1])

    def truncated(self) -> Coding:
        return self.with_codes(*nonneg_codes(self.whitened, self.codes, self.own, self.covariances))


def nonneg_codes(
    whitened: WhitenedBasis, codes: np.ndarray, own: np.ndarray, covariances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return u and the codes, moved to the nearest non-negative ones in the metric of their posterior."""
    rank, codes = codes.shape[1], codes.copy()
    # A code that does not vary has no direction in the basis, and is held where it is.
    inverse = np.linalg.pinv(whitened.lift, rcond=1e-9)
    groups = np.where(own, 1 + (np.cumsum(own) - 1) // max(PAIR_ENTRIES // rank**2, 1), 0)
    for group in np.unique(groups[(codes < 0).any(axis=1)]):
        rows = groups == group
        if group:
            precision = np.linalg.inv(unpack(covariances[rows[own]]).astype(np.float64))
        else:
            precision = whitened.gram + np.eye(rank)
        codes[rows] = nearest_nonneg(inverse @ precision @ inverse.T, codes[rows])
    return (codes - whitened.origin) @ inverse, codes


class Scaling:
    """How a model standardises its samples. A feature that it does not know is a gap."""

    def __init__(self, model: Model, whitened: WhitenedBasis) -> None:
        self.centre, self.noise = np.where(model.known, whitened.centre, np.nan), np.array(model.noise)

    def arguments(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a kernel's first three. The batch becomes floats, since each other type would compile anew."""
        values = np.ascontiguousarray(batch, np.promote_types(batch.dtype, np.float32))
        return read_only(values), self.centre, self.noise

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        return np.asarray(fused.standardise(*self.arguments(batch)))


def row_weights(model: Model, sums: np.ndarray, clip: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's weight and loss, from its last clip and the sums of `reference.weigh`."""
    squares = np.square(clip, dtype=np.float64)
    return (sums[:, 0] > 0) * (model.loss.core**2 / squares), sums[:, 2] * squares
