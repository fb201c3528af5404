"""A job's work on ranges of samples as a dask graph, on the threaded scheduler. `cluster` has the other one."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import add
from typing import Any, Generic, TypeVar

from ormf.batches import Range
from ormf.kernels.threads import limit_threads, thread_count
from ormf.pipeline.sources.threads import compute
from ormf.pipeline.store.places import Place
from ormf.pipeline.store.states import StateFolder

T = TypeVar("T")
SavedState = Callable[[], StateFolder]


@dataclass(frozen=True)
class Work(Generic[T]):
    """What to do with each range. The results are added, in order."""

    read: Callable[[Any, int, int], Any]
    """Of the job and the range."""
    compute: Callable[[Any, int, int, Any], T]
    """Of the job, the range and what was read."""
    meanwhile: Callable[[Any, int], object] | None = None
    """Of the job and the last range's end. Threads do it beside the last few ranges."""


def _on_threads(threads: int, function: Callable[..., T], used: int, *inputs: Any) -> T:
    """Inputs past the first `used` only make a task wait."""
    with limit_threads(threads):
        return function(*inputs[:used])


class Executor:
    """The threads of this process. A `job` is an `engine.job.Job`, which tasks are given to read and encode with."""

    is_remote = False

    @property
    def threads(self) -> int:
        """In one process."""
        return thread_count()

    @property
    def width(self) -> int:
        """How many tasks can run at once."""
        return self.threads

    def run(self, job: Any, function: Callable[[Any], T]) -> T:
        """`function(job)`, where the input can be read."""
        with limit_threads(job.threads):
            return function(job)

    def total(
        self, job: Any, work: Work[T], ranges: Sequence[Range], saved_state: SavedState | None = None
    ) -> T:
        """The sum of the ranges' results. No more than `job.lanes` are worked on at once, while one more is read."""
        lanes, source = min(job.lanes, len(ranges)), job.source
        # Ranges that share a chunk or a decoder are read one after another.
        in_turn = job.reads_in_turn or not source.reads_at_once(job.plan.batch)
        task = partial(partial, _on_threads, max(job.threads // lanes, 1))
        graph: dict[tuple[str, int], Any] = {}
        for k, (start, stop) in enumerate(ranges):
            waits = {("compute", k - lanes - 1), ("merge", k - 2 * lanes), ("read", k - 1 if in_turn else -1)}
            earlier = sorted(key for key in waits if key[1] >= 0)
            busy = [("compute", k - lanes)] * (k >= lanes)
            graph["read", k] = task(partial(work.read, job, start, stop), 0), *earlier
            graph["compute", k] = task(partial(work.compute, job, start, stop), 1), ("read", k), *busy
            graph["merge", k] = (add, ("merge", k - 1), ("compute", k)) if k else ("compute", 0)
        wanted = [("merge", k)]
        if work.meanwhile:
            last = partial(_on_threads, job.threads, partial(work.meanwhile, job, stop), 0)
            graph["meanwhile", k] = last, ("read", max(k - lanes, 0))
            wanted.append(("meanwhile", k))
        result: T = compute(graph, wanted, lanes + 1)[0]
        return result

    def learn(
        self, job: Any, start: int, stop: int, place: Place, saved_state: SavedState | None
    ) -> Generator[Any]:
        """Return the steps of `job.learn`. Workers would begin from the `saved_state`, if there is one yet."""
        yield from job.learn(start, stop)
