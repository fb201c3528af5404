"""A user's dask array as a source."""

from __future__ import annotations

import bisect
import itertools
import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from dask.optimization import cull

from ormf.errors import OrmfError
from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.boxes import Box, overlap, within
from ormf.pipeline.sources.fields import Field
from ormf.pipeline.sources.threads import compute

# Optimising any part of a graph takes time in proportion to all of it. With a bounded number of
# windows, a pass stays linear, and only one window's tasks are in memory.
_MOST_WINDOWS = 16
_FEWEST_BLOCKS = 1024
_TASK_BYTES = 4096  # a fused task with its keys and arguments


class DaskSource(ArraySource):
    def __init__(self, stored: Field, label: str, sample_dims: Sequence[str]) -> None:
        array = stored.array
        if any(math.isnan(size) for size in array.shape):
            raise OrmfError("The dask array's shape is unknown; call compute_chunk_sizes() on it first")
        blocks = max(min(_FEWEST_BLOCKS, array.npartitions), array.npartitions // _MOST_WINDOWS)
        chunked = replace(stored, chunks=array.chunksize, held_bytes=blocks * _TASK_BYTES)
        super().__init__(chunked, label, sample_dims)
        self._graph_lock = threading.Lock()
        self._edges = [[0, *itertools.accumulate(sizes)] for sizes in array.chunks]
        self._numblocks = array.numblocks
        self._window_bands = max(1, blocks * array.numblocks[self.order[0]] // array.npartitions)
        self._window: tuple[int, dict[Any, Any]] = -1, {}

    def _band_around(self, sample: int) -> tuple[int, int]:
        edges, line = self._edges[self.order[0]], self.layout.line
        band = bisect.bisect_right(edges, sample // line) - 1
        return edges[band] * line, edges[band + 1] * line

    def _fill(self, box: Box, target: np.ndarray) -> None:
        axis, name = self.order[0], self.stored.array.name
        spans = [
            range(bisect.bisect_right(edges, side.start) - 1, bisect.bisect_left(edges, side.stop))
            for edges, side in zip(self._edges, box, strict=True)
        ]
        for window, bands in itertools.groupby(spans[axis], lambda band: band // self._window_bands):
            blocks = list(itertools.product(*spans[:axis], bands, *spans[axis + 1 :]))
            with self._graph_lock:
                graph, _ = cull(self._optimised(window), [(name, *block) for block in blocks])
            placing: dict[Any, Any] = {
                ("place", *block): (partial(self._place, block, box, target), (name, *block))
                for block in blocks
            }
            compute(graph | placing, list(placing), self.threads)

    def _optimised(self, window: int) -> dict[Any, Any]:
        if self._window[0] != window:
            array, axis = self.stored.array, self.order[0]
            spans = [range(count) for count in self._numblocks]
            spans[axis] = spans[axis][window * self._window_bands : (window + 1) * self._window_bands]
            keys = [(array.name, *block) for block in itertools.product(*spans)]
            self._window = -1, {}
            self._window = window, dict(array.__dask_optimize__(array.__dask_graph__(), keys))
        return self._window[1]

    def _place(self, block: tuple[int, ...], box: Box, target: np.ndarray, values: Any) -> None:
        whole = tuple(slice(edges[i], edges[i + 1]) for edges, i in zip(self._edges, block, strict=True))
        shared = overlap(whole, box)
        values = values.toarray() if hasattr(values, "toarray") else np.asanyarray(values)
        self.packing.unpack(values[within(shared, whole)], target[within(shared, box)])
