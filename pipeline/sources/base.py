"""The one interface behind which every input format stands."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import xarray as xr

ALL_FEATURES = slice(None)


@dataclass(frozen=True)
class Layout:
    """What an input holds, apart from its values.

    Samples and features are each numbered in C order over their dimensions. An input grows along its
    first sample dimension only.
    """

    samples: dict[str, int]
    features: dict[str, int]
    dtype: np.dtype[Any]
    """What `Source.read` returns: uint8, uint16 or float32."""
    coords: dict[str, xr.Variable] = field(default_factory=dict)
    """The coordinates that do not run along the first sample dimension."""
    attrs: dict[str, Any] = field(default_factory=dict)
    """JSON values that describe the data, such as `units`, `long_name` and `frame_rate`."""

    @property
    def n_samples(self) -> int:
        return math.prod(self.samples.values())

    @property
    def n_features(self) -> int:
        return math.prod(self.features.values())

    @property
    def sample_dim(self) -> str:
        """The dimension along which the input grows."""
        return next(iter(self.samples))

    @property
    def line(self) -> int:
        """Samples in one step along `sample_dim`: 1, unless there are several sample dimensions."""
        return math.prod(list(self.samples.values())[1:])


@dataclass(frozen=True)
class Part:
    """One file of an input that is a folder or a glob."""

    name: str
    n_samples: int
    n_bytes: int
    modified_ns: int


class Source(ABC):
    """An input, read lazily as a matrix with one sample in each row.

    One thread at a time reads a source, mostly forwards, though any range may be asked for.
    """

    layout: Layout
    identity: str
    """The absolute path or URL, without credentials, and the variable. Empty for an object in memory."""
    parts: tuple[Part, ...] = ()
    """The files of a folder or glob, in the order in which they are joined."""
    chunk_samples: int = 1
    """How many samples are stored together, so that reading one of them decodes them all."""
    chunk_features: int | None = None
    """How many neighbouring features are stored together, where a range of them can be read alone."""
    overhead_bytes: int = 0
    """The most memory that `read` holds besides its result: decoders, caches and chunks in flight."""
    notes: tuple[str, ...] = ()
    """What the user should be told, one line each: a damaged file, or rows that are not written yet."""

    @abstractmethod
    def read(self, start: int, stop: int, features: slice = ALL_FEATURES) -> np.ndarray:
        """Samples `start:stop` as a C-contiguous matrix of `layout.dtype`, with NaN for each gap."""

    def sample_coords(self, start: int, stop: int) -> dict[str, xr.Variable]:
        """The coordinates that run along `layout.sample_dim`, for steps `start:stop` of that dimension."""
        return {}

    def close(self) -> None:  # noqa: B027 - most sources hold nothing open
        """Release files and decoders."""
