"""What the command says: that it has started, how far it is, and a closing summary."""

from __future__ import annotations

import os
import shlex
import sys
from contextlib import AbstractContextManager

from ormf.pipeline import events
from ormf.pipeline.events import Outcome


def say(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:  # a reader such as `head` has left, and the job goes on
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def complain(problem: str) -> None:
    print(f"ormf: {' '.join(problem.split())}", file=sys.stderr, flush=True)


def showing_progress(command: str) -> AbstractContextManager[None]:
    """A bar on a terminal. A pipe or a log gets a line at once, and another every so often."""
    if not sys.stdout.isatty():
        say(f"ormf {command}: starting")
    if sys.stderr.isatty():
        from ormf.flows.cli.bar import progress_bar

        return progress_bar()
    return events.listening(events.Periodic(lambda progress: say(f"ormf {command}: {progress}"), seconds=10))


def _printable(text: str) -> str:
    """A label from the user's data must not be able to steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def summary(outcome: Outcome) -> str:
    rows = [("Result", outcome.output), *outcome.facts.items()]
    rows += [("Unusual", alert) for alert in outcome.alerts] + [("Note", note) for note in outcome.notes]
    if outcome.is_store:
        rows.append(("To see it", f"ormf report {shlex.quote(outcome.output)} report.html"))
        rows.append(("To open it", f"ormf.pipeline.open_result({outcome.output!r})"))
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:<{width}}  {_printable(value)}" for label, value in rows)
