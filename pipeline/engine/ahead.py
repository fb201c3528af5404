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
        self._encode, self.lanes, self._most_waiting = encode, lanes, most_waiting
        self._pool = ThreadPoolExecutor(lanes, thread_name_prefix="ormf-ahead")
        self._free, self._has_failed = threading.Semaphore(lanes), False
        self._results: dict[Range, Future[T]] = {}

    def __contains__(self, samples: Range) -> bool:
        return samples in self._results

    def offer(self, start: int, stop: int, batch: Any) -> None:
        """Wait for a free lane, and encode there. A step that is cut short offers some minibatches again."""
        if (start, stop) in self or len(self._results) >= self._most_waiting:
            return
        self._free.acquire()
        if self._has_failed:  # an error holds on to its minibatch, and all the others might fail alike
            self._free.release()
        else:
            self._results[start, stop] = self._pool.submit(self._in_lane, start, stop, batch)

    def _in_lane(self, start: int, stop: int, batch: Any) -> T:
        try:
            with limit_threads(1):
                return self._encode(start, stop, batch)
        except BaseException:
            self._has_failed = True
            raise
        finally:
            self._free.release()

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
