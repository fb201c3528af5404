"""The signs of a fault in each channel, row by row.

A deviation is a value less one of its expectations. A sign's size is a running mean of deviations, and its excess is
the logarithm of how far that passes its usual bound. A row's evidence is the sum of its channels' excesses,
each up to a limit.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ormf.kernels.compiling import compiled
from ormf.monitoring.model import CALENDAR, OTHERS, PAST

N_SIGNS = 5
STILL, DISAGREES, UNTIMELY, DRIFTS, JUMPS = range(N_SIGNS)
"""The most telling first. The size of a standstill is the number of rows since the last new value."""
EXPECTATIONS = np.array([OTHERS, OTHERS, CALENDAR, OTHERS, PAST])
"""That each sign's deviations are from."""

_MEMORIES = (0.0, 6.0, 6.0, 64.0, 24.0)  # rows
_TREND_MEMORY, _UNREST_MEMORY = 128, 1000
_FAR = 30.0  # times its bound: the most that a jump counts for in the unrest
_LARGE = 3.5  # usual deviations, past which a row is taken to be part of the fault that follows it
_MOST_EVIDENCE = 4.0  # of one channel: one that had never moved is infinitely far off


def evidence_of(excess: np.ndarray) -> np.ndarray:
    return np.minimum(excess, _MOST_EVIDENCE)


class Bounds(NamedTuple):
    sizes: np.ndarray
    """(signs, channels): where the excess begins. They are infinite for a channel that is not known yet."""
    noise: np.ndarray
    """The usual deviations, in the same shape."""
    weights: np.ndarray
    """(signs,): weighted evidence of 1 opens an incident."""

    def loudness(self, excess: np.ndarray) -> np.ndarray:
        """Return the weighted evidence of (..., signs, channels). Jumps have a threshold of their own."""
        evidence = evidence_of(excess).sum(axis=-1) * self.weights
        return np.asarray(np.maximum(evidence[..., :JUMPS].sum(axis=-1), evidence[..., JUMPS]))


@dataclass(frozen=True)
class Running:
    """What one row hands to the next."""

    means: np.ndarray
    streaks: np.ndarray
    """(signs, channels): the rows for which the deviation has been large. NaN is a standstill that was adopted."""
    unrest: np.ndarray
    """(channels,): the mean square size of the jumps of late."""
    trend: np.ndarray
    """A slower mean than that of the drift."""
    last: np.ndarray
    """The last value that was no gap."""

    @classmethod
    def blank(cls, width: int) -> Running:
        (means, streaks), (unrest, trend) = np.zeros((2, N_SIGNS, width)), np.zeros((2, width))
        return cls(means, streaks, unrest, trend, np.full(width, np.nan))

    def without_means(self, which: np.ndarray) -> Running:
        """Forget the deviations of some channels from a model that no longer holds."""
        return replace(self, means=self.means * ~which, trend=self.trend * ~which)

    def without_idle(self, values: np.ndarray) -> np.ndarray:
        """Make gaps of the values of a channel whose standstill was adopted, until it moves again."""
        if not (is_idle := np.isnan(self.streaks[STILL])).any():
            return values
        has_moved = np.logical_or.accumulate((values != self.last) & (values == values))
        return np.where(is_idle & ~has_moved, np.nan, values)


class Signs(NamedTuple):
    """Of some rows. The values are (rows, channels), and the rest (rows, signs, channels)."""

    values: np.ndarray
    deviations: np.ndarray
    sizes: np.ndarray
    excess: np.ndarray
    streaks: np.ndarray
    ordinary: np.ndarray
    """The sizes as they count towards the bounds. A drift counts without its trend, or it would hide itself."""


def followed(
    values: np.ndarray, deviations: np.ndarray, bounds: Bounds, before: Running
) -> tuple[Signs, Running]:
    """Follow the signs through some rows, whose `deviations` are those of a `Model`."""
    after, deviations = [each.copy() for each in vars(before).values()], deviations[:, EXPECTATIONS]
    deviations[:, STILL] = 0
    found = _follow(values, np.ascontiguousarray(deviations), bounds.sizes, bounds.noise, *after)
    return Signs(values, deviations, *found), Running(*after)


@compiled(error_model="numpy")
def _follow(
    values: np.ndarray,
    deviations: np.ndarray,
    bounds: np.ndarray,
    noise: np.ndarray,
    means: np.ndarray,
    streaks: np.ndarray,
    unrest: np.ndarray,
    trend: np.ndarray,
    last: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    sizes, excess = np.full(deviations.shape, np.nan), np.zeros(deviations.shape)
    lengths, ordinary = np.zeros(deviations.shape), sizes.copy()
    for t in range(len(values)):
        for j in range(values.shape[1]):
            streaks[STILL, j] += 1
            if values[t, j] == values[t, j] and values[t, j] != last[j]:
                streaks[STILL, j], last[j] = 0, values[t, j]
            for sign in range(N_SIGNS):
                now, bound, mean = deviations[t, sign, j], bounds[sign, j], means[sign, j]
                if now != now or streaks[STILL, j] != streaks[STILL, j]:
                    continue
                if sign == STILL:
                    mean = streaks[STILL, j]
                else:
                    streaks[sign, j] = streaks[sign, j] + 1 if abs(now) > _LARGE * noise[sign, j] else 0
                    step = min(max(now, -2 * bound), 2 * bound) if sign == DRIFTS else abs(now)
                    mean += (step - mean) / _MEMORIES[sign]
                    # A fault that has ended is not to echo. A lone jump counts for as long as it is remembered.
                    echo = max(3 * abs(now), bound * (_FAR**2 if sign == JUMPS else 1))
                    mean = min(max(mean, -echo), echo)
                size = ordinary[t, sign, j] = abs(mean)
                if sign == DRIFTS:
                    trend[j] += (mean - trend[j]) / _TREND_MEMORY
                    ordinary[t, sign, j] = abs(mean - trend[j])
                if sign == JUMPS:
                    bound *= max(np.sqrt(unrest[j]) / noise[sign, j], 1.0)
                    unrest[j] += (min(size, _FAR * bound) ** 2 - unrest[j]) / _UNREST_MEMORY
                means[sign, j], sizes[t, sign, j], lengths[t, sign, j] = mean, size, streaks[sign, j]
                if size > bound:
                    excess[t, sign, j] = np.log(size / bound)
    return sizes, excess, lengths, ordinary
