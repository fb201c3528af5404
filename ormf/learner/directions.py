"""The directions that recur in a residual, which are what the search for the rank proposes as atoms."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ormf.kernels import order
from ormf.learner.basis import matrix_root, triangle
from ormf.learner.coding import Coding
from ormf.learner.model import Model

CLEAR = 1.5
"""A direction that is this many times as strong as noise can be is clearly there."""


@dataclass(frozen=True)
class Residual:
    """What a coding leaves of its samples."""

    coding: Coding

    @classmethod
    def of(cls, coding: Coding) -> Residual:
        return cls(coding)

    @cached_property
    def _freedom(self) -> np.ndarray:
        """The share of each entry's noise that the codes do not take up."""
        return np.maximum(1 - self.coding.variance * self.coding.weights, 0.01)

    @cached_property
    def values(self) -> np.ndarray:
        """Studentized residuals, as (samples, features), with NaN for gaps."""
        coding, freedom = self.coding, self._freedom
        values = (coding.z - coding.fit()) / np.sqrt(freedom * (freedom + coding.variance))
        values *= np.sqrt(coding.row_weight, dtype=np.float32)[:, None]
        return np.asarray(values)

    @cached_property
    def _few(self) -> np.ndarray:
        """For each feature, a size that only a few of its values pass."""
        core, count = self.coding.model.loss.core, len(self.values)
        sizes = order.sorted_columns(np.fmax(np.abs(self.values), core))
        return np.minimum(sizes[:, -min(3 + count // 100, count)], 1e3 * core)

    def recurring(self, is_wide: bool, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return codes for the strongest directions, as (samples, count), and strengths of which noise reaches 1.

        Residuals are clipped at the core, which shows what is faint. Or, if `is_wide`, the features with more than a
        few outliers are clipped only short of their few largest, which shows a pattern that is all outliers.
        """
        coding, loss = self.coding, self.coding.model.loss
        which = self._few > loss.cutoff if is_wide else coding.model.known
        if not which.any():
            return np.zeros((len(self.values), 1)), np.zeros(1)
        limit = self._few[which] if is_wide else np.float32(loss.core)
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
        # A loud sample alone is no recurrence.
        squares -= np.maximum(energy / scale**2 - by_sample, 0) @ left**2
        spare = self._freedom.mean(axis=0)[which].mean()
        most = (np.sort(each)[len(each) * 9 // 10] for each in (by_feature / spare, by_sample))
        ranking = np.argsort(-squares, kind="stable")
        edge = sum(map(np.sqrt, most))  # of Marchenko and Pastur
        return (left * scale[:, None])[:, ranking], np.sqrt(np.maximum(squares[ranking], 0)) / edge

    def grown(self, codes: np.ndarray) -> Model:
        """Return the model with an atom for each column of `codes`, and noise levels wide enough to fit them."""
        model, is_seen = self.coding.model, ~np.isnan(self.values)
        codes = (np.linalg.qr(codes)[0] * np.sqrt(len(codes))).astype(np.float32)
        values, is_used = np.where(is_seen, np.clip(self.values, -self._few, self._few), 0), is_seen
        before = np.full(len(model.noise), np.inf, np.float32)
        # Least squares finds atoms of any size. It is repeated without the outliers that lie far outside its fit.
        while True:
            atoms = codes.T @ (values * is_used) / np.maximum(is_used.sum(axis=0, dtype=np.float32), 1)
            sizes = np.maximum(np.linalg.norm(atoms, axis=0), 1)
            if not (2 * sizes < before).any():
                break
            limits, before = np.float32(model.loss.core * model.loss.tail) * sizes, np.minimum(sizes, before)
            is_used = is_seen & (np.abs(self.values - codes @ atoms) < limits)
        atoms *= np.sqrt(self._freedom.mean(axis=0))
        noise = model.noise * np.maximum(np.linalg.norm(atoms, axis=0), 1)
        grown = model.extended(atoms * model.noise, np.ones(len(atoms)))
        grown.posterior_covariance[0, 0] += len(noise)  # a median of 0 would be held there by its own prior
        return replace(grown, noise=noise)

    def grown_for_wild(self, count: int, rng: np.random.Generator) -> Model | None:
        """Add what clearly recurs among the samples that fit badly as a whole, which count for little elsewhere."""
        model, weights = self.coding.model, self.coding.row_weight
        rows, limit = (weights > 0) & (weights < model.loss.cutoff**-2), model.loss.cutoff
        if np.count_nonzero(rows) < 3:
            return None
        values = np.nan_to_num(np.clip(self.values[rows], -limit, limit))
        left, squares = leading(values, count, rng)
        edge = values.std() * (np.sqrt(len(values)) + np.sqrt(values.any(axis=0).sum()))
        codes = left[:, squares > (CLEAR * edge) ** 2]
        sizes = np.linalg.norm(codes / np.sqrt(weights[rows, None]), axis=0) / np.sqrt(len(weights))
        return model.extended(codes.T @ values * model.noise, sizes**2) if len(sizes) else None


def leading(
    matrix: Any, count: int, rng: np.random.Generator, rounds: int = 3
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first left singular vectors, in columns, and their squared values. The matrix may be sparse."""
    right = rng.standard_normal((matrix.shape[1], min(count + 4, *matrix.shape)), np.float32)
    for _ in range(rounds):
        right = np.linalg.qr(matrix.T @ (matrix @ right))[0]
    left = matrix @ right
    squares, axes = np.linalg.eigh((left.T @ left).astype(np.float64))
    squares, axes = np.maximum(squares[::-1][:count], 1e-12), axes[:, ::-1][:, :count]
    return left @ axes / np.sqrt(squares), squares


def pruned(coding: Coding, count: int) -> Model:
    """Return the model as its mean, and so many of its principal directions."""
    lift = np.vstack([coding.whitened.origin, coding.whitened.lift[:count]])
    is_mean = np.arange(len(lift)) == 0
    return coding.model.combined(lift).with_codes(is_mean * 1.0, np.diag(~is_mean * 1.0))


def reduced(coding: Coding, rank: int) -> Model:
    """Return the nearest model of this lower rank. Its mean lies in the span of its atoms."""
    model = pruned(coding, coding.model.rank)
    # With the mean last, a huge offset does not round the other atoms away.
    left = np.linalg.svd(triangle((model.atoms / model.noise)[::-1].T)[:, ::-1].T)[0]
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
