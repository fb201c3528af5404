"""Encoding the minibatches that learning reads, so that they are not read again."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from typing import Any, Generic, TypeVar

from ormf.batches import Range
from ormf.kernels.threads import limit_threads

T = TypeVar("T")


class Ahead(Generic[T]):
    """Its threads are its own, so they work on while the learner takes a step."""

    def __init__(self, encode: Callable[[int, int, Any], T], lanes: int, most_waiting: int) -> None:
        """It holds up to `lanes` minibatches, and the results of `most_waiting`."""
        self._encode, self.lanes, self._most_waiting = limit_threads(1)(encode), lanes, most_waiting
        self._pool = ThreadPoolExecutor(lanes, thread_name_prefix="ormf-ahead")
        self._free = threading.Semaphore(lanes)
        self._results: dict[Range, Future[T]] = {}

    def __contains__(self, samples: Range) -> bool:
        return samples in self._results

    def offer(self, start: int, stop: int, batch: Any) -> None:
        """Wait for a free lane, and encode there. A step that is cut short offers some minibatches again."""
        if (start, stop) not in self and len(self._results) < self._most_waiting:
            self._free.acquire()
            self._results[start, stop] = future = self._pool.submit(self._encode, start, stop, batch)
            future.add_done_callback(lambda _: self._free.release())

    def taken(
        self, ranges: Iterable[Range], encode_others: Callable[[Iterable[Range]], Iterable[T]], waits: bool
    ) -> Iterator[T]:
        """Yield the ranges' results in order. Unless it `waits`, end at the first that is still under way."""
        for was_offered, some in groupby(ranges, self.__contains__):
            if not was_offered:
                yield from encode_others(some)
            for each in some if was_offered else ():
                if not (waits or self._results[each].done()):
                    return
                yield self._results.pop(each).result()

    def close(self) -> None:
        """Nothing is written after this."""
        self._pool.shutdown()
