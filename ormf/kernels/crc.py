"""CRC-32C of many rows in one call that releases the GIL. It is linear, so the zeros of a sparse row need no visit."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from ormf.kernels.compiling import kernel, leaf

_POLYNOMIAL, _ONE, _LAST = np.uint32(0x82F63B78), np.uint32(1), np.uint32(31)

HAS_INSTRUCTION = binding.get_process_triple().startswith("x86_64") and bool(
    binding.get_host_cpu_features().get("sse4.2")
)


def _instruction(_: Any, crc: Any, word: Any) -> Any:
    def generate(_: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * 2)
        return builder.call(
            builder.module.declare_intrinsic("llvm.x86.sse42.crc32.64.64", fnty=kind), arguments
        )

    return types.uint64(types.uint64, types.uint64), generate


_with_word: Any = intrinsic(_instruction)


@leaf
def _times_x(word: np.uint32) -> np.uint32:
    return np.uint32((word >> _ONE) ^ (_POLYNOMIAL * (word & _ONE)))


@kernel
def of_rows(data: np.ndarray) -> np.ndarray:
    """Of bytes, as (rows, bytes). It needs the processor's instruction."""
    sums, whole = np.empty(len(data), np.uint32), data.shape[1] // 8 * 8
    for first in range(0, len(data), 3):  # the processor works on three at once
        rows = first, min(first + 1, len(data) - 1), min(first + 2, len(data) - 1)
        one = data[rows[0], :whole].view(np.uint64)
        two, three = data[rows[1], :whole].view(np.uint64), data[rows[2], :whole].view(np.uint64)
        a = b = c = np.uint64(0xFFFFFFFF)
        for k in range(len(one)):
            a, b, c = _with_word(a, one[k]), _with_word(b, two[k]), _with_word(c, three[k])
        for row, crc in zip(rows, (np.uint32(a), np.uint32(b), np.uint32(c))):  # noqa: B905
            for byte in data[row, whole:]:
                crc = np.uint32(crc ^ byte)
                for _ in range(8):
                    crc = _times_x(crc)
            sums[row] = ~crc
    return sums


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
