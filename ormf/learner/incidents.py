"""Samples that are not quiet, gathered into incidents, each with the features that are to blame."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ormf.kernels.recent import MEMORY

RESIDUAL, VALUE, STILL = range(3)
"""The signs of a `Watch`."""
_MOST = 5


class Finding(NamedTuple):
    feature: int
    sign: int
    size: float
    """In the input's units: the residual, the distance from the usual value, or the value that it kept."""
    levels: float
    """The same in noise levels."""


class Signs(NamedTuple):
    """Of some samples."""

    first: int
    """The number of the first."""
    excess: np.ndarray
    """The evidence, as (sign, sample, feature)."""
    sizes: np.ndarray
    """See `Finding.size`; in the same shape."""
    still: np.ndarray
    """For how many samples each entry has stood still."""
    noise: np.ndarray


class Incident:
    """Evidence takes some samples to build up and to fade. Its times are those of its chief feature's fault."""

    def __init__(self, signs: Signs, row: int) -> None:
        self.weights, self.sizes, self._strongest = np.zeros((3, *signs.excess[:, 0].shape))
        self.noise, self.last = signs.noise, signs.first + row
        self.heard = self.last
        """The last sample that was not quiet."""
        sign, feature = np.unravel_index(signs.excess[:, row].argmax(), self.weights.shape)
        earlier = np.abs(signs.sizes[sign, max(row - 2 * MEMORY, 0) : row + 1, feature])[::-1]
        length = np.argmin(np.r_[earlier >= earlier[0] / 2, False]) if sign != STILL else 1
        self.first = self.last - max(int(length) - 1, 0)

    def take(self, signs: Signs, rows: np.ndarray) -> None:
        excess, sizes = signs.excess[:, rows], signs.sizes[:, rows]
        strongest = np.take_along_axis(sizes, excess.argmax(axis=1)[:, None], axis=1)[:, 0]
        self.sizes = np.where(excess.max(axis=1) > self._strongest, strongest, self.sizes)
        self._strongest = np.maximum(self._strongest, excess.max(axis=1))
        self.weights += excess.sum(axis=1)
        chief, samples = self.findings()[0], signs.first + rows
        shows = excess[chief.sign, :, chief.feature] > 0
        if chief.sign == STILL:
            began = samples - signs.still[rows, chief.feature].astype(int)
            self.first = max(int(began[shows].min(initial=self.first)), 0)
        else:
            shows &= np.abs(sizes[chief.sign, :, chief.feature]) >= abs(chief.size) / 3
        self.last, self.heard = int(samples[shows].max(initial=self.last)), int(samples[-1])

    def findings(self) -> list[Finding]:
        """The features with a fair part of the evidence, the chief one first. A standstill explains the rest."""
        weights, found = self.weights.sum(axis=0), []
        for feature in np.argsort(-weights, kind="stable")[: np.count_nonzero(weights > weights.max() / 50)]:
            own = self.weights[:, feature]
            sign = STILL if own[STILL] > own.sum() / 20 else RESIDUAL if own[RESIDUAL] else VALUE
            size = float(self.sizes[sign, feature])
            found.append(Finding(int(feature), sign, size, abs(size) / float(self.noise[feature])))
        return found


@dataclass
class Incidents:
    pause: int
    """The quiet samples that end an incident."""
    found: list[Incident] = field(default_factory=list)

    def add(self, signs: Signs, is_loud: np.ndarray) -> None:
        loud = np.flatnonzero(is_loud)
        for rows in np.split(loud, np.flatnonzero(np.diff(loud) > self.pause) + 1) if len(loud) else ():
            if not self.found or signs.first + rows[0] - self.found[-1].heard > self.pause:
                self.found = [*self.worst(), Incident(signs, int(rows[0]))]
            self.found[-1].take(signs, rows)

    def worst(self) -> list[Incident]:
        return sorted(self.found, key=lambda each: -each.weights.sum())[:_MOST]
