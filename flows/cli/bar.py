"""The progress bar that a person at a terminal sees."""

from __future__ import annotations

import sys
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
    columns = (
        TextColumn("{task.description:<10}"),
        BarColumn(),
        TaskProgressColumn(),
        _Rate(),
        TimeRemainingColumn(),
    )
    bar = Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=4,
    )
    with bar, events.listening(_Bar(bar)):
        yield
