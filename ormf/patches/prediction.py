"""Code every patch of an image under a dictionary, and average what the patches say of each value.

A patch x, less its mean and scaled to about unit length, is coded by a ridge regression that favours the
atoms that resemble it: atom j has the prior variance γ_j ∝ (w_j · x)⁴. Then x is Gaussian with covariance
C = Wᵀ diag(γ) W + diag(D), where the noise variance D is large for a doubted value. With Q = C⁻¹, the
approximation of value i is x_i − D_i (Qx)_i, and the approximation that is coded *without* value i is
x_i − (Qx)_i / Q_ii, with variance 1 / Q_ii. So one factorization predicts every value from the others.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ormf.kernels.compiling import compiled
from ormf.kernels.rounds import on_threads
from ormf.kernels.tiles import new_tile

FAINT = 2.0
"""Contrast, in levels, below which a patch is shrunk rather than scaled to unit length."""
MISFIT = 3e-4
"""The variance of a value of a scaled patch that no dictionary explains."""
EVEN_SHARE = 0.05
"""The part of the prior variance that all atoms share equally."""

_LANES = 128  # patches that are solved side by side, so that the innermost loops are vector instructions
_GROUP = 4 * _LANES  # patches that a thread takes at a time, however many threads there are
_kernel = compiled(fastmath=True, error_model="numpy")


class Prediction(NamedTuple):
    """Averages over the patches that hold each value, weighted by their precision."""

    from_others: np.ndarray
    variance: np.ndarray
    """Of `from_others`, up to a factor."""
    approximation: np.ndarray


def stride(size: int, channels: int) -> int:
    """Pixels between patches. Larger patches cost more, and overlap enough when they lie further apart."""
    return 2 if size * size * channels <= 50 else max(3, size // 3)


def corners(length: int, size: int, step: int, shift: int) -> np.ndarray:
    """Where patches start along one axis: at every step, and at both ends."""
    return np.unique(np.r_[0, np.arange(shift % step, length - size, step), length - size])


class Predictor:
    """A dictionary of shape (atom, y, x, channel), prepared for `predict`."""

    def __init__(self, dictionary: np.ndarray) -> None:
        self.size, channels = dictionary.shape[1], dictionary.shape[3]
        centred = dictionary - dictionary.mean(axis=(1, 2), keepdims=True)
        atoms = centred.reshape(len(dictionary), -1).astype(np.float32)
        self.atoms = atoms / np.maximum(np.linalg.norm(atoms, axis=1, keepdims=True), 1e-6)
        # A constant atom for each channel, with γ = 1, leaves the mean of a patch free.
        constants = np.tile(np.eye(channels, dtype=np.float32), self.size**2)
        columns = np.vstack([self.atoms, constants]).T
        rows, others = np.tril_indices(len(columns))
        self._products = np.ascontiguousarray(columns[rows] * columns[others])

    def predict(self, values: np.ndarray, ignored: np.ndarray, grain: float, shift: int = 0) -> Prediction:
        """Predict float32 `values`, in levels. `ignored` runs from 0 for a trusted value to 1 for a gap."""
        height, width, channels = values.shape
        size, step = self.size, stride(self.size, channels)
        pixels = corners(height, size, step, shift)[:, None] * width + corners(width, size, step, shift)
        offsets = (np.arange(size)[:, None] * width * channels + np.arange(size * channels)).ravel()
        starts, flat, sums = (
            pixels.ravel() * channels,
            (values.ravel(), ignored.ravel()),
            np.zeros((values.size, 4), np.float32),
        )

        def accumulate(first: int) -> tuple[slice, np.ndarray]:
            some = starts[first : first + _GROUP]
            span = slice(some[0], some[-1] + offsets[-1] + 1)
            own, given = np.zeros_like(sums[span]), (flat[0][span], flat[1][span], some - some[0], offsets)
            _accumulate(*given, self.atoms, self._products, np.float32(grain**2), own)
            return span, own

        for span, own in on_threads(accumulate, range(0, len(starts), _GROUP)):
            sums[span] += own
        return Prediction(*((sums[:, i] / sums[:, 3]).reshape(values.shape) for i in range(3)))


@_kernel
def _accumulate(
    values: np.ndarray,
    ignored: np.ndarray,
    starts: np.ndarray,
    offsets: np.ndarray,
    atoms: np.ndarray,
    products: np.ndarray,
    noise: np.float32,
    sums: np.ndarray,
) -> None:
    rank, n = atoms.shape
    one, misfit = np.float32(1), np.float32(MISFIT)
    x = np.zeros((n, _LANES), np.float32)
    qx, q = np.empty_like(x), np.empty_like(x)
    gamma = np.ones((products.shape[1], _LANES), np.float32)
    covariance = new_tile(len(products), _LANES)
    length = np.empty(_LANES, np.float32)
    for first in range(0, len(starts), _LANES):
        batch = starts[first : first + _LANES]
        for i in range(n):
            for lane in range(len(batch)):
                x[i, lane] = values[batch[lane] + offsets[i]]
        _standardise(x, len(gamma) - rank, length)
        np.dot(atoms, x, gamma[:rank])
        _prior_variances(gamma[:rank])
        np.dot(products, gamma, covariance)
        for i in range(n):
            diagonal = covariance[i * (i + 3) // 2]
            for lane in range(_LANES):
                diagonal[lane] += misfit + noise / (length[lane] * length[lane])
            for lane in range(len(batch)):
                diagonal[lane] += ignored[batch[lane] + offsets[i]]
        _factorize(covariance, n)
        _apply_inverse(covariance, x, qx, q)
        # Patch by patch, so that the order of the sums does not depend on where a batch starts.
        for lane in range(len(batch)):
            for i in range(n):
                at, scale = batch[lane] + offsets[i], length[lane]
                variance = max(one / q[i, lane] - ignored[at], misfit) * scale * scale
                weight = one / variance
                own = (misfit + ignored[at]) * scale + noise / scale
                sums[at, 0] += weight * (values[at] - scale * qx[i, lane] / q[i, lane])
                sums[at, 1] += one
                sums[at, 2] += weight * (values[at] - own * qx[i, lane])
                sums[at, 3] += weight


@_kernel
def _standardise(x: np.ndarray, channels: int, length: np.ndarray) -> None:
    """Centre each channel of each column of `x`, and divide the column by `length`, which is set here."""
    n, lanes = x.shape
    share = np.float32(channels / n)
    length[:] = 0
    for channel in range(channels):
        mean = np.zeros(lanes, np.float32)
        for i in range(channel, n, channels):
            for lane in range(lanes):
                mean[lane] += share * x[i, lane]
        for i in range(channel, n, channels):
            for lane in range(lanes):
                x[i, lane] -= mean[lane]
                length[lane] += x[i, lane] * x[i, lane]
    for lane in range(lanes):
        length[lane] = np.sqrt(length[lane]) + np.float32(FAINT * np.sqrt(n))
    for i in range(n):
        for lane in range(lanes):
            x[i, lane] /= length[lane]


@_kernel
def _prior_variances(likeness: np.ndarray) -> None:
    rank, lanes = likeness.shape
    total = np.full(lanes, 1e-12, np.float32)
    for j in range(rank):
        for lane in range(lanes):
            square = likeness[j, lane] * likeness[j, lane]
            likeness[j, lane] = square * square
            total[lane] += square * square
    for j in range(rank):
        for lane in range(lanes):
            likeness[j, lane] = likeness[j, lane] / total[lane] + np.float32(EVEN_SHARE / rank)


@_kernel
def _factorize(c: np.ndarray, n: int) -> None:
    """Cholesky factors of packed lower triangles, in place, with reciprocals on the diagonal."""
    lanes = c.shape[1]
    rest = new_tile(1, lanes)[0]
    for i in range(n):
        row = i * (i + 1) // 2
        for j in range(i + 1):
            other = j * (j + 1) // 2
            for lane in range(lanes):
                rest[lane] = c[row + j, lane]
            for m in range(0, j - 2, 3):  # three terms at once save loads and stores of `rest`
                a, b = row + m, other + m
                for lane in range(lanes):
                    rest[lane] -= (
                        c[a, lane] * c[b, lane]
                        + c[a + 1, lane] * c[b + 1, lane]
                        + c[a + 2, lane] * c[b + 2, lane]
                    )
            for m in range(j - j % 3, j):
                for lane in range(lanes):
                    rest[lane] -= c[row + m, lane] * c[other + m, lane]
            if j < i:
                for lane in range(lanes):
                    c[row + j, lane] = rest[lane] * c[other + j, lane]
            else:
                for lane in range(lanes):
                    c[row + j, lane] = np.float32(1) / np.sqrt(max(rest[lane], np.float32(MISFIT)))


@_kernel
def _apply_inverse(c: np.ndarray, x: np.ndarray, qx: np.ndarray, q: np.ndarray) -> None:
    """Invert the factors L in place, row by row, and gather Qx and the diagonal of Q = L⁻ᵀ L⁻¹."""
    n, lanes = x.shape
    total = new_tile(1, lanes)[0]
    qx[:] = 0
    q[:] = 0
    for i in range(n):
        row = i * (i + 1) // 2
        for j in range(i):
            for lane in range(lanes):
                total[lane] = 0
            for m in range(j, i - 2, 3):
                a, b = row + m, m * (m + 1) // 2 + j
                for lane in range(lanes):
                    total[lane] -= (
                        c[a, lane] * c[b, lane]
                        + c[a + 1, lane] * c[b + m + 1, lane]
                        + c[a + 2, lane] * c[b + 2 * m + 3, lane]
                    )
            for m in range(i - (i - j) % 3, i):
                other = m * (m + 1) // 2
                for lane in range(lanes):
                    total[lane] -= c[row + m, lane] * c[other + j, lane]
            for lane in range(lanes):
                c[row + j, lane] = total[lane] * c[row + i, lane]
        total[:] = 0
        for j in range(i + 1):
            for lane in range(lanes):
                total[lane] += c[row + j, lane] * x[j, lane]
        for j in range(i + 1):
            for lane in range(lanes):
                qx[j, lane] += c[row + j, lane] * total[lane]
                q[j, lane] += c[row + j, lane] * c[row + j, lane]
