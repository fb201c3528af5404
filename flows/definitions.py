"""A Prefect flow for each job, with a task for each stretch of work."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

from prefect import Flow, task
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.cache_policies import NO_CACHE

from ormf.flows import publishing
from ormf.pipeline import events
from ormf.pipeline.catalog import JOBS, Entry
from ormf.pipeline.events import Outcome
from ormf.pipeline.options import StoreOptions
from ormf.pipeline.sources.files import redact

T = TypeVar("T")

RETRY_DELAYS: list[float] = [2, 10, 60]
_PROGRESS_SECONDS = 2.0


def _is_io_error(_task: Any, _run: Any, state: Any) -> bool:
    return isinstance(state.result(raise_on_failure=False), OSError)


def _as_task(name: str, work: Callable[[], T]) -> T:
    """The task has no arguments and no stored result, so Prefect neither hashes, caches nor sees any data."""

    def stretch() -> T:
        return work()

    return task(
        name=name,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(RETRY_DELAYS),
        retry_delay_seconds=RETRY_DELAYS,
        retry_condition_fn=_is_io_error,
    )(stretch)()


class _PrefectListener(events.Listener):
    def __init__(self) -> None:
        self.artifact: Any = create_progress_artifact(0.0, description="starting")
        self.updated = time.monotonic()

    def progress(self, progress: events.Progress) -> None:
        if time.monotonic() - self.updated > _PROGRESS_SECONDS:
            self.show(100 * progress.done / max(progress.total, 1), progress.phase)

    def show(self, percent: float, phase: str) -> None:
        update_progress_artifact(self.artifact, percent, description=phase)
        self.updated = time.monotonic()

    def stretch(self, work: Callable[[], T]) -> T:
        return _as_task("advance and commit", work)


class _Flow(Flow[..., Outcome]):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """What the server is told of the parameters, which must not include a URL's password or token."""
        public = {
            name: redact(value) if isinstance(value, str) else value for name, value in parameters.items()
        }
        return dict(super().serialize_parameters(public))


def _signature(entry: Entry) -> inspect.Signature:
    parameter, types = inspect.Parameter, get_type_hints(entry.options)
    types |= dict.fromkeys(entry.options.repeatable(), tuple[str, ...] | str | None)
    paths = [parameter(name, parameter.POSITIONAL_OR_KEYWORD, annotation=str | Path) for name in entry.paths]
    options = [
        parameter(each.name, parameter.KEYWORD_ONLY, default=each.default, annotation=types[each.name])
        for each in fields(entry.options)
    ]
    return inspect.Signature(paths + options)


@cache
def flow_for(job: str) -> Flow[..., Outcome]:
    entry, signature = JOBS[job], _signature(JOBS[job])

    def run(*arguments: Any, **keywords: Any) -> Outcome:
        options = dict(signature.bind(*arguments, **keywords).arguments)
        paths = [options.pop(name) for name in entry.paths]
        listener = _PrefectListener()
        with events.listening(listener):
            if issubclass(entry.options, StoreOptions):
                outcome: Outcome = entry.function(*paths, **options)
            else:
                outcome = _as_task(entry.name, lambda: entry.function(*paths, **options))
        listener.show(100.0, "done")
        return publishing.publish(entry.name, outcome)

    # Prefect finds a deployed flow by its module and name, and its parameters by its signature.
    run.__name__ = run.__qualname__ = entry.identifier
    run.__module__, run.__doc__ = "ormf.flows", entry.help.capitalize() + "."
    run.__annotations__ = {name: each.annotation for name, each in signature.parameters.items()}
    run.__signature__ = signature  # type: ignore[attr-defined]
    return _Flow(run, name=f"ormf-{entry.name.replace(' ', '-')}", persist_result=False)
