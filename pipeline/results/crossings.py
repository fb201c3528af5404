"""The lines that `--line` names, and what crossed them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline.results import footage
from ormf.pipeline.results.stored import Stored
from ormf.video.crossings import Line

_LINE = re.compile(r"\s*(\S.*?)\s*:\s*" + r"[\s,;]+".join([r"(-?\d{1,6}(?:\.\d*)?)"] * 4) + r"\s*")


class Crossing(NamedTuple):
    frame: int
    track: int
    line: str
    direction: str


def parse_lines(stored: Stored, given: Iterable[str]) -> list[Line]:
    lines: dict[str, Line] = {}
    for text in given:
        footage.require_objects(stored)
        height, width, *_ = stored.features.values()
        if not (match := _LINE.fullmatch(text)):
            raise OrmfError(
                f"The line {text!r} is not NAME:X1,Y1,X2,Y2 in pixels; write it like gate:0,120,320,120."
            )
        name, (x1, y1, x2, y2) = match[1], map(float, match.groups()[1:])
        if (x1, y1) == (x2, y2):
            raise OrmfError(f"The line {name!r} begins where it ends; give two different points.")
        if not cv2.clipLine((0, 0, width, height), (round(x1), round(y1)), (round(x2), round(y2)))[0]:
            raise OrmfError(
                f"The line {name!r} lies outside the {width}×{height} frames; move it, with X before Y."
            )
        if name in lines:
            raise OrmfError(f"Two lines are named {name!r}; give each a name of its own.")
        lines[name] = Line(name, x1, y1, x2, y2)
    return list(lines.values())


def find_crossings(tracks: Iterable[np.ndarray], lines: Sequence[Line]) -> list[Crossing]:
    """Return the crossings in order of time. Tracks are numbered from 1."""
    return sorted(
        Crossing(frame, number, line.name, direction)
        for number, track in enumerate(tracks if lines else (), 1)
        for line in lines
        for frame, direction in line.crossings(track)
    )


class Tally(Counter[tuple[str, str]]):
    """The crossings of each line in each direction."""

    def add(self, crossings: Iterable[Crossing]) -> Tally:
        self.update((each.line, each.direction) for each in crossings)
        return self

    def words(self, line: Line) -> str:
        """Return a text such as "3 up, 5 down"."""
        return ", ".join(f"{self[line.name, direction]:,} {direction}" for direction in line.directions)
