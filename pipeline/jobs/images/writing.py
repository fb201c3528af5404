"""Write an image in the format that its name asks for, with a mark by which a later run knows it."""

from __future__ import annotations

import io
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from ormf.errors import OrmfError
from ormf.pipeline.sources.extras import require
from ormf.pipeline.store.atomic import replacing

RESTORED = "ormf restored image"
OUTLIERS = "ormf outlier image"

_PNG_HEADER_BYTES = 33
_FORMATS = {".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF", ".jpg": "JPEG", ".jpeg": "JPEG"}


def marked(mark: str) -> Callable[[bytes], bool]:
    return lambda head: mark.encode() in head


def check_format(path: Path, dtype: np.dtype[Any], has_alpha: bool) -> None:
    kind = _FORMATS.get(path.suffix.lower())
    if kind is None:
        raise OrmfError(f"Cannot write {path.name}; end its name in .png, .tif or .jpg")
    if kind == "JPEG" and (has_alpha or dtype != np.uint8):
        raise OrmfError(f"JPEG holds neither 16 bits nor transparency; name {path.name} .png or .tif instead")


def write_image(path: Path, pixels: np.ndarray, mark: str, profile: bytes | None = None) -> None:
    """`pixels` is (y, x, channel), with any transparency last. `profile` is an ICC colour profile."""
    kind, channels = _FORMATS[path.suffix.lower()], pixels.shape[2]
    pixels = pixels[..., 0] if channels == 1 else pixels
    with replacing(path) as file:
        if pixels.dtype == np.uint8 or channels == 1:
            text = PngImagePlugin.PngInfo()
            text.add_text("Software", mark)
            options: dict[str, dict[str, Any]] = {
                "PNG": {"pnginfo": text},
                "TIFF": {"software": mark},
                "JPEG": {"comment": mark, "quality": 95, "subsampling": 0},
            }
            Image.fromarray(pixels).save(file, kind, icc_profile=profile, **options[kind])
        elif kind == "TIFF":  # Pillow has no mode for several channels of 16 bits
            photometric, alpha = "rgb" if channels > 2 else "minisblack", ["unassalpha"] * (1 - channels % 2)
            require("tifffile", "images").imwrite(
                file, pixels, photometric=photometric, extrasamples=alpha, software=mark, iccprofile=profile
            )
        else:
            encoded = io.BytesIO(require("imagecodecs", "images").png_encode(pixels))
            file.write(encoded.read(_PNG_HEADER_BYTES) + _png_chunk(b"tEXt", b"Software\0" + mark.encode()))
            if profile:
                file.write(_png_chunk(b"iCCP", b"ICC profile\0\0" + zlib.compress(profile)))
            file.write(encoded.read())


def _png_chunk(kind: bytes, body: bytes) -> bytes:
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
