"""The clean plate: the scene with nothing in front of it, from frames of which none may be empty."""

from __future__ import annotations

from dataclasses import replace

import cv2
import numpy as np
from scipy import ndimage

from ormf.kernels.threads import map_pieces
from ormf.video.background import mosaic, noise
from ormf.video.background.model import Background
from ormf.video.grid import GAP, STEPS, Grid

_BLOCK_CELLS = 1024
_ALIKE = 12 * STEPS
_FIRST_NOISE, _MOST_FIRST_NOISE = 5.0 * STEPS, 16.0 * STEPS
_QUIET_PATCH = 0.6  # the mean |z| in one of the quietest patches of standard normal z


def _median_colours(grid: Grid, pictures: np.ndarray, gains: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """Return the (3, cell) mean of the allowed pictures that are about as bright as their median, or 0 if none is.

    It is at a gain of one, and includes `bias`.
    """
    factors = 1 / gains.astype(np.float32)[:, None, None]

    def look(first: int) -> np.ndarray:
        values, counted = (each[..., first : first + _BLOCK_CELLS] for each in (pictures, allowed))
        values = (values + np.float32(grid.bias)) * factors
        bright = np.where(counted, values.sum(axis=1), np.inf)
        middle = np.count_nonzero(counted, axis=0)[:, None] // 2
        median = np.take_along_axis(np.sort(bright.T.copy()), middle, 1)[:, 0]
        chosen = ((bright <= median + 3 * _ALIKE) & (bright >= median - 3 * _ALIKE) & counted).astype(
            np.float32
        )
        return np.einsum("ipj,ij->pj", values, chosen) / np.maximum(chosen.sum(axis=0), 1)

    return np.concatenate(map_pieces(look, range(0, allowed.shape[1] or 1, _BLOCK_CELLS)), axis=1)


def _first_atoms(grid: Grid, plate: np.ndarray) -> np.ndarray:
    """Return the plate and the usual changes of any scene as atoms: colour, contrast, slopes of light and gamma."""
    atoms, (height, width) = np.zeros((7, *plate.shape), np.float32), grid.shape
    atoms[0] = plate + np.float32(grid.bias)
    for k, plane in enumerate((0, 2) if grid.channels >= 3 else (), start=1):
        atoms[k, plane] = 0.02 * plate[plane]
    atoms[3] = 0.03 * (plate - np.float32(plate.mean(dtype=np.float64)))
    atoms[4] = plate * np.linspace(-0.03, 0.03, height, dtype=np.float32)[:, None]
    atoms[5] = plate * np.linspace(-0.03, 0.03, width, dtype=np.float32)
    tones = (plate - plate.min()) / (np.ptp(plate) or 1)
    atoms[6] = 0.08 * (plate - plate.min()) * np.log(tones + 1e-6)  # gamma changes with the exposure
    return atoms


def _quiet_levels(background: Background, pictures: np.ndarray, in_view: np.ndarray) -> np.ndarray:
    """Return each cell's noise level from its quietest few frames, which holds even where it is mostly hidden."""
    sizes = np.empty(in_view.shape, np.int16)

    def measure(i: int) -> None:
        (code,) = background.code(pictures[i : i + 1])
        red, green, blue = map(cv2.absdiff, *background.render(code, pictures[i]))
        sizes[i] = np.where(in_view[i], cv2.blur(cv2.add(cv2.add(red, green), blue), (5, 5)), -GAP - 1)

    def quiet(y: int) -> np.ndarray:
        ranked = np.sort(sizes[:, y].T.astype(np.float32, order="C"))
        return np.take_along_axis(ranked, np.count_nonzero(in_view[:, y], axis=0)[:, None] // 12, 1)[:, 0]

    map_pieces(measure, range(len(pictures)))
    levels = np.stack(map_pieces(quiet, range(in_view.shape[1])))
    return np.minimum(levels / (3 * _QUIET_PATCH), _MOST_FIRST_NOISE)


def first_background(grid: Grid, pictures: np.ndarray) -> Background:
    """Return a background to start learning from, given (frame, 3, y, x) pictures of a scene."""
    in_view, count = pictures.min(axis=1) != GAP, len(pictures)
    bare = mosaic.bare_cells(grid, pictures, in_view)
    look = _median_colours(grid, pictures.reshape(count, 3, -1), np.ones(count), bare.reshape(count, -1))
    plate = look.reshape(3, *grid.shape) - np.float32(grid.bias)
    if not (known := in_view.any(axis=0)).all() and known.any():
        plate = plate[:, *ndimage.distance_transform_edt(~known, None, False, True)]
    atoms = _first_atoms(grid, plate)
    first_noise = noise.isotropic(*np.full((2, *grid.shape), _FIRST_NOISE))
    background = Background(grid, atoms, np.eye(len(atoms))[0], first_noise)
    levels = _quiet_levels(background, pictures, in_view)
    return replace(background, noise_root=noise.isotropic(levels, levels / 2))


def repaint(background: Background, pictures: np.ndarray, codes: np.ndarray, shown: np.ndarray) -> Background:
    """Make the background what the pictures show in the `shown` cells, following the overall gain only."""
    grid, shown = background.grid, shown & (pictures.min(axis=1) != GAP)
    probed = grid.probed(background.atoms).reshape(len(background.atoms), -1).astype(np.float64)
    plate = background.mean_code @ probed
    gain_of_atom = probed @ plate / max(plate @ plate, 1e-300)
    atoms, where = background.atoms.copy(), shown.any(axis=0)
    look = _median_colours(
        grid, pictures[..., where], np.maximum(codes @ gain_of_atom, 0.05), shown[:, where]
    )
    atoms[..., where] = gain_of_atom[:, None, None] * look
    return replace(background, atoms=atoms)
