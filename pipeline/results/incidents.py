"""What a store keeps for its alerts, in a state folder of its own: all incidents, the marks, and the detector."""

from __future__ import annotations

import json
import zlib
from dataclasses import asdict, dataclass, field, replace
from typing import TypeVar

import numpy as np
from pydantic import TypeAdapter

from ormf.learner import state
from ormf.learner.time.series import Series
from ormf.monitoring.detector import update
from ormf.monitoring.incidents import Incident, Status
from ormf.monitoring.marks import Mark, verdict_on_chief
from ormf.monitoring.state import Detector
from ormf.monitoring.traces import Trace
from ormf.pipeline.store.commit import Commit
from ormf.pipeline.store.states import StateFolder

T = TypeVar("T")


@dataclass(frozen=True)
class Entry:
    """An incident in the user's words."""

    incident: Incident
    start: str
    end: str
    """The labels of its first and last sample. The second is empty while it lasts."""
    features: list[str]
    """The names of its chief findings."""
    channels: list[str]
    """The names of their channels, which differ where a channel has several features."""
    text: str


@dataclass
class Log:
    entries: list[Entry] = field(default_factory=list)
    """In the order of opening."""
    marks: list[Mark] = field(default_factory=list)
    """Their channels are features."""
    group: int = 1
    """The features in one of the detector's channels."""
    is_dated: bool = False
    """Whether labels and times are dates."""
    is_watched: bool = False
    """Whether the last samples have been judged."""

    @classmethod
    def of(cls, commit: Commit) -> Log:
        folder = _folder(commit)
        return _read_json(folder, "log", cls) if folder else cls()

    def in_channels(self, mark: Mark) -> Mark:
        return replace(mark, channels=tuple(sorted({each // self.group for each in mark.channels})))

    def verdict(self, entry: Entry) -> int:
        """Return the marks' verdict on an incident's chief finding, or 0."""
        return verdict_on_chief(entry.incident, list(map(self.in_channels, self.marks)))

    @property
    def open(self) -> list[Entry]:
        return [each for each in self.entries if each.incident.status == Status.OPEN]


@dataclass(frozen=True)
class _Records:
    """The parts of a detector that are no arrays."""

    incidents: tuple[Incident, ...]
    marks: tuple[Mark, ...]
    n_traces: int


@dataclass(frozen=True)
class Watch:
    detector: Detector
    backlog: Series = field(default_factory=Series.empty)
    """The last rows of a large first run. They are learned only if another run comes."""
    scales: np.ndarray = field(default_factory=lambda: np.zeros((2, 0)))
    """Of the features, where a channel has several: see `channels.with_scales`."""

    @classmethod
    def of(cls, commit: Commit) -> Watch | None:
        folder = _folder(commit)
        if not (folder and "detector" in folder.names()):
            return None
        arrays, records = folder.read("detector"), _read_json(folder, "records", _Records)
        traces = tuple(state.restored(Trace, f"trace{each}.", arrays) for each in range(records.n_traces))
        watch = state.restored(cls, "", arrays)
        return replace(
            watch,
            detector=replace(watch.detector, traces=traces, incidents=records.incidents, marks=records.marks),
        )

    def settled(self) -> Detector:
        return update(self.detector, self.backlog)[0] if len(self.backlog) else self.detector


def save(commit: Commit, log: Log, watch: Watch | None) -> None:
    """It takes effect when the record is published."""
    folder = StateFolder.new(commit.place)
    _write_json(folder, "log", log)
    if watch:
        detector = watch.detector
        arrays = state.to_arrays(
            replace(watch, detector=replace(detector, traces=(), incidents=(), marks=()))
        )
        for number, trace in enumerate(detector.traces):
            arrays |= state.to_arrays(trace, f"trace{number}.")
        folder.write("detector", arrays)
        _write_json(folder, "records", _Records(detector.incidents, detector.marks, len(detector.traces)))
    commit.record.details.watch = folder.name


def _folder(commit: Commit) -> StateFolder | None:
    return StateFolder(commit.place, name) if (name := commit.record.details.watch) else None


def _write_json(folder: StateFolder, name: str, value: object) -> None:
    text = json.dumps(asdict(value)).encode()  # type: ignore[call-overload]
    folder.write(name, {"json": np.frombuffer(zlib.compress(text), np.uint8)})


def _read_json(folder: StateFolder, name: str, kind: type[T]) -> T:
    return TypeAdapter(kind).validate_python(json.loads(zlib.decompress(folder.read(name)["json"].tobytes())))
