"""The noise of counts, whose variance follows their mean.

No entries are set aside, since nearly all would be zeros. Nor are samples ever spare, since a rare feature is
observed in every sample and counted in few.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np
from scipy.sparse import csr_array

from ormf.batches import compressed, only_counts
from ormf.errors import OrmfError
from ormf.kernels.reference import Array
from ormf.learner.counts import em, growth
from ormf.learner.counts.encoding import CountEncoder
from ormf.learner.counts.model import CountModel, CountSummaries
from ormf.learner.counts.recognition import STRAY
from ormf.learner.counts.start import start
from ormf.learner.first_fit import FirstFit
from ormf.learner.likelihoods.base import Digest, Likelihood
from ormf.learner.misfits import Misfits
from ormf.learner.sizes import SPARSE_VALUES


@dataclass(frozen=True)
class Poisson(Likelihood[CountModel, CountSummaries]):
    coder_type: type[em.CountCoder] = em.CountCoder

    name, keeps_sparse, model_type, summaries_type = "poisson", True, CountModel, CountSummaries

    def prepared(self, batch: Array) -> csr_array:
        return only_counts(compressed(batch))

    def check(self, values: np.ndarray) -> None:
        if (share := np.mean(values < 0)) > STRAY:
            raise OrmfError(
                f"{share:.0%} of the values are negative, so they are not counts; give noise gaussian."
            )

    def start(self, pilot: csr_array, rank: int | None, max_rank: int, rng: np.random.Generator) -> FirstFit:
        step = 1 + pilot.nnz // max(2 * SPARSE_VALUES, 32 * (rank or 16) * pilot.shape[1])
        rows = np.arange(0, pilot.shape[0], step)
        return replace(start(pilot[rows], rank, max_rank, rng), rows=rows)

    def digester(self, model: CountModel) -> Callable[..., Digest[CountSummaries]]:
        coder = self.coder_type(model)

        def summarise(block: csr_array, coding: em.Coded) -> tuple[CountSummaries, np.ndarray]:
            return coder.summarise(coding), coder.losses(coding) * block.shape[1]

        def digest(batch: csr_array) -> Digest[CountSummaries]:
            parts, each_loss = zip(*coder.each_block(batch, summarise), strict=True)
            summaries, losses = reduce(add, parts), np.concatenate(each_loss)
            return Digest(summaries, growth.misfits_of(model, batch, losses, summaries), float(losses.sum()))

        return digest

    def update(self, model: CountModel, summaries: CountSummaries) -> tuple[CountModel, CountSummaries]:
        return em.update(model, summaries)

    def surprise(self, model: CountModel, summaries: CountSummaries, misfits: Misfits) -> np.ndarray:
        return growth.surprise(model, summaries, misfits)

    def review(
        self,
        model: CountModel,
        summaries: CountSummaries,
        misfits: Misfits,
        surprise: np.ndarray,
        max_rank: int,
        rng: np.random.Generator,
    ) -> tuple[CountModel, CountSummaries] | None:
        return growth.review(model, summaries, misfits, surprise, max_rank, rng)

    def encoder(self, model: CountModel, rank: int) -> CountEncoder:
        return CountEncoder(model, rank, coder_type=self.coder_type)
