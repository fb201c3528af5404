"""Crossings: where the middle of a track's box passes a line, and in which direction."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ormf.video.tracking.tracklets import FRAME, HIGH, LOW, centres


@dataclass(frozen=True)
class Line:
    """A segment between two points, in pixels, where the middle of the top left pixel is at 0."""

    name: str
    x1: float
    y1: float
    x2: float
    y2: float

    @property
    def is_level(self) -> bool:
        return abs(self.x2 - self.x1) >= abs(self.y2 - self.y1)

    @property
    def directions(self) -> tuple[str, str]:
        """The two ways to cross it, as they look in the picture. They do not depend on the order of the points."""
        return ("up", "down") if self.is_level else ("left", "right")

    def crossings(self, track: np.ndarray) -> Iterator[tuple[int, str]]:
        """Yield the first frame on the far side, and the direction, for each crossing of a track of `link_tracks`.

        Something that dithers on the line counts once, since a side is reached only by a quarter of its box.
        """
        along = np.array([self.y2 - self.y1, self.x2 - self.x1], float)
        normal = along[::-1] * (1, -1)
        normal *= np.sign(normal[int(not self.is_level)])
        places = centres(track) - 0.5 - (self.y1, self.x1)
        across, shares = places @ normal, places @ along / (along @ along)
        is_beyond, is_clear = (
            across > 0,
            4 * np.abs(across) > (track[:, HIGH] - track[:, LOW]) @ np.abs(normal),
        )
        is_clear[[0, -1]] = True
        clear, passes = np.flatnonzero(is_clear), np.flatnonzero(np.diff(is_beyond))
        for reached in clear[1:][np.diff(is_beyond[clear])]:
            last = passes[np.searchsorted(passes, reached) - 1]
            part = across[last] / (across[last] - across[last + 1])
            if 0 <= shares[last] + part * (shares[last + 1] - shares[last]) <= 1:
                yield int(track[last + 1, FRAME]), self.directions[int(is_beyond[reached])]
