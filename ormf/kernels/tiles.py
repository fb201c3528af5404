"""Compiled products on a few rows that stay in the cache."""

from __future__ import annotations

import numpy as np

from ormf.kernels.compiling import kernel, leaf


@kernel
def new_tile(height: int, width: int) -> np.ndarray:
    """Zeros that begin on a cache line. numba aligns to half of one, which splits every other wide vector."""
    memory = np.zeros(height * width + 16, np.float32)
    start = 16 - np.int64(memory.ctypes.data) % 64 // 4
    return memory[start : start + height * width].reshape(height, width)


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
def add_combination(out: np.ndarray, amounts: np.ndarray, atoms: np.ndarray, start: int) -> None:
    """out += amounts @ atoms[:, start:start + len(out)], where `amounts` is padded to a multiple of 8."""
    last = len(atoms) - 1
    for k in range(0, len(atoms), 8):
        a = amounts[k:]
        a0, a1, a2, a3, a4, a5, a6, a7 = a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]
        r0, r1 = atoms[k, start:], atoms[min(k + 1, last), start:]
        r2, r3 = atoms[min(k + 2, last), start:], atoms[min(k + 3, last), start:]
        r4, r5 = atoms[min(k + 4, last), start:], atoms[min(k + 5, last), start:]
        r6, r7 = atoms[min(k + 6, last), start:], atoms[min(k + 7, last), start:]
        for j in range(len(out)):
            first = a0 * r0[j] + a1 * r1[j] + a2 * r2[j] + a3 * r3[j]
            out[j] += first + a4 * r4[j] + a5 * r5[j] + a6 * r6[j] + a7 * r7[j]
