"""Step 1: the codes of a minibatch, and the weight of each entry, under a fixed model.

Each sample is a robust regression. Its clip starts as wide as samples usually are from the centre, and each
sweep narrows it to half of the largest residual that still has influence. So nothing is taken for an outlier
merely because it is not fitted yet.
"""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from ormf.kernels import fused, sweeps
from ormf.kernels.reference import LARGEST, Array, unpack
from ormf.kernels.threads import map_pieces
from ormf.learner.model import Frame, Model
from ormf.learner.regimes import refined
from ormf.learner.solvers import MOSTLY, PAIR_ENTRIES, Shared, Solver

HASTE = 0.02
"""The share of the samples that learning does not wait for."""
_ALL = slice(None)
_FIRST_CLIP = 1.5  # usual distances from the centre
_COARSE = 16  # features for each atom


@dataclass
class _Rows:
    """Arrays on the device, with a sample in each row."""

    z: Array
    u: Array
    clip: Array
    weights: Array
    variance: Array = None
    influence: Array = None
    sums: Array = None
    covariance: Array = None
    is_open: Array = None
    """Left for the next solver."""

    def take(self, rows: Array) -> _Rows:
        variance = None if self.variance is None else self.variance[rows]
        return _Rows(self.z[rows], self.u[rows], self.clip[rows], self.weights[rows], variance)

    def put(self, rows: Array, part: _Rows) -> None:
        for each in fields(self)[1:] if part is not self else ():
            if (values := getattr(part, each.name)) is not None:
                getattr(self, each.name)[rows] = values


@dataclass(frozen=True)
class Coding:
    model: Model
    frame: Frame
    z: Array
    """The minibatch, in noise levels from the centre."""
    codes: np.ndarray
    u: np.ndarray
    """The codes in the frame."""
    weights: Array
    influence: Array
    """Each residual times its weight."""
    variance: Array
    """Of the fit at each entry, or one row for all samples."""
    trust: np.ndarray
    """1 / row scale²: less than 1 for a sample that fits badly as a whole, and 0 for an empty one."""
    loss: np.ndarray
    """Each sample's sum of squared residuals, cut off at the core."""
    diagonals: np.ndarray
    """The variances of u, for the samples that shared a Gram matrix."""
    own: np.ndarray
    """Which samples did not."""
    covariances: np.ndarray
    """Theirs, packed."""

    def covariance_sum(self, trust: np.ndarray) -> np.ndarray:
        """The sum of the samples' covariances of u."""
        own = (trust[self.own].astype(np.float32) @ self.covariances)[None]
        return np.diag((trust * ~self.own) @ self.diagonals) + unpack(own)[0]

    def covariance_matrices(self, rows: slice | np.ndarray = _ALL) -> np.ndarray:
        matrices, own = (
            self.diagonals[rows, :, None] * np.eye(self.u.shape[1], dtype=np.float32),
            self.own[rows],
        )
        matrices[own] = unpack(self.covariances[(np.cumsum(self.own) - 1)[rows][own]])
        return matrices

    def fit(self, spare: np.ndarray | None = None) -> Array:
        """On the CPU, it is made in the memory of `spare`."""
        device = self.model.method.device
        u, basis = device.floats(self.u), device.floats(self.frame.basis)
        return np.matmul(u, basis, out=spare) if isinstance(u, np.ndarray) else u @ basis

    def with_codes(self, u: np.ndarray, codes: np.ndarray) -> Coding:
        """The same weights for other codes."""
        moved, xp = replace(self, u=u, codes=codes), self.model.method.device.xp
        return replace(
            moved, influence=xp.where(self.weights > 0, self.weights * (self.z - moved.fit()), 0.0)
        )

    def carried_to(self, model: Model, batch: np.ndarray) -> Coding:
        """The same codes for other features of these samples, which had no say in them."""
        frame, noise_model = Frame.along(model, self.frame.origin, self.frame.lift), model.method.noise_model
        z, variance = standardise(model, frame, batch), np.zeros((1, batch.shape[1]), np.float32)
        clip = (noise_model.core / np.sqrt(np.maximum(self.trust, 1e-30))).astype(np.float32)
        fit, weigh = self.u.astype(np.float32) @ frame.basis, model.method.device.kernels.weigh
        influence, weights, _ = weigh(z, fit, np.zeros_like(z), variance, clip, noise_model.tail)
        return replace(
            self, model=model, frame=frame, z=z, weights=weights, influence=influence, variance=variance
        )


def standardise(model: Model, frame: Frame, batch: Array) -> Array:
    device = model.method.device
    z = device.kernels.standardise(device.put(batch), device.put(frame.centre), device.put(model.noise))
    return z if model.known.all() else device.xp.where(device.put(model.known), z, np.nan)


