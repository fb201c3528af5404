"""The first model, from samples from all over the input. It begins as their median, and grows."""

from __future__ import annotations

from bisect import bisect
from dataclasses import replace

import numpy as np

from ormf.learner.coder import UNCONVERGED_SHARE, code
from ormf.learner.coding import Coding
from ormf.learner.constraints import FREE, RankOne
from ormf.learner.features import Features, fit_features, mended, suspects
from ormf.learner.first_fit import FirstFit
from ormf.learner.fitting import ROUGH, Fit, Samples, is_costly, refit
from ormf.learner.method import Method
from ormf.learner.model import Model
from ormf.learner.rank import directions, tensor_start
from ormf.learner.rank.narrow import simplest
from ormf.learner.regimes import fit_regimes

WHOLE = 2**19
"""So many entries are fitted whole. Of more, a part finds the codes."""
_LEAST_PART = 512
_SLACK = 0.02  # nats an entry, by which a fit that has not settled understates its evidence
_BEYOND_DOUBT = 6  # the support that a direction of pure noise has before it is shrunk
_PER_ATOM = 8  # samples and features that finding an atom takes


def _grow(
    samples: Samples, max_rank: int, tolerance: float, rng: np.random.Generator
) -> tuple[Coding, np.ndarray]:
    """A coding under the mean and up to `max_rank` other atoms, and the strengths of what it leaves.

    Each round adds what recurs in the residual and refits, and is undone if the evidence loses by it.
    """
    coding, best = code(samples.first_model(), samples.values), np.inf
    residual, strengths, is_wide = directions.Residual.of(coding), np.zeros(0), False
    while True:
        rank, gain = coding.model.rank, 0.0
        room = max(min(max_rank + 1, int(samples.known.sum())) - rank, 0)
        codes, found = residual.recurring(is_wide, min(max(32, 2 * rank), room + 4), rng)
        strengths = strengths if is_wide else found
        count = min(int((found > (directions.CLEAR if is_wide else 1)).sum()), room)
        if count or best == np.inf:
            trial = refit(residual.grown(codes[:, :count]), samples, tolerance, FREE).coding
            # Beside a clear direction a faint one cannot be judged, so it waits for the next round.
            if (
                model := directions.pruned(trial, _BEYOND_DOUBT if found[0] > directions.CLEAR else 1)
            ).rank < trial.model.rank:
                trial = code(model, samples.values, UNCONVERGED_SHARE)
            price = directions.cost(trial) / (int(np.count_nonzero(trial.z == trial.z)) or 1)
            if price < best + _SLACK:
                gain = best + _SLACK - price if trial.model.rank > rank else 0
                coding, best, residual = trial, price, directions.Residual.of(trial)
        is_worthwhile = gain > (ROUGH / 2 if tolerance >= ROUGH or is_costly(samples, coding.model) else 0)
        if is_wide and not is_worthwhile:
            return coding, strengths
        is_wide = not is_worthwhile


def _finish(method: Method, model: Model, samples: Samples, max_rank: int, tolerance: float) -> Fit:
    """Mend the features that need it, drop the atoms that do not, and take on the constraint."""
    fit = refit(model, samples, tolerance, FREE)
    if simpler := simplest(fit.coding):
        fit = refit(simpler, samples, tolerance, FREE)
    coding = fit.coding
    if (which := suspects(fit) | (samples.known & ~model.known)).any():
        model = mended(coding, samples.values, Features(coding.model, fit.summaries), which, FREE).model
        coding = (
            refit(model, samples, ROUGH, FREE).coding if (model.noise != coding.model.noise).any() else coding
        )
    fit = refit(directions.reduced(directions.pruned(coding), max_rank), samples, tolerance, FREE)
    return (
        fit
        if method.constraint == FREE
        else refit(
            method.applied_to(method.constraint.adopt(fit.coding, max_rank)),
            samples,
            tolerance,
            method.constraint,
        )
    )


