"""The most memory that learning a segment and encoding a minibatch take, in bytes."""

from __future__ import annotations

import math

import numpy as np

from ormf.kernels.threads import thread_count
from ormf.video.background.model import GROUP
from ormf.video.encoding import HALO, outlier_dtype
from ormf.video.grid import Grid
from ormf.video.settings import VideoSettings

_FIRST_ATOMS = 9  # a scene starts with eight, whatever the rank, and new light adds one
_SMALL_ARRAYS = 25_000_000


def _background_bytes(grid: Grid, rank: int) -> int:
    """The dictionary, its working pictures, and a score of planes for the noise."""
    return 4 * (rank * grid.height * grid.width * grid.channels + (3 * rank + 20) * grid.n_cells)


def _scratch_bytes(grid: Grid, n_frames: int) -> int:
    """Each thread has a group of pictures, their backgrounds, and four planes."""
    return grid.n_cells * (12 * min(GROUP * thread_count(), n_frames) + 16 * min(thread_count(), n_frames))


def learning_bytes(
    shape: tuple[int, int, int], dtype: np.dtype, settings: VideoSettings, n_frames: int
) -> int:
    """Three backgrounds (the last version, the present one and the next), and the frames that are sampled."""
    grid, n_features = Grid(*shape), math.prod(shape)
    samples = min(settings.first_samples(grid.n_cells), n_frames)
    backgrounds = 3 * _background_bytes(grid, max(settings.rank + 1, _FIRST_ATOMS))
    # A sample is also a working picture of six bytes a cell, and the first plate takes five copies of that.
    sampled = samples * (n_features * dtype.itemsize + 36 * grid.n_cells)
    sampled += 4 * samples**2 * min(grid.n_cells // 30, 1000)  # how alike each pair is, in each tile
    return backgrounds + sampled + 12 * n_features + 2 * _scratch_bytes(grid, samples) + _SMALL_ARRAYS


def separation_bytes(shape: tuple[int, int, int], dtype: np.dtype, n_frames: int) -> int:
    return n_frames * shape[0] * shape[1] * (shape[2] * outlier_dtype(dtype).itemsize + 1)


def encoding_bytes(shape: tuple[int, int, int], rank: int, n_frames: int) -> int:
    """The background and the work, without the frames and the result."""
    grid, with_halo = Grid(*shape), n_frames + 2 * HALO
    work = 2 * with_halo * grid.n_cells + _scratch_bytes(grid, with_halo) + _SMALL_ARRAYS
    return _background_bytes(grid, rank) + work
