"""The first model of a tensor: outer products are added while the residual has one, and all are refitted.

A free start would not do. Each feature alone may have too few samples to fit, or to tell an outlier by.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np

from ormf.learner.coder import code
from ormf.learner.constraints.nonneg import NonNegative
from ormf.learner.constraints.outer import Factor, products
from ormf.learner.constraints.rank_one import RankOne
from ormf.learner.fitting import Samples
from ormf.learner.method import Method
from ormf.learner.model import Model
from ormf.learner.rank.directions import CLEAR, TRAIL
from ormf.learner.rank.terms import Terms
from ormf.learner.sizes import row_blocks
from ormf.learner.summaries import Summaries, summarise
from ormf.learner.update import update

_ROUGH, _FINE = 0.2, 0.02
_LEAST_SUPPORT = 0.5
_WIDE_GAP = 25  # terms that overlap have less support each, so narrower gaps mean nothing


def _clear_parts(terms: Terms) -> np.ndarray | None:
    """The terms that stand far above a trail of others which has next to none of the variation, if any do."""
    ranking = np.argsort(-terms.support(), kind="stable")
    support, variation = (
        terms.support()[ranking],
        np.sum(((terms.fit - terms.fit.mean(axis=0)) / terms.noise) ** 2),
    )
    for count in range(terms.rank - 3, 0, -1):
        if support[count - 1] > _WIDE_GAP * support[count]:
            return ranking[:count] if support[count:].sum() * terms.edge < TRAIL * variation else None
    return None


def _grown(terms: Terms, max_rank: int, finds_rank: bool, rng: np.random.Generator) -> Terms:
    while terms.rank < max_rank:
        lines, energies = terms.recurring(min(1 + terms.rank // 4, max_rank - terms.rank), rng)
        is_found = (energies > 1) | (terms.rank == 0)
        if not is_found.any():
            break
        if finds_rank and terms.rank and (parts := _clear_parts(terms)) is not None:
            return terms.only(parts)
        trial = terms.grown([each[:, is_found] for each in lines]).settled(_ROUGH)
        # A strong term that gains little has not found its place yet, and the next may free it.
        if 0 < terms.rank >= np.sum(trial.support() > CLEAR**2) and trial.is_no_better(terms):
            break
        terms = trial
    return terms


def _pruned(terms: Terms) -> Terms:
    """Without the weakest term, for as long as the others can make up for it. The strongest comes first."""
    terms = terms.settled(_FINE)
    while terms.rank > 1:
        ranking = np.argsort(-terms.support(), kind="stable")
        fewer = terms.only(ranking[:-1])
        if terms.support().min() < _LEAST_SUPPORT:
            terms = fewer.swept(0.0, list(range(terms.values.ndim)))[0]
        elif terms.is_no_better(fewer := fewer.settled(_FINE)):
            terms = fewer
        else:
            break
    sizes = np.prod([np.linalg.norm(each.mean, axis=0) for each in terms.factors], axis=0)
    return terms.only(np.argsort(-sizes, kind="stable"))


def _upright(terms: Terms) -> Terms:
    """With each feature factor mostly positive, and the signs in the codes."""
    signs = [np.where(np.sum(each.mean**3, axis=0) < 0, -1, 1) for each in terms.factors[1:]]
    pairs = zip(terms.factors, [np.prod(signs, axis=0), *signs], strict=True)
    return replace(
        terms, factors=[Factor(f.mean * sign, f.covariance * np.outer(sign, sign)) for f, sign in pairs]
    )


def _on_grid(cube: np.ndarray, grid: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The values at these indices of each feature dimension, and the least noise that each feature can have."""
    values = cube[np.ix_(np.arange(len(cube)), *grid)]
    samples = Samples.of(values.reshape(len(values), -1))
    return samples.values.astype(np.float64).reshape(values.shape), samples.floor


def _whole_factor(terms: Terms, cube: np.ndarray, grid: list[np.ndarray], mode: int) -> np.ndarray:
    """The rows for all indices of a feature dimension, a grid's worth at a time, under the other factors."""
    size, factors, rows = cube.shape[mode], list(terms.factors), []
    if size == len(grid[mode - 1]):
        return factors[mode].mean
    count = -(-size // len(grid[mode - 1]))
    pieces = [np.arange(first, size, count) for first in range(count)]
    for piece in pieces:
        factors[mode] = Factor(*(each[: len(piece)] for each in terms.factors[mode]))
        values, floor = _on_grid(cube, [*grid[: mode - 1], piece, *grid[mode:]])
        rows.append(
            Terms.unfitted(values, floor, factors, terms.nonneg).settled(_ROUGH, [mode]).factors[mode].mean
        )
    return np.vstack(rows)[np.argsort(np.concatenate(pieces))]


def _model(method: Method, terms: Terms, cube: np.ndarray, grid: list[np.ndarray]) -> Model:
    codes, modes = terms.factors[0], range(1, cube.ndim)
    factors = [_whole_factor(terms, cube, grid, mode) for mode in modes]
    some = slice(None, None, 1 + len(cube) // max(terms.values.size // cube[0].size + 1, 8))
    values, floor = _on_grid(cube[some], [np.arange(size) for size in cube.shape[1:]])
    whole = Terms.unfitted(
        values, floor, [Factor.certain(each) for each in (codes.mean[some], *factors)], False
    )
    noise, is_seen = whole.noise_levels(), np.isfinite(cube).any(axis=0)
    # A feature that was never observed follows from its indices, if each of those was.
    known = products(
        [
            np.moveaxis(is_seen, mode - 1, 0).reshape(cube.shape[mode], -1).any(axis=1)[:, None]
            for mode in modes
        ]
    )[0]
    model = method.applied_to(
        Model.certain(products(factors) * known, noise, whole.least_noise(noise), known)
    )
    apart = codes.mean - codes.mean.mean(axis=0)
    return model.with_codes(
        codes.mean.mean(axis=0), apart.T @ apart / len(apart) + codes.covariance.mean(axis=0)
    )


def first_fit(
    method: Method, values: np.ndarray, grid: list[np.ndarray], max_rank: int, rng: np.random.Generator
) -> tuple[Model, Summaries, float, np.ndarray]:
    """With the mean loss of an entry, and the strength of each atom and of the next few outer products."""
    constraint = method.constraint
    assert isinstance(constraint, RankOne)
    cube = values.reshape(len(values), *constraint.shape)
    part, floor = _on_grid(cube, grid)
    terms = Terms.unfitted(part, floor, [Factor.certain(np.zeros((size, 0))) for size in part.shape], False)
    terms = _upright(_pruned(_grown(terms, max_rank, constraint.finds_rank, rng)))
    if isinstance(constraint, NonNegative):
        factors = [each._replace(mean=np.abs(each.mean)) for each in terms.factors]
        terms = _pruned(Terms.unfitted(part, floor, factors, True))
    model = _model(method, terms, cube, grid)
    for _ in range(2):
        codings = (code(model, values[rows]) for rows in row_blocks(values.shape))
        parts, losses = zip(*((summarise(each), each.loss.sum()) for each in codings), strict=True)
        model, summaries = update(model, reduce(add, parts), constraint)
    evidence = np.sqrt(np.r_[np.sort(terms.support())[::-1], terms.recurring(3, rng)[1]])
    return model, summaries, float(sum(losses) / max(np.isfinite(values).sum(), 1)), evidence
