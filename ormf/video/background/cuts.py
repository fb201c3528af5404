"""Scene cuts: the picture changes at once, nearly everywhere, and stays changed."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ormf.video.grid import GAP, STEPS

_ACROSS = 40  # thumbnails this coarse hardly notice jitter
_FLAT = 0.5 * STEPS  # the size of a gradient that is mere noise
_UNLIKE = 0.3
_ABRUPT = 4.0  # times the change between the frames around
_CHANGE = 8 * STEPS
_WITNESSES = 3


def thumbnails(pictures: np.ndarray) -> np.ndarray:
    n_pictures, _, height, width = pictures.shape
    side = max(1, min(max(height, width) // _ACROSS, height, width))
    rows, columns = height // side, width // side
    green = pictures[:, 1, : rows * side, : columns * side]
    bands = (green * (green != GAP)).reshape(n_pictures, rows, side, -1).sum(axis=2, dtype=np.float32)
    return bands.reshape(n_pictures, rows, columns, side).mean(axis=3) / side


def likeness(thumbs: np.ndarray) -> np.ndarray:
    """The correlation between the gradients of each pair of thumbnails, which light leaves alone."""
    slopes = np.hstack([np.diff(thumbs, axis=axis).reshape(len(thumbs), -1) for axis in (1, 2)])
    slopes = np.copysign(np.sqrt(np.abs(slopes)), slopes)  # or one bright car would outvote the scene
    products = slopes @ slopes.T / max(slopes.shape[1], 1) + _FLAT
    sizes = np.sqrt(np.diag(products))
    return products / np.outer(sizes, sizes)


def _jumps(thumbs: np.ndarray) -> np.ndarray:
    """How much most of the picture changes from each thumbnail to the next."""
    return np.median(np.abs(np.diff(thumbs.reshape(len(thumbs), -1), axis=0)), axis=1)


def first_cut(
    indices: np.ndarray, thumbs: np.ndarray, read_thumbs: Callable[[int, int], np.ndarray], n_frames: int
) -> int | None:
    """The first frame of another scene, given the thumbnails of some frames.

    Frames between two of them are read only where none of the next few is like any of the last few.
    """
    alike = likeness(thumbs)
    for i in np.flatnonzero(_jumps(thumbs) > _CHANGE) + 1:
        if alike[max(i - _WITNESSES, 0) : i, i : i + _WITNESSES].max() < _UNLIKE:
            first, last = int(indices[i - 1]) + 1, int(indices[i])
            between = read_thumbs(first, min(last + 2, n_frames))
            jumps = _jumps(np.concatenate([thumbs[i - 1 : i], between]))
            k = int(np.argmax(jumps[: last - first + 1]))
            if len(jumps) > 1 and jumps[k] > max(_CHANGE, _ABRUPT * np.median(np.delete(jumps, k))):
                return first + k
    return None
