"""The clean plate: the scene with nothing in front of it, from frames of which none may be empty."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import ndimage

from ormf.video.background import mosaic, noise
from ormf.video.background.model import Background
from ormf.video.grid import GAP, STEPS, Grid

_ALIKE = 12 * STEPS
_FIRST_NOISE, _MOST_FIRST_NOISE = 5.0 * STEPS, 16.0 * STEPS
_QUIET_PATCH = 0.6  # the mean |z| in one of the quietest patches of standard normal z


def _near_median(pictures: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """Of the pictures that are allowed in a cell, those whose brightness is near their median."""
    chosen, where = np.zeros_like(allowed), allowed.any(axis=0)
    bright = np.stack([picture.sum(axis=0, dtype=np.float32)[where] / 3 for picture in pictures], axis=1)
    counted = allowed[:, where].T
    ranked = np.sort(np.where(counted, bright, np.inf))
    median = np.take_along_axis(ranked, counted.sum(axis=1, keepdims=True) // 2, 1)
    chosen[:, where] = (counted & (np.abs(bright - median) <= _ALIKE)).T
    return chosen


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
    gains = np.ones(len(pictures))
    for _ in range(3):  # the plate starts as a patchwork of the frames' lights
        plate = ((green + grid.bias) / gains[:, None] * chosen).sum(axis=0) / np.maximum(
            chosen.sum(axis=0), 1
        )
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


def first_background(
    grid: Grid, frames: np.ndarray, pictures: np.ndarray, moments_later: np.ndarray
) -> Background:
    """A background to start learning from."""
    bare = mosaic.bare_cells(grid, pictures, moments_later)
    gains = _usual_gains(grid, pictures, bare)
    chosen = _near_median(_relit(grid, pictures, gains), bare)
    plate = _mean_pixels(grid, frames, gains, chosen, slice(None))
    atoms, spread = _first_atoms(grid, plate.reshape(grid.height, grid.width, -1))
    covariance = noise.isotropic(*np.full((2, *grid.shape), _FIRST_NOISE))
    background = Background(grid, atoms, spread * (np.arange(len(spread)) == 0), spread, covariance)

    # The quietest few residuals of a patch are noise, even where objects hide a cell most of the time.
    filled = pictures.copy()
    backgrounds = background.render(background.code(pictures), filled)
    sizes = np.stack(
        [np.abs(a.astype(np.float32) - b).mean(axis=0) for a, b in zip(filled, backgrounds, strict=True)]
    )
    ndimage.uniform_filter(sizes, 5, sizes, axes=(1, 2))
    sizes.sort(axis=0)
    levels = sizes[len(sizes) // 12] / _QUIET_PATCH
    levels = np.minimum(levels, _MOST_FIRST_NOISE)
    return replace(background, covariance=noise.isotropic(levels, levels / 2))


def repaint(
    background: Background, frames: np.ndarray, pictures: np.ndarray, codes: np.ndarray, shown: np.ndarray
) -> Background:
    """Make the background what the frames show in the `shown` cells, following the overall gain only."""
    grid, rank = background.grid, len(background.usual)
    atoms = background.atoms.reshape(rank, 3, -1)[..., background.probes].reshape(rank, -1).astype(np.float64)
    plate = background.usual @ atoms
    gain_of_atom = atoms @ plate / max(plate @ plate, 1e-300)
    gains = np.maximum(codes @ gain_of_atom, 0.05)
    chosen = _near_median(_relit(grid, pictures, gains), shown & (pictures != GAP).all(axis=1))
    where = np.flatnonzero(grid.enlarge(chosen.max(axis=0)))
    pixels = _mean_pixels(grid, frames, gains, chosen, where)
    dictionary = background.dictionary.copy()
    for atom, gain in zip(dictionary, gain_of_atom, strict=True):
        atom.reshape(-1, grid.channels)[where] = pixels * gain
    return replace(background, dictionary=dictionary)
