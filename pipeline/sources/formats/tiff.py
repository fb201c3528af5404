"""TIFF images and stacks, as (frame, ..., y, x[, channel])."""

from __future__ import annotations

import math
import posixpath
import re
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.base import Request
from ormf.pipeline.sources.boxes import Box, extent
from ormf.pipeline.sources.extras import require
from ormf.pipeline.sources.fields import Field
from ormf.pipeline.sources.files import File, UnreadableError, opening
from ormf.pipeline.sources.formats import geotiff
from ormf.pipeline.sources.formats.images import ORIENTATION_TAG, upright
from ormf.pipeline.sources.times import seconds_in
from ormf.pipeline.sources.variables import choose_one
from ormf.pipeline.sources.views import View

_PALETTE, _WHITE_IS_ZERO = 3, 0  # values of the photometric tag
_ALPHA = (1, 2)  # values of the extra samples tag
_PAGE_BYTES = 4096  # what tifffile keeps of a page that it has parsed

Axes = list[tuple[str, int]]


def open_file(file: File, request: Request, resources: ExitStack) -> ArraySource:
    stack = _Stack(file, resources, request.var, alpha=False)
    stored = Field(View(stack.shape, stack.dtype, stack.read), stack.dims, stack.attrs, (1, *stack.shape[1:]))
    # A lone picture of many bands is a stack of maps. Among other files, it is one sample with all of them.
    if len(stack.pages) == 1 and not request.is_part and geotiff.has_bands(stack.key):
        stored = geotiff.bands(stack.key)
    stored = geotiff.described(stored, stack.key, stack.mask)
    stored.held_bytes = sum(64 if isinstance(page, int) else _PAGE_BYTES for page in stack.pages)
    source = ArraySource(stored, file.label, request.sample_dims, threads=1)
    source.notes = stack.notes
    return source


def read_page(file: File, alpha: bool) -> np.ndarray:
    with ExitStack() as resources:
        stack = _Stack(file, resources, None, alpha)
        if stack.shape[0] > 1 or stack.dims[1] != "y":
            raise OrmfError(f"{file.label} is a stack of images; give a single image")
        pixels = stack.frame(0)
    return np.ascontiguousarray(pixels, pixels.dtype if pixels.dtype in ("u1", "u2") else np.float32)


def first_of_each_set(files: list[File]) -> list[File]:
    """An OME image may be spread over several files, such as one for each channel. Any one stands for all."""
    sets: dict[str, list[File]] = {}
    by_path, covered = {file.path: file for file in files}, set[str]()
    for file in files:
        if file.path in covered:
            continue
        paths = {file.path}
        with suppress(UnreadableError), opening(file.label), ExitStack() as resources:
            tiff = _open(file, resources)
            if not sets and not any(series.is_multifile for series in tiff.series):
                return files  # which spares opening each of thousands of frames
            pages = [page for series in _own_series(tiff) if series.is_multifile for page in series if page]
            paths |= {posixpath.join(posixpath.dirname(file.path), page.parent.filename) for page in pages}
        for path in paths & covered:
            sets.pop(path, None)  # an earlier file that knew only the start of its set
        covered |= paths
        sets[file.path] = [by_path[path] for path in paths & by_path.keys()]
    return [
        replace(
            by_path[path], n_bytes=sum(f.n_bytes for f in each), modified_ns=max(f.modified_ns for f in each)
        )
        for path, each in sets.items()
    ]


def _open(file: File, resources: ExitStack) -> Any:
    open_tiff, handle = require("tifffile", "images").TiffFile, resources.enter_context(file.open())
    tiff = resources.enter_context(open_tiff(handle))
    xml = tiff.ome_metadata or ""
    companion, names = (
        re.search(r'MetadataFile="([^"/]+\.ome)"', xml),
        set(re.findall(r'FileName="([^"]+)"', xml)),
    )
    if not companion and len(names) < 2:
        if names <= {tiff.filename}:
            return tiff
        handle.seek(0)  # it was renamed, and is not to look for its pages under its old name
        return resources.enter_context(
            open_tiff(handle, omexml=re.sub(r"<(\w+:)?UUID\b.*?UUID>", "", xml, flags=re.DOTALL))
        )
    if not file.is_local:
        raise OrmfError(f"{file.label} is one of a set of OME-TIFF files; copy the set to a local disk")
    if companion:
        xml = Path(file.path).with_name(companion[1]).read_text("utf-8")
    return resources.enter_context(open_tiff(file.path, omexml=xml, is_mmstack=False))


def _own_series(tiff: Any) -> list[Any]:
    """The images that are not thumbnails or masks, nor wholly in other files."""
    every = [s for s in tiff.series if not s.keyframe.is_reduced and not s.keyframe.is_mask] or tiff.series
    return [s for s in every if not tiff.is_ome or any(page and page.parent is tiff for page in s)]


