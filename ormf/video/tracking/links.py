"""How an object moves and looks at each end of a tracklet, and the cost of taking two ends for one object."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ormf.video.tracking.tracklets import AREA, COLOURS, FRAME, HIGH, LOW, Tracklets, centres

DEPTH = 64
"""Regions at an end that can describe it. The colour is the mean of them all."""

_RECENT, _STRIDE = 16, 5  # regions that give the size and the jitter, and the frames that give the velocity
_EMERGING, _EMERGING_FRAMES = 1.1, 3  # an object that grows so fast from its end is still partly hidden
_DARK = 30  # grey levels that are added before the logarithm, which would magnify the noise of dark colours
# The standard errors of a link: of the place, in the object's sizes and in the distances that it should have
# travelled; of the logarithms of its size; and of the logarithms of its colours.
_PLACE, _SWERVE, _RESIZE, _RECOLOUR = 0.25, 0.35, 0.2, 0.4
_MOTION_WEIGHT, _SIZE_WEIGHT, _COLOUR_WEIGHT = 3, 0.5, 4


class Ends(NamedTuple):
    """One end of each tracklet, taken where the object is wholly in view. Each array has a row a tracklet."""

    frame: np.ndarray
    centre: np.ndarray
    velocity: np.ndarray
    support: np.ndarray
    """The frames over which the velocity was measured."""
    jitter: np.ndarray
    """The standard deviation of a step, in pixels."""
    log_size: np.ndarray
    """The logarithms of the height, the width and the root of the area."""
    log_colour: np.ndarray

    @classmethod
    def of(cls, tracklets: Tracklets, way: int, beyond: np.ndarray | None = None) -> Ends:
        """Describe the starts if `way` is 1, and the ends if it is −1.

        `beyond` gives the tracklet, or −1, in which each one's object is found further along that way.
        """
        near, far = (tracklets.bounds[:-1], tracklets.bounds[1:] - 1)[::way]
        following = np.arange(len(tracklets.members)) + way
        following[far] = far if beyond is None else np.where(beyond < 0, far, near[beyond])
        places = np.empty((len(near), DEPTH), np.int64)
        for step in range(DEPTH):
            places[:, step], near = near, following[near]
        numbers = tracklets.members[places]
        areas = tracklets.regions[numbers, AREA]
        is_whole = areas[:, _EMERGING_FRAMES:] <= _EMERGING * areas[:, :-_EMERGING_FRAMES]
        is_whole |= places[:, _EMERGING_FRAMES:] == places[:, _EMERGING_FRAMES - 1 : -1]  # there is no more
        steps = np.minimum(is_whole.argmax(axis=1)[:, None] + np.arange(_RECENT), DEPTH - 1)
        rows = tracklets.regions[np.take_along_axis(numbers, steps, 1)]
        frames, middles = rows[..., FRAME], centres(rows)
        span, elapsed = frames[:, _STRIDE] - frames[:, 0], np.diff(frames)[..., None]
        moves, has_moved = np.diff(middles, axis=1) / np.where(elapsed, elapsed, 1), elapsed[..., 0] != 0
        variances = _mean(moves**2, has_moved) - _mean(moves, has_moved) ** 2
        sizes = np.dstack([rows[..., HIGH] - rows[..., LOW], np.sqrt(rows[..., AREA])])
        colours = np.log(tracklets.regions[:, COLOURS] + np.float32(_DARK))[numbers]
        return cls(
            frames[:, 0],
            middles[:, 0],
            (middles[:, _STRIDE] - middles[:, 0]) / np.where(span, span, 1)[:, None],
            np.abs(span),
            np.sqrt(np.abs(variances).sum(axis=1)),
            _mean(np.log(sizes), np.diff(frames, prepend=-1) != 0),
            _mean(colours, np.diff(places, prepend=-1) != 0),
        )

    def take(self, numbers: np.ndarray) -> Ends:
        return Ends(*(each[numbers] for each in self))


def _mean(values: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Average (tracklet, step, field) over the steps that are `counted`."""
    return np.einsum("nsf,ns->nf", values, counted / np.maximum(counted.sum(axis=1, keepdims=True), 1))


def link_costs(before: Ends, after: Ends) -> np.ndarray:
    """Return the cost of each pair: a negative log likelihood with heavy tails, which is 0 for a perfect match."""
    elapsed, shift = np.maximum(after.frame - before.frame, 1), after.centre - before.centre
    share = (before.support + 1e-9) / (before.support + after.support + 2e-9)
    spread, miss = 1 + _PLACE * np.exp((before.log_size[:, 2] + after.log_size[:, 2]) / 2), 0
    for end, weight in (before, share), (after, 1 - share):
        spread += weight * (_SWERVE * np.hypot(*end.velocity.T) * elapsed + end.jitter * np.sqrt(elapsed))
        miss += weight[:, None] * (shift - end.velocity * elapsed[:, None]) ** 2
    resized = np.mean((before.log_size - after.log_size) ** 2, axis=1) / _RESIZE**2
    recoloured = ((before.log_colour - after.log_colour) / _RECOLOUR) ** 2
    return np.asarray(
        _MOTION_WEIGHT * np.log1p(miss / spread[:, None] ** 2).sum(axis=1)
        + _SIZE_WEIGHT * np.log1p(resized)
        + _COLOUR_WEIGHT * np.log1p(recoloured.sum(axis=1) / max(recoloured.shape[1], 1))
    )
