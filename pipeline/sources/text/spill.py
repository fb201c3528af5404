"""Parsed blocks in a temporary file, since a job reads its input several times."""

from __future__ import annotations

import math
import shutil
import tempfile
import threading
import weakref
from collections.abc import Hashable
from contextlib import ExitStack
from typing import Any

import numpy as np
import pyarrow as pa

from ormf.pipeline.sources.text.parsing import Block

_MOST_BYTES = 1 << 30


class Spill:
    """It keeps the first blocks that it is given. All files of an input share one, which outlives their closing."""

    def __init__(self, scratch: ExitStack) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        scratch.callback(weakref.finalize(self, self._file.close))  # an input may fail to open
        self._room = min(_MOST_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)
        self._places: dict[Hashable, tuple[int, int | None, tuple[int, ...]]] = {}
        """Where each block's labels are; where its values are, if there was room for them; and their shape."""

    def keep(self, key: Hashable, block: Block) -> Block:
        """Labels have room of their own, since finding the time takes a pass over them."""
        batch = pa.record_batch(block.labels, names=[""] * len(block.labels))
        with self._lock:
            if key not in self._places and (end := self._file.seek(0, 2)) + batch.nbytes < 2 * self._room:
                with pa.ipc.new_stream(self._file, batch.schema) as stream:
                    stream.write(batch)
                if has_room := (start := self._file.tell()) + block.values.nbytes < self._room:
                    self._file.write(np.ascontiguousarray(block.values, np.float64).ravel().data)
                self._places[key] = end, start if has_room else None, block.values.shape
        return block

    def values(self, key: Hashable) -> np.ndarray | None:
        """They are read-only."""
        with self._lock:
            _, start, shape = self._places.get(key, (0, None, ()))
            if start is None:
                return None
            self._file.seek(start)
            return np.frombuffer(self._file.read(8 * math.prod(shape))).reshape(shape)

    def labels(self, key: Hashable) -> list[Any] | None:
        with self._lock:
            if key not in self._places:
                return None
            self._file.seek(self._places[key][0])
            return list(pa.ipc.open_stream(self._file).read_next_batch().columns)
