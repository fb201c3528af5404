"""Decoding several pieces of one read at once."""

from collections.abc import Callable, Sequence

import dask.threaded
from dask.system import CPU_COUNT

# More decoders than this would take cores and memory from the learner, which they already keep fed.
THREADS = min(CPU_COUNT, 4)
IN_FLIGHT_BYTES = 96 << 20


def in_threads(tasks: Sequence[Callable[[], None]], threads: int) -> None:
    """Run the tasks on dask's threads, whichever scheduler the user has set for other work."""
    if threads == 1 or len(tasks) == 1:
        for task in tasks:
            task()
        return
    graph = {("read", number): (task,) for number, task in enumerate(tasks)}
    dask.threaded.get(graph, list(graph), num_workers=threads)
