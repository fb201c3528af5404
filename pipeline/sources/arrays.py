"""Any N-dimensional array as a source, whichever way it is chunked."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import xarray as xr
from scipy.sparse import csr_array

from ormf.batches import canonical
from ormf.errors import OrmfError
from ormf.kernels.threads import limit_threads, map_pieces, thread_count
from ormf.pipeline.sources.base import ALL_FEATURES, Indices, Layout, Source, runs
from ormf.pipeline.sources.boxes import (
    PAGE_BYTES,
    TILE_BYTES,
    Box,
    boxes,
    extent,
    stored_together,
    tiles,
    within,
)
from ormf.pipeline.sources.fields import Field, coordinate, default_dims, described, encoding_of, sample_axes
from ormf.pipeline.sources.files import reading
from ormf.pipeline.sources.packing import Packing
from ormf.pipeline.sources.threads import IN_FLIGHT_BYTES, THREADS, in_threads
from ormf.pipeline.sources.views import SparseView

# A band is all the chunks that hold a sample. A larger one than this is not kept between reads.
BAND_BYTES = 256 << 20
_RETAINED_BYTES = 64 << 20  # of freed tiles, which the allocator keeps for the decoding threads
_TILE_CHUNKS = 256  # libraries spend kilobytes on each chunk of a selection, however small it is


class ArraySource(Source):
    """Each read is a small dask graph over just its own chunks, so its cost does not grow with the array."""

    def __init__(
        self, stored: Field, label: str, sample_dims: Sequence[str] = (), *, threads: int = THREADS
    ) -> None:
        """With one thread, the array's library is never called twice at once, whoever reads."""
        self.stored, self.label, self.identity = stored, label, ""
        if stored.dtype.kind not in "biuf":
            kinds = {"c": "complex numbers", "M": "dates", "m": "durations"}
            raise OrmfError(
                f"{label} holds {kinds.get(stored.dtype.kind, 'text or records')}; ormf needs real numbers"
            )
        self.packing = packing = Packing.of(stored.dtype, stored.attrs)
        is_masked = np.ma.isMaskedArray(getattr(stored.array, "_meta", stored.array))
        if packing.dtype.kind == "u" and packing.dtype.itemsize <= 2 and packing.is_plain and not is_masked:
            given = packing.dtype
        else:  # as exact as what is stored
            given = np.dtype(np.float32 if np.can_cast(stored.dtype, np.float32) else np.float64)
        shape = stored.shape
        dims = stored.dims or default_dims(len(shape))
        if len(set(dims)) < len(dims):
            raise OrmfError(f"{label} has two dimensions of one name ({', '.join(dims)}); rename one")
        axes = sample_axes(dims, sample_dims, label)
        rest = [axis for axis in range(len(shape)) if axis not in axes]
        self.order = axes + rest
        self._stored_order = np.argsort(self.order).tolist()
        if stored.dims is None:
            names = default_dims(len(shape)) if len(axes) == 1 else [f"dim_{axis}" for axis in self.order]
            dims = tuple(names[self.order.index(axis)] for axis in range(len(shape)))
        coords = stored.coords
        self.growing = {name: c for name, c in coords.items() if dims[axes[0]] in (c.dims or ())}
        self.layout = Layout(
            samples={dims[axis]: shape[axis] for axis in axes},
            features={dims[axis]: shape[axis] for axis in rest},
            dtype=given,
            coords={name: coordinate(c, {}) for name, c in coords.items() if name not in self.growing},
            attrs=described(stored.attrs),
            packings={"": packing},
            encodings={
                name: found for name, each in {**coords, "": stored}.items() if (found := encoding_of(each))
            },
        )
        if not self.layout.n_features or not self.layout.line:
            raise OrmfError(f"{label} is empty: its shape is {shape}; give an input that holds values")

        if isinstance(stored.array, SparseView) and len(axes) == 1:
            self.nonzeros = stored.array.n_values // max(self.layout.n_samples, 1) + 1
        self.chunks = tuple(max(chunk, 1) for chunk in stored.chunks or _pages(stored, axes[0]))
        if any(min(self.chunks[axis], shape[axis]) > 1 for axis in axes):
            self.chunk_samples = max(1, min(self.chunks[axes[0]], shape[axes[0]])) * self.layout.line
        self.chunk_features = stored_together([shape[a] for a in rest], [self.chunks[a] for a in rest])
        itemsize = np.dtype(stored.array.dtype).itemsize
        self.tile_values = min(
            TILE_BYTES // max(itemsize, self.layout.dtype.itemsize), max(1, math.prod(shape))
        )
        if stored.chunks:
            self.tile_values = min(self.tile_values, _TILE_CHUNKS * math.prod(self.chunks))
        # A tile is held as stored bytes, decompressed, and as selected; then comes decoding.
        decoding = 0 if packing.is_plain else 2 + 16 * packing.is_scaled
        self._tile_bytes = max(self.tile_values, math.prod(self.chunks)) * (3 * itemsize + decoding)
        self._band_lock = threading.Lock()
        self.threads = min(threads, max(2, IN_FLIGHT_BYTES // self._tile_bytes))
        self._budget(BAND_BYTES)

    def _budget(self, most_band_bytes: int) -> None:
        self._band: tuple[int, np.ndarray] | None = None
        band_bytes = self.chunk_samples * self.layout.n_features * self.layout.dtype.itemsize
        self.needs_restaging = self.chunk_samples > 1 and band_bytes > most_band_bytes
        self._keeps_band = self.chunk_samples > 1 and not self.needs_restaging
        self.band_bytes = band_bytes if self._keeps_band else 0
        self.turns = threading.Semaphore(self.threads)
        """Bounds the tiles in flight, however many threads read."""
        self.overhead_bytes = self.stored.held_bytes + self.threads * self._tile_bytes + self.band_bytes
        if self.stored.chunks:
            self.overhead_bytes += min(self._tile_bytes, _RETAINED_BYTES)

    def keep(self, steps: int) -> None:
        """Offer only the first `steps` of the first sample dimension."""
        self.layout = replace(self.layout, samples=self.layout.samples | {self.layout.sample_dim: steps})

    def conform(self, layout: Layout) -> None:
        if layout.dtype.kind == "f" and layout.dtype != self.layout.dtype and self.layout.dtype.kind == "f":
            self.layout = replace(self.layout, dtype=layout.dtype)
            self._budget(BAND_BYTES if self._keeps_band else 0)

    def spread(self, n_bytes: int) -> None:
        if self.threads > 1:
            self.threads = max(self.threads, min(thread_count(), self.threads + n_bytes // self._tile_bytes))
            self._budget(BAND_BYTES if self._keeps_band else 0)

    def shrink(self) -> None:
        self.threads = 1
        self._budget(4 * TILE_BYTES)

    def read(self, start: int, stop: int, features: slice = ALL_FEATURES) -> np.ndarray:
        out, features = self._allocate(start, stop, features)
        self.read_into(out, start, features)
        return out

    def read_sparse(self, start: int, stop: int) -> csr_array:
        if not self.nonzeros:
            return super().read_sparse(start, stop)
        with self.turns, reading(self.label):
            return canonical(csr_array(self.stored.array.samples(start, stop), dtype=self.layout.dtype))

    def read_into(self, out: np.ndarray, start: int, features: slice) -> None:
        """Fill `out`, whose rows may lie apart, with the samples from `start`."""
        if not self._keeps_band or out.shape[1] < self.layout.n_features:
            self._read_into(out, start, features)
            return
        at, stop = start, start + len(out)
        while at < stop:
            first, end = self._band_around(at)
            if at == first and end <= stop:
                end = stop if stop == self.layout.n_samples else self._band_around(stop)[0]
                self._read_into(out[at - start : end - start], at, features)
            else:
                end = min(end, stop)
                out[at - start : end - start] = self._load_band(at)[at - first : end - first]
            at = end

    def read_rows(self, indices: Indices) -> np.ndarray:
        rows = np.asarray(indices, dtype=np.int64)
        bands = runs(rows // self.chunk_samples)
        # Bands that fit in the room of a tile are decoded side by side.
        if not (self.needs_restaging or (len(bands) > 2 and 0 < 2 * self.band_bytes <= self._tile_bytes)):
            return super().read_rows(indices)
        out = np.empty((len(rows), self.layout.n_features), self.layout.dtype)

        def take(run: slice) -> None:
            first, end = self._band_around(int(rows[run.start]))
            out[run] = self.read(first, end)[rows[run] - first]

        if not self.needs_restaging:
            with limit_threads(self.threads):
                map_pieces(take, bands)
            return out
        width = self.chunk_features or 1
        width *= max(1, self.tile_values // (width * self.chunk_samples))
        for run in bands:
            first, end = int(rows[run].min()), int(rows[run].max()) + 1
            # As many samples at a time as fit in the room that is counted for the tiles in flight.
            step = max(1, self._tile_bytes // (3 * width * out.itemsize))
            for at in range(first, end, step):
                wanted = run.start + np.flatnonzero((rows[run] >= at) & (rows[run] < at + step))
                for left in range(0, out.shape[1] if len(wanted) else 0, width):
                    columns = slice(left, left + width)
                    out[wanted, columns] = self.read(at, min(at + step, end), columns)[rows[wanted] - at]
        return out

    def sample_coords(self, start: int, stop: int) -> dict[str, xr.Variable]:
        steps = {self.layout.sample_dim: slice(start, stop)}
        with self.turns, reading(self.label):
            return {name: coordinate(stored, steps) for name, stored in self.growing.items()}

    def close(self) -> None:
        self._band = None
        super().close()

    def _band_around(self, sample: int) -> tuple[int, int]:
        first = sample - sample % self.chunk_samples
        return first, min(first + self.chunk_samples, self.layout.n_samples)

    def _load_band(self, sample: int) -> np.ndarray:
        first, end = self._band_around(sample)
        with self._band_lock:
            if self._band is None or self._band[0] != first:
                self._band = None
                band, features = self._allocate(first, end, ALL_FEATURES)
                self._read_into(band, first, features)
                self._band = first, band
            return self._band[1]

    def _read_into(self, out: np.ndarray, start: int, features: slice) -> None:
        stored_order = self._stored_order
        for rows, sample_box in boxes(start, start + len(out), list(self.layout.samples.values())):
            for columns, feature_box in boxes(
                features.start, features.stop, [*self.layout.features.values()]
            ):
                box = sample_box + feature_box
                target = out[rows, columns].reshape(extent(box))  # splitting axes never copies
                self._fill(tuple(box[axis] for axis in stored_order), target.transpose(stored_order))

    def _fill(self, box: Box, target: np.ndarray) -> None:
        """Decode `box` of the stored array into `target`."""
        pieces = tiles(box, self.chunks, self.tile_values)
        tasks = [partial(self._fill_tile, tile, target[within(tile, box)]) for tile in pieces]
        in_threads(tasks, min(self.threads, thread_count()))

    def _fill_tile(self, tile: Box, target: np.ndarray) -> None:
        with self.turns, reading(self.label):
            if self.stored.read_into and self.packing.is_plain and self.stored.dtype == target.dtype:
                self.stored.read_into(tile, target)
            elif self.stored.read_into:
                self.stored.read_into(tile, numbers := np.empty(target.shape, self.stored.dtype))
                self.packing.unpack(numbers, target)
            else:
                self.packing.unpack(self.stored.array[tile], target)


def _pages(stored: Field, sample_axis: int) -> list[int]:
    """Where a file has each feature's history side by side, a page of it acts like a chunk."""
    chunks = [1] * len(stored.shape)
    if stored.order is not None:
        inner = stored.shape[sample_axis + 1 :] if stored.order == "C" else stored.shape[:sample_axis]
        if math.prod(inner) * stored.shape[sample_axis] < math.prod(stored.shape):
            chunks[sample_axis] = -(-PAGE_BYTES // (math.prod(inner) * stored.array.dtype.itemsize))
    return chunks
