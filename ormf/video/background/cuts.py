"""Where one scene ends and another begins: a cut, a switch to night vision, or a dissolve."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ormf.video.background import lighting, thumbnails
from ormf.video.grid import STEPS, Grid

ReadPictures = Callable[[np.ndarray], np.ndarray]

CHANGE = 4 * STEPS
"""A difference between thumbnails that is more than noise."""
CONFIRMATIONS = 3
"""Thumbnails on each side that must agree that a change has lasted."""

_UNLIKE = 0.3
_GREYER = 3.0
_ABRUPT = 4.0  # times the change between the frames around
_AROUND = 5  # frames on each side
_NOT_LIGHT = 0.2  # the share of a picture that is new in a way that light does not explain
_UNDER_WAY = 0.3  # of a dissolve's largest step
_MIXTURE_ERROR = 0.2  # of the difference between its ends


class Transition(NamedTuple):
    """Frames `start:stop` are a mixture of two scenes. A cut has none."""

    start: int
    stop: int


def differ_in_colour(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Tell whether only one of two values of `thumbnails.colourfulness` is that of a picture in colour."""
    return np.maximum(first, second) > _GREYER * np.minimum(first, second)


def _are_unlike(thumbs: np.ndarray) -> np.ndarray:
    """Tell for each (thumbnail, thumbnail) pair whether they show other things, or only one is in colour."""
    colour = thumbnails.colourfulness(thumbs)
    return (thumbnails.likeness(thumbs) < _UNLIKE) | differ_in_colour(colour, colour[:, None])


def _cut_between(
    grid: Grid, first: int, last: int, before: np.ndarray, read: ReadPictures, n_frames: int
) -> int | None:
    """Return the frame of `first:last + 1` at which the picture changes at once and by more than its light, if any."""
    frames = np.arange(first, last + 1)
    thumbs = [thumbnails.of(read(frames[i : i + 1])) for i in range(len(frames))]
    cut = first + int(np.argmax(thumbnails.jumps(np.concatenate([before[None], *thumbs]))))
    frames = np.clip(cut + np.arange(-_AROUND, _AROUND), 0, n_frames - 1)
    around = read(frames)
    near = thumbnails.of(around)
    jumps = thumbnails.jumps(near)
    usual = np.quantile(jumps[np.diff(frames) > 0], 0.6, method="lower") if frames[0] < frames[-1] else 0
    if jumps[_AROUND - 1] <= max(CHANGE / 2, _ABRUPT * usual):  # a switch may take three frames
        return None
    earlier, across, later = (
        lighting.unexplained(grid, *around[[i, j]]) for i, j in ((0, 3), (3, 6), (6, 9))
    )
    return cut if _are_unlike(near[[3, 6]])[0, 1] or across > min(earlier, later) + _NOT_LIGHT else None


def _progress(thumbs: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Return how far most of each thumbnail is on the way from `old`, at 0, to `new`, at 1."""
    telling = np.abs(new - old) > CHANGE
    return (
        np.median((thumbs - old)[:, telling] / (new - old)[telling], axis=1)
        if telling.any()
        else np.zeros(len(thumbs))
    )


def _dissolve_at(indices: np.ndarray, thumbs: np.ndarray, i: int, read: ReadPictures) -> Transition | None:
    """Return the dissolve, if it is one, that has taken the picture from the first thumbnail to thumbnail `i`."""
    steps, first, last = np.diff(_progress(thumbs, thumbs[0], thumbs[i])) / np.diff(indices), i - 1, i
    least = _UNDER_WAY * steps[max(i - CONFIRMATIONS, 0) : i].max()
    while first > 0 and steps[first - 1] > least:
        first -= 1
    while last < len(steps) and steps[last] > least:
        last += 1
    old, new = thumbs[first], thumbs[last]
    for frame in np.unique(np.linspace(indices[first], indices[last], 18).round().astype(np.int64))[1:-1]:
        thumb = thumbnails.of(read(frame[None]))
        (share,) = _progress(thumb, old, new)
        error = thumbnails.difference(thumb[0], old + share * (new - old))
        if 0.25 < share < 0.75 and error < _MIXTURE_ERROR * thumbnails.difference(old, new):
            return Transition(int(indices[max(first - 1, 0)]), int(indices[min(last + 1, len(steps))]))
    return None


def first_transition(
    grid: Grid, indices: np.ndarray, thumbs: np.ndarray, read: ReadPictures, n_frames: int
) -> Transition | None:
    """Return the first change of scene among the thumbnails of some frames. Others are read only near a likely one."""
    unlike, jumps, tried = _are_unlike(thumbs), thumbnails.jumps(thumbs), False
    for i in range(1, len(thumbs)):
        before, after = slice(max(i - CONFIRMATIONS, 0), i), slice(i, i + CONFIRMATIONS)
        unrest = np.concatenate([jumps[before][:-1], jumps[after][:-1], [0]]).mean()
        least = max(CHANGE, 2 * unrest)
        is_large = (
            jumps[i - 1] > least and thumbnails.difference(thumbs[before, None], thumbs[after]).min() > least
        )
        if is_large or unlike[before, after].all():
            cut = _cut_between(grid, indices[i - 1] + 1, indices[i], thumbs[i - 1], read, n_frames)
            if cut is not None:
                return Transition(int(cut), int(cut))
        has_left = bool(unlike[: min(i, CONFIRMATIONS), after].all())
        if has_left and not tried and (dissolve := _dissolve_at(indices, thumbs, i, read)):
            return dissolve
        tried = has_left
    return None
