"""Codes, outliers, masks and objects of a range of frames, from one frozen background."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ormf.kernels.compiling import kernel, leaf
from ormf.kernels.threads import run_ranges, share_out
from ormf.kernels.tiles import add_combination, new_tile
from ormf.learner import CUTOFF
from ormf.recycling import Recycler
from ormf.video.background.fitting import pad_codes
from ormf.video.background.model import Background
from ormf.video.grid import read_only
from ormf.video.masks import regions

HALO = 1
"""Frames on each side of a range that its masks depend on."""
MOST_LEFT_OUT = 5.5
"""Grey levels: the largest mean residual, in any row of a frame, that the outliers leave out."""
RIM_SHARE = np.float32(0.35)
"""In a cell on an object's rim, a pixel is kept if its residual is this share of the cell's largest."""

_ROWS_A_TURN, _FRAMES_A_TURN = 12, 2
_ZERO, _HALF = np.float32(0), np.float32(0.5)


@dataclass(frozen=True)
class Separation:
    codes: np.ndarray
    outliers: np.ndarray
    """(frame, feature): int16 for uint8 frames, else float32."""
    scores: np.ndarray
    masks: np.ndarray
    objects: np.ndarray
    """(frame, object, field): `regions.OBJECT_FIELDS` in pixels, the largest first, then rows of zeros."""
    n_outliers: int


def outlier_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.int16 if dtype == np.uint8 else np.float32)


@leaf
def _keep_large(
    residual: np.ndarray, limits: np.ndarray, most: np.float32, whole: bool, out: np.ndarray
) -> None:
    """Keep the residuals past their limits, which are halved until what is left out is small enough."""
    factor = np.float32(1)
    while True:
        left_out = _ZERO
        for j in range(len(out)):
            size = abs(residual[j])
            kept = (size > limits[j] * factor) & (size < np.inf)
            left_out += size if size <= limits[j] * factor else _ZERO
            value = residual[j] if kept else _ZERO
            out[j] = np.rint(value) if whole else value
        if not left_out > most * np.float32(len(out)):
            return
        factor *= _HALF


@leaf
def _split_line(
    values: np.ndarray,
    amounts: np.ndarray,
    dictionary: np.ndarray,
    start: int,
    limits: np.ndarray,
    most: np.float32,
    residual: np.ndarray,
    cells: np.ndarray,
    row: int,
    cell: int,
    outliers: np.ndarray,
    masks: np.ndarray,
) -> int:
    """One row of pixels, from feature `start`, in every frame."""
    whole, count = outliers.itemsize == 2, 0
    for i in range(len(values)):
        pixels, out, kept = values[i, start:], outliers[i, start : start + len(residual)], np.int32(0)
        for j in range(len(residual)):
            residual[j] = pixels[j]
        add_combination(residual, amounts[i], dictionary, start)
        _keep_large(residual, limits, most, whole, out)
        _keep_covered(residual, cells[i, row], cell, whole, out, masks[i, start // len(residual)])
        for j in range(len(out)):
            kept = np.int32(kept + (out[j] != 0))
        count += int(kept)
    return count


@kernel
def split_rows(
    images: np.ndarray,
    codes: np.ndarray,
    dictionary: np.ndarray,
    cell: int,
    cell_limits: np.ndarray,
    most: np.float32,
    cells: np.ndarray,
    outliers: np.ndarray,
    masks: np.ndarray,
    first: int,
    last: int,
) -> int:
    """See `reference.split`, for rows of cells `first:last`. `masks` is zero on entry.

    Returns the number of outliers."""
    n_frames, height, width, channels = images.shape
    line, amounts, frames, count = width * channels, pad_codes(-codes), images.reshape(n_frames, -1), 0
    residual, limits = new_tile(1, line)[0], new_tile(1, line)[0]
    for row in range(first, last):
        for x in range(cells.shape[2]):
            for j in range(x * cell * channels, min((x + 1) * cell * channels, line)):
                limits[np.uint64(j)] = cell_limits[row, x]
        for y in range(row * cell, min((row + 1) * cell, height)):
            count += _split_line(
                frames,
                amounts,
                dictionary,
                y * line,
                limits,
                most,
                residual,
                cells,
                row,
                cell,
                outliers,
                masks,
            )
    return count


@leaf
def _keep_covered(
    residual: np.ndarray, cells: np.ndarray, cell: int, whole: bool, out: np.ndarray, mask: np.ndarray
) -> None:
    channels, remaining, x = len(out) // len(mask), np.int32(0), 0
    for j in range(len(cells)):
        remaining = np.int32(remaining + cells[j])
    while remaining:
        while not cells[np.uint64(x)]:
            x += 1
        start = x
        while x < len(cells) and cells[np.uint64(x)]:
            x += 1
        remaining = np.int32(remaining - (x - start))
        pixels = mask[start * cell : x * cell]
        for j in range(len(pixels)):
            pixels[j] = True
        values = slice(start * cell * channels, x * cell * channels)
        source, target = residual[values], out[values]
        for j in range(len(target)):
            value = source[j] if abs(source[j]) < np.inf else _ZERO
            target[j] = np.rint(value) if whole else value


@kernel
def trim_rims(outliers: np.ndarray, cells: np.ndarray, cell: int, masks: np.ndarray) -> None:
    """See `reference.trim_rims`. `outliers` is (frame, y, x, channel)."""
    n_rows, n_columns = cells.shape[1:]
    sizes = np.empty((cell, cell), np.float32)
    for i in range(len(cells)):
        for row in range(n_rows):
            above, here, below = cells[i, max(row - 1, 0)], cells[i, row], cells[i, min(row + 1, n_rows - 1)]
            covered = np.uint8(0)
            for column in range(n_columns):
                covered = np.uint8(covered | here[column])
            for column in range(n_columns if covered else 0):
                if not here[column] or (
                    above[column]
                    and below[column]
                    and here[max(column - 1, 0)]
                    and here[min(column + 1, n_columns - 1)]
                ):
                    continue
                top, left, largest = row * cell, column * cell, _ZERO
                height, width = min(cell, masks.shape[1] - top), min(cell, masks.shape[2] - left)
                for y in range(height):
                    for x in range(width):
                        sizes[y, x] = 0
                        for channel in range(outliers.shape[3]):
                            sizes[y, x] += abs(np.float32(outliers[i, top + y, left + x, channel]))
                        largest = max(largest, sizes[y, x])
                for y in range(height):
                    for x in range(width):
                        masks[i, top + y, left + x] = sizes[y, x] >= RIM_SHARE * largest


def encode(
    background: Background,
    frames: np.ndarray,
    before: Sequence[np.ndarray] = (),
    after: Sequence[np.ndarray] = (),
    region: np.ndarray | None = None,
    recycler: Recycler | None = None,
) -> Separation:
    """Separate `frames`, with the halo `before` and `after` them.

    `region` marks the pixels that are watched.
    """
    grid, cell, n_frames = background.grid, background.grid.cell, len(frames)
    first, last = len(before), len(before) + n_frames
    recycler = recycler or Recycler()
    seen = background.compare([*before, *frames, *after], recycler)
    images, codes = read_only(grid.images(frames)), seen.codes[first:last]

    watched = np.ones(grid.shape, bool) if region is None else grid.touched(region)
    limits = regions.Limits.for_cells(grid.n_cells)
    cells = recycler.empty((n_frames, *grid.shape), np.uint8, "cells")
    objects = np.zeros((n_frames, regions.N_OBJECTS, len(regions.OBJECT_FIELDS)), np.int32)
    run_ranges(
        lambda a, b: regions.keep_objects(seen.kinds, first + a, watched, limits, cells[a:b], objects[a:b]),
        n_frames,
        cells.size,
    )
    objects *= np.array([cell, cell, cell, cell, cell * cell], np.int32)
    np.minimum(objects[..., 2:4], (grid.height, grid.width), out=objects[..., 2:4], casting="unsafe")

    outliers = recycler.empty(frames.shape, outlier_dtype(frames.dtype), "outliers")
    masks = recycler.empty((n_frames, grid.height, grid.width), bool, "masks")
    masks.fill(False)
    cell_limits = (np.float64(CUTOFF / grid.gain) / background.per_noise).astype(np.float32)
    inputs = (
        images,
        codes,
        read_only(background.dictionary),
        cell,
        cell_limits,
        np.float32(MOST_LEFT_OUT * grid.level),
    )
    counts: list[int] = []
    share_out(
        lambda *rows: counts.append(split_rows(*inputs, cells, outliers, masks, *rows)),
        grid.shape[0],
        _ROWS_A_TURN,
        outliers.size,
    )
    if cell > 1:
        residuals = grid.images(outliers)
        share_out(
            lambda a, b: trim_rims(residuals[a:b], cells[a:b], cell, masks[a:b]),
            n_frames,
            _FRAMES_A_TURN,
            masks.size,
        )
        if region is not None:
            masks &= region
    return Separation(codes, outliers, seen.scores[first:last], masks, objects, sum(counts))
