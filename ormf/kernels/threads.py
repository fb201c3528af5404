"""The thread pool on which compiled kernels run.

Kernels are serial and release the GIL. numba's own `parallel=True` aborts the process when two threads
enter it, which a Prefect or dask worker will do.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import numpy as np
from joblib import cpu_count
from threadpoolctl import ThreadpoolController

Piece = TypeVar("Piece")
Result = TypeVar("Result")

# Below this many array entries, waking a thread costs more than it saves.
_WORTH_A_THREAD = 400_000

_limit: ContextVar[int | None] = ContextVar("ormf_threads", default=None)


@cache
def _cores() -> int:
    return int(cpu_count())  # respects affinity and a container's quota


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, because threads do not survive a fork."""
    return ThreadPoolExecutor(_cores(), thread_name_prefix="ormf-kernel")


def thread_count() -> int:
    return min(_limit.get() or _cores(), _cores())


@contextmanager
def limit_threads(count: int) -> Iterator[None]:
    """Use at most `count` threads for kernels that are called from this thread."""
    token = _limit.set(count)
    try:
        yield
    finally:
        _limit.reset(token)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


_blas_lock, _blas_limits = threading.Lock(), list[Any]()


@contextmanager
def serial_blas() -> Iterator[None]:
    """BLAS sees only small matrices here, and its idle threads would spin on the cores that kernels need.

    The limit belongs to the process, so the first caller to come sets it, and the last to leave lifts it."""
    with _blas_lock:
        _blas_limits.append(None if _blas_limits else _thread_pools().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _blas_lock:
            if limits := _blas_limits.pop():
                limits.restore_original_limits()


def worthwhile(n_items: int, n_entries: int | None) -> int:
    """Return how many threads to use on a job of this size."""
    return max(
        1, min(thread_count(), n_items, n_items if n_entries is None else n_entries // _WORTH_A_THREAD)
    )


def run_ranges(work: Callable[[int, int], object], n_items: int, n_entries: int | None = None) -> None:
    """Call `work(start, stop)` on consecutive ranges that cover `n_items`, one range a thread.

    `n_entries` is the size of the whole job, so that a small one stays on the calling thread.
    """
    count = worthwhile(n_items, n_entries)
    edges = [n_items * i // count for i in range(count + 1)]
    others = [_pool(os.getpid()).submit(work, edges[i], edges[i + 1]) for i in range(1, count)]
    try:
        work(0, edges[1])
        # A range that no thread has begun is done here, so a call from inside the pool never waits for the pool.
        for i, other in enumerate(others, 1):
            if other.cancel():
                work(edges[i], edges[i + 1])
    finally:
        begun = [other for other in others if not other.cancel()]
        wait(begun)
    for other in begun:
        other.result()


def share_out(work: Callable[[int, int], object], n_items: int, piece: int, n_entries: int) -> None:
    """The same with ranges of `piece` items, which threads take in turn. Reading and writing slow some of them."""
    starts = iter(range(0, n_items, piece))

    def take(*_: int) -> None:
        for start in starts:
            work(start, min(start + piece, n_items))

    run_ranges(take, -(-n_items // piece), n_entries)


def map_pieces(work: Callable[[Piece], Result], pieces: Sequence[Piece]) -> list[Result]:
    """The result of each piece, in order. If there are few, each has its share of the threads."""
    if len(pieces) == 1:
        return [work(pieces[0])]
    results, share = dict[int, Result](), max(thread_count() // max(len(pieces), 1), 1)

    def run(number: int, _: int) -> None:
        with limit_threads(share):
            results[number] = work(pieces[number])

    share_out(run, len(pieces), 1, len(pieces) * _WORTH_A_THREAD)
    return [results[number] for number in range(len(pieces))]


def by_rows(
    work: Callable[[slice], Sequence[np.ndarray]], n_rows: int, n_entries: int
) -> Sequence[np.ndarray]:
    """Stack the results for a range of rows on each thread. No row's may depend on the range that it is in.

    Ranges begin at even rows, since kernels take two at a time."""
    count = worthwhile(n_rows // 2, n_entries)
    edges = [n_rows * i // count // 2 * 2 for i in range(count)]
    parts = map_pieces(work, list(map(slice, edges, [*edges[1:], n_rows])))
    return [np.concatenate(each) for each in zip(*parts, strict=True)] if parts[1:] else parts[0]
