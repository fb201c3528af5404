"""One step of the factorization for video: summarise some pictures, with objects left out, and move the atoms.

The codes are chosen together with the new atoms, as the leading eigenvectors of the pictures and the past.
So a new kind of light gets an atom in one step.
"""

from __future__ import annotations

import numpy as np

from ormf.kernels.compiling import kernel
from ormf.kernels.threads import run_ranges
from ormf.kernels.tiles import add_combination, new_tile
from ormf.video.background import noise
from ormf.video.background.fitting import pad_codes
from ormf.video.background.model import Background
from ormf.video.grid import GAP

CLIP = 6.0
"""In noise levels. Wide, since what is clearly an object has been left out already."""

_STRIP = 512  # cells, so that the residuals of all the pictures stay in the cache
_GROUP = 8  # pictures whose noise is summed together, whatever the number of threads
_ZERO = np.float32(0)


@kernel
def combine(
    pictures: np.ndarray,
    hidden: np.ndarray,
    bias: float,
    codes: np.ndarray,
    atoms: np.ndarray,
    per_noise: np.ndarray,
    clip: np.ndarray,
    mix: np.ndarray,
    gains: np.ndarray,
    out: np.ndarray,
    first: int,
    last: int,
) -> None:
    """`mix @ atoms + gains @ residuals`, clipped and 0 where hidden, in cells `first:last` of each plane."""
    n_cells, shift = hidden.shape[1], np.float32(bias)
    amounts, of_atoms, of_frames = pad_codes(-codes), pad_codes(mix), pad_codes(gains)
    residuals, levels = new_tile(len(pictures), _STRIP), new_tile(1, _STRIP)[0]
    for cell in range(first, last, _STRIP):
        width = min(_STRIP, last - cell)
        for j in range(width):
            levels[j] = np.float32(1) / per_noise[np.uint64(cell + j)]
        for start in range(cell, 3 * n_cells, n_cells):
            for i in range(len(pictures)):
                residual, values, left_out = residuals[i, :width], pictures[i, start:], hidden[i, cell:]
                for j in range(width):
                    residual[j] = np.float32(values[j]) + shift
                add_combination(residual, amounts[i], atoms, start)
                most = clip[i]
                for j in range(width):
                    bounded = min(max(residual[j], -most * levels[j]), most * levels[j])
                    residual[j] = _ZERO if left_out[j] | (values[j] == GAP) else bounded
            for k in range(len(out)):
                atom = out[k, start : start + width]
                for j in range(width):
                    atom[j] = 0
                add_combination(atom, of_atoms[k], atoms, start)
                add_combination(atom, of_frames[k], residuals, 0)


def _joint_codes(
    old: Background,
    pictures: np.ndarray,
    codes: np.ndarray,
    hidden: np.ndarray,
    clip: np.ndarray,
    memory: float,
    rank: int,
) -> np.ndarray:
    """The leading eigenvectors, over the old atoms and then the pictures."""
    grid = old.grid
    atoms, values = grid.probed(old.atoms).astype(np.float64), grid.probed(pictures)
    fitted, per_noise = np.tensordot(codes, atoms, 1), grid.probed(old.per_noise)
    limit = clip[:, None, None] / per_noise
    residuals = np.clip(values + grid.bias - fitted, -limit, limit)
    residuals[(values == GAP) | grid.probed(hidden)[:, None]] = 0
    rows = np.concatenate([np.sqrt(memory) * atoms, fitted + residuals]) * per_noise
    rows = rows.reshape(len(rows), -1)
    energies, vectors = np.linalg.eigh(rows @ rows.T)
    n_real = np.clip(np.sum(energies > 1e-13 * energies[-1]), 1, rank)
    leading = vectors[:, ::-1][:, :n_real]
    return leading * np.where(leading[len(atoms) :].sum(axis=0) < 0, -1, 1)


def _noise_sums(
    new: Background,
    pictures: np.ndarray,
    codes: np.ndarray,
    hidden: np.ndarray,
    white: np.ndarray,
    freedom: np.ndarray,
) -> np.ndarray:
    sums = np.zeros((-(-len(pictures) // _GROUP), 8, *new.grid.shape), np.float32)

    def work(first: int, last: int) -> None:
        for group in range(first, last):
            here = slice(group * _GROUP, (group + 1) * _GROUP)
            filled = pictures[here].copy()
            left_out = hidden[here] | (filled[:, 0] == GAP)
            backgrounds = new.render(codes[here], filled)
            noise.add_products(filled, backgrounds, left_out, white, freedom[here], noise.CAP, sums[group])

    run_ranges(work, len(sums), pictures.size)
    return sums.sum(axis=0)


def step(
    old: Background,
    pictures: np.ndarray,
    codes: np.ndarray,
    hidden: np.ndarray,
    relit: np.ndarray,
    memory: float,
    rank: int,
) -> tuple[Background, np.ndarray]:
    """Learn from pictures with their `hidden` cells left out, and return their new codes too.

    The old background counts as `memory` pictures. The residuals of those marked `relit` are light, however
    large, and are not clipped.
    """
    grid, n_pictures, n_old = old.grid, len(pictures), len(old.atoms)
    clip = np.where(relit, 1e6, CLIP).astype(np.float32)
    leading = _joint_codes(old, pictures, codes, hidden, clip, memory, rank)
    of_past, of_frames, size = leading[:n_old], leading[n_old:], np.sqrt(memory + n_pictures)
    mix = np.ascontiguousarray((np.sqrt(memory) * of_past.T + of_frames.T @ codes) / size, np.float32)
    gains = np.ascontiguousarray(of_frames.T / size, np.float32)
    atoms = np.empty((len(mix), 3, *grid.shape), np.float32)
    seen = pictures.reshape(n_pictures, -1), hidden.reshape(n_pictures, -1), grid.bias, codes
    model = old.atoms.reshape(n_old, -1), old.per_noise.reshape(-1), clip, mix, gains
    run_ranges(
        lambda a, b: combine(
            *seen, *model, atoms.reshape(len(mix), -1), a * _STRIP, min(b * _STRIP, grid.n_cells)
        ),
        -(-grid.n_cells // _STRIP),
        pictures.size,
    )
    new_codes = np.ascontiguousarray(of_frames * size, np.float32)
    new = Background(grid, atoms, new_codes.mean(axis=0, dtype=np.float64), old.covariance.copy())

    # A picture that an atom was fitted to shows less than its share of the noise.
    freedom = np.maximum(1 - np.sum(of_frames**2, axis=1), 0).astype(np.float32)
    sums = _noise_sums(new, pictures, new_codes, hidden, old.white, freedom)
    new.covariance[:] = noise.blend(old.covariance, memory, sums)
    return new, new_codes
