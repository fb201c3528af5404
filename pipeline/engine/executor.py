"""A job's work on ranges of samples as a dask graph, on the threaded scheduler. `cluster` has the other one."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from operator import add
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ormf.kernels.threads import limit_threads, thread_count
from ormf.pipeline.sources.ranges import Range
from ormf.pipeline.sources.threads import compute

if TYPE_CHECKING:
    from ormf.pipeline.engine.job import Encoded, Job, Learned
    from ormf.pipeline.engine.loop import Loop
    from ormf.pipeline.store.arrays import Slot

T = TypeVar("T")

_ROUND_ENTRIES = 2**26  # under a second's work for a core, after which the job can report and stop


@dataclass(frozen=True)
class Work(Generic[T]):
    """What to do with each range. The results are added, in order."""

    read: Callable[[Any, int, int], Any]
    """Of the job and the range."""
    compute: Callable[[Any, int, int, Any], T]
    """Of the job, the range and what was read."""
    meanwhile: Callable[[Any, int], object] | None = None
    """Of the job and the last range's end. Threads do it beside the last few ranges."""


def _read_to_encode(limit: int, job: Job[Any], start: int, stop: int) -> Any:
    return job.read(start, stop, limit)


def _look_ahead(limit: int, job: Job[Any], stop: int) -> None:
    job.look_ahead(stop, limit)


def _encode_and_write(
    slots: dict[str, Slot], job: Job[Any], start: int, stop: int, batch: Any
) -> list[Encoded]:
    """Writes the wide variables, and returns the few values a sample that the others have."""
    encoded = job.encode(start, stop, batch)
    for name, slot in slots.items():
        replace(slot, index=start // slot.line).write(encoded.values.pop(name))
    return [encoded]


def _on_threads(threads: int, function: Callable[..., T], used: int, *inputs: Any) -> T:
    """Inputs past the first `used` only make a task wait."""
    with limit_threads(threads):
        return function(*inputs[:used])


class Executor:
    """The threads of this process."""

    is_remote = False

    @property
    def threads(self) -> int:
        """In one process."""
        return thread_count()

    @property
    def width(self) -> int:
        """How many tasks can run at once."""
        return self.threads

    def run(self, job: Job[Any], function: Callable[[Any], T]) -> T:
        """`function(job)`, where the input can be read."""
        return function(job)

    def total(self, job: Job[Any], work: Work[T], ranges: Sequence[Range]) -> T:
        """The sum of the ranges' results. No more than `job.lanes` are worked on at once, while one more is read."""
        lanes, source = min(job.lanes, len(ranges)), job.source
        # Ranges that share a chunk or a decoder are read one after another.
        in_turn = bool(job.reads_in_turn or source.parts or job.plan.batch % source.chunk_samples)
        task = partial(partial, _on_threads, max(self.threads // lanes, 1))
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
            last = partial(_on_threads, self.threads, partial(work.meanwhile, job, stop), 0)
            graph["meanwhile", k] = last, ("read", max(k - lanes, 0))
            wanted.append(("meanwhile", k))
        result: T = compute(graph, wanted, lanes + 1)[0]
        return result

    def learn(self, loop: Loop, start: int, stop: int) -> Generator[Learned]:
        return loop.job.learn(start, stop)

    def encode(self, loop: Loop, ranges: Iterable[Range]) -> Iterator[Encoded]:
        job, writer, limit, ranges = loop.job, loop.writer, loop.position.target, iter(ranges)
        if job.is_sharded:
            yield from job.encode_ranges(ranges, writer.slot)
            return
        slots = {name: writer.slot(name, 0) for name in writer.along("sample") if writer.schema.is_wide(name)}
        work = Work(
            partial(_read_to_encode, limit), partial(_encode_and_write, slots), partial(_look_ahead, limit)
        )
        count = max(_ROUND_ENTRIES // (job.plan.batch * job.source.layout.n_features), 8) * self.width
        while some := list(islice(ranges, count)):
            yield from self.encode_round(loop, work, some)

    def encode_round(self, loop: Loop, work: Work[list[Encoded]], ranges: list[Range]) -> list[Encoded]:
        return self.total(loop.job, work, ranges)
