"""The files of a folder or a glob, joined in order of time along their first sample dimension."""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xarray as xr
from scipy.sparse import csr_array

from ormf.batches import Range, stacked
from ormf.errors import OrmfError
from ormf.kernels.threads import thread_count
from ormf.pipeline.sources.base import (
    ALL_FEATURES,
    QUIET_SECONDS,
    Indices,
    Layout,
    Part,
    Request,
    Source,
    runs,
)
from ormf.pipeline.sources.boxes import overlaps
from ormf.pipeline.sources.files import File, UnlikeError, UnreadableError, natural_order
from ormf.pipeline.sources.matching import Columns, feature_names, join_labels
from ormf.pipeline.sources.open_files import OpenFiles
from ormf.pipeline.sources.packing import Packing
from ormf.pipeline.sources.parts import counted, difference_from, partitions
from ormf.pipeline.sources.threads import in_threads
from ormf.pipeline.sources.times import as_dates, calendar_of, in_units_of, time_in_name

T = TypeVar("T")

_LARGEST = float(np.finfo(np.float32).max)
_RANGES_IN_A_FILE = 3  # with fewer, ranges that are read at once are in different files anyway
_PART_BYTES = 1024  # a file's name, path and details, as Python objects
_KEPT_BYTES = 32 << 20


def set_aside(error: Exception) -> str:
    return f"{str(error).rstrip('.')}. It is left out until it is replaced"


def _size(coords: Mapping[str, xr.Variable] | None) -> int:
    return sum(each.nbytes + _PART_BYTES for each in (coords or {}).values())


class Known(NamedTuple):
    """What earlier runs found, also in files that are gone."""

    parts: Sequence[Part] = ()
    features: Sequence[str] = ()
    sizes: Sequence[tuple[str, int]] = ()
    """Of the feature dimensions."""


