"""A video's state as it is stored: compressed without loss, or as an earlier format wrote it."""

from __future__ import annotations

import numpy as np
from numcodecs import Blosc

from ormf.video.background import noise, thumbnails
from ormf.video.background.detail import Detail
from ormf.video.background.learning import Scene, State
from ormf.video.background.model import Background
from ormf.video.background.versions import Version
from ormf.video.grid import Grid, shrink_frames

_CODEC = Blosc("zstd", 1, Blosc.SHUFFLE, 2**20)
_PACKED = {
    "atoms": -3,
    "version_cells": -3,
    "noise_root": -1,
    "texture": None,
    "version_pixels": None,
    "grain_level": None,
    "age": None,
}
"""The large arrays, and the axis along which their neighbours are most alike."""


def pack(state: State) -> State:
    """Compress the large arrays that hold small whole numbers, as the learned ones do once they are rounded."""
    packed = dict(state)
    for name, axis in _PACKED.items():
        values = state[name]
        is_small = values.size and np.abs(values).max() < 2**13
        if not is_small or ((whole := values.astype(np.int16)) != values).any():
            continue
        steps = whole if axis is None else np.diff(whole, axis=axis, prepend=np.int16(0))
        # Signs go in the lowest bit, so that the high bytes are zero.
        packed[name] = np.frombuffer(_CODEC.encode((steps << 1) ^ (steps >> 15)), np.uint8)
        packed[f"{name}_like"] = np.empty((0, *values.shape), values.dtype)
    return packed


def _unpack(packed: State) -> State:
    state = dict(packed)
    for name, axis in _PACKED.items():
        if (like := state.pop(f"{name}_like", None)) is not None:
            folded = np.frombuffer(_CODEC.decode(state[name]), np.int16).reshape(like.shape[1:])
            steps = (folded >> 1) ^ -(folded & 1)
            state[name] = (steps if axis is None else steps.cumsum(axis, np.int16)).astype(like.dtype)
    return state


def unpack(shape: tuple[int, int, int], stored: State) -> State:
    """Return a state as this format has it in memory, whichever format stored it."""
    if "dictionary" in stored:
        return _from_format_1(shape, stored)
    return _from_format_2(stored) if "covariance" in stored else _unpack(stored)


def _from_format_2(old: State) -> State:
    new = {"noise_root": noise.root_of(old["covariance"]), "grain_level": np.sqrt(old["grain"])}
    new["version_scales"] = np.ones(len(old["version_cells"]), np.float32)
    return {name: values for name, values in old.items() if name not in ("covariance", "grain")} | new


def _from_format_1(shape: tuple[int, int, int], old: State) -> State:
    """Convert a state whose dictionary is in pixels. That stays the version until the next segment is learned."""
    grid, dictionary = Grid(*shape, *old["scale"].tolist()), old["dictionary"]
    spread = np.where(old["spread"] > 0, old["spread"], grid.level)
    atoms = np.empty((len(dictionary), 3, *grid.shape), np.float32)
    shrink_frames(
        grid.images(dictionary * spread.astype(np.float32)[:, None]), grid.cell, grid.gain, 0.0, atoms
    )
    background = Background(grid, atoms, old["usual"] / spread, noise.root_of(old["covariance"]))
    detail = Detail.none(grid)
    if grid.has_detail:
        cells = grid.lines(atoms[0]).repeat(grid.cell, axis=0)[: grid.height]
        detail.texture[:] = dictionary[0].reshape(cells.shape) * (spread[0] * grid.gain) - cells
    thumbnail, no_overlay = thumbnails.of(background.plate[None])[0], np.empty(0, np.int16)
    scene = Scene(background, detail, old["age"], thumbnail, None, no_overlay, bool(old["ends_scene"]))
    pixels = dictionary.reshape(len(atoms), grid.height, -1)
    version = Version(grid, np.zeros_like(atoms), pixels, np.ones(len(atoms), np.float32))
    rest = {"translation": np.diag(spread), "mean_error_limit": 8 * old["largest_level"]}
    return scene.arrays() | version.arrays() | rest
