"""CRC-32C is linear, so the zeros of a sparse row need no visit."""

from __future__ import annotations

import numpy as np

from ormf.kernels.compiling import kernel, leaf

_POLYNOMIAL, _ONE, _LAST = np.uint32(0x82F63B78), np.uint32(1), np.uint32(31)


@leaf
def _times_x(word: np.uint32) -> np.uint32:
    return np.uint32((word >> _ONE) ^ (_POLYNOMIAL * (word & _ONE)))


@kernel
def byte_factors(n_bytes: int) -> np.ndarray:
    """What a word that begins at each byte is multiplied by on its way to the end."""
    factors, factor = np.empty(n_bytes, np.uint32), np.uint32(1 << 31)
    for place in range(n_bytes - 1, -1, -1):
        for _ in range(8):
            factor = _times_x(factor)
        factors[place] = factor
    return factors


@kernel
def products(words: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Of polynomials, modulo that of CRC-32C."""
    out = np.empty(len(words), np.uint32)
    for p in range(len(words)):
        word, factor, total = words[p], factors[p], np.uint32(0)
        for _ in range(32):
            total = np.uint32(total ^ (word * (factor >> _LAST)))
            word, factor = _times_x(word), np.uint32(factor << _ONE)
        out[p] = total
    return out
