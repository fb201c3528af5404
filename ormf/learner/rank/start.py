"""The first model, from samples from all over the input: which of them are searched, and the last fit."""

from __future__ import annotations

from bisect import bisect
from dataclasses import replace

import numpy as np

from ormf.learner.coder import code
from ormf.learner.constraints import FREE, RankOne
from ormf.learner.features import Features, fit_features, mended, suspects
from ormf.learner.first_fit import FirstFit
from ormf.learner.fitting import ROUGH, Fit, Samples, refit
from ormf.learner.method import Method
from ormf.learner.model import Model
from ormf.learner.rank import tensor_start
from ormf.learner.rank.matrix import MatrixSearch
from ormf.learner.regimes import fit_regimes

WHOLE = 2**19
"""So many entries are fitted whole. Of more, a part finds the codes."""
_LEAST_PART = 512
_PER_ATOM = 8  # samples and features that finding an atom takes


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
    return replace(tensor_start.first_fit(method, values[rows], grid, max_rank, rng), rows=rows)


def _last_fit(method: Method, model: Model, samples: Samples, max_rank: int, tolerance: float) -> Fit:
    """Refit with nothing hidden, mend the features that need it, and take on the constraint."""
    coding, summaries, *_ = fit = refit(model, samples, tolerance, FREE)
    if (which := suspects(fit) | (samples.known & ~model.known)).any():
        model = mended(coding, samples.values, Features(coding.model, summaries), which, FREE).model
        fit = refit(model, samples, tolerance, FREE) if (model.noise != coding.model.noise).any() else fit
    if method.constraint == FREE:
        return fit
    model = method.applied_to(method.constraint.adopt(fit.coding, max_rank))
    return refit(model, samples, tolerance, method.constraint)


def start(
    method: Method,
    values: np.ndarray,
    distinct: np.ndarray,
    max_rank: int,
    rng: np.random.Generator,
    is_all: bool = True,
) -> FirstFit:
    """Fit the `distinct` rows of (samples, features). Unless the fit `is_all` that there is, it may be rough."""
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
        columns = some_features(liveliness(values, rows), width, rng)
        sizes, searched = ((height, len(distinct)), (width, n_features)), values[np.ix_(rows, columns)]
        limit = min([max_rank, *(size // _PER_ATOM for size, full in sizes if size < full)])
        trial = (search := MatrixSearch.on(searched, limit, tolerance, rng, method.finds_rank)).grown()
        left = trial.fit.recurring(False, 4, rng)[1]
        wanted = method.constraint.rank_limit(trial.fit.coding, left) if method.finds_rank else max_rank
        if wanted < min(trial.rank, max_rank):
            max_rank = wanted
        elif trial.rank <= limit or limit == max_rank:
            break
        else:
            height, width = 4 * height, max(width, 4 * height)
    trial = search.shrunk(trial)
    # A class needs many samples to outvote its outliers, and so does a narrow table to tell its noise levels.
    height = min(max(5 * _PER_ATOM * trial.rank, WHOLE // 8 // n_features), len(distinct))
    rows = _spread_over(distinct, height) if height > 1.2 * len(rows) else rows
    samples = Samples.of(values[np.ix_(rows, columns)])
    coding, summaries, _, model = _last_fit(method, trial.fit.coding.model, samples, max_rank, tolerance / 2)
    summaries = summaries.moved(model.atoms - coding.model.atoms, summaries.mean_weight)
    loss = float(coding.loss.sum() / max(np.isfinite(samples.values).sum(), 1))
    held_out = search.hidden.errors(
        trial.residuals, coding if len(rows) == len(searched) else code(model, searched)
    )
    found = np.linalg.svd(model.root @ (model.atoms / model.noise), compute_uv=False) * np.sqrt(
        summaries.count
    )
    evidence = np.r_[np.hypot(found / (np.sqrt(len(rows)) + np.sqrt(model.known.sum())), 1), left]
    if width < n_features:
        model, summaries = fit_features(
            coding, values if len(rows) == len(values) else values[rows], method.constraint
        )
    elif is_all:
        model = replace(model, regimes=fit_regimes(coding))
    return FirstFit(model, summaries, rows, loss, evidence, held_out)
