"""A checksum of each sample as it was read, by which a later run tells the samples that were corrected."""

from __future__ import annotations

from typing import Any

import google_crc32c
import numpy as np

NAME = "state/checksums"
UNKNOWN = 0
"""Of a sample that was stored in format 1, or never read whole by the process that commits."""

_SHORT_ROW_BYTES = 512  # a call for each of such rows would take longer than the sum itself
_WEIGHTS = np.random.RandomState(0).randint(
    0, 2**64, _SHORT_ROW_BYTES, np.uint64
)  # a stream that NumPy keeps
_WINDOW = 2**21


def _of_sparse_rows(rows: Any) -> np.ndarray:
    from ormf.kernels.crc import byte_factors, products

    size = rows.dtype.itemsize
    if (n_bytes := rows.shape[1] * size) <= _SHORT_ROW_BYTES:
        return of_rows(rows.toarray())
    words = rows.data.view(f"u{min(size, 4)}").astype(np.uint32, copy=False)
    factors = byte_factors(n_bytes).reshape(-1, size)[:, ::4].take(rows.indices, axis=0).ravel()
    running = np.r_[np.uint32(0), np.bitwise_xor.accumulate(products(words, factors))]
    ends = running[rows.indptr * max(size // 4, 1)]
    return np.maximum(ends[1:] ^ ends[:-1] ^ np.uint32(google_crc32c.value(bytes(n_bytes))), UNKNOWN + 1)


def of_rows(rows: Any) -> np.ndarray:
    """A CSR matrix gives what its dense rows would."""
    if not isinstance(rows, np.ndarray):
        return _of_sparse_rows(rows)
    data = np.ascontiguousarray(rows).view(np.uint8)
    if data.shape[1] > _SHORT_ROW_BYTES:
        from ormf.kernels import crc

        sums = (
            crc.of_rows(data)
            if crc.HAS_INSTRUCTION
            else np.fromiter(map(google_crc32c.value, data), np.uint32, len(data))
        )
    else:  # multiply-shift hashing
        words = data if data.shape[1] % 4 else data.view("<u4")
        sums = (np.einsum("ij,j->i", words, _WEIGHTS[: words.shape[1]], dtype=np.uint64) >> 32).astype(
            np.uint32
        )
    return np.maximum(sums, UNKNOWN + 1)


class Checksums:
    """Those of the samples that will be stored next, taken when they are first read, so that none is read for it."""

    n_bytes = 4 * _WINDOW

    def __init__(self, first: int) -> None:
        self.restart(first)

    def restart(self, first: int) -> None:
        self._first, self._ring = first, np.zeros(_WINDOW, np.uint32)

    def note(self, start: int, rows: np.ndarray) -> None:
        low, high = max(start, self._first), min(start + len(rows), self._first + _WINDOW)
        if low < high and not self._ring[places := np.arange(low, high) % _WINDOW].all():
            self._ring[places] = of_rows(rows[low - start : high - start])

    def take(self, start: int, stop: int) -> np.ndarray:
        places = np.arange(start, stop) % _WINDOW
        sums = np.where(np.arange(start, stop) < self._first + _WINDOW, self._ring[places], UNKNOWN)
        self._ring[places], self._first = UNKNOWN, stop
        return sums
