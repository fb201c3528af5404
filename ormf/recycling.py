"""Large arrays in memory that was used before. The system takes as long to clear new pages as we to fill them."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

_SMALL_BYTES = 1 << 20  # the allocator reuses these by itself
_SPARES = 4  # one for each thread that may be between two arrays
_ROOMIEST = 1.25  # times the size that is asked for

Erase = Callable[[np.ndarray], object]


class Recycler:
    """For each use, it keeps the memory of the last few arrays to die, for the next of that size."""

    def __init__(self) -> None:
        self._spare: defaultdict[object, deque[np.ndarray]] = defaultdict(partial(deque, maxlen=_SPARES))

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike, use: object = None) -> np.ndarray:
        return self._lend(shape, dtype, use, None)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike, erase: Erase) -> np.ndarray:
        """For an array that stays mostly zero. When it dies, `erase` must zero the rest of it again."""
        return self._lend(shape, dtype, "zeros", erase)

    def _lend(self, shape: tuple[int, ...], dtype: DTypeLike, use: object, erase: Erase | None) -> np.ndarray:
        n_bytes, new = math.prod(shape) * np.dtype(dtype).itemsize, np.zeros if erase else np.empty
        if n_bytes < _SMALL_BYTES:
            return new(shape, dtype)
        spares, memory = self._spare[use], np.empty(0, np.uint8)
        try:
            while not n_bytes <= len(memory) <= _ROOMIEST * n_bytes:
                memory = spares.pop()
        except IndexError:
            del memory
            memory = new(n_bytes, np.uint8)
        owner = weakref.ref(self)

        def hand_back() -> None:
            if recycler := owner():
                if erase:
                    erase(memory[:n_bytes].view(dtype).reshape(shape))
                recycler._spare[use].append(memory)

        # Every view of an array that was made from a buffer keeps that array alive.
        flat = np.frombuffer(memory.data, dtype, math.prod(shape))
        weakref.finalize(flat, hand_back).atexit = False
        return flat.reshape(shape)
