"""Frames kept between learning and encoding, so that the input is decoded once where memory allows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from threading import Lock
from typing import TypeVar

import numpy as np

from ormf.batches import batches
from ormf.kernels.threads import map_pieces
from ormf.pipeline.sources import Source
from ormf.pipeline.sources.base import runs

Piece = TypeVar("Piece")
T = TypeVar("T")


@dataclass
class _Block:
    first: int
    frames: np.ndarray | None = None
    lock: Lock = field(default_factory=Lock)


_NONE = _Block(0)


class HeldFrames:
    """A window of a source's frames that moves forwards, in blocks of whole chunks. Threads may share it."""

    def __init__(self, source: Source, batch: int) -> None:
        self._source, chunk = source, source.chunk_samples
        self._has_chunks = 1 < chunk <= batch
        self._size = batch // chunk * chunk if self._has_chunks else batch
        self._blocks: dict[int, _Block] = {}
        self.is_sequential = not self._has_chunks and bool(source.parts or source.seconds or chunk > 1)
        """Whether frames must be read in order, as a video's decoder needs."""

    def _each(self, work: Callable[[Piece], T], pieces: Sequence[Piece]) -> list[T]:
        return list(map(work, pieces)) if self.is_sequential else map_pieces(work, pieces)

    def hold(self, start: int, stop: int, limit: int) -> None:
        """Read what is missing of a range, and the rest of its last block, up to `limit`."""

        def load(number: int) -> None:
            first, end = max(number * self._size, start), min((number + 1) * self._size, limit)
            block = self._blocks.setdefault(number, _Block(first))
            with block.lock:
                if block.frames is None:
                    block.frames = self._source.read(block.first, end)

        numbers = range(start // self._size, -(-min(stop, limit) // self._size) if start < stop else 0)
        self._each(load, [each for each in numbers if self._blocks.get(each, _NONE).frames is None])

    def keep_only(self, start: int, stop: int) -> None:
        for number in list(self._blocks):
            if not start < (number + 1) * self._size < stop + self._size:
                self._blocks.pop(number, None)

    def _held(self, start: int, stop: int) -> np.ndarray | None:
        block = self._blocks.get(start // self._size, _NONE)
        if block.frames is not None and block.first <= start and stop <= block.first + len(block.frames):
            return block.frames[start - block.first : stop - block.first]
        return None

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return a range as (frame, feature). Frames of one block are not copied."""
        pieces = [
            self._source.read(*each) if (held := self._held(*each)) is None else held
            for each in batches(start, stop, self._size)
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces or [self._source.read(start, stop)])

    def read_rows(self, indices: np.ndarray) -> list[np.ndarray]:
        """Return some frames. Those outside the window are read and not kept, and each has its own memory."""
        chunk, n_frames = self._source.chunk_samples, self._source.layout.n_samples

        def take(run: slice) -> list[np.ndarray]:
            wanted = indices[run]
            first, stop = int(wanted.min()), int(wanted.max()) + 1
            if (held := self._held(first, stop)) is not None:
                return [held[row] for row in wanted - first]
            if not self._has_chunks:
                return list(map(np.copy, self._source.read_rows(wanted)))
            first = first // chunk * chunk
            frames = self._source.read(first, min(first + chunk, n_frames))
            return [frames[row].copy() for row in wanted - first]

        groups = runs(indices // (chunk if self._has_chunks else self._size))
        return [frame for frames in self._each(take, groups) for frame in frames]