def distinct_rows(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Rows with something in them. Noise recurs in a repeated sample, so each counts once, if that leaves enough."""
    some = values[:, :: 1 + values.shape[1] // 1024]
    marks = np.vecdot(np.where(np.isfinite(some), some, 0.5), rng.random(some.shape[1]))
    rows = np.flatnonzero(np.isfinite(values).any(axis=1))
    once = np.sort(rows[np.unique(marks[rows], return_index=True)[1]])
    return once if len(once) >= 64 else rows


def some_features(liveliness: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Some of the liveliest, in case the signal is in few, and the rest at random."""
    keys = np.where(liveliness > 0, 0, 1) + rng.random(len(liveliness))
    if count >= len(keys):
        return np.arange(len(keys))
    keys[np.argpartition(-liveliness, count // 4)[: count // 4]] = -1
    return np.sort(np.argpartition(keys, count)[:count])


def liveliness(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """How much each feature varies. The root keeps a few outliers from deciding it."""
    some = values[_spread_over(rows, 16)].astype(np.result_type(values, np.float32)) / 2
    steps = np.sqrt(np.abs(some - np.fmax.reduce(np.where(np.isfinite(some), some, np.nan))))
    return np.sum(steps, axis=0, where=np.isfinite(steps)) + np.isfinite(some).any(axis=0) * np.float32(1e-30)


def _spread_over(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).round().astype(int)]


def _start_tensor(
    method: Method,
    shape: tuple[int, ...],
    values: np.ndarray,
    distinct: np.ndarray,
    max_rank: int,
    rng: np.random.Generator,
) -> FirstFit:
    """Part of the indices along each dimension find the terms."""
    rows = _spread_over(distinct, int(np.clip(WHOLE // values.shape[1], 65, _LEAST_PART)))
    side = (
        bisect(range(2, _LEAST_PART), WHOLE, key=lambda side: np.minimum(shape, side).prod() * len(rows)) + 2
    )
    lively = liveliness(values, rows).reshape(shape)
    grid = [
        some_features(np.moveaxis(lively, mode, 0).reshape(size, -1).sum(axis=1), side, rng)
        for mode, size in enumerate(shape)
    ]
    model, summaries, loss, evidence = tensor_start.first_fit(method, values[rows], grid, max_rank, rng)
    return FirstFit(model, summaries, rows, loss, evidence)


def start(
    method: Method,
    values: np.ndarray,
    distinct: np.ndarray,
    max_rank: int,
    rng: np.random.Generator,
    is_all: bool = True,
) -> FirstFit:
    """From the `distinct` rows of `values`. Unless the fit `is_all` that there is, it may be rough."""
    if isinstance(method.constraint, RankOne):
        return _start_tensor(method, method.constraint.shape, values, distinct, max_rank, rng)
    n_features = values.shape[1]
    is_small = len(distinct) * n_features <= WHOLE and len(distinct) < 4096
    height, tolerance = (
        len(distinct) if is_small else _LEAST_PART,
        ROUGH / 12 if is_small and is_all else ROUGH,
    )
    width = n_features if is_small else max(2 * _LEAST_PART, WHOLE // 2 // len(distinct))
    # The more atoms there turn out to be, the more samples and features it takes.
    while True:
        rows = _spread_over(distinct, height)
        columns = (
            some_features(liveliness(values, rows), width, rng)
            if width < n_features
            else np.arange(n_features)
        )
        samples, sizes = (
            Samples.of(values[np.ix_(rows, columns)]),
            ((height, len(distinct)), (width, n_features)),
        )
        limit = min([max_rank, *(size // _PER_ATOM for size, full in sizes if size < full)])
        coding, strengths = _grow(samples, limit, tolerance, rng)
        if (wanted := method.constraint.rank_limit(coding, strengths)) < min(coding.model.rank, max_rank):
            max_rank = wanted
        elif coding.model.rank <= limit or limit == max_rank:
            break
        else:
            height, width = 4 * height, max(width, 4 * height)
    # A class needs many samples to outvote its outliers, and so does a narrow table to tell its noise levels.
    height = min(max(5 * _PER_ATOM * coding.model.rank, WHOLE // 8 // n_features), len(distinct))
    if height > 1.2 * len(rows):
        rows = _spread_over(distinct, height)
        samples = Samples.of(values[np.ix_(rows, columns)])
    coding, summaries, _ = _finish(method, coding.model, samples, max_rank, tolerance / 4)
    model, loss = coding.model, float(coding.loss.sum() / max(np.isfinite(samples.values).sum(), 1))
    found = np.linalg.svd(model.root @ (model.atoms / model.noise), compute_uv=False) * np.sqrt(
        summaries.count
    )
    evidence = np.r_[np.hypot(found / (np.sqrt(len(rows)) + np.sqrt(model.known.sum())), 1), strengths[:4]]
    if width < n_features:
        model, summaries = fit_features(
            coding, values if len(rows) == len(values) else values[rows], method.constraint
        )
    elif is_all:
        model = replace(model, regimes=fit_regimes(coding))
    return FirstFit(model, summaries, rows, loss, evidence)
