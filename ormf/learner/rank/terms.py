"""A tensor that is at hand as a sum of outer products, fitted over its samples and feature dimensions alike."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ormf.kernels import order
from ormf.learner import directions
from ormf.learner.constraints.outer import Factor, contract, gram_matrices, products
from ormf.learner.noise import pooled
from ormf.learner.search import TAIL, report

_SWEEPS = 5  # under one set of weights
_MOST_ROUNDS = 40


def separable(levels: np.ndarray) -> list[np.ndarray]:
    """The columns whose outer product is nearest to these positive values, on a log scale."""
    logs = np.log(levels)
    means = (
        np.moveaxis(logs, mode, 0).reshape(size, -1).mean(axis=1) for mode, size in enumerate(logs.shape)
    )
    return [np.exp(each - logs.mean() * (1 - 1 / logs.ndim))[:, None] for each in means]


@dataclass(frozen=True)
class Terms:
    """Variational Bayes under Student's t. The samples are the first mode."""

    values: np.ndarray
    floor: np.ndarray
    noise: np.ndarray
    factors: list[Factor]
    nonneg: bool

    @classmethod
    def unfitted(cls, values: np.ndarray, floor: np.ndarray, factors: list[Factor], nonneg: bool) -> Terms:
        """With noise levels so wide that nearly nothing is an outlier."""
        sizes = np.abs(values[values == values])
        return cls(
            values, floor, np.maximum(np.quantile(sizes, 0.9) if len(sizes) else 1, floor), factors, nonneg
        )

    @property
    def rank(self) -> int:
        return int(self.factors[0].mean.shape[1])

    @cached_property
    def fit(self) -> np.ndarray:
        codes, *others = (each.mean for each in self.factors)
        return codes @ products(others) if self.rank else np.zeros((len(codes), len(self.noise)))

    @cached_property
    def residual(self) -> np.ndarray:
        return self.values.reshape(self.fit.shape) - self.fit

    @cached_property
    def _z(self) -> np.ndarray:
        return self.residual / self.noise

    @cached_property
    def _weights(self) -> np.ndarray:
        """A sample that fits badly as a whole has a wider row scale, so that its codes stay nearer their prior."""
        scales = np.maximum(1.48 * order.medians(order.sorted_columns(np.abs(self._z).T)), 1)[:, None]
        return np.fmax((TAIL + 1) / (TAIL * scales**2 + self._z**2), 0)

    @cached_property
    def edge(self) -> float:
        """The most energy that noise alone gives an outer product."""
        return sum(map(math.sqrt, self.values.shape)) ** 2

    def losses(self) -> np.ndarray:
        """Twice each entry's negative log likelihood, at these noise levels."""
        return (TAIL + 1) * np.fmax(np.log1p(self._z**2 / TAIL), 0).reshape(self.values.shape)

    def least_noise(self, levels: np.ndarray) -> np.ndarray:
        """Features that never vary, as in a corner filled with zeros, would otherwise come to outweigh all."""
        return np.maximum(products(separable(levels.reshape(self.values.shape[1:])))[0] / 4, self.floor)

    def noise_levels(self) -> np.ndarray:
        """Each feature's median residual, drawn towards what the others make likely."""
        count = np.count_nonzero(self.residual == self.residual, axis=0)
        if not count.any():
            return self.noise
        levels = np.maximum(1.48 * order.medians(order.sorted_columns(np.abs(self.residual))), self.floor)
        levels[count == 0] = np.median(levels[count > 0])
        sizes = np.hypot(np.sqrt(np.mean(self.fit**2, axis=0)), np.quantile(levels, 0.1))
        levels = pooled(levels, 0.37 * count, sizes, levels > self.floor)  # the efficiency of a median
        return np.maximum(levels, self.least_noise(levels))

    def swept(self, momentum: float, modes: list[int]) -> tuple[Terms, float]:
        """Alternating least squares under the present weights. It creeps where factors are alike, so each moves
        on as it last did, further each time that this pays."""
        weights = (self._weights / self.noise**2).reshape(self.values.shape)
        weighted, factors, lowest = (
            np.where(weights > 0, weights * self.values, 0),
            list(self.factors),
            np.inf,
        )
        ahead = list(factors)
        for _ in range(_SWEEPS if len(modes) > 1 else 1):
            for mode in modes:
                grams = gram_matrices(weights, ahead, mode)
                targets = contract(weighted, [each.mean for each in ahead], mode)
                solved = factors[mode].solved(grams, targets, self.nonneg)
                mean = solved.mean + momentum * (solved.mean - factors[mode].mean)
                factors[mode], ahead[mode] = (
                    solved,
                    solved._replace(mean=np.maximum(mean, 0) if self.nonneg else mean),
                )
            loss = np.sum(grams * solved.moments) - 2 * np.sum(targets * solved.mean)
            if loss > lowest:
                ahead, momentum = list(factors), momentum / 2
            else:
                momentum += (0.9 - momentum) / 4
            lowest = loss
        return replace(self, factors=factors), momentum

    def settled(self, tolerance: float, modes: list[int] | None = None) -> Terms:
        """Until the noise levels stay, and a round gains little beside them or beside `tolerance` edges."""
        terms, momentum = self, 0.0
        for rounds in range(_MOST_ROUNDS):
            report(self.rank)
            before = terms
            terms, momentum = terms.swept(momentum, modes or list(range(self.values.ndim)))
            gain = np.sum(before.losses() - terms.losses())
            is_slow = gain < tolerance * self.edge + 1e-3 * self.values.size
            terms = replace(terms, noise=np.maximum(terms.noise_levels(), before.noise / 2))
            if rounds and is_slow and np.mean(np.log(before.noise / terms.noise)) < 0.05:
                break
        return terms

    def support(self) -> np.ndarray:
        """For each term, the least energy that is lost if one mode's other factors stand in for it, over `edge`."""
        variances = (np.maximum(each.covariance.diagonal(0, 1, 2), 1e-300) for each in self.factors)
        losses = [
            np.sum(each.mean**2 / variance, axis=0)
            for each, variance in zip(self.factors, variances, strict=True)
        ]
        return np.asarray(np.min(losses, axis=0) / self.edge)

    def only(self, kept: np.ndarray) -> Terms:
        return replace(
            self,
            factors=[
                Factor(each.mean[:, kept], each.covariance[:, kept][:, :, kept]) for each in self.factors
            ],
        )

    def strongest(self, count: int) -> Terms:
        return self.only(np.argsort(-self.support(), kind="stable")[:count])

    def recurring(self, count: int, rng: np.random.Generator) -> tuple[list[np.ndarray], np.ndarray]:
        """The strongest outer products in the residual, and their energies over `edge`."""
        left = np.nan_to_num(np.clip(self._z, -2.5, 2.5))
        unit = max(np.mean(left**2), 1e-300) * self.edge
        left, found, energies = left.reshape(self.values.shape), [], []
        for _ in range(count):
            unfolded = (np.moveaxis(left, mode, 0).reshape(size, -1) for mode, size in enumerate(left.shape))
            lines = [np.resize(directions.leading(each, 3, rng)[0].T, (3, len(each))).T for each in unfolded]
            lines = [np.hstack([each, each @ rng.standard_normal((3, 5))]) for each in lines]
            for mode in [*range(left.ndim)][::-1] * 8:
                line = contract(left, lines, mode)
                lengths = np.linalg.norm(line, axis=0)
                lines[mode] = line / np.maximum(lengths, 1e-300)
            best = [each[:, lengths.argmax(), None] for each in lines]
            best[0] = best[0] * lengths.max()
            left = left - products(best).reshape(left.shape)
            found.append(best)
            energies.append(lengths.max() ** 2 / unit)
        return [np.hstack(each) for each in zip(*found, strict=True)], np.array(energies)

    def grown(self, lines: list[np.ndarray]) -> Terms:
        """With terms that were found in noise levels."""
        units, pad = [1.0, *separable(self.noise.reshape(self.values.shape[1:]))], (0, lines[0].shape[1])
        factors = [
            Factor(np.hstack([factor.mean, line * unit]), np.pad(factor.covariance, ((0, 0), pad, pad)))
            for factor, line, unit in zip(self.factors, lines, units, strict=True)
        ]
        return replace(self, factors=factors)
