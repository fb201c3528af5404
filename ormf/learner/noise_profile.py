"""Each feature's own law: how its noise grows with its level, how far its tails reach, and its bounds.

The learner's noise level describes only the middle of a feature's residuals. An outlier is what this law does not
explain. A tail is the feature's own for as long as it thins out from one octave of size to the next. Faults are a
population apart, which shows as a gap or a rise.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np

from ormf.batches import batches
from ormf.kernels.residuals import OCTAVES, octave_counts, sums_by_level
from ormf.learner.model import Model
from ormf.learner.per_feature import by_columns, each_feature_array

_RARE = 3e-4  # the share of a feature's own tail that may pass for outliers
_POOLED = 100  # entries that the residuals of all features count for in each one's
_THINNING = 0.8  # the most that an octave of a tail has of the one before, and its inverse for the first
_POPULATION = 8  # entries in an octave, with fewer of which a rise may be chance
_LEAST_SCALE = 0.25
_BLOCK_FEATURES = 2048  # so that wide data needs no large temporaries
_OUTWARD = np.array([[-1], [1]])
_PILED_UP = 0.02  # the share of a feature's values that lie exactly on a bound


@dataclass(frozen=True)
class NoiseProfile:
    """The first axis of a pair is for what lies below, and above. It has no features until it has been measured."""

    PER_FEATURE: ClassVar[tuple[str, ...]] = ("levels", "slopes", "counts", "ties", "bounds", "ends")

    levels: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """The noise levels that the residuals were counted in."""
    slopes: np.ndarray = field(default_factory=lambda: np.zeros((2, 0)))
    """The noise is 1 + slope × |fit − mean| / spread noise levels, so its variance is quadratic in the fit."""
    counts: np.ndarray = field(default_factory=lambda: np.zeros((2, OCTAVES, 0), np.float32))
    """Of the residuals over that noise, by octave. The entries in `ties` are left out."""
    ties: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """The entries at a value that most of a feature's have, such as the zero of rainfall."""
    bounds: np.ndarray = field(default_factory=lambda: np.zeros((2, 0)))
    """Zero for a feature that is never negative, or a value on which its readings pile up. Else infinite."""
    ends: np.ndarray = field(default_factory=lambda: np.zeros((2, 0)))
    """The least and the greatest reading that was no fault."""

    @classmethod
    def of(
        cls, model: Model, values: np.ndarray, z: np.ndarray, fit: np.ndarray, medians: np.ndarray
    ) -> NoiseProfile:
        """Measure it on some samples, given with `Coding.z`, `Coding.fit()` and the medians of z."""
        spread = model.whitened.spread
        slopes = _slopes(*by_columns(lambda *block: [sums_by_level(*block)], z, fit, spread))
        return cls(model.noise, slopes, *by_columns(_tallies, values, z, fit, medians, slopes / spread))

    def widened(self, model: Model) -> NoiseProfile:
        """Give the features that have not been measured plain Gaussian noise."""
        count = len(model.noise) - len(self.levels)
        blank = NoiseProfile(
            model.noise[len(self.levels) :],
            np.zeros((2, count)),
            np.zeros((2, OCTAVES, count), np.float32),
            np.zeros(count),
            np.tile([[-np.inf], [np.inf]], count),
            np.full((2, count), np.nan),
        )
        return (
            each_feature_array(self, lambda name, old: np.concatenate([old, getattr(blank, name)], axis=-1))
            if count
            else self
        )

    def after(self, earlier: NoiseProfile, share: float) -> NoiseProfile:
        """Add to an earlier one. These samples stand for this `share` of all that was learned."""
        old, new = (each.counts.sum(axis=(0, 1)) + each.ties for each in (earlier, self))
        is_alike = np.abs(np.log2(self.levels / earlier.levels)) < 1
        kept = is_alike * np.minimum(new * (1 - share) / share / np.maximum(old, 1), 1)
        # A bound that either has found holds until a reading passes it.
        ends = np.fmax(earlier.ends * _OUTWARD, self.ends * _OUTWARD)
        found = np.stack([earlier.bounds, self.bounds]) * _OUTWARD
        bounds = np.where(ends > found, np.inf, found).min(axis=0)
        return NoiseProfile(
            self.levels,
            earlier.slopes + share * (self.slopes - earlier.slopes),
            (self.counts + kept * earlier.counts).astype(np.float32),
            self.ties + kept * earlier.ties,
            bounds * _OUTWARD,
            ends * _OUTWARD,
        )

    @cached_property
    def cutoffs(self) -> np.ndarray:
        """The sizes from which residuals are outliers, in units of the noise at their level."""
        total = self.counts.sum(axis=(0, 1))
        if not total.any():
            return np.zeros((2, len(total)))
        is_tied, far = self.ties > total, 1 - self.counts[:, :3].sum(axis=(0, 1)) / np.maximum(total, 1)
        faults = np.median(far[~is_tied & (total > 0)]) if (~is_tied & (total > 0)).any() else 1
        is_faulty = far * total <= 2 * faults * (total + self.ties) + 2
        pooled = self.counts.sum(axis=2, dtype=float, where=~is_tied) / max(total[~is_tied].sum(), 1)
        blocks = (slice(*each) for each in batches(0, len(total), _BLOCK_FEATURES))
        return np.hstack(
            [_cutoffs(self.counts[..., each], is_tied[each], is_faulty[each], pooled) for each in blocks]
        )

    def limits(self, model: Model) -> np.ndarray:
        """Return the slopes for a fit in noise levels and then the cutoffs, as (4, features), for `reference.split`."""
        whole = self.widened(model)
        cutoffs = np.maximum(whole.cutoffs, model.loss.cutoff)
        return np.vstack([np.maximum(whole.slopes, 0) / model.whitened.spread, cutoffs], dtype=np.float32)

    def scales(self, model: Model, fit: np.ndarray) -> np.ndarray:
        """Return the noise in noise levels, at a fit of shape (samples, features) in the units of `Coding.z`."""
        return _scales(self.widened(model).slopes / model.whitened.spread, fit)


