"""The Prefect tasks that the flows are made of, for your own flows too.

No result is cached or stored, and Prefect's server is told nothing of a task's arguments.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.context import TaskRunContext

from ormf.errors import OrmfError
from ormf.flows import publishing
from ormf.flows.outages import OUTAGES
from ormf.pipeline.catalog import JOBS
from ormf.pipeline.events import Outcome

if TYPE_CHECKING:
    from ormf.pipeline.engine.run import Run


def _is_io_error(_task: Any, _run: Any, state: Any) -> bool:
    return isinstance(state.result(raise_on_failure=False), OSError)


def _is_no_refusal(record: logging.LogRecord) -> bool:
    """A refusal is in the failed state's message. Prefect would add its traceback, once for each level."""
    return not (record.exc_info and isinstance(record.exc_info[1], OrmfError))


for _name in ("prefect.task_runs", "prefect.flow_runs", "prefect.engine"):
    logging.getLogger(_name).addFilter(_is_no_refusal)

_UNSTORED: dict[str, Any] = {"cache_policy": NO_CACHE, "persist_result": False}
_RETRIED: dict[str, Any] = _UNSTORED | {
    "retries": 3,
    "retry_delay_seconds": [2, 10, 60],
    "retry_condition_fn": _is_io_error,
}

_committed: WeakKeyDictionary[Run, Any] = WeakKeyDictionary()
"""Where each run stood before the first try of its present task."""


def _log(outcome: Outcome) -> None:
    for label, value in outcome.facts.items():
        get_run_logger().info("%s: %s", label, value)


def _rename(name: str) -> None:
    """The name reaches the server with the task's next state."""
    if context := TaskRunContext.get():
        context.task_run.name = name


@task(name="plan", task_run_name="plan", **_RETRIED)
def plan(job: str, *paths: Any, **options: Any) -> Run:
    """Lock the store of a `factorize`, `separate` or `apply`, open its input, and find what is new.

    The caller closes the run.
    """
    from ormf.pipeline.api import open_run

    run = open_run(job, *paths, **options)
    try:
        _log(run.describe())
    except BaseException:
        run.close()
        raise
    return run


@task(name="learn and encode", task_run_name="learn and encode", **_RETRIED)
def learn_and_encode(run: Run) -> Outcome | None:
    """Take the run through its next range of samples, and commit. Returns None while there is more to do."""
    before = _committed.setdefault(run, replace(run.position))
    outcome = run.advance()
    del _committed[run]
    ranges = {
        "learn": (before.learned, run.position.learned),
        "encode": (before.encoded, run.position.encoded),
    }
    if done := [f"{verb} {start:,} to {stop:,}" for verb, (start, stop) in ranges.items() if stop > start]:
        _rename(", ".join(done))
    elif outcome and not outcome.figures.get("new_samples"):
        _rename("no new samples")
    return outcome


@task(name="run whole job", task_run_name="{job}", **_RETRIED)
def run_whole_job(job: str, *paths: Any, **options: Any) -> Outcome:
    """Run any job as one task. `denoise` and the network jobs have no smaller steps."""
    outcome: Outcome = JOBS[job].function(*paths, **options)
    return outcome


@task(name="publish", task_run_name="publish", **_UNSTORED)
def publish(job: str, outcome: Outcome) -> Outcome:
    """Write the report, log the outcome, emit its alerts, and leave artifacts. Adds the report's address."""
    outcome = publishing.with_report(outcome)
    _log(outcome)
    for note in outcome.notes:
        get_run_logger().info("Note: %s", note)
    for alert in outcome.alerts:
        get_run_logger().warning("Unusual: %s", alert)
    try:
        publishing.announce(job, outcome)
    except OUTAGES:
        return publishing.unrecorded(outcome)
    return outcome
