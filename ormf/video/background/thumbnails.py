"""Pictures so small that jitter and noise hardly show, by which scenes are told apart."""

from __future__ import annotations

import cv2
import numpy as np

from ormf.video.grid import GAP, STEPS

_ACROSS = 40
_FLAT = 0.5 * STEPS  # the size of a gradient that is mere noise


def of(pictures: np.ndarray) -> np.ndarray:
    """(picture, 3, y, x). A gap counts as black."""
    height, width = pictures.shape[2:]
    side = max(1, min(max(height, width) // _ACROSS, height, width))
    rows, columns = height // side, width // side
    thumbs = np.empty((len(pictures), 3, rows, columns), np.float32)
    for index in np.ndindex(thumbs.shape[:2]):
        plane = pictures[index][: rows * side, : columns * side]
        plane = plane * (plane != GAP) if plane.min() == GAP else plane
        thumbs[index] = cv2.resize(plane, (columns, rows), interpolation=cv2.INTER_AREA)
    return thumbs


def likeness(thumbs: np.ndarray) -> np.ndarray:
    """The correlation between the gradients of each pair of thumbnails, which light leaves alone."""
    slopes = np.hstack([np.diff(thumbs[:, 1], axis=axis).reshape(len(thumbs), -1) for axis in (1, 2)])
    slopes = np.copysign(np.sqrt(np.abs(slopes)), slopes)  # or one bright car would outvote the scene
    products = slopes @ slopes.T / max(slopes.shape[1], 1) + _FLAT
    sizes = np.sqrt(np.diag(products))
    return products / np.outer(sizes, sizes)


def difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """How much most of the picture differs between thumbnails, which broadcast."""
    sizes = np.abs(first - second).max(axis=-3)
    return np.median(sizes.reshape(*sizes.shape[:-2], sizes.shape[-2] * sizes.shape[-1]), axis=-1)


def jumps(thumbs: np.ndarray) -> np.ndarray:
    return difference(thumbs[:-1], thumbs[1:])


def colourfulness(thumbs: np.ndarray) -> np.ndarray:
    """How much the hue varies over each thumbnail. Night vision has none, whatever its tint."""
    hues = thumbs[:, ::2] - thumbs[:, 1:2]
    return np.abs(hues - np.median(hues, axis=(2, 3), keepdims=True)).mean(axis=(1, 2, 3)) + _FLAT
