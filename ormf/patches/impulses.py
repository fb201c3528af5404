"""How likely each value of an image is to be an impulse."""

from __future__ import annotations

import numpy as np
from scipy import ndimage

from ormf.patches.noise import FAR, LINE, Noise, median_and_spread, on_line, pattern

_FILL = 7  # side of the square whose trusted values stand in for a median that noise has captured

REACH = LINE + _FILL // 2
"""The farthest that a first guess looks, in pixels."""


def box_sum(values: np.ndarray, side: int) -> np.ndarray:
    """Sums over squares. Unlike a running sum, they do not depend on where a tile starts."""
    for axis in (0, 1):
        values = ndimage.correlate1d(values, np.ones(side), axis, mode="constant")
    return values


class Evidence:
    """A float32 piece of an image, ready to be held against predictions of its values."""

    def __init__(self, values: np.ndarray, noise: Noise) -> None:
        self._values, self._noise = values, noise
        self._on_line = on_line(values, noise)
        is_low, is_high = values == noise.low, values == noise.high
        self._spikes = is_low * np.float32(noise.pepper) + is_high * np.float32(noise.salt)
        # The share of genuine values among those like this one: positive for black, negative for white.
        self._genuine = (
            is_low * noise.genuine[0][pattern(is_low)] - is_high * noise.genuine[1][pattern(is_high)]
        )
        # Print is too sharp to be predicted, so a pattern that is nearly always genuine counts by itself.
        share = np.abs(self._genuine)
        self._print = 0.3 * np.square(share * share) * self._spikes / (1.01 - share)

    def first_guess(self, holes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Predictions and doubts that need no dictionary."""
        values, noise = self._values, self._noise
        median, spread = median_and_spread(values)
        doubt = self.doubt(median, 1.5 * spread + 2 * noise.level)
        # A median is no judge of common salt or pepper: it erases print, and dense noise captures it.
        common = (self._spikes > 0.005) & ~self._on_line
        doubt = np.maximum(np.where(common, np.abs(self._genuine) < 0.5, doubt), holes)
        trust = 1 - doubt
        nearby = (box_sum(trust * values, _FILL) + median / 100) / (box_sum(trust, _FILL) + 1 / 100)
        captured = (median <= noise.low) | (median >= noise.high) | (spread > 2 * FAR * noise.level)
        return np.where(holes, values, np.where(captured, nearby, median)), doubt

    def doubt(self, predicted: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """The probability that each value is an impulse, if true values lie about `scale` from `predicted`.

        Errors of prediction have heavy tails: Student's t with four degrees of freedom.
        """
        noise = self._noise
        if noise.rate == 0:
            return np.zeros_like(self._values)
        z = (self._values - predicted) / scale
        cosine = 2 / np.sqrt(4 + z * z)
        if_true = np.minimum(0.375 * np.square(cosine * cosine) * cosine / scale, 1)
        # A clipped value stands for everything beyond it, which is the distribution's tail.
        sine = np.sign(self._genuine) * z * cosine / 2
        if_true += np.abs(self._genuine) * (0.5 + 0.75 * sine - 0.25 * sine * sine * sine) + self._print
        if_impulse = (self._spikes + noise.random / (noise.high - noise.low + 1)) / noise.rate
        ratio = if_impulse / np.maximum(if_true, 1e-9)
        ratio[self._on_line] = 0
        alone = (noise.rate - noise.whole) / (1 - noise.whole)
        either = 1 - alone + alone * ratio
        doubt = alone * ratio / either
        if noise.whole:
            odds = noise.whole / (1 - noise.whole) * np.prod(ratio / either, axis=-1, keepdims=True)
            doubt += (1 - doubt) * (odds / (1 + odds))
        return doubt
