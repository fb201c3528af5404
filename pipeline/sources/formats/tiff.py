"""TIFF images and stacks, as (frame, ..., y, x[, channel])."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import Any

import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.base import Request
from ormf.pipeline.sources.boxes import Box, extent
from ormf.pipeline.sources.extras import require
from ormf.pipeline.sources.fields import Field
from ormf.pipeline.sources.files import File
from ormf.pipeline.sources.formats.images import ORIENTATION_TAG, upright
from ormf.pipeline.sources.variables import choose_one
from ormf.pipeline.sources.views import View

_PALETTE, _WHITE_IS_ZERO = 3, 0  # values of the photometric tag
_ALPHA = (1, 2)  # values of the extra samples tag
_PAGE_BYTES = 4096  # what tifffile keeps of a page that it has parsed


def open_file(file: File, request: Request, resources: ExitStack) -> ArraySource:
    stack = _Stack(file, resources, request.var, alpha=False)
    stored = Field(View(stack.shape, stack.dtype, stack.read), stack.dims, stack.attrs, (1, *stack.shape[1:]))
    stored.held_bytes = len(stack.pages) * _PAGE_BYTES
    return ArraySource(stored, file.label, request.sample_dims, threads=1)


def read_page(file: File, alpha: bool) -> np.ndarray:
    with ExitStack() as resources:
        stack = _Stack(file, resources, None, alpha)
        if stack.shape[0] > 1 or stack.dims[1] != "y":
            raise OrmfError(f"{file.label} is a stack of images; give a single image")
        pixels = stack.frame(0)
    return np.ascontiguousarray(pixels, pixels.dtype if pixels.dtype in ("u1", "u2") else np.float32)


class _Stack:
    def __init__(self, file: File, resources: ExitStack, var: str | None, alpha: bool) -> None:
        tifffile = require("tifffile", "images")
        # An OME file may name other files, which are parts of the folder in their own right.
        tiff = resources.enter_context(
            tifffile.TiffFile(resources.enter_context(file.open()), _multifile=False)
        )
        every = [series for series in tiff.series if not series.keyframe.is_reduced] or tiff.series
        if not every:
            raise EOFError("it holds no image")
        # A program that appends a frame at a time makes a series of each.
        if var is not None or len({(series.shape, series.dtype) for series in every}) > 1 or tiff.is_ome:
            shapes = {str(number): series.shape for number, series in enumerate(every)}
            every = [every[int(choose_one(shapes, shapes, var, file.label))]]
        series, self._key = every[0], every[0].keyframe
        self._tiff, self._offset = tiff, series.dataoffset if len(every) == 1 else None
        self.pages = [] if self._offset else [page for series in every for page in series]
        self._alpha = alpha
        self._colours = (
            self._key.colormap if self._key.photometric == _PALETTE and not tiff.is_imagej else None
        )

        # The axes that run across pages, in the order frame, others, channel.
        count = len(every) * series.size // self._key.size
        outer = [
            (axis, size)
            for axis, size in zip(series.axes, series.shape, strict=True)
            if size > 1 and axis not in self._key.axes
        ]
        if len(every) > 1:
            outer = [("I", len(every)), *outer] if [a for a, _ in outer] not in (["Q"], ["I"]) else []
        if math.prod(size for _, size in outer) != count:
            outer = [("I", count)]
        axes = [axis for axis, _ in outer]
        numbers = np.arange(count).reshape([size for _, size in outer])
        self._has_channels = "C" in axes and len(axes) > 1 and "S" not in self._key.axes
        if self._has_channels:
            numbers = np.moveaxis(numbers, axes.index("C"), -1)
            axes.remove("C")
        if "T" in axes:
            numbers = np.moveaxis(numbers, axes.index("T"), 0)
            axes.insert(0, axes.pop(axes.index("T")))
        self._numbers = numbers = np.atleast_1d(numbers)
        if not self._is_whole(count, file.n_bytes):
            raise EOFError("it ends before its last image does")

        # Arranging a page of no data gives the shape without decoding one.
        page = self._arranged(np.broadcast_to(np.zeros((), self._key.dtype), self._key.shape))
        between = numbers.shape[1 : numbers.ndim - self._has_channels]
        self.shape = (len(self._numbers), *between, *page.shape, *numbers.shape[1 + len(between) :])
        self.dtype = page.dtype
        names = ["z" if axis == "Z" else f"dim_{number}" for number, axis in enumerate(axes[1:], 1)]
        self.dims = ("frame", *names, "y", "x", "channel")[: len(self.shape)]
        imagej = tiff.imagej_metadata or {}
        rate = 1 / imagej["finterval"] if imagej.get("finterval") else imagej.get("fps")
        self.attrs: dict[str, Any] = {"frame_rate": float(rate)} if rate else {}
        if "GDAL_NODATA" in self._key.tags:
            self.attrs["_FillValue"] = self._key.nodata

    def _is_whole(self, count: int, n_bytes: int) -> bool:
        """tifffile only logs a broken chain of pages, and gives those before the break."""
        handle = self._tiff.filehandle
        handle.seek(self._tiff.pages.next_page_offset)
        if any(handle.read(self._tiff.tiff.offsetsize)):
            return False
        if self._offset:
            return self._offset + count * self._key.nbytes <= n_bytes
        last = self.pages[-1]
        return (
            all(page is not None for page in self.pages)
            and last.dataoffsets[-1] + last.databytecounts[-1] <= n_bytes
        )

    def read(self, box: Box) -> np.ndarray:
        out = np.empty(extent(box), self.dtype)
        for number, target in enumerate(out, box[0].start):
            target[...] = self.frame(number)[box[1:]]
        return out

    def frame(self, number: int) -> np.ndarray:
        numbers = self._numbers[number]
        pages = np.stack([self._arranged(self._page(int(page))) for page in numbers.flat])
        pages = pages.reshape(numbers.shape + pages.shape[1:])
        return np.moveaxis(pages, numbers.ndim - 1, -1) if self._has_channels else pages

    def _page(self, number: int) -> np.ndarray:
        if not self._offset:
            return self.pages[number].asarray(maxworkers=1)
        # ImageJ describes only the first page of a stack that is larger than 4 GB.
        key, handle = self._key, self._tiff.filehandle
        handle.seek(self._offset + number * key.nbytes)
        return handle.read_array(self._tiff.byteorder + key.dtype.char, key.size).reshape(key.shape)

    def _arranged(self, page: np.ndarray) -> np.ndarray:
        key = self._key
        if page.dtype == bool:
            page = page * np.uint8(255)
        if key.photometric == _WHITE_IS_ZERO and page.dtype.kind == "u":
            page = (255 if key.bitspersample == 1 else 2**key.bitspersample - 1) - page
        if "S" in key.axes:
            page = np.moveaxis(page, key.axes.index("S"), -1)
            if not self._alpha and key.extrasamples and key.extrasamples[-1] in _ALPHA:
                page = page[..., :-1] if page.shape[-1] > 2 else page[..., 0]
        elif self._colours is not None and key.bitspersample > 1:
            colours = (self._colours.T >> (8 if self._colours.max() > 255 else 0)).astype(np.uint8)
            page = (colours if np.ptp(colours, axis=1).any() else colours[:, 0])[page]
        return upright(page, int(key.tags.valueof(ORIENTATION_TAG, 1)))
