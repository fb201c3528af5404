"""Ctrl-C and SIGTERM: stop at the next commit if one is near, and within seconds whatever is running."""

from __future__ import annotations

import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from ormf.pipeline import events

STATUS = 130
SECONDS_TO_FLUSH = 20

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SECONDS_TO_COMMIT, _SECONDS_TO_TIDY = 3, 2
_awaiting_commit = threading.Event()


class _Handler(events.Listener):
    """Interrupts at once, unless a job that commits is under way and has not been asked before."""

    def __init__(self, commits: bool) -> None:
        self.may_wait, self.is_under_way = commits, False

    def progress(self, progress: events.Progress) -> None:
        self.is_under_way = True

    def __call__(self, _number: int, _frame: object) -> None:
        waits, self.may_wait = self.may_wait and self.is_under_way, False
        events.stop_requested.set()
        if not waits:
            _awaiting_commit.clear()
            raise KeyboardInterrupt
        _awaiting_commit.set()
        os.write(2, b"ormf: stopping after this minibatch; press Ctrl-C again to stop at once.\n")


@contextmanager
def on_signals(commits: bool) -> Iterator[None]:
    """Within this, a signal ends in KeyboardInterrupt."""
    handler = _Handler(commits)
    before = {number: signal.signal(number, handler) for number in _SIGNALS}
    try:
        with events.listening(handler):
            yield
    except BaseException as error:
        if (
            events.stop_requested.is_set()
        ):  # Prefect, numba and others turn an interrupt into their own errors
            raise KeyboardInterrupt from error
        raise
    finally:
        events.stop_requested.clear()
        _awaiting_commit.clear()
        for number, previous in before.items():
            signal.signal(number, previous)


def start_watchdog() -> None:
    """For the rest of this process. Python runs a handler only between bytecodes of the main thread, which may
    be deep in compiled code, but it writes the signal's number to a socket at once."""
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    signal.set_wakeup_fd(sender.detach(), warn_on_full_buffer=False)
    threading.Thread(target=_watch, args=(receiver,), name="ormf-watchdog", daemon=True).start()


def _watch(receiver: socket.socket) -> None:
    while receiver.recv(1)[0] not in _SIGNALS:
        pass
    time.sleep(_SECONDS_TO_COMMIT)
    if _awaiting_commit.is_set():
        os.kill(os.getpid(), signal.SIGINT)  # unwinding still releases the lock and removes temporary files
    _exit_after(_SECONDS_TO_TIDY, STATUS)


def exit_soon(status: int) -> None:
    """The command is done. At exit Prefect would try a server that is out for seconds on each queued event."""
    threading.Thread(target=_exit_after, args=(SECONDS_TO_FLUSH, status), daemon=True).start()


def _exit_after(seconds: float, status: int) -> None:
    time.sleep(seconds)
    try:
        import psutil

        for child in psutil.Process().children(recursive=True):  # such as a Prefect server
            with suppress(psutil.Error):
                child.kill()
        if status == STATUS:
            say_stopped()
    finally:
        os._exit(status)  # a store survives a kill at any moment


@cache
def say_stopped() -> None:
    """Once, from whichever thread comes first."""
    os.write(2, b"ormf: stopped. Nothing committed is lost; run the same command to go on.\n")
