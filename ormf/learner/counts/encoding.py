"""Counts under a dictionary that is frozen. Atoms sum to 1, so a code is the counts that came from its atom."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array, issparse

from ormf.batches import compressed, dense, with_values
from ormf.kernels.counts import rates_at
from ormf.kernels.reference import Array
from ormf.learner.counts.em import Coded, CountCoder
from ormf.learner.counts.model import CountModel
from ormf.learner.encoding import Encoder, Encoding
from ormf.learner.losses import CUTOFF
from ormf.totals import Totals

_NEGLIGIBLE = 0.01  # deviance that a sample loses, in all


@dataclass(frozen=True)
class CountEncoder(Encoder):
    model: CountModel
    coder_type: type[CountCoder] = CountCoder

    @cached_property
    def _counter(self) -> CountCoder:
        return self.coder_type(self.model)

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

    def _depths(self, codes: np.ndarray, total: np.ndarray, unseen: np.ndarray) -> np.ndarray:
        """What to multiply each sample's codes by, so that its fit, less what is `unseen`, has its `total`.

        Unless it is far off, a total is drawn to the mean as far as totals differ only by chance."""
        model, unit, whole = self.model, self._counter.unit, codes @ self.lengths + 1e-30
        fitted = np.maximum(whole - unseen, 1e-4 * whole)
        if unit == 1 and model.concentration == np.inf:  # scaling may have evened the totals out already
            mean, variance = model.mean @ self.lengths, self.lengths @ model.covariance @ self.lengths
            expected, pull = mean * fitted / whole, mean / max(variance, mean, 1e-300)
            apart = 2 * (np.sqrt(total) - np.sqrt(expected)) / CUTOFF
            total += (expected - total) * (total > 0) * pull / (1 + apart**8)
        return np.asarray(total / fitted)

    def _encode(self, values: csr_array, coding: Coded) -> Encoding:
        coder, known, count = self._counter, self.model.known, values.shape[0]
        is_irregular = ~((values.data >= 0) & (values.data < np.inf) & known[values.indices])
        is_irregular[coding.bursts] = True
        regular = with_values(values, np.where(is_irregular, 0, values.data).astype(np.float64))
        # The other stored entries are gaps and outliers.
        places = np.flatnonzero(is_irregular)
        rows, columns = np.searchsorted(values.indptr, places, "right") - 1, values.indices[places]
        given, rates = (
            values.data[places].astype(np.float64),
            rates_at(rows, columns, coding.codes, coder.atoms),
        )
        total, unseen = regular.sum(axis=1) / coding.units, np.bincount(rows, rates, count)
        factors = self._depths(coding.codes, total, unseen) * coding.units
        codes, fit, is_outlier = (
            coding.codes * factors[:, None],
            rates * factors[rows],
            np.isfinite(given) & known[columns],
        )
        residuals = (given - fit).astype(np.float32)[is_outlier]
        outliers = csr_array((residuals, (rows[is_outlier], columns[is_outlier])), values.shape)
        outliers.eliminate_zeros()
        # The sums over all entries as if they were zeros, put right at those that are stored.
        means, along, squares = (
            self.model.mean @ self.model.atoms,
            regular @ self.model.atoms.T,
            regular.data @ regular.data,
        )
        totals = Totals(
            observed=count * known.sum() - np.sum(~is_outlier & known[columns]),
            outliers=outliers.nnz,
            infinite=np.isinf(given).sum(),
            residual=np.vdot(codes @ self._gram - 2 * along, codes) - fit @ fit + squares,
            variation=count * means @ means
            - 2 * (along @ self.model.mean).sum()
            - means[columns] @ means[columns]
            + squares,
            outlier_mass=np.abs(outliers.data).sum(dtype=np.float64),
            mass=regular.data.sum() + np.abs(given[is_outlier]).sum(),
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
        return self._counter.each_block(compressed(batch), self._encode)

    def codes(self, batch: Array) -> np.ndarray:
        return np.vstack([each.codes for each in self._blocks(batch)])

    def __call__(self, batch: Array) -> Encoding:
        encoding = Encoding.stacked(self._blocks(batch))
        return encoding if issparse(batch) else replace(encoding, outliers=dense(encoding.outliers))
