"""The working picture on which masks are decided: three planes of int16, at a bounded resolution.

It gives every input the same units, so that one set of thresholds serves 8-bit, 16-bit and float video, and
it keeps the cost of a mask level from 720p up.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from ormf.kernels.compiling import kernel, leaf, read_only
from ormf.kernels.threads import share_out

Frames = np.ndarray | Sequence[np.ndarray]
"""Each is a flat row. A list of them need not be copied together."""

STEPS = 8
"""Working values in one grey level. int16 then holds 16 times the range of the first frames."""
GAP = -32768
LARGEST = np.float32(32767)

_MOST_CELLS = 240_000  # just above 640 × 360
_N_PROBES = 1024


def cell_size(height: int, width: int) -> int:
    """Return the side, in pixels, of the squares that are averaged into one working cell."""
    return math.ceil(math.sqrt(height * width / _MOST_CELLS))


def rounded(values: np.ndarray, step: float | np.ndarray = STEPS / 4) -> np.ndarray:
    """Round to multiples of `step`, by default an eighth of the least noise. What is learned then compresses well."""
    out = np.asarray(values / np.float32(step), np.float32)
    np.rint(out, out=out)
    out *= step
    out += 0  # which turns a negative zero positive
    return out


@leaf
def _part_planes(values: np.ndarray, channels: int, planes: np.ndarray) -> None:
    """Copy a row of pixels to (plane, x), repeating the last pixel to the end."""
    width = len(values) // channels
    red, green, blue = planes[0], planes[1], planes[2]
    if channels == 3:  # a constant stride and unsigned indices, which LLVM parts 16 at a time
        for x in range(width):
            red[x], green[x] = values[np.uint64(3 * x)], values[np.uint64(3 * x + 1)]
            blue[x] = values[np.uint64(3 * x + 2)]
    else:
        for plane in range(3):
            row, source = planes[plane], values[plane if plane < channels else 0 :]
            for x in range(width):
                row[x] = source[np.uint64(x * channels)]
    for x in range(width, len(red)):
        red[x], green[x], blue[x] = red[x - 1], green[x - 1], blue[x - 1]


@leaf
def _sum_runs(values: np.ndarray, cell: int, sums: np.ndarray) -> None:
    if cell == 2:
        for x in range(len(sums)):
            sums[x] = values[np.uint64(2 * x)] + values[np.uint64(2 * x + 1)]
    elif cell == 3:
        for x in range(len(sums)):
            sums[x] = values[np.uint64(3 * x)] + values[np.uint64(3 * x + 1)] + values[np.uint64(3 * x + 2)]
    else:
        for x in range(len(sums)):
            total = np.float32(0)
            for right in range(cell):
                total += values[np.uint64(x * cell + right)]
            sums[x] = total


@leaf
def _part_bytes(values: np.ndarray, planes: np.ndarray) -> None:
    red, green, blue = planes[0], planes[1], planes[2]
    for x in range(len(red)):
        red[x], green[x] = STEPS * values[np.uint64(3 * x)], STEPS * values[np.uint64(3 * x + 1)]
        blue[x] = STEPS * values[np.uint64(3 * x + 2)]


@kernel
def _shrink(
    images: np.ndarray, cell: int, gain: float, bias: float, column_sums: np.ndarray, out: np.ndarray
) -> None:
    n_frames, height, _, channels = images.shape
    rows, width = images.reshape(n_frames, height, -1), out.shape[3]
    planes, run_sums = np.empty((3, width * cell), column_sums.dtype), np.empty(width, column_sums.dtype)
    factor, shift = np.float32(gain / cell**2), np.float32(bias)
    for i in range(n_frames):
        if images.itemsize == 1 and channels == 3 and cell == 1 and gain == STEPS and bias == 0:
            _part_bytes(rows[i].reshape(-1), out[i].reshape(3, -1))  # nothing to sum or round
            continue
        for y in range(out.shape[2]):
            column_sums.fill(0)
            for below in range(cell):  # cells that overhang the frame repeat its last row
                pixels = rows[i, min(y * cell + below, height - 1)]
                for j in range(len(pixels)):
                    column_sums[j] += pixels[j]
            _part_planes(column_sums, channels, planes)
            for plane in range(3):
                if cell > 1:
                    _sum_runs(planes[plane], cell, run_sums)
                row, sums = out[i, plane, y], run_sums if cell > 1 else planes[plane]
                if out.itemsize > 2:
                    for x in range(width):
                        row[x] = np.float32(sums[x]) * factor - shift
                    continue
                for x in range(width):
                    value = np.rint(np.float32(sums[x]) * factor - shift)
                    bounded = min(max(value, -LARGEST), LARGEST)
                    row[x] = np.int32(bounded if abs(value) < np.inf else np.float32(GAP))


def shrink_frames(images: np.ndarray, cell: int, gain: float, bias: float, out: np.ndarray) -> None:
    """Fill in (frame, 3, y, x) with the cell means of (frame, y, x, channel), times `gain`, less `bias`.

    In int16 the result is rounded, and a cell that holds a gap is `GAP`.
    """
    sum_type = np.uint16 if images.dtype == np.uint8 and cell <= 16 else np.float32
    _shrink(read_only(images), cell, gain, bias, np.empty(images[0, 0].size, sum_type), out)


@dataclass(frozen=True)
class Grid:
    """How frames of one size and range of values map to working pictures."""

    height: int
    width: int
    channels: int
    black: float = 0.0
    level: float = 1.0
    """One grey level in the input's units: 1/255 of the way from `black` to white."""
    ceiling: float = float(LARGEST)
    """The working value at which the camera saturates, where that is known."""

    @classmethod
    def fit(cls, shape: tuple[int, int, int], frames: np.ndarray) -> Grid:
        """Make the grid for some frames. 8-bit video has known limits, and those of any other are read from its
        values.
        """
        if frames.dtype == np.uint8:
            return cls(*shape, ceiling=255.0 * STEPS)
        pixels = frames.reshape(-1, shape[2])
        values = pixels[:: 1 + 2 * (len(pixels) // 400_000), :3].astype(np.float64)
        values = values[np.isfinite(values)]
        if not len(values):
            return cls(*shape)
        black, white = np.quantile(values, [0.001, 0.999])
        return cls(*shape, float(black), float(white - black or np.ptp(values) or abs(black) or 255) / 255)

    @cached_property
    def cell(self) -> int:
        return cell_size(self.height, self.width)

    @cached_property
    def shape(self) -> tuple[int, int]:
        return math.ceil(self.height / self.cell), math.ceil(self.width / self.cell)

    @property
    def n_cells(self) -> int:
        return math.prod(self.shape)

    @property
    def has_detail(self) -> bool:
        """Whether frames hold more than their working pictures."""
        return self.cell > 1 or self.channels > 3

    @property
    def is_8_bit(self) -> bool:
        return self.ceiling == 255 * STEPS

    @property
    def finest_step(self) -> float:
        """The working values to which atoms are rounded: a quarter of a grey level in 8 bits, else an eighth."""
        return STEPS / 4 if self.is_8_bit else 1

    @property
    def gain(self) -> float:
        return STEPS / self.level

    @property
    def bias(self) -> float:
        return self.black * self.gain

    def length(self, share: float) -> int:
        """Convert a share of the picture's size to a number of cells, which is at least one."""
        return max(1, round(share * math.sqrt(self.n_cells)))

    def images(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(len(rows), self.height, self.width, self.channels)

    def pictures(self, frames: Frames) -> np.ndarray:
        """Convert frames to working pictures, of shape (frame, 3, y, x)."""
        out = np.empty((len(frames), 3, *self.shape), np.int16)
        self.shrink(frames, out)
        return out

    def shrink(self, frames: Frames, out: Sequence[np.ndarray] | np.ndarray) -> None:
        size = len(frames) * self.height * self.width * self.channels
        share_out(lambda i, _: self.picture(frames[i], out[i]), len(frames), 1, size)

    def picture(self, frame: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Convert one frame to a (3, y, x) picture, on the calling thread."""
        out = np.empty((3, *self.shape), np.int16) if out is None else out
        shrink_frames(self.images(frame[None]), self.cell, self.gain, self.bias, out[None])
        return out

    def lines(self, planes: np.ndarray) -> np.ndarray:
        """Convert (..., plane, y, x) to (..., y, value), with each row of cells as a row of pixels. A fourth channel
        is 0.
        """
        *others, _, rows, _ = planes.shape
        cells = np.zeros((*others, rows, self.shape[1], self.channels), planes.dtype)
        for channel in range(min(self.channels, 3)):
            cells[..., channel] = planes[..., channel, :, :]
        return cells.take(np.arange(self.width) // self.cell, axis=-2).reshape(*others, rows, -1)

    def touched(self, pixels: np.ndarray) -> np.ndarray:
        """Mark the cells that hold any of the marked (y, x) pixels."""
        rows = np.logical_or.reduceat(pixels, np.arange(0, self.height, self.cell), axis=0)
        return np.logical_or.reduceat(rows, np.arange(0, self.width, self.cell), axis=1)

    @cached_property
    def probes(self) -> np.ndarray:
        """The flat numbers of a few cells that stand for the picture, one from each of equal parts of it."""
        edges = np.linspace(0, self.n_cells, min(_N_PROBES, self.n_cells) + 1).astype(np.int64)
        return np.random.default_rng(0).integers(edges[:-1], edges[1:])

    def probed(self, pictures: np.ndarray) -> np.ndarray:
        """Return the values at the probes, in place of the last two axes."""
        return pictures.reshape(*pictures.shape[:-2], -1).take(self.probes, axis=-1)


def widen(cells: np.ndarray, radius: int) -> np.ndarray:
    """Dilate the last two axes of a mask by a square."""
    square, wider = np.ones((2 * radius + 1,) * 2, np.uint8), np.empty(cells.shape, np.uint8)
    for index in np.ndindex(cells.shape[:-2]):
        cv2.dilate(cells[index].view(np.uint8), square, wider[index])
    return wider.view(bool)
