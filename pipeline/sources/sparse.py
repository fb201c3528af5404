"""Sparse matrices, whose samples are read as they are stored, or made dense a tile at a time."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
import scipy.sparse

from ormf.pipeline.sources.base import runs
from ormf.pipeline.sources.boxes import TILE_BYTES, Box
from ormf.pipeline.sources.fields import Field, sample_axes
from ormf.pipeline.sources.views import SparseView, View, after, deferred, raw, transposed

# Changing a matrix's format holds it twice, with 8 bytes for each value and for each of up to two indices.
CONVERSION_BYTES_PER_VALUE = 40
# A tile with no zeros in it: its values and indices as read, and SciPy's copies of them.
_TILE_BYTES = 8 * TILE_BYTES
_STRIP_VALUES, _SPOOLED_BYTES = _TILE_BYTES // CONVERSION_BYTES_PER_VALUE, 2**24


def along_rows(dims: Sequence[str], sample_dims: Sequence[str], label: str) -> bool:
    return sample_axes(dims, sample_dims, label) == [0]


def loaded(shape: Sequence[int], dtype: Any, n_values: int, load: Callable[[], Any], by_rows: bool) -> Field:
    """A SciPy matrix of any format, converted to the one whose samples are cheap to slice."""
    matrix = deferred(shape, dtype, lambda: load().asformat("csr" if by_rows else "csc"))

    def samples(first: int, end: int) -> Any:
        return matrix[slice(first, end), slice(None)] if by_rows else matrix[slice(None), slice(first, end)].T

    view = SparseView(View(shape, dtype, lambda box: matrix[box].toarray()), n_values, samples)
    return Field(view, held_bytes=n_values * CONVERSION_BYTES_PER_VALUE)


def _lines(data: Any, indices: Any, indptr: Any, width: int, first: int, end: int) -> Any:
    pointers = np.asarray(indptr[(slice(first, end + 1),)], np.int64)
    span = (slice(int(pointers[0]), int(pointers[-1])),)
    values = np.asarray(data[span])
    values = values.astype(np.result_type(values.dtype.newbyteorder("="), np.float32), copy=False)
    matrix = scipy.sparse.csr_array((values, indices[span], pointers - pointers[0]), (end - first, width))
    matrix.check_format()  # SciPy would write outside the array for an index that is out of range
    return matrix


def compressed(
    data: Any, indices: Any, indptr: Any, shape: Sequence[int], stored_by_rows: bool, by_rows: bool
) -> Field:
    """A CSR or CSC matrix whose arrays stay in their file."""
    n_major, n_minor = map(int, shape if stored_by_rows else shape[::-1])
    lines = partial(_lines, data, indices, indptr, n_minor)
    held_bytes, n_features = _TILE_BYTES, n_minor
    samples: Callable[[int, int], Any] = lines
    if stored_by_rows != by_rows:
        samples, n_features = _Transposed(lines, indptr, n_major, n_minor), n_major
        held_bytes += _SPOOLED_BYTES + 16 * (n_major + n_minor)

    def read(box: Box) -> np.ndarray:
        part = samples(box[0].start, box[0].stop)
        return (part if box[1] == slice(0, n_features) else part[:, box[1]]).toarray()

    view = View(shape if by_rows else shape[::-1], data.dtype, read)
    view, chunks = (view, (1, n_features)) if by_rows else (transposed(view), (n_features, 1))
    held_bytes += n_features * CONVERSION_BYTES_PER_VALUE
    return Field(SparseView(view, data.shape[0], samples), chunks=chunks, held_bytes=held_bytes)


class _Transposed:
    """The samples of a matrix that is stored a feature at a time. At the first read it is copied to a scratch
    file, in strips of features that are each stored a sample at a time."""

    def __init__(
        self, lines: Callable[[int, int], Any], indptr: Any, n_features: int, n_samples: int
    ) -> None:
        self._lines, self._indptr, self._n_features, self._n_samples = lines, indptr, n_features, n_samples

    @cached_property
    def _strips(self) -> list[Callable[[int, int], Any]]:
        scratch = SpooledTemporaryFile(_SPOOLED_BYTES)  # noqa: SIM115 - it lives as long as this object
        weakref.finalize(self, scratch.close)

        def written(values: np.ndarray) -> View:
            start = scratch.tell()
            scratch.write(values.tobytes())
            return raw(after(scratch, start), values.shape, values.dtype)

        pointers = np.asarray(self._indptr[(slice(0, self._n_features),)])
        strips: list[Callable[[int, int], Any]] = []
        for features in runs(pointers // max(_STRIP_VALUES, self._n_samples)):
            strip = self._lines(features.start, features.stop).T.tocsr()
            data, indices, indptr = map(written, (strip.data, strip.indices, strip.indptr))
            strips.append(partial(_lines, data, indices, indptr, strip.shape[1]))
        return strips

    def __call__(self, first: int, end: int) -> Any:
        return scipy.sparse.hstack([strip(first, end) for strip in self._strips], format="csr")