class JoinedSource(Source):
    """One file is open at a time, until `spread` gives it the memory for more."""

    def __init__(
        self,
        files: Mapping[str, File],
        open_file: Callable[[File, Part | None], Source],
        known: Known,
        are_clips: bool,
        request: Request | None = None,
    ) -> None:
        """With a `request`, new files are counted side by side in its room."""
        self._open_file, self._are_clips, self._files = open_file, are_clips, files
        self._lock, self._open = threading.Lock(), OpenFiles(self._opened)
        self._recent = deque[Range]()
        """The last ranges that were read."""
        self._kept_coords, self._kept_bytes = dict[str, dict[str, xr.Variable]](), 0
        self._shrunk = False
        self._first: Layout | None = None
        self._parts: dict[str, Part] = {}
        self._columns, self._is_counted = Columns(known.features), False
        self._frame_sizes = dict(known.sizes) if are_clips else {}
        with ExitStack() as resources:
            resources.callback(self.close)
            self._count(known.parts, request or Request(), resources)
            resources.pop_all()
        self.parts, self._is_counted = self.in_order(self._parts.values()), True
        if self._first is None or self._first_name != self.parts[0].name:
            self.close()
            self._first = None  # the earliest file sets the units of time and the size of frames
            self._source(self.parts[0].name)
        assert self._first is not None
        self._starts: list[int] = [0, *itertools.accumulate(part.n_samples for part in self.parts)]
        first = self._columns.widened(self._first) if feature_names(self._first) else self._first
        if self._columns.are_ragged and first.dtype.kind != "f":
            first = replace(first, dtype=np.dtype(np.float32))  # which has gaps
        self.layout = replace(
            first, samples=first.samples | {first.sample_dim: self._starts[-1] // first.line}
        )
        if first.is_verbatim:
            packings: dict[str, Packing] = {}
            for part in self.parts:
                for name, each in self._source(part.name).layout.packings.items():
                    packings[name] = packings.get(name, each) | each
            self.layout = replace(self.layout, packings=packings)
        if not are_clips:  # the last table or array may end in rows that are unsettled
            last = self._source(self.parts[-1].name)
            self.unsettled, self.status.modified = last.unsettled, last.status.modified
            self.status.absent, self.status.roles = last.status.absent, last.status.roles
            self.notes += last.notes
        self.notes = tuple(dict.fromkeys(self.notes))
        self.overhead_bytes += len(files) * _PART_BYTES
        # A clip's time goes on from the clips before it, also from those that were deleted.
        clips = (
            self.in_order(({part.name: part for part in known.parts} | self._parts).values())
            if are_clips
            else ()
        )
        starts = itertools.accumulate((clip.seconds or 0.0 for clip in clips), initial=0.0)
        self.clip_starts: dict[str, float] = dict(zip((clip.name for clip in clips), starts, strict=False))

    def _count(self, known_parts: Sequence[Part], request: Request, resources: ExitStack) -> None:
        """Find each file's `Part`. One that cannot be read is set aside, unless none can."""
        for part in known_parts:
            file = self._files.get(part.name)
            if file and file.is_as(part):
                self._parts[part.name] = part
        if self._parts:
            self._source(next(iter(self._parts)))  # new files are compared with it
        names = list(self._files)
        latest = {names[-1], max(reversed(names), key=lambda name: self._files[name].modified_ns)}
        latest, errors = latest if len(names) > 1 else set(), []
        new = {name: self._files[name] for name in names if name not in self._parts}

        def width() -> int:
            """The first file shows how much memory one takes."""
            self.close()
            return min(request.room // max(self.overhead_bytes, 1), thread_count()) if self._first else 1

        for name, found in resources.enter_context(
            closing(counted(new, self._open_file, latest, width, request))
        ):
            file = self._files[name]
            is_fresh = name in latest and time.time() - file.modified_ns / 1e9 < QUIET_SECONDS
            waiting = f"{file.label} is not fully written; it is left for a later run"
            try:
                if isinstance(found, Exception):
                    raise found
                source = self._source(name, self._admitted(name, found[0]))
            except (UnreadableError, UnlikeError) as error:
                if isinstance(error, UnlikeError) and not known_parts:
                    raise  # nothing tells yet which of two files is the odd one
                errors.append(error)
                # A recorder is always in the middle of its last clip or frame.
                is_recorded = self._are_clips or (self._first and self._first.sample_dim == "frame")
                if is_fresh and is_recorded and isinstance(error, UnreadableError):
                    self.notes += (waiting,)
                else:
                    self.alerts += (set_aside(error),)
                continue
            if is_fresh and self._parts and (source.is_damaged or (self._are_clips and file.has_changed())):
                self.notes += (waiting,)
                continue
            self.notes, self.alerts = self.notes + source.notes, self.alerts + source.alerts
            self._parts[name] = found[1]
        if not self._parts:
            raise errors[0]

    def in_order(self, parts: Iterable[Part]) -> tuple[Part, ...]:
        """By time where every file tells it, and otherwise by name. Files without samples come last."""
        by_name = sorted(parts, key=lambda part: natural_order(part.name))
        filled = [part for part in by_name if part.n_samples]
        if all(part.first_time is not None for part in filled):
            by_time = sorted(filled, key=lambda part: part.first_time or 0.0)
            # Plain numbers may count from the start of each file, and then the files overlap.
            apart = all((a.last_time or 0.0) < (b.first_time or 0.0) for a, b in itertools.pairwise(by_time))
            if apart or self._are_clips or any(map(calendar_of, self._first_coords.values())):
                filled = by_time
        return (*filled, *(part for part in by_name if not part.n_samples))

    def _source(self, name: str, opened: Source | None = None) -> Source:
        """For a look at its layout and its status, while no other thread reads."""
        with self._open.using(name, opened) as (source, _):
            return source

    def _opened(self, name: str) -> Source:
        return self._admitted(name, self._open_file(self._files[name], self._parts.get(name)))

    def _admitted(self, name: str, source: Source) -> Source:
        with ExitStack() as resources:
            resources.enter_context(source)
            if self._shrunk:
                source.shrink()
            self._admit(name, source)
            resources.pop_all()
        return self._columns.matched(source) if feature_names(source.layout) else source

    def _admit(self, name: str, source: Source) -> None:
        label, count = self._files[name].label, source.layout.n_samples
        coords = {} if self._are_clips else source.sample_coords(0, min(1, count))
        names = feature_names(source.layout)
        if names and (unlike := self._columns.difference(names)):
            raise UnlikeError(
                f"{label} cannot be joined to the earlier data: {unlike}; remove it, or give it another output"
            )
        if self._first is None or not self._first.n_samples:
            if self._frame_sizes:  # the clip that set them may have been deleted
                source.conform(replace(source.layout, features=self._frame_sizes))
            self._first, self._first_name, self._first_coords = source.layout, name, coords
            self.variable, self.chunk_features = source.variable, source.chunk_features
        if source.variable != self.variable:
            raise UnlikeError(
                f"{label} holds {source.variable}, not {self.variable}; choose with --var, once for each that you want"
            )
        source.conform(self._first)
        difference = difference_from(source.layout, self._first)
        for key in self._first_coords.keys() & coords.keys() if count else ():
            this, first = calendar_of(coords[key]), calendar_of(self._first_coords[key])
            if this != first:
                difference = (
                    f"its {key} has {f'the {this}' if this else 'no'} calendar, not {first or 'none'}"
                )
        if difference:
            raise UnlikeError(
                f"{label} cannot be joined to {self._first_name}: {difference}; "
                "remove it, or narrow the input with a glob"
            )
        if name in self._parts and count < self._parts[name].n_samples:
            raise OrmfError(f"{label} got shorter while it was read; run again")
        if names and not self._is_counted:
            self._columns.add(source.layout)
        self.nonzeros = max(self.nonzeros, source.nonzeros)
        self.chunk_samples = max(self.chunk_samples, source.chunk_samples)
        self.overhead_bytes = max(self.overhead_bytes, source.overhead_bytes)
        self.needs_restaging |= source.needs_restaging

    def _each(self, start: int, stop: int, work: Callable[[int, int, int], T]) -> Sequence[T]:
        """Work on the files under samples `start:stop`, each by its number and the range of its own samples."""
        pieces = overlaps(self._starts, slice(start, stop))
        return in_threads([partial(work, n, own.start, own.stop) for n, own in pieces], self._threads_at_once)

    @property
    def _threads_at_once(self) -> int:
        return min(self._open.width, thread_count())

    def _read_ahead(self, number: int, start: int, stop: int) -> None:
        """Where ranges follow each other through a file, it and the next ones are each decoded whole, side by side."""
        at, part = self._starts[number], self.parts[number]
        with self._lock:
            follows = any(
                a <= at + stop and at + start <= b and (a, b) != (at + start, at + stop)
                for a, b in self._recent
            )
            self._recent.append((at + start, at + stop))
        if follows and part.n_samples >= _RANGES_IN_A_FILE * (stop - start):
            self._open.decode_ahead([each.name for each in self.parts[number + 1 :][: self._open.width // 2]])
            self._open.decode(part.name, start)

    def _within_range(self, name: str, values: np.ndarray) -> np.ndarray:
        """No result could hold a value beyond float32, such as a logger's 1.8e308. As infinity it is a gap."""
        if values.dtype.itemsize <= 4 or self.layout.is_verbatim or not values.size:
            return values
        if max(np.fmax.reduce(values, None), -np.fmin.reduce(values, None)) > _LARGEST:
            if ((np.abs(values) > _LARGEST) & np.isfinite(values)).any():
                alert = f"{self._files[name].label} has a value beyond 3.4e38. It is a gap until the file is corrected"
                with self._lock:
                    self.alerts += (alert,) * (alert not in self.alerts)
            return np.where(np.abs(values) > _LARGEST, np.inf, values)
        return values

    def read(self, start: int, stop: int, features: slice = ALL_FEATURES) -> np.ndarray:
        out, features = self._allocate(start, stop, features)

        def piece(number: int, first: int, end: int) -> np.ndarray:
            name, is_all = self.parts[number].name, end - first == len(out)
            if is_all and self._open.width > 1:
                self._read_ahead(number, first, end)
            with self._open.using(name) as (source, slot):
                at, decoded = slot.decoded or (end, out)
                values = (
                    decoded[first - at : end - at, features]
                    if at <= first
                    else source.read(first, end, features)
                )
            values = self._within_range(name, values)
            if is_all and at > first:
                return values.astype(out.dtype, copy=False)
            out[self._starts[number] + first - start :][: end - first] = values
            return out

        return next(iter(self._each(start, stop, piece)), out)

    def read_sparse(self, start: int, stop: int) -> csr_array:
        def piece(number: int, first: int, end: int) -> csr_array:
            with self._open.using(self.parts[number].name) as (source, _):
                return source.read_sparse(first, end)

        return stacked(self._each(start, stop, piece)).astype(self.layout.dtype, copy=False)

    def read_rows(self, indices: Indices) -> np.ndarray:
        rows = np.asarray(indices, dtype=np.int64)
        out = np.empty((len(rows), self.layout.n_features), self.layout.dtype)
        numbers = np.searchsorted(self._starts, rows, side="right") - 1

        def take(run: slice) -> None:
            name, first = self.parts[numbers[run.start]].name, self._starts[numbers[run.start]]
            with self._open.using(name) as (source, _):
                out[run] = self._within_range(name, source.read_rows(rows[run] - first))

        in_threads([partial(take, run) for run in runs(numbers)], self._threads_at_once)
        return out

    def sample_coords(self, start: int, stop: int) -> dict[str, xr.Variable]:
        line = self.layout.line

        def piece(number: int, first: int, end: int) -> tuple[int, dict[str, xr.Variable]]:
            return (end - first) // line, self._coords_of(number, first // line, end // line)

        return join_labels(
            self._each(start * line, stop * line, piece) or [piece(0, 0, 0)], self.layout.sample_dim
        )

    def _own_coords(self, part: Part, start: int, stop: int) -> dict[str, xr.Variable]:
        """Those of short files are kept for a while, or the commit would open each again only for its times."""
        steps, kept = part.n_samples // self.layout.line, self._kept_coords
        if (whole := kept.get(part.name)) is None:
            is_short = self._open.width > 1 and steps <= _RANGES_IN_A_FILE * (stop - start)
            with self._open.using(part.name) as (source, _):
                if not is_short or any(each.dtype == object for each in self._first_coords.values()):
                    return source.sample_coords(start, stop)
                whole = source.sample_coords(0, steps)
            with self._lock:
                self._kept_bytes += _size(whole) - _size(kept.get(part.name))
                kept[part.name] = whole
                while self._kept_bytes > _KEPT_BYTES:
                    self._kept_bytes -= _size(kept.pop(next(iter(kept))))
        return {name: each.isel({self.layout.sample_dim: slice(start, stop)}) for name, each in whole.items()}

    def _coords_of(self, number: int, start: int, stop: int) -> dict[str, xr.Variable]:
        part, dim = self.parts[number], self.layout.sample_dim
        labels: dict[str, Any] = {}
        coords = {}
        if self._first_coords or self.layout.is_verbatim or self._are_clips:
            coords = self._own_coords(part, start, stop)
        if self._are_clips:
            seconds = coords["time"].values
            coords = {"time": xr.Variable(dim, seconds + self.clip_starts[part.name], {"units": "s"})}
            labels = {"clip": part.name, "clip_frame": np.arange(start, stop)}
            if self._has_clock:
                labels["clock"] = as_dates(seconds + (np.nan if part.first_time is None else part.first_time))
        elif not self._first_coords and dim in ("frame", "file"):
            labels = {"file": part.name}
            if self._has_clock:
                labels["clock"] = as_dates(time_in_name(self._files[part.name].label))
        for name in {dim} & self._first_coords.keys() - coords.keys():
            raise OrmfError(
                f"{self._files[part.name].label} lacks the coordinate {name}; add it or remove it"
            )
        coords |= {
            name: in_units_of(coords[name], like)
            for name, like in self._first_coords.items()
            if name in coords
        }
        taken = {*coords, *self.layout.coords, *self.layout.samples, *self.layout.features}
        labels |= {key: partitions(part.name).get(key, "") for key in self._keys if key not in taken}
        return coords | {
            name: xr.Variable(dim, np.full(stop - start, value)) for name, value in labels.items()
        }

    @cached_property
    def _has_clock(self) -> bool:
        if self._are_clips:
            return any(part.first_time is not None for part in self.parts)
        return all(part.n_samples == 1 and time_in_name(self._files[part.name].label) for part in self.parts)

    @cached_property
    def _keys(self) -> list[str]:
        """A row of a long table is of all the partitions that have its time."""
        return [] if self.parts[0].members else list(partitions(self.parts[0].name))

    def shrink(self) -> None:
        self._shrunk = True
        if self.chunk_samples > 1:
            self.close()
            self.overhead_bytes = 0
            for part in self.parts:
                self._source(part.name)
            self.overhead_bytes += len(self.parts) * _PART_BYTES

    def spread(self, n_bytes: int) -> None:
        """Each further file takes what the first does, and each may be held decoded."""
        decoded = (
            max(part.n_samples for part in self.parts) * self.layout.n_features * self.layout.dtype.itemsize
        )
        each = (
            self.overhead_bytes - len(self._files) * _PART_BYTES + 2 * decoded
        )  # its columns may be reordered
        kept = _KEPT_BYTES * bool(self._first_coords)
        width = min((n_bytes - kept) // max(each, 1), 2 * thread_count(), len(self.parts))
        is_worth_it = any(file.is_worth_a_thread for file in self._files.values())
        if width > 1 and is_worth_it and not (self._are_clips or self.nonzeros or self.needs_restaging):
            self._open.widen(width, [part.name for part in self.parts])
            self._recent, self.overhead_bytes = (
                deque(maxlen=width),
                self.overhead_bytes + width * each + kept,
            )

    def reads_at_once(self, batch: int) -> bool:
        return self._open.width > 1

    def close(self) -> None:
        self._open.close()
