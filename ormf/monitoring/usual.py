"""What the last periods have shown of each sign, and the bounds and thresholds that follow.

All of it is measured on rows that the model had not learned yet, so a young or a poor model is a lenient one.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ormf.kernels.compiling import compiled
from ormf.monitoring.model import Model
from ormf.monitoring.signs import DISAGREES, DRIFTS, JUMPS, N_SIGNS, STILL, UNTIMELY, Bounds, evidence_of

PERIODS = 28
"""That are remembered."""
_RARE = 0.125  # the share of the periods that may be a channel's worst, and have no say in its bounds
_FEWEST_ROWS = 8  # of a standstill that is evidence, and of a period that says anything
_LEAST_JUMP, _LEAST_UNTIMELY = 0.03, 0.75  # of a channel's spread: a day that is a little busier is no fault
_MEAN_SIZE = 0.8  # of a normal deviation
_FIRST_ALERT = 256  # rows, or a period if that is shorter
_YOUNG = np.array([7, 1, 1])  # periods, for each kind of evidence
_FIRST_CAUTION = 2.0  # the further evidence that a new stream needs, which fades while it is young
_LEAST_EVIDENCE = 0.4  # what one channel gives at 1.5 times its bound
_CHANCE_JUMPS, _CHANCE_UNREST = 0.15, 0.01  # of each channel
_USUAL = np.array([0.35, 0.35, 0.5])  # quantiles of the periods' evidence, which a bad week does not move
_UNREST_FACTORS = np.array([2, 32, 32, 32, 0])  # a standstill is no everyday thing even on a server
_WITNESSES = 4  # channels follow the calendar together, so all of them count as a few


@dataclass(frozen=True)
class Tally:
    """Of the period under way."""

    sums: np.ndarray
    """The number of sizes, the sum of their squares, and the largest, as (3, signs, channels)."""
    evidence: np.ndarray
    """The same of the rows' evidence of jumps, of disagreement, and of unrest, as (3, 3, 1).

    Unrest is jumps in many channels at once. A few that jump far count for little in it."""
    span: np.ndarray
    """The first and the last time."""

    @classmethod
    def empty(cls, width: int) -> Tally:
        return cls(np.zeros((3, N_SIGNS, width)), np.zeros((3, 3, 1)), np.array([np.inf, -np.inf]))

    def with_rows(self, sizes: np.ndarray, excess: np.ndarray, times: np.ndarray) -> Tally:
        sums, evidence, found = (
            self.sums.copy(),
            self.evidence.copy(),
            evidence_of(excess[:, [JUMPS, DISAGREES, JUMPS]]),
        )
        found[:, 2] = np.minimum(found[:, 2], 0.5)
        _add_rows(sums, sizes)
        _add_rows(evidence, np.ascontiguousarray(found).sum(axis=2, keepdims=True))
        return Tally(
            sums, evidence, np.array([min(self.span[0], times.min()), max(self.span[1], times.max())])
        )

    def sizes(self) -> np.ndarray:
        """Return (2, signs, channels): see `_rms_and_peaks`."""
        return _rms_and_peaks(self.sums).astype(np.float32)

    def highest(self) -> np.ndarray:
        """Return the most evidence of each kind. Unrest that never lets up is only heavy tails, and is taken off."""
        rms, peaks = _rms_and_peaks(self.evidence)[..., 0]
        return np.asarray(peaks - [0, 0, 1.25] * rms)


def _rms_and_peaks(sums: np.ndarray) -> np.ndarray:
    """They are NaN where there were too few rows."""
    count, squares, peaks = sums
    return np.where(count >= _FEWEST_ROWS, [np.sqrt(squares / np.maximum(count, 1)), peaks], np.nan)


@dataclass(frozen=True)
class Usual:
    """The tallies of the last periods, along the first axis."""

    sizes: np.ndarray
    evidence: np.ndarray
    spans: np.ndarray
    lasts: np.ndarray
    """The rows that had come at the end of each."""

    @classmethod
    def empty(cls, width: int) -> Usual:
        sizes = np.zeros((0, 2, N_SIGNS, width), np.float32)
        return cls(sizes, np.zeros((0, 3)), np.zeros((0, 2)), np.zeros(0, int))

    def with_period(self, tally: Tally, n_rows: int, period: int) -> Usual:
        """Add one that ends after `n_rows`. The sizes under the first models say little of those under later ones."""
        # There is no evidence without bounds, so the first period says nothing of it.
        evidence = tally.highest() if len(self.sizes) else np.full(3, np.nan)
        is_outgrown = self.lasts[:, None, None, None] < min(n_rows / 2, 2 * period + 1)
        old = np.where(is_outgrown, np.nan, self.sizes), self.evidence, self.spans, self.lasts
        new = tally.sizes(), evidence, tally.span, n_rows
        return Usual(*(np.concatenate([a, [b]])[-PERIODS:] for a, b in zip(old, new, strict=True)))

    def bounds(self, model: Model, period: int) -> Bounds:
        count = np.count_nonzero(self.sizes[:, 0] == self.sizes[:, 0], axis=0)
        kept = count - np.ceil(np.maximum(count - 2, 0) * _RARE)
        is_kept = np.arange(len(self.sizes))[:, None, None, None] < kept
        ordered = np.where(is_kept, np.sort(self.sizes, axis=0), 0).astype(float)
        rms = np.sqrt((ordered[:, 0] ** 2).sum(axis=0) / np.maximum(kept, 1))
        noise = np.maximum(rms, model.resolution)
        spread, peaks = model.spread * model.has_moved, ordered[:, 1].max(axis=0, initial=0)
        calmest = np.maximum(np.fmin.reduce(self.sizes[:, 0, DISAGREES], initial=np.inf), model.resolution)
        noise[JUMPS] = np.maximum(noise[JUMPS], _LEAST_JUMP * spread)
        # This model may fit a channel worse than the earlier ones did.
        noise[DRIFTS] = noise[DISAGREES] = np.maximum(
            noise[DISAGREES], _MEAN_SIZE * model.factors.errors * spread
        )

        # A channel whose peaks are far above its ordinary sizes has a heavy tail, which goes on past them.
        sizes, stills = np.empty_like(noise), 1.5 * peaks[STILL]
        sizes[STILL] = np.maximum(
            stills * np.minimum(stills / _FEWEST_ROWS, 4), _FEWEST_ROWS + 12 * rms[STILL]
        )
        sizes[DISAGREES] = noise[DISAGREES] * np.maximum((peaks[DISAGREES] / noise[DISAGREES]) ** 2 / 2, 3)
        sizes[UNTIMELY] = np.maximum(4 * noise[UNTIMELY], _LEAST_UNTIMELY * spread)
        sizes[DRIFTS] = np.maximum(1.5 * calmest, 3 * peaks[DRIFTS])
        sizes[JUMPS] = 1.5 * noise[JUMPS]
        sizes[STILL + 1 :] *= 1 + 2 / np.maximum(count[STILL + 1 :], 1) ** 2
        sizes[STILL, ~model.has_moved] = np.inf
        weights = self._weights(max(int(model.has_moved.sum()), 1), period)
        return Bounds(np.where(count, sizes, np.inf), np.where(count, noise, np.inf), weights)

    def _weights(self, n_channels: int, period: int) -> np.ndarray:
        """One channel is enough in a steady plant, while a server that spikes every day needs many."""
        is_judged = self.evidence[:, 0] == self.evidence[:, 0]
        if not is_judged.any() or self.lasts[-1] < min(period, _FIRST_ALERT):
            return np.zeros(N_SIGNS)
        evidence, lengths = (
            self.evidence[is_judged],
            np.minimum(np.diff(self.lasts, prepend=0), period)[is_judged],
        )
        # A young stream has not shown what is usual for it yet, so only a record counts.
        shares = np.where(self.lasts[-1] < _YOUNG * period, 1, _USUAL)
        jumps, disagreement, unrest = (
            np.quantile(each, share, weights=lengths, method="inverted_cdf")
            for each, share in zip(evidence.T, shares, strict=True)
        )
        least = _UNREST_FACTORS * (max(unrest - _CHANCE_UNREST * n_channels, 0.0) + disagreement / 8)
        least[JUMPS] = max(_CHANCE_JUMPS * n_channels, 1.2 * jumps)
        youth = max(1 - self.lasts[-1] / (_YOUNG.max() * period), 0)
        weights = 1 / ((_LEAST_EVIDENCE + least) * (1 + _FIRST_CAUTION * youth**2))
        weights[UNTIMELY] *= min(_WITNESSES / n_channels, 1)
        return weights


@compiled()
def _add_rows(sums: np.ndarray, sizes: np.ndarray) -> None:
    """Row by row, so that the sums round alike however the rows come."""
    for t in range(len(sizes)):
        for sign in range(sizes.shape[1]):
            for j in range(sizes.shape[2]):
                size = sizes[t, sign, j]
                if size == size:
                    sums[0, sign, j] += 1
                    sums[1, sign, j] += size * size
                    sums[2, sign, j] = max(sums[2, sign, j], size)
