"""A minibatch is a dense array or a CSR matrix, with a sample in each row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array, issparse

_BLOCK_VALUES = 2**18


Range = tuple[int, int]


def batches(start: int, stop: int, size: int) -> Iterator[Range]:
    """Ranges that end on multiples of `size`, so that they fill whole chunks wherever a run begins."""
    while start < stop:
        end = min((start // size + 1) * size, stop)
        yield start, end
        start = end


def dense(batch: Any) -> Any:
    return batch.toarray() if issparse(batch) else batch


def in_dense_pieces(batch: Any) -> Iterator[Any]:
    """A dense batch as it is, and a sparse one some samples at a time."""
    if not issparse(batch):
        yield batch
        return
    step = max(8 * _BLOCK_VALUES // batch.shape[1], 1)
    for first in range(0, batch.shape[0], step):
        yield batch[first : first + step].toarray()


def canonical(matrix: csr_array) -> csr_array:
    """With each entry once and in order, and no stored zeros."""
    if not (matrix.has_canonical_format and matrix.data.all()):
        matrix = matrix.copy()
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    return matrix


def _from_dense(batch: np.ndarray) -> csr_array:
    """scipy goes by way of pairs of indices, which takes four times as long."""
    places, starts = np.flatnonzero(batch != 0), np.arange(len(batch) + 1) * batch.shape[1]
    values, indptr = np.ravel(batch)[places].astype(np.float32, copy=False), np.searchsorted(places, starts)
    places -= np.repeat(starts[:-1], np.diff(indptr))
    return csr_array((values, places, indptr), batch.shape)


def compressed(batch: Any) -> csr_array:
    """As the kernels take it."""
    with np.errstate(over="ignore"):
        matrix = canonical(csr_array(batch, dtype=np.float32) if issparse(batch) else _from_dense(batch))
    if matrix.nnz < 2**31:
        matrix.indices, matrix.indptr = (
            each.astype(np.int32, copy=False) for each in (matrix.indices, matrix.indptr)
        )
    return matrix


def only_counts(matrix: csr_array) -> csr_array:
    """With a gap for each value that cannot be a count."""
    return with_values(matrix, np.where((matrix.data >= 0) & (matrix.data < np.inf), matrix.data, np.nan))


def values_per_sample(batch: Any) -> int:
    """How many are not zero, at least 1."""
    return int((batch.nnz if issparse(batch) else np.count_nonzero(batch)) // max(batch.shape[0], 1) + 1)


def stacked(batches: Sequence[Any]) -> Any:
    if len(batches) == 1:
        return batches[0]
    if any(map(issparse, batches)):
        return scipy.sparse.vstack([csr_array(each) for each in batches], format="csr")
    return np.concatenate(batches)


def with_values(matrix: csr_array, values: np.ndarray) -> csr_array:
    return csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def sparse_blocks(batch: csr_array) -> list[slice]:
    """An even number of ranges with as many values each, or one. They do not depend on the number of threads."""
    count = 2 * round(batch.nnz / max(_BLOCK_VALUES, 16 * batch.shape[1]) / 2 + 0.25)
    edges = np.searchsorted(batch.indptr, np.arange(1, count) * (batch.nnz / max(count, 1)))
    return [slice(*ends) for ends in pairwise(np.unique([0, *edges, batch.shape[0]]).tolist())]
