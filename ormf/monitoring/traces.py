"""How the evidence of single rows opens an incident and keeps it going."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ormf.monitoring.incidents import Finding
from ormf.monitoring.signs import JUMPS, N_SIGNS, STILL, Bounds, Signs, evidence_of

PAUSE = 20
"""The quiet rows that end an incident. What goes wrong within as many of its opening is part of it."""
_HOLD = 0.6  # of the evidence that opens an incident, to keep it going
_WORSE = 4.0  # a channel that gets so many times worse at once has a new incident
_FAIR_SHARE = 0.05  # of the chief channel's evidence, for another to be named
_MOST_FINDINGS = 1024


@dataclass
class Trace:
    """An incident that is open. Its arrays end in (signs, channels)."""

    number: int
    opened: int
    heard: int
    """The rows in which it opened, and last had evidence."""
    base: np.ndarray
    """(channels,): the excess that older incidents explained when it opened."""
    weights: np.ndarray
    """The sums of its weighted excesses."""
    peaks: np.ndarray
    """Its highest excesses."""
    at_peaks: np.ndarray
    """The value, the deviation and the usual deviation there."""
    reach: np.ndarray
    """See `Finding.reach`."""
    spans: np.ndarray
    """The first and the last row in which each deviation was large."""
    severity: float = 0.0
    worst: int = 0

    @classmethod
    def begun(cls, number: int, row: int, base: np.ndarray) -> Trace:
        blanks = (np.zeros((*more, N_SIGNS, len(base))) for more in ((), (), (3,), (2,), (2,)))
        return cls(number, row, row, base, *blanks)  # type: ignore[arg-type]

    @property
    def members(self) -> np.ndarray:
        """Tell which channels have a fair share of its evidence, or of its standstills."""
        weights, stills = self.weights.sum(axis=0), self.weights[STILL]
        is_still = (stills > _FAIR_SHARE * stills.max()) & (stills.sum() > _FAIR_SHARE * weights.max())
        return np.asarray((weights > _FAIR_SHARE * weights.max()) | is_still)

    @property
    def _signs(self) -> np.ndarray:
        """Each channel's most telling sign among those that have a fair share of its evidence."""
        return np.asarray(np.argmax(self.weights > _FAIR_SHARE * self.weights.sum(axis=0), axis=0))

    def take(self, row: int, own: np.ndarray, now: Signs, bounds: Bounds) -> None:
        """Add the excesses `own` of one row, whose signs are `now`."""
        self.heard, self.weights = row, self.weights + evidence_of(own) * bounds.weights[:, None]
        if (severity := float(bounds.loudness(own))) > self.severity:
            self.severity, self.worst = severity, row
        which = np.flatnonzero(own.any(axis=0))
        own, (values, deviations, sizes, excess, streaks, _) = (
            own[:, which] > 0,
            (each[..., which] for each in now),
        )
        peaks, at_peaks, (first, last) = (
            self.peaks[:, which],
            self.at_peaks[..., which],
            self.spans[..., which],
        )
        found = np.broadcast_arrays(values, deviations, bounds.noise[:, which])
        is_worst = excess > peaks
        is_worst[JUMPS] = np.abs(deviations[JUMPS]) >= np.abs(at_peaks[1, JUMPS])
        self.at_peaks[..., which] = at_peaks = np.where(own & is_worst, found, at_peaks)
        self.peaks[:, which] = np.maximum(peaks, excess * own)
        self.reach[..., which] = np.fmax(self.reach[..., which], sizes * [deviations >= 0, deviations <= 0])
        # Evidence takes some rows to build up and to fade. A value that has stuck was also the last new one.
        began = row - np.clip(streaks - 1, 0, PAUSE) * (self.base[which] == 0)
        began[STILL] = row - streaks[STILL] + np.isnan(values)
        is_large = own & (np.abs(deviations) >= np.abs(at_peaks[1]) / 3)
        self.spans[..., which] = np.where(peaks > 0, first, began), np.where(is_large, row, last)

    def span(self) -> tuple[int, int]:
        """Return the first and the last row, by the most telling sign that any of the chief channels has."""
        weights = self.weights.sum(axis=0)
        chiefs = np.flatnonzero(weights >= weights.max() / 3)
        sign = self._signs[chiefs].min()
        first, last = self.spans[:, sign, chiefs[self._signs[chiefs] == sign]]
        return max(int(first.min()), 0), int(last.max())

    def findings(self, has_moved: np.ndarray) -> tuple[Finding, ...]:
        weights, signs, found = self.weights.sum(axis=0) * self.members, self._signs.tolist(), []
        for channel in np.argsort(-weights, kind="stable")[: min(np.count_nonzero(weights), _MOST_FINDINGS)]:
            sign, reach = signs[channel], tuple(self.reach[..., channel].ravel().tolist())
            value, deviation, noise = self.at_peaks[:, sign, channel].tolist()
            levels = abs(deviation) / noise if has_moved[channel] and sign != STILL else None
            found.append(
                Finding(int(channel), sign, value if value == value else None, deviation, levels, reach)
            )
        return tuple(found)


def follow(
    traces: Sequence[Trace], count: int, first: int, signs: Signs, bounds: Bounds
) -> tuple[list[Trace], np.ndarray]:
    """Take the open `traces` through some rows, from number `first` on. `count` incidents have opened before.

    Return all that were open at any time, in order, and which channels they held, as (rows, channels)."""
    found, held = list(traces), np.zeros(signs.values.shape, bool)
    for each in traces:
        held[: max(each.heard + PAUSE + 1 - first, 0)] |= each.weights.any(axis=0)
    for place in np.flatnonzero(bounds.loudness(signs.excess) > _HOLD).tolist():
        row, now = first + place, Signs(*(each[place] for each in signs))
        traces, excess = [each for each in traces if row - each.heard <= PAUSE], now.excess.copy()
        if (base := _explained_if_new(traces, row, now, bounds)) is not None:
            found.append(Trace.begun(count, row, base))
            traces, count = [*traces, found[-1]], count + 1
        for each in reversed(traces):
            is_part = each.members | (row - now.streaks <= each.opened + PAUSE)
            own = excess * (is_part & (excess > each.base))
            if bounds.loudness(own) > _HOLD:
                each.take(row, own, now, bounds)
                held[place : place + PAUSE + 1] |= each.weights.any(axis=0)
                excess[:, own.any(axis=0)] = 0
    return found, held


def _explained_if_new(traces: Sequence[Trace], row: int, now: Signs, bounds: Bounds) -> np.ndarray | None:
    """Return the excess that the open incidents explain in each channel, if the rest opens another."""
    explained, least, news = np.zeros(len(now.values)), 1.0, now.excess.copy()
    for each in traces:
        explained = np.maximum(explained, (each.peaks.max(axis=0) + np.log(_WORSE)) * each.members)
        news[STILL] *= row - now.streaks[STILL] > each.opened + PAUSE
        # A young incident may still be spreading, and only something far worse is another.
        if (age := row - each.opened) <= PAUSE:
            least = max(least, 2 * each.severity if age > 2 else np.inf)
    beyond = np.maximum(news - explained, 0)
    is_new = bounds.loudness(beyond) > 1 and bounds.loudness(news * (beyond > 0)) > least
    return explained if is_new else None
