"""A Prefect flow for each job."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

from prefect import Flow
from prefect.context import FlowRunContext

from ormf.flows import publishing, tasks
from ormf.flows.outages import OUTAGES, server_answers
from ormf.flows.progress import showing_progress
from ormf.pipeline.catalog import JOBS, Entry
from ormf.pipeline.events import Outcome
from ormf.pipeline.options import StoreOptions
from ormf.pipeline.sources.files import redact

T = TypeVar("T")

_finished: ContextVar[list[Outcome]] = ContextVar("ormf_finished")


def _public(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_public(each) for each in value]
    return redact(value) if isinstance(value, str) else value


class _Flow(Flow[..., Outcome]):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """What the server is told of the parameters, which must not include a URL's password or token."""
        return dict(super().serialize_parameters({name: _public(each) for name, each in parameters.items()}))

    def with_options(self, **options: Any) -> Flow[..., Outcome]:
        changed = super().with_options(**options)
        changed.__class__ = type(self)  # Prefect makes a plain Flow
        return changed


def _only_a_lease_can_cancel() -> bool:
    """A timeout raises the same error. A person's Cancel comes as a signal."""
    run = FlowRunContext.get()
    state = run and run.flow_run and run.flow_run.state
    is_leased = state and state.state_details.deployment_concurrency_lease_id
    return bool(is_leased and run and run.flow and not run.flow.timeout_seconds)


def _through_an_outage(step: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    """Prefect cancels a run whose concurrency lease it cannot renew. The store's own lock keeps runs apart."""
    try:
        return step(*arguments, **keywords)
    except asyncio.CancelledError:
        if not _only_a_lease_can_cancel():
            raise
        return step(*arguments, **keywords)


def _work(entry: Entry, paths: list[Any], options: dict[str, Any]) -> Outcome:
    is_published = False
    with ExitStack() as stack:
        with showing_progress(paths[-1]):
            if issubclass(entry.options, StoreOptions):
                run = _through_an_outage(tasks.plan, entry.name, *paths, **options)
                stack.callback(run.close)
                stack.callback(lambda: None if is_published else run.keep_alerts())
                while (outcome := _through_an_outage(tasks.learn_and_encode, run)) is None:
                    pass
            else:
                outcome = _through_an_outage(tasks.run_whole_job, entry.name, *paths, **options)
        outcome = tasks.publish(entry.name, outcome)
        is_published = publishing.UNRECORDED not in outcome.notes
    _finished.get([]).append(outcome)
    return outcome


def _signature(entry: Entry) -> inspect.Signature:
    parameter, types = inspect.Parameter, get_type_hints(entry.options)
    types |= dict.fromkeys(entry.options.repeatable(), tuple[str, ...] | str | None)
    how: Any = (
        {"annotation": str | Path | None, "default": None} if entry.optional else {"annotation": str | Path}
    )
    paths = [parameter(name, parameter.POSITIONAL_OR_KEYWORD, **how) for name in entry.paths]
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
        paths = [options.pop(name, None) for name in entry.paths]
        return _work(entry, [path for path in paths if path is not None], options)

    # Prefect finds a deployed flow by its module and name, and its parameters by its signature and docstring.
    description = entry.help[0].upper() + entry.help[1:] + "."
    explained = entry.paths | {each.name: each.metadata["help"] for each in fields(entry.options)}
    run.__doc__ = f"{description}\n\nArgs:\n" + "".join(f"    {n}: {text}\n" for n, text in explained.items())
    run.__name__ = run.__qualname__ = entry.identifier
    run.__module__ = "ormf.flows"
    run.__annotations__ = {name: each.annotation for name, each in signature.parameters.items()}
    run.__signature__ = signature  # type: ignore[attr-defined]
    return _Flow(run, name=f"ormf-{job.replace(' ', '-')}", description=description, persist_result=False)


def run_with_or_without_server(job: str, *paths: Any, **options: Any) -> Outcome:
    """The job's flow. If the server is out, at the start or later, the job is done all the same."""
    finished: list[Outcome] = []
    token = _finished.set(finished)
    try:
        if server_answers():
            return flow_for(job)(*paths, **options)
    except OUTAGES:
        pass
    finally:
        _finished.reset(token)
    return publishing.unrecorded(finished[0] if finished else JOBS[job].function(*paths, **options))
