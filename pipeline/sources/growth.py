"""Telling the rows that a producer has yet to write from real ones.

An array that was made longer reads as its fill value until it is written. So does a finished array whose
last rows equal the fill value, because such chunks need not be stored.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ormf.pipeline.sources.arrays import BAND_BYTES, ArraySource
from ormf.pipeline.sources.base import ALL_STEPS, Source
from ormf.pipeline.sources.boxes import Box, tiles
from ormf.pipeline.sources.fields import holds_dates
from ormf.pipeline.sources.matching import Matched
from ormf.pipeline.sources.ranges import Ranges

# This runs before the memory plan, so it leaves alone a chunk that the plan might refuse.
_LARGEST_CHUNK_BYTES = 64 << 20
# No more of an empty end than this is read through, so that a huge declared shape opens at once.
_MOST_TAIL_BYTES, _MOST_TAIL_CHUNKS = 1 << 28, 4096
_MOST_HELD_BYTES = 128 << 20
_VALUES_AT_ONCE = 1 << 20
_TIMES_AT_ONCE, _MOST_TAIL_TIMES = 1 << 16, 1 << 24


@dataclass(frozen=True)
class Tail:
    """Where an array's values end, in steps of its first sample dimension."""

    complete: int
    """Later steps have only the fill value, in all of their chunks or in some that had values until then."""
    valued: int
    """Later steps have nothing but the fill value. It is 0 where no value was found."""


def is_fill(values: np.ndarray, fill: Any) -> np.ndarray:
    return np.isnan(values) if fill != fill else values == fill


def n_steps(source: Source) -> int:
    return source.layout.samples[source.layout.sample_dim]


def leave_out(source: ArraySource, steps: int, reason: str) -> None:
    """Offer only the first `steps`."""
    if (missing := n_steps(source) - steps) > 0:
        count = missing * source.layout.line
        source.notes += (f"The last {count} sample(s) of {source.label} {reason}; a later run takes them",)
        source.keep(steps)


def follow_coordinates(source: ArraySource) -> None:
    """Leave out the steps that a coordinate has not reached."""
    dim = source.layout.sample_dim
    steps = min([n_steps(source), *(c.shape[(c.dims or ()).index(dim)] for c in source.growing.values())])
    times = source.growing.get(dim)
    if times is not None and (dim.lower() == "time" or holds_dates(times)):
        is_clock = len(times.shape) == 1 and times.dtype.kind in "iufM"
        if is_clock and times.fill is not None:
            steps = _timed_steps(times.array, steps, times.fill)
    leave_out(source, steps, f"have no {dim} yet")


def _timed_steps(times: Any, steps: int, fill: Any) -> int:
    for end in range(steps, max(0, steps - _MOST_TAIL_TIMES), -_TIMES_AT_ONCE):
        first = max(0, end - _TIMES_AT_ONCE)
        values = np.asarray(times[(slice(first, end),)])
        written = np.flatnonzero(~is_fill(values, fill))
        if len(written):
            values = values[: written[-1] + 1]
            timed = first + len(values)
            if fill != fill or abs(float(np.asarray(fill).astype(float))) > 1e9:
                return timed  # no clock reads NaN or netCDF's mark
            # A fill value of zero is a real time, unless the clock would have to run back to it.
            if not (values[1:] >= values[:-1]).all():
                return steps
            return timed if values[-1] > fill else min(timed + 1, steps)
    return steps


