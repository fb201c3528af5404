"""Minus twice the log density of a sample's entries, under a law that is normal near 0 and has heavy tails."""

from __future__ import annotations

import numpy as np
from array_api_compat import array_namespace

from ormf.kernels.compiling import kernel, leaf
from ormf.kernels.reference import Array

_BEND = np.float32(1 / 8**2)  # from about 8 on, the energy grows only as the square root
_LARGEST = np.float32(1e12)
_ZERO, _ONE = np.float32(0), np.float32(1)


def energy(x: Array) -> Array:
    """Of each entry, and 0 for a gap."""
    xp = array_namespace(x)
    square = xp.clip(xp.where(xp.isnan(x), 0.0, x) ** 2, max=float(_LARGEST))
    return square / (1 + square * float(_BEND)) ** 0.75


def reference_sums(z: Array, fit: Array, factors: Array) -> Array:
    """For each sample: its observed entries, and the energy of (z − fit) · factors."""
    xp = array_namespace(z)
    terms = xp.astype(~xp.isnan(z), xp.float32), energy((z - fit) * factors)
    return xp.stack([xp.sum(term, axis=1) for term in terms], axis=1)


def reference_positions(z: Array, fit: Array, scales: Array) -> Array:
    """The signed root of each entry's energy, with the fit in a gap. `scales` has as rows the centre, and the
    factors for what lies below it and above it."""
    xp = array_namespace(z)
    apart = xp.where(xp.isnan(z), fit, z) - scales[0, :]
    return xp.sign(apart) * xp.sqrt(energy(apart * xp.where(apart < 0, scales[1, :], scales[2, :])))


@leaf
def _energy(x: np.float32) -> np.float32:
    square = x * x if x * x < _LARGEST else _LARGEST
    root = np.sqrt(_ONE + square * _BEND)
    return square / (root * np.sqrt(root))


@kernel
def fused_sums(z: np.ndarray, fit: np.ndarray, factors: np.ndarray) -> np.ndarray:
    sums = np.empty((len(z), 2), np.float32)
    for i in range(len(z)):
        count = residual = _ZERO
        for j in range(z.shape[1]):
            observed = z[i, j] == z[i, j]
            count += _ONE if observed else _ZERO
            residual += _energy((z[i, j] - fit[i, j]) * factors[j] if observed else _ZERO)
        sums[i, 0], sums[i, 1] = count, residual
    return sums


@kernel
def fused_positions(z: np.ndarray, fit: np.ndarray, scales: np.ndarray) -> np.ndarray:
    positions = np.empty(z.shape, np.float32)
    for i in range(len(z)):
        for j in range(z.shape[1]):
            value, filled, below, above = z[i, j], fit[i, j], scales[1, j], scales[2, j]
            apart = (value if value == value else filled) - scales[0, j]
            size = np.sqrt(_energy(apart * (below if apart < 0 else above)))
            positions[i, j] = -size if apart < 0 else size
    return positions
