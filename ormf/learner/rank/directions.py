"""The rank: a direction that recurs across samples is added, and one that the data does not support goes."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ormf.kernels import order
from ormf.learner.basis import matrix_root, triangle
from ormf.learner.coding import Coding
from ormf.learner.model import Model

CLEAR = 1.5
"""A direction that is this many times as strong as noise can be is clearly there."""
_WIDE_GAP = 4.0  # between the energies of two directions
TRAIL = 0.01  # of the variation
_OUTLIER_COST = 4.0
"""In nats, besides the logarithm of its size."""


@dataclass(frozen=True)
class Residual:
    """What a coding leaves, in noise levels, with NaN for gaps."""

    coding: Coding
    values: np.ndarray
    """Each as large as it would be if the codes had no part of it."""
    few: np.ndarray
    """For each feature, a size that only a few of its values pass."""
    spare: np.ndarray
    """For each feature, the share of its noise that the codes do not take up."""

    @classmethod
    def of(cls, coding: Coding) -> Residual:
        core, freedom = (
            coding.model.loss.core,
            np.maximum(1 - coding.variance * coding.weights, 0.01),
        )
        values = (coding.z - coding.fit()) / np.sqrt(freedom * (freedom + coding.variance))
        values *= np.sqrt(coding.row_weight, dtype=np.float32)[:, None]
        sizes = order.sorted_columns(np.fmax(np.abs(values), core))
        few = np.minimum(sizes[:, -min(3 + len(values) // 100, len(values))], 1e3 * core)
        return cls(coding, values, few, freedom.mean(axis=0))

    def recurring(self, is_wide: bool, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Codes for the strongest directions, and their strengths, of which noise alone reaches 1.

        Residuals are clipped at the core, which shows what is faint. Or, if `is_wide`, the features with more than a
        few outliers are clipped only short of their few largest, which shows a pattern that is all outliers.
        """
        coding, loss = self.coding, self.coding.model.loss
        which = self.few > loss.cutoff if is_wide else coding.model.known
        if not which.any():
            return np.zeros((len(self.values), 1)), np.zeros(1)
        limit = self.few[which] if is_wide else np.float32(loss.core)
        clipped = np.clip(self.values if which.all() else self.values[:, which], -limit, limit)
        observed = ~np.isnan(clipped)
        by_feature, by_sample = (observed.sum(axis=axis, dtype=np.float32) for axis in (0, 1))
        # Outliers on one side move a feature's mean, but only a change in most samples moves its median.
        middle = order.medians(order.sorted_columns(clipped[:: 1 + len(clipped) // 256])).astype(np.float32)
        clipped[~observed] = 0
        clipped -= (
            clipped.sum(axis=0) / np.maximum(by_feature, 1) - middle * (np.abs(middle) > 1)
        ) * observed
        clipped /= np.maximum(
            np.sqrt(np.einsum("ij,ij->j", clipped, clipped) / np.maximum(by_feature, 1)), 0.5
        )
        energy = np.einsum("ij,ij->i", clipped, clipped)
        others = np.count_nonzero(coding.model.known & ~which)
        scale = np.maximum(np.sqrt((energy + others) / np.maximum(by_sample + others, 1)) / 2, 1)
        left, squares = leading(clipped / scale[:, None], count, rng)
        squares -= (
            np.maximum(energy / scale**2 - by_sample, 0) @ left**2
        )  # a loud sample alone is no recurrence
        spare = self.spare[which].mean()
        edge = np.sqrt(np.quantile(by_feature, 0.9) / spare) + np.sqrt(np.quantile(by_sample, 0.9))
        ranking = np.argsort(-squares, kind="stable")
        return (left * scale[:, None])[:, ranking], np.sqrt(np.maximum(squares[ranking], 0)) / edge

    def clipped(self, limit: np.ndarray | float) -> np.ndarray:
        return np.where(np.isnan(self.values), 0, np.clip(self.values, -limit, limit))

    def grown(self, codes: np.ndarray) -> Model:
        """The model with an atom for each column of `codes`, and noise levels wide enough to fit them."""
        model, observed = self.coding.model, np.maximum(np.count_nonzero(~np.isnan(self.values), axis=0), 1)
        codes = (np.linalg.qr(codes)[0] * np.sqrt(len(codes))).astype(np.float32)
        atoms = codes.T @ self.clipped(self.few) / observed * np.sqrt(self.spare)
        noise = model.noise * np.maximum(np.linalg.norm(atoms, axis=0), 1)
        grown = model.extended(atoms * model.noise, np.ones(len(atoms)))
        grown.posterior_covariance[0, 0] += len(noise)  # a median of 0 would be held there by its own prior
        return replace(grown, noise=noise)

    def gain(self, codes: np.ndarray) -> float:
        """About how many nats atoms for these codes would save on the entries."""
        values, axes = self.clipped(self.few), np.linalg.qr(codes)[0].astype(np.float32)
        before, after = (np.log1p(each**2 / 4) for each in (values, values - axes @ (axes.T @ values)))
        return float(np.maximum(before - after, 0).sum(dtype=np.float64, where=before > 1))


def leading(matrix: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The first left singular vectors and squared values, by subspace iteration."""
    right = rng.standard_normal((matrix.shape[1], min(count + 4, *matrix.shape)), np.float32)
    for _ in range(3):
        right = np.linalg.qr(matrix.T @ (matrix @ right))[0]
    left = matrix @ right
    squares, axes = np.linalg.eigh((left.T @ left).astype(np.float64))
    squares, axes = np.maximum(squares[::-1][:count], 1e-12), axes[:, ::-1][:, :count]
    return left @ axes / np.sqrt(squares), squares


def feature_costs(coding: Coding) -> np.ndarray:
    """Minus the log likelihood of each feature, in nats, with outliers spread over the orders of magnitude."""
    size = np.abs(coding.z - coding.fit())
    observed, entries = ~np.isnan(size), np.minimum(size * size / 2, _OUTLIER_COST + np.log1p(size))
    return entries.sum(axis=0, dtype=np.float64, where=observed) + observed.sum(axis=0) * np.log(
        coding.model.noise
    )


def cost(coding: Coding, represented: int = 0) -> float:
    """Minus the log evidence. If these samples were picked from `represented`, all of those pay for their codes."""
    observed, gains, n_known = ~np.isnan(coding.z), coding.whitened.gram.diagonal(), coding.model.known.sum()
    atoms, codes = (
        np.log1p(np.outer(observed.sum(axis=axis) / n_known, gains)).sum(axis=0) for axis in (0, 1)
    )
    codes = codes * max(represented / len(observed), 1) + np.minimum(coding.u**2, 25).sum(axis=0)
    if not represented:  # a code that is mostly at one value costs little there, as a minority phase's does
        apart = coding.u - np.median(coding.u, axis=0)
        codes = np.minimum(codes, (2 * np.log1p(gains * apart**2) + 1).sum(axis=0))
    return float(feature_costs(coding).sum() + (codes + atoms).sum() / 2)


def support(coding: Coding) -> np.ndarray:
    """For each direction of the frame, what it explains beyond its chief feature and its two chief samples,
    relative to what noise could."""
    row_weight, weights = coding.row_weight.astype(np.float32), coding.weights
    mean_weight = row_weight @ weights / max(row_weight.sum(), 1e-30)
    by_feature = coding.whitened.basis.astype(np.float64) ** 2 * mean_weight
    by_sample = np.sort(coding.u**2 * row_weight[:, None], axis=0)[:-2].sum(axis=0)
    chance = mean_weight.sum() * np.sqrt(len(row_weight) / coding.model.known.sum())
    return (by_feature.sum(axis=1) - by_feature.max(axis=1)) * by_sample / max(chance, 1e-30)


def pruned(coding: Coding, least: float = 1) -> Model:
    """The model as its mean, and the directions of its frame that the samples support."""
    lift = np.vstack([coding.whitened.origin, coding.whitened.lift[support(coding) > least]])
    is_mean = np.arange(len(lift)) == 0
    return coding.model.combined(lift).with_codes(is_mean * 1.0, np.diag(~is_mean * 1.0))


def reduced(model: Model, max_rank: int) -> Model:
    """A `pruned` model with its mean folded into the other atoms: if it lies in their span, or if it must."""
    # With the mean last, a huge offset does not round the other atoms away.
    left, values, _ = np.linalg.svd(triangle((model.atoms / model.noise)[::-1].T)[:, ::-1].T)
    n_known, weakest = model.known.sum(), left[:, -1]
    chance = np.sqrt(abs(weakest @ model.posterior_covariance @ weakest)) * (2 + 3 / np.sqrt(n_known))
    is_needed = n_known >= model.rank and values[-1] > chance
    rank = max(min(model.rank - (not is_needed), max_rank), 1)
    if rank == model.rank:
        return model
    lift = left[:, :rank].T * np.where(left[0, :rank] < 0, -1, 1)[:, None]
    return model.combined(lift).with_codes(lift[:, 0], lift[:, 1:] @ lift[:, 1:].T)


def outside(model: Model, other: Model, count: float) -> tuple[np.ndarray, np.ndarray]:
    """The directions of `count` samples under `other` that `model` cannot express, as orthonormal rows in its
    noise levels, and their strengths, of which noise alone reaches 1."""
    both = model.known & other.known
    spanned = np.linalg.qr((model.atoms * both / model.noise).T)[0]
    parts = np.vstack([other.mean, matrix_root(other.covariance)]) @ (other.atoms * both / model.noise)
    _, values, directions = np.linalg.svd(parts - parts @ spanned @ spanned.T, full_matrices=False)
    return directions, values / chance_code(model, other, count)


def chance_code(model: Model, other: Model, count: float) -> float:
    """The root mean square code that noise alone can give a direction of unit length."""
    both = model.known & other.known
    noise = max(float(np.sqrt(np.mean((other.noise / model.noise)[both] ** 2))), 1) if both.any() else 1
    return float(noise * (1 + np.sqrt(both.sum() / count)))


def count_parts(energies: np.ndarray, variation: float) -> int:
    """How many of these falling energies, of which noise alone reaches 1, belong to parts.

    No real part is quite the same in every sample, which adds a trail of directions that are each a little
    weaker than the last. The parts end at the last wide gap that leaves next to none of the `variation`."""
    padded = np.r_[energies, 0] + _WIDE_GAP  # near the noise, directions are found too roughly to show a gap
    gaps = np.minimum(padded[:-1] / padded[1:], _WIDE_GAP)
    gaps[energies.sum() - np.cumsum(energies) > TRAIL * variation] = 0
    count = len(gaps) - int(np.argmax(gaps[::-1]))
    return count if len(energies) - count > 2 else len(energies)
