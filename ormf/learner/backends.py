"""Where a minibatch is computed on. A back end takes and returns arrays in the host's memory."""

from __future__ import annotations

from functools import reduce
from operator import add
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from ormf.kernels import fused
from ormf.kernels.threads import map_pieces
from ormf.learner.coder import Coder
from ormf.learner.coding import Coding
from ormf.learner.evidence import Evidence
from ormf.learner.model import Model
from ormf.learner.scoring import Scales, energies
from ormf.learner.sizes import row_blocks
from ormf.learner.summaries import Summaries, summarise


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

    def __init__(self, model: Model, unconverged_share: float = 0.0) -> None: ...

    def digest(self, batch: np.ndarray, evidence: Evidence | None = None) -> tuple[Summaries, np.ndarray]:
        """Return the batch's summaries, and each sample's loss."""

    def encode(self, batch: np.ndarray, scales: Scales, evidence: Evidence | None = None) -> Split: ...


class Cpu:
    """The compiled kernels, on blocks of samples that stay in the cache."""

    batch_factor: ClassVar[int] = 1

    def __init__(self, model: Model, unconverged_share: float = 0.0) -> None:
        self.model, self.coder = model, Coder(model, unconverged_share)

    def _coding(self, batch: np.ndarray, evidence: Evidence | None, rows: slice) -> Coding:
        return self.coder(batch[rows], evidence and evidence[rows])

    def digest(self, batch: np.ndarray, evidence: Evidence | None = None) -> tuple[Summaries, np.ndarray]:
        def digest(rows: slice) -> tuple[Summaries, np.ndarray]:
            coding = self._coding(batch, evidence, rows)
            return summarise(coding), coding.loss

        summaries, losses = zip(*map_pieces(digest, row_blocks(batch.shape)), strict=True)
        return reduce(add, summaries), np.concatenate(losses)

    def encode(self, batch: np.ndarray, scales: Scales, evidence: Evidence | None = None) -> Split:
        model, outliers = self.model, np.empty(batch.shape, np.float32)

        def encode(rows: slice) -> tuple[np.ndarray, ...]:
            coding, values = self._coding(batch, evidence, rows), np.ascontiguousarray(batch[rows])
            fit = coding.fit(outliers[rows])
            found = energies(coding, fit, scales, evidence and evidence[rows])
            sums = fused.split(values, coding.z, fit, model.noise, model.whitened.spread, scales.limits)[1]
            return coding.codes, found, sums, np.broadcast_to(coding.variance, fit.shape)

        return self._joined(outliers, map_pieces(encode, row_blocks(batch.shape)))

    def _joined(self, outliers: np.ndarray, pieces: list[tuple[np.ndarray, ...]]) -> Split:
        *parts, variances = zip(*pieces, strict=True)
        codes, found, sums = map(np.concatenate, parts)
        has_gaps = sums[:, 0].sum() < len(codes) * self.model.known.sum()
        return Split(
            codes, outliers, found, sums, np.concatenate(variances, dtype=np.float32) if has_gaps else None
        )
