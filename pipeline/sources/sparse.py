"""Sparse matrices, whose samples are read as they are stored, or made dense a tile at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from ormf.pipeline.sources.arrays import BAND_BYTES
from ormf.pipeline.sources.boxes import TILE_BYTES, Box
from ormf.pipeline.sources.fields import Field, sample_axes
from ormf.pipeline.sources.views import SparseView, View, deferred, transposed

# Changing a matrix's format holds it twice, with 8 bytes for each value and for each of up to two indices.
CONVERSION_BYTES_PER_VALUE = 40
# A tile with no zeros in it: its values and indices as read, and SciPy's copies of them.
_TILE_BYTES = 8 * TILE_BYTES


def along_rows(dims: Sequence[str], sample_dims: Sequence[str], label: str) -> bool:
    return sample_axes(dims, sample_dims, label) == [0]


def loaded(shape: Sequence[int], dtype: Any, n_values: int, load: Callable[[], Any], by_rows: bool) -> Field:
    """A SciPy matrix of any format, converted to the one whose samples are cheap to slice."""
    matrix = deferred(shape, dtype, lambda: load().asformat("csr" if by_rows else "csc"))

    def samples(first: int, end: int) -> Any:
        return matrix[slice(first, end), slice(None)] if by_rows else matrix[slice(None), slice(first, end)].T

    view = SparseView(View(shape, dtype, lambda box: matrix[box].toarray()), n_values, samples)
    return Field(view, held_bytes=n_values * CONVERSION_BYTES_PER_VALUE)


def compressed(
    data: Any, indices: Any, indptr: Any, shape: Sequence[int], stored_by_rows: bool, by_rows: bool
) -> Field:
    """A CSR or CSC matrix whose arrays stay in their file."""
    n_major, n_minor = map(int, shape if stored_by_rows else shape[::-1])

    def lines(first: int, end: int) -> Any:
        pointers = np.asarray(indptr[(slice(first, end + 1),)], np.int64)
        span = (slice(int(pointers[0]), int(pointers[-1])),)
        values = np.asarray(data[span])
        values = values.astype(np.result_type(values.dtype.newbyteorder("="), np.float32), copy=False)
        matrix = scipy.sparse.csr_array(
            (values, indices[span], pointers - pointers[0]), (end - first, n_minor)
        )
        matrix.check_format()  # SciPy would write outside the array for an index that is out of range
        return matrix

    def read(box: Box) -> np.ndarray:
        part = lines(box[0].start, box[0].stop)
        return (part if box[1] == slice(0, n_minor) else part[:, box[1]]).toarray()

    def whole() -> Any:
        return lines(0, n_major) if stored_by_rows else lines(0, n_major).T

    conversion_bytes = data.shape[0] * CONVERSION_BYTES_PER_VALUE + 8 * (n_major + n_minor)
    if stored_by_rows != by_rows and conversion_bytes <= BAND_BYTES // 2:
        return replace(loaded(shape, data.dtype, data.shape[0], whole, by_rows), held_bytes=conversion_bytes)
    view = View((n_major, n_minor), data.dtype, read)
    held_bytes = max(_TILE_BYTES, n_minor * CONVERSION_BYTES_PER_VALUE)
    view, chunks = (view, (1, n_minor)) if stored_by_rows else (transposed(view), (n_minor, 1))
    view = SparseView(view, data.shape[0], lines) if stored_by_rows == by_rows else view
    return Field(view, chunks=chunks, held_bytes=held_bytes)
