"""Events: the tracks of a video, each summed up as when, where and how large."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ormf.video.tracks import link_tracks


@dataclass
class Event:
    """One thing that came, moved and went."""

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

    def overlaps(self, other: Event) -> bool:
        """Tell whether two events share frames, and the boxes around their paths share pixels."""
        return (
            max(self.start, other.start) <= min(self.end, other.end)
            and max(self.top, other.top) < min(self.bottom, other.bottom)
            and max(self.left, other.left) < min(self.right, other.right)
        )

    @classmethod
    def of(cls, track: np.ndarray) -> Event:
        start, end = track[[0, -1], 0].tolist()
        return cls(start, end, *track[:, 1:3].min(axis=0).tolist(), *track[:, 3:6].max(axis=0).tolist())


def link_events(chunks: Iterable[np.ndarray]) -> Iterator[Event]:
    """Return the events in consecutive chunks of the `objects` variable, which is (frame, object, field)."""
    return map(Event.of, link_tracks(chunks))
