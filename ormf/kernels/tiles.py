"""Compiled products on a few rows that stay in the cache."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ormf.kernels.compiling import kernel, leaf

_CACHE_LINE = 64
_WIDTH, _LANES = 512, 32


@intrinsic
def _prefetch_line(_: Any, values: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start = context.make_array(values)(context, builder, arguments[0]).data
        number, name = ir.IntType(32), "llvm.prefetch.p0"
        address = builder.gep(builder.bitcast(start, ir.IntType(8).as_pointer()), [arguments[1]])
        kind = ir.FunctionType(ir.VoidType(), [address.type, number, number, number])
        function = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
        builder.call(function, [address, number(0), number(2), number(1)])  # to read; into L2; data

    return types.void(values, types.intp), emit


@leaf
def prefetch(values: np.ndarray) -> None:
    """For a piece that is too short for the processor to see it coming."""
    for offset in range(0, len(values) * values.itemsize, _CACHE_LINE):
        _prefetch_line(values, offset)  # type: ignore[call-arg]


@kernel
def new_tile(height: int, width: int) -> np.ndarray:
    """Zeros that begin on a cache line. numba aligns to half of one, which splits every other wide vector."""
    memory = np.zeros(height * width + 16, np.float32)
    start = 16 - np.int64(memory.ctypes.data) % 64 // 4
    return memory[start : start + height * width].reshape(height, width)


@kernel
def padded(matrix: np.ndarray) -> np.ndarray:
    """In pieces of `_WIDTH` columns, with zeros up to whole vectors and to a multiple of four rows."""
    height, n_columns = (len(matrix) + 3) // 4 * 4, matrix.shape[1]
    count = (n_columns + _WIDTH - 1) // _WIDTH
    width = ((n_columns + count - 1) // count + _LANES - 1) // _LANES * _LANES
    pieces = new_tile(count * height, width).reshape(count, height, width)
    for k in range(len(matrix)):
        for p in range(count):
            copy(pieces[p, k], matrix[k, p * width :])
    return pieces


@leaf
def copy(out: np.ndarray, values: np.ndarray) -> None:
    """As many as both have."""
    for j in range(min(len(out), len(values))):
        out[j] = values[j]


@leaf
def fit_pair(first: np.ndarray, second: np.ndarray, u: np.ndarray, basis: np.ndarray) -> None:
    """first, second = u @ basis, which is `padded`."""
    for k in range(0, len(basis), 4):
        a, b, c, d = basis[k], basis[k + 1], basis[k + 2], basis[k + 3]
        a0, b0, c0, d0 = u[0, k], u[0, k + 1], u[0, k + 2], u[0, k + 3]
        a1, b1, c1, d1 = u[1, k], u[1, k + 1], u[1, k + 2], u[1, k + 3]
        for j in range(len(first)):
            aj, bj, cj, dj = a[j], b[j], c[j], d[j]
            first[j] = (first[j] if k else np.float32(0)) + a0 * aj + b0 * bj + c0 * cj + d0 * dj
            second[j] = (second[j] if k else np.float32(0)) + a1 * aj + b1 * bj + c1 * cj + d1 * dj


@leaf
def add_dots(
    out: np.ndarray, left: np.ndarray, right: np.ndarray, height: int, depth: int, width: int
) -> None:
    """out[:height, :depth] += left[:height, :width] @ right[:depth, :width].T"""
    for i in range(0, height, 2):
        for k in range(0, depth, 4):
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = np.float32(0)
            for j in range(width):
                r0, r1, r2, r3 = right[k, j], right[k + 1, j], right[k + 2, j], right[k + 3, j]
                first, second = left[i, j], left[i + 1, j]
                a0, a1, a2, a3 = a0 + first * r0, a1 + first * r1, a2 + first * r2, a3 + first * r3
                b0, b1, b2, b3 = b0 + second * r0, b1 + second * r1, b2 + second * r2, b3 + second * r3
            out[i, k] += a0
            out[i, k + 1] += a1
            out[i, k + 2] += a2
            out[i, k + 3] += a3
            out[i + 1, k] += b0
            out[i + 1, k + 1] += b1
            out[i + 1, k + 2] += b2
            out[i + 1, k + 3] += b3


@leaf
def combine(out: np.ndarray, offset: np.float32, amounts: np.ndarray, atoms: np.ndarray, start: int) -> None:
    """out = offset + amounts @ atoms[:, start:start + len(out)], two atoms at a time."""
    for k in range(0, len(atoms), 2):
        other = min(k + 1, len(atoms) - 1)
        a, b = amounts[k], amounts[other] * np.float32(other - k)
        first, second = atoms[k, start:], atoms[other, start:]
        if k == 0:
            for j in range(len(out)):
                out[j] = offset + a * first[j] + b * second[j]
        else:
            for j in range(len(out)):
                out[j] += a * first[j] + b * second[j]
