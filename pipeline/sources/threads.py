"""dask's threaded scheduler, for graphs and for the pieces of one read."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask.threaded
from dask.system import CPU_COUNT

# The decoders that a source begins with. A job whose memory has room gives it more, through `Source.spread`.
THREADS = min(CPU_COUNT, 4)
IN_FLIGHT_BYTES = 96 << 20


def compute(graph: dict[Any, Any], keys: Any, threads: int) -> Any:
    """On a pool that lives for this call. The one that dask keeps would hang a forked child."""
    with ThreadPoolExecutor(threads, thread_name_prefix="ormf-dask") as pool:
        return dask.threaded.get(graph, keys, pool=pool)


def in_threads(tasks: Sequence[Callable[[], Any]], threads: int) -> Sequence[Any]:
    """Run the tasks on dask's threads, whichever scheduler the user has set for other work."""
    if threads == 1 or len(tasks) <= 1:
        return [task() for task in tasks]
    graph = {("task", number): (task,) for number, task in enumerate(tasks)}
    return list(compute(graph, list(graph), threads))
