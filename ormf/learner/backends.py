"""Where a minibatch is computed on. A back end takes and returns arrays in the host's memory."""

from __future__ import annotations

from functools import cached_property, reduce
from operator import add
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from ormf.batches import stacked
from ormf.kernels import splitting, sweeps
from ormf.kernels.energy import per_entry
from ormf.kernels.threads import by_rows, map_pieces
from ormf.kernels.tiles import padded
from ormf.learner.coder import Coder
from ormf.learner.coding import nonneg_codes, row_weights
from ormf.learner.evidence import Evidence, common_basis
from ormf.learner.model import Model
from ormf.learner.scoring import Scales, code_energy
from ormf.learner.sizes import MINIBATCH_ENTRIES, row_blocks
from ormf.learner.solvers import floats
from ormf.learner.summaries import Summaries, from_sums, summarise
from ormf.recycling import Recycler


class Split(NamedTuple):
    codes: np.ndarray
    """(samples, rank)"""
    outliers: np.ndarray
    """(samples, features), in the input's units."""
    energies: np.ndarray
    """The three of `scoring`, as (samples, 3)."""
    sums: np.ndarray
    """Those of `reference.split`, as (samples, 8)."""
    variance: np.ndarray | None
    """The variance of the fit at each entry, in noise levels. None if there is no gap."""


class Backend(Protocol):
    """It is bound to one model, and any thread may call it. `evidence` is as for `Coder`."""

    batch_factor: ClassVar[int]
    """How many times larger than usual it wants the minibatches of a large input."""
    count_coder: ClassVar[Any]
    """Its own kind of `counts.em.CountCoder`, or None."""

    def __init__(self, model: Model, unconverged_share: float = 0.0) -> None: ...

    def digest(self, batch: np.ndarray, evidence: Evidence | None = None) -> tuple[Summaries, np.ndarray]:
        """Return the batch's summaries, and each sample's loss."""

    def codes(self, batch: np.ndarray) -> np.ndarray: ...

    def encode(self, batch: np.ndarray, scales: Scales, evidence: Evidence | None = None) -> Split: ...


