"""Large arrays in memory that was used before. The system takes as long to clear new pages as we to fill them."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict, deque
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

_SMALL_BYTES = 1 << 20  # the allocator reuses these by itself
_SPARES = 4  # one for each thread that may be between two arrays
_ROOMIEST = 1.25  # times the size that is asked for


class Recycler:
    """For each use, it keeps the memory of the last few arrays to die, for the next of that size."""

    def __init__(self) -> None:
        self._spare: defaultdict[object, deque[np.ndarray]] = defaultdict(partial(deque, maxlen=_SPARES))

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike, use: object = None) -> np.ndarray:
        n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        if n_bytes < _SMALL_BYTES:
            return np.empty(shape, dtype)
        spares, memory = self._spare[use], np.empty(0, np.uint8)
        try:
            while not n_bytes <= len(memory) <= _ROOMIEST * n_bytes:
                memory = spares.pop()
        except IndexError:
            del memory
            memory = np.empty(n_bytes, np.uint8)
        # Every view of an array that was made from a buffer keeps that array alive.
        flat = np.frombuffer(memory.data, dtype, math.prod(shape))
        weakref.finalize(flat, _hand_back, weakref.ref(self), use, memory).atexit = False
        return flat.reshape(shape)


def _hand_back(owner: weakref.ref[Recycler], use: object, memory: np.ndarray) -> None:
    if recycler := owner():
        recycler._spare[use].append(memory)
