"""Features fitted to codes that are given: those of wide data, new ones, and ones that are on a bad fit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ormf.kernels import fused
from ormf.kernels.threads import map_pieces
from ormf.learner.coding import Coding
from ormf.learner.constraints import Constraint
from ormf.learner.fitting import ROUGH, Fit, Samples, refit
from ormf.learner.losses import CUTOFF
from ormf.learner.model import Model
from ormf.learner.per_feature import joined, with_part
from ormf.learner.solvers import MOSTLY
from ormf.learner.summaries import Summaries

_GROSS = 10  # noise levels
_SWEEPS = 7
_BLOCK_ENTRIES = 2**19


class Features(NamedTuple):
    model: Model
    summaries: Summaries

    def select(self, which: slice | np.ndarray) -> Features:
        return Features(self.model.select(which), self.summaries.select(which))

    def with_part(self, which: np.ndarray, part: Features) -> Features:
        return Features(
            with_part(self.model, which, part.model), with_part(self.summaries, which, part.summaries)
        )

    @classmethod
    def side_by_side(cls, parts: Sequence[Features]) -> Features:
        models, summaries = zip(*parts, strict=True)
        posterior_covariance, atom_covariance = np.sum(
            [(each.posterior_covariance, each.atom_covariance) for each in models], axis=0
        )
        return cls(
            replace(
                joined(models), posterior_covariance=posterior_covariance, atom_covariance=atom_covariance
            ),
            joined(summaries),
        )


def _sharpened(
    residual: np.ndarray, design: np.ndarray, slopes: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The change in the atoms, and the noise levels, after some sweeps of coding with the roles of samples and
    features exchanged. A sweep costs a tenth as much as a pass of the three steps."""
    z, (count, rank) = np.array((residual / noise).T, np.float32, order="C"), design.shape
    design, slopes = (each.T.astype(np.float32, order="C") for each in (design, slopes))
    u, clip = np.zeros((len(z), rank), np.float32), np.full(len(z), 2.5, np.float32)
    weights, no_variance, limits = np.zeros_like(z), np.zeros_like(z[:1]), (1e-4, 1e3, 0.4, 1.0)
    for _ in range(_SWEEPS):
        influence, weights, sums = fused.weigh(z, u @ design, weights, no_variance, clip, 2.5)
        step = influence @ slopes / np.maximum(sums[:, 1:2] / count, MOSTLY)
        clip = fused.narrow(clip, sums, np.vecdot(step, step), clip < 0, limits)[0]
        u += step
    return u.T * noise, clip * noise


def _regressed(coding: Coding, samples: Samples, is_sharp: bool = False) -> Model:
    """Least squares about the medians, since outliers on one side would move the means."""
    known, row_weight, root = coding.model, coding.row_weight / coding.row_weight.sum(), coding.model.root
    apart = np.nan_to_num(np.clip(samples.values, *samples.extremes) - samples.centre, copy=False)
    design = coding.codes @ np.linalg.inv(root)
    slopes = np.linalg.pinv((design.T * row_weight) @ design, hermitian=True) @ (design.T * row_weight)
    atoms = slopes @ apart - np.outer(slopes.sum(axis=1), row_weight @ apart)
    noise = np.maximum(np.maximum(np.linalg.norm(atoms, axis=0), samples.scale), samples.floor)
    atoms += np.outer(slopes.sum(axis=1), samples.centre)
    if is_sharp and len(design) > 8 * len(atoms) and np.mean(samples.values == samples.values) > 0.95:
        change, noise = _sharpened(samples.values - design @ atoms, design, slopes, noise)
        atoms, noise = atoms + change, np.maximum(noise, samples.floor)
    atoms = np.linalg.solve(root, atoms)
    model = Model.certain(atoms, noise, samples.floor, samples.known)
    return replace(model, prior=known.prior).with_codes(known.mean, known.covariance)


def _carrier(coding: Coding) -> Callable[[Model, np.ndarray], Coding]:
    """A few features cannot tell the prior of their atoms, so those that gave the codes have a say in it."""
    known = coding.model
    scaled = known.atoms / known.noise
    prior = (scaled @ scaled.T + known.posterior_covariance) / max(known.known.sum(), 1)

    def carry(model: Model, values: np.ndarray) -> Coding:
        posterior_covariance = model.posterior_covariance + prior * min(len(model.noise), model.rank)
        return coding.carried_to(replace(model, posterior_covariance=posterior_covariance), values)

    return carry


def suspects(fit: Fit) -> np.ndarray:
    """The features that have not settled, or whose gross outliers the codes foretell: their atoms are wrong."""
    coding = fit.coding
    residual, (count, rank) = coding.z - coding.fit(), coding.u.shape
    signs = (residual > _GROSS).astype(np.float32) - (residual < -_GROSS)
    signs -= signs.mean(axis=0)
    foretold = np.linalg.qr(coding.u - coding.u.mean(axis=0))[0].T.astype(np.float32) @ signs
    chance = (rank + 6 * np.sqrt(2 * rank)) * (np.einsum("ij,ij->j", signs, signs) + 3) / count
    return np.asarray(fit.is_unsettled | (np.einsum("kj,kj->j", foretold, foretold) > chance))


def _costs(coding: Coding) -> np.ndarray:
    """Return minus the log likelihood of each feature, with outliers spread over the orders of magnitude."""
    size = np.abs(coding.z - coding.fit())
    entries = np.minimum(size * size / 2, CUTOFF + 2 * np.log1p(size)) + np.log(coding.model.noise)
    return np.asarray(np.nansum(entries, axis=0))


def _blocks(n_features: int, n_samples: int) -> list[slice]:
    count = -(-n_features // max(_BLOCK_ENTRIES // n_samples, 256))
    return [slice(n_features * k // count, n_features * (k + 1) // count) for k in range(count)]


def mended(
    coding: Coding, values: np.ndarray, features: Features, which: np.ndarray, constraint: Constraint
) -> Features:
    """These features try again from least squares, and keep the better fit."""

    def mend(block: slice) -> Features:
        present, samples = features.select(chosen[block]), Samples.of(values[:, chosen[block]])
        trial = refit(_regressed(coding, samples), samples, ROUGH / 4, constraint, True, carry)
        costs = _costs(coding.carried_to(present.model, samples.values))
        is_better = ~present.model.known | (_costs(trial.coding) < costs - 0.03 * len(values))
        return present.with_part(is_better, Features(trial.coding.model, trial.summaries).select(is_better))

    chosen, carry = np.flatnonzero(which), _carrier(coding)
    parts = map_pieces(mend, _blocks(len(chosen), len(values)))
    return features.with_part(chosen, Features.side_by_side(parts)) if parts else features


def fit_features(coding: Coding, values: np.ndarray, constraint: Constraint) -> Features:
    """Other features of the same samples, however many."""

    def fit_block(block: slice) -> tuple[Features, np.ndarray]:
        samples = Samples.of(values[:, block])
        fit = refit(_regressed(coding, samples, True), samples, ROUGH / 3, constraint, coder=carry)
        return Features(fit.coding.model, fit.summaries), suspects(fit)

    carry = _carrier(coding)
    parts, flags = zip(*map_pieces(fit_block, _blocks(values.shape[1], len(values))), strict=True)
    return mended(coding, values, Features.side_by_side(parts), np.concatenate(flags), constraint)
