"""The one rule for the rank: propose, refit, and keep the proposal if hidden data is predicted better.

Matrices, tensors and counts, at the start and in growth, differ only in what they propose.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np

F = TypeVar("F")

_CHANCE = 5.0
"""The nats that a useless proposal gains once in 150 times."""
_COPY = 2.0
"""The nats for each of its parameters that an atom saves by merely copying a sample."""
_SAMPLES_PER_ATOM = 6
"""With so few, an atom may well be such a copy."""
TAIL = 4.0
"""The degrees of freedom of Student's t."""
WIDE_GAP = 4.0
"""The ratio of two energies that divides parts from a trail."""
TRAIL = 0.01
"""The share of the variation between samples that a trail has at most."""

_listener: ContextVar[Callable[[int], object] | None] = ContextVar("ormf_search", default=None)


@contextmanager
def reporting(listener: Callable[[int], object]) -> Iterator[None]:
    """Call `listener` with the rank under trial, at each pass of a fit on this thread. It may raise to stop it."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report(rank: int) -> None:
    if listener := _listener.get():
        listener(rank)


class Trial(Protocol):
    """A fit that has not seen the hidden data."""

    @property
    def rank(self) -> int: ...

    def gain_over(self, present: Self) -> Any:
        """Return the nats by which it predicts the hidden data better."""


T = TypeVar("T", bound=Trial)


@dataclass(frozen=True)
class Prediction(Generic[F]):
    """A trial under noise that is added to the values. Each array has an item for each hidden entry."""

    fit: F
    rank: int
    residuals: np.ndarray
    spread: np.ndarray
    """The standard deviation that the fit expects of each residual."""

    def gain_over(self, present: Self) -> Any:
        """Score both by one Student's t, so that neither gains by its noise levels and an outlier costs both alike.

        `residuals` may have a row for each of several fits, and the gains then do."""
        if not len(spread := np.sqrt(self.spread) * np.sqrt(present.spread)):
            return np.zeros(self.residuals.shape[:-1])
        new, old = (
            np.clip(e.residuals / spread, -1e15, 1e15).astype(np.float32) ** 2 for e in (self, present)
        )
        usual = min(np.sort(np.atleast_2d(each)[-1])[len(spread) // 2] for each in (new, old))
        width = np.float32(TAIL * max(2 * usual, 1))
        return (TAIL + 1) / 2 * np.log((width + old) / (width + new)).sum(axis=-1, dtype=float)


@dataclass(frozen=True)
class Rule:
    """What a trial must gain on the hidden data for its atoms."""

    parameters: float
    """Those of one atom, times the share of the data that is hidden."""
    n_samples: int
    fee: float = 0.0
    """Further nats for each atom."""

    @classmethod
    def of(cls, parameters: int, n_samples: int, n_hidden: int, seen: np.ndarray) -> Rule:
        """Make the rule for hidden entries, where `seen` has the number of observed entries of each feature.

        Gaps lower the price twice: a sample has fewer entries to copy, and an atom serves in the gaps too."""
        total = max(seen.sum(), 1)
        observed = total / max(int(np.count_nonzero(seen)), 1) / n_samples
        return cls(parameters * n_hidden / total * observed**2, n_samples)

    def price(self, rank: int) -> float:
        """Return the nats that so many atoms could gain by copying samples that are alike."""
        crowding = np.minimum(np.arange(rank) * _SAMPLES_PER_ATOM / self.n_samples, 1)
        return _COPY * self.parameters * float(crowding.sum()) + self.fee * rank

    def net(self, trial: T, present: T) -> float:
        """Return the gain of a trial, less the price of the atoms that it adds."""
        return float(trial.gain_over(present)) - self.price(trial.rank) + self.price(present.rank)

    def prefers(self, trial: T, present: T) -> bool:
        """More atoms must gain more than chance does, and any others must not lose more."""
        return self.net(trial, present) > (_CHANCE if trial.rank > present.rank else -_CHANCE)

    def grown(self, best: T, *proposers: Callable[[T], T | None]) -> T:
        """Take each proposer's trials for as long as they have more atoms and are preferred, until none has one.

        The next proposer goes on from a trial that failed, whose atoms may lack only another to find their place."""
        latest, failures, turn = best, 0, 0
        while failures < len(proposers):
            trial = proposers[turn % len(proposers)](latest)
            latest = trial if trial and trial.rank > latest.rank else latest
            if latest is trial and self.prefers(trial, best):
                best, failures = trial, 0
            else:
                failures, turn = failures + 1, turn + 1
        return best

    def shrunk(self, present: T, fewer: Callable[[T], T | None]) -> T:
        """Drop atoms until that clearly loses, and return the last trial that was the best but for chance."""
        best = chosen = present
        while (
            present.rank > 1 and (trial := fewer(present)) and (net := self.net(trial, best)) > -3 * _CHANCE
        ):
            present, best, chosen = trial, trial if net > 0 else best, trial if net > -_CHANCE else chosen
        return chosen

    def enough(self, gains: np.ndarray) -> int:
        """Return the least rank that is as good as any but for chance, from the gains at ranks 1, 2 and so on."""
        nets = gains - [self.price(rank + 1) for rank in range(len(gains))]
        return 1 + int(np.argmax(nets >= nets.max() - _CHANCE))


def count_parts(energies: np.ndarray, trail: float, least_gap: float = 0) -> int:
    """Return how many of these falling energies belong to parts. Noise alone reaches 1, and the last is no part's.

    No real part is quite the same in every sample. That adds a trail of three or more directions, which predict hidden
    data and yet are no parts. The parts end at the last wide gap that leaves an energy of at most `trail`."""
    if len(energies) < 5:
        return len(energies) - 1
    padded = energies + WIDE_GAP  # near the noise, directions are found too roughly to show a gap
    gaps = padded[:-1] / padded[1:] * (np.cumsum(energies[:0:-1])[::-1] <= trail)
    # A gap is wide if it is the widest, or if it is over WIDE_GAP and at least half as wide on a log scale.
    count = len(gaps) - int(np.argmax(gaps[::-1] >= np.clip(WIDE_GAP, np.sqrt(gaps.max()), gaps.max())))
    return count if len(gaps) - count > 2 and gaps[count - 1] >= least_gap else len(gaps)
