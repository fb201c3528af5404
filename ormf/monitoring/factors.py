"""What each channel should read, given the other channels of its row: a factor analysis that allows gaps."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ormf.kernels.compiling import kernel, leaf

_MOST_FACTORS, _ROWS_PER_FACTOR = 24, 8
_MOST_ROWS, _ROUNDS = 2048, 8
_LEAST_NOISE = 1e-6  # as a share of a channel's variance
_GROSS = 6.0  # standard deviations, past which a reading has no say in what the others should be
_MOST_LEFT_OUT = 8


@dataclass(frozen=True)
class Factors:
    """Rows are u @ loadings + offset + noise, where u is standard normal."""

    loadings: np.ndarray
    """(factors, channels)"""
    offset: np.ndarray
    noise: np.ndarray
    """Each channel's variance."""

    @classmethod
    def fitted(cls, rows: np.ndarray) -> Factors:
        """Fit standardised rows with NaN for gaps by EM, from their principal components."""
        rows = rows[:: -(-len(rows) // _MOST_ROWS)]
        seen, values = (rows == rows).astype(float), np.nan_to_num(rows)
        n_moving = int(np.count_nonzero(values.any(axis=0)))
        rank = min(_MOST_FACTORS, len(rows) // _ROWS_PER_FACTOR, n_moving // 2)
        u = np.random.default_rng(0).standard_normal((len(rows), rank))
        for _ in range(3):
            u = np.linalg.qr(values @ (values.T @ u))[0] * np.sqrt(len(rows))
        gappy, count = np.flatnonzero(~seen.all(axis=0)), np.maximum(seen.sum(axis=0), 1)
        code_covariance, squares = np.zeros((rank + 1, rank + 1)), np.einsum("ij,ij->j", values, values)
        for _ in range(_ROUNDS):
            design = np.column_stack([u, np.ones(len(u))])
            products, ridge = design.T @ values, _LEAST_NOISE * np.eye(rank + 1)
            solved = np.linalg.solve(design.T @ design + len(u) * code_covariance + ridge, products)
            if len(gappy):
                pairs = (design[:, :, None] * design[:, None]).reshape(len(u), -1)
                grams = (seen[:, gappy].T @ pairs).reshape(-1, *code_covariance.shape)
                grams += count[gappy, None, None] * code_covariance + ridge
                solved[:, gappy] = np.linalg.solve(grams, products.T[gappy, :, None])[..., 0].T
            noise = (squares - np.einsum("kj,kj->j", solved, products)) / np.maximum(count - rank - 1, 1)
            # A channel with few readings would seem exact, and would then decide the factors alone.
            noise = np.where(count > 2 * (rank + 1), np.maximum(noise, _LEAST_NOISE), 1)
            found = cls(np.ascontiguousarray(solved[:-1]), solved[-1], noise)
            code_covariance[:-1, :-1] = found._covariance
            u = found._explained(rows, 0)[1] if len(gappy) else found._codes(values)
        return found

    @property
    def _covariance(self) -> np.ndarray:
        """Of u, given a whole row."""
        return np.linalg.inv(np.eye(len(self.loadings)) + self.loadings / self.noise @ self.loadings.T)

    def _codes(self, rows: np.ndarray) -> np.ndarray:
        gains = (self.loadings / self.noise).T @ self._covariance
        return np.asarray(rows @ gains - self.offset @ gains)

    @property
    def _spare(self) -> np.ndarray:
        """One less each channel's leverage."""
        return np.asarray(
            1 - np.einsum("kj,kj->j", self._covariance @ self.loadings, self.loadings) / self.noise
        )

    @cached_property
    def errors(self) -> np.ndarray:
        """The standard deviations of the residuals."""
        return np.asarray(np.sqrt(self.noise / self._spare))

    def _explained(self, rows: np.ndarray, most_left_out: int) -> tuple[np.ndarray, np.ndarray]:
        sizes, covariance = np.sqrt(self.noise), self._covariance
        atoms = np.ascontiguousarray((self.loadings / sizes).T)
        fits, u = _left_out_fits((rows - self.offset) / sizes, atoms, covariance, self._spare, most_left_out)
        return fits * sizes + self.offset, u

    def expected(self, rows: np.ndarray) -> np.ndarray:
        """Return the expectation of each entry given the others, as (rows, channels)."""
        return self._explained(rows, _MOST_LEFT_OUT)[0]


@leaf
def _leave_out(covariance: np.ndarray, atom: np.ndarray, link: np.ndarray) -> None:
    """Take one channel's information out of the covariance of u (Sherman and Morrison)."""
    spare = 1.0
    for a in range(len(atom)):
        link[a] = 0.0
        for b in range(len(atom)):
            link[a] += covariance[a, b] * atom[b]
        spare -= link[a] * atom[a]
    for a in range(len(atom)):
        for b in range(len(atom)):
            covariance[a, b] += link[a] * link[b] / max(spare, 1e-12)


@kernel
def _left_out_fits(
    rows: np.ndarray, atoms: np.ndarray, whole: np.ndarray, spare: np.ndarray, most_left_out: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the leave-one-out fits and the codes, for noise of variance 1. Unlike a product in BLAS, this
    rounds each row alike however many there are.

    `atoms` is (channels, factors), `whole` the codes' covariance in a whole row, and `spare` 1 − leverage."""
    (width, rank), found = atoms.shape, np.empty_like(rows)
    codes, covariance = np.empty((len(rows), rank)), whole.copy()
    pull, link, is_out = np.empty(rank), np.empty(rank), np.empty(width, np.bool_)
    for t in range(len(rows)):
        covariance[:] = whole
        for j in range(width):
            is_out[j] = rows[t, j] != rows[t, j]
            if is_out[j]:
                _leave_out(covariance, atoms[j], link)
        for attempt in range(most_left_out + 1):
            pull[:] = 0
            for j in range(width):
                if not is_out[j]:
                    for a in range(rank):
                        pull[a] += atoms[j, a] * rows[t, j]
            for a in range(rank):
                total = 0.0
                for b in range(rank):
                    total += covariance[a, b] * pull[b]
                codes[t, a] = total
            worst, largest = -1, _GROSS**2
            for j in range(width):
                fit = 0.0
                for a in range(rank):
                    fit += atoms[j, a] * codes[t, a]
                found[t, j], residual = fit, rows[t, j] - fit
                if not is_out[j]:
                    found[t, j] = rows[t, j] - residual / spare[j]
                    if residual**2 / spare[j] > largest:
                        worst, largest = j, residual**2 / spare[j]
            if worst < 0 or attempt == most_left_out:
                break
            is_out[worst] = True
            _leave_out(covariance, atoms[worst], link)
    return found, codes
