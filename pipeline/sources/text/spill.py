"""Parsed blocks in a temporary file. A job reads its input several times, and parsing is most of the cost."""

from __future__ import annotations

import shutil
import tempfile
import threading
from collections.abc import Hashable
from contextlib import ExitStack
from typing import IO

import numpy as np
import pyarrow as pa

_MOST_BYTES = 1 << 30

Parsed = tuple[np.ndarray, list[pa.Array]]
"""A block's features, and the text of its labels."""


class Spill:
    """It keeps the blocks that come first, as far as a gigabyte or a quarter of the free space."""

    def __init__(self, resources: ExitStack) -> None:
        self._file: IO[bytes] = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._room = min(_MOST_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)
        self._places: dict[Hashable, int] = {}
        self._lock = threading.Lock()

    def put(self, key: Hashable, values: np.ndarray, labels: list[pa.Array]) -> None:
        batch = pa.record_batch(labels, names=[""] * len(labels))
        with self._lock:
            if (end := self._file.seek(0, 2)) + values.nbytes + batch.nbytes < self._room:
                np.save(self._file, values)
                with pa.ipc.new_stream(self._file, batch.schema) as stream:
                    stream.write(batch)
                self._places[key] = end

    def get(self, key: Hashable) -> Parsed | None:
        with self._lock:
            if key not in self._places:
                return None
            self._file.seek(self._places[key])
            return np.load(self._file), pa.ipc.open_stream(self._file).read_next_batch().columns
