"""What a learner asks of a likelihood."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from ormf.kernels.reference import Array
from ormf.learner.encoding import Encoder
from ormf.learner.first_fit import FirstFit
from ormf.learner.misfits import Misfits
from ormf.learner.sums import Sums

M = TypeVar("M")
S = TypeVar("S", bound=Sums)


@dataclass(frozen=True)
class Digest(Generic[S]):
    """All that a step needs of some samples. Digests under one model add."""

    summaries: S
    misfits: Misfits
    loss: float

    def __add__(self, other: Digest[S]) -> Digest[S]:
        return Digest(self.summaries + other.summaries, self.misfits + other.misfits, self.loss + other.loss)

    def standing_for(self, count: int) -> Digest[S]:
        """Weigh these samples as the `count` that they were drawn from, and let go of their values."""
        misfits, factor = self.misfits, count / self.misfits.count
        sums = replace(misfits, rows=misfits.rows[:0].copy(), losses=np.zeros(0), sums=misfits.sums * factor)
        return Digest(self.summaries * factor, replace(sums, count=count), self.loss * factor)


class Likelihood(ABC, Generic[M, S]):
    """`M` is its model, and `S` its summaries."""

    name: ClassVar[str]
    keeps_sparse: ClassVar[bool]
    """Whether its time and memory follow a sparse input's non-zeros."""
    model_type: ClassVar[Any]
    summaries_type: ClassVar[Any]

    @abstractmethod
    def prepared(self, batch: Array) -> Array:
        """Return a dense or a sparse batch in the form that the other methods take."""

    @abstractmethod
    def check(self, values: np.ndarray) -> None:
        """Refuse data of which these are some of the finite values, if it cannot be fitted."""

    @abstractmethod
    def start(self, pilot: Array, rank: int | None, max_rank: int, rng: np.random.Generator) -> FirstFit:
        """Fit a first model to samples from all over the input."""

    @abstractmethod
    def digester(self, model: M) -> Callable[..., Digest[S]]:
        """Return the function that codes and summarises a prepared batch. Any thread may call it."""

    @abstractmethod
    def update(self, model: M, summaries: S) -> tuple[M, S]:
        """Return the model that the summaries call for, and the summaries as they are under it."""

    @abstractmethod
    def surprise(self, model: M, summaries: S, misfits: Misfits) -> np.ndarray:
        """Return by how many standard deviations each feature fits these samples worse than earlier ones."""

    @abstractmethod
    def review(
        self,
        model: M,
        summaries: S,
        misfits: Misfits,
        surprise: np.ndarray,
        max_rank: int,
        rng: np.random.Generator,
    ) -> tuple[M, S] | None:
        """Add the features and atoms that the misfits call for, if there are any."""

    @abstractmethod
    def encoder(self, model: M, rank: int) -> Encoder:
        """Freeze the model, with its dictionary padded to `rank`."""

    def restored(self, **values: Any) -> M:
        """Make a model from its stored fields."""
        model: M = self.model_type(**values)
        return model

    def held_out(self, model: M, batch: Array, rng: np.random.Generator) -> np.ndarray | None:
        """Return `holdout.errors` on samples that the model has not learned, if that can be measured."""
        return None

    def spare_factor(self, model: M, summaries: S) -> int:
        """Return how many times over the summaries have enough samples for the atoms to be all but exact."""
        return 0
