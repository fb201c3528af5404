"""A running job's progress in Prefect: a line in its log every so often, and a progress artifact."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any

from prefect import get_run_logger
from prefect.artifacts import create_progress_artifact, update_progress_artifact

from ormf.flows.outages import OUTAGES
from ormf.flows.publishing import artifact_key
from ormf.pipeline import events

_LOG_SECONDS, _ARTIFACT_SECONDS = 10, 2


def _keep_artifact(key: str, updates: SimpleQueue[tuple[float, str] | None]) -> None:
    """On a thread of its own, since a call to a server that is out takes a minute to fail."""
    artifact: Any = None
    for percent, phase in iter(updates.get, None):
        if percent < 100 and not updates.empty():
            continue
        with suppress(*OUTAGES):
            if artifact is None:
                artifact = create_progress_artifact(percent, key, phase)
            else:
                update_progress_artifact(artifact, percent, phase)


@contextmanager
def showing_progress(output: Any) -> Iterator[None]:
    updates: SimpleQueue[tuple[float, str] | None] = SimpleQueue()
    arguments = (_keep_artifact, artifact_key(output, "progress"), updates)
    sender = threading.Thread(target=copy_context().run, args=arguments, name="ormf-progress", daemon=True)
    to_artifact = events.Periodic(lambda now: updates.put((now.percent, now.phase)), _ARTIFACT_SECONDS)
    to_log = events.Periodic(lambda now: get_run_logger().info("Progress: %s", now), _LOG_SECONDS)
    sender.start()
    try:
        with events.listening(to_artifact), events.listening(to_log):
            yield
        updates.put((100.0, "done"))
    finally:
        updates.put(None)
    sender.join(timeout=10)
