"""Sets of whole numbers that come in long runs."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

Range = tuple[int, int]


def batches(start: int, stop: int, size: int) -> Iterator[Range]:
    """Ranges that end on multiples of `size`, so that they fill whole chunks wherever a run begins."""
    while start < stop:
        end = min((start // size + 1) * size, stop)
        yield start, end
        start = end


class Ranges:
    """Each range leaves out its end. They are kept sorted and apart."""

    def __init__(self, ranges: Iterable[Sequence[int]] = ()) -> None:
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

    def split(self, start: int, stop: int) -> Iterator[tuple[int, int, bool]]:
        """The parts of a range, each with whether it is in the set."""
        edge = bisect_right(self._edges, start)
        while start < stop:
            end = min(self._edges[edge], stop) if edge < len(self._edges) else stop
            yield start, end, edge % 2 == 1
            start, edge = end, edge + 1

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
    def size(self) -> int:
        return sum(stop - start for start, stop in self)
