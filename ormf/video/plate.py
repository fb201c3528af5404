"""The clean plate: the scene with nothing in front of it, from frames of which none may be empty."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import ndimage

from ormf.kernels.threads import run_ranges
from ormf.kernels.tiles import kernel
from ormf.video import noise
from ormf.video.background import Background
from ormf.video.grid import GAP, STEPS, Grid

ALIKE = np.float32(12 * STEPS)
"""The difference, summed over the planes, at which two values count as half the same."""

_PATCH = 0.03
_FIRST_NOISE, _MOST_FIRST_NOISE = 5.0 * STEPS, 12.0 * STEPS
_LOWER_QUARTILE = 0.32  # of |z| for standard normal z
_ZERO, _ONE = np.float32(0), np.float32(1)


@kernel
def _count_alike(
    pictures: np.ndarray, allowed: np.ndarray, counts: np.ndarray, first: int, last: int
) -> None:
    for y in range(first, last):
        rows = pictures[:, :, y].astype(np.float32)
        for i in range(len(rows)):
            total = counts[i, y]
            for other in range(len(rows)):
                for x in range(len(total)):
                    gap = abs(rows[i, 0, x] - rows[other, 0, x]) + abs(rows[i, 1, x] - rows[other, 1, x])
                    gap = (gap + abs(rows[i, 2, x] - rows[other, 2, x])) / ALIKE
                    total[x] += (
                        _ONE / (_ONE + gap * gap) if allowed[i, y, x] & allowed[other, y, x] else _ZERO
                    )


def count_alike(pictures: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """See `reference.count_alike`."""
    counts = np.zeros(allowed.shape, np.float32)
    run_ranges(lambda *rows: _count_alike(pictures, allowed, counts, *rows), allowed.shape[1], pictures.size)
    return counts


def commonest(grid: Grid, pictures: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """Of the allowed pictures, those that show each cell's commonest look.

    Unlike a median this needs no majority: whatever passes looks different each time, and the scene does not.
    """
    counts = count_alike(pictures, allowed)
    ndimage.uniform_filter(counts, grid.length(_PATCH) | 1, counts, axes=(1, 2))
    counts[~allowed] = -1
    centre = np.take_along_axis(pictures, counts.argmax(axis=0)[None, None], 0)[0].astype(np.float32)
    return allowed & np.stack([np.abs(picture - centre).sum(axis=0) <= 3 * ALIKE for picture in pictures])


def _relit(grid: Grid, pictures: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """The pictures as they would be with a gain of one."""
    out, bias = np.empty_like(pictures), np.float32(grid.bias)
    for i, gain in enumerate(gains.astype(np.float32)):
        out[i] = ((pictures[i] + bias) / gain - bias).clip(GAP + 1, -GAP - 1)
    return out


def _usual_gains(grid: Grid, pictures: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Each picture's commonest ratio to the chosen ones, which holds even where most of it is hidden."""
    step = 1 + grid.n_cells // 4001
    green = pictures[:, 1].reshape(len(pictures), -1)[:, ::step].astype(np.float64)
    chosen = chosen.reshape(len(pictures), -1)[:, ::step]
    plate = (green * chosen).sum(axis=0) / np.maximum(chosen.sum(axis=0), 1) + grid.bias
    gains = np.ones(len(pictures))
    for i, values in enumerate(green):
        lit = (values != GAP) & (np.minimum(values + grid.bias, plate) > 16 * STEPS)
        if lit.mean() > 0.2:
            logs = np.sort(np.log((values[lit] + grid.bias) / plate[lit]))
            span = len(logs) // 5
            gains[i] = np.exp(logs[np.argmin(logs[span:] - logs[: len(logs) - span]) + span // 2])
    return gains


def _mean_pixels(
    grid: Grid, frames: np.ndarray, gains: np.ndarray, chosen: np.ndarray, where: np.ndarray | slice
) -> np.ndarray:
    """(pixel, channel): the mean of the chosen frames at some pixels, at a gain of one."""
    pixels = frames.reshape(len(frames), -1, grid.channels)
    total = np.zeros(pixels[0, where].shape, np.float32)
    count = np.zeros((len(total), 1), np.float32)
    for values, gain, cells in zip(pixels, gains, chosen, strict=True):
        counted = grid.enlarge(cells).reshape(-1, 1)[where]
        total += np.where(counted, values[where], 0) * np.float32(1 / gain)
        count += counted
    return np.where(count > 0, total / np.maximum(count, 1), np.float32(grid.black))


def _first_atoms(grid: Grid, plate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The plate, and the ways in which any scene changes: colour, contrast, slopes of light, and shifts."""
    atoms = np.zeros((8, *plate.shape), np.float32)
    atoms[0] = plate
    lit = plate - np.float32(grid.black)
    for k, channel in enumerate((0, 2) if grid.channels >= 3 else (), start=1):
        atoms[k, ..., channel] = 0.02 * lit[..., channel]
    atoms[3] = 0.03 * (plate - np.float32(plate.mean(dtype=np.float64)))
    atoms[4] = lit * np.linspace(-0.03, 0.03, grid.height, dtype=np.float32)[:, None, None]
    atoms[5] = lit * np.linspace(-0.03, 0.03, grid.width, dtype=np.float32)[:, None]
    atoms[6, 1:-1] = 0.1 * (plate[2:] - plate[:-2])
    atoms[7, :, 1:-1] = 0.1 * (plate[:, 2:] - plate[:, :-2])
    atoms /= np.float32(grid.level)
    return atoms.reshape(8, -1), np.full(8, grid.level)


def first_background(grid: Grid, frames: np.ndarray, pictures: np.ndarray) -> Background:
    """A background to start learning from."""
    seen = (pictures != GAP).all(axis=1)
    gains = _usual_gains(grid, pictures, commonest(grid, pictures, seen))
    chosen = commonest(grid, _relit(grid, pictures, gains), seen)
    plate = _mean_pixels(grid, frames, gains, chosen, slice(None))
    atoms, spread = _first_atoms(grid, plate.reshape(grid.height, grid.width, -1))
    covariance = noise.isotropic(np.full(grid.shape, _FIRST_NOISE))
    background = Background(grid, atoms, spread * (np.arange(len(spread)) == 0), spread, covariance)

    # The lower quartile of the residuals is noise even where objects hide a cell most of the time.
    filled = pictures.copy()
    backgrounds = background.render(background.code(pictures), filled)
    sizes = np.stack(
        [np.abs(a.astype(np.float32) - b).mean(axis=0) for a, b in zip(filled, backgrounds, strict=True)]
    )
    sizes.sort(axis=0)
    levels = ndimage.uniform_filter(sizes[len(sizes) // 4], 3) / _LOWER_QUARTILE
    return replace(background, covariance=noise.isotropic(np.minimum(levels, _MOST_FIRST_NOISE)))


def repaint(
    background: Background, frames: np.ndarray, pictures: np.ndarray, codes: np.ndarray, shown: np.ndarray
) -> Background:
    """Make the background what the frames show in the `shown` cells. There it follows the overall gain only."""
    grid, rank = background.grid, len(background.usual)
    atoms = background.atoms.reshape(rank, 3, -1)[..., background.probes].reshape(rank, -1).astype(np.float64)
    plate = background.usual @ atoms
    gain_of_atom = atoms @ plate / max(plate @ plate, 1e-300)
    gains = np.maximum(codes @ gain_of_atom, 0.05)
    chosen = commonest(grid, _relit(grid, pictures, gains), shown & (pictures != GAP).all(axis=1))
    where = np.flatnonzero(grid.enlarge(chosen.any(axis=0)))
    pixels = _mean_pixels(grid, frames, gains, chosen, where)
    dictionary = background.dictionary.copy()
    for atom, gain in zip(dictionary, gain_of_atom, strict=True):
        atom.reshape(-1, grid.channels)[where] = pixels * gain
    return replace(background, dictionary=dictionary)
