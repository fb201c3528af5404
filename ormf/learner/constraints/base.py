"""What the learner asks of a constraint, answered for factors that have none."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ormf.learner import directions
from ormf.learner.coding import Coding
from ormf.learner.model import Model
from ormf.learner.ridge import Atoms, Ridge
from ormf.learner.summaries import OwnGrams, Summaries


@dataclass(frozen=True)
class Constraint:
    """No constraint: the atoms have only their prior."""

    def fit_atoms(self, model: Model, summaries: Summaries, own: OwnGrams | None) -> Atoms:
        return Ridge(model, summaries).solve(own)

    def mean_weight(self, summaries: Summaries) -> np.ndarray | float:
        """The share of A that is each feature's."""
        return summaries.mean_weight

    def lengths(self, model: Model) -> np.ndarray:
        """Return what each atom is divided by for the stored dictionary. A user's own atoms keep their scale."""
        lengths = np.linalg.norm(model.atoms, axis=1) * (not model.is_given)
        return np.where(lengths > 0, lengths, 1)

    def rank_limit(self, coding: Coding, left: np.ndarray) -> int:
        """How many of the directions that were found without the constraint are worth an atom under it.

        `left` has the strengths of the next few."""
        return coding.model.rank

    def adopt(self, coding: Coding, max_rank: int) -> Model:
        """A first model under the constraint, from samples that were fitted without it."""
        return coding.model

    def newcomers(self, model: Model, fresh: Model, count: int, trail: float) -> np.ndarray:
        """Atoms to add to `model`, the best first and in its noise levels, for `count` samples that `fresh` fits.

        `trail` is the strength of what it leaves, which is 1 for noise."""
        axes, strengths = directions.outside(model, fresh, count)
        return axes[strengths > directions.CLEAR]

    def mixtures(self, atoms: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The codes that come nearest to each row of `targets`."""
        return np.linalg.lstsq(atoms.T, targets.T)[0].T

    def merged(self, model: Model, summaries: Summaries, n_old: int) -> tuple[Model, Summaries]:
        """A model that has just grown from `n_old` atoms, without those that the new ones make needless."""
        return model, summaries


FREE = Constraint()


@dataclass(frozen=True)
class Parts(Constraint):
    """What the constraints share under which each atom has a meaning of its own, and not only their span."""

    def newcomers(self, model: Model, fresh: Model, count: int, trail: float) -> np.ndarray:
        """Those of the fresh atoms that the present ones cannot express, each given those before it."""
        present, offered = (each.atoms * (model.known & fresh.known) / model.noise for each in (model, fresh))
        sizes = np.linalg.norm(fresh.root, axis=0) / directions.chance_code(model, fresh, count)
        for _ in offered:
            strengths = sizes * np.linalg.norm(offered - self.mixtures(present, offered) @ present, axis=1)
            if strengths.max() <= directions.CLEAR + 4 * (trail - 1):  # or it is one more step of the trail
                break
            present = np.vstack([present, offered[np.argmax(strengths)]])
        return present[model.rank :]

    def merged(self, model: Model, summaries: Summaries, n_old: int) -> tuple[Model, Summaries]:
        """An atom that turns out to be a mixture gives its place to the last, and its codes to its parts."""
        for k in range(n_old):
            if model.rank == n_old:
                break
            kept = np.eye(model.rank)[[*range(k), -1, *range(k + 1, model.rank - 1)]]
            scaled, carry = model.atoms / model.noise, kept.T.copy()
            carry[k] = self.mixtures(kept @ scaled, scaled[k, None])
            lost = np.sum((scaled[k] - carry[k] @ kept @ scaled) ** 2) * summaries.moments[k, k]
            if lost <= model.rank * summaries.count:  # no more than the codes' own error
                model = model.combined(kept).with_codes(
                    model.mean @ carry, carry.T @ model.covariance @ carry
                )
                summaries = summaries.turned(carry.T)
        return model, summaries
