"""Counts under a dictionary that is frozen. Atoms sum to 1, so a code is the counts that came from its atom."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array, issparse

from ormf.batches import compressed, dense, only_counts, sparse_blocks, with_values
from ormf.kernels.reference import Array
from ormf.kernels.threads import map_pieces
from ormf.learner.counts.em import CountCoder, CountCoding
from ormf.learner.counts.model import CountModel
from ormf.learner.encoding import Encoder, Encoding
from ormf.learner.losses import CUTOFF
from ormf.totals import Totals

_NEGLIGIBLE = 0.01  # deviance that a sample loses, in all


@dataclass(frozen=True)
class CountEncoder(Encoder):
    model: CountModel

    @cached_property
    def _counter(self) -> CountCoder:
        return CountCoder(self.model)

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.asarray(self._counter.atoms.sum(axis=1))

    @property
    def noise(self) -> np.ndarray:
        """At each feature's mean."""
        model = self.model
        levels = np.sqrt(model.dispersion * (model.mean @ self._counter.atoms + _NEGLIGIBLE * model.unit))
        return np.where(model.known, levels, np.nan).astype(np.float32)

    def _is_close_to(self, later: Self) -> bool:
        new = later.model
        apart = (np.sqrt(self.dictionary) - np.sqrt(later.dictionary))[: new.rank] ** 2 @ (1 / new.dispersion)
        return bool(4 * (new.mean * new.atoms.sum(axis=1)) @ apart < _NEGLIGIBLE)

    def _depths(self, coding: CountCoding, is_burst: np.ndarray) -> np.ndarray:
        """What to multiply each sample's codes by, so that its fit has its total, less its bursts.

        Unless it is far off, a total is drawn to the mean as far as totals differ only by chance."""
        model, unit, is_gap = self.model, self._counter.unit, np.isnan(coding.counts.data) | is_burst
        whole = coding.codes @ self.lengths + 1e-30
        fitted = np.maximum(whole - coding.by_sample(coding.rates * is_gap), 1e-4 * whole)
        total = coding.by_sample(np.where(is_gap, 0, coding.counts.data))
        if unit == 1 and model.concentration == np.inf:  # scaling may have evened the totals out already
            mean, variance = model.mean @ self.lengths, self.lengths @ model.covariance @ self.lengths
            expected, pull = mean * fitted / whole, mean / max(variance, mean, 1e-300)
            apart = 2 * (np.sqrt(total) - np.sqrt(expected)) / CUTOFF
            total += (expected - total) * (total > 0) * pull / (1 + apart**8)
        return np.asarray(total / fitted)

    def _encode(self, values: csr_array) -> Encoding:
        coder, known = self._counter, self.model.known
        coding, given = coder(only_counts(values)), values.data.astype(np.float64)
        is_seen = np.isfinite(given) & known[values.indices]
        is_outlier = is_seen & ((coding.kept < coding.counts.data) | (given < 0))
        factors = self._depths(coding, is_outlier) * coding.units
        codes, fit = (
            coding.codes * factors[:, None],
            coding.rates * np.repeat(factors, np.diff(values.indptr)),
        )
        outliers = with_values(values, np.where(is_outlier, given - fit, 0).astype(np.float32)).copy()
        outliers.eliminate_zeros()
        # The sums over all entries as if they were zeros, put right at those that are stored.
        means, regular = self.model.mean @ self.model.atoms, is_seen & ~is_outlier
        gram, mean = self._gram, means[values.indices]
        totals = Totals(
            observed=len(codes) * known.sum() - np.sum(~is_seen & known[values.indices]),
            outliers=outliers.nnz,
            infinite=np.isinf(given).sum(),
            residual=np.vdot(codes @ gram, codes) - fit @ fit + np.sum((given - fit)[regular] ** 2),
            variation=len(codes) * means @ means - mean @ mean + np.sum((given - mean)[regular] ** 2),
            outlier_mass=np.abs(outliers.data).sum(dtype=np.float64),
            mass=np.abs(given[is_seen]).sum(),
        )
        return Encoding(
            self.stored(codes),
            outliers,
            np.sqrt(coder.losses(coding)).astype(np.float32),
            totals,
            np.zeros(len(codes), np.float32),
        )

    @cached_property
    def _gram(self) -> np.ndarray:
        return self.model.atoms @ self.model.atoms.T

    def _blocks(self, batch: Array) -> list[Encoding]:
        values = compressed(batch)
        return map_pieces(lambda rows: self._encode(values[rows]), sparse_blocks(values))

    def codes(self, batch: Array) -> np.ndarray:
        return np.vstack([each.codes for each in self._blocks(batch)])

    def __call__(self, batch: Array) -> Encoding:
        encoding = Encoding.stacked(self._blocks(batch))
        return encoding if issparse(batch) else replace(encoding, outliers=dense(encoding.outliers))
