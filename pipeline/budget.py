"""The memory budget, and the sizes that a job chooses to stay inside it."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil
from dask.utils import parse_bytes

from ormf.errors import OrmfError

T = TypeVar("T")

# Measured resident size of the interpreter and its libraries, with room for numba to compile the kernels.
_LIBRARY_BYTES = 420_000_000
_PREFECT_BYTES = 110_000_000
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Cost:
    memory: int
    """The peak, besides the libraries and the source's own overhead."""
    disk_per_sample: float
    seconds_per_sample: float
    """On one core."""
    fixed_disk: float = 0.0
    fixed_seconds: float = 2.0


def size_text(n_bytes: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if n_bytes >= size * 0.9995:
            return f"{n_bytes / size:.3g}{unit}"
    return f"{n_bytes / 1e3:.3g}kB"


def memory_budget(memory: str | int | None) -> int:
    """`memory` in bytes; by default, half of what the machine or its container has."""
    if memory is None:
        limits = [Path(name).read_text().strip() for name in _CONTAINER_LIMITS if Path(name).exists()]
        most = min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])
        return int(max(most // 2, min(most * 0.85, 1e9)))
    try:
        budget = int(parse_bytes(memory))
    except (ValueError, OverflowError):
        budget = 0
    if budget < 1000 or not any(character.isdigit() for character in str(memory)):
        raise OrmfError(f"{memory!r} is not an amount of memory; write it like 800MB or 2GB.")
    return budget


class Budget:
    """Every job's peak is the libraries, what it holds throughout, and the work in hand."""

    def __init__(self, memory: str | int | None) -> None:
        self.allowed = self._given = memory_budget(memory)
        """A cluster may lower it, to where its workers pause."""
        self.libraries = _LIBRARY_BYTES + _PREFECT_BYTES * ("prefect" in sys.modules)
        self.held = 0
        self.peak = 0
        """Of all the work that has been granted."""

    def __str__(self) -> str:
        return f"{size_text(self.peak)} of the {size_text(self.allowed)} allowed"

    @property
    def room(self) -> int:
        return self.allowed - self.libraries - self.held

    def first_fitting(self, ways: Iterable[tuple[T, int]]) -> T:
        """Of some ways to work, each with its bytes. If none fits, the refusal names a budget that will do."""
        peaks = []
        for way, n_bytes in ways:
            peaks.append(self.libraries + self.held + n_bytes)
            if peaks[-1] <= self.allowed:
                self.peak = max(self.peak, peaks[-1])
                return way
        enough, allowed = size_text(min(peaks) * 1.01), size_text(self.allowed)
        if self.allowed < self._given:
            raise OrmfError(
                f"This job needs {enough} on each worker, and they pause at {allowed}; start them with a "
                "higher --memory-limit or fewer threads."
            )
        raise OrmfError(
            f"This job needs {enough} of memory and {allowed} is allowed; give --memory {enough}."
        )

    def require(self, n_bytes: int) -> None:
        self.first_fitting([(None, n_bytes)])
