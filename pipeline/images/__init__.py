"""Impulse noise and masked pixels, removed by a dictionary of an image's own patches."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ormf.pipeline.images.denoising import denoise

__all__ = ["denoise"]


def __getattr__(name: str) -> Any:
    """Imported on demand, so that reading the options loads no library."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ormf.pipeline.images.denoising import denoise

    return denoise