class Cpu:
    """The compiled kernels, which keep nothing of a sample but what is asked for.

    The samples that they cannot settle go to the coder's other solvers, in blocks that stay in the cache."""

    batch_factor: ClassVar[int] = 1
    count_coder: ClassVar[Any] = None

    def __init__(self, model: Model, unconverged_share: float = 0.0) -> None:
        self.model, self.coder = model, Coder(model, unconverged_share)
        self._recycler = Recycler()

    def digest(self, batch: np.ndarray, evidence: Evidence | None = None) -> tuple[Summaries, np.ndarray]:
        model, blocks = self.model, row_blocks(batch.shape)
        if evidence or not model.has_normal_codes or model.prior.nonneg:

            def digest(rows: slice) -> tuple[Summaries, np.ndarray]:
                coding = self.coder(batch[rows], evidence and evidence[rows])
                return summarise(coding), coding.loss

            summaries, losses = zip(*map_pieces(digest, blocks), strict=True)
            return reduce(add, summaries), np.concatenate(losses)
        *by_sample, totals, others = zip(
            *map_pieces(lambda rows: self._digest(batch[rows]), blocks), strict=True
        )
        u, covariance, row_weight, loss = map(stacked, by_sample)
        whitened, totals = model.whitened, reduce(add, totals)
        lift = np.vstack([whitened.origin, whitened.lift]) / np.linalg.norm(model.root, axis=0)
        products, covariance = floats(lift.T) @ totals[4:], np.diag(row_weight @ covariance)
        swept = from_sums(model, whitened, u, row_weight, covariance, products, totals[:4])
        return reduce(add, filter(None, others), swept), loss

    def _digest(self, block: np.ndarray) -> tuple[Any, ...]:
        """Return u, its variances, the weights, the losses and the totals; and the summaries of the other samples."""
        swept, few = self.coder.swept(block, sweeps.SUMS), self.coder.unconverged_share * len(block)
        row_weight, loss = row_weights(self.model, swept.sums, swept.clip)
        counts, others = np.bincount(swept.ending, minlength=4), None
        waits = max(counts[sweeps.DOUBTFUL], counts[sweeps.UNSETTLED]) > few
        if waits or counts[sweeps.LACKING]:
            is_left = swept.ending > (sweeps.SETTLED if waits else sweeps.UNSETTLED)
            coding = self.coder.regressed(block[is_left], few)
            row_weight[is_left], loss[is_left], others = 0, coding.loss, summarise(coding)
        totals = swept.totals[0] if waits else swept.totals[0] + swept.totals[1]
        return swept.u, swept.covariance, row_weight, loss, totals, others

    def _code(
        self, block: np.ndarray, evidence: Evidence | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return u, the codes, and the variance of the fit, which may be one row for all."""
        model, whitened, variance = self.model, self.model.whitened, self.coder.solver.variance
        if evidence or not model.has_normal_codes:
            (u, codes), left = np.empty((2, len(block), model.rank)), np.arange(len(block))
        else:
            u, _, _, sums, ending = by_rows(
                lambda rows: self.coder.swept(block[rows], sweeps.CODES)[:5], len(block), 4 * block.size
            )
            may_have_regime = sums[:, 0] < self.coder.n_known if len(model.regimes) else False
            u, left = (
                u.astype(np.float64),
                np.flatnonzero((ending != sweeps.SETTLED) | may_have_regime),
            )
            codes = whitened.origin + u @ whitened.lift
            if model.prior.nonneg:
                codes[left] = 0
                u, codes = nonneg_codes(whitened, codes, np.zeros(len(u), bool), u[:0])
        if not len(left):
            return u, codes, variance

        def code(piece: slice) -> tuple[np.ndarray, np.ndarray]:
            rows = left[piece]
            coding = self.coder(block[rows], evidence and evidence[rows])
            u[rows], codes[rows] = coding.u, coding.codes
            return rows, coding.variance

        found = map_pieces(code, row_blocks((len(left), block.shape[1])))
        if any(each is not variance for _, each in found):
            variance = np.repeat(variance, len(block), axis=0)
            for rows, each in found:
                variance[rows] = each
        return u, codes, variance

    def codes(self, batch: np.ndarray) -> np.ndarray:
        blocks = row_blocks(batch.shape, MINIBATCH_ENTRIES)
        return np.asarray(stacked(map_pieces(lambda rows: self._code(batch[rows], None)[1], blocks)))

    def encode(self, batch: np.ndarray, scales: Scales, evidence: Evidence | None = None) -> Split:
        model, blocks = self.model, row_blocks(batch.shape, MINIBATCH_ENTRIES)
        # Only the memory of a minibatch is worth keeping for the next.
        outliers = (self._recycler.empty if len(blocks) == 1 else np.empty)(batch.shape, np.float32)

        def encode(rows: slice) -> tuple[np.ndarray, ...]:
            (values, *scaling), given = self.coder.scaling.arguments(batch[rows]), evidence and evidence[rows]
            u, codes, variance = self._code(values, given)
            basis = padded(floats(common_basis(model))) if evidence else self._basis
            fixed, out, has_positions = (basis, scales.padded), outliers[rows], len(scales.typical) > 0
            sums, found, positions = by_rows(
                lambda some: splitting.split(
                    values[some], *scaling, floats(u[some]), *fixed, out[some], has_positions
                ),
                len(values),
                4 * values.size,
            )
            found = per_entry(found, code_energy(model, u, sums[:, 0], given), positions, scales.typical)
            return codes, found, sums, variance

        return self._joined(outliers, map_pieces(encode, blocks))

    @cached_property
    def _basis(self) -> np.ndarray:
        return np.asarray(padded(self.coder.solver.basis))

    def _joined(self, outliers: np.ndarray, pieces: list[tuple[np.ndarray, ...]]) -> Split:
        *parts, variances = zip(*pieces, strict=True)
        codes, found, sums = map(stacked, parts)
        if sums[:, 0].sum() >= len(codes) * self.model.known.sum():
            return Split(codes, outliers, found, sums, None)
        shapes = ((len(each), outliers.shape[1]) for each in parts[0])
        return Split(codes, outliers, found, sums, stacked(list(map(np.broadcast_to, variances, shapes))))
