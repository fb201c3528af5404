"""The options of `denoise`."""

from dataclasses import dataclass

from ormf.pipeline.options import LearningOptions, option


@dataclass(frozen=True)
class DenoiseOptions(LearningOptions):
    mask: str | None = option(
        None, "an image that is white on the pixels to fill in and black elsewhere", "IMAGE"
    )
    dictionary: str | None = option(None, "use the dictionary of this other image, or of this store", "PATH")
    rebuild: bool = option(False, "replace every pixel by the dictionary's approximation, not only impulses")
    outliers: str | None = option(None, "also write how far each pixel was changed", "IMAGE")
    store: str | None = option(None, "also write the dictionary and its patches to this result store", "PATH")
    overwrite: bool = option(False, "discard the store that is there and start over")
    patch_size: int | None = option(None, "side of a patch, from 3 to 12 (default: 6, or 5 for colour)", "K")
