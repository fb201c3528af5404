"""Minus twice the log density of a sample's entries, under a law that is normal near 0 and has heavy tails."""

from __future__ import annotations

from typing import Any

import numpy as np
from array_api_compat import array_namespace

from ormf.kernels.compiling import kernel, leaf
from ormf.kernels.reference import Array

_BEND = np.float32(1 / 8**2)  # from about 8 on, the energy grows only as the square root
_LARGEST = np.float32(1e12)
_ZERO, _ONE = np.float32(0), np.float32(1)


def _namespace(x: Array) -> Any:
    """NumPy's own, since the wrapped one holds the GIL for longer than these small arrays take."""
    return np if isinstance(x, np.ndarray) else array_namespace(x)


def energy(x: Array) -> Array:
    """Of each entry, and 0 for a gap."""
    xp = _namespace(x)
    square = xp.clip(xp.where(xp.isnan(x), 0.0, x) ** 2, 0.0, float(_LARGEST))
    return square / (1 + square * float(_BEND)) ** 0.75


def reference_positions(z: Array, fit: Array, scales: Array) -> Array:
    """The signed root of the energy of each entry's distance from the centre, with the fit in a gap. The rows of
    `scales` are the centre, the factors for what lies below it and above it, and the factor for residuals."""
    xp = array_namespace(z)
    apart = xp.where(xp.isnan(z), fit, z) - scales[0, :]
    return xp.sign(apart) * xp.sqrt(energy(apart * xp.where(apart < 0, scales[1, :], scales[2, :])))


def reference_sums(z: Array, fit: Array, scales: Array) -> Array:
    """For each sample: its observed entries, the energy of its residuals, and the square of its position."""
    xp = array_namespace(z)
    observed, residuals = xp.astype(~xp.isnan(z), xp.float32), energy((z - fit) * scales[3, :])
    terms = observed, residuals, reference_positions(z, fit, scales) ** 2
    return xp.stack([xp.sum(term, axis=1) for term in terms], axis=1)


def per_entry(sums: Array, codes: Array, positions: Array, typical: Array) -> Array:
    """The energies of the residuals, of the codes and of the distance to the `typical` positions, as (samples, 3).

    If there are none of those, `positions` need have no rows."""
    xp, count, distance = _namespace(sums), sums[:, 0], sums[:, 2]
    if typical.shape[0]:
        # The mean square to the nearest eighth is the distance to a measure, which follows any shape and overlooks
        # a small cluster.
        rest = positions @ (-2 * typical.T) + xp.vecdot(typical, typical)
        nearest = xp.sort(rest, axis=1, stable=False)[:, : -(-typical.shape[0] // 8)]
        distance = xp.clip(distance + xp.mean(nearest, axis=1), 0.0, None)
    terms = xp.stack([sums[:, 1], codes, distance * count / positions.shape[1]], axis=1)
    return terms / xp.clip(count, 1.0, None)[:, None]


@leaf
def entry_energy(x: np.float32) -> np.float32:
    square = x * x if x * x < _LARGEST else _LARGEST
    root = np.sqrt(_ONE + square * _BEND)
    return square / (root * np.sqrt(root))


@leaf
def _apart(
    value: np.float32, fit: np.float32, centre: np.float32, below: np.float32, above: np.float32
) -> np.float32:
    apart = (value if value == value else fit) - centre
    return apart * (below if apart < 0 else above)


@leaf
def position_row(out: np.ndarray, z: np.ndarray, fit: np.ndarray, scales: np.ndarray) -> None:
    for j in range(len(out)):
        apart = _apart(z[j], fit[j], scales[0, j], scales[1, j], scales[2, j])
        out[j] = np.copysign(np.sqrt(entry_energy(apart)), apart)


@leaf
def add_row_sums(sums: np.ndarray, z: np.ndarray, fit: np.ndarray, scales: np.ndarray) -> None:
    count = residual = apart = _ZERO
    for j in range(len(z)):
        value, observed = z[j], z[j] == z[j]
        count += _ONE if observed else _ZERO
        residual += entry_energy((value - fit[j]) * scales[3, j] if observed else _ZERO)
        apart += entry_energy(_apart(value, fit[j], scales[0, j], scales[1, j], scales[2, j]))
    sums[0], sums[1], sums[2] = sums[0] + count, sums[1] + residual, sums[2] + apart


@kernel
def fused_positions(z: np.ndarray, fit: np.ndarray, scales: np.ndarray) -> np.ndarray:
    positions = np.empty(z.shape, np.float32)
    for i in range(len(z)):
        position_row(positions[i], z[i], fit[i], scales)
    return positions


@kernel
def fused_sums(z: np.ndarray, fit: np.ndarray, scales: np.ndarray) -> np.ndarray:
    sums = np.zeros((len(z), 3), np.float32)
    for i in range(len(z)):
        add_row_sums(sums[i], z[i], fit[i], scales)
    return sums


@kernel
def of_rows(values: np.ndarray) -> np.ndarray:
    sums = np.zeros(len(values), np.float32)
    for i in range(len(values)):
        for j in range(values.shape[1]):
            sums[i] += entry_energy(values[i, j])
    return sums
