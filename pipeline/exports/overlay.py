"""The input, with the outline and the track number of each object."""

from __future__ import annotations

import colorsys
from collections.abc import Iterator

import cv2
import numpy as np

from ormf.pipeline.exports.frames import Frames
from ormf.pipeline.results import footage

_GOLDEN = 0.618  # turns between the hues of successive tracks
_USUAL_HEIGHT = 360  # of a frame on which lines are one pixel wide
_FONT = cv2.FONT_HERSHEY_SIMPLEX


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


def overlay(frames: Frames) -> Iterator[np.ndarray]:
    tracks, shown = enumerate(footage.tracks(frames.stored), 1), {}
    coming = next(tracks, None)
    for frame in frames.walk(range(frames.stored.n_samples)):
        while coming and coming[1][0, 0] == frame:
            shown[coming[0]], coming = coming[1], next(tracks, None)
        boxes = {number: rows[0, 1:5].tolist() for number, rows in shown.items() if rows[0, 0] == frame}
        shown = {number: rest for number, rows in shown.items() if len(rest := rows[number in boxes :])}
        yield _draw(frames.input(frame), frames.mask(frame), boxes)
