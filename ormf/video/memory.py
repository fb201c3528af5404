"""The most memory that learning a segment and encoding a minibatch take, in bytes."""

from __future__ import annotations

import math

import numpy as np

from ormf.kernels.threads import thread_count
from ormf.video.background.sampling import WHOLE_FRAMES, frames_at_once
from ormf.video.encoding import HALO
from ormf.video.grid import Grid
from ormf.video.masks.comparison import GROUP, SCRATCH_PLANES
from ormf.video.settings import VideoSettings

_FIRST_ATOMS = 10  # a scene starts with seven, whatever the rank; new light adds one, and a step two
_SMALL_ARRAYS = 25_000_000


def _scene_bytes(grid: Grid, rank: int) -> int:
    """Count the atoms, a score of planes for the noise, and the detail."""
    n_features = grid.height * grid.width * grid.channels
    return 4 * (3 * rank + 24) * grid.n_cells + 6 * n_features * grid.has_detail


def frozen_bytes(shape: tuple[int, int, int], rank: int) -> int:
    """Count a scene, its version and the next, the outliers' limits, and the dictionary that is being written."""
    grid, n_features = Grid(*shape), math.prod(shape)
    version = 12 * rank * grid.n_cells + 4 * n_features * grid.has_detail
    return _scene_bytes(grid, rank) + 2 * version + 4 * n_features * ((rank + 2) // grid.cell + rank + 1)


def _scratch_bytes(grid: Grid, n_frames: int) -> int:
    """Count one thread's group of pictures, and the planes of a window that may be as large as one."""
    return grid.n_cells * (6 * min(GROUP, n_frames) + 4 * SCRATCH_PLANES)


def learning_bytes(
    shape: tuple[int, int, int], dtype: np.dtype, settings: VideoSettings, n_frames: int
) -> int:
    """Count what the last segment left, two scenes in the making, and the frames that are sampled."""
    grid, n_features = Grid(*shape), math.prod(shape)
    samples = min(settings.first_samples(grid.n_cells), n_frames)
    scenes = frozen_bytes(shape, settings.rank) + 2 * _scene_bytes(grid, max(settings.rank + 1, _FIRST_ATOMS))
    # A working picture is six bytes a cell, and has eight more of labels.
    sampled = 14 * samples * grid.n_cells
    sampled += 4 * samples**2 * min(grid.n_cells // 30, 1000)  # how alike each pair is, in each tile
    whole = min(WHOLE_FRAMES, n_frames) * (dtype.itemsize + min(dtype.itemsize**2, 4)) * grid.has_detail
    frames = n_features * (2 * min(frames_at_once(), n_frames) * dtype.itemsize + whole)
    return scenes + sampled + frames + thread_count() * _scratch_bytes(grid, samples) + _SMALL_ARRAYS


def encoding_bytes(shape: tuple[int, int, int], n_frames: int) -> int:
    """Count the work on one minibatch, without the background, the frames and the result."""
    grid, with_halo = Grid(*shape), n_frames + 2 * HALO
    views = 16 * math.prod(shape)  # of a moving camera
    return 2 * with_halo * grid.n_cells + _scratch_bytes(grid, with_halo) + views
