"""The first model of a tensor: outer products are added while the residual has one, and all are refitted.

A free start would not do. Each feature alone may have too few samples to fit, or to tell an outlier by.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add

import numpy as np

from ormf.learner.coder import code
from ormf.learner.constraints.nonneg import NonNegative
from ormf.learner.constraints.outer import Factor, products
from ormf.learner.constraints.rank_one import RankOne
from ormf.learner.first_fit import FirstFit
from ormf.learner.fitting import Samples
from ormf.learner.holdout import Hidden
from ormf.learner.losses import CUTOFF
from ormf.learner.method import Method
from ormf.learner.model import Model
from ormf.learner.rank.terms import Terms
from ormf.learner.search import TRAIL, WIDE_GAP, Prediction, Rule, count_parts
from ormf.learner.sizes import row_blocks
from ormf.learner.summaries import summarise
from ormf.learner.update import update

_ROUGH, _FINE = 0.2, 0.02
_REFITTED_TRAIL = TRAIL / 5
"""The same share, once the parts have been refitted and have taken up most of it."""

Trial = Prediction[Terms]


@dataclass
class _Search:
    """The proposals for a tensor, whose terms have gaps for the `hidden` entries."""

    hidden: Hidden
    finds_rank: bool
    max_rank: int
    rng: np.random.Generator
    path: dict[int, np.ndarray] = field(default_factory=dict)
    """The hidden residuals at each rank so far."""
    parts: Trial | None = None
    """The terms before a trail, once one has shown."""

    def tried(self, terms: Terms) -> Trial:
        rows, columns, values = self.hidden
        return Prediction(terms, terms.rank, values - terms.fit[rows, columns], terms.noise[columns])

    def more(self, present: Trial) -> Trial | None:
        """Propose the outer products of the residual that are stronger than noise can make them."""
        self.path[present.rank] = present.residuals
        self.parts = self.parts or (
            self._before_trail(present) if self.finds_rank and present.rank > 5 else None
        )
        if self.parts or present.rank >= self.max_rank:
            return None
        count = min(1 + present.rank // 5, self.max_rank - present.rank)
        lines, energies = present.fit.recurring(count, self.rng)
        if not (is_found := (energies > 1) | (present.rank == 0)).any():
            return None
        return self.tried(present.fit.grown([each[:, is_found] for each in lines]).settled(_ROUGH))

    def fewer(self, present: Trial) -> Trial:
        return self.tried(present.fit.strongest(present.rank - 1).settled(_ROUGH))

    def _before_trail(self, present: Trial) -> Trial | None:
        """A term's energy is by how much it has lowered the squared error of the hidden entries, outliers aside."""
        terms, is_regular = present.fit, np.abs(present.residuals) < 4 * CUTOFF * present.spread
        errors = [np.sum((each / present.spread)[is_regular] ** 2) for each in self.path.values()]
        steps, unit = np.diff([*self.path]), terms.edge * max(is_regular.sum(), 1) / terms.values.size
        energies = np.sort(np.repeat(np.maximum(-np.diff(errors), 0) / steps / unit, steps))[::-1]
        # A gap at the last term is unknown yet, so the next is taken to be as strong.
        padded, most = np.r_[energies, energies[-1:]], TRAIL * energies.sum()
        while (count := count_parts(padded, most, WIDE_GAP)) < terms.rank:
            parts = terms.strongest(count).settled(_ROUGH)
            trail, whole = (np.var(e / terms.noise, axis=0).sum() for e in (terms.fit - parts.fit, terms.fit))
            if trail < _REFITTED_TRAIL * whole:
                return self.tried(parts)
            most = padded[count:].sum() - padded[count] / 2 - 1  # so that only later gaps count
        return None

    def best(self, nothing: Terms, rule: Rule) -> Trial:
        first = self.more(self.tried(nothing))
        assert first is not None
        trial = rule.grown(first, self.more, self.more)
        return rule.shrunk(self.parts or trial, self.fewer)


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
) -> FirstFit:
    """Find the terms on the `grid` of each feature dimension's indices, and extend them to all features."""
    constraint = method.constraint
    assert isinstance(constraint, RankOne)
    cube = values.reshape(len(values), *constraint.shape)
    part, floor = _on_grid(cube, grid)
    hidden = Hidden.among(flat := part.reshape(len(part), -1), rng)
    rule = Rule.of(
        sum(part.shape) * method.finds_rank, len(part), len(hidden.rows), np.isfinite(flat).sum(axis=0)
    )
    rule = replace(rule, n_samples=1)  # a term can copy a line of entries, however many samples there are
    nothing = [Factor.certain(np.zeros((size, 0))) for size in part.shape]
    blind = Terms.unfitted(hidden.blanked(flat).reshape(part.shape), floor, nothing, False)
    trial = _Search(hidden, method.finds_rank, max_rank, rng).best(blind, rule)
    terms = _upright(replace(trial.fit, values=part).settled(_FINE))
    if isinstance(constraint, NonNegative):
        factors = [each._replace(mean=np.abs(each.mean)) for each in terms.factors]
        terms = Terms.unfitted(part, floor, factors, True).settled(_FINE)
    sizes = np.prod([np.linalg.norm(each.mean, axis=0) for each in terms.factors], axis=0)
    model = _model(method, terms.only(np.argsort(-sizes, kind="stable")), cube, grid)
    for _ in range(2):
        codings = (code(model, values[rows]) for rows in row_blocks(values.shape))
        parts, losses = zip(*((summarise(each), each.loss.sum()) for each in codings), strict=True)
        model, summaries = update(model, reduce(add, parts), constraint)
    evidence = np.sqrt(np.r_[np.sort(terms.support())[::-1], terms.recurring(3, rng)[1]])
    columns = np.ravel_multi_index(np.ix_(*grid), constraint.shape).ravel()
    held_out = hidden.errors(trial.residuals, code(model.select(columns), values[:, columns]))
    loss = float(sum(losses) / max(np.isfinite(values).sum(), 1))
    return FirstFit(model, summaries, np.arange(len(values)), loss, evidence, held_out)
