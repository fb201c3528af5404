"""Reading and writing on threads of their own, a bounded distance from the computation."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
Range = tuple[int, int]


def batches(start: int, stop: int, size: int) -> Generator[Range]:
    """Ranges that end on multiples of `size`, so that they fill whole chunks wherever a run begins."""
    while start < stop:
        end = min((start // size + 1) * size, stop)
        yield start, end
        start = end


def read_ahead(
    read: Callable[[int, int], T], ranges: Iterable[Range], depth: int
) -> Generator[tuple[Range, T]]:
    """Each range with what `read` gives for it, in order, with at most `depth` more under way."""
    pool = ThreadPoolExecutor(1, thread_name_prefix="ormf-read")
    waiting: deque[tuple[Range, Future[T]]] = deque()
    try:
        for each in ranges:
            waiting.append((each, pool.submit(read, *each)))
            if len(waiting) > depth:
                yield waiting[0][0], waiting.popleft()[1].result()
        while waiting:
            yield waiting[0][0], waiting.popleft()[1].result()
    finally:
        pool.shutdown(cancel_futures=True)


class WriteBehind:
    """One write at a time, while the caller goes on. A failure is raised by the next call."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="ormf-write")
        self._last: Future[object] | None = None

    def submit(self, write: Callable[..., object], *arguments: Any) -> None:
        self.wait()
        self._last = self._pool.submit(write, *arguments)

    def wait(self) -> None:
        last, self._last = self._last, None
        if last is not None:
            last.result()

    def close(self) -> None:
        self._pool.shutdown()
