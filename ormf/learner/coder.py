"""Step 1: the codes of a minibatch, and the weight of each entry, under a fixed model.

Each sample is a robust regression. Its clip starts as wide as samples usually are from the centre, and each
sweep narrows it to half of the largest residual that still has influence. So nothing is taken for an outlier
merely because it is not fitted yet.
"""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from ormf.kernels import fused, sweeps
from ormf.kernels.reference import LARGEST, has_many_outliers, heavy_tailed_cost
from ormf.kernels.threads import map_pieces
from ormf.learner.coding import Coding, standardise
from ormf.learner.evidence import Evidence
from ormf.learner.model import Model
from ormf.learner.priors import LaplacePrior
from ormf.learner.regimes import refined
from ormf.learner.solvers import MOSTLY, PAIR_ENTRIES, Lasso, OwnGram, floats

UNCONVERGED_SHARE = 0.02
"""The share of the samples that learning does not wait for."""
_FIRST_CLIP = 1.5  # usual distances from the centre
_COARSE = 16  # features for each atom


@dataclass
class _Rows:
    """The state of the iteration. Each array has a sample in each row, or is None until a sweep sets it."""

    z: np.ndarray
    u: np.ndarray
    clip: np.ndarray
    weights: np.ndarray
    variance: Any = None
    influence: Any = None
    sums: Any = None
    covariance: Any = None
    is_open: Any = None
    """Which samples are left for the next solver."""

    def take(self, rows: np.ndarray) -> _Rows:
        variance = None if self.variance is None else self.variance[rows]
        return _Rows(self.z[rows], self.u[rows], self.clip[rows], self.weights[rows], variance)

    def put(self, rows: np.ndarray, part: _Rows) -> None:
        for each in fields(self)[1:] if part is not self else ():
            if (values := getattr(part, each.name)) is not None:
                getattr(self, each.name)[rows] = values


def code(model: Model, batch: np.ndarray, unconverged_share: float = 0.0) -> Coding:
    return Coder(model, unconverged_share)(batch)


