"""What the working grid leaves out of a large frame: how each pixel differs from its cell."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ormf.kernels.compiling import kernel, read_only
from ormf.kernels.threads import run_ranges
from ormf.video.background import canvas
from ormf.video.background.sampling import Sample
from ormf.video.grid import GAP, Grid, rounded

_ZERO, _ONE = np.float32(0), np.float32(1)
_KEPT = np.float32(0.5)  # the old detail counts as so many frames, which holds it where it is hidden


@kernel
def learn_rows(
    images: np.ndarray,
    pictures: np.ndarray,
    excluded: np.ndarray,
    gains: np.ndarray,
    cell: int,
    gain: float,
    bias: float,
    texture: np.ndarray,
    grain: np.ndarray,
    first: int,
    last: int,
) -> None:
    """Regress each pixel less its cell on `gains`, in place, in rows of cells `first:last`."""
    n_frames, height, width, channels = images.shape
    line, factor, lines = width * channels, np.float32(gain), images.reshape(n_frames, height, -1)
    means, shown = np.empty((n_frames, line), np.float32), np.empty((n_frames, line), np.float32)
    sums = np.empty((6, line), np.float32)
    products, weights, squares, counts, left, freedom = sums[0], sums[1], sums[2], sums[3], sums[4], sums[5]
    for row in range(first, last):
        for i in range(n_frames):
            for channel in range(channels):
                values, mean, is_shown = (
                    pictures[i, min(channel, 2), row],
                    means[i, channel:],
                    shown[i, channel:],
                )
                for x in range(len(values)):
                    value = np.float32(values[x] + bias if channel < 3 else 0)
                    weight = _ZERO if excluded[i, row, x] or values[x] == GAP else _ONE
                    for pixel in range(x * cell, min((x + 1) * cell, width)):
                        mean[np.uint64(pixel * channels)], is_shown[np.uint64(pixel * channels)] = (
                            value,
                            weight,
                        )
        sums[4:] = 0
        for y in range(row * cell, min((row + 1) * cell, height)):
            sums[:4] = 0
            for i in range(n_frames):
                pixels, mean, is_shown, amount = lines[i, y], means[i], shown[i], gains[i]
                for j in range(line):
                    difference = np.float32(pixels[j]) * factor - mean[j]
                    weight = is_shown[j] if abs(difference) < np.inf else _ZERO
                    difference = difference if weight > 0 else _ZERO
                    products[j] += amount * difference
                    weights[j] += amount * amount * weight
                    squares[j] += difference * difference
                    counts[j] += weight
            old = texture[y]
            for j in range(line):
                kept = _KEPT if old[j] != 0 else np.float32(1e-6)
                old[j] = (products[j] + kept * old[j]) / (weights[j] + kept)
                left[j] += max(
                    squares[j] - products[j] * products[j] / (weights[j] + np.float32(1e-6)), _ZERO
                )
                freedom[j] += max(counts[j] - _ONE, _ZERO)
        old = grain[row]
        for j in range(line):
            old[j] = (left[j] + _KEPT * old[j]) / (freedom[j] + _KEPT)


@dataclass(frozen=True)
class Detail:
    """The fine structure of the background, in working values. Both arrays are empty where a cell is a pixel."""

    texture: np.ndarray
    """(y, value): each pixel less its cell, at a first code of one."""
    grain: np.ndarray
    """(row of cells, value): the standard deviation of that."""

    @classmethod
    def none(cls, grid: Grid) -> Detail:
        rows = (grid.height, grid.shape[0]) if grid.has_detail else (0, 0)
        return cls(*(np.zeros((count, grid.width * grid.channels), np.float32) for count in rows))

    def learn(self, sample: Sample, codes: np.ndarray, excluded: np.ndarray) -> Detail:
        """Return the detail after a sample, which has (picture, atom) `codes` and (picture, y, x) `excluded` cells."""
        grid, whole, path = sample.grid, sample.whole, sample.path
        if not grid.has_detail:
            return self
        images = grid.images(np.stack(sample.frames))
        if path:
            images = images.astype(np.uint8 if images.dtype == np.uint8 else np.float32)
            transforms = canvas.in_pixels(path.transforms[sample.indices[whole] - path.start], grid)
            for image, transform in zip(images, transforms, strict=True):
                image[:] = canvas.onto_canvas(image, transform)
        texture, grain = self.texture.copy(), self.grain**2
        seen = read_only(images), sample.pictures[whole], excluded[whole], codes[whole, 0]
        run_ranges(
            lambda *rows: learn_rows(*seen, grid.cell, grid.gain, grid.bias, texture, grain, *rows),
            grid.shape[0],
            images.size,
        )
        return Detail(rounded(texture, grid.finest_step), rounded(np.sqrt(grain)))
