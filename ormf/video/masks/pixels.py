"""From cells to pixels: the mask with its rims refined, and the outliers."""

from __future__ import annotations

import numpy as np

from ormf.kernels.compiling import kernel, leaf
from ormf.kernels.tiles import combine, new_tile, prefetch

RIM_SHARE = np.float32(0.35)
"""In a cell on an object's rim, a pixel is kept if its residual is this share of the cell's largest."""

RUN = 128
"""Pixels that are searched for outliers together. Most such runs have none."""

_ZERO = np.float32(0)


@leaf
def _any(values: np.ndarray) -> bool:
    found = np.uint8(0)
    for j in range(len(values)):
        found = np.uint8(found | values[j])
    return bool(found)


@kernel
def draw_mask(
    image: np.ndarray,
    cells: np.ndarray,
    cell: int,
    code: np.ndarray,
    atoms: np.ndarray,
    texture: np.ndarray,
    gain: float,
    mask: np.ndarray,
) -> None:
    """Draw the marked (y, x) `cells` on a `mask` of pixels, which is zero on entry, and refine their rims."""
    (n_rows, n_columns), channels = cells.shape, image.shape[2]
    sizes = np.empty((cell, cell), np.float32)
    for row in range(n_rows):
        above, here, below = cells[max(row - 1, 0)], cells[row], cells[min(row + 1, n_rows - 1)]
        for column in range(n_columns if _any(here) else 0):
            if not here[column]:
                continue
            top, left = row * cell, column * cell
            height, width = min(cell, mask.shape[0] - top), min(cell, mask.shape[1] - left)
            is_inside = (
                above[column]
                & below[column]
                & here[max(column - 1, 0)]
                & here[min(column + 1, n_columns - 1)]
            )
            largest = _ZERO
            for y in range(height):
                for x in range(width):
                    sizes[y, x] = 0
            for channel in range(0 if is_inside else min(channels, 3)):
                mean = _ZERO
                for k in range(len(code)):
                    mean += code[k] * atoms[k, channel, row, column]
                for y in range(height):
                    for x in range(width):
                        expected = mean + code[0] * texture[top + y, (left + x) * channels + channel]
                        size = abs(np.float32(image[top + y, left + x, channel] * gain) - expected)
                        sizes[y, x] += size if size < np.inf else _ZERO
                        largest = max(largest, sizes[y, x])
            for y in range(height):
                for x in range(width):
                    mask[top + y, left + x] = sizes[y, x] >= RIM_SHARE * largest


@leaf
def _keep(
    values: np.ndarray,
    base: np.ndarray,
    amount: np.float32,
    fine: np.ndarray,
    limits: np.ndarray,
    out: np.ndarray,
) -> int:
    """Write the residuals that are past their limits, and 0 for the others. Returns how many are not 0."""
    whole, count = out.itemsize == 2, np.int32(0)
    for j in range(len(out)):
        residual = np.float32(values[j]) + base[j] + amount * fine[j]
        residual = residual if (abs(residual) > limits[j]) & (abs(residual) < np.inf) else _ZERO
        residual = np.rint(residual) if whole else residual
        out[j] = np.int32(residual) if whole else residual
        count = np.int32(count + (residual != _ZERO))
    return int(count)


@leaf
def _is_past(
    values: np.ndarray, base: np.ndarray, amount: np.float32, fine: np.ndarray, limits: np.ndarray
) -> bool:
    count = np.int32(0)
    for j in range(len(values)):
        count = np.int32(count + (abs(np.float32(values[j]) + base[j] + amount * fine[j]) > limits[j]))
    return bool(count)


@leaf
def _open_limits(limits: np.ndarray, mask: np.ndarray, channels: int, out: np.ndarray) -> None:
    """Copy a row's limits with 0 under the mask, where every residual is an outlier."""
    if channels == 3:  # a constant stride, which LLVM vectorises
        for x in range(len(mask)):
            kept = _ZERO if mask[x] else np.float32(1)
            for channel in range(3):
                out[np.uint64(3 * x + channel)] = kept * limits[np.uint64(3 * x + channel)]
    else:
        for j in range(len(mask) * channels):
            out[j] = _ZERO if mask[j // channels] else limits[j]


@leaf
def _split_line(
    values: np.ndarray,
    base: np.ndarray,
    amount: np.float32,
    fine: np.ndarray,
    limits: np.ndarray,
    mask: np.ndarray,
    opened: np.ndarray,
    out: np.ndarray,
    written: np.ndarray,
) -> int:
    channels, count = len(values) // len(mask), 0
    for run in range(len(written)):
        covered, at = mask[run * RUN : (run + 1) * RUN], run * RUN * channels
        here = slice(at, at + RUN * channels)
        if _any(covered) or _is_past(values[here], base[at:], amount, fine[at:], limits[at:]):
            _open_limits(limits[at:], covered, channels, opened)
            count += _keep(values[at:], base[at:], amount, fine[at:], opened, out[here])
            written[run] = True
    return count


@kernel
def split_rows(
    images: np.ndarray,
    codes: np.ndarray,
    lines: np.ndarray,
    pixels: np.ndarray,
    cell: int,
    limits: np.ndarray,
    masks: np.ndarray,
    outliers: np.ndarray,
    written: np.ndarray,
    first: int,
    last: int,
) -> int:
    """Write the outliers of rows of cells `first:last`, and return their number.

    `images` and `outliers` are (frame, y, value), and `lines` and `pixels` those of a `Version`. `outliers` is zero
    on entry, and `written` marks each `RUN` of a row's pixels in which that changes.
    """
    n_frames, height, line = images.shape
    amounts, coarse, count = -codes, lines.reshape(len(lines), -1), 0
    base, opened, fine = new_tile(1, line)[0], new_tile(1, line)[0], new_tile(1, line)[0]
    for row in range(first, last):
        for i in range(n_frames):
            prefetch(images[min(i + 1, n_frames - 1), row * cell])
            combine(base, _ZERO, amounts[i], coarse, row * line)
            for y in range(row * cell, min((row + 1) * cell, height)):
                amount, detail = amounts[i, 0], pixels[0, y] if len(pixels) == 1 else fine
                if len(pixels) > 1:
                    amount = np.float32(1)
                    combine(fine, _ZERO, amounts[i], pixels.reshape(len(pixels), -1), y * line)
                expected = base, amount, detail, limits[row]
                count += _split_line(
                    images[i, y], *expected, masks[i, y], opened, outliers[i, y], written[i, y]
                )
    return count


@kernel
def erase(outliers: np.ndarray, written: np.ndarray, channels: int) -> None:
    """Undo `split_rows`."""
    for i in range(len(written)):
        for y in range(written.shape[1]):
            for run in range(written.shape[2]):
                if written[i, y, run]:
                    outliers[i, y, run * RUN * channels : (run + 1) * RUN * channels].fill(0)
