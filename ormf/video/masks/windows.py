"""The parts of a picture that have changed. Only these are labelled, so the rest of it costs one pass.

A cell that is far from any positive evidence is background, whatever the random field says of the others.
"""

from __future__ import annotations

import numpy as np

from ormf.kernels.compiling import kernel, leaf
from ormf.kernels.tiles import new_tile, prefetch
from ormf.video import strips
from ormf.video.grid import GAP
from ormf.video.masks.random_field import FieldParameters, least_distance

TILE = 8
"""The side of a tile, in cells. A window holds the tiles that have changed, and those next to them."""
VOTES, ENOUGH_VOTES = (1, 3, 16), 32
"""A cell votes for its tile once for each limit that it passes: the least at which its evidence can be positive,
the threshold, and twice that. So a tile has changed with 32 faint cells, 8 clear ones, or 2 of a dot."""

_ZERO = np.float32(0)
_NOISE = 3 * strips.SIZE  # where a strip's noise begins, after the atoms of its three planes


@leaf
def _screen_strip(
    picture: np.ndarray,
    code: np.ndarray,
    atoms: np.ndarray,
    bias: np.float32,
    ceiling: np.float32,
    near: np.ndarray,
    clear: np.float32,
    start: int,
    changed: np.ndarray,
) -> np.float32:
    """Fill in the votes of a strip of cells, and return the sum of their squared distances."""
    total, whitening = _ZERO, near[_NOISE:]
    for plane in range(3):
        at = plane * picture.shape[1] + start
        first = strips.amounts(near[plane * strips.SIZE :], code, atoms, at, len(changed))

    def residual(plane: int, j: int) -> np.float32:
        observed, expected = (
            picture[plane, np.uint64(start + j)],
            strips.value(near, first, plane * strips.SIZE + j),
        )
        return _ZERO if observed == GAP else np.float32(observed) - min(expected - bias, ceiling)

    def noise(k: int, j: int) -> np.float32:
        return whitening[np.uint64(k * strips.LENGTH + j)]

    for j in range(len(changed)):
        z0 = residual(0, j) * noise(0, j)
        z1 = (residual(1, j) - noise(1, j) * z0) * noise(2, j)
        z2 = (residual(2, j) - noise(3, j) * z0 - noise(4, j) * z1) * noise(5, j)
        square = z0 * z0 + z1 * z1 + z2 * z2
        changed[j] = (
            VOTES[0] * (square > noise(6, j))
            + VOTES[1] * (square > clear)
            + VOTES[2] * (square > np.float32(4) * clear)
        )
        total += square
    return total


@leaf
def _screen(
    observed: np.ndarray,
    codes: np.ndarray,
    atoms: np.ndarray,
    bias: np.float32,
    ceiling: np.float32,
    whitening: np.ndarray,
    parameters: FieldParameters,
    near: np.ndarray,
    changed: np.ndarray,
    totals: np.ndarray,
) -> None:
    n_cells = whitening.shape[1]
    for start in range(0, n_cells, strips.LENGTH):
        count = min(strips.LENGTH, n_cells - start)
        for plane in range(3):
            strips.load(near[plane * strips.SIZE :], atoms, plane * n_cells + start, count)
        for k in range(6):
            strips.copy(whitening[k, start:], near[_NOISE + k * strips.LENGTH :], count)
        inverse_noise, limits = whitening[6, start:], near[_NOISE + 6 * strips.LENGTH :]
        for j in range(count):
            least = min(least_distance(inverse_noise[j], parameters), parameters.threshold)
            limits[j] = least * least
        for i in range(len(observed)):
            marks, later = changed[i, start : start + count], slice(start + count, start + 2 * count)
            for plane in range(3):
                prefetch(observed[i, plane, later])
            prefetch(changed[i, later])
            totals[i] += _screen_strip(
                observed[i],
                codes[i],
                atoms,
                bias,
                ceiling,
                near,
                parameters.threshold * parameters.threshold,
                start,
                marks,
            )


@kernel
def screen(
    pictures: np.ndarray,
    codes: np.ndarray,
    atoms: np.ndarray,
    bias: float,
    ceiling: float,
    whitening: np.ndarray,
    parameters: FieldParameters,
    changed: np.ndarray,
) -> np.ndarray:
    """Fill in each cell's `VOTES` as (picture, y, x). Return each root mean square residual, in noise levels."""
    n_frames, near = len(pictures), new_tile(1, _NOISE + 7 * strips.LENGTH)[0]
    observed, marks, totals = (
        pictures.reshape(n_frames, 3, -1),
        changed.reshape(n_frames, -1),
        np.zeros(n_frames),
    )
    flat, noise = atoms.reshape(len(atoms), -1), whitening.reshape(8, -1)
    _screen(
        observed, codes, flat, np.float32(bias), np.float32(ceiling), noise, parameters, near, marks, totals
    )
    for i in range(n_frames):
        totals[i] = np.sqrt(totals[i] / pictures[i].size)
    return totals


@kernel
def _wanted_tiles(changed: np.ndarray) -> np.ndarray:
    """Mark the tiles that have enough votes, and the tiles around them."""
    height, width = changed.shape
    tiles = np.zeros((-(-height // TILE), -(-width // TILE)), np.bool_)
    votes = np.zeros(tiles.shape[1] * TILE, np.uint8)
    for row in range(len(tiles)):
        votes[:] = 0
        for y in range(row * TILE, min((row + 1) * TILE, height)):
            here = changed[y]
            for x in range(width):
                votes[x] += here[x]
        for column in range(tiles.shape[1]):
            total = 0
            for x in range(TILE):
                total += votes[np.uint64(column * TILE + x)]
            if total >= ENOUGH_VOTES:
                tiles[max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2] = True
    return tiles


@leaf
def _first_run(tiles: np.ndarray) -> tuple[int, int]:
    """Return the start and stop of the first consecutive rows that hold a tile."""
    start = stop = 0
    for row in range(len(tiles)):
        is_held = False
        for column in range(tiles.shape[1]):
            is_held |= tiles[row, column]
        if is_held:
            start, stop = start if stop else row, row + 1
        elif stop:
            break
    return start, stop


@kernel
def find_windows(changed: np.ndarray) -> list[tuple[int, int, int, int]]:
    """Return the top, left, bottom and right of rectangles that hold the wanted tiles, parted along empty lines."""
    tiles, (height, width) = _wanted_tiles(changed), changed.shape
    pending, windows = [(0, 0, tiles.shape[0], tiles.shape[1])], []
    while pending:
        top, left, bottom, right = box = pending.pop()
        first, last = _first_run(tiles[top:bottom, left:right])
        if not last:
            continue
        near, far = _first_run(tiles[top + first : top + last, left:right].T)
        inner = top + first, left + near, top + last, left + far
        if inner == box:
            windows.append((top * TILE, left * TILE, min(bottom * TILE, height), min(right * TILE, width)))
        else:
            pending += [(inner[2], left, bottom, right), (inner[0], inner[3], inner[2], right), inner]
    return windows


@kernel
def cut_out(planes: np.ndarray, window: tuple[int, int, int, int], memory: np.ndarray) -> np.ndarray:
    """Return a contiguous copy of a window of (plane, y, x), in the flat `memory`."""
    top, left, bottom, right = window
    out = memory[: len(planes) * (bottom - top) * (right - left)].reshape(len(planes), bottom - top, -1)
    for plane in range(len(planes)):
        for y in range(bottom - top):
            strips.copy(planes[plane, top + y, left:], out[plane, y], right - left)
    return out
