"""Backgrounds of many frames, a strip of values at a time.

A strip's atoms are copied side by side into the L1 cache, where one pass adds up eight of them for each frame.
That is twice as fast as adding them where they lie.
"""

from __future__ import annotations

import numpy as np

from ormf.kernels.compiling import leaf
from ormf.kernels.tiles import combine

LENGTH = 192
ATOMS = 8
SIZE = (ATOMS + 1) * LENGTH
"""The values in a strip: those of its atoms, and then the sum of any further ones."""

Amounts = tuple[np.float32, ...]


@leaf
def copy(source: np.ndarray, target: np.ndarray, count: int) -> None:
    """Copy in a loop, since numba's own assignment to a slice is not vectorised."""
    for j in range(count):
        target[j] = source[j]


@leaf
def load(strip: np.ndarray, atoms: np.ndarray, start: int, count: int) -> None:
    """Copy part of the (atom, value) `atoms` into a `strip`, which is zero at first."""
    for k in range(min(len(atoms), ATOMS)):
        copy(atoms[k, start:], strip[k * LENGTH :], count)


@leaf
def amounts(strip: np.ndarray, code: np.ndarray, atoms: np.ndarray, start: int, count: int) -> Amounts:
    """Return what `value` needs for one frame, whose `code` has `ATOMS` entries or more."""
    if len(atoms) > ATOMS:
        combine(strip[ATOMS * LENGTH :][:count], np.float32(0), code[ATOMS:], atoms[ATOMS:], start)
    return code[0], code[1], code[2], code[3], code[4], code[5], code[6], code[7]


@leaf
def value(strip: np.ndarray, first: Amounts, j: int) -> np.float32:
    """Return entry `j` of a frame's background in the strip."""
    total: np.float32 = strip[np.uint64(ATOMS * LENGTH + j)]
    for k in range(ATOMS):
        total += first[k] * strip[np.uint64(k * LENGTH + j)]
    return total


def padded(codes: np.ndarray) -> np.ndarray:
    """Pad (frame, atom) codes to `ATOMS` entries."""
    return np.pad(codes, ((0, 0), (0, max(ATOMS - codes.shape[1], 0))))