def _outer(series: Any) -> Axes:
    """The axes that run across pages, beginning with the one along which the series can be continued."""
    axes = [
        (a, size) for a, size in zip(series.axes, series.shape, strict=True) if a not in series.keyframe.axes
    ]
    if math.prod(size for _, size in axes) * series.keyframe.size != series.size:
        return [("I", series.size // series.keyframe.size)]
    return axes if axes and axes[0][0] in "QIT" else [("I", 1), *axes]


def _pages(tiff: Any, every: list[Any]) -> tuple[list[Any], Axes]:
    """The pages that are there, or the offsets of their values, and their axes. The header may say otherwise."""
    key, pages = every[0].keyframe, list[Any]()
    alike = [series for series in tiff.series if series.keyframe.shape == key.shape]
    described = sum(series.size // series.keyframe.size for series in tiff.series)
    # ImageJ describes only the first page of a stack that is larger than 4 GB.
    agrees = len(tiff.pages) in (described, len(tiff.series))
    if agrees or len(alike) > len(every) or every[0].is_multifile or tiff.is_scanimage:
        for series in every:
            if series.dataoffset and agrees and not series.is_multifile:
                pages += range(series.dataoffset, series.dataoffset + series.nbytes, key.nbytes)
            else:
                pages += takewhile(lambda page: page is not None, series)
    else:
        chain = map(tiff.pages.get, range(len(tiff.pages)))
        pages = [page for page in chain if (page.shape, page.dtype) == (key.shape, key.dtype)]
    inner = _outer(every[0])[1:]
    step = math.prod(size for _, size in inner)
    if len(pages) < step and every[0].is_multifile:
        pages, inner = [*map(tiff.pages.get, range(len(tiff.pages)))], []  # the rest of its set is missing
    elif len(pages) % step and (len(pages) < step or "T" in dict(inner)):
        inner = [each for each in inner[-1:] if each[0] == "C"]
    first = _outer(every[0])[0][0], len(pages) // math.prod(size for _, size in inner)
    return pages, [(axis, size) for axis, size in (first, *inner) if size > 1]


class _Stack:
    def __init__(self, file: File, resources: ExitStack, var: str | None, alpha: bool) -> None:
        self._tiff = tiff = _open(file, resources)
        every = _own_series(tiff)
        if not every:
            raise EOFError("it holds no image")
        # A program that appends frames makes a series of each batch.
        kinds = {(s.keyframe.shape, s.dtype, *(size for _, size in _outer(s)[1:])) for s in every}
        if var is not None or len(kinds) > 1 or tiff.is_ome:
            shapes = {str(number): series.shape for number, series in enumerate(every)}
            every = [every[int(choose_one(shapes, shapes, var, file.label))]]
        self.key, self._alpha = every[0].keyframe, alpha
        self.pages, outer = _pages(tiff, every)
        self._colours = self.key.colormap if self.key.photometric == _PALETTE and not tiff.is_imagej else None

        # The axes that run across pages, in the order frame, others, channel.
        count, promised = math.prod(size for _, size in outer), sum(s.size for s in every) // self.key.size
        self.notes = () if count == promised else (f"{file.label} claims {promised} pages; {count} are used",)
        axes = [axis for axis, _ in outer]
        numbers = np.arange(count).reshape([size for _, size in outer])
        self._has_channels = "C" in axes and len(axes) > 1 and "S" not in self.key.axes
        if self._has_channels:
            numbers = np.moveaxis(numbers, axes.index("C"), -1)
            axes.remove("C")
        if "T" in axes:
            numbers = np.moveaxis(numbers, axes.index("T"), 0)
            axes.insert(0, axes.pop(axes.index("T")))
        self._numbers = numbers = np.atleast_1d(numbers)
        if not self._is_whole():
            raise EOFError("it ends before its last image does")

        # Arranging a page of no data gives the shape without decoding one.
        page = self._arranged(np.broadcast_to(np.zeros((), self.key.dtype), self.key.shape))
        between = numbers.shape[1 : numbers.ndim - self._has_channels]
        self.shape = (len(self._numbers), *between, *page.shape, *numbers.shape[1 + len(between) :])
        self.dtype = page.dtype
        names = ["z" if axis == "Z" else f"dim_{number}" for number, axis in enumerate(axes[1:], 1)]
        self.dims = ("frame", *names, "y", "x", "channel")[: len(self.shape)]
        imagej = tiff.imagej_metadata or {}
        interval = imagej.get("finterval", 0) * (seconds_in(str(imagej.get("tunit", "s"))) or 1)
        rate = 1 / interval if interval else imagej.get("fps")
        self.attrs: dict[str, Any] = {"frame_rate": float(rate)} if rate else {}
        masks = (s.keyframe for s in tiff.series if s.keyframe.is_mask and not s.keyframe.is_reduced)
        self.mask = next(masks, None) if count == 1 and not self.key.is_mask else None

    def _is_whole(self) -> bool:
        """tifffile only logs a broken chain of pages, and gives those before the break."""
        tiff, last = self._tiff, self.pages[-1]
        tiff.filehandle.seek(tiff.pages.next_page_offset)
        if any(tiff.filehandle.read(tiff.tiff.offsetsize)):
            return False
        if len(self.pages) == 1 < (tiff.imagej_metadata or {}).get("images", 1):
            return tiff.filehandle.size < self.key.dataoffsets[0] + 2 * self.key.nbytes
        if isinstance(last, int):
            return last + self.key.nbytes <= tiff.filehandle.size
        return last.dataoffsets[-1] + last.databytecounts[-1] <= last.parent.filehandle.size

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
        page, key, handle = self.pages[number], self.key, self._tiff.filehandle
        if isinstance(page, int):
            handle.seek(page)
            return handle.read_array(self._tiff.byteorder + key.dtype.char, key.size).reshape(key.shape)
        if page.parent is self._tiff:
            return page.asarray(maxworkers=1)
        page.parent.filehandle.open()  # the files of a set may be too many to keep open
        with closing(page.parent.filehandle):
            return page.asarray(maxworkers=1)

    def _arranged(self, page: np.ndarray) -> np.ndarray:
        key = self.key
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
