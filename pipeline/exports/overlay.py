"""The input, with the outline and the track number of each object, and the lines that are counted."""

from __future__ import annotations

import colorsys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from pathlib import Path

import cv2
import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ormf.pipeline.exports.frames import Frames
from ormf.pipeline.results import footage
from ormf.pipeline.results.crossings import Tally, find_crossings
from ormf.video.crossings import Line

_GOLDEN = 0.618  # turns between the hues of successive tracks
_USUAL_HEIGHT = 360  # of a frame on which lines are one pixel wide
_FONT = cv2.FONT_HERSHEY_SIMPLEX
_LINE_COLOUR, _LABEL_SIZE = (255, 225, 0), 12


def _colour(number: int) -> list[int]:
    return [round(255 * each) for each in colorsys.hsv_to_rgb(number * _GOLDEN % 1, 0.6, 1)]


def _draw(pixels: np.ndarray, mask: np.ndarray, boxes: dict[int, list[int]]) -> np.ndarray:
    """The outline lies just outside the mask. It is white where it belongs to no track."""
    picture, scale = np.repeat(pixels, 3 // pixels.shape[2], axis=2), max(len(pixels) / _USUAL_HEIGHT, 1)
    line = round(scale)
    outline = cv2.dilate(mask, np.ones((2 * line + 1,) * 2, np.uint8)) > mask[..., 0]
    picture[outline] = 255
    for number, (top, left, bottom, right) in boxes.items():
        around = np.s_[max(top - line, 0) : bottom + line, max(left - line, 0) : right + line]
        picture[around][outline[around]] = _colour(number)
    for number, (top, left, _, _) in boxes.items():
        (width, height), _ = cv2.getTextSize(str(number), _FONT, 0.35 * scale, line)
        x, y = min(left, picture.shape[1] - width), max(top - 4 * line, height + line)
        cv2.rectangle(
            picture, (x - line, y - height - line), (x + width, y + line), _colour(number), cv2.FILLED
        )
        cv2.putText(picture, str(number), (x, y), _FONT, 0.35 * scale, (0, 0, 0), line, cv2.LINE_AA)
    return picture


@lru_cache(maxsize=64)
def _label(text: str, size: int) -> np.ndarray:
    """Draw a text as (y, x, 3). OpenCV's own fonts have only ASCII."""
    font = ImageFont.truetype(Path(matplotlib.get_data_path()) / "fonts/ttf/DejaVuSans.ttf", size)
    image = Image.new("RGB", (round(font.getlength(text)) + size // 2, size * 4 // 3), _LINE_COLOUR)
    ImageDraw.Draw(image).text((size // 4, 0), text, "black", font)
    return np.asarray(image)


def draw_lines(pixels: np.ndarray, lines: Sequence[Line], tally: Tally) -> np.ndarray:
    """Return a (y, x, 3) copy of a frame, with each line, and its name and counts beside its first end."""
    picture, scale = np.repeat(pixels, 3 // pixels.shape[2], axis=2), max(len(pixels) / _USUAL_HEIGHT, 1)
    (height, width, _), taken = picture.shape, np.zeros(picture.shape[:2], bool)
    ends = [((round(line.x1), round(line.y1)), (round(line.x2), round(line.y2))) for line in lines]
    for each in ends:
        cv2.line(picture, *each, _LINE_COLOUR, round(scale), cv2.LINE_AA)
    for line, each in zip(lines, ends, strict=True):
        label = _label(f"{line.name}: {tally.words(line)}", round(_LABEL_SIZE * scale))[:height, :width]
        (rows, columns, _), (x, y) = label.shape, cv2.clipLine((0, 0, width, height), *each)[1]
        x, y = min(x, width - columns), max(y - rows, 0)
        while taken[y : y + rows, x : x + columns].any() and y + 2 * rows <= height:
            y += rows
        picture[y : y + rows, x : x + columns], taken[y : y + rows, x : x + columns] = label, True
    return picture


def overlay(frames: Frames, lines: Sequence[Line]) -> Iterator[np.ndarray]:
    """Yield each frame, with the counts of the crossings up to it."""
    tracks, shown = enumerate(footage.tracks(frames.stored), 1), {}
    coming, tally = next(tracks, None), Tally()
    crossings = {
        frame: list(some)
        for frame, some in groupby(find_crossings(footage.tracks(frames.stored), lines), attrgetter("frame"))
    }
    for frame in frames.walk(range(frames.stored.n_samples)):
        while coming and coming[1][0, 0] == frame:
            shown[coming[0]], coming = coming[1], next(tracks, None)
        boxes = {number: rows[0, 1:5].tolist() for number, rows in shown.items() if rows[0, 0] == frame}
        shown = {number: rest for number, rows in shown.items() if len(rest := rows[number in boxes :])}
        picture = _draw(frames.input(frame), frames.mask(frame), boxes)
        yield draw_lines(picture, lines, tally.add(crossings.get(frame, ()))) if lines else picture