def _tallies(
    values: np.ndarray, z: np.ndarray, fit: np.ndarray, medians: np.ndarray, slopes: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the `counts`, `ties`, `bounds` and `ends` of some features."""
    is_seen, is_tied = z == z, z == medians.astype(np.float32)
    seen, ties = is_seen.sum(axis=0), is_tied.sum(axis=0)
    ties *= 2 * ties > np.maximum(seen, 8)
    residuals = (z - fit) / np.maximum(_scales(slopes, fit), 1)
    counts = octave_counts(residuals, is_seen & ~(is_tied & (ties > 0)))
    # A fault does not move a bound.
    regular = np.where(is_seen & (np.abs(residuals) < 16), values, np.float32(np.nan))
    ends = np.stack([np.fmin.reduce(regular), np.fmax.reduce(regular)], dtype=float)
    piled = np.stack([np.count_nonzero(regular == each, axis=0) for each in ends.astype(regular.dtype)])
    is_bound = (piled > np.maximum(_PILED_UP * seen, 4)) & (ends % 100 == 0) & (ends[1] > ends[0])
    bounds = np.where(is_bound, ends, _OUTWARD * np.inf)
    bounds[0] = np.where(ends[0] < 0, bounds[0], np.maximum(bounds[0], 0))
    return counts, ties * 1.0, bounds, ends


def _cutoffs(
    counts: np.ndarray, is_tied: np.ndarray, is_faulty: np.ndarray, pooled: np.ndarray
) -> np.ndarray:
    """For some features. `is_faulty` marks those with no more far values than others have faults, and `pooled` is
    the share of all features' residuals in each octave."""
    counts, total = counts.astype(float), counts.sum(axis=(0, 1))
    # Most values of a tied feature say nothing of its noise, so its others begin at their own usual size.
    sizes = counts.cumsum(axis=1)
    middle = _octave_at(0.5, counts)
    # Values that the model explains, past two empty octaves, do not join the others to the tie.
    runs = np.cumsum(counts + np.roll(counts, 1, axis=1) == 0, axis=1)
    lowest = _octave_at(0.1, counts * (runs >= np.take_along_axis(runs, middle[:, None], axis=1)))
    # They are faults if they lie apart from the tie, and the other features have as many.
    is_own = (lowest < np.maximum(middle - 1, 2)) | ~is_faulty
    core = np.where(is_tied & is_own & (sizes[:, -1] > 2), middle + 1, 0)
    counts += _POOLED * pooled[..., None] * ~is_tied
    octaves = np.arange(OCTAVES)[:, None] - core[:, None] - 2  # from the first that is past the usual cutoff
    thins = (counts < _THINNING ** np.where(octaves > 0, 1, -1) * np.roll(counts, 1, axis=1)) & (counts > 0.5)
    tail = counts * (np.logical_and.accumulate(thins | (octaves < 0), axis=1) & (octaves >= 0))
    # The tail goes on as a power law, whose index is Hill's.
    count = np.maximum(tail.sum(axis=1), 1e-9)
    mean_octave = (tail * (octaves + 0.4)).sum(axis=1) / count
    rarity = np.maximum(count / (_RARE * (total + _POOLED * ~is_tied + 1e-9)), 1)
    # It reaches two octaves past the last that was seen, unless another population begins there.
    length = np.count_nonzero(tail, axis=1)
    is_met = np.sum(counts * (octaves == length[:, None]), axis=1) > _POPULATION
    reach = 2.0 ** (length + 2 * ~is_met)
    return np.asarray(4 * 2.0**core * np.minimum(rarity ** (np.log(2) * mean_octave), reach))


def _octave_at(share: float, counts: np.ndarray) -> np.ndarray:
    """Return the octave in which this quantile of `NoiseProfile.counts` lies, as (2, features)."""
    sizes = counts.cumsum(axis=1)
    return np.asarray(np.argmax(sizes >= share * sizes[:, -1:], axis=1))


def _scales(slopes: np.ndarray, fit: np.ndarray) -> np.ndarray:
    below, above = slopes.astype(np.float32)
    return np.maximum(1 + np.where(fit < 0, -below, above) * fit, _LEAST_SCALE)


def _slopes(sums: np.ndarray) -> np.ndarray:
    """From `sums_by_level`. Each feature's log ratio is drawn towards all features' by empirical Bayes."""
    counts, (logs, levels) = sums[0], sums[1:] / np.maximum(sums[0], 1)
    precisions = 1 / (
        1 / (counts[::2] + 1e-9) + 1 / (counts[1] + 1e-9)
    )  # a log absolute residual has variance 1
    ratios, total = logs[::2] - logs[1], precisions.sum(axis=1, keepdims=True)
    usual = np.vecdot(precisions, ratios)[:, None] / (total + 100)
    scatter = np.maximum(
        np.sum(precisions * (ratios - usual) ** 2 - (precisions > 1), axis=1, keepdims=True), 0
    ) / (total + 1)
    ratios = usual + (ratios - usual) * precisions * scatter / (precisions * scatter + 1)
    return np.asarray(np.expm1(ratios) / np.maximum(np.abs(levels[::2] - levels[1]), 0.5))
