"""Images, still or animated: 8 or 16 bits, grey or colour, turned the way that their EXIF tag says."""

from __future__ import annotations

import math
import threading
from contextlib import ExitStack
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline.sources.base import ALL_FEATURES, Layout, Request, Source
from ormf.pipeline.sources.extras import require
from ormf.pipeline.sources.fields import require_first_axis
from ormf.pipeline.sources.files import File, reading

if TYPE_CHECKING:
    from PIL.Image import Image

ORIENTATION_TAG = 274
_PNG_DEPTH_AT = 24  # the byte of the header that gives the bits per sample; the colour type follows


def read_page(file: File, alpha: bool) -> np.ndarray:
    with file.open() as handle:
        header = _header(handle)
        if len(_frames(header[0])) > 1:
            raise OrmfError(f"{file.label} is an animation; give a single image")
        return _pixels(handle, *header, 0, alpha)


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
    return ImageSource(file, request, resources)


class ImageSource(Source):
    """An image as one frame, or an animation. Only its header is read until its pixels are asked for."""

    def __init__(self, file: File, request: Request, resources: ExitStack) -> None:
        self._file, self.identity, self._lock = file, file.label, threading.Lock()
        self._handle = resources.enter_context(file.open())
        self._header = image, mode, dtype = _header(self._handle)
        shape = image.size if 5 <= _orientation(image) <= 8 else image.size[::-1]
        self._frames = _frames(image)
        self.layout = frame_layout(len(self._frames), shape + ((3,) if mode == "RGB" else ()), dtype, {})
        require_first_axis(["frame", *self.layout.features], request.sample_dims, file.label)
        # The file's bytes, Pillow's four channels, a converted copy and the array; an animation's last frames.
        self.overhead_bytes = (4 if len(self._frames) == 1 else 7) * math.prod(shape) * 4 * dtype.itemsize

    def read(self, start: int, stop: int, features: slice = ALL_FEATURES) -> np.ndarray:
        out, features = self._allocate(start, stop, features)
        with self._lock, reading(self._file.label):
            for row, number in zip(out, self._frames[start:stop], strict=True):
                if number < self._header[0].tell():  # Pillow keeps stale pixels when it rewinds an APNG
                    self._header = _header(self._handle)
                row[:] = _pixels(self._handle, *self._header, number, alpha=False).reshape(-1)[features]
        return out


def _frames(image: Image) -> range:
    """The other pictures in a JPEG are previews, and an APNG may begin with a poster."""
    count = getattr(image, "n_frames", 1) if image.format != "MPO" else 1
    return range(bool(image.info.get("default_image")) and count > 1, count)


def _header(handle: IO[bytes]) -> tuple[Image, str, np.dtype[Any]]:
    """The image, the Pillow mode that it is read in, and the type of its values."""
    from PIL import Image

    handle.seek(0)
    start = handle.read(_PNG_DEPTH_AT + 2)
    handle.seek(0)
    image = Image.open(handle)
    if image.format == "PNG" and start[_PNG_DEPTH_AT] == 16 and start[_PNG_DEPTH_AT + 1]:
        return image, "RGB" if start[_PNG_DEPTH_AT + 1] & 2 else "L", np.dtype(np.uint16)
    # Pillow has a decoder of its own for a PPM whose values do not end at 255.
    may_be_deep = image.format == "JPEG2000" or (image.format == "PPM" and image.tile[0][0] != "raw")
    if may_be_deep and image.mode in ("RGB", "RGBA") and _deep_frame(handle):
        return image, "RGB", np.dtype(np.uint16)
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


def _deep_frame(handle: IO[bytes]) -> Any:
    """The picture as FFmpeg decodes it, if it has more than 8 bits."""
    import av

    handle.seek(0)
    with av.open(handle, "r") as container:
        frame = next(container.decode(video=0))
    return frame if frame.format.components[0].bits > 8 else None


def _pixels(
    handle: IO[bytes], image: Image, mode: str, dtype: np.dtype[Any], number: int, alpha: bool
) -> np.ndarray:
    orientation = _orientation(image)
    if dtype != np.uint16 or mode not in ("L", "RGB"):
        image.seek(number)
        mode += "A" if dtype == np.uint8 and image.has_transparency_data else ""
        pixels = np.array(image if image.mode == mode else image.convert(mode)).astype(dtype, copy=False)
    elif image.format == "PNG":  # Pillow would keep 8 of the 16 bits
        handle.seek(0)
        codecs, data = require("imagecodecs", "images"), handle.read()
        pixels = codecs.apng_decode(data, index=number) if number else codecs.png_decode(data)
    else:
        pixels = _deep_frame(handle).to_ndarray(format="rgba64le" if image.mode == "RGBA" else "rgb48le")
    return np.ascontiguousarray(upright(pixels if alpha else without_alpha(pixels), orientation))
