"""Frames kept between learning and encoding, so that the input is decoded once where memory allows."""

from __future__ import annotations

from itertools import groupby

import numpy as np

from ormf.pipeline.engine.overlap import batches
from ormf.pipeline.sources import Source


class HeldFrames:
    """A window of a source's frames that moves forwards. One thread at a time uses it."""

    def __init__(self, source: Source, batch: int) -> None:
        self._source, self._batch = source, batch
        self._held: dict[int, tuple[np.ndarray, int]] = {}
        """For each frame, the block that it was read in and its row there."""

    def hold(self, start: int, stop: int, limit: int) -> None:
        """Read what is missing of a range, and the rest of its last block, up to `limit`."""
        chunk = self._source.chunk_samples if self._source.chunk_samples <= self._batch else 1
        size = self._batch // chunk * chunk
        wanted = range(start, min(-(-stop // size) * size, limit))
        for is_held, run in groupby(wanted, self._held.__contains__):
            if not is_held:
                indices = list(run)
                for first, last in batches(indices[0], indices[-1] + 1, size):
                    block = self._source.read(first, last)
                    self._held.update({first + row: (block, row) for row in range(len(block))})

    def keep_only(self, start: int, stop: int) -> None:
        self._held = {index: place for index, place in self._held.items() if start <= index < stop}

    def read(self, start: int, stop: int) -> np.ndarray:
        """Frames of one block are not copied."""
        if start in self._held:
            block, row = self._held[start]
            if row + stop - start <= len(block):
                return block[row : row + stop - start]
        return self.read_rows(np.arange(start, stop))

    def read_rows(self, indices: np.ndarray) -> np.ndarray:
        """Frames outside the window are read, and not kept."""
        if not any(index in self._held for index in indices.tolist()):
            return self._source.read_rows(indices)
        reads = ((self if index in self._held else self._source, index) for index in indices.tolist())
        return np.concatenate([frames.read(index, index + 1) for frames, index in reads])
