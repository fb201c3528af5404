"""Pictures so small that jitter and noise hardly show, by which scenes are told apart."""

from __future__ import annotations

import numpy as np

from ormf.kernels.compiling import kernel
from ormf.kernels.threads import share_out
from ormf.video.grid import GAP, STEPS

_ACROSS = 40
_FLAT = 0.5 * STEPS  # the size of a gradient that is mere noise


@kernel
def _block_means(picture: np.ndarray, side: int, out: np.ndarray) -> None:
    sums = np.empty(picture.shape[2], np.int32)
    for plane, row in np.ndindex(out.shape[:2]):
        sums.fill(0)
        for y in range(row * side, (row + 1) * side):
            values = picture[plane, y]
            for x in range(len(sums)):
                sums[x] = np.int32(sums[x] + values[x] * (values[x] != GAP))
        for column in range(out.shape[2]):
            total = 0
            for x in range(column * side, (column + 1) * side):
                total += sums[np.uint64(x)]
            out[plane, row, column] = total / side**2


def of(pictures: np.ndarray) -> np.ndarray:
    """Shrink (picture, 3, y, x) to about 40 cells across. A gap counts as black."""
    height, width = pictures.shape[2:]
    side = max(1, min(max(height, width) // _ACROSS, height, width))
    thumbs = np.empty((len(pictures), 3, height // side, width // side), np.float32)
    share_out(lambda i, _: _block_means(pictures[i], side, thumbs[i]), len(pictures), 1, pictures.size)
    return thumbs


def likeness(thumbs: np.ndarray) -> np.ndarray:
    """Return the (thumbnail, thumbnail) correlations of the gradients, which a change of light leaves alone."""
    slopes = np.hstack([np.diff(thumbs[:, 1], axis=axis).reshape(len(thumbs), -1) for axis in (1, 2)])
    slopes = np.copysign(np.sqrt(np.abs(slopes)), slopes)  # or one bright car would outvote the scene
    products = slopes @ slopes.T / max(slopes.shape[1], 1) + _FLAT
    sizes = np.sqrt(np.diag(products))
    return products / np.outer(sizes, sizes)


def difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the median difference between thumbnails, which broadcast."""
    sizes = np.abs(first - second).max(axis=-3)
    return np.median(sizes.reshape(*sizes.shape[:-2], sizes.shape[-2] * sizes.shape[-1]), axis=-1)


def jumps(thumbs: np.ndarray) -> np.ndarray:
    """Return the `difference` between each thumbnail and the next."""
    return difference(thumbs[:-1], thumbs[1:])


def colourfulness(thumbs: np.ndarray) -> np.ndarray:
    """Return how much the hue varies over each thumbnail. In night vision it does not, whatever the tint."""
    hues = thumbs[:, ::2] - thumbs[:, 1:2]
    return np.abs(hues - np.median(hues, axis=(2, 3), keepdims=True)).mean(axis=(1, 2, 3)) + _FLAT
