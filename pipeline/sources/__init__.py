"""Inputs: every format, read lazily as a matrix with one sample in each row."""

from ormf.pipeline.sources.base import QUIET_SECONDS, Layout, Part, Source
from ormf.pipeline.sources.extras import require
from ormf.pipeline.sources.opening import open_source, read_image

__all__ = ["QUIET_SECONDS", "Layout", "Part", "Source", "open_source", "read_image", "require"]
