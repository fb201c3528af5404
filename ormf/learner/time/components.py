"""The stationary components that each series is a sum of, and their variances from its variogram.

Memory is a ladder of Matérn 3/2 processes. A cycle is a sinusoid whose size and phase wander. Both are defined at any
lag, so times may be irregular. Time is counted in steps between rows.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.ndimage import median_filter

from ormf.kernels import kalman
from ormf.kernels.pivoting import solve_nonneg

LAGS = np.unique(np.round(1.25 ** np.arange(36)))
"""Those at which the variogram is measured."""
_MEMORIES = np.array([0.7, 2, 6, 18, 128])
_COHERENCE = 20  # periods over which a cycle keeps its phase
_MOST_CYCLES = 4
_LINE = 15.0  # times the spectrum around it, which chance gives once in 30,000 frequencies
_NUGGET = 0.02  # of the variogram at one step, as the least white noise
_POOLED_PAIRS = 20  # that the shape of all features' variograms counts for in each one's


@dataclass(frozen=True)
class Components:
    periods: np.ndarray
    """Of the cycles."""

    def __len__(self) -> int:
        return len(_MEMORIES) + len(self.periods)

    def moves(self, lags: np.ndarray) -> np.ndarray:
        """Return the transitions over these lags, as `kernels.kalman` takes them."""
        lags, places = np.unique(lags, return_inverse=True)
        spans, angles = lags[:, None] / _MEMORIES, 2 * np.pi * lags[:, None] / self.periods
        decay = np.exp(-np.hstack([spans, lags[:, None] / (_COHERENCE * self.periods)]))
        first, second = np.hstack([1 + spans, np.cos(angles)]), np.hstack([1 - spans, np.cos(angles)])
        across = np.hstack([spans, np.sin(angles)])
        blocks = np.stack([first, across, second, -across], axis=2) * decay[:, :, None]
        return blocks.reshape(len(lags), -1, 2)[places]

    def variograms(self, lags: np.ndarray) -> np.ndarray:
        """Return those of white noise and of each component at unit variance, as (lags, 1 + components)."""
        return np.column_stack([np.ones(len(lags)), 1 - self.moves(lags)[:, ::2, 0]])

    def fitted(self, pairs: np.ndarray, variogram: np.ndarray) -> np.ndarray:
        """Return the variances, as (1 + components, series), that fit variograms of shape (lags, series).

        The errors are relative, and short lags count more, since fills rest on them."""
        size = np.maximum(variogram.max(axis=0), 1e-30)
        lags, variogram = LAGS[: len(pairs)], variogram / size
        # The offset keeps the smallest values of a very smooth series from being all that counts.
        weights = pairs / (variogram + 1e-4) ** 2 / np.sqrt(lags)[:, None]
        design = self.variograms(lags)
        grams = (weights.T @ (design[:, :, None] * design[:, None]).reshape(len(lags), -1)).reshape(
            len(size), *[len(self) + 1] * 2
        )
        # No lag may have shown a slow component, so a weak prior holds each below the variogram's size.
        grams += np.eye(len(self) + 1)
        found = solve_nonneg(grams, (weights * variogram).T @ design, np.zeros(grams.shape[:2])).T
        found[0] = np.maximum(found[0], _NUGGET * variogram[0] + 1e-9)
        return np.ascontiguousarray(found * size)


def pooled_variogram(pairs: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Return each series' variogram, drawn towards the shape of all where it has few pairs."""
    level = sums.sum(axis=0) / np.maximum(pairs.sum(axis=0), 1)
    level = np.where(level > 0, level, np.median(level[level > 0]) if level.any() else 1)
    shape = ((sums / level).sum(axis=1) + 1) / (pairs.sum(axis=1) + 1)
    return np.asarray((sums + _POOLED_PAIRS * np.outer(shape, level)) / (pairs + _POOLED_PAIRS))


def find_periods(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return the periods, the strongest first, of the lines in the spectrum that some series share.

    `values` is (rows, series) with NaN for gaps, and `steps` are their rising times."""
    places = np.round(steps - steps[0]).astype(np.int64)
    values, places = values[places < 4 * len(places)], places[places < 4 * len(places)]
    grid = np.full((places[-1] + 1, values.shape[1]), np.nan)
    grid[places] = values
    # Differences flatten the spectrum, so that slow drift does not leak into it through the gaps.
    changes = np.nan_to_num(np.diff(grid, axis=0))
    if (count := len(changes)) < 24 or not changes.size:
        return np.zeros(0)
    power = np.mean(np.abs(np.fft.rfft(changes * np.hanning(count)[:, None], 4 * count, axis=0)) ** 2, axis=1)
    around = np.repeat(median_filter(power[::4], int(np.clip(count // 8, 9, 101)), mode="mirror"), 4)[
        : len(power)
    ]
    frequencies, periods = np.arange(len(power)) / (4 * count), list[float]()
    strength = np.where((power > _LINE * around) & (frequencies * count > 3), power, 0)
    while len(periods) < _MOST_CYCLES and strength.any():
        line = frequencies[strength.argmax()]
        strength[np.abs(frequencies - line) < max(3 / count, line / 10)] = 0
        periods.append(1 / line)
    # A cycle whose shape changes has harmonics that are too broad to show as lines.
    harmonics = [periods[0] / k for k in range(2, _MOST_CYCLES + 1) if periods and periods[0] / k > 4]
    periods += [each for each in harmonics if np.abs(np.log(each / np.array(periods))).min() > 0.1]
    return np.array(periods[:_MOST_CYCLES])


@dataclass(frozen=True)
class Filter:
    """Series of known variances, read at some times and with some gaps. Its methods take (rows, series)."""

    moves: np.ndarray
    variances: np.ndarray
    extra: np.ndarray
    """Further white noise in each reading, which is infinite in a gap."""

    @cached_property
    def _terms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        explained = np.zeros((self.moves.shape[1], self.moves.shape[1], self.extra.shape[1]))
        links, predicted = kalman.riccati(self.moves, self.variances, self.extra, explained)
        return links, 1 / (predicted + self.extra), predicted

    def solve(self, values: np.ndarray) -> np.ndarray:
        """Multiply by the inverse covariance of the readings."""
        return np.asarray(
            kalman.solve(self.moves, *self._terms[:2], np.ascontiguousarray(values, np.float64))
        )

    def multiply(self, values: np.ndarray) -> np.ndarray:
        """Multiply by the covariance of the series."""
        return np.asarray(kalman.multiply(self.moves, self.variances, values))

    def posterior_variances(self) -> np.ndarray:
        return np.asarray(kalman.smoothed_variances(self.moves, *self._terms))
