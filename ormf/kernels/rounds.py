"""Independent pieces of work on the kernels' threads, with the caller able to report or stop in between."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from ormf.kernels.threads import limit_threads, run_ranges, serial_blas, thread_count

Piece = TypeVar("Piece")
Result = TypeVar("Result")

_PIECES_A_THREAD = 2


def on_threads(work: Callable[[Piece], Result], pieces: Sequence[Piece]) -> Iterator[Result]:
    """The result of each piece, in order. No thread is at work while the caller holds a result."""
    results: dict[int, Result] = {}

    def run(offset: int, start: int, stop: int) -> None:
        with limit_threads(1):  # a piece that waited for the pool from inside it could wait for ever
            for number in range(offset + start, offset + stop):
                results[number] = work(pieces[number])

    step = _PIECES_A_THREAD * thread_count()
    for offset in range(0, len(pieces), step):
        count = min(step, len(pieces) - offset)
        with serial_blas():
            run_ranges(partial(run, offset), count)
        yield from (results.pop(offset + number) for number in range(count))
