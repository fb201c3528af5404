"""Incidents in a stream of samples, judged against the stream's own quiet history.

A watch has a learner of its own, which sees a sample only once it has been found quiet. So no fault is learned
before it is judged, and the stream is followed even where the job's model is frozen.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ormf.kernels import order, recent
from ormf.learner import state
from ormf.learner.backends import Backend
from ormf.learner.incidents import STILL, VALUE, Incident, Incidents, Signs
from ormf.learner.online import Learner
from ormf.learner.scoring import sizes
from ormf.settings import LearnerSettings

HISTORY = 30
"""Periods that are remembered."""
PATIENCE = 3
"""A feature that is amiss in this many runs in a row has changed for good."""
LEAST_ROWS = 64
"""From fewer, nothing is learned about what is usual."""
_RECENT = 10  # periods that say how restless the stream is now
_HELD_ROWS = 256
_ALL = slice(None)
_LEAST_PEAKS = np.array([1.0, 2.0, 5.0], np.float32)[:, None]  # of each sign: what chance alone gives
_MARGIN = 1.5  # times a feature's usual peak, from which it is evidence
_LEAST_EVIDENCE = 0.7  # what one feature gives at three times its usual peak
_MEAN_SIZE = np.float32(0.8)  # of a normal residual
_OFF = 2.5  # a median residual, where 0.67 is usual


@dataclass
class Watch:
    """The three signs of a feature are the excursions of its residual's size and of its value, and for how long it has
    stood still. Evidence is the logarithm of how far they pass their usual peaks, summed over the features."""

    learner: Learner
    period: int
    """The samples in a period, such as a day."""
    scales: np.ndarray
    """Rows of each feature's tails, centre and spread, as in a `ScoreCalibration`. NaN until it has been seen."""
    means: np.ndarray
    """The short and the long means, of the residuals and of the values."""
    last: np.ndarray
    still: np.ndarray
    streak: np.ndarray
    """The runs in a row in which each feature was amiss."""
    lasted: np.ndarray
    """The samples since the first of those runs."""
    peaks: np.ndarray
    """Of each period, sign and feature. The last period is under way."""
    held: np.ndarray
    """The last samples, while any feature is amiss."""
    evidence: np.ndarray = field(default_factory=lambda: np.zeros(1))
    """The most that a sample of each period had."""
    filled: int = 0

    @classmethod
    def begun(cls, learner: Learner, period: int, rows: np.ndarray) -> Watch:
        """With `rows`, which the learner knows, as its history."""
        count = rows.shape[1]
        scales, last = np.full((3, count), np.nan), np.full(count, np.nan)
        (still, streak, lasted), means = np.zeros((3, count), int), np.zeros((2, 2, count))
        peaks, learner = np.zeros((1, 3, count), np.float32), learner.without_samples()
        watch = cls(learner, period, scales, means, last, still, streak, lasted, peaks, rows[:0].copy())
        watch._measure(rows, np.ones(count, bool))
        periods = np.array_split(rows, max(round(len(rows) / period), 1))
        signs = [watch._signs(*watch._deviations(each)) for each in periods]
        watch.peaks = np.stack([*(each.max(axis=1) for each in signs), peaks[0]])
        usual = watch._usual()
        watch.evidence = np.array([*(watch._excess(each, usual).sum(axis=(0, 2)).max() for each in signs), 0])
        return watch

    def _deviations(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values with NaN for gaps, and their residuals."""
        encoder, values = self.learner.encoder, np.where(np.isfinite(rows), rows, np.nan).astype(np.float64)
        fit = encoder.codes(rows).astype(np.float64) @ encoder.dictionary
        return values, np.where(self.learner.model.known, values - fit, np.nan)

    def _measure(self, rows: np.ndarray, which: np.ndarray) -> None:
        (values, residuals), noise = self._deviations(rows), self.learner.model.noise
        centre = order.medians(order.sorted_columns(values))
        found = np.stack([sizes(residuals / noise), centre, sizes((values - centre) / noise) * noise])
        which = which & ~np.isnan(residuals).all(axis=0)
        self.scales[:, which], self.means[..., which] = found[:, which], 0

    def _signs(self, values: np.ndarray, residuals: np.ndarray, is_resuming: bool = False) -> np.ndarray:
        """As (sign, sample, feature). A feature that stands still shows no other sign."""
        (tails, centre, spread), longest = self.scales, self._longest_still()
        off = recent.compressed(np.abs(residuals) / (tails * self.learner.model.noise)) - _MEAN_SIZE
        deviations = np.stack([off, recent.compressed((values - centre) / spread)])
        short = self.means[:, 0]
        # A fault that has ended, in the last run or in a standstill, is not to echo in these samples.
        has_ended = (self.streak > 0) & (np.abs(deviations[:, 0]) < np.abs(short) / 2) & is_resuming
        short[has_ended | (self.still > longest)] = 0
        still = recent.standstills(values, self.last, self.still) * ~np.isnan(tails)
        self.last, self.still = values[-1].copy(), still[-1].copy()
        deviations[:, still > longest] = np.nan
        return np.stack([*map(recent.excursions, deviations, self.means), still], dtype=np.float32)

    def _longest_still(self) -> np.ndarray:
        return _MARGIN * self._usual(STILL) if len(self.peaks) > 1 else np.full(len(self.last), np.inf)

    def _usual(self, signs: int | slice = _ALL) -> np.ndarray:
        """The peak that three periods in four stay under."""
        peaks = np.sort(self.peaks[:-1, signs], axis=0)
        return np.maximum(peaks[3 * (len(peaks) - 1) // 4], _LEAST_PEAKS[signs])

    def _excess(self, signs: np.ndarray, usual: np.ndarray) -> np.ndarray:
        excess = np.log(np.maximum(signs / (_MARGIN * usual[:, None]), 1))
        # Values move together, so they are only a few witnesses for each atom.
        excess[VALUE] *= min(4 * self.learner.model.rank / len(self.last), 1)
        return excess

    def run(self, pieces: Iterable[tuple[int, np.ndarray]]) -> tuple[list[Incident], np.ndarray]:
        """Judge one run's samples, given with their numbers. Returns the worst incidents, and the features that
        were learned anew from `held`."""
        found, count = Incidents(pause=max(self.period // 12, recent.MEMORY)), 0
        is_amiss = np.zeros(len(self.last), bool)
        for first, rows in pieces:
            while len(rows):
                piece, rows = np.split(rows, [self.period - self.filled])
                is_amiss |= self._judge(first, piece, found, is_resuming=not count)
                self.held = np.concatenate([self.held, piece])[-_HELD_ROWS:]
                first, count = first + len(piece), count + len(piece)
        return found.worst(), self._adapt(is_amiss, count) if count else is_amiss

    def _judge(self, first: int, rows: np.ndarray, found: Incidents, is_resuming: bool) -> np.ndarray:
        """Returns the features that are amiss."""
        values, residuals = self._deviations(rows)
        usual, was_still = self._usual(), self.still > self._longest_still()
        signs = self._signs(values, residuals, is_resuming)
        # Once a feature has moved again, whatever follows is news, and the end of its standstill is not.
        is_over = was_still & (self.still < len(rows))
        self.streak[is_over] = 0
        excess, is_told = self._excess(signs, usual), self.streak >= PATIENCE
        is_amiss = excess[:STILL].any(axis=(0, 1)) & is_told
        excess[..., is_told] = 0
        excess[STILL] *= ~is_over | (signs[STILL] <= np.arange(len(rows))[:, None])
        evidence = excess.sum(axis=(0, 2))
        lately, ordinary = (
            float(np.quantile(self.evidence[-count - 1 : -1], 0.5, method="lower"))
            for count in (_RECENT, HISTORY)
        )
        # Chance evidence adds up like a count, whose spread is its root. A steady stream has next to none, and
        # a bad week does not make it a restless one.
        is_quiet = evidence <= _LEAST_EVIDENCE + min(4.5 * lately**0.5, 10 * ordinary)
        apart, noise = values - self.scales[1], self.learner.model.noise
        found.add(Signs(first, excess, np.stack([residuals, apart, values]), signs[STILL], noise), ~is_quiet)

        # A fault raises the usual peak only if it recurs, and then step by step.
        peaks = np.where(is_told, usual, np.minimum(signs.max(axis=1), _MARGIN * usual))
        self.peaks[-1] = np.maximum(self.peaks[-1], peaks)
        self.evidence[-1] = max(self.evidence[-1], evidence.max())
        self.filled = (self.filled + len(rows)) % self.period
        if not self.filled:
            self.peaks = np.concatenate([self.peaks[-HISTORY:], 0 * self.peaks[:1]])
            self.evidence = np.r_[self.evidence[-HISTORY:], 0]
        self.learner = self.learner.step(rows[is_quiet])
        return is_amiss | excess[:STILL, ~is_quiet].any(axis=(0, 1))

    def _adapt(self, is_amiss: np.ndarray, count: int) -> np.ndarray:
        """Whatever has stayed amiss is the new normal, unless it stands still."""
        is_new = np.isnan(self.scales[0]) & self.learner.model.known
        if is_new.any() and len(self.held) >= LEAST_ROWS:
            self._measure(self.held, is_new)
        off = np.abs(self._deviations(self.held[-count:])[1]) / (self.scales[0] * self.learner.model.noise)
        is_moving = self.still <= self._longest_still()
        is_amiss |= ~is_moving | (order.medians(order.sorted_columns(off)) > _OFF)
        self.lasted = (self.lasted + count) * (is_amiss & (self.streak > 0))
        self.streak = (self.streak + 1) * is_amiss
        changed = (self.streak >= PATIENCE) & (self.lasted >= LEAST_ROWS) & is_moving
        if changed.any():
            self.held = self.held[-self.lasted[changed].min() :]
            self._relearn(changed if is_local(changed) else is_moving)
        elif not (self.streak * is_moving).any() and not is_new.any():
            self.held = self.held[:0].copy()
        return changed

    def _relearn(self, which: np.ndarray) -> None:
        learner, rows = self.learner, self.held
        if is_local(which):
            self.learner = relearned(learner, rows, which)
        else:
            self.learner = learner.started(
                learner.settings, learner.likelihood, rows, learner.max_rank
            ).without_samples()
        self._measure(rows, which)
        signs = replace(self, means=0 * self.means, still=0 * self.still)._signs(*self._deviations(rows))
        self.peaks[..., which] = np.maximum(self.peaks, signs.max(axis=1))[..., which]
        self.streak[which] = self.lasted[which] = 0

    def with_features(self, count: int) -> Watch:
        def padded(name: str) -> Any:
            values = getattr(self, name)
            blank = np.nan if name in ("scales", "last", "held") else 0
            return np.concatenate([values, np.full((*values.shape[:-1], count), blank)], axis=-1)

        names = ("scales", "means", "last", "still", "streak", "lasted", "peaks", "held")
        return replace(
            self, learner=self.learner.with_features(count), **{name: padded(name) for name in names}
        )


def is_local(which: np.ndarray) -> bool:
    """Whether the other features are enough to give the codes."""
    return bool(which.mean() <= 0.25)


def relearned(learner: Learner, rows: np.ndarray, which: np.ndarray) -> Learner:
    """With these features fitted to `rows` alone, as if they were new."""
    model = replace(learner.model, known=learner.model.known & ~which)
    return replace(replace(learner, model=model).without_samples().step(rows), n_seen=learner.n_seen)


def from_arrays(settings: LearnerSettings, backend: type[Backend], arrays: state.Arrays) -> Watch:
    learner = {name.removeprefix("learner."): each for name, each in arrays.items() if "." in name}
    return Watch(state.from_arrays(settings, backend, learner), **state.values_under("", arrays))
