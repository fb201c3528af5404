"""Tracks: each object of a video followed from frame to frame, through crossings and occlusions.

A track predicts its box from its velocity. Predictions and the frame's regions are paired by least total
cost. A track that is left over shares a region with another or is hidden, and a region that is left over
is a piece of a known object or a new one. Pairs of numbers are (y, x), and a box is (2, 2): low, high.
"""

from __future__ import annotations

import math
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

TRACK_FIELDS = ("frame", "top", "left", "bottom", "right", "area", "touching")
LONGEST_GAP = 12
"""Frames for which any object may be lost, as behind a post, and keep its track: half a second or so."""
SHORTEST = 3
"""Sightings that make a track."""

_LONGEST_HIDDEN, _LONGEST_TOUCHING = 50, 500  # frames, for an object that has been followed long enough
_MEMORY = 8  # frames over which the velocity and the error of the prediction are averaged
_SHRINKING = 0.1  # the most in a frame; a mask may lack a limb for a moment
_FIRST_STEP = 16.0  # pixels that a new object may move in a frame, besides its own length
_PIECE = 0.25  # a region beside a known object and below this share of its area is a piece of it
_CRUMB = 0.1  # and below this share it stays one, however long it keeps apart
_STILL = 2.0  # pixels
_OUTWARDS = np.array([[-1], [1]])


def _middle(edges: np.ndarray, expected: np.ndarray | float = 0) -> np.ndarray:
    """The median of what is expected and what an object's two edges say: either may be hidden or another's."""
    low, high = edges[..., 0, :], edges[..., 1, :]
    return np.maximum(np.minimum(low, high), np.minimum(np.maximum(low, high), expected))


class _Track:
    def __init__(self, frame: int, box: np.ndarray, area: int) -> None:
        self.box, self.seen, self.area = box.copy(), box, area
        """`box` is all of the object, and `seen` the part of it that was in view when it was last `alone`."""
        self.velocity, self.error = np.zeros(2), 0.0
        self.last = self.alone = frame
        self.n_alone, self.is_over = 1, False
        self.split: tuple[int, np.ndarray] | None = None
        """Since when it has been in pieces, and the edges of the gap between them at that time."""
        self.rows = array("q")
        self._note(frame, box, area, False)

    def _note(self, frame: int, box: np.ndarray, area: int, is_touching: bool) -> None:
        self.last = frame
        self.rows.extend((frame, *map(round, box.ravel().tolist()), area, is_touching))

    def tolerance(self, frame: int) -> float:
        """How far, in pixels, the object may be from its predicted box."""
        (height, width), lost = (self.box[1] - self.box[0]).tolist(), frame - self.last
        if self.n_alone == 1 and frame - self.alone == 1:
            return _FIRST_STEP + max(height, width)
        swerve = max(3 * self.error * lost**0.5, math.hypot(*self.velocity) * max(2, lost / 4))
        return 0.5 * min(height, width) + 1 + swerve

    def see(self, frame: int, box: np.ndarray, area: int, is_whole: bool, view: np.ndarray) -> None:
        shift, gain = _middle(box - self.box), 1 / min(self.n_alone, _MEMORY)
        steps = (box - self.seen) / (frame - self.alone)
        # Of what enters or leaves, only the edge inside the frame moves.
        motion = np.where((box == view) & (steps == 0), steps[::-1], steps)
        if self.n_alone == 1:
            self.velocity = motion.mean(axis=0)
        else:
            change = _middle(motion, self.velocity) - self.velocity
            is_turn = np.abs(change) > 3 * self.error + 1
            self.velocity += (frame - self.alone == 1) * np.where(is_turn, 0.7, gain) * change
            self.error += gain * (math.hypot(*shift) / (frame - self.last) ** 0.5 - self.error)
        # An edge that stays while the object moves is that of a post, and the object reaches beyond it.
        is_free = np.abs(steps) + 0.2 > 0.5 * np.abs(self.velocity)
        beyond = (self.box + shift - box) * _OUTWARDS - is_free * _SHRINKING * (box[1] - box[0])
        self.box = box + np.maximum(beyond, 0) * _OUTWARDS if is_whole else self.box + shift
        self.seen, self.area, self.alone, self.n_alone = box, area, frame, self.n_alone + 1
        self._note(frame, box, area, False)

    def comes_apart(self, frame: int, parts: np.ndarray) -> bool:
        """Whether two boxes are objects that came into view together. A gap that stays in place is a post."""
        gap = np.array([parts[:, 1].min(axis=0), parts[:, 0].max(axis=0)])
        since, first_gap = self.split = self.split or (frame, gap)
        axis = np.argmax(gap[1] - gap[0])
        return frame - since >= LONGEST_GAP and np.abs(gap - first_gap)[:, axis].min() > _STILL

    def touch(self, frame: int, shift: np.ndarray, region: np.ndarray) -> None:
        self.box += shift
        self.velocity += shift / (2 * _MEMORY)
        self._note(frame, self.box.clip(*region), self.area, True)

    def is_lost(self, frame: int) -> bool:
        return frame - self.last - 1 > max(LONGEST_GAP, min(self.n_alone, _LONGEST_HIDDEN))

    def has_merged(self, frame: int) -> bool:
        return frame - self.alone > max(LONGEST_GAP, min(8 * self.n_alone, _LONGEST_TOUCHING))

    def table(self) -> np.ndarray:
        """No rows for a flicker, or for a piece that soon became part of another object."""
        rows = np.array(self.rows).reshape(-1, len(TRACK_FIELDS))
        if self.n_alone < (LONGEST_GAP if self.last > self.alone else SHORTEST):
            return rows[:0]
        return rows[rows[:, 0] <= self.alone] if self.has_merged(self.last) else rows


