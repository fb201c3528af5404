"""How a job speaks to whoever runs it: progress on the way, an outcome at the end, and a request to stop."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")

stop_requested = threading.Event()
"""Set it to make a running job commit what it has and raise `Stopped`."""


class Stopped(KeyboardInterrupt):
    """The job stopped on request, at a point from which it will resume."""


@dataclass(frozen=True)
class Progress:
    phase: str
    done: int
    total: int
    unit: str = "samples"

    @property
    def percent(self) -> float:
        return 100 * self.done / max(self.total, 1)

    def __str__(self) -> str:
        return f"{self.phase}, {self.percent:.0f}% of {self.total:,} {self.unit}"


@dataclass(frozen=True)
class Outcome:
    output: str
    facts: dict[str, str]
    """What happened, for people: a label and a value on each line."""
    figures: dict[str, Any] = field(default_factory=dict)
    """The same for programs, as JSON values."""
    notes: tuple[str, ...] = ()
    alerts: tuple[str, ...] = ()
    """What is out of the ordinary, compared with earlier runs."""
    is_store: bool = False


class Listener:
    """Bars, logs and artifacts are listeners. This one does nothing."""

    def progress(self, progress: Progress) -> None:
        pass

    def stretch(self, work: Callable[[], T]) -> T:
        """Run a bounded stretch of work. It ends in a commit, and may be called again if it raises OSError."""
        return work()


class Periodic(Listener):
    """Passes progress on to `show`, at most once in so many `seconds`."""

    def __init__(self, show: Callable[[Progress], object], seconds: float) -> None:
        self._show, self._seconds, self._shown = show, seconds, time.monotonic()

    def progress(self, progress: Progress) -> None:
        if time.monotonic() - self._shown >= self._seconds:
            self._show(progress)
            self._shown = time.monotonic()


_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("ormf_listeners", default=())


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


def progress(phase: str, done: int, total: int, unit: str = "samples") -> None:
    for listener in _listeners.get():
        listener.progress(Progress(phase, done, total, unit))


def checkpoint(phase: str, done: int, total: int, unit: str) -> None:
    """Report progress, and stop if asked to. For work that has nothing to commit."""
    progress(phase, done, total, unit)
    if stop_requested.is_set():
        raise Stopped


def stretch(work: Callable[[], T]) -> T:
    """Run `work` through the innermost listener."""
    return (_listeners.get() or (Listener(),))[-1].stretch(work)
