"""The `ormf` command."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from typing import Any

from ormf.errors import OrmfError
from ormf.flows.cli import stopping, terminal
from ormf.flows.cli.arguments import build_parser
from ormf.flows.server import configured_server
from ormf.pipeline.catalog import JOBS, Entry
from ormf.pipeline.events import Outcome
from ormf.pipeline.options import StoreOptions


@contextmanager
def _importing() -> Iterator[None]:
    """Libraries make objects that never die. Searching them for cycles took a quarter of a short run."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _flow(job: str) -> Callable[..., Outcome]:
    # The terminal gets our own one line on a failure. Prefect's log still goes to its server.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_ENABLED", "true")
    os.environ.setdefault("PREFECT_SERVER_LOGGING_LEVEL", "CRITICAL")
    if not configured_server():
        terminal.say("Starting Prefect's temporary server ...")
    from ormf.flows.definitions import run_with_or_without_server

    return partial(run_with_or_without_server, job)


def _run(entry: Entry, given: dict[str, Any]) -> None:
    paths = [given[name] for name in entry.paths]
    options = {each.name: given[each.name] for each in fields(entry.options) if each.name in given}
    is_real_job = entry.name in JOBS and not options.get("dry_run")
    with terminal.showing_progress(entry.name):
        is_flow = is_real_job and (given["prefect"] or configured_server())
        with _importing():
            function = _flow(entry.name) if is_flow else entry.function
        outcome = function(*paths, **options)
    terminal.say(terminal.summary(outcome))


def _dispatch(given: dict[str, Any]) -> None:
    if given["command"] == "demo":
        with terminal.showing_progress("demo"):
            from ormf.flows.cli.demo import run_demo

            outcome = run_demo(given["folder"], _flow("separate"))
        terminal.say(terminal.summary(outcome))
    elif given["command"] == "schedule":
        terminal.say("ormf schedule: starting")
        from ormf.flows.schedule import serve

        serve(given["job_file"], given["port"], terminal.say)
    else:
        _run(given["entry"], given)


def _status_of(given: dict[str, Any]) -> int:
    try:
        with stopping.on_signals(
            commits="entry" in given and issubclass(given["entry"].options, StoreOptions)
        ):
            _dispatch(given)
    except OrmfError as error:
        terminal.complain(str(error))
        return 1
    except OSError as error:
        from ormf.pipeline.sources.files import redact

        terminal.complain(f"{redact(str(error))}. Nothing committed is lost; mend this and run again.")
        return 1
    except KeyboardInterrupt:
        stopping.say_stopped()
        return stopping.STATUS
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Without `arguments` it is the command, and has the process to itself."""
    parser = build_parser()
    given = vars(parser.parse_args(arguments))
    if given["command"] is None:
        parser.print_help()
        return 0
    if arguments is not None:
        return _status_of(given)
    stopping.start_watchdog()
    status = _status_of(given)
    stopping.exit_soon(status)
    gc.freeze()  # or Python walks every object of every library on its way out
    return status