def _cover(mask: np.ndarray, boxes: np.ndarray) -> int:
    return sum(mask[y0:y1, x0:x1].sum() for (y0, x0), (y1, x1) in np.rint(boxes).clip(0).astype(int).tolist())


def _mirror(boxes: np.ndarray, region: np.ndarray, mask: np.ndarray, most: float) -> np.ndarray:
    """Two objects on either diagonal have the same box. The shifts to the other, if the mask lies there."""
    both = region.sum(axis=0) - boxes.sum(axis=1)
    shifts = both * np.eye(2)[np.abs(both).sum(axis=0).argmin()]
    return shifts * (
        np.abs(shifts).max() < most and _cover(mask, boxes + shifts[:, None]) > _cover(mask, boxes)
    )


def _share(frame: int, tracks: list[_Track], region: np.ndarray, view: np.ndarray, masks: Any) -> None:
    """Place touching objects inside their one region. Each of its edges is that of the nearest object."""
    boxes = np.array([track.box for track in tracks])
    # At the edge of the frame, an object may reach beyond its region.
    room = np.where(region == view, np.inf * _OUTWARDS, region)
    shifts = _middle(room - boxes)
    for side, sign in enumerate((1, -1)):
        for axis in range(2):
            short = sign * (boxes[:, side, axis] + shifts[:, axis] - region[side, axis])
            nearest = int(short.argmin())
            if region[side, axis] != view[side, axis] and 0 < short[nearest] < tracks[nearest].tolerance(
                frame
            ):
                shifts[nearest, axis] -= sign * short[nearest]
    if masks is not None and len(tracks) == 2:
        most = min(track.tolerance(frame) for track in tracks)
        shifts += _mirror(boxes + shifts[:, None], region, masks[frame], most)
    for track, shift in zip(tracks, shifts, strict=True):
        track.touch(frame, shift, region)


