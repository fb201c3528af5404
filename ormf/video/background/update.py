"""One step of the factorization for video: summarise some frames, with objects left out, and move the atoms.

With their objects replaced by the background, the frames are X − S = H W + ψ, as in the shared learner, and
its kernel sums ψ. The difference is that the codes in A and B are chosen together with the new atoms, as the
leading eigenvectors of the frames and the past. So a new kind of light gets an atom in one step.
"""

from __future__ import annotations

import numpy as np

from ormf.kernels import fused
from ormf.kernels.threads import limit_threads, run_ranges
from ormf.video.background import noise
from ormf.video.background.model import GROUP, Background
from ormf.video.grid import GAP

CLIP = 6.0
"""In noise levels. Wide, since what is clearly an object has been left out already."""

_STRIP_VALUES = 12_000  # of each frame: a strip of all the frames then stays in the cache


def _joint_codes(
    old: Background,
    pictures: np.ndarray,
    codes: np.ndarray,
    hidden: np.ndarray,
    clip: np.ndarray,
    past: np.ndarray,
    rank: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The leading eigenvectors, over the old atoms and then the frames, and each new atom's rough length."""
    grid, per_noise = old.grid, old.probed(old.per_noise)
    atoms, values = old.probed(old.atoms).astype(np.float64), old.probed(pictures)
    fitted = np.tensordot(codes, atoms, 1)
    limit = clip[:, None, None] / per_noise
    pull = np.clip(values + grid.bias - fitted, -limit, limit)
    pull[(values == GAP) | old.probed(hidden)[:, None]] = 0
    rows = np.concatenate([past[:, None, None] * atoms, fitted + pull])
    weighted = (rows * per_noise).reshape(len(rows), -1)
    energies, vectors = np.linalg.eigh(weighted @ weighted.T)
    n_real = min(rank, int(np.sum(energies > 1e-13 * energies[-1])))
    leading = np.zeros((len(rows), rank))
    leading[:, :n_real] = vectors[:, ::-1][:, :n_real]
    leading *= np.where(leading[len(past) :].sum(axis=0) < 0, -1, 1)
    mean_squares = np.mean((leading.T @ rows.reshape(len(rows), -1)) ** 2, axis=1)
    lengths = np.sqrt(mean_squares * old.dictionary.shape[1]) / grid.gain
    return leading, np.where(lengths > 0, lengths, grid.level)


def _move_atoms(
    old: Background,
    frames: np.ndarray,
    codes: np.ndarray,
    hidden: np.ndarray,
    clip: np.ndarray,
    mix: np.ndarray,
    gains: np.ndarray,
) -> np.ndarray:
    """mix W + gainsᵀ ψ, a strip of rows at a time."""
    grid = old.grid
    line = grid.cell * grid.width * grid.channels
    n_lines = max(1, _STRIP_VALUES // line)
    new = np.empty((len(mix), frames.shape[1]), np.float32)
    levels = (1 / (old.per_noise * np.float64(grid.gain))).astype(np.float32)
    never, trust = np.full(len(frames), np.inf, np.float32), np.ones(len(frames), np.float32)
    # The kernel takes as many sums as there are atoms.
    n_sums = len(old.dictionary)
    gains = np.pad(gains, ((0, 0), (0, -len(mix) % n_sums)))

    def work(first: int, last: int) -> None:
        for top in range(first * n_lines, last * n_lines, n_lines):
            rows, features = slice(top, top + n_lines), slice(top * line, (top + n_lines) * line)
            batch, atoms = frames[:, features].astype(np.float32), old.dictionary[:, features].copy()
            pixels = batch.reshape(len(batch), -1, grid.channels)
            covered = grid.enlarge(hidden[:, rows])[:, : pixels.shape[1] // grid.width]
            pixels.reshape(-1, grid.channels)[np.flatnonzero(covered)] = np.nan
            level = grid.enlarge(levels[rows]).ravel()[: pixels.shape[1]].repeat(grid.channels)
            with limit_threads(1):
                changes = [
                    fused.summarise(batch, codes, atoms, level, clip, never, gains[:, k : k + n_sums], trust)[
                        0
                    ]
                    for k in range(0, len(mix), n_sums)
                ]
            new[:, features] = mix @ atoms + np.concatenate(changes)[: len(mix)]

    run_ranges(work, -(-grid.shape[0] // n_lines), frames.size)
    return new


def _learn_noise(
    new: Background,
    pictures: np.ndarray,
    codes: np.ndarray,
    hidden: np.ndarray,
    white: np.ndarray,
    freedom: np.ndarray,
) -> np.ndarray:
    """Each group of frames has its own sums, so that the number of threads does not change the total."""
    sums = np.zeros((-(-len(pictures) // GROUP), 8, *new.grid.shape), np.float32)
    _ = new.atoms  # worked out once, not on each thread

    def work(first: int, last: int) -> None:
        for group in range(first, last):
            here = slice(group * GROUP, (group + 1) * GROUP)
            filled = pictures[here].copy()
            left_out = hidden[here] | (filled[:, 0] == GAP)
            backgrounds = new.render(codes[here], filled)
            noise.add_products(filled, backgrounds, left_out, white, freedom[here], noise.CAP, sums[group])

    run_ranges(work, len(sums), pictures.size)
    return sums.sum(axis=0)


def step(
    old: Background,
    frames: np.ndarray,
    pictures: np.ndarray,
    codes: np.ndarray,
    hidden: np.ndarray,
    relit: np.ndarray,
    memory: float,
    rank: int,
) -> Background:
    """Learn from frames with their `hidden` cells left out. The old background counts as `memory` frames.

    The residuals of the frames marked `relit` are light, however large, and are not clipped.
    """
    clip = np.where(relit, 1e6, CLIP).astype(np.float32)
    past = np.sqrt(memory) * old.spread
    leading, lengths = _joint_codes(old, pictures, codes, hidden, clip, past, rank)
    of_past, of_frames = leading[: len(past)], leading[len(past) :]
    mix = ((of_past.T * past + of_frames.T @ codes) / lengths[:, None]).astype(np.float32)
    dictionary = _move_atoms(old, frames, codes, hidden, clip, mix, of_frames / lengths)
    norms = np.sqrt(np.vecdot(dictionary, dictionary))
    dictionary /= np.where(norms > 0, norms, 1)[:, None]
    new_codes = of_frames * lengths * norms
    spread = lengths * norms / np.sqrt(memory + len(frames))
    new = Background(old.grid, dictionary, new_codes.mean(axis=0), spread, old.covariance.copy())

    # A frame that an atom was fitted to shows less than its share of the noise.
    freedom = np.maximum(1 - np.sum(of_frames**2, axis=1), 0).astype(np.float32)
    sums = _learn_noise(new, pictures, new_codes.astype(np.float32), hidden, old.white, freedom)
    new.covariance[:] = noise.blend(old.covariance, memory, sums)
    return new
