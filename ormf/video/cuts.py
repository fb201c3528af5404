"""Scene cuts: the picture changes at once, nearly everywhere, and stays changed."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ormf.video.grid import GAP, STEPS

_ACROSS = 40  # thumbnails this coarse hardly notice jitter
_FLAT = (1.0 * STEPS) ** 2  # the energy of a gradient that is mere noise
_UNLIKE, _ALIKE = 0.35, 0.7
_CHANGE = 8 * STEPS
_WITNESSES = 3


def thumbnails(pictures: np.ndarray) -> np.ndarray:
    n_pictures, _, height, width = pictures.shape
    side = max(1, min(max(height, width) // _ACROSS, height, width))
    rows, columns = height // side, width // side
    green = pictures[:, 1, : rows * side, : columns * side]
    bands = np.where(green == GAP, 0, green).reshape(n_pictures, rows, side, -1).sum(axis=2, dtype=np.float32)
    return bands.reshape(n_pictures, rows, columns, side).mean(axis=3) / side


def likeness(thumbs: np.ndarray) -> np.ndarray:
    """The correlation between the gradients of each pair of thumbnails, which light leaves alone."""
    slopes = np.hstack([np.diff(thumbs, axis=axis).reshape(len(thumbs), -1) for axis in (1, 2)])
    products = slopes @ slopes.T / max(slopes.shape[1], 1) + _FLAT
    sizes = np.sqrt(np.diag(products))
    return products / np.outer(sizes, sizes)


def _replaced(before: np.ndarray, after: np.ndarray) -> bool:
    return bool(np.mean(np.abs(after - before) > _CHANGE) > 0.5)


def first_cut(
    indices: np.ndarray, thumbs: np.ndarray, read_thumbs: Callable[[int, int], np.ndarray], n_frames: int
) -> int | None:
    """The first frame of another scene, given the thumbnails of some frames.

    Frames between two of them are read only where none of the next few is like any of the last few.
    """
    alike = likeness(thumbs)
    for i in range(1, len(indices)):
        across = alike[max(i - _WITNESSES, 0) : i, i : i + _WITNESSES]
        if across.max() < _UNLIKE and _replaced(thumbs[i - 1], thumbs[i]):
            first = int(indices[i - 1]) + 1
            between = np.concatenate(
                [thumbs[i - 1 : i], read_thumbs(first, min(int(indices[i]) + 2, n_frames))]
            )
            steps = np.diag(likeness(between), 1)
            for k in range(len(steps) - 1):
                if steps[k] < _UNLIKE and steps[k + 1] > _ALIKE and _replaced(between[k], between[k + 1]):
                    return first + k
    return None
