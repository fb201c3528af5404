"""An image to restore: its size before it is decoded, then its pixels, its transparency and its mask."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ormf.errors import OrmfError
from ormf.pipeline.output_files import Location
from ormf.pipeline.sources import open_source, read_image
from ormf.pipeline.sources.files import locate, opening, redact

SMALLEST_SIDE = 3


@dataclass(frozen=True)
class ImageFile:
    location: Location
    name: str
    height: int
    width: int
    channels: int
    """1 or 3. Transparency is not counted."""
    dtype: np.dtype[Any]
    has_alpha: bool
    profile: bytes | None

    @classmethod
    def at(cls, location: Location) -> ImageFile:
        """Only the header is read."""
        with opening(redact(os.fspath(location))):
            file, _ = locate(location)
        if file.is_folder:
            raise OrmfError(f"{file.label} is not one file; give a single image")
        with open_source(location) as source:
            layout = source.layout
        sizes = layout.samples | layout.features
        if not {"y", "x"} <= sizes.keys() or sizes.get("channel", 3) != 3:
            raise OrmfError(f"{file.label} is not a grey or colour image; give a PNG, TIFF or JPEG file")
        if layout.n_samples * layout.n_features > sizes["y"] * sizes["x"] * sizes.get("channel", 1):
            raise OrmfError(f"{file.label} holds several images; give a single one")
        has_alpha, profile = False, None
        with opening(file.label), file.open() as handle:
            try:
                header = Image.open(handle)
                has_alpha, profile = header.has_transparency_data, header.info.get("icc_profile")
                profile = None if header.mode == "CMYK" else profile  # it is read as RGB
            except Image.UnidentifiedImageError:
                pass  # a TIFF that only tifffile knows
        return cls(
            location,
            file.label,
            sizes["y"],
            sizes["x"],
            sizes.get("channel", 1),
            layout.dtype,
            has_alpha,
            profile,
        )

    @property
    def extent(self) -> str:
        return f"{self.width}×{self.height}"

    @property
    def n_pixels(self) -> int:
        return self.height * self.width

    @property
    def n_bytes(self) -> int:
        return self.n_pixels * (self.channels + self.has_alpha) * self.dtype.itemsize

    @property
    def codec_bytes(self) -> int:
        """The copy that Pillow holds, with four bytes to a colour pixel, or an encoded file."""
        return max(self.n_bytes, 4 * self.n_pixels if self.channels + self.has_alpha > 1 else 0)

    def check_restorable(self) -> None:
        if self.dtype not in (np.uint8, np.uint16):
            raise OrmfError(
                f"{self.name} holds neither 8-bit nor 16-bit unsigned values; convert it to one of them"
            )
        if min(self.height, self.width) < SMALLEST_SIDE:
            raise OrmfError(
                f"{self.name} is {self.extent}, too small for a patch; each side needs {SMALLEST_SIDE} pixels"
            )

    def read(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The colours as (y, x, channel), and any transparency as (y, x, 1)."""
        pixels = np.atleast_3d(read_image(self.location, alpha=True))
        if pixels.shape[2] == self.channels:
            return np.require(pixels, requirements=["C", "W"]), None
        return pixels[..., : self.channels].copy(), pixels[..., -1:].copy()

    def read_as_mask(self) -> np.ndarray:
        pixels, alpha = self.read()
        brightness = pixels.max(axis=2)
        # Half of the brightest, so that masks of 0 and 1 work, and JPEG's ringing is no hole.
        holes = brightness > brightness.max() / 2
        if alpha is not None:
            holes &= alpha[..., 0] > 0
        if holes.all():
            raise OrmfError(f"{self.name} masks every pixel; make it white only on the pixels to fill in")
        return holes
