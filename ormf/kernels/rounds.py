"""Independent pieces of work on the kernels' threads, with the caller able to report or stop in between."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from ormf.kernels.threads import Piece, Result, map_pieces, serial_blas, thread_count

_PIECES_A_THREAD = 2


def on_threads(work: Callable[[Piece], Result], pieces: Sequence[Piece]) -> Iterator[Result]:
    """The result of each piece, in order. No thread is at work while the caller holds a result."""
    step = _PIECES_A_THREAD * thread_count()
    for offset in range(0, len(pieces), step):
        with serial_blas():
            results = map_pieces(work, pieces[offset : offset + step])
        while results:
            yield results.pop(0)