def find_tail(source: ArraySource, fill: Any, is_listed: bool = False) -> Tail:
    """Read back from the end as far as the last value. That is usually one chunk.

    Past a long blank end, the array is taken to be filled from its start, unless its chunks can be listed.
    """
    steps, axis = n_steps(source), source.order[0]
    if math.prod(source.chunks) * source.stored.array.dtype.itemsize > _LARGEST_CHUNK_BYTES:
        return Tail(steps, 0)
    counts = [-(-size // chunk) for size, chunk in zip(source.stored.shape, source.chunks, strict=True)]
    band_chunks = math.prod(counts[:axis] + counts[axis + 1 :])
    band_bytes = band_chunks * math.prod(source.chunks) * source.stored.dtype.itemsize
    most_bands = _MOST_TAIL_BYTES // band_bytes
    most_bands = min(most_bands, _MOST_TAIL_CHUNKS // band_chunks) if source.stored.chunks else most_bands
    end, length = steps, source.chunks[axis]
    while end > 0:
        first = max(0, end - length + -end % source.chunks[axis])
        if steps - first > most_bands * source.chunks[axis]:
            if is_listed or not most_bands:
                return Tail(end, 0)
            window = source.chunks[axis] * max(most_bands // 64, 1)
            starts = range(0, end, window)
            filled = bisect_left(starts, True, key=partial(_is_blank, source, fill, window))
            first, end = (starts[filled - 1], min(starts[filled - 1] + window, end)) if filled else (0, 0)
        if valued := _valued(source, fill, first, end):
            return Tail(_complete_steps(source, fill, valued), valued)
        end, length = first, 2 * length
    return Tail(0, 0)


def _is_blank(source: ArraySource, fill: Any, length: int, first: int) -> bool:
    return not _valued(source, fill, first, min(first + length, n_steps(source)))


def _valued(source: ArraySource, fill: Any, first: int, end: int) -> int:
    """The end of the last of these steps that has a value, or 0."""
    axis, valued = source.order[0], 0
    for tile in tiles(_slab(source, first, end), source.chunks, source.tile_values) if first < end else ():
        rows = np.flatnonzero(_any_in_step(~is_fill(np.asarray(source.stored.array[tile]), fill), axis))
        if len(rows) and (valued := max(valued, tile[axis].start + int(rows[-1]) + 1)) == end:
            break
    return valued


def _complete_steps(source: ArraySource, fill: Any, steps: int) -> int:
    """The chunks of a step are written one by one, so the last steps may have only some of theirs."""
    axis = source.order[0]
    step_bytes = source.layout.line * source.layout.n_features * source.stored.array.dtype.itemsize
    first = max(0, steps - 1 - (steps - 1) % source.chunks[axis] - source.chunks[axis])
    slab = _slab(source, first, steps)
    others = [
        (size, chunk)
        for a, (size, chunk) in enumerate(zip(source.stored.shape, source.chunks, strict=True))
        if a != axis
    ]
    if all(chunk >= size for size, chunk in others) or (steps - first) * step_bytes > BAND_BYTES:
        return steps
    if not source.stored.chunks:
        return steps
    complete = np.ones(steps - first, bool)
    for tile in tiles(slab, source.chunks, 1):
        filled = ~is_fill(np.asarray(source.stored.array[tile]), fill)
        complete[tile[axis].start - first : tile[axis].stop - first] &= _any_in_step(filled, axis)
        if not complete[0]:
            return steps  # empty chunks are usual here
    count = int(complete.sum())
    return first + count if complete[:count].all() else steps


def settle_file(source: ArraySource) -> None:
    """For an array that can grow inside one file."""
    if source.stored.fill is not None:
        source.unsettled = (
            n_steps(source) - find_tail(source, source.stored.fill).complete
        ) * source.layout.line


def unwritten(source: Source, fresh: Ranges, suspects: Ranges) -> Ranges:
    """Of the `fresh` steps, those that look as if they were set aside to be filled in.

    They are the array's blank end, the bands of which no chunk is stored, and blank steps that are next to
    those bands or among the `suspects`. Blank steps elsewhere are data.
    """
    source = source.source if isinstance(source, Matched) else source
    steps, line = n_steps(source), source.layout.line
    found = Ranges([(steps - source.unsettled // line, steps)])
    # Any array may have been made of zeros or NaN. One that its library loads whole waits for the memory plan.
    if (
        isinstance(source, ArraySource)
        and not found
        and source.stored.held_bytes <= _MOST_HELD_BYTES
        and fresh & Ranges([(steps - 1, steps)])
    ):
        last = np.asarray(
            source.stored.array[tuple(slice(size - 1, size) for size in source.stored.shape)]
        ).item()
        if last == 0 or last != last:
            tail = find_tail(source, last)
            found = Ranges([(tail.valued or tail.complete, steps)])
    stamps = source.stamps()
    if stamps is not None and source.status.stamp is None:
        bands = [(start, stop) for start, stop, _ in stamps.tolist() if stop != ALL_STEPS]
        holes, length = fresh - Ranges(bands), source.chunk_samples // line
        found |= holes
        suspects |= Ranges((start - length, stop + length) for start, stop in holes)
    at_once = max(_VALUES_AT_ONCE // (line * source.layout.n_features), 1)
    blank: list[tuple[int, int]] = []
    for start, stop in () if source.needs_restaging else (suspects & fresh) - found:
        for first in range(start, stop, at_once):
            rows = source.read(first * line, min(first + at_once, stop) * line)
            is_blank = ~np.nan_to_num(rows, posinf=1, neginf=1).reshape(len(rows) // line, -1).any(axis=1)
            blank += Ranges.where(is_blank, first)
    return (found | Ranges(blank)) & fresh


def _slab(source: ArraySource, first: int, end: int) -> Box:
    return tuple(
        slice(first, end) if axis == source.order[0] else slice(0, size)
        for axis, size in enumerate(source.stored.shape)
    )


def _any_in_step(filled: np.ndarray, axis: int) -> Any:
    return filled.any(axis=tuple(other for other in range(filled.ndim) if other != axis))
