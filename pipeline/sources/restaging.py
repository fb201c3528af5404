"""An input whose chunks run along the samples, copied once to scratch space from which rows are cheap."""

from __future__ import annotations

import shutil
import tempfile
import threading
from pathlib import Path
from typing import IO

import numpy as np
import xarray as xr

from ormf.batches import batches
from ormf.errors import OrmfError
from ormf.pipeline import events
from ormf.pipeline.budget import size_text
from ormf.pipeline.sources.base import ALL_FEATURES, Source

_TILE_BYTES = 48_000_000


class Restaged(Source):
    """The scratch file holds strips of features, each with its rows one after another.

    It is filled at the first read, and has no name, so it goes with the process however that ends.
    """

    def __init__(
        self, source: Source, folder: Path | None, first: int = 0, features: slice = ALL_FEATURES
    ) -> None:
        """Only samples from `first` on, and only `features`, can be read."""
        self.source, self.folder, self.first = source, folder, first
        self.layout, self.identity = source.layout, source.identity
        layout, unit = self.layout, source.chunk_features or source.layout.n_features
        self._band = min(source.chunk_samples, layout.n_samples)
        column_bytes = self._band * layout.dtype.itemsize
        width = max(_TILE_BYTES // (column_bytes * unit), 1) * unit
        low, high, _ = features.indices(layout.n_features)
        self._strips = [
            slice(max(start, low), min(start + width, high))
            for start in range(low // width * width, high, width)
        ]
        self.overhead_bytes = source.overhead_bytes + column_bytes * min(width, high - low)
        self._file: IO[bytes] | None = None
        self._turn = threading.Lock()

    def _offset(self, strip: slice, row: int) -> int:
        before = (strip.start - self._strips[0].start) * (self.layout.n_samples - self.first)
        return (before + (row - self.first) * (strip.stop - strip.start)) * self.layout.dtype.itemsize

    def _fill(self) -> IO[bytes]:
        n_samples, folder = self.layout.n_samples, self.folder or Path(tempfile.gettempdir())
        needed, free = self._offset(self._strips[-1], n_samples), shutil.disk_usage(folder).free
        if needed > free:
            raise OrmfError(
                f"The input's chunks run along its samples, and reordering them takes {size_text(needed)} in "
                f"{folder}, where {size_text(free)} is free; make room, or rechunk the input."
            )
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - it lives as long as this source
        for done, strip in enumerate(self._strips):
            events.checkpoint("reordering", done, len(self._strips), "strips")
            for start, stop in batches(self.first, n_samples, self._band):
                file.write(self.source.read(start, stop, strip).data)
        return file

    def read(self, start: int, stop: int, features: slice = ALL_FEATURES) -> np.ndarray:
        if start < self.first:
            return self.source.read(start, stop, features)
        out, features = self._allocate(start, stop, features)
        for strip in self._strips:
            low, high = max(strip.start, features.start), min(strip.stop, features.stop)
            if low < high:
                with self._turn:
                    self._file = self._file or self._fill()
                    self._file.seek(self._offset(strip, start))
                    data = self._file.read(self._offset(strip, stop) - self._offset(strip, start))
                tile = np.frombuffer(data, out.dtype).reshape(stop - start, -1)
                out[:, low - features.start : high - features.start] = tile[
                    :, low - strip.start : high - strip.start
                ]
        return out

    def sample_coords(self, start: int, stop: int) -> dict[str, xr.Variable]:
        return self.source.sample_coords(start, stop)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
