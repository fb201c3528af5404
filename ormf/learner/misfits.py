"""The recent samples that fit worst, in which growth looks for new atoms."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import issparse

from ormf.batches import stacked
from ormf.kernels.reference import Array
from ormf.learner.sizes import held_like

UNKNOWN_LOSS = 1e30
"""The loss of an entry of a feature that has not been learned."""


@dataclass(frozen=True)
class Misfits:
    """Of `count` samples, those with the largest losses, and sums over all."""

    rows: Array
    losses: np.ndarray
    count: int
    sums: np.ndarray
    """For each feature: observed entries, and their squared residuals, cut off at the core. Entries of a
    feature that the model does not know count as observed."""

    @classmethod
    def none(cls, n_features: int) -> Misfits:
        return cls(np.zeros((0, n_features), np.uint8), np.zeros(0), 0, np.zeros((2, n_features)))

    @property
    def entries(self) -> float:
        return float(self.sums[0].sum())

    def worst(self) -> Misfits:
        kept = np.sort(np.argsort(-self.losses, kind="stable")[: held_like(self.rows)])
        return replace(self, rows=self.rows[kept], losses=self.losses[kept])

    def __add__(self, other: Misfits) -> Misfits:
        if not self.count:
            return other
        first, second = self.worst(), other.worst()
        rows, losses = stacked([first.rows, second.rows]), np.r_[first.losses, second.losses]
        return Misfits(rows, losses, self.count + other.count, self.sums + other.sums).worst()

    def without_sums(self) -> Misfits:
        """Once the model has learned from them. A feature that was new must not go on surprising it."""
        return replace(self, sums=0 * self.sums, losses=np.where(self.losses < UNKNOWN_LOSS, self.losses, 0))

    def with_features(self, count: int) -> Misfits:
        if issparse(self.rows):  # so many gaps would fill them up
            return Misfits.none(self.rows.shape[1] + count)
        rows = np.hstack([self.rows, np.full((len(self.rows), count), np.nan, np.float32)])
        return replace(self, rows=rows, sums=np.pad(self.sums, ((0, 0), (0, count))))
