"""The state of a video in a format-1 store, which held the background at the frame's resolution."""

from __future__ import annotations

import numpy as np

from ormf.video.background import thumbnails
from ormf.video.background.detail import Detail
from ormf.video.background.learning import Scene, State
from ormf.video.background.model import Background
from ormf.video.background.versions import Version
from ormf.video.grid import Grid, shrink_frames


def migrate(shape: tuple[int, int, int], old: State) -> State:
    """Its dictionary stays the version that frames are encoded under, until the next segment is learned."""
    grid, dictionary = Grid(*shape, *old["scale"].tolist()), old["dictionary"]
    spread = np.where(old["spread"] > 0, old["spread"], grid.level)
    atoms = np.empty((len(dictionary), 3, *grid.shape), np.float32)
    shrink_frames(
        grid.images(dictionary * spread.astype(np.float32)[:, None]), grid.cell, grid.gain, 0.0, atoms
    )
    background = Background(grid, atoms, old["usual"] / spread, old["covariance"])
    detail = Detail.none(grid)
    if grid.has_detail:
        cells = grid.lines(atoms[0]).repeat(grid.cell, axis=0)[: grid.height]
        detail.texture[:] = dictionary[0].reshape(cells.shape) * (spread[0] * grid.gain) - cells
    thumbnail, no_overlay = thumbnails.of(background.plate[None])[0], np.empty(0, np.int16)
    scene = Scene(background, detail, old["age"], thumbnail, None, no_overlay, bool(old["ends_scene"]))
    version = Version(grid, np.zeros_like(atoms), dictionary.reshape(len(atoms), grid.height, -1))
    rest = {"translation": np.diag(spread), "mean_error_limit": 8 * old["largest_level"]}
    return scene.arrays() | version.arrays() | rest