def code(model: Model, batch: Array, haste: float = 0.0) -> Coding:
    return Coder(model, haste)(batch)


class Coder:
    """`code` for many batches. It is safe to call from several threads.

    `haste` is the share of the samples that need not be waited for. They are left with a wide clip and so with
    little trust, which suits learning.
    """

    def __init__(self, model: Model, haste: float = 0.0) -> None:
        self.model, self.device, self.noise_model = model, model.method.device, model.method.noise_model
        self.solver, self.fallback = model.method.constraint.solvers(model)
        self.haste, self.n_known, squares = haste, max(int(model.known.sum()), 1), model.frame.spread**2
        core, support = float(self.noise_model.core), float(squares.sum() ** 2 / (squares @ squares))
        usual = _FIRST_CLIP * np.sqrt(squares.sum() / support) if self.fallback else LARGEST
        self.first, self.widest = (float(min(max(each, core), LARGEST)) for each in (usual, 1e3 * usual))
        # Residuals of a fit with few spare features understate the noise (Maronna and Yohai, 2010).
        spare = max(1 - float(self.device.get(self.solver.variance).sum()) / self.n_known, 0.5)
        self.limits = core, self.widest, self.noise_model.breakdown * spare, support

    def _sweep(self, solver: Solver, rows: _Rows, is_done: Array) -> tuple[Array, Array, Array]:
        """Weigh the entries. Returns the samples that are now done, and the next codes and clips of the rest."""
        kernels, variance = self.device.kernels, solver.variance if rows.variance is None else rows.variance
        rows.influence, rows.weights, rows.sums = kernels.weigh(
            rows.z, rows.u @ solver.basis, rows.weights, variance, rows.clip, self.noise_model.tail
        )
        move = solver.move(rows.u, rows.influence, rows.weights, rows.sums[:, 1:2] / self.n_known)
        rows.covariance, rows.variance = move.covariance, move.variance
        clip, is_settled = kernels.narrow(rows.clip, rows.sums, move.energy, move.is_small, self.limits)
        if solver is self.solver and self.fallback:
            lacks = (rows.sums[:, 0] < MOSTLY * self.n_known) | (rows.sums[:, 4] > 0)
            rows.is_open = self.device.xp.where(is_done, rows.is_open, lacks | ~is_settled)
            is_settled = is_settled | lacks
        return is_done | is_settled, rows.u + move.step, clip

    def _settle(self, solver: Solver, whole: _Rows, few: float) -> _Rows:
        """Sweeps until no more than a `few` samples are open. Those that are done drop out on the way."""
        xp, rows, count = self.device.xp, whole, whole.z.shape[0]
        is_done = rows.is_open = xp.zeros(count, dtype=xp.bool)
        is_active = ~is_done
        for sweep in range(1, solver.sweeps + 1):
            is_done, u, clip = self._sweep(solver, rows, is_done)
            n_open = is_done.shape[0] - int(xp.count_nonzero(is_done))
            if n_open <= few and sweep > (count <= few):
                rows.is_open = rows.is_open & is_done
                break
            if sweep == solver.sweeps:
                break
            rows.u, rows.clip = xp.where(is_done[:, None], rows.u, u), xp.where(is_done, rows.clip, clip)
            # Further sweeps would move a settled sample's weights, so its code would depend on the others.
            if n_open < is_done.shape[0] / (2 if few else 1):
                whole.put(is_active, rows)
                is_active[xp.asarray(is_active, copy=True)], rows = ~is_done, rows.take(~is_done)
                is_done = rows.is_open = xp.zeros(n_open, dtype=xp.bool)
        whole.put(is_active, rows)
        return whole

    def _cold(self, z: Array, clip: float) -> tuple[Array, Array]:
        count, floats = z.shape[0], self.device.floats
        return floats(np.zeros((count, self.model.rank))), floats(np.full(count, clip))

    @cached_property
    def _coarse(self) -> tuple[Coder, Array, Array] | None:
        """A coder for a few features, drawn by their leverage; those features; and the map from its u to ours.

        It narrows the clip for a fraction of the cost, if it predicts every feature to within half of its noise."""
        model, count = self.model, _COARSE * (self.model.rank + 4)
        if not self.fallback or self.n_known < 4 * count or self.first < 4 * self.noise_model.core:
            return None
        leverage = np.cumsum(self.device.get(self.solver.variance)[0], dtype=np.float64)
        some = np.unique(np.searchsorted(leverage, (np.arange(count) + 0.5) * leverage[-1] / count))
        coder, basis = Coder(model.select(some)), model.frame.basis
        turn = (coder.model.frame.basis @ np.linalg.pinv(basis[:, some].astype(np.float64))).astype(
            np.float32
        )
        variance = 1 / (1 + coder.model.frame.gram.diagonal()) @ (turn @ basis) ** 2
        return (coder, self.device.put(some), self.device.floats(turn)) if variance.max() < 0.25 else None

    def _warm(self, z: Array, few: float) -> tuple[Array, Array]:
        u, clip = self._cold(z, self.first)
        if not self._coarse:
            return u, clip
        xp, (coder, some, turn) = self.device.xp, self._coarse
        part = xp.take(z, some, axis=1)
        rough = coder._by_solver(part, *coder._cold(part, coder.first), few)
        return xp.where(rough.is_open[:, None], u, rough.u @ turn), xp.where(rough.is_open, clip, rough.clip)

    def _by_solver(self, z: Array, u: Array, clip: Array, few: float) -> _Rows:
        solver, tail = self.solver, self.noise_model.tail
        if not (isinstance(solver, Shared) and self.device.kernels is fused):
            return self._settle(solver, _Rows(z, u, clip, self.device.xp.zeros_like(z)), few)
        weights, influence, sums, covariance, is_done, lacks = sweeps.settle(
            z, u, clip, solver.terms, tail, self.limits, self.n_known, MOSTLY
        )
        is_open = lacks | (~is_done & (np.count_nonzero(~is_done) > few))
        return _Rows(z, u, clip, weights, None, influence, sums, covariance, is_open)

    def _from(self, z: Array, u: Array, clip: Array, few: float) -> tuple[_Rows, np.ndarray]:
        """The settled samples, and the packed covariances of those that needed the fallback."""
        xp, rank, rows, fallback = (
            self.device.xp,
            self.model.rank,
            self._by_solver(z, u, clip, few),
            self.fallback,
        )
        own = self.device.get(rows.is_open)
        if not (fallback and own.any()):
            return rows, np.zeros((0, rank * (rank + 1) // 2), np.float32)
        groups = np.where(own, (np.cumsum(own) - 1) // max(PAIR_ENTRIES // rank**2 // 64 * 64, 16), -1)
        variance = self.solver.variance + xp.zeros_like(z)

        def settle(group: int) -> np.ndarray:
            some = self.device.put(groups == group)
            part = self._settle(fallback, rows.take(some), few)
            variance[some] = part.variance
            # A sample that was cut short may have just taken back entries that it does not fit yet.
            clip = xp.maximum(part.clip, xp.max(xp.abs(part.influence), axis=1) / 2)
            rows.put(some, replace(part, clip=clip, variance=None, covariance=None, is_open=None))
            return self.device.get(part.covariance)

        covariances = map_pieces(settle, range(groups.max() + 1))
        return replace(rows, variance=variance), np.concatenate(covariances)

    def _cost(self, z: Array, u: Array) -> Array:
        """The negative log probability under heavy tails, which can compare fits of any two scales."""
        xp = self.device.xp
        entries = xp.log1p(xp.where(xp.isnan(z), 0.0, z - u @ self.solver.basis) ** 2 / 4)
        return xp.sum(entries, axis=1) + (2 + self.model.rank / 2) * xp.log1p(xp.vecdot(u, u) / 4)

    def _reconsider(self, rows: _Rows, few: float) -> None:
        """A rare large code looks like outliers at first, so samples with many try again from least squares."""
        xp, observed = self.device.xp, rows.sums[:, 0]
        usual = observed * self.model.rejected
        doubtful = observed - rows.sums[:, 1] > usual + 3 * xp.sqrt(usual) + 0.5
        if int(xp.count_nonzero(doubtful)) > few:
            z, is_better = rows.z[doubtful], xp.zeros_like(doubtful)
            second = self._from(z, *self._cold(z, self.widest), few)[0]
            is_better[doubtful] = chosen = self._cost(z, second.u) < self._cost(z, rows.u[doubtful]) - 1
            for name in ("u", "clip", "weights", "influence", "sums"):
                getattr(rows, name)[is_better] = getattr(second, name)[chosen]

    def __call__(self, batch: Array) -> Coding:
        model, get, few = self.model, self.device.get, self.haste * batch.shape[0]
        z = standardise(model, model.frame, batch)
        rows, covariances = self._from(z, *self._warm(z, few), few)
        if self.fallback:
            self._reconsider(rows, few)
        u, clip, sums = get(rows.u).astype(np.float64), get(rows.clip).astype(np.float64), get(rows.sums)
        coding = Coding(
            model,
            model.frame,
            rows.z,
            model.frame.origin + u @ model.frame.lift,
            u,
            rows.weights,
            rows.influence,
            variance=self.solver.variance if rows.variance is None else rows.variance,
            trust=(sums[:, 0] > 0) * (np.float32(self.noise_model.core) / clip) ** 2,
            loss=sums[:, 2] * clip**2,
            diagonals=get(rows.covariance),
            own=get(rows.is_open),
            covariances=covariances,
        )
        return model.method.constraint.confine_codes(coding if self.haste else refined(coding))
