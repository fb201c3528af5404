"""Growth while learning goes on. Samples that fit badly are held, and what they have in common becomes atoms."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import issparse

from ormf.batches import stacked
from ormf.device import Device
from ormf.kernels.reference import Array
from ormf.learner import growth
from ormf.learner.coding import HASTE, code
from ormf.learner.features import Features, fit_features
from ormf.learner.model import Model
from ormf.learner.sizes import held_like
from ormf.learner.start import WHOLE, distinct_rows, some_features, start
from ormf.learner.summaries import Summaries, summarise
from ormf.learner.update import update

LEAST_SURPRISE = 7.0
"""In standard deviations, of which the largest among a million features is about 5."""
_UNKNOWN = 1e30  # the loss of an entry of a feature that has not been learned


@dataclass(frozen=True)
class Misfits:
    """Of `count` samples, those with the largest losses, and sums over all."""

    rows: Array
    losses: np.ndarray
    count: int
    sums: np.ndarray
    """For each feature: observed entries, and their squared residuals, cut off at the core. Entries of a
    feature that the model does not know count as observed."""

    @classmethod
    def none(cls, n_features: int) -> Misfits:
        return cls(np.zeros((0, n_features), np.uint8), np.zeros(0), 0, np.zeros((2, n_features)))

    @classmethod
    def of(cls, model: Model, batch: Array, losses: np.ndarray, summaries: Summaries) -> Misfits:
        values, sums = (
            model.method.device.get(batch),
            np.stack([summaries.observed, _losses(model, summaries)]),
        )
        if not model.known.all():
            is_seen = np.isfinite(values[:, ~model.known])
            sums[0, ~model.known], losses = is_seen.sum(axis=0), losses + _UNKNOWN * is_seen.sum(axis=1)
        return cls(values, losses, len(losses), sums)

    @property
    def entries(self) -> float:
        return float(self.sums[0].sum())

    def worst(self) -> Misfits:
        kept = np.sort(np.argsort(-self.losses, kind="stable")[: held_like(self.rows)])
        return replace(self, rows=self.rows[kept], losses=self.losses[kept])

    def __add__(self, other: Misfits) -> Misfits:
        if not self.count:
            return other
        first, second = self.worst(), other.worst()
        rows, losses = stacked([first.rows, second.rows]), np.r_[first.losses, second.losses]
        return Misfits(rows, losses, self.count + other.count, self.sums + other.sums).worst()

    def without_sums(self) -> Misfits:
        """Once the model has learned from them. A feature that was new must not go on surprising it."""
        return replace(self, sums=0 * self.sums, losses=np.where(self.losses < _UNKNOWN, self.losses, 0))

    def with_features(self, count: int) -> Misfits:
        if issparse(self.rows):  # so many gaps would fill them up
            return Misfits.none(self.rows.shape[1] + count)
        rows = np.hstack([self.rows, np.full((len(self.rows), count), np.nan, np.float32)])
        return replace(self, rows=rows, sums=np.pad(self.sums, ((0, 0), (0, count))))

    def surprise(self, model: Model, summaries: Summaries) -> np.ndarray:
        """By how many standard deviations each feature fits these samples worse than earlier ones."""
        (observed, losses), past = self.sums, np.maximum(summaries.observed, 1e-9)
        usual = np.maximum(_losses(model, summaries) / past, 1)
        variance = (
            usual
            * np.maximum(model.method.noise_model.core**2 - usual, 1)
            / 2
            * observed
            * (1 + observed / past)
        )
        surprise = (losses - usual * observed) / np.sqrt(np.maximum(variance, 1e-9))
        # Samples that are wild as a whole have little trust, and hardly show in the sums.
        if len(self.losses) > 2:
            third = min(np.partition(self.losses, -3)[-3] / max(model.known.sum(), 1) / usual.mean(), 1e4)
            surprise = np.maximum(surprise, np.sqrt(third * model.known.sum()) * (third > 8))
        return np.where(_needs_fitting(model, summaries, observed), np.inf, surprise)


def _losses(model: Model, summaries: Summaries) -> np.ndarray:
    rejected = np.maximum(summaries.observed - summaries.weight, 0)
    return summaries.squares / model.noise**2 + model.method.noise_model.core**2 * rejected


def _needs_fitting(model: Model, summaries: Summaries, observed: np.ndarray) -> np.ndarray:
    """Features that are new; that have been too rare to learn, and no longer are; or that are mostly outliers."""
    is_rare = (summaries.observed < 4 * (model.rank + 4)) & (observed > 2 * summaries.observed + 2)
    is_lost = (summaries.weight < 0.45 * summaries.observed) & (observed > 8)
    return (observed > 0) & (~model.known | (is_rare & (summaries.observed < summaries.count / 4)) | is_lost)


def _is_promising(model: Model, misfits: Misfits, surprise: np.ndarray, rng: np.random.Generator) -> bool:
    """A quick look, at some of the features, for directions that would save more than their codes cost."""
    liveliness, count = np.where(model.known, 1 + np.maximum(surprise, 0), 0), WHOLE // 4 // len(misfits.rows)
    some = some_features(liveliness, max(count, 1024), rng)
    residual = growth.Residual.of(code(model.select(some), misfits.rows[:, some], HASTE))
    for is_wide in (False, True):
        codes, strengths = residual.recurring(is_wide, 16, rng)
        count = int((strengths > growth.CLEAR).sum())
        if count and residual.gain(codes[:, :count]) > count * misfits.count / 2:
            return True
    return False


def _with_atoms(model: Model, misfits: Misfits, most: int, rng: np.random.Generator) -> Model | None:
    """The misfits are fitted by themselves. What that finds outside the model is added, if the evidence gains."""
    rows = misfits.rows
    found = start(model.method, rows, distinct_rows(rows, rng), most, rng, is_all=False)
    fresh, trail = found.model, found.evidence[found.model.rank :].max(initial=1)
    room = max(min(most, int(model.known.sum())) - model.rank, 0)
    atoms = model.method.constraint.newcomers(model, fresh, len(rows), trail)[:room]
    if not (count := len(atoms)):
        return None
    scaled = fresh.atoms * model.known / model.noise
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    atoms *= np.linalg.norm(fresh.root @ scaled @ atoms.T, axis=0)[:, None]
    grown = model.extended(atoms * model.noise, np.zeros(count))
    # The prior must reach the new samples, which may lie far from the old ones along the old atoms too.
    codes = model.method.constraint.mixtures(grown.atoms / model.noise, scaled)
    apart = fresh.mean @ codes - grown.mean
    grown = grown.with_codes(
        grown.mean, grown.covariance + codes.T @ fresh.covariance @ codes + np.outer(apart, apart)
    )
    before, after = (growth.cost(code(each, rows), misfits.count) for each in (model, grown))
    return grown if after < before else None


def review(
    model: Model,
    summaries: Summaries,
    misfits: Misfits,
    surprise: np.ndarray,
    most: int,
    rng: np.random.Generator,
) -> tuple[Model, Summaries] | None:
    """The model with the features and atoms that the misfits call for, if any. `summaries` are without them."""
    method, misfits, given = model.method, misfits.worst(), model
    model = replace(model, method=replace(method, device=Device()))
    which = np.isinf(surprise) & np.isfinite(misfits.rows).any(axis=0)
    if which.any():
        others = replace(model, known=model.known & ~which) if (model.known & ~which).any() else model
        fitted = fit_features(code(others, misfits.rows), misfits.rows[:, which])
        model, summaries = Features(model, summaries).with_part(which, fitted)
    may_grow = model.rank < most and len(misfits.rows) > 2 and _is_promising(model, misfits, surprise, rng)
    grown = _with_atoms(model, misfits, most, rng) if may_grow else None
    if grown is None and not which.any():
        return None
    model = grown or model
    model, summaries = method.constraint.merged(
        model, summaries.extended(model.rank - given.rank), given.rank
    )
    model, summaries = update(model, summaries + summarise(code(model, misfits.rows)))
    return replace(model, method=method), summaries
