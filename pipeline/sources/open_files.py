"""The files of a folder that are open at one time, and those that are decoded ahead of their readers."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np

from ormf.errors import OrmfError
from ormf.kernels.threads import limit_threads
from ormf.pipeline.sources.base import Source


@dataclass
class Slot:
    source: Source | None = None
    decoded: tuple[int, np.ndarray] | None = None
    """A first sample, and the values from there to the file's end."""
    users: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


class OpenFiles:
    """No more than `width` are open. A thread that wants another waits until one is idle."""

    def __init__(self, open_file: Callable[[str], Source]) -> None:
        self._open_file, self.width, self._places = open_file, 1, dict[str, int]()
        self._slots: dict[str, Slot] = {}
        self._change, self._pool = threading.Condition(), list[ThreadPoolExecutor]()
        self._asked = deque[str]()

    def widen(self, width: int, names: Sequence[str]) -> None:
        """`names` are in the order in which the files are read."""
        self.width, self._places = width, {name: place for place, name in enumerate(names)}
        self._asked = deque(maxlen=width // 2)

    @contextmanager
    def using(self, name: str, opened: Source | None = None) -> Iterator[tuple[Source, Slot]]:
        """A file that is not open may be given as `opened`."""
        slots, place = self._slots, self._places.get

        def idle() -> list[str]:
            return [each for each in slots if not slots[each].users]

        with self._change:
            self._change.wait_for(lambda: name in slots or len(slots) < self.width or idle())
            if (
                name not in slots and len(slots) >= self.width
            ):  # readers go forwards, so the hindmost is closed
                self._close(
                    max(
                        idle(), key=lambda each: (place(name, 0) - place(each, 0)) % max(len(self._places), 1)
                    )
                )
            slot = slots.setdefault(name, Slot(opened))
            slot.users += 1
        try:
            with slot.lock:
                source = slot.source = slot.source or self._open_file(name)
            yield source, slot
        finally:
            with self._change:
                slot.users -= 1
                self._change.notify_all()

    def decode(self, name: str, first: int = 0) -> None:
        """Keep the values of a file from sample `first` on, for as long as it is open."""
        with self.using(name) as (source, slot), slot.lock:
            slot.decoded = slot.decoded or (first, source.read(first, source.layout.n_samples))

    def decode_ahead(self, names: Sequence[str]) -> None:
        """Each on a thread of its own. A file that fails does so again for its reader."""

        def work(name: str) -> None:
            with suppress(OrmfError, OSError), limit_threads(1):
                self.decode(name)

        with self._change:
            self._pool = self._pool or [ThreadPoolExecutor(self.width // 2, thread_name_prefix="ormf-ahead")]
            for name in [name for name in names if name not in self._asked]:
                self._asked.append(name)
                self._pool[0].submit(work, name)

    def _close(self, name: str) -> None:
        if source := self._slots.pop(name).source:
            source.close()

    def close(self) -> None:
        while self._pool:
            self._pool.pop().shutdown(cancel_futures=True)
        for name in [*self._slots]:
            self._close(name)
