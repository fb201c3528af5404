"""A first, smooth filling of masked pixels, for holes of any size."""

from __future__ import annotations

import numpy as np

from ormf.kernels.compiling import compiled

_SWEEPS = 8  # each size only has to smooth what the size below it could not resolve


def fill_smoothly(image: np.ndarray, holes: np.ndarray) -> None:
    """Fill `holes` in a (y, x, channel) image of integers, in place, from ever smaller copies of it."""
    if not holes.any() or holes.all():
        return
    height, width = ((n + 1) // 2 for n in holes.shape)
    small, small_holes = (
        np.zeros((height, width, image.shape[2]), image.dtype),
        np.ones((height, width), bool),
    )
    _halve(image, holes, small, small_holes)
    fill_smoothly(small, small_holes)
    _relax(image, holes, small)


@compiled()
def _halve(image: np.ndarray, holes: np.ndarray, small: np.ndarray, small_holes: np.ndarray) -> None:
    height, width, channels = image.shape
    for y in range(small.shape[0]):
        for x in range(small.shape[1]):
            for channel in range(channels):
                total, count = 0.0, 0
                for row in range(2 * y, min(2 * y + 2, height)):
                    for column in range(2 * x, min(2 * x + 2, width)):
                        if not holes[row, column]:
                            total += image[row, column, channel]
                            count += 1
                if count:
                    small[y, x, channel] = round(total / count)
                    small_holes[y, x] = False


@compiled()
def _relax(image: np.ndarray, holes: np.ndarray, small: np.ndarray) -> None:
    height, width, channels = image.shape
    for sweep in range(_SWEEPS + 1):
        for y in range(height):
            for x in range(width):
                if not holes[y, x]:
                    continue
                for c in range(channels):
                    if sweep == 0:
                        image[y, x, c] = small[y // 2, x // 2, c]
                        continue
                    total = float(image[max(y - 1, 0), x, c]) + float(image[min(y + 1, height - 1), x, c])
                    total += float(image[y, max(x - 1, 0), c]) + float(image[y, min(x + 1, width - 1), c])
                    image[y, x, c] = round(total / 4)
