"""Frames kept between learning and encoding, so that the input is decoded once where memory allows."""

from __future__ import annotations

from itertools import groupby

import numpy as np

from ormf.pipeline.overlap import batches
from ormf.pipeline.sources import Source


class HeldFrames:
    """A window of a source's frames that moves forwards. One thread at a time uses it."""

    def __init__(self, source: Source, batch: int) -> None:
        self._source, self._batch = source, batch
        self._rows: dict[int, np.ndarray] = {}

    def hold(self, start: int, stop: int, limit: int) -> None:
        """Read what is missing of a range, and the rest of a small last chunk, up to `limit`."""
        chunk = self._source.chunk_samples if self._source.chunk_samples <= self._batch else 1
        wanted = range(start, min(-(-stop // chunk) * chunk, limit))
        for is_held, run in groupby(wanted, self._rows.__contains__):
            if not is_held:
                indices = list(run)
                for first, last in batches(indices[0], indices[-1] + 1, self._batch // chunk * chunk):
                    self._rows.update(enumerate(self._source.read(first, last), first))

    def keep_only(self, start: int, stop: int) -> None:
        self._rows = {index: row for index, row in self._rows.items() if start <= index < stop}

    def read_rows(self, indices: np.ndarray) -> np.ndarray:
        """Frames outside the window are read, and not kept."""
        missing = np.array([index not in self._rows for index in indices.tolist()])
        if missing.all():
            return self._source.read_rows(indices)
        layout = self._source.layout
        out = np.empty((len(indices), layout.n_features), layout.dtype)
        for row, index in zip(out, indices.tolist(), strict=True):
            row[:] = self._rows[index] if index in self._rows else self._source.read(index, index + 1)[0]
        return out
