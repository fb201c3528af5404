"""The most memory that learning a segment and encoding a minibatch take, in bytes."""

from __future__ import annotations

import math

import numpy as np

from ormf.kernels.threads import thread_count
from ormf.video.background.sampling import PIECE, WHOLE_FRAMES
from ormf.video.encoding import HALO
from ormf.video.grid import Grid
from ormf.video.masks.comparison import GROUP
from ormf.video.settings import VideoSettings

_FIRST_ATOMS = 9  # a scene starts with eight, whatever the rank, and new light adds one
_SMALL_ARRAYS = 25_000_000


def _scene_bytes(grid: Grid, rank: int) -> int:
    """The atoms, a score of planes for the noise, and the detail."""
    n_features = grid.height * grid.width * grid.channels
    return 4 * (3 * rank + 24) * grid.n_cells + 6 * n_features * grid.has_detail


def _frozen_bytes(grid: Grid, rank: int) -> int:
    """A scene, its version and the outliers' limits, with a state's copy and the dictionary that is being written."""
    n_features = grid.height * grid.width * grid.channels
    version = 12 * rank * grid.n_cells + 4 * n_features * grid.has_detail
    return 2 * (_scene_bytes(grid, rank) + version) + 4 * n_features * ((rank + 2) // grid.cell + rank + 1)


def _scratch_bytes(grid: Grid, n_frames: int) -> int:
    """Each thread has a group of pictures, their backgrounds, and four planes."""
    return grid.n_cells * (12 * min(GROUP * thread_count(), n_frames) + 16 * min(thread_count(), n_frames))


def learning_bytes(
    shape: tuple[int, int, int], dtype: np.dtype, settings: VideoSettings, n_frames: int
) -> int:
    """What the last segment left, two scenes in the making, and the frames that are sampled."""
    grid, n_features = Grid(*shape), math.prod(shape)
    samples = min(settings.first_samples(grid.n_cells), n_frames)
    scenes = _frozen_bytes(grid, settings.rank) + 2 * _scene_bytes(grid, max(settings.rank + 1, _FIRST_ATOMS))
    # A working picture is six bytes a cell, and the first plate takes six copies of that.
    sampled = 36 * samples * grid.n_cells
    sampled += 4 * samples**2 * min(grid.n_cells // 30, 1000)  # how alike each pair is, in each tile
    whole = min(WHOLE_FRAMES, n_frames) * (dtype.itemsize + min(dtype.itemsize**2, 4)) * grid.has_detail
    frames = n_features * (2 * min(PIECE, n_frames) * dtype.itemsize + whole)
    return scenes + sampled + frames + 2 * _scratch_bytes(grid, samples) + _SMALL_ARRAYS


def encoding_bytes(shape: tuple[int, int, int], rank: int, n_frames: int) -> int:
    """The background and the work, without the frames and the result."""
    grid, with_halo = Grid(*shape), n_frames + 2 * HALO
    work = 2 * with_halo * grid.n_cells + _scratch_bytes(grid, with_halo) + _SMALL_ARRAYS
    views = 16 * math.prod(shape) * min(thread_count(), n_frames)  # of a moving camera
    return _frozen_bytes(grid, rank) + work + views
