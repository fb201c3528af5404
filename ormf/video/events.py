"""Events: the objects of successive frames, linked where their boxes meet."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

LONGEST_GAP = 12
"""Frames for which an object may be lost, as behind a post, and still be one event: half a second or so."""
SHORTEST = 3
_PIECE = 0.25  # a new object beside a known one and below this share of its size is a piece of it

Box = tuple[int, int, int, int]


@dataclass
class Event:
    """Something that moved. While two objects touch, one of their events stands for both."""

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
    box: Box
    area: int
    """Those of frame `event.end`."""

    def extend(self, frame: int, box: Box, area: int) -> None:
        was, self.box, self.area = self.event, box, area
        corners = min(was.top, box[0]), min(was.left, box[1]), max(was.bottom, box[2]), max(was.right, box[3])
        self.event = Event(was.start, frame, *corners, max(was.size, area))


def _closeness(a: Box, b: Box) -> float:
    """Intersection over union, with the boxes widened by as far as a fast object moves: half the smaller."""
    shared = size_a = size_b = 1.0
    for near, far in ((0, 2), (1, 3)):
        slack = min(a[far] - a[near], b[far] - b[near]) / 2
        shared *= max(min(a[far], b[far]) - max(a[near], b[near]) + slack, 0)
        size_a, size_b = size_a * (a[far] - a[near] + slack), size_b * (b[far] - b[near] + slack)
    return shared / (size_a + size_b - shared)


def _advance(frame: int, tracks: list[_Track], objects: list[list[int]]) -> list[_Track]:
    """Pair tracks with objects, the fresh and then the closest first. The other objects start tracks."""
    left = {(top, left, bottom, right): area for top, left, bottom, right, area in objects}
    pairs = [(track, box, near) for track in tracks for box in left if (near := _closeness(track.box, box))]
    pairs.sort(key=lambda pair: (pair[0].event.end < frame - 1, -pair[2]))
    for track, box, _ in pairs:
        if box in left and track.event.end < frame:
            track.extend(frame, box, left.pop(box))
    pieces = {box for track, box, _ in pairs if box in left and left[box] < _PIECE * track.area}
    new = [(box, area) for box, area in left.items() if box not in pieces]
    return tracks + [_Track(Event(frame, frame, *box, area), box, area) for box, area in new]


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
