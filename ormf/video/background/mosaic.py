"""Which frames show the bare scene in each tile of the picture, when it may be hidden most of the time.

Two things mark the scene. It looks the same whenever it is seen, and when it is
seen in one tile, it is likely to be seen in the next. So the choice starts at the clearest tile and grows
outwards, each tile going by the frames in which its settled neighbours were bare. It is then made again,
with less trust in the colours that were mostly found in front of the scene.
"""

from __future__ import annotations

from functools import partial

import numpy as np
from scipy import ndimage

from ormf.kernels.compiling import kernel, leaf
from ormf.kernels.threads import map_pieces
from ormf.video.grid import GAP, STEPS, Grid

_TILE = 0.036  # of the picture's size
_SMALLEST_TILE, _DISTRICT = 6, 7
_DARK = 30.0 * STEPS  # added before the logarithm, which would otherwise magnify the noise of dark cells
_ALIKE = 0.025  # the mean difference of logarithms at which two tiles count as half the same
_LIGHT_TOLERANCE = 0.7  # the share of a difference in brightness that is overlooked
_BRIGHTNESS_BIN, _HUE_BIN = 0.35, 0.12
_REFINEMENTS = 2
_UNSEEN = 0.02  # the say of a frame in which no neighbour is bare


def _tiles(image: np.ndarray, side: int) -> np.ndarray:
    """Reshape (..., y, x) to (..., row, y, column, x), repeating the last row and column to fill the tiles."""
    *others, height, width = image.shape
    padded = np.pad(image, [(0, 0)] * len(others) + [(0, -height % side), (0, -width % side)], "edge")
    return padded.reshape(*others, -1, side, padded.shape[-1] // side, side)


def _tile_means(image: np.ndarray, side: int) -> np.ndarray:
    return _tiles(image, side).sum(axis=-3, dtype=np.float32).mean(axis=-1) / side


@kernel
def _tile_distances(logs: np.ndarray, shown: np.ndarray, apart: np.ndarray, closest: np.ndarray) -> None:
    """Fill in the mean absolute difference between each pair of frames, and its 2% quantile, for a row of tiles.

    `logs` is (tile, value, frame), `shown` is (tile, frame) and `apart` is (tile, frame, frame).
    """
    n_tiles, n_values, n_frames = logs.shape
    distances, share = np.empty(n_frames * n_frames, np.float32), np.float32(1 / n_values)
    for tile in range(n_tiles):
        count = 0
        for i in range(n_frames):
            sums = apart[tile, i]
            sums.fill(0)
            for k in range(n_values):
                values, own = logs[tile, k], logs[tile, k, i]
                for j in range(n_frames):
                    sums[j] += abs(values[j] - own) * share
            for j in range(i):
                distances[count] = sums[j]
                count += shown[tile, i] * shown[tile, j] > 0.5
        low, high = np.float32(0), distances[:count].max() if count else np.float32(0)
        for _ in range(16):  # by bisection, which is vectorised
            middle, below = (low + high) / np.float32(2), np.int32(0)
            for k in range(count):
                below = np.int32(below + (distances[k] <= middle))
            low, high = (low, middle) if below > count // 50 else (middle, high)
        closest[tile] = high


def _likeness(pictures: np.ndarray, side: int, shown: np.ndarray) -> np.ndarray:
    """Return how alike each pair of frames is in each tile, from 0 to 1, as (row, column, frame, frame)."""
    step, count = max(1, side // 4), len(pictures)
    apart, closest = np.empty((*shown.shape, count), np.float32), np.empty(shown.shape[:2])

    def compare(row: int) -> None:
        tiles = _tiles(pictures[:, :, row * side : (row + 1) * side], side)[:, :, 0, ::step, :, ::step]
        logs = np.log(np.maximum(tiles.transpose(3, 1, 2, 4, 0), 0, order="C") + np.float32(_DARK))
        logs = logs.reshape(len(logs), -1, count)
        _tile_distances(
            logs - _LIGHT_TOLERANCE * logs.mean(axis=1, keepdims=True), shown[row], apart[row], closest[row]
        )

    def convert(row: int) -> None:
        apart[row] = 1 / (1 + (apart[row] / scales[row, :, None, None]) ** 2)
        apart[row][:, range(count), range(count)] = 0  # no frame is its own witness

    map_pieces(compare, range(len(apart)))
    # The scale is that of a whole district, since a slow boat is stiller than its lake and must not win by that.
    scales = np.maximum(ndimage.percentile_filter(closest, 70, _DISTRICT), _ALIKE).astype(np.float32)
    map_pieces(convert, range(len(apart)))
    return apart


@leaf
def _most_supported(alike: np.ndarray, votes: np.ndarray) -> tuple[np.float32, int]:
    """Return the weighted likeness of the frame that the others resemble most, and its number."""
    most, best = np.float32(0), 0
    for i in range(len(votes)):
        support = np.float32(0)
        for j in range(len(votes)):
            support += alike[i, j] * votes[j]
        if votes[i] * support > most:
            most, best = votes[i] * support, i
    return most, best


@kernel
def _grow(alike: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Choose a frame for each tile. Return each frame's likeness to it, over the runner-up's, as (row, column,
    frame).
    """
    n_rows, n_columns, n_frames = weights.shape
    bare, nearby = np.zeros(weights.shape, np.float32), np.zeros(weights.shape, np.float32)
    n_nearby, votes = np.zeros((n_rows, n_columns), np.float32), np.empty(n_frames, np.float32)
    clearness, best = np.zeros((n_rows, n_columns), np.float32), np.zeros((n_rows, n_columns), np.int64)
    for y in range(n_rows):
        for x in range(n_columns):
            support, best[y, x] = _most_supported(alike[y, x], weights[y, x])
            clearness[y, x] = support * _UNSEEN
    for _ in range(n_rows * n_columns):
        row, column = divmod(np.argmax(clearness), n_columns)
        chosen, own, runner_up = best[row, column], bare[row, column], np.float32(1e-9)
        for i in range(n_frames):
            runner_up = max(runner_up, alike[row, column, chosen, i])
        for i in range(n_frames):
            own[i] = alike[row, column, chosen, i] / runner_up
        own[chosen], clearness[row, column] = 1, -1
        for y in range(max(row - 1, 0), min(row + 2, n_rows)):
            for x in range(max(column - 1, 0), min(column + 2, n_columns)):
                if clearness[y, x] >= 0:
                    n_nearby[y, x] += 1
                    for i in range(n_frames):
                        nearby[y, x, i] += own[i]
                        votes[i] = weights[y, x, i] * (nearby[y, x, i] / n_nearby[y, x] + _UNSEEN)
                    clearness[y, x], best[y, x] = _most_supported(alike[y, x], votes)
    return bare


def _colour_bins(pictures: np.ndarray, side: int) -> np.ndarray:
    """Number each tile's mean colour by its brightness and its two ratios, as (row, column, frame)."""
    means = np.stack(map_pieces(partial(_tile_means, side=side), list(pictures)), -1)
    red, green, blue = np.log(np.maximum(means, 0) + _DARK)
    bins = np.floor([green / _BRIGHTNESS_BIN, (red - green) / _HUE_BIN, (blue - green) / _HUE_BIN])
    numbers = np.tensordot([1, 2**10, 2**20], bins.astype(np.int64), 1)
    return np.unique(numbers, return_inverse=True)[1].reshape(green.shape)


def bare_cells(grid: Grid, pictures: np.ndarray, in_view: np.ndarray) -> np.ndarray:
    """Mark the (frame, y, x) cells in which each picture is likely to show the scene."""
    side, (height, width) = max(grid.length(_TILE), _SMALLEST_TILE), grid.shape
    shown = np.ones((-(-height // side), -(-width // side), len(pictures)), np.float32)
    if not in_view.all():
        total = sum(
            picture * cells.astype(np.float32) for picture, cells in zip(pictures, in_view, strict=True)
        )
        pictures = np.where(
            pictures == GAP, (total / np.maximum(in_view.sum(axis=0), 1)).astype(np.int16), pictures
        )
        shown = _tile_means(in_view, side).transpose(1, 2, 0)
        shown = np.ascontiguousarray((shown / np.maximum(shown.max(axis=2, keepdims=True), 1e-9)) ** 8)
    alike = _likeness(pictures, side, shown)
    bare, colours = _grow(alike, shown) >= 0.5, _colour_bins(pictures, side)
    for _ in range(_REFINEMENTS):
        bare_share = (np.bincount(colours.ravel(), bare.ravel()) + 1) / (np.bincount(colours.ravel()) + 2)
        bare = _grow(alike, shown * bare_share.astype(np.float32)[colours]) >= 0.5
    cells = bare.transpose(2, 0, 1).repeat(side, 2).repeat(side, 1)[:, :height, :width]
    return cells if in_view.all() else in_view & (cells | ~(in_view & cells).any(axis=0))
