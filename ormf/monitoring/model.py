"""What each channel should read: given its own past, given the time of the week, and given the other channels."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ormf.kernels import kalman, order
from ormf.learner.time.calendar import Calendar
from ormf.learner.time.components import LAGS, Components, pooled_variogram
from ormf.learner.time.series import DAY, Series
from ormf.monitoring.factors import Factors

PAST, CALENDAR, OTHERS = range(3)
"""The three expectations."""
_COMPONENTS = Components(np.zeros(0))
_N_STATES = 2 * len(_COMPONENTS)
_TRIMMED = 0.002  # the share of a channel's values, on either side, that is cut down to the next one
_FINEST, _ROUNDING = 1e-3, 1e-6  # of a channel's spread, and of its level: smaller deviations mean nothing
_FARTHEST = 30.0  # spreads. The filter follows no further, so that a wild value does not echo for long
_CALENDAR_CELLS = 2**18
_VARIOGRAM_ENTRIES, _LONGEST_LAG = 2**18, 300
_FORGOTTEN = 1e6  # steps


@dataclass(frozen=True)
class Filter:
    """The Kalman filter of every channel after some row, as `kernels.kalman` takes it."""

    states: np.ndarray
    explained: np.ndarray
    time: float = np.inf

    @classmethod
    def blank(cls, width: int) -> Filter:
        return cls(np.zeros((_N_STATES, width)), np.zeros((_N_STATES, _N_STATES, width)))


@dataclass(frozen=True)
class Model:
    """The arrays have the channels along their last axis. The parts describe (value − centre) / spread."""

    centre: np.ndarray
    """NaN for a channel that has had no value."""
    spread: np.ndarray
    resolution: np.ndarray
    """The least deviation that means anything."""
    has_moved: np.ndarray
    step: float
    calendar: Calendar
    variances: np.ndarray
    """Of the components of what the calendar leaves."""
    factors: Factors

    @classmethod
    def fitted(cls, rows: Series, numbers: np.ndarray, step: float, is_live: np.ndarray) -> Model:
        """Fit some rows of a stream, given with their rising `numbers` in it.

        The factors are fitted to the rows that have the fewest gaps in the channels that are still live."""
        ordered, width = order.sorted_columns(rows.values), rows.values.shape[1]
        count = np.count_nonzero(ordered == ordered, axis=1)
        centre, few = np.where(count, order.medians(ordered), np.nan), np.ceil(_TRIMMED * count).astype(int)
        few *= count > 2
        least, low, high, most = ordered[np.arange(width), [0 * few, few, count - 1 - few, count - 1]]
        low, high = np.where(low < high, [low, high], [least, most])
        apart = np.clip(rows.values, low, high) - centre
        spread = np.sqrt(np.nansum(apart**2, axis=0) / np.maximum(count, 1))
        least_spread = np.maximum(_ROUNDING * np.abs(np.nan_to_num(centre)), 1e-30)
        has_moved, spread = spread > 1e-6 * least_spread, np.maximum(spread, 1e-6 * least_spread)
        z = apart / spread * has_moved
        slot = max(step, 7 * DAY * width / _CALENDAR_CELLS) if np.isfinite(rows.clock).all() else np.nan
        calendar = Calendar.empty(slot, width).with_rows(z, rows.clock)
        last = slice(-max(_VARIOGRAM_ENTRIES // width, _LONGEST_LAG), None)
        variances = _variances(z[last] - calendar.at(rows.clock[last], slice(None)), numbers[last])
        gaps = np.count_nonzero(np.isnan(z) & is_live & (count > 0), axis=1)
        resolution = np.where(has_moved, _FINEST * spread, least_spread)
        return cls(
            centre,
            spread,
            resolution,
            has_moved,
            step,
            calendar,
            variances,
            Factors.fitted(z[gaps <= np.sort(gaps)[min(len(gaps) // 2, 256)]]),
        )

    @cached_property
    def _least_variance(self) -> np.ndarray:
        """Of a forecast, after many rows without a gap."""
        moves, width = _COMPONENTS.moves(np.ones(8)), len(self.centre)
        blank = Filter.blank(width).explained
        return np.asarray(kalman.riccati(moves, self.variances, np.zeros((len(moves), width)), blank)[1][-1])

    @cached_property
    def _seen_slots(self) -> np.ndarray:
        """(weekday, slot). The first day is no guide to its night, nor are working days to a Saturday or a Sunday."""
        is_seen = np.asarray(self.calendar.counts.any(axis=2))
        is_seen[:5] = is_seen[:5].any(axis=0)
        return is_seen

    def expected(self, rows: Series) -> np.ndarray:
        """Return the expectations given the calendar and given the other channels, as (rows, 2, channels)."""
        return np.asarray(np.stack(self._expected(rows)[1:], axis=1) * self.spread + self.centre)

    def _expected(self, rows: Series) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        z = (rows.values - self.centre) / self.spread
        usual = np.broadcast_to(self.calendar.at(np.nan_to_num(rows.clock), slice(None)), z.shape)
        return z, usual, self.factors.expected(z)

    def deviations(self, rows: Series, before: Filter) -> tuple[np.ndarray, Filter]:
        """Return each value less its three expectations, as (rows, 3, channels), and the filter after the rows.

        A deviation is NaN in a gap, and where nothing can be expected yet."""
        z, usual, given_others = self._expected(rows)
        untimely = z - usual
        news, after = self._news(untimely, rows.times, before)
        if self.calendar.n_slots:
            is_seen = self._seen_slots
            days, slots = np.divmod(self.calendar.slots(np.nan_to_num(rows.clock)), self.calendar.n_slots)
            is_new = ~is_seen[(days + 3) % 7, slots]  # 1970 began on a Thursday
            news[is_new & is_seen[:, slots].any(axis=0)] = untimely[is_new] = np.nan
        return np.stack([news, untimely, z - given_others], axis=1) * self.spread, after

    def _news(self, values: np.ndarray, times: np.ndarray, before: Filter) -> tuple[np.ndarray, Filter]:
        """Return the innovations. A forecast across a gap is less sure, and its error is shrunk accordingly."""
        lags, is_gap = np.diff(times, prepend=before.time) / self.step, values != values
        moves = _COMPONENTS.moves(np.where(lags < 0, _FORGOTTEN, lags))
        after = Filter(before.states.copy(), before.explained.copy(), float(times[-1]))
        links, variance = kalman.riccati(moves, self.variances, np.where(is_gap, np.inf, 0), after.explained)
        followed = np.where(is_gap, 0, np.clip(values, -_FARTHEST, _FARTHEST))
        news = (
            kalman.innovations(moves, links, ~is_gap / variance, followed, after.states) + values - followed
        )
        return news * np.sqrt(np.minimum(self._least_variance / variance, 1)), after


def _variances(values: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    lags = LAGS[: np.searchsorted(LAGS, np.clip(len(values) / 2, 2, _LONGEST_LAG)), None]
    partners = np.searchsorted(numbers, numbers - lags)
    partners[numbers[partners] != numbers - lags] = -1
    pairs, sums = kalman.variogram_sums(np.ascontiguousarray(values), partners)
    return _COMPONENTS.fitted(pairs + 1, pooled_variogram(pairs, sums) + 1e-9)
