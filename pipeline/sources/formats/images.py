"""Still images: 8 or 16 bits, grey or colour, turned the way that their EXIF tag says."""

from __future__ import annotations

import math
import os
from contextlib import ExitStack
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline.sources.base import ALL_FEATURES, Layout, Request, Source
from ormf.pipeline.sources.extras import require
from ormf.pipeline.sources.fields import require_first_axis
from ormf.pipeline.sources.files import File, locate, opening, reading, redact

if TYPE_CHECKING:
    from PIL.Image import Image

ORIENTATION_TAG = 274
_PNG_DEPTH_AT = 24  # the byte of the header that gives the bits per sample; the colour type follows


def read_image(location: str | os.PathLike[str], *, alpha: bool = False) -> np.ndarray:
    """One image as (y, x) or (y, x, 3), in uint8, uint16 or float32.

    With `alpha`, an image that has transparency keeps it as one more channel.
    """
    with opening(redact(os.fspath(location))):
        file, _ = locate(location)
        if file.suffix in (".tif", ".tiff"):
            from ormf.pipeline.sources.formats.tiff import read_page

            return read_page(file, alpha)
        return _pixels(file, alpha)


def frame_layout(count: int, shape: tuple[int, ...], dtype: np.dtype[Any], attrs: dict[str, Any]) -> Layout:
    return Layout({"frame": count}, dict(zip(("y", "x", "channel"), shape, strict=False)), dtype, {}, attrs)


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Undo an EXIF orientation: 5 to 8 swap the axes, and each of the four has its own flips."""
    if 5 <= orientation <= 8:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def without_alpha(pixels: np.ndarray) -> np.ndarray:
    if pixels.ndim == 2:
        return pixels
    return pixels[..., 0] if pixels.shape[2] <= 2 else pixels[..., :3]


def open_file(file: File, request: Request, resources: ExitStack) -> ImageSource:
    return ImageSource(file, request)


class ImageSource(Source):
    """One image as one frame. Only its header is read until its pixels are asked for."""

    def __init__(self, file: File, request: Request) -> None:
        self._file, self.identity = file, file.label
        with file.open() as handle:
            image, mode, dtype = _header(handle)
            shape = image.size if 5 <= _orientation(image) <= 8 else image.size[::-1]
        self.layout = frame_layout(1, shape + ((3,) if mode == "RGB" else ()), dtype, {})
        require_first_axis(["frame", *self.layout.features], request.sample_dims, file.label)
        # The file's bytes, Pillow's four channels, a converted copy and the array.
        self.overhead_bytes = 4 * math.prod(shape) * 4 * dtype.itemsize

    def read(self, start: int, stop: int, features: slice = ALL_FEATURES) -> np.ndarray:
        out, features = self._allocate(start, stop, features)
        with reading(self._file.label):
            pixels = _pixels(self._file, alpha=False)
        if pixels.shape != tuple(self.layout.features.values()):
            raise OrmfError(f"{self._file.label} changed while it was read; run again once it is complete")
        out[:] = pixels.reshape(-1)[features]
        return out


def _header(handle: IO[bytes]) -> tuple[Image, str, np.dtype[Any]]:
    """The image, the Pillow mode that it is read in, and the type of its values."""
    from PIL import Image

    start = handle.read(_PNG_DEPTH_AT + 2)
    handle.seek(0)
    image = Image.open(handle)
    if image.format == "PNG" and start[_PNG_DEPTH_AT] == 16 and start[_PNG_DEPTH_AT + 1]:
        return image, "RGB" if start[_PNG_DEPTH_AT + 1] & 2 else "L", np.dtype(np.uint16)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return image, image.mode, np.dtype(np.uint16)
    if image.mode in ("I", "F"):
        return image, image.mode, np.dtype(np.float32)
    grey = image.mode in ("1", "L", "LA")
    if image.mode == "P" and image.palette is not None:
        colours = np.frombuffer(image.palette.getdata()[1], np.uint8)
        width = len(image.palette.rawmode or image.palette.mode)
        grey = not np.ptp(colours.reshape(-1, width)[:, :3], axis=1).any()
    return image, "L" if grey else "RGB", np.dtype(np.uint8)


def _orientation(image: Image) -> int:
    if image.format == "PNG" and "exif" not in image.info:
        return 1  # Pillow would decode the whole image to look for a tag after it
    tag = image.getexif().get(ORIENTATION_TAG)
    return tag if isinstance(tag, int) else 1


def _pixels(file: File, alpha: bool) -> np.ndarray:
    with file.open() as handle:
        image, mode, dtype = _header(handle)
        orientation = _orientation(image)
        if dtype == np.uint16 and mode in ("L", "RGB"):  # Pillow would keep 8 of the 16 bits
            handle.seek(0)
            pixels = require("imagecodecs", "images").png_decode(handle.read())
        else:
            if dtype == np.uint8 and image.has_transparency_data:
                mode += "A"
            pixels = np.array(image if image.mode == mode else image.convert(mode)).astype(dtype, copy=False)
    return np.ascontiguousarray(upright(pixels if alpha else without_alpha(pixels), orientation))
