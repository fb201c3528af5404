"""What a learner asks of its noise model. These are the answers for noise that is added to the values."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ormf.batches import dense
from ormf.kernels.reference import Array
from ormf.learner import holdout
from ormf.learner.coding import Coder
from ormf.learner.encoding import Encoder
from ormf.learner.model import Method, Model
from ormf.learner.review import Misfits, review
from ormf.learner.sizes import row_blocks
from ormf.learner.start import Start, distinct_rows, start
from ormf.learner.summaries import Summaries, summarise
from ormf.learner.update import update

Summariser = Callable[[Array], tuple[Summaries, np.ndarray]]


class Steps:
    encoder_type = Encoder

    def prepared(self, batch: Array) -> Array:
        """In the form that the other methods take."""
        return dense(batch)

    def blocks(self, model: Model, batch: Array) -> list[slice]:
        return row_blocks(batch.shape, model.method.device)

    def summariser(self, model: Model, haste: float) -> Summariser:
        """Steps 1 and 2 for one block. It also gives each sample's loss."""
        coder = Coder(model, haste)

        def summarise_block(block: Array) -> tuple[Summaries, np.ndarray]:
            coding = coder(block)
            return summarise(coding), coding.loss

        return summarise_block

    def update(self, model: Model, summaries: Summaries) -> tuple[Model, Summaries]:
        return update(model, summaries)

    def misfits(self, model: Model, batch: Array, losses: np.ndarray, summaries: Summaries) -> Misfits:
        return Misfits.of(model, batch, losses, summaries)

    def surprise(self, model: Model, summaries: Summaries, misfits: Misfits) -> np.ndarray:
        return misfits.surprise(model, summaries)

    def review(
        self,
        model: Model,
        summaries: Summaries,
        misfits: Misfits,
        surprise: np.ndarray,
        most: int,
        rng: np.random.Generator,
    ) -> tuple[Model, Summaries] | None:
        return review(model, summaries, misfits, surprise, most, rng)

    def set_aside(self, values: Array, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray] | None:
        """The entries to test the model on, if it is tested so."""
        return holdout.set_aside(values, rng)

    def start(
        self,
        method: Method,
        pilot: Array,
        rank: int | None,
        most: int,
        rng: np.random.Generator,
        whole: Array,
    ) -> Start:
        """`whole` is the pilot with the entries that were set aside."""
        return start(method, pilot, distinct_rows(whole, rng), most, rng)


def steps_of(method: Method) -> Steps:
    """A noise model that changes more than the weights has answers of its own."""
    return method.noise_model if isinstance(method.noise_model, Steps) else Steps()
