"""The files of a folder or a glob, joined end to end along their first sample dimension."""

from __future__ import annotations

import bisect
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from ormf.errors import OrmfError
from ormf.pipeline.sources.base import ALL_FEATURES, QUIET_SECONDS, Indices, Layout, Part, Source, runs
from ormf.pipeline.sources.extras import require
from ormf.pipeline.sources.files import File, UnreadableError
from ormf.pipeline.sources.threads import IN_FLIGHT_BYTES, THREADS, in_threads

_PART_BYTES = 1024  # a file's name, path and details, as Python objects


class JoinedSource(Source):
    """Keeps one file open at a time."""

    def __init__(
        self,
        files: Mapping[str, File],
        open_file: Callable[[File, Part | None], Source],
        known_parts: Sequence[Part],
        are_clips: bool,
    ) -> None:
        self._open_file, self._are_clips = open_file, are_clips
        self._names, self._files = list(files), list(files.values())
        self._current: tuple[int, Source] | None = None
        self._shrunk = False
        self._first: Layout | None = None
        self._parts: list[Part] = []
        known = {(part.name, part.n_bytes, part.modified_ns): part for part in known_parts}
        for number, (name, file) in enumerate(files.items()):
            # A folder's size and time say nothing of the chunks inside it.
            checkable = file.modified_ns and not file.is_folder
            part = known.get((name, file.n_bytes, file.modified_ns)) if checkable else None
            if number and self._first is None:
                self._source(0)  # new files are compared with the first
            # A clip's length is needed, and a last table or array may end in rows that are unsettled.
            if part is None or (part.seconds is None and (are_clips or number == len(files) - 1)):
                part = self._survey(number)
            if part is None:
                break
            self._parts.append(part)
        if self._first is None:
            self._source(0)
        assert self._first is not None
        self.parts = tuple(self._parts)
        self._starts: list[int] = [0, *itertools.accumulate(part.n_samples for part in self.parts)]
        first = self._first
        self.layout = replace(
            first, samples=first.samples | {first.sample_dim: self._starts[-1] // first.line}
        )
        self.overhead_bytes += len(files) * _PART_BYTES
        self._clip_starts: list[float] = [
            0.0,
            *itertools.accumulate(part.seconds or 0.0 for part in self.parts),
        ]

    def _survey(self, number: int) -> Part | None:
        """Count a file's samples. None means that it is the last, and is still being written."""
        file = self._files[number]
        is_last = 0 < number == len(self._files) - 1
        is_fresh = is_last and time.time() - file.modified_ns / 1e9 < QUIET_SECONDS
        waiting = f"{file.label} is not fully written; it is left for a later run"
        try:
            source = self._source(number)
            count = source.layout.n_samples
            if is_last and count == 1:
                source.read(0, 1)  # an image's header may be all that there is of it
        except UnreadableError:
            if not is_last:
                raise
            self.notes += (
                waiting if is_fresh else f"{file.label} is damaged and left out; replace or remove it",
            )
            return None
        if is_fresh and (source.is_damaged or (self._are_clips and file.has_changed())):
            self.notes += (waiting,)
            return None
        self.notes += source.notes
        self.unsettled, self.modified = source.unsettled, source.modified
        return Part(self._names[number], count, file.n_bytes, file.modified_ns, source.seconds)

    def _source(self, number: int) -> Source:
        if self._current is not None and self._current[0] == number:
            return self._current[1]
        self.close()
        source = self._open_file(
            self._files[number], self._parts[number] if number < len(self._parts) else None
        )
        self._current = number, source
        if self._shrunk:
            source.shrink()
        try:
            self._admit(number, source)
        except BaseException:
            self.close()
            raise
        return source

    def _admit(self, number: int, source: Source) -> None:
        if self._first is None:
            self._first, self._first_name = source.layout, self._names[number]
            self.variable, self.chunk_features = source.variable, source.chunk_features
            self._first_coords = (
                {} if self._are_clips else source.sample_coords(0, min(1, source.layout.n_samples))
            )
        if difference := _difference(source.layout, self._first):
            raise OrmfError(
                f"{self._files[number].label} cannot be joined to {self._first_name}: {difference}; "
                "remove it, or narrow the input with a glob"
            )
        if source.variable != self.variable:
            raise OrmfError(f"{self._files[number].label} does not hold {self.variable}; choose with --var")
        if number < len(self._parts) and source.layout.n_samples < self._parts[number].n_samples:
            raise OrmfError(f"{self._files[number].label} got shorter while it was read; run again")
        self.chunk_samples = max(self.chunk_samples, source.chunk_samples)
        self.overhead_bytes = max(self.overhead_bytes, source.overhead_bytes)
        self.needs_restaging |= source.needs_restaging

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """The files under samples `start:stop`, each with the range of its own samples."""
        number = bisect.bisect_right(self._starts, start) - 1
        while number < len(self.parts) and self._starts[number] < stop:
            first, end = self._starts[number : number + 2]
            if min(stop, end) > max(start, first):
                yield number, max(start, first) - first, min(stop, end) - first
            number += 1

    def read(self, start: int, stop: int, features: slice = ALL_FEATURES) -> np.ndarray:
        out, features = self._allocate(start, stop, features)
        for number, first, end in self._pieces(start, stop):
            piece = self._source(number).read(first, end, features)
            if len(piece) == len(out):
                return piece
            at = self._starts[number] + first - start
            out[at : at + len(piece)] = piece
        return out

    def read_rows(self, indices: Indices) -> np.ndarray:
        rows = np.asarray(indices, dtype=np.int64)
        out = np.empty((len(rows), self.layout.n_features), self.layout.dtype)
        numbers = np.array([bisect.bisect_right(self._starts, row) - 1 for row in rows.tolist()])
        for run in runs(numbers):
            number = int(numbers[run.start])
            out[run] = self._source(number).read_rows(rows[run] - self._starts[number])
        return out

    def sample_coords(self, start: int, stop: int) -> dict[str, xr.Variable]:
        dim, line = self.layout.sample_dim, self.layout.line
        pieces = list(self._pieces(start * line, stop * line))
        if self._are_clips:
            times = [
                self._source(number).sample_coords(first, end)["time"].values + self._clip_starts[number]
                for number, first, end in pieces
            ]
            return {"time": xr.Variable(dim, np.concatenate([[], *times]), {"units": "s"})}
        if not self._first_coords:
            names = np.array([self._names[number] for number, _, _ in pieces], dtype=str)
            counts = [(end - first) // line for _, first, end in pieces]
            return {"file": xr.Variable(dim, np.repeat(names, counts))} if dim == "frame" else {}
        found = [self._coords_of(number, first // line, end // line) for number, first, end in pieces]
        return {
            name: xr.Variable.concat([like.isel({dim: slice(0)}), *(coords[name] for coords in found)], dim)
            for name, like in self._first_coords.items()
        }

    def _coords_of(self, number: int, start: int, stop: int) -> dict[str, xr.Variable]:
        coords = self._source(number).sample_coords(start, stop)
        for name, like in self._first_coords.items():
            if name not in coords:
                raise OrmfError(
                    f"{self._files[number].label} lacks the coordinate {name}; add it or remove it"
                )
            coords[name] = _in_units_of(coords[name], like)
        return coords

    def shrink(self) -> None:
        self._shrunk = True
        if self.chunk_samples > 1:
            self.close()
            self.overhead_bytes = 0
            for number in range(len(self.parts)):
                self._source(number)
            self.overhead_bytes += len(self.parts) * _PART_BYTES

    def close(self) -> None:
        if self._current is not None:
            self._current[1].close()
        self._current = None


class FrameFolder(JoinedSource):
    """Still images, which are decoded several at a time."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._frame_bytes = self._source(0).overhead_bytes
        self._threads = max(1, min(THREADS, IN_FLIGHT_BYTES // self._frame_bytes))
        self.overhead_bytes += (self._threads - 1) * self._frame_bytes

    def read(self, start: int, stop: int, features: slice = ALL_FEATURES) -> np.ndarray:
        out, features = self._allocate(start, stop, features)
        return self._decode_into(out, range(start, stop), features)

    def read_rows(self, indices: Indices) -> np.ndarray:
        out = np.empty((len(indices), self.layout.n_features), self.layout.dtype)
        return self._decode_into(out, indices, ALL_FEATURES)

    def shrink(self) -> None:
        self.overhead_bytes -= (self._threads - 1) * self._frame_bytes
        self._threads = 1

    def _decode_into(self, out: np.ndarray, numbers: Indices, features: slice) -> np.ndarray:
        def decode(row: int, number: int) -> None:
            with self._open_file(self._files[number], self.parts[number]) as frame:
                self._admit(number, frame)
                out[row] = frame.read(0, 1, features)[0]

        in_threads([partial(decode, row, number) for row, number in enumerate(numbers)], self._threads)
        return out


def _difference(this: Layout, first: Layout) -> str | None:
    def shape(layout: Layout) -> list[str]:
        return [f"{dim} {size}" for dim, size in [*layout.samples.items(), *layout.features.items()][1:]]

    if shape(this) != shape(first):
        return f"its size is ({', '.join(shape(this))}), not ({', '.join(shape(first))})"
    if this.dtype != first.dtype:
        return f"its values are {this.dtype}, not {first.dtype}"
    if this.attrs.get("units") != first.attrs.get("units"):
        return f"its units are {this.attrs.get('units')}, not {first.attrs.get('units')}"
    for name, coord in first.coords.items():
        if coord.ndim and (name not in this.coords or not coord.equals(this.coords[name])):
            return f"its {name} labels differ, or come in another order"
    return None


def _in_units_of(times: xr.Variable, like: xr.Variable) -> xr.Variable:
    """Times of a model calendar are numbers, and each file may count them from a date of its own."""
    units, wanted = times.attrs.get("units", ""), like.attrs.get("units", "")
    if " since " not in str(wanted):
        return times
    values = times.values
    if units != wanted:
        cftime, calendar = require("cftime", "hdf5"), like.attrs.get("calendar", "standard")
        values = cftime.date2num(cftime.num2date(values, units, calendar), wanted, calendar)
    return xr.Variable(times.dims, np.asarray(values, np.float64), like.attrs)
