"""What a person at a terminal sees of a job: a progress bar, and a closing summary."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    ProgressColumn,
    Task,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from ormf.pipeline import events
from ormf.pipeline.events import Outcome


class _Rate(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(f"{task.speed:,.0f} {task.fields['unit']}/s" if task.speed else "")


class _Bar(events.Listener):
    def __init__(self, bar: Progress) -> None:
        self.bar, self.scale = bar, (0, "")
        self.task = bar.add_task("opening", total=None, unit="")

    def progress(self, progress: events.Progress) -> None:
        if (progress.total, progress.unit) != self.scale:
            self.scale = progress.total, progress.unit
            self.bar.reset(self.task, total=progress.total, completed=progress.done, unit=progress.unit)
        self.bar.update(self.task, completed=progress.done, description=progress.phase)


@contextmanager
def progress_bar() -> Iterator[None]:
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description:<10}"),
        BarColumn(),
        TaskProgressColumn(),
        _Rate(),
        TimeRemainingColumn(),
    )
    bar = Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, refresh_per_second=4
    )
    with bar, events.listening(_Bar(bar)):
        yield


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
