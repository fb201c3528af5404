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
from ormf.kernels.tiles import padded
from ormf.learner.coding import Coding, Scaling, row_weights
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
        self.scaling = Scaling(model, model.whitened)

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

    @cached_property
    def terms(self) -> sweeps.Terms:
        model, solver = self.model, self.solver
        assert isinstance(solver, OwnGram)
        basis, variance, atom_covariance = map(
            padded, (solver.basis, solver.variance, solver.atom_covariance)
        )
        return sweeps.Terms(
            basis,
            variance,
            solver.gains,
            np.hstack(atom_covariance),
            solver.bias,
            solver.tolerance,
            solver.sweeps,
            solver.has_leverage,
            self.first,
            float(self.loss.tail),
            self.limits,
            self.n_known,
            MOSTLY * self.n_known,
            float(model.rejected_share),
        )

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

    def _start(
        self, terms: sweeps.Terms, coarse: tuple[Coder, np.ndarray, np.ndarray] | None
    ) -> tuple[Any, ...]:
        coder, some, turn = coarse or (self, np.zeros(0, np.int64), np.zeros((0, 0), np.float32))
        return (tuple(coder.terms), tuple(terms)), some, turn

    @cached_property
    def _usual_start(self) -> tuple[Any, ...]:
        return self._start(self.terms, self._coarse)

    def swept(self, batch: np.ndarray, kept: int, is_wide: bool = False) -> sweeps.Swept:
        """Settle the samples that can share one Gram matrix. If `is_wide`, they start from least squares."""
        start = (
            self._start(self.terms._replace(first_clip=self.widest), None) if is_wide else self._usual_start
        )
        return sweeps.Swept._make(sweeps.settle(*self.scaling.arguments(batch), *start, kept))

    def _first_pass(self, batch: np.ndarray, few: float, is_wide: bool) -> _Rows:
        """Leave open the samples that need a Gram matrix of their own."""
        if isinstance(self.solver, Lasso):
            z, count = self.scaling(batch), len(batch)
            u, clip = np.zeros((count, self.model.rank), np.float32), np.full(count, self.first, np.float32)
            return replace(
                self._settle(_Rows(z, u, clip, np.zeros_like(z)), few), is_open=np.zeros(count, bool)
            )
        u, covariance, clip, sums, ending, (z, influence, weights), _ = self.swept(
            batch, sweeps.ENTRIES, is_wide
        )
        is_late = ending == sweeps.UNSETTLED
        is_open = (ending == sweeps.LACKING) | (is_late & (np.count_nonzero(is_late) > few))
        return _Rows(z, u, clip, weights, None, influence, sums, covariance, is_open)

    def _from(self, batch: np.ndarray, few: float, is_wide: bool = False) -> tuple[_Rows, np.ndarray]:
        """Return the settled samples, and the packed covariances of those that had a Gram matrix of their own."""
        rank, rows = self.model.rank, self._first_pass(batch, few, is_wide)
        if not (own := rows.is_open).any():
            return rows, np.zeros((0, rank * (rank + 1) // 2), np.float32)
        groups = np.where(own, (np.cumsum(own) - 1) // max(PAIR_ENTRIES // rank**2 // 64 * 64, 16), -1)
        variance = self.solver.variance + np.zeros_like(rows.z)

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

    def _reconsider(self, batch: np.ndarray, rows: _Rows, few: float) -> None:
        """A rare large code looks like outliers at first, so samples with many try again from least squares."""
        doubtful = np.flatnonzero(
            has_many_outliers(rows.sums[:, 0], rows.sums[:, 1], self.model.rejected_share)
        )
        if len(doubtful) > few:
            z, basis = rows.z[doubtful], self.solver.basis
            second = self._from(batch[doubtful], few, is_wide=True)[0]
            is_better = (
                heavy_tailed_cost(z, second.u, basis) < heavy_tailed_cost(z, rows.u[doubtful], basis) - 1
            )
            for name in ("u", "clip", "weights", "influence", "sums"):
                getattr(rows, name)[doubtful[is_better]] = getattr(second, name)[is_better]

    def regressed(self, batch: np.ndarray, few: float | None = None) -> Coding:
        """Code under the plain prior, with no regimes and no truncation. A `few` samples may stay unsettled."""
        model, whitened = self.model, self.model.whitened
        few = self.unconverged_share * len(batch) if few is None else few
        rows, covariances = self._from(batch, few)
        if model.has_normal_codes:
            self._reconsider(batch, rows, few)
        u, (row_weight, loss) = rows.u.astype(np.float64), row_weights(model, rows.sums, rows.clip)
        return Coding(
            model,
            whitened,
            rows.z,
            whitened.origin + u @ whitened.lift,
            u,
            rows.weights,
            rows.influence,
            variance=self.solver.variance if rows.variance is None else rows.variance,
            row_weight=row_weight,
            loss=loss,
            diagonals=rows.covariance,
            own=rows.is_open,
            covariances=covariances,
        )

    def __call__(self, batch: np.ndarray, evidence: Evidence | None = None) -> Coding:
        """Where the batch has only some of the features, `evidence` is that of all of them."""
        coding = evidence.coding(self.model, batch) if evidence else self.regressed(batch)
        coding = coding if self.unconverged_share else refined(coding)
        return coding.truncated() if self.model.prior.nonneg and self.model.has_normal_codes else coding
