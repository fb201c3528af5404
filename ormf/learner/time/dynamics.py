"""What is learned of time: sums over rows that add, and the variances that follow from them.

The series are the whitened codes and then the features' residuals in noise levels. Both are defined when measuring
begins, so that later sums add to earlier ones while the atoms move.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ormf.kernels.kalman import variogram_sums
from ormf.learner.model import Model
from ormf.learner.per_feature import without_cache
from ormf.learner.time.calendar import Calendar
from ormf.learner.time.components import LAGS, Components, find_periods, pooled_variogram
from ormf.learner.time.series import Series

_FAINTEST = 1e-3  # the energy of a direction, in noise levels, below which it is no series
_LEAST_COVERAGE = (
    0.6  # of the features that rows usually have, without which a row's codes are largely their prior
)
_LEAST_SPARE = 0.2  # of a feature's noise that the codes are taken to leave in its residual
_LEAST_OWN = 0.1  # of a code's variogram that is not taken for the features' noise


class Coded(NamedTuple):
    """Rows in order of time with their outliers as gaps, and the codes that each gives by itself."""

    series: Series
    codes: np.ndarray


@dataclass(frozen=True)
class Dynamics:
    origin: np.ndarray
    lift: np.ndarray
    """codes = origin + u @ lift, where u has a column for each series of codes."""
    scales: np.ndarray
    """The features' noise levels."""
    leakage: np.ndarray
    """How much of each feature's noise a row's own estimate of each u has, as (series of codes, features)."""
    step: float
    has_dates: bool
    """Whether the step is in seconds."""
    periods: np.ndarray
    """Of the cycles, in steps."""
    calendar: Calendar
    variogram: np.ndarray
    """The numbers of pairs and the sums of their half squared differences, as (2, lags, series)."""
    n_rows: float = 0.0

    __getstate__ = without_cache

    @classmethod
    def begun(cls, model: Model, windows: Sequence[Coded]) -> Dynamics:
        """Choose the series, the step and the cycles from these windows, and add them."""
        whitened, longest = model.whitened, max(windows, key=lambda each: len(each.series))
        is_kept = whitened.gram.diagonal() > _FAINTEST
        lift, basis, step = whitened.lift[is_kept], whitened.basis[is_kept].astype(float), longest.series.step
        # Series whose changes are uncorrelated as well as their values are as near to independent as any.
        changes = np.vstack(
            [np.diff((each.codes - whitened.origin) @ np.linalg.pinv(lift), axis=0) for each in windows]
        )
        is_full = np.concatenate([_is_covered(model, each.series) for each in windows])
        is_full = np.delete(
            is_full & np.roll(is_full, 1), np.cumsum([0, *(len(each.series) for each in windows)])[:-1]
        )
        turn = np.linalg.eigh(changes[is_full].T @ changes[is_full])[1].T
        leakage = turn @ (basis / (1 + whitened.gram.diagonal()[is_kept, None]))
        n_series, n_lags = (
            len(lift) + len(model.noise),
            max(int(np.searchsorted(LAGS, len(longest.series) / 2)), 1),
        )
        has_dates = bool(np.isfinite(longest.series.clock).all())
        calendar = Calendar.empty(step if has_dates else np.nan, n_series)
        empty = cls(
            whitened.origin,
            turn @ lift,
            model.noise,
            leakage,
            step,
            has_dates,
            np.zeros(0),
            calendar,
            np.zeros((2, n_lags, n_series)),
        )
        found = empty.with_windows(model, windows)
        common = found._centred(found._series(model, longest), longest.series)[:, : len(lift)]
        weights = np.linalg.norm(found.basis(model), axis=1)
        return replace(found, periods=find_periods(common * weights, longest.series.times / step))

    def basis(self, model: Model) -> np.ndarray:
        """Return what each u adds to the features, in noise levels."""
        return np.asarray(self.lift @ model.atoms / self.scales)

    def whiten(self, codes: np.ndarray) -> np.ndarray:
        return np.asarray((codes - self.origin) @ np.linalg.pinv(self.lift))

    def _series(self, model: Model, window: Coded) -> np.ndarray:
        u = self.whiten(window.codes)
        residuals = (window.series.values - self.origin @ model.atoms) / self.scales - u @ self.basis(model)
        return np.hstack([np.where(np.isnan(residuals).all(axis=1, keepdims=True), np.nan, u), residuals])

    def _centred(self, values: np.ndarray, series: Series) -> np.ndarray:
        return values - self.calendar.at(series.clock, slice(None))

    def with_windows(self, model: Model, windows: Sequence[Coded], known: int = 0) -> Dynamics:
        """Add more rows. The first `known` of the first window have been added, and serve only as partners."""
        values, firsts = [self._series(model, each) for each in windows], [known] + [0] * (len(windows) - 1)
        found, variogram, lags = self, self.variogram.copy(), LAGS[: self.variogram.shape[1], None]
        for (series, _), each, first in zip(windows, values, firsts, strict=True):
            found = replace(found, calendar=found.calendar.with_rows(each[first:], series.clock[first:]))
        for (series, _), each, first in zip(windows, values, firsts, strict=True):
            steps = series.times / self.step
            partners = np.searchsorted(steps, steps - lags - 0.5)
            partners[(steps[np.minimum(partners, len(steps) - 1)] >= steps - lags + 0.5)] = -1
            partners[:, :first] = -1
            is_covered = _is_covered(model, series)[:, None]
            variogram += variogram_sums(np.where(is_covered, found._centred(each, series), np.nan), partners)
        return replace(found, variogram=variogram, n_rows=self.n_rows + sum(map(len, values)) - known)

    def __mul__(self, factor: float) -> Dynamics:
        """Count each row `factor` times."""
        return replace(
            self,
            calendar=self.calendar * factor,
            variogram=self.variogram * factor,
            n_rows=self.n_rows * factor,
        )

    @property
    def components(self) -> Components:
        return Components(self.periods)

    @cached_property
    def _own_variogram(self) -> np.ndarray:
        pairs, sums = self.variogram[..., len(self.lift) :]
        leverage = np.sum(
            self.leakage * (np.linalg.pinv(self.leakage @ self.leakage.T, hermitian=True) @ self.leakage),
            axis=0,
        )
        return np.asarray(pooled_variogram(pairs, sums) / np.maximum(1 - leverage, _LEAST_SPARE))

    @cached_property
    def own_variances(self) -> np.ndarray:
        """Of the components of each feature's own course, as (1 + components, features)."""
        pairs = self.variogram[0, :, len(self.lift) :]
        return self.components.fitted(pairs + 1, self._own_variogram)

    @cached_property
    def code_variances(self) -> np.ndarray:
        """The same of each u."""
        pairs, sums = self.variogram[..., : len(self.lift)]
        measured = (sums + 1e-9) / np.maximum(pairs, 1e-9) * (pairs > 0) + (pairs == 0)
        variogram = np.maximum(measured - self._own_variogram @ self.leakage.T**2, _LEAST_OWN * measured)
        return self.components.fitted(pairs + 1e-3, variogram)

    def shares(self, model: Model) -> np.ndarray:
        """Return the shares of a feature's variance that follow the day, the week, a memory, and each cycle."""
        rank, weights = len(self.lift), self.basis(model) ** 2
        variances = np.hstack([self.code_variances, self.own_variances])
        first_cycle = len(variances) - len(self.periods)
        parts = np.vstack(
            [
                self.calendar.variances,
                variances[1:first_cycle].sum(axis=0),
                variances[first_cycle:],
                variances[0],
            ]
        )
        parts = (parts[:, :rank] @ weights + parts[:, rank:])[:, model.known]
        return np.asarray(np.mean(parts[:-1] / parts.sum(axis=0), axis=1))


def _is_covered(model: Model, series: Series) -> np.ndarray:
    coverage = np.count_nonzero(series.values == series.values, axis=1) / max(model.known.sum(), 1)
    return np.asarray(
        coverage > _LEAST_COVERAGE * np.median(coverage[coverage > 0]) if coverage.any() else coverage > 0
    )
