"""Measure the impulse noise of an image.

Images here are (y, x, channel). An impulse replaces a value by the image's lowest (pepper), by its highest
(salt), or by a random one between them. The three rates are measured, so a clean image, whose rates are
next to nothing, is left alone without any setting.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np
from scipy import special

FAR = 32.0
"""Levels between a value and all its neighbours that make it isolated: an eighth of the range."""
LINE = 6
"""Pixels to each side that are searched for a line."""

_ALIKE = 6.0  # levels within which values belong to one line


@dataclass(frozen=True)
class Noise:
    """What was measured of an image, in its own units."""

    low: float
    high: float
    level: float
    """One 255th of the picture's contrast, and at least 1: the unit of every tolerance."""
    grain: float
    """How far values in the smooth parts lie from the median of their neighbours."""
    pepper: float = 0.0
    salt: float = 0.0
    random: float = 0.0
    whole: float = 0.0
    """The share of pixels that are hit in all channels at once."""
    genuine: np.ndarray = field(default_factory=lambda: np.zeros((2, 3 * 256), np.float32))
    """For `low` and `high`, by `pattern`: the share of such values that belong to the picture."""

    @property
    def rate(self) -> float:
        return self.pepper + self.salt + self.random


def neighbours(values: np.ndarray) -> list[np.ndarray]:
    """The eight views that hold each value's neighbours."""
    height, width = values.shape[:2]
    padded = np.pad(values, ((1, 1), (1, 1), (0, 0)), "reflect")
    return [padded[y : y + height, x : x + width] for y in range(3) for x in range(3) if (y, x) != (1, 1)]


def _median(views: Sequence[np.ndarray]) -> np.ndarray:
    stack = np.stack(views, axis=-1)
    stack.sort(axis=-1)
    return (stack[..., 3] + stack[..., 4]) / 2


def median_and_spread(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The median of each value's neighbours, and their median distance from it."""
    around = neighbours(values)
    median = _median(around)
    return median, _median([np.abs(view - median) for view in around])


def pattern(flags: np.ndarray) -> np.ndarray:
    """A number for each value's channel and for which of its eight neighbours are flagged."""
    bits = (view << np.uint8(bit) for bit, view in enumerate(neighbours(flags.view(np.uint8))))
    return reduce(np.bitwise_or, bits) + 256 * np.arange(flags.shape[2], dtype=np.uint16)


def on_line(values: np.ndarray, noise: Noise) -> np.ndarray:
    """The values that recur along a straight line, such as a frame one pixel wide."""
    height, width = values.shape[:2]
    padded = np.pad(values, ((LINE, LINE), (LINE, LINE), (0, 0)), "reflect")
    # An impulse that passes for part of a line stays as a glaring dot, so only one in a million may.
    rate = max(noise.pepper, noise.salt) + noise.random / 16
    needed = 1 + np.count_nonzero(special.bdtrc(np.arange(2 * LINE), 2 * LINE, rate) > 1e-6)
    found = np.zeros(values.shape, bool)
    for dy, dx in ((0, 1), (1, 0), (1, 1), (1, -1)):
        sides = np.zeros((2, *values.shape), np.uint8)
        for step in (*range(-LINE, 0), *range(1, LINE + 1)):
            other = padded[LINE + step * dy :, LINE + step * dx :][:height, :width]
            sides[int(step > 0)] += np.abs(other - values) <= _ALIKE * noise.level
        found |= (np.minimum(*sides) > LINE // 2) & (sides[0] + sides[1] >= needed)
    return found


def measure_scale(crops: Iterable[np.ndarray], low: float, high: float) -> Noise:
    """The contrast and the grain of an image, from float32 crops of it."""
    medians, distances = [], [np.zeros(1, np.float32)]
    for crop in crops:
        median = _median(neighbours(crop))
        medians.append(median.ravel())
        distances.append(np.abs(crop - median)[((crop > low) & (crop < high)) | (crop == median)])
    # Impulses at 65535 must not set the contrast of a 12-bit picture.
    dark, bright = np.quantile(np.concatenate(medians), [0.02, 0.98], method="nearest")
    level = max(1.0, float(bright - dark) / 255, (high - low) / 4096)
    return Noise(low, high, level, max(float(np.quantile(np.concatenate(distances), 0.25)), level / 2))


def count_isolated(values: np.ndarray, known: np.ndarray, noise: Noise) -> np.ndarray:
    """Counts from which `with_rates` measures the rates. Those of tiles add up.

    Impulses fall regardless of their neighbours. So the rate of a kind is the number of such values that
    stand isolated, over the number of places where one would have stood isolated.
    """
    around = neighbours(values)
    gap = FAR * noise.level + 2 * median_and_spread(values)[1]
    below, above = reduce(np.minimum, around) - gap, reduce(np.maximum, around) + gap

    def isolated(candidate: np.ndarray | float) -> np.ndarray:
        return ((candidate < below) | (candidate > above)) & known

    seen = isolated(values)
    is_low, is_high = values == noise.low, values == noise.high
    drawn = np.random.default_rng(0).uniform(noise.low, noise.high, values.shape).astype(np.float32)
    hits = [seen & is_low, seen & is_high, seen & ~is_low & ~is_high, seen[..., 0] & seen[..., -1]]
    places = [isolated(noise.low), isolated(noise.high), isolated(drawn), known]
    return np.array([[np.count_nonzero(each) for each in row] for row in (hits, places)])


def with_rates(noise: Noise, counts: np.ndarray, channels: int) -> Noise:
    """`noise` with the rates that the summed `count_isolated` give."""
    hits, places = counts
    rates = hits[:3] / (places[:3] + 1)
    rates *= 0.95 / max(rates.sum(), 0.95)
    rate, whole = rates.sum(), 0.0
    if channels > 1 and rate > 0:
        # Two channels are isolated together as often as they are hit together, times visible².
        visible = hits[:3].sum() / (places[3] * channels) / rate
        whole = float(np.clip(hits[3] / places[3] / visible**2 - rate**2, 0, 0.99 * rate))
    pepper, salt, random = map(float, rates)
    return replace(noise, pepper=pepper, salt=salt, random=random, whole=whole)


def with_genuine_extremes(noise: Noise, crops: Iterable[np.ndarray]) -> Noise:
    """`noise` with what tells shadows, highlights and print from pepper and salt.

    Impulses are equally common whatever the neighbours hold, so any excess of black or white beside some
    pattern of neighbours is genuine. This is the reasoning of Weissman and others' universal denoiser.
    """
    places, hits = np.zeros((2, 2, 3 * 256))
    for crop in crops:
        lines = on_line(crop, noise)
        for kind, extreme in enumerate((crop == noise.low, crop == noise.high)):
            patterns = pattern(extreme)
            places[kind] += np.bincount(patterns.ravel(), minlength=3 * 256)
            # A black frame must not vouch for every three impulses in a row.
            thin_line = lines & (np.bitwise_count(patterns % 256) < 5)
            hits[kind] += np.bincount(patterns[extreme & ~thin_line], minlength=3 * 256)
    expected = places * [[noise.pepper], [noise.salt]]
    beyond_chance = hits > 1.25 * expected + 3 * np.sqrt(expected) + 2  # the rates are estimates too
    genuine = np.where(beyond_chance, 1 - expected / np.maximum(hits, 1), 0)
    return replace(noise, genuine=genuine.astype(np.float32))
