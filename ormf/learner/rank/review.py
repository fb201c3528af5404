"""Growth while learning goes on. Samples that fit badly are held, and what they have in common becomes atoms."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ormf.learner import directions
from ormf.learner.coder import code
from ormf.learner.features import Features, fit_features
from ormf.learner.fitting import ROUGH
from ormf.learner.method import Method
from ormf.learner.misfits import UNKNOWN_LOSS, Misfits
from ormf.learner.model import Model
from ormf.learner.rank.matrix import SLIGHT, MatrixSearch
from ormf.learner.rank.start import WHOLE, distinct_rows, some_features, start
from ormf.learner.summaries import Summaries, summarise
from ormf.learner.update import update


def misfits_of(model: Model, batch: np.ndarray, losses: np.ndarray, summaries: Summaries) -> Misfits:
    sums = np.stack([summaries.observed, _losses(model, summaries)])
    if not model.known.all():
        is_seen = np.isfinite(batch[:, ~model.known])
        sums[0, ~model.known], losses = is_seen.sum(axis=0), losses + UNKNOWN_LOSS * is_seen.sum(axis=1)
    return Misfits(batch, losses, len(losses), sums)


def surprise_at(model: Model, summaries: Summaries, misfits: Misfits) -> np.ndarray:
    """By how many standard deviations each feature fits these samples worse than earlier ones."""
    (observed, losses), past = misfits.sums, np.maximum(summaries.observed, 1e-9)
    usual = np.maximum(_losses(model, summaries) / past, 1)
    variance = usual * np.maximum(model.loss.core**2 - usual, 1) / 2 * observed * (1 + observed / past)
    surprise = (losses - usual * observed) / np.sqrt(np.maximum(variance, 1e-9))
    # Samples that are wild as a whole have little weight, and hardly show in the sums.
    if len(misfits.losses) > 2:
        third = min(np.partition(misfits.losses, -3)[-3] / max(model.known.sum(), 1) / usual.mean(), 1e4)
        surprise = np.maximum(surprise, np.sqrt(third * model.known.sum()) * (third > 8))
    return np.where(_needs_fitting(model, summaries, observed), np.inf, surprise)


def _losses(model: Model, summaries: Summaries) -> np.ndarray:
    rejected_share = np.maximum(summaries.observed - summaries.weight, 0)
    return summaries.squares / model.noise**2 + model.loss.core**2 * rejected_share


def _needs_fitting(model: Model, summaries: Summaries, observed: np.ndarray) -> np.ndarray:
    """Features that are new; that have been too rare to learn, and no longer are; or that are mostly outliers."""
    is_rare = (summaries.observed < 4 * (model.rank + 4)) & (observed > 2 * summaries.observed + 2)
    is_lost = (summaries.weight < 0.45 * summaries.observed) & (observed > 8)
    return (observed > 0) & (~model.known | (is_rare & (summaries.observed < summaries.count / 4)) | is_lost)


def _search(rows: np.ndarray, count: int, max_rank: int, rng: np.random.Generator) -> MatrixSearch:
    """Hide entries of `rows` that fit worst of `count` samples. Each of those pays half a nat for another code."""
    search = MatrixSearch.on(rows, max_rank, ROUGH, rng)
    return replace(search, rule=replace(search.rule, fee=count / 2 * len(search.hidden.rows) / rows.size))


def _is_promising(model: Model, misfits: Misfits, surprise: np.ndarray, rng: np.random.Generator) -> bool:
    """Take a quick look, at some of the features and with no refit, for directions that the rule would keep."""
    liveliness, count = np.where(model.known, 1 + np.maximum(surprise, 0), 0), WHOLE // 4 // len(misfits.rows)
    some = some_features(liveliness, max(count, 1024), rng)
    search = _search(misfits.rows[:, some], misfits.count, len(some), rng)
    present = search.coded(model.select(some))
    for is_wide in (False, True):
        if proposal := search.proposed(is_wide, present, directions.CLEAR):
            trial = search.coded(Method().applied_to(proposal))
            if search.rule.prefers(trial, present) and (
                is_wide or trial.gain_over(present) > SLIGHT * len(trial.spread)
            ):
                return True
    return False


def with_new_atoms(
    method: Method, model: Model, misfits: Misfits, max_rank: int, rng: np.random.Generator
) -> Model | None:
    """Fit the misfits by themselves, and add what that finds outside the model if the rule prefers it."""
    rows = misfits.rows
    found = start(method, rows, distinct_rows(rows, rng), max_rank, rng, is_all=False)
    fresh, trail = found.model, found.evidence[found.model.rank :].max(initial=1)
    room = max(min(max_rank, int(model.known.sum())) - model.rank, 0)
    atoms = method.constraint.newcomers(model, fresh, len(rows), trail)[:room]
    if not (count := len(atoms)):
        return None
    scaled = fresh.atoms * model.known / model.noise
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    atoms *= np.linalg.norm(fresh.root @ scaled @ atoms.T, axis=0)[:, None]
    grown = model.extended(atoms * model.noise, np.zeros(count))
    # The prior must reach the new samples, which may lie far from the old ones along the old atoms too.
    codes = method.constraint.mixtures(grown.atoms / model.noise, scaled)
    apart = fresh.mean @ codes - grown.mean
    grown = grown.with_codes(
        grown.mean, grown.covariance + codes.T @ fresh.covariance @ codes + np.outer(apart, apart)
    )
    search = _search(rows, misfits.count, max_rank, rng)
    return grown if search.rule.prefers(search.coded(grown), search.coded(model)) else None


def review(
    method: Method,
    model: Model,
    summaries: Summaries,
    misfits: Misfits,
    surprise: np.ndarray,
    max_rank: int,
    rng: np.random.Generator,
) -> tuple[Model, Summaries] | None:
    """The model with the features and atoms that the misfits call for, if any. `summaries` are without them."""
    misfits, given = misfits.worst(), model
    which = np.isinf(surprise) & np.isfinite(misfits.rows).any(axis=0)
    if which.any():
        others = replace(model, known=model.known & ~which) if (model.known & ~which).any() else model
        fitted = fit_features(code(others, misfits.rows), misfits.rows[:, which], method.constraint)
        model, summaries = Features(model, summaries).with_part(which, fitted)
    may_grow = (
        model.rank < max_rank and len(misfits.rows) > 2 and _is_promising(model, misfits, surprise, rng)
    )
    grown = with_new_atoms(method, model, misfits, max_rank, rng) if may_grow else None
    if grown is None and not which.any():
        return None
    model = grown or model
    model, summaries = method.constraint.merged(
        model, summaries.extended(model.rank - given.rank), given.rank
    )
    return update(model, summaries + summarise(code(model, misfits.rows)), method.constraint)
