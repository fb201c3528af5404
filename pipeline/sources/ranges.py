"""Sets of whole numbers that come in long runs."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np


class Ranges:
    """Each range leaves out its end. They are kept sorted and apart."""

    def __init__(self, ranges: Iterable[Any] = ()) -> None:
        self._edges: list[int] = []
        for start, stop in sorted((int(start), int(stop)) for start, stop in ranges if start < stop):
            if self._edges and start <= self._edges[-1]:
                self._edges[-1] = max(self._edges[-1], stop)
            else:
                self._edges += [start, stop]

    @classmethod
    def where(cls, mask: np.ndarray, first: int = 0) -> Ranges:
        """`first` is the number of the mask's first entry."""
        return cls(
            (first + np.flatnonzero(np.diff(mask, prepend=False, append=False))).reshape(-1, 2).tolist()
        )

    @classmethod
    def of(cls, numbers: np.ndarray) -> Ranges:
        ends = np.flatnonzero(np.diff(numbers := np.unique(numbers), prepend=-np.inf, append=np.inf) != 1)
        return cls(zip(numbers[ends[:-1]], numbers[ends[1:] - 1] + 1, strict=True))

    def split(self, start: int, stop: int) -> Iterator[tuple[int, int, bool]]:
        """The parts of a range, each with whether it is in the set."""
        edge = bisect_right(self._edges, start)
        while start < stop:
            end = min(self._edges[edge], stop) if edge < len(self._edges) else stop
            yield start, end, edge % 2 == 1
            start, edge = end, edge + 1

    def has(self, numbers: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._edges, numbers, "right") % 2 == 1

    def through(self, spans: Iterable[Sequence[int]]) -> Iterator[tuple[int, int, int]]:
        """The parts that are in the set of some spans, which each give a first number, its image and a length."""
        for first, image, length in spans:
            parts = self.split(first, first + length)
            yield from ((a, image + a - first, b - a) for a, b, is_inside in parts if is_inside)

    def tolist(self) -> list[list[int]]:
        return [list(each) for each in self]

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self._edges[::2], self._edges[1::2], strict=True)

    def __bool__(self) -> bool:
        return bool(self._edges)

    def __or__(self, other: Ranges) -> Ranges:
        return Ranges([*self, *other])

    def __and__(self, other: Ranges) -> Ranges:
        return Ranges(part[:2] for each in self for part in other.split(*each) if part[2])

    def __sub__(self, other: Ranges) -> Ranges:
        return Ranges(part[:2] for each in self for part in other.split(*each) if not part[2])

    @property
    def stop(self) -> int:
        return self._edges[-1] if self._edges else 0

    @property
    def size(self) -> int:
        return sum(stop - start for start, stop in self)
