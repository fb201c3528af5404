"""A camera that is hand-held, pans or zooms: noticing it, following it, and choosing a canvas for its views.

Corners of a key picture are found again in each frame, and the transform that most of them agree on is the
camera's. Everything here is in cells.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np

from ormf.video.grid import STEPS

MOVED = 2.0
"""The cells by which a camera must move to be followed. The atoms follow less by themselves."""
MOST_WIDTH = 1.5
"""The widest canvas, in views. It has a frame's shape, so a wider one would be too coarse."""

_CORNERS, _FEWEST = 200, 12
_FLOW: dict[str, Any] = {"winSize": (16, 16), "maxLevel": 4, "criteria": (3, 8, 0.03)}
_AGREES, _DRAWS = 1.0, 100  # RANSAC's limit, in cells, and its tries
_NEARLY_ALL, _MOST, _CLEARLY = 0.85, 0.4, 1.5
_WORTH_PERSPECTIVE = 1.1  # times the corners that agree without it
_NEW_KEY = 0.15  # of the picture's size
_EXPLAINS = 0.8  # of the difference between two pictures may be left once they are registered


def grey(picture: np.ndarray) -> np.ndarray:
    """Return the green plane of a (3, y, x) picture as 8-bit (y, x)."""
    return cv2.convertScaleAbs(np.maximum(picture[1], 0), alpha=1 / STEPS)


