"""The noise model for counts."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ormf.batches import compressed, only_counts, sparse_blocks
from ormf.kernels.reference import Array
from ormf.learner.counts import em, growth
from ormf.learner.counts.encoding import CountEncoder
from ormf.learner.counts.start import start
from ormf.learner.model import Method, Model
from ormf.learner.noise import NoiseModel
from ormf.learner.sizes import SPARSE_VALUES
from ormf.learner.start import Start
from ormf.learner.steps import Steps, Summariser
from ormf.learner.summaries import Summaries


@dataclass(frozen=True)
class Poisson(NoiseModel, Steps):
    encoder_type = CountEncoder
    update = staticmethod(em.update)
    misfits = staticmethod(growth.misfits_of)
    surprise = staticmethod(growth.surprise)
    review = staticmethod(growth.review)

    def prepared(self, batch: Array) -> Array:
        return only_counts(compressed(batch))

    def blocks(self, model: Model, batch: Array) -> list[slice]:
        return sparse_blocks(batch)

    def summariser(self, model: Model, haste: float) -> Summariser:
        coder = em.CountCoder(model)

        def summarise_block(block: Array) -> tuple[Summaries, np.ndarray]:
            coding = coder(block)
            return coder.summarise(coding), coder.losses(coding) * block.shape[1]

        return summarise_block

    def start(
        self,
        method: Method,
        pilot: Array,
        rank: int | None,
        most: int,
        rng: np.random.Generator,
        whole: Array,
    ) -> Start:
        rows = np.arange(
            0, pilot.shape[0], 1 + pilot.nnz // max(2 * SPARSE_VALUES, 32 * (rank or 16) * pilot.shape[1])
        )
        return replace(start(method, pilot[rows], rank, most, rng), rows=rows)

    def set_aside(self, values: Array, rng: np.random.Generator) -> None:
        """A thousand entries would be nearly all zeros, and tell nothing."""
