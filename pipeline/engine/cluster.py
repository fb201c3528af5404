"""A job on dask.distributed: which parts of it go to the workers, and how they get there."""

from __future__ import annotations

import os
import sys
import tempfile
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import islice
from typing import Any, TypeVar

from ormf.errors import OrmfError
from ormf.pipeline.engine import workers
from ormf.pipeline.engine.arranged import Arrangement
from ormf.pipeline.engine.job import Encoded, Job
from ormf.pipeline.engine.loop import Encoder, Loop
from ormf.pipeline.engine.overlap import Range
from ormf.pipeline.options import StoreOptions
from ormf.pipeline.sources import Source, require
from ormf.pipeline.sources.files import redact
from ormf.pipeline.store.places import Folder, Place
from ormf.pipeline.store.schema import Schema

T = TypeVar("T")

_CONNECT_SECONDS = 10
_WAIT_FOR_WORKERS_SECONDS = 60
_ATTEMPTS = 5
_BATCHES_PER_TASK = 2


@contextmanager
def connect(
    options: StoreOptions, input: Any, arrangement: Arrangement, source: Source, place: Place
) -> Iterator[Cluster | None]:
    """The cluster that the options name, or else the active client's, or None."""
    if not isinstance(input, str | os.PathLike):
        if options.cluster:
            raise OrmfError(
                "Workers cannot read an object in this process; write it to zarr and give the path."
            )
        yield None
        return
    with ExitStack() as stack:
        client = None
        if options.cluster:
            distributed = require("distributed", "cluster")
            try:
                client = distributed.Client(options.cluster, timeout=_CONNECT_SECONDS, set_as_default=False)
            except (OSError, ValueError):
                raise OrmfError(
                    f"No dask scheduler answers at {redact(options.cluster)}; check the address, and that it runs."
                ) from None
            stack.enter_context(closing(client))
        elif "distributed" in sys.modules:
            with suppress(ValueError):
                client = sys.modules["distributed"].default_client()
        if client is None:
            yield None
            return
        path = os.fspath(input)
        path = path if "://" in path else os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111 - globs too
        spec = workers.Spec(uuid.uuid4().hex, path, options, arrangement)
        stack.callback(client.run, workers.forget, spec.token, on_error="ignore")
        cluster = Cluster(client, spec)
        cluster.check(source, place)
        yield cluster


class Cluster:
    def __init__(self, client: Any, spec: workers.Spec) -> None:
        self.client, self.spec = client, spec

    def workers(self) -> dict[str, int]:
        """The threads of each worker, by its address."""
        try:
            self.client.wait_for_workers(1, timeout=_WAIT_FOR_WORKERS_SECONDS)
        except TimeoutError:
            raise OrmfError("The dask scheduler has no workers; start some with `dask worker`.") from None
        return dict(sorted(self.client.nthreads().items()))

    def check(self, source: Source, place: Place) -> None:
        """Before any work: every worker reads the same input, and sees what is written at the output."""
        self.workers()
        with ExitStack() as stack:
            mark = None
            if isinstance(place, Folder) and not self.spec.options.dry_run:
                mark = stack.enter_context(
                    tempfile.NamedTemporaryFile(dir=place.folder.parent, prefix=".ormf-")
                ).name
            answers = self.client.run(
                workers.look, self.spec, source.layout.n_samples, place, mark, on_error="return"
            )
        for address, problem in answers.items():
            if problem:
                raise OrmfError(
                    f"The worker at {address} cannot take part ({str(problem).rstrip('.')}); "
                    "every worker needs ormf, and input and output on storage that all of them share."
                )

    def adapt(self, job: Job[Any]) -> Job[Any]:
        return job

    def share_out(self, job: Job[Any], schema: Schema, fits_a_worker: bool) -> Encoder:
        return self._encode_on_workers

    def _encode_on_workers(self, loop: Loop, ranges: Iterable[Range]) -> Iterator[Encoded]:
        """Workers write the wide variables, and send back the few values a sample that the others have."""
        job, writer, state, ranges = loop.job, loop.writer, loop.saved_state(), iter(ranges)
        writer.flush()
        wide = [
            name
            for name, each in writer.schema.variables.items()
            if each.along == "sample" and writer.schema.is_wide(name)
        ]
        slots = {name: writer.slot(name, 0) for name in wide}
        job_type = type(job)
        order = workers.Order(self.spec, job_type, job.plan, state, slots, loop.position.target)
        window = 2 * sum(self.workers().values())
        waiting: deque[Any] = deque()
        try:
            while True:
                while len(waiting) < window and (some := list(islice(ranges, _BATCHES_PER_TASK))):
                    waiting.append(self.client.submit(workers.encode, order, some, pure=False))
                if not waiting:
                    return
                yield from waiting.popleft().result()
        finally:
            # A task that is left running would write chunks after the lock is released.
            with suppress(Exception):
                require("distributed", "cluster").wait(list(waiting), timeout=_WAIT_FOR_WORKERS_SECONDS)

    def persistently(self, work: Callable[[], T]) -> Callable[[], T]:
        """`work`, begun again from the last commit when a worker is lost."""
        lost = (CancelledError, require("distributed", "cluster").KilledWorker)

        def attempts() -> T:
            for _ in range(_ATTEMPTS):
                with suppress(*lost):
                    return work()
            raise OrmfError(
                "Workers keep dying; see their logs, give them more memory, and run again to resume."
            )

        return attempts