class Coder:
    """`code` for many batches. It is safe to call from several threads.

    The `unconverged_share` of the samples that settle last keep a wide clip, and so have little weight. That suits
    learning.
    """

    def __init__(self, model: Model, unconverged_share: float = 0.0) -> None:
        self.model, self.loss, self.unconverged_share = model, model.loss, unconverged_share
        self.solver = Lasso(model, model.prior) if isinstance(model.prior, LaplacePrior) else OwnGram(model)
        self.n_known, squares = max(int(model.known.sum()), 1), model.whitened.spread**2
        core, support = float(self.loss.core), float(squares.sum() ** 2 / (squares @ squares))
        usual = _FIRST_CLIP * np.sqrt(squares.sum() / support) if model.has_normal_codes else LARGEST
        self.first, self.widest = (float(min(max(each, core), LARGEST)) for each in (usual, 1e3 * usual))
        # Residuals of a fit with few spare features understate the noise (Maronna and Yohai, 2010).
        spare = max(1 - float(self.solver.variance.sum()) / self.n_known, 0.5)
        self.limits = core, self.widest, self.loss.breakdown * spare, support

    def _sweep(self, rows: _Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Weigh the entries. Return which samples have settled, and the next codes and clips."""
        solver = self.solver
        variance = solver.variance if rows.variance is None else rows.variance
        rows.influence, rows.weights, rows.sums = fused.weigh(
            rows.z, rows.u @ solver.basis, rows.weights, variance, rows.clip, self.loss.tail
        )
        move = solver.move(rows.u, rows.influence, rows.weights, rows.sums[:, 1:2] / self.n_known)
        rows.covariance, rows.variance = move.covariance, move.variance
        clip, is_settled = fused.narrow(rows.clip, rows.sums, move.energy, move.is_small, self.limits)
        return is_settled, rows.u + move.step, clip

    def _settle(self, whole: _Rows, few: float) -> _Rows:
        """Sweep until no more than a `few` samples are unsettled. The others drop out on the way."""
        rows, count = whole, len(whole.z)
        is_done, is_active = np.zeros(count, bool), np.ones(count, bool)
        for sweep in range(1, self.solver.sweeps + 1):
            is_settled, u, clip = self._sweep(rows)
            is_done |= is_settled
            n_open = np.count_nonzero(~is_done)
            if (n_open <= few and sweep > (count <= few)) or sweep == self.solver.sweeps:
                break
            rows.u, rows.clip = np.where(is_done[:, None], rows.u, u), np.where(is_done, rows.clip, clip)
            # Further sweeps would move a settled sample's weights, so its code would depend on the others.
            if n_open < len(is_done) / (2 if few else 1):
                whole.put(is_active, rows)
                is_active[is_active.copy()], rows = ~is_done, rows.take(~is_done)
                is_done = np.zeros(n_open, bool)
        whole.put(is_active, rows)
        return whole

    def _cold(self, z: np.ndarray, clip: float) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros((len(z), self.model.rank), np.float32), np.full(len(z), clip, np.float32)

    @cached_property
    def _coarse(self) -> tuple[Coder, np.ndarray, np.ndarray] | None:
        """A coder for a few features, drawn by their leverage; those features; and the map from its u to ours.

        It narrows the clip for a fraction of the cost, if it predicts every feature to within half of its noise."""
        model, count = self.model, _COARSE * (self.model.rank + 4)
        if not model.has_normal_codes or self.n_known < 4 * count or self.first < 4 * self.loss.core:
            return None
        leverage = np.cumsum(self.solver.variance[0], dtype=np.float64)
        some = np.unique(np.searchsorted(leverage, (np.arange(count) + 0.5) * leverage[-1] / count))
        coder, basis = Coder(model.select(some)), model.whitened.basis
        turn = floats(coder.model.whitened.basis @ np.linalg.pinv(basis[:, some].astype(np.float64)))
        variance = 1 / (1 + coder.model.whitened.gram.diagonal()) @ (turn @ basis) ** 2
        return (coder, some, turn) if variance.max() < 0.25 else None

    def _warm(self, z: np.ndarray, few: float) -> tuple[np.ndarray, np.ndarray]:
        u, clip = self._cold(z, self.first)
        if not self._coarse:
            return u, clip
        coder, some, turn = self._coarse
        part = np.take(z, some, axis=1)
        rough = coder._first_pass(part, *coder._cold(part, coder.first), few)
        return np.where(rough.is_open[:, None], u, rough.u @ turn), np.where(rough.is_open, clip, rough.clip)

    def _first_pass(self, z: np.ndarray, u: np.ndarray, clip: np.ndarray, few: float) -> _Rows:
        """Settle the samples that can share one Gram matrix, and leave the others open."""
        if isinstance(self.solver, Lasso):
            return replace(
                self._settle(_Rows(z, u, clip, np.zeros_like(z)), few), is_open=np.zeros(len(z), bool)
            )
        weights, influence, sums, covariance, is_done, lacks = sweeps.settle(
            z, u, clip, self.solver.terms, self.loss.tail, self.limits, self.n_known, MOSTLY
        )
        is_open = lacks | (~is_done & (np.count_nonzero(~is_done) > few))
        return _Rows(z, u, clip, weights, None, influence, sums, covariance, is_open)

    def _from(self, z: np.ndarray, u: np.ndarray, clip: np.ndarray, few: float) -> tuple[_Rows, np.ndarray]:
        """Return the settled samples, and the packed covariances of those that had a Gram matrix of their own."""
        rank, rows = self.model.rank, self._first_pass(z, u, clip, few)
        if not (own := rows.is_open).any():
            return rows, np.zeros((0, rank * (rank + 1) // 2), np.float32)
        groups = np.where(own, (np.cumsum(own) - 1) // max(PAIR_ENTRIES // rank**2 // 64 * 64, 16), -1)
        variance = self.solver.variance + np.zeros_like(z)

        def settle(group: int) -> np.ndarray:
            some = groups == group
            part = self._settle(rows.take(some), few)
            variance[some] = part.variance
            # A sample that was cut short may have just taken back entries that it does not fit yet.
            clip = np.maximum(part.clip, np.abs(part.influence).max(axis=1) / 2)
            rows.put(some, replace(part, clip=clip, variance=None, covariance=None))
            return part.covariance

        covariances = map_pieces(settle, range(groups.max() + 1))
        return replace(rows, variance=variance), np.concatenate(covariances)

    def _reconsider(self, rows: _Rows, few: float) -> None:
        """A rare large code looks like outliers at first, so samples with many try again from least squares."""
        doubtful = np.flatnonzero(has_many_outliers(rows.sums, self.model.rejected_share))
        if len(doubtful) > few:
            z, basis = rows.z[doubtful], self.solver.basis
            second = self._from(z, *self._cold(z, self.widest), few)[0]
            is_better = (
                heavy_tailed_cost(z, second.u, basis) < heavy_tailed_cost(z, rows.u[doubtful], basis) - 1
            )
            for name in ("u", "clip", "weights", "influence", "sums"):
                getattr(rows, name)[doubtful[is_better]] = getattr(second, name)[is_better]

    def regressed(self, batch: np.ndarray) -> Coding:
        """Code under the plain prior, with no regimes and no truncation."""
        model, whitened, few = self.model, self.model.whitened, self.unconverged_share * len(batch)
        z = standardise(model, whitened, batch)
        rows, covariances = self._from(z, *self._warm(z, few), few)
        if model.has_normal_codes:
            self._reconsider(rows, few)
        u, clip = rows.u.astype(np.float64), rows.clip.astype(np.float64)
        return Coding(
            model,
            whitened,
            rows.z,
            whitened.origin + u @ whitened.lift,
            u,
            rows.weights,
            rows.influence,
            variance=self.solver.variance if rows.variance is None else rows.variance,
            row_weight=(rows.sums[:, 0] > 0) * (np.float32(self.loss.core) / clip) ** 2,
            loss=rows.sums[:, 2] * clip**2,
            diagonals=rows.covariance,
            own=rows.is_open,
            covariances=covariances,
        )

    def __call__(self, batch: np.ndarray, evidence: Evidence | None = None) -> Coding:
        """Where the batch has only some of the features, `evidence` is that of all of them."""
        coding = evidence.coding(self.model, batch) if evidence else self.regressed(batch)
        coding = coding if self.unconverged_share else refined(coding)
        return coding.truncated() if self.model.prior.nonneg and self.model.has_normal_codes else coding