def _advance(
    frame: int, tracks: list[_Track], objects: np.ndarray, view: np.ndarray, masks: Any
) -> list[_Track]:
    """Give the frame's regions to `tracks`, the oldest of which is first. Returns the tracks that begin."""
    regions, areas = objects[:, :4].reshape(-1, 2, 2).astype(float), objects[:, 4]
    if not tracks:
        return [_Track(frame, *each) for each in zip(regions, areas.tolist(), strict=True)]
    boxes = np.array([track.box for track in tracks])
    tolerance = np.array([[track.tolerance(frame)] for track in tracks])
    errors = regions - boxes[:, None]  # track, region, side, axis
    # How far a box must move to lie within a region, or around it.
    distance = np.linalg.norm(_middle(errors), axis=2)
    misfit = np.linalg.norm(errors, axis=3).mean(axis=2)
    size = (boxes[:, 1] - boxes[:, 0]).mean(axis=1, keepdims=True)
    trust = np.array([[min(track.n_alone, _MEMORY) / (frame - track.last) ** 0.5] for track in tracks])
    merit = np.where(distance <= tolerance, (_MEMORY + trust) / (1 + (misfit / size) ** 2), 0)
    owners: dict[int, list[int]] = {}
    for track, region in zip(*linear_sum_assignment(merit, maximize=True), strict=True):
        if merit[track, region]:
            owners[region] = [track]
    paired = {each[0] for each in owners.values()}
    for track in range(len(tracks)):
        region = int(distance[track].argmin())
        is_inside = distance[track, region] <= min(tolerance[track, 0], size[track, 0])
        if track not in paired and is_inside and region in owners and tracks[track].n_alone >= SHORTEST:
            room = regions[region, 1] - regions[region, 0] > 0.7 * (boxes[track, 1] - boxes[track, 0])
            owners[region] += [track] * bool(room.all())

    pieces: dict[int, list[int]] = {track: [] for each in owners.values() for track in each}
    begun = []
    for region in sorted(set(range(len(regions))) - owners.keys()):
        track = min(pieces, key=lambda track: distance[track, region], default=None)
        if track is not None and _is_piece(tracks[track], regions[region], areas[region]):
            pieces[track].append(region)
        else:
            begun.append(_Track(frame, regions[region], int(areas[region])))

    for region, numbers in owners.items():
        oldest, *others = (tracks[track] for track in sorted(numbers))
        group = [oldest, *(track for track in others if not track.has_merged(track.last))]
        for track in others:
            track.is_over = track not in group
        if len(group) > 1:
            _share(frame, group, regions[region], view, masks)
            continue
        parts = [region, *sorted(pieces[min(numbers)], key=lambda piece: -areas[piece])]
        if len(parts) == 1 or areas[parts[1]] < _CRUMB * areas[region]:
            oldest.split = None
        elif oldest.comes_apart(frame, regions[parts[:2]]):
            begun += [_Track(frame, regions[piece], int(areas[piece])) for piece in parts[1:]]
            oldest.box, oldest.split, parts = regions[region].copy(), None, [region]
            oldest.seen = oldest.box - oldest.velocity
        whole = np.array([regions[parts, 0].min(axis=0), regions[parts, 1].max(axis=0)])
        oldest.see(frame, whole, int(areas[parts].sum()), len(parts) == 1, view)
    return begun


def _is_piece(track: _Track, region: np.ndarray, area: int) -> bool:
    size, (low, high) = track.box[1] - track.box[0], track.box
    margin = (0.5 if area < _PIECE * track.area else 0.15) * size
    return track.n_alone > 1 and bool(
        (region[0] >= low - margin).all() and (region[1] <= high + margin).all()
    )


def link_tracks(chunks: Iterable[np.ndarray], masks: Any = None) -> Iterator[np.ndarray]:
    """The tracks in consecutive chunks of the `objects` variable, in the order in which they began.

    A track has a row of `TRACK_FIELDS` for each frame in which it is in view. While it touches another, its
    box is an estimate and its area is the last that was seen. A track is held until all earlier ones end.
    `masks`, indexed by frame, help to place objects that touch.
    """
    waiting: deque[_Track] = deque()
    tracks: list[_Track] = []
    first = previous = 0
    view = np.zeros((2, 2))  # the box of the frame, as far as objects have shown it
    for chunk in chunks:
        for row in np.flatnonzero(chunk[:, 0, 4]).tolist():
            frame = first + row
            for track in tracks:
                track.is_over |= track.is_lost(frame)
                track.box += (frame - previous) * track.velocity
            tracks = [track for track in tracks if not track.is_over]
            objects = chunk[row][chunk[row, :, 4] > 0]
            view[1] = np.maximum(view[1], objects[:, 2:4].max(axis=0))
            begun = _advance(frame, tracks, objects, view, masks)
            tracks, previous = tracks + begun, frame
            waiting.extend(begun)
            while waiting[0].is_over:
                yield from filter(len, [waiting.popleft().table()])
        first += len(chunk)
    yield from filter(len, (track.table() for track in waiting))
