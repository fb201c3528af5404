"""The clean plate: the scene with nothing in front of it, from frames of which none may be empty."""

from __future__ import annotations

from dataclasses import replace

import cv2
import numpy as np
from scipy import ndimage

from ormf.kernels.threads import share_out
from ormf.video.background import mosaic, noise
from ormf.video.background.model import Background
from ormf.video.grid import GAP, STEPS, Grid

_ALIKE = 12 * STEPS
_FIRST_NOISE, _MOST_FIRST_NOISE = 5.0 * STEPS, 16.0 * STEPS
_QUIET_PATCH = 0.6  # the mean |z| in one of the quietest patches of standard normal z


def _near_median(pictures: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """Of the pictures that are allowed in a cell, those whose brightness is near their median."""
    chosen = np.zeros_like(allowed)

    def work(first: int, last: int) -> None:
        counted = allowed[:, first:last]
        bright = pictures[:, :, first:last].sum(axis=1, dtype=np.float32) / 3
        ranked = np.sort(np.moveaxis(np.where(counted, bright, np.inf), 0, -1).copy())
        median = np.take_along_axis(ranked, counted.sum(axis=0)[..., None] // 2, -1)[..., 0]
        chosen[:, first:last] = counted & (np.abs(bright - median) <= _ALIKE)

    share_out(work, allowed.shape[1], 4, pictures.size)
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


def _mean(pictures: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """The mean of the chosen pictures in each cell, and 0 where none is."""
    total = np.zeros(pictures.shape[1:], np.float32)
    for picture, cells in zip(pictures, chosen, strict=True):
        total += picture * cells
    return total / np.maximum(chosen.sum(axis=0, dtype=np.float32), 1)


def _first_atoms(grid: Grid, plate: np.ndarray) -> np.ndarray:
    """The plate, and the ways in which any scene changes: colour, contrast, slopes of light, and shifts."""
    atoms, (height, width) = np.zeros((8, *plate.shape), np.float32), grid.shape
    atoms[0] = plate + np.float32(grid.bias)
    for k, plane in enumerate((0, 2) if grid.channels >= 3 else (), start=1):
        atoms[k, plane] = 0.02 * plate[plane]
    atoms[3] = 0.03 * (plate - np.float32(plate.mean(dtype=np.float64)))
    atoms[4] = plate * np.linspace(-0.03, 0.03, height, dtype=np.float32)[:, None]
    atoms[5] = plate * np.linspace(-0.03, 0.03, width, dtype=np.float32)
    atoms[6, :, 1:-1] = 0.1 * (plate[:, 2:] - plate[:, :-2])
    atoms[7, ..., 1:-1] = 0.1 * (plate[..., 2:] - plate[..., :-2])
    return atoms


def _quiet_levels(background: Background, pictures: np.ndarray, in_view: np.ndarray) -> np.ndarray:
    """The quietest few residuals of a patch are noise, even where objects hide a cell most of the time."""
    sizes = np.empty(in_view.shape, np.float32)
    for i, code in enumerate(background.code(pictures)):
        filled = pictures[i : i + 1].copy()
        residual = np.subtract(background.render(code[None], filled)[0], filled[0], dtype=np.float32)
        size = np.abs(residual, out=residual).sum(axis=0)
        sizes[i] = np.where(in_view[i], cv2.blur(size, (5, 5)), np.inf)
    sizes.sort(axis=0)
    quiet = np.take_along_axis(sizes, in_view.sum(axis=0, keepdims=True) // 12, 0)[0]
    return np.minimum(quiet / (3 * _QUIET_PATCH), _MOST_FIRST_NOISE)


def first_background(grid: Grid, pictures: np.ndarray, moments_later: np.ndarray) -> Background:
    """A background to start learning from."""
    in_view = (pictures != GAP).all(axis=1)
    bare = mosaic.bare_cells(grid, pictures, moments_later, in_view)
    relit = _relit(grid, pictures, _usual_gains(grid, pictures, bare))
    plate = _mean(relit, _near_median(relit, bare))
    del relit
    if not (known := in_view.any(axis=0)).all() and known.any():
        plate = plate[:, *ndimage.distance_transform_edt(~known, None, False, True)]
    atoms = _first_atoms(grid, plate)
    covariance = noise.isotropic(*np.full((2, *grid.shape), _FIRST_NOISE))
    background = Background(grid, atoms, np.eye(len(atoms))[0], covariance)
    levels = _quiet_levels(background, pictures, in_view)
    return replace(background, covariance=noise.isotropic(levels, levels / 2))


def repaint(background: Background, pictures: np.ndarray, codes: np.ndarray, shown: np.ndarray) -> Background:
    """Make the background what the pictures show in the `shown` cells, following the overall gain only."""
    grid, where = background.grid, np.asarray(shown.any(axis=0))
    probed = grid.probed(background.atoms).reshape(len(background.atoms), -1).astype(np.float64)
    plate = background.usual @ probed
    gain_of_atom = probed @ plate / max(plate @ plate, 1e-300)
    values = pictures[..., where][:, :, None]
    relit = _relit(grid, values, np.maximum(codes @ gain_of_atom, 0.05))
    chosen = _near_median(relit, shown[:, where][:, None] & (values != GAP).all(axis=1))
    painted = np.asarray(chosen.any(axis=0))
    where[where] = painted[0]
    atoms = background.atoms.copy()
    atoms[..., where] = gain_of_atom[:, None, None] * (_mean(relit, chosen)[:, painted] + grid.bias)
    return replace(background, atoms=atoms)
