"""Data with a known answer."""

from dataclasses import dataclass
from functools import reduce

import numpy as np


@dataclass
class Planted:
    data: np.ndarray
    clean: np.ndarray
    atoms: np.ndarray
    is_outlier: np.ndarray


def plant(n=2000, d=200, rank=4, outliers=0.1, gaps=0.0, noise=0.01, by_class=False, seed=0):
    """Sparse non-negative factors, with noise and one-sided outliers of 3 to 10 standard deviations."""
    rng = np.random.default_rng(seed)
    atoms = rng.random((rank, d)) * (rng.random((rank, d)) < 0.3)
    if by_class:
        used = np.arange(rank) == (np.arange(n) * rank // n)[:, None]
        codes = (0.5 + rng.random((n, rank))) * used
    else:
        codes = rng.random((n, rank)) * (rng.random((n, rank)) < 0.4)
    clean = (codes @ atoms).astype(np.float32)
    spread = clean.std()
    is_outlier = rng.random((n, d), np.float32) < outliers
    data = clean + noise * spread * rng.standard_normal((n, d), np.float32)
    data += is_outlier * spread * (3 + 7 * rng.random((n, d), np.float32))
    is_gap = rng.random((n, d), np.float32) < gaps
    data[is_gap] = np.nan
    return Planted(data, clean, atoms, is_outlier & ~is_gap)


def plant_tensor(shape, rank, outliers=0.0, gaps=0.0, noise=0.01, nonneg=False, seed=0):
    """A sum of outer products over all axes, with noise and outliers as in `plant`."""
    rng = np.random.default_rng(seed)
    codes, *factors = (
        rng.random((rank, size)) ** 2 if nonneg else rng.normal(size=(rank, size)) for size in shape
    )
    atoms = np.array([reduce(np.multiply.outer, lines).ravel() for lines in zip(*factors, strict=True)])
    clean = (codes.T @ atoms).reshape(shape)
    is_outlier, is_gap = rng.random(shape) < outliers, rng.random(shape) < gaps
    data = clean + clean.std() * (noise * rng.normal(size=shape) + is_outlier * rng.uniform(3, 10, shape))
    return Planted(np.where(is_gap, np.nan, data), clean, atoms, is_outlier & ~is_gap)


def relative_error(estimate, truth):
    truth = np.asarray(truth, np.float64)
    return float(np.linalg.norm(np.asarray(estimate) - truth) / np.linalg.norm(truth))


def subspace_error(atoms, true_atoms):
    """The root mean square sine of the angles between the true atoms' span and the span of `atoms`."""
    found, truth = (np.linalg.qr(np.asarray(each, np.float64).T)[0] for each in (atoms, true_atoms))
    return relative_error(found @ (found.T @ truth), truth)