def corners(transforms: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the (..., 2, 4) x and y to which (..., 3, 3) transforms take the corners of a picture."""
    bottom, right = shape[0] - 1, shape[1] - 1
    moved = transforms @ np.array([[0, right, right, 0], [0, 0, bottom, bottom], [1, 1, 1, 1]])
    return moved[..., :2, :] / moved[..., 2:, :]


def distance(transforms: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the furthest that each of (..., 3, 3) transforms moves a corner."""
    return np.abs(corners(transforms, shape) - corners(np.eye(3), shape)).max(axis=(-2, -1))


def _seen_from(image: np.ndarray, transform: np.ndarray, flags: int) -> np.ndarray:
    return cv2.warpPerspective(image, transform, image.shape[::-1], None, flags, cv2.BORDER_REPLICATE)


class Match(NamedTuple):
    transform: np.ndarray
    agreement: float
    """The share of the corners in view that agree with it."""


class Keyframe:
    """A picture that others are registered to."""

    def __init__(self, picture: np.ndarray, n_corners: int = _CORNERS) -> None:
        self.image = grey(picture)
        apart = 0.6 * np.sqrt(self.image.size / n_corners)  # so that no one object has most of them
        found = cv2.goodFeaturesToTrack(self.image, n_corners, 0.002, apart, blockSize=5)
        self.points = np.empty((0, 1, 2), np.float32) if found is None else found

    @property
    def can_register(self) -> bool:
        return len(self.points) >= _FEWEST

    def register(self, image: np.ndarray, guess: np.ndarray) -> Match | None:
        """Return the transform from a grey image to the keyframe, or None if too few corners agree on one."""
        if not self.can_register:
            return None
        guessed = _seen_from(image, guess, cv2.INTER_LINEAR)
        found, is_found, _ = cv2.calcOpticalFlowPyrLK(
            self.image, guessed, self.points, self.points.copy(), **_FLOW
        )
        found = cv2.perspectiveTransform(found, np.linalg.inv(guess))[:, 0]
        usable = (is_found[:, 0] > 0) & ((found >= 0) & (found < image.shape[::-1])).all(axis=1)
        if (n_usable := usable.sum()) < _FEWEST:
            return None
        pairs = found[usable], self.points[usable, 0]
        similar, agree = cv2.estimateAffinePartial2D(*pairs, ransacReprojThreshold=_AGREES, maxIters=_DRAWS)
        if similar is None:
            return None
        transform, most = np.vstack([similar, (0, 0, 1)]), agree.sum()
        if most < n_usable * _NEARLY_ALL:
            perspective, agree = cv2.findHomography(*pairs, cv2.RANSAC, _AGREES, maxIters=_DRAWS)
            if perspective is not None and agree.sum() > max(most * _WORTH_PERSPECTIVE, n_usable * _MOST):
                transform, most = perspective, agree.sum()
        is_sane = distance(transform @ np.linalg.inv(guess), image.shape) < max(image.shape) / 3
        return Match(transform, most / n_usable) if is_sane and most >= max(_FEWEST, n_usable / 6) else None

    def has_moved(self, picture: np.ndarray) -> bool | None:
        """Tell whether the camera has moved, and not only the things in view. Return None if that cannot be told."""
        image = grey(picture)
        if not (match := self.register(image, np.eye(3))):
            return None
        transform = match.transform
        if distance(transform, image.shape) < MOVED:
            return False
        key, before = cv2.blur(self.image, (5, 5)), cv2.blur(image, (5, 5))
        shared = cv2.warpPerspective(np.ones_like(key), transform, key.shape[::-1]) > 0
        left = [
            np.quantile(cv2.absdiff(key, each)[shared][::3], 0.75) + 0.5
            for each in (before, _seen_from(before, transform, cv2.INTER_LINEAR))
        ]
        return bool(left[1] < _EXPLAINS * left[0])


def follow(
    pictures: Iterable[np.ndarray], key: Keyframe, last: np.ndarray
) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield each picture's transform to the first keyframe, and whether it was found, from the frame before's `last`.

    A key is kept while it serves, since each new one adds its error. Then the last frame that was found is next.
    """
    of_key, motion, previous = np.eye(3), np.eye(3), None
    for picture in pictures:
        image, to_key = grey(picture), np.linalg.inv(of_key) @ last
        match = key.register(image, to_key @ motion)
        is_far = match and distance(match.transform, image.shape) > _NEW_KEY * max(image.shape)
        if previous is not None and (is_far or not match or match.agreement < _MOST):
            nearer = Keyframe(previous)
            other = nearer.register(image, motion) or nearer.register(image, np.eye(3))
            if other and (is_far or not match or other.agreement > _CLEARLY * match.agreement):
                key, of_key, match = nearer, last, other
        if match:
            transform = of_key @ match.transform
            transform /= transform[2, 2]
            last, motion, previous = (
                transform,
                _shift_of(np.linalg.inv(last) @ transform, image.shape),
                picture,
            )
        yield last, match is not None


def _shift_of(transform: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return only the shift of a transform, which alone is expected to go on: errors in the rest would build up."""
    shift = np.eye(3)
    shift[:2, 2] = (corners(transform, shape) - corners(np.eye(3), shape)).mean(axis=1)
    return shift


def widths(transforms: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the joint width of the first view, the first two, and so on, in widths of the narrowest of them."""
    views = corners(transforms, shape)
    low, high = views.min(axis=2), views.max(axis=2)
    together = np.maximum.accumulate(high) - np.minimum.accumulate(low)
    return (together / np.minimum.accumulate(high - low)).max(axis=1)


def canvas_for(transforms: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the transform to a canvas that faces the way of the middle view, and just holds them all."""
    facing = np.linalg.inv(transforms[len(transforms) // 2])
    views = corners(facing @ transforms, shape)
    low, high = views.min(axis=(0, 2)), views.max(axis=(0, 2))
    scale = (np.array(shape[::-1]) - 1) / (high - low)
    return (
        np.array([[scale[0], 0, -low[0] * scale[0]], [0, scale[1], -low[1] * scale[1]], [0, 0, 1]]) @ facing
    )


def overhang(transforms: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return how far each view lies outside the canvas, as a share of its size."""
    views = corners(transforms, shape) / (np.array(shape[::-1])[:, None] - 1)
    return np.maximum(-views, views - 1).max(axis=(1, 2))
