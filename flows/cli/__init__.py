"""The `ormf` command."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any

from ormf.errors import OrmfError
from ormf.flows.cli.arguments import build_parser
from ormf.flows.server import check_server, configured_server
from ormf.pipeline import events
from ormf.pipeline.catalog import JOBS, Entry
from ormf.pipeline.options import StoreOptions


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _stop_at_next_commit(_number: int, _frame: object) -> None:
    if events.stop_requested.is_set():
        raise KeyboardInterrupt
    events.stop_requested.set()
    os.write(2, b"ormf: stopping after this minibatch; press Ctrl-C again to stop at once.\n")


def _flow(job: str) -> Any:
    # The terminal gets our own one line on a failure. Prefect's log still goes to its server.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_ENABLED", "true")
    os.environ.setdefault("PREFECT_SERVER_LOGGING_LEVEL", "CRITICAL")
    from ormf.flows.definitions import flow_for

    if configured_server():
        check_server()
    else:
        _say("Starting Prefect's temporary server ...")
    return flow_for(job)


def _run(entry: Entry, given: dict[str, Any]) -> None:
    paths = [given[name] for name in entry.paths]
    options = {each.name: given[each.name] for each in fields(entry.options) if each.name in given}
    is_real_job = entry.name in JOBS and not options.get("dry_run")
    function = (
        _flow(entry.name) if is_real_job and (given["prefect"] or configured_server()) else entry.function
    )
    if is_real_job and issubclass(entry.options, StoreOptions):
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, _stop_at_next_commit)
    from ormf.flows.cli import terminal

    with terminal.progress_bar():
        outcome = function(*paths, **options)
    with suppress(BrokenPipeError):  # a reader such as `head` may have left
        print(terminal.summary(outcome))


def _dispatch(given: dict[str, Any]) -> None:
    if given["command"] == "demo":
        from ormf.flows.cli.demo import run_demo

        run_demo(given["folder"], _flow("separate"))
    elif given["command"] == "schedule":
        from ormf.flows.schedule import serve

        serve(given["job_file"], given["port"], _say)
    else:
        _run(given["entry"], given)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = build_parser()
    given = vars(parser.parse_args(arguments))
    if given["command"] is None:
        parser.print_help()
        return 0
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _dispatch(given)
    except OrmfError as error:
        _say(f"ormf: {' '.join(str(error).split())}")
        return 1
    except OSError as error:
        from ormf.pipeline.sources.files import redact

        _say(
            f"ormf: {redact(' '.join(str(error).split()))}. Nothing committed is lost; mend this and run again."
        )
        return 1
    except KeyboardInterrupt:
        _say("ormf: stopped. Nothing committed is lost; run the same command to go on.")
        return 130
    finally:
        events.stop_requested.clear()
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return 0
