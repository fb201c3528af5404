"""A folder of still images."""

from __future__ import annotations

import threading
from functools import partial
from typing import Any

import numpy as np

from ormf.kernels.threads import thread_count
from ormf.pipeline.sources.base import ALL_FEATURES, Indices
from ormf.pipeline.sources.joined import JoinedSource
from ormf.pipeline.sources.threads import IN_FLIGHT_BYTES, THREADS, in_threads


class FrameFolder(JoinedSource):
    """Still images, which are decoded several at a time."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._frame_bytes, self._threads = self._source(self.parts[0].name).overhead_bytes, 1
        self._use(max(1, min(THREADS, IN_FLIGHT_BYTES // self._frame_bytes)))

    def _use(self, threads: int) -> None:
        self.overhead_bytes += (threads - self._threads) * self._frame_bytes
        self._threads, self._turns = threads, threading.Semaphore(threads)

    def read(self, start: int, stop: int, features: slice = ALL_FEATURES) -> np.ndarray:
        out, features = self._allocate(start, stop, features)
        return self._decode_into(out, range(start, stop), features)

    def read_rows(self, indices: Indices) -> np.ndarray:
        out = np.empty((len(indices), self.layout.n_features), self.layout.dtype)
        return self._decode_into(out, indices, ALL_FEATURES)

    def shrink(self) -> None:
        self._use(1)

    def spread(self, n_bytes: int) -> None:
        self._use(max(self._threads, min(thread_count(), self._threads + n_bytes // self._frame_bytes)))

    def _decode_into(self, out: np.ndarray, numbers: Indices, features: slice) -> np.ndarray:
        def decode(row: int, number: int) -> None:
            part = self.parts[number]
            with self._turns, self._open_file(self._files[part.name], part) as frame:
                self._admit(part.name, frame)
                out[row] = frame.read(0, 1, features)[0]

        in_threads([partial(decode, row, number) for row, number in enumerate(numbers)], self._threads)
        return out
