"""Noise levels of features, and the least that they may be."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

_MAD_TO_SIGMA = 1.4826
_INLIER_LIMIT = 3.0
_VARIANCE_WITHIN_LIMIT = 0.9733  # of a standard normal variable cut at ±3
COMMON_SHARE = 0.25
"""Values that make up this much of one feature are part of its nature, unless all features have as many."""


def row_quantiles(values: np.ndarray, share: float) -> np.ndarray:
    """They leave NaN out, and are zero for an empty row. Many times faster than `np.nanquantile`."""
    ordered = np.sort(values, axis=1)
    count = values.shape[1] - np.count_nonzero(np.isnan(ordered), axis=1)
    rows, place = np.arange(len(values)), share * np.maximum(count - 1, 0)
    lower, upper = (ordered[rows, whole(place).astype(int)] for whole in (np.floor, np.ceil))
    return np.where(count > 0, lower / 2 + upper / 2, 0)


def row_medians(values: np.ndarray) -> np.ndarray:
    return row_quantiles(values, 0.5)


def row_noise(residual: np.ndarray) -> np.ndarray:
    """The standard deviation of each row's inliers, starting from the median so that outliers cannot raise it."""
    size = np.abs(residual)
    first = np.maximum(_MAD_TO_SIGMA * row_medians(size), np.finfo(np.float32).tiny)
    with np.errstate(over="ignore"):
        z = size / first[:, None]
    inside = z < _INLIER_LIMIT
    z = np.where(inside, z, 0)
    variance = np.vecdot(z, z) / np.maximum(np.count_nonzero(inside, axis=1), 1)
    return first * np.sqrt(variance / _VARIANCE_WITHIN_LIMIT)


@dataclass(frozen=True)
class NoiseRules:
    """What the data as a whole says about the noise of any one feature."""

    least: float
    """The noise that rounding alone gives, or a minute share of the data's size."""
    counts: bool = False
    """Each feature mostly repeats one value, and the rest is noisy: even a rare value may be no outlier."""

    @classmethod
    def of(cls, sample: np.ndarray) -> NoiseRules:
        some = sample.ravel()[:: 1 + sample.size // 100_000 * 2]
        some = some[np.isfinite(some) & (some != 0)].astype(np.float64)
        if not len(some):
            return cls(1e-12)
        least, levels = 1e-12 * float(np.median(np.abs(some))), np.unique(some)
        if len(levels) > 2:
            gaps = np.diff(levels)
            step = float(gaps.min())
            on_grid = np.mean(np.abs(gaps / step - np.round(gaps / step)) < 0.02) > 0.95
            # A few widely spaced values are a drawing, not a measurement that was rounded.
            if on_grid and 16 * step <= np.abs(levels).max() <= 2**17 * step:
                least = step / np.sqrt(12)
        return cls(max(float(least), 1e-36))


class Floors:
    """The least noise that each row of `columns` may be given.

    Where a feature mostly repeats one value, as rainfall, counts and flags do, a median finds no noise at
    all and would call every other value an outlier. Its noise is then judged by those other values.
    """

    def __init__(self, columns: np.ndarray, rules: NoiseRules) -> None:
        magnitude = np.abs(columns)
        self.size = row_medians(np.where(magnitude > 0, magnitude, np.nan))
        """The typical size of each feature's non-zero values."""
        self.centre = row_medians(columns)
        # float32 rebuilds a value to about 1e-7 of its size; the margin is for codes that are sums of many.
        self._plain = np.maximum(4e-6 * self.size, rules.least)
        differs = np.abs(columns - self.centre[:, None]) > 0
        observed = np.count_nonzero(magnitude >= 0, axis=1)
        share, enough = np.count_nonzero(differs, axis=1) / np.maximum(observed, 1), observed >= 20
        self._tied = np.flatnonzero(enough & (share > (0 if rules.counts else COMMON_SHARE)) & (share < 0.6))
        self._others, self._share = (
            np.where(differs[self._tied], columns[self._tied], np.nan),
            share[self._tied],
        )

        # Counts have a long tail on one side, which limits set by their standard deviation would cut off.
        self._power = 0.25 if rules.counts else 0.5

    def given(self, fit: tuple[np.ndarray, np.ndarray] | None = None) -> np.ndarray:
        """The floors under a fit (codes, atoms), or before there is one."""
        fitted = self.centre[self._tied, None] if fit is None else fit[1][:, self._tied].T @ fit[0].T
        floor = self._plain.copy()
        spread = row_medians(np.abs(self._others - fitted)) * self._share**self._power
        floor[self._tied] = np.maximum(floor[self._tied], spread)
        return floor
