"""Small lazy arrays that several formats share."""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable, Sequence
from typing import IO, Any

import numpy as np

from ormf.pipeline.sources.boxes import PAGE_BYTES, TILE_BYTES, Box, extent


class View:
    """An array whose slices come from a function."""

    def __init__(self, shape: Sequence[int], dtype: Any, read: Callable[[Box], Any]) -> None:
        self.shape, self.dtype, self._read = tuple(map(int, shape)), np.dtype(dtype), read

    def __getitem__(self, box: Box) -> Any:
        sides = [slice(*side.indices(size)[:2]) for side, size in zip(box, self.shape, strict=True)]
        return self._read(tuple(sides))


class SparseView(View):
    """Of a matrix that can also give a range of its samples as a SciPy matrix, with a sample in each row."""

    def __init__(self, view: View, n_values: int, samples: Callable[[int, int], Any]) -> None:
        super().__init__(view.shape, view.dtype, view.__getitem__)
        self.n_values, self.samples = n_values, samples


def transposed(array: Any) -> View:
    return View(array.shape[::-1], array.dtype, lambda box: array[box[::-1]].T)


def with_axis(array: Any, axis: int) -> View:
    """The array with one more axis, of length 1."""

    def read(box: Box) -> np.ndarray:
        return np.expand_dims(array[box[:axis] + box[axis + 1 :]], axis)

    return View((*array.shape[:axis], 1, *array.shape[axis:]), array.dtype, read)


def rearranged(array: Any, axes: Sequence[int]) -> View:
    """The array with only `axes`, in that order. The others have length 1."""

    def read(box: Box) -> np.ndarray:
        sides = dict(zip(axes, box, strict=True))
        values = array[tuple(sides.get(axis, slice(0, 1)) for axis in range(len(array.shape)))]
        return np.moveaxis(values, axes, range(len(axes))).reshape(extent(box))

    return View([array.shape[axis] for axis in axes], array.dtype, read)


def spelled(letters: Any) -> View:
    """Text that is stored as one letter in each cell of its last axis."""
    dtype = f"S{letters.shape[-1]}"

    def read(box: Box) -> np.ndarray:
        return np.ascontiguousarray(letters[(*box, slice(None))]).view(dtype)[..., 0]

    return View(letters.shape[:-1], dtype, read)


def deferred(shape: Sequence[int], dtype: Any, load: Callable[[], Any]) -> View:
    """An array that can only be loaded whole, which is put off so that a plan can refuse it first."""
    loaded: list[Any] = []

    def read(box: Box) -> Any:
        if not loaded:
            loaded.append(load())
        return loaded[0][box]

    return View(shape, dtype, read)


def mapped(array: Any) -> View:
    """Mapped pages count as resident memory, so they are given back to the file after each read."""

    pages = array
    while isinstance(pages, np.ndarray):
        pages = pages.base

    def read(box: Box) -> np.ndarray:
        values = np.array(array[box])
        if isinstance(pages, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            pages.madvise(mmap.MADV_DONTNEED)
        return values

    return View(array.shape, array.dtype, read)


def raw(handle_at: Callable[[int], IO[bytes]], shape: Sequence[int], dtype: Any, order: str = "C") -> View:
    """Values that lie side by side in a file; `handle_at` gives it open at a byte of theirs.

    They are read rather than mapped, because mapped pages count as resident memory.
    """
    if order == "F":
        return transposed(raw(handle_at, shape[::-1], dtype))
    dtype = np.dtype(dtype)
    strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]

    def copy(out: np.ndarray, offset: int) -> None:
        steps = strides[len(strides) - out.ndim :]
        span = sum((size - 1) * step for size, step in zip(out.shape, steps, strict=True)) + dtype.itemsize
        if out.ndim > 1 and steps[0] - (span - (len(out) - 1) * steps[0]) > PAGE_BYTES:
            for number, part in enumerate(out):  # far apart, so step over what lies between
                copy(part, offset + number * steps[0])
        elif out.ndim > 1 and span > max(TILE_BYTES, out.nbytes) and len(out) > 1:
            half = len(out) // 2
            copy(out[:half], offset)
            copy(out[half:], offset + half * steps[0])
        else:
            data = handle_at(offset).read(span)
            if len(data) < span:
                raise EOFError("the file ends early")
            out[...] = np.ndarray(out.shape, dtype, data, strides=steps)

    def read(box: Box) -> np.ndarray:
        out = np.empty(extent(box), dtype)
        if out.size:
            copy(out, sum(side.start * step for side, step in zip(box, strides, strict=True)))
        return out

    return View(shape, dtype, read)


def after(handle: IO[bytes], start: int) -> Callable[[int], IO[bytes]]:
    """The `handle_at` for values that begin at byte `start` of a file."""

    def handle_at(offset: int) -> IO[bytes]:
        handle.seek(start + offset)
        return handle

    return handle_at
