"""What the search for the rank proposes for a matrix under Gaussian noise."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from ormf.learner import directions
from ormf.learner.coding import Coding
from ormf.learner.constraints import FREE
from ormf.learner.directions import CLEAR, Residual
from ormf.learner.fitting import ROUGH, Samples, code_tempered, is_costly, refit
from ormf.learner.holdout import Hidden
from ormf.learner.model import Model
from ormf.learner.rank import narrow
from ormf.learner.search import Prediction, Rule

SLIGHT = 0.06
"""A gain of fewer nats for each hidden entry is not worth another round of a rough search."""

Trial = Prediction[Residual]


@dataclass
class MatrixSearch:
    values: np.ndarray
    """The samples, as (samples, features), with gaps for the `hidden` entries."""
    hidden: Hidden
    rule: Rule
    max_rank: int
    tolerance: float
    rng: np.random.Generator
    finds_rank: bool
    is_spent: bool = False
    """Whether the last round gained too little for the time that another would take."""
    last_gain: float = 0.0
    """That round's, for each atom and hidden entry."""

    @classmethod
    def on(
        cls,
        values: np.ndarray,
        max_rank: int,
        tolerance: float,
        rng: np.random.Generator,
        finds_rank: bool = True,
    ) -> MatrixSearch:
        hidden, seen = Hidden.among(values, rng), np.isfinite(values).sum(axis=0)
        rule = Rule.of(int(np.count_nonzero(seen)) * finds_rank, len(values), len(hidden.rows), seen)
        return cls(hidden.blanked(values), hidden, rule, max_rank, tolerance, rng, finds_rank)

    @cached_property
    def samples(self) -> Samples:
        return Samples.of(self.values)

    def _tried(self, coding: Coding) -> Trial:
        (rows, columns, _), model = self.hidden, coding.model
        variance = 1 + np.broadcast_to(coding.variance, coding.z.shape)[rows, columns]
        spread = model.noise[columns] * np.sqrt(variance / np.maximum(coding.row_weight[rows], 1e-12))
        return Prediction(
            Residual(coding), model.rank, self.hidden.residuals(coding) * model.known[columns], spread
        )

    def coded(self, model: Model) -> Trial:
        return self._tried(code_tempered(model, self.values))

    def _refitted(self, model: Model) -> Trial:
        return self._tried(refit(model, self.samples, self.tolerance, FREE).coding)

    def proposed(self, is_wide: bool, present: Trial, least: float) -> Model | None:
        """Add the directions that recur in the residual, and are stronger than `least` where noise reaches 1.

        `is_wide` is as for `Residual.recurring`."""
        # The mean is an atom of its own until the end, when it may be folded into the others.
        room = min(self.max_rank + 1, int(present.fit.coding.model.known.sum())) - present.rank
        if room <= 0:
            return None
        if is_wide and (model := present.fit.grown_for_wild(min(room, 4), self.rng)):
            return model
        codes, strengths = present.fit.recurring(is_wide, min(max(32, 2 * present.rank), room), self.rng)
        return present.fit.grown(codes[:, strengths > least]) if strengths[0] > least else None

    def _more(self, is_wide: bool, present: Trial) -> Trial | None:
        if self.is_spent and (not is_wide or is_costly(present.fit.coding)):
            return None
        if not (model := self.proposed(is_wide, present, CLEAR if is_wide else 1)):
            return None
        trial = self._refitted(model)
        gain = trial.gain_over(present) / max(len(trial.spread), 1)
        before, self.last_gain = self.last_gain, gain / (trial.rank - present.rank)
        # Towards a true rank each atom gains more than the last, and along an endless trail less.
        least = min(before, SLIGHT / 2) if self.finds_rank else SLIGHT / trial.rank
        is_trail = is_costly(trial.fit.coding) and self.last_gain < least
        self.is_spent = is_trail or (gain < SLIGHT and self.tolerance >= ROUGH and not is_wide)
        # Useless directions must not take a useful one down with them.
        return self.rule.shrunk(trial, self._trimmed) if gain < SLIGHT else trial

    def _trimmed(self, present: Trial) -> Trial | None:
        """Propose to drop the weakest principal directions, if they add too little to the prediction."""
        coding, (rows, columns, _) = present.fit.coding, self.hidden
        parts = coding.u.T.astype(np.float32)[:, rows] * coding.whitened.basis[:, columns]
        tails = parts[::-1].cumsum(axis=0)[::-1] * coding.model.noise[columns]
        rank = self.rule.enough(replace(present, residuals=present.residuals + tails).gain_over(present))
        fit = (
            self._refitted if present.rank - rank > 4 else self.coded
        )  # many atoms have bent the noise levels
        return fit(directions.pruned(coding, rank - 1)) if rank < present.rank else None

    def _analysed(self, trial: Trial, rank: int) -> Trial | None:
        """Propose a factor analysis of a narrow table. It fills the gaps from the last model, so it is repeated."""
        for _ in range(1 + (self.tolerance < ROUGH)):
            if not (model := narrow.analysed(trial.fit.coding, rank)):
                return None
            trial = self.coded(model)
        return trial

    def grown(self) -> Trial:
        """Begin with each feature's median, and add atoms for as long as the rule takes them."""
        first = self.coded(self.samples.first_model())
        return self.rule.grown(first, partial(self._more, False), partial(self._more, True))

    def shrunk(self, trial: Trial) -> Trial:
        """Drop the atoms that the rule can do without, and the mean if it lies in the others' span or has no room."""
        trial = self.rule.shrunk(trial, self._trimmed)
        ranks = itertools.count(trial.rank, -1)
        trial = self.rule.shrunk(trial, lambda present: self._analysed(present, next(ranks)))
        if trial.rank == 1:
            return trial
        folded = self.coded(directions.reduced(trial.fit.coding, min(trial.rank - 1, self.max_rank)))
        return folded if trial.rank > self.max_rank or self.rule.prefers(folded, trial) else trial
