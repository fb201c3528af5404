"""Noise that is added to the values: Gaussian in its core, and heavy-tailed outside."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ormf.batches import dense
from ormf.errors import OrmfError
from ormf.kernels.reference import Array
from ormf.learner import holdout
from ormf.learner.backends import Backend, Cpu
from ormf.learner.coder import UNCONVERGED_SHARE
from ormf.learner.evidence import Evidence
from ormf.learner.first_fit import FirstFit
from ormf.learner.gaussian_encoder import GaussianEncoder
from ormf.learner.likelihoods.base import Digest, Likelihood
from ormf.learner.method import Method
from ormf.learner.misfits import Misfits
from ormf.learner.model import Model
from ormf.learner.rank import review
from ormf.learner.rank.start import distinct_rows, start
from ormf.learner.summaries import Summaries
from ormf.learner.update import update

_ENOUGH = 256  # samples for each atom, which leave it an error of a sixteenth of the noise


@dataclass(frozen=True)
class Gaussian(Likelihood[Model, Summaries]):
    method: Method
    backend: type[Backend] = Cpu

    name, keeps_sparse, model_type, summaries_type = "gaussian", False, Model, Summaries

    def prepared(self, batch: Array) -> np.ndarray:
        return np.asarray(dense(batch))

    def check(self, values: np.ndarray) -> None:
        if not self.method.prior.nonneg:
            return
        # Noise and outliers may dip below zero. Data whose body does has no non-negative factors.
        limit = np.quantile(np.abs(values), 0.9)
        values = np.clip(values, -limit, limit)
        if np.sum(np.minimum(values, 0) ** 2) > 0.15 * np.sum(values**2):
            share = np.mean(values < 0)
            raise OrmfError(
                f"{share:.0%} of the values are negative, so non-negative factors cannot fit; drop nonneg."
            )

    def start(self, pilot: np.ndarray, rank: int | None, max_rank: int, rng: np.random.Generator) -> FirstFit:
        return start(self.method, pilot, distinct_rows(pilot, rng), max_rank, rng)

    def digester(self, model: Model) -> Callable[..., Digest[Summaries]]:
        # The published algorithm solves every sample's problem to the end.
        backend = self.backend(model, UNCONVERGED_SHARE if model.loss.learns_noise else 0.0)

        def digest(batch: np.ndarray, evidence: Evidence | None = None) -> Digest[Summaries]:
            summaries, losses = backend.digest(batch, evidence)
            return Digest(summaries, review.misfits_of(model, batch, losses, summaries), float(losses.sum()))

        return digest

    def update(self, model: Model, summaries: Summaries) -> tuple[Model, Summaries]:
        return update(model, summaries, self.method.constraint)

    def surprise(self, model: Model, summaries: Summaries, misfits: Misfits) -> np.ndarray:
        return review.surprise_at(model, summaries, misfits)

    def review(
        self,
        model: Model,
        summaries: Summaries,
        misfits: Misfits,
        surprise: np.ndarray,
        max_rank: int,
        rng: np.random.Generator,
    ) -> tuple[Model, Summaries] | None:
        return review.review(self.method, model, summaries, misfits, surprise, max_rank, rng)

    def encoder(self, model: Model, rank: int) -> GaussianEncoder:
        return GaussianEncoder(model, rank, constraint=self.method.constraint, backend=self.backend)

    def restored(self, **values: Any) -> Model:
        return self.method.applied_to(Model(**values))

    def held_out(self, model: Model, batch: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
        errors = holdout.errors(model, batch, rng)
        return None if np.isnan(errors[0]) else errors

    def spare_factor(self, model: Model, summaries: Summaries) -> int:
        return int(summaries.weight[model.known].min() // (_ENOUGH * (model.rank + 1)))
