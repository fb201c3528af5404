"""Sums of outer products. A factor has a row for each index along its mode, and a column for each term."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from ormf.kernels.pivoting import solve_nonneg
from ormf.kernels.reference import pack, unpack
from ormf.kernels.small import damped
from ormf.learner.basis import inverse

SPARE_VARIANCE = 0.01
"""There may be more terms than a few rows can span. This share of each one's variance lets a prior reach past."""


def products(factors: Sequence[np.ndarray]) -> np.ndarray:
    """Each term as a flat row."""
    rank = factors[0].shape[1]
    return reduce(lambda a, b: (a[:, :, None] * b[:, None]).reshape(rank, -1), (each.T for each in factors))


def factors_of(atoms: np.ndarray, shape: Sequence[int]) -> list[np.ndarray]:
    """The inverse of `products`. All but the first have unit length, and their largest entry positive."""
    terms, peaks = np.arange(len(atoms)), np.abs(atoms).argmax(axis=1)
    places, heights = np.unravel_index(peaks, shape), atoms[terms, peaks]
    cube, factors, scale = atoms.reshape(-1, *shape), [], heights
    for mode in range(len(shape)):
        line = cube[(terms, *places[:mode], slice(None), *places[mode + 1 :])].T / np.where(
            heights, heights, 1
        )
        length = np.maximum(np.linalg.norm(line, axis=0), 1)
        factors.append(line / length)
        scale = scale * length
    return [factors[0] * scale, *factors[1:]]


def contract_terms(tensor: np.ndarray, factors: Sequence[np.ndarray], kept: int) -> np.ndarray:
    """Sum each term's own tensor, along the last axis, against its columns in every mode but `kept`."""
    for mode in reversed(range(len(factors))):
        if mode != kept:
            axes = list(range(tensor.ndim))
            tensor = np.einsum(tensor, axes, factors[mode], [mode, axes[-1]], axes[:mode] + axes[mode + 1 :])
    return tensor


def contract(tensor: np.ndarray, factors: Sequence[np.ndarray], kept: int) -> np.ndarray:
    """`contract_terms` for one tensor that all terms share."""
    first = max((mode for mode in range(tensor.ndim) if mode != kept), key=lambda mode: tensor.shape[mode])
    rest = [*factors[:first], *factors[first + 1 :]]
    return contract_terms(np.tensordot(tensor, factors[first], (first, 0)), rest, kept - (kept > first))


class Factor(NamedTuple):
    """A posterior for each row."""

    mean: np.ndarray
    covariance: np.ndarray

    @classmethod
    def certain(cls, mean: np.ndarray) -> Factor:
        return cls(mean, np.zeros((*mean.shape, mean.shape[1])))

    @property
    def moments(self) -> np.ndarray:
        return self.mean[:, :, None] * self.mean[:, None] + self.covariance

    def solved(self, grams: np.ndarray, targets: np.ndarray, nonneg: bool) -> Factor:
        """Each row's ridge regression. Its prior has the mean and the covariance of all rows."""
        count, centre = len(self.mean), self.mean.mean(axis=0)
        scatter = (self.mean - centre).T @ (self.mean - centre) + self.covariance.sum(axis=0)
        prior = inverse(damped(scatter / count + np.diag(1e-6 * centre**2), SPARE_VARIANCE))
        precision, targets = damped(grams + prior, 1e-12), targets + prior @ centre
        covariance = np.linalg.inv(precision)
        mean = (covariance @ targets[:, :, None])[:, :, 0]
        return Factor(solve_nonneg(precision, targets, mean) if nonneg else mean, covariance)


def gram_matrices(weights: np.ndarray, factors: Sequence[Factor], kept: int) -> np.ndarray:
    """For each index along one mode, the expected Gram matrix of the terms' other factors."""
    return np.asarray(unpack(contract(weights, [pack(each.moments) for each in factors], kept)))
