"""Events: the objects of successive frames, linked where their boxes meet."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

LONGEST_GAP = 12
"""Frames for which an object may be lost, as behind a post, and still be one event: half a second or so."""
SHORTEST = 3

Box = tuple[int, int, int, int]


@dataclass
class Event:
    """Something that moved. Objects that touch at any time are one event."""

    start: int
    end: int
    """The last frame in which it was seen."""
    top: int
    left: int
    bottom: int
    right: int
    """The box around its whole path, in pixels. As in a slice, `bottom` and `right` lie just outside."""
    size: int
    """The most pixels that it covered in one frame."""


@dataclass
class _Track:
    event: Event
    boxes: list[Box]
    """Its parts in frame `event.end`."""
    area: int


def _meet(a: Box, b: Box) -> bool:
    """Whether two boxes overlap, or miss by less than a fast object moves: half the smaller one."""
    down, across = min(a[2] - a[0], b[2] - b[0]) // 2, min(a[3] - a[1], b[3] - b[1]) // 2
    return a[0] - down < b[2] and b[0] - down < a[2] and a[1] - across < b[3] and b[1] - across < a[3]


def _join(frame: int, tracks: list[_Track]) -> _Track:
    events, current = (
        [track.event for track in tracks],
        [track for track in tracks if track.event.end == frame],
    )
    area = sum(track.area for track in current)
    event = Event(
        min(event.start for event in events),
        frame,
        min(event.top for event in events),
        min(event.left for event in events),
        max(event.bottom for event in events),
        max(event.right for event in events),
        max(area, *(event.size for event in events)),
    )
    return _Track(event, [box for track in current for box in track.boxes], area)


def _advance(frame: int, tracks: list[_Track], objects: list[list[int]]) -> list[_Track]:
    groups = [[track] for track in tracks]
    for top, left, bottom, right, area in objects:
        box = (top, left, bottom, right)
        joined, apart = [_Track(Event(frame, frame, *box, area), [box], area)], []
        for group in groups:
            earlier = (other for track in group if track.event.end < frame for other in track.boxes)
            if any(_meet(box, other) for other in earlier):
                joined += group
            else:
                apart.append(group)
        groups = [*apart, joined]
    return [group[0] if len(group) == 1 else _join(frame, group) for group in groups]


def link_events(chunks: Iterable[np.ndarray]) -> Iterator[Event]:
    """The events in consecutive chunks of the `objects` variable, each as soon as it is over.

    A chunk is (frame, object, field), as `encoding.Separation.objects`. Only open events are kept in memory.
    """
    tracks: list[_Track] = []
    first = 0
    for chunk in chunks:
        for row in np.flatnonzero(chunk[:, 0, 4]).tolist():
            frame = first + row
            yield from _long_enough(track for track in tracks if frame - track.event.end > LONGEST_GAP + 1)
            tracks = [track for track in tracks if frame - track.event.end <= LONGEST_GAP + 1]
            tracks = _advance(frame, tracks, chunk[row][chunk[row, :, 4] > 0].tolist())
        first += len(chunk)
    yield from _long_enough(tracks)


def _long_enough(tracks: Iterable[_Track]) -> Iterator[Event]:
    return (track.event for track in tracks if track.event.end - track.event.start + 1 >= SHORTEST)
