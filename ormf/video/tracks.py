"""Tracks: each thing that moved in a video, followed through crossings and occlusions.

A few thousand frames are solved at a time, so what happens after a meeting helps to tell who was who before it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from ormf.video.tracking.counts import count_objects
from ormf.video.tracking.identities import find_paths
from ormf.video.tracking.tracklets import AREA, FRAME, HIGH, LOW, SHORTEST, Tracklets, centres

TRACK_FIELDS = ("frame", "top", "left", "bottom", "right", "area", "touching")
TOUCHING = TRACK_FIELDS.index("touching")
WINDOW, OVERLAP = 2048, 256
"""Frames that are solved together, and those on each side that are solved with them."""

SLIGHT = 1 / 8
"""Something below this share of another's area is slight beside it."""

_MOST_REGIONS = 2**16  # which end a window early, to bound its memory
_JITTERS = 4  # a box wanders by up to this many times the mean change in its size
_REMEMBERED = 64  # moving things whose sizes stand for the scene's


class _Motion(NamedTuple):
    """The size of one track and how far it went, in pixels."""

    size: float
    travel: float
    """How far an edge of its box has gone, less what jitter or a single jump explains."""

    @classmethod
    def of(cls, rows: np.ndarray) -> _Motion:
        rows = rows[rows[:, TOUCHING] == 0]
        if len(rows) < SHORTEST:
            return cls(1, 0)
        edges = np.hstack([rows[:, LOW], rows[:, HIGH]])
        jitter = np.abs(np.diff(rows[:, HIGH] - rows[:, LOW], 2, axis=0)).max(axis=1).mean()
        travel = (np.ptp(edges, axis=0) - np.abs(np.diff(edges, axis=0)).max(axis=0)).max()
        return cls(np.sqrt(np.median(rows[:, AREA])), travel - _JITTERS * jitter)

    def counts(self, scene_size: float = 0) -> bool:
        """Tell whether it has moved by half its size. Something small for its scene has further to go."""
        return bool(self.travel > np.sqrt(self.size * max(self.size, scene_size)) - self.size / 2)


def _windows(chunks: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, range, range]]:
    """Yield the regions of each window, the frames that they come from, and those that are the window's own."""
    held, start, n_frames = [], 0, 0
    for chunk in chain(chunks, [None]):
        if chunk is not None:
            frames, places = np.nonzero(chunk[..., AREA - 1])
            held.append(np.c_[n_frames + frames, chunk[frames, places]].astype(np.int64))
            n_frames += len(chunk)
        while start < n_frames and (chunk is None or n_frames > start + WINDOW + OVERLAP):
            regions = np.vstack(held)
            crowded = regions[_MOST_REGIONS : _MOST_REGIONS + 1, FRAME].min(initial=start + WINDOW)
            stop = max(int(crowded), start + OVERLAP)
            stop = n_frames if n_frames <= stop + OVERLAP else stop
            seen = range(max(start - OVERLAP, 0), min(stop + OVERLAP, n_frames))
            yield regions[regions[:, FRAME] < seen.stop], seen, range(start, stop)
            held, start = [regions[regions[:, FRAME] >= stop - OVERLAP]], stop


def _observed(tracklets: Tracklets, path: list[int], holders: np.ndarray) -> np.ndarray:
    """Return a track whose boxes are those of its regions. Two pieces in one frame are joined."""
    numbers = np.concatenate([tracklets[each] for each in path])
    is_shared = np.repeat(holders[path] > 1, tracklets.lengths[path])[np.argsort(numbers)]
    rows = tracklets.regions[np.sort(numbers)]
    frames, starts = np.unique(rows[:, FRAME], return_index=True)
    return np.c_[
        frames,
        np.minimum.reduceat(rows[:, LOW], starts),
        np.maximum.reduceat(rows[:, HIGH], starts),
        np.add.reduceat(rows[:, AREA], starts),
        np.minimum.reduceat(is_shared, starts),
    ]


def _placed(rows: np.ndarray) -> np.ndarray:
    """Estimate the boxes and areas of a touching object from the frames in which it is alone."""
    alone, room = np.flatnonzero(rows[:, TOUCHING] == 0), rows[:, HIGH] - rows[:, LOW]
    known = np.c_[centres(rows), room, rows[:, AREA]][alone]
    filled = np.stack([np.interp(rows[:, FRAME], rows[alone, FRAME], each) for each in known.T], axis=1)
    sizes = np.minimum(filled[:, 2:4], room)
    lows = np.clip(filled[:, :2] - sizes / 2, rows[:, LOW], rows[:, HIGH] - sizes)
    # Before it is first alone and after it is last, it keeps its share of the group's box.
    for part, edge in (
        (slice(alone[0]), alone[0] - 1),
        (slice(alone[-1] + 1, None), (alone[-1] + 1) % len(rows)),
    ):
        scale = room[part] / room[edge]
        lows[part], sizes[part] = (
            rows[part, LOW] + (lows[edge] - rows[edge, LOW]) * scale,
            sizes[edge] * scale,
        )
    return np.rint(np.c_[rows[:, FRAME], lows, lows + sizes, filled[:, 4], rows[:, TOUCHING]]).astype(
        np.int64
    )


def _is_part(rows: np.ndarray, others: np.ndarray) -> bool:
    """Tell whether a track is mostly beside one that is far larger, as an arm or a reflection is."""
    if rows[:, AREA].min() > SLIGHT * others[:, AREA].max():
        return False
    whole = others[np.searchsorted(others[:, FRAME], rows[:, FRAME]).clip(max=len(others) - 1)]
    apart = np.maximum(rows[:, LOW] - whole[:, HIGH], whole[:, LOW] - rows[:, HIGH]).max(axis=1)
    is_beside = (whole[:, FRAME] == rows[:, FRAME]) & (apart < np.sqrt(whole[:, AREA]))
    return bool(np.mean(is_beside & (rows[:, AREA] < SLIGHT * whole[:, AREA])) > 0.5)


def _solve(regions: np.ndarray, seen: range, own: range) -> list[np.ndarray]:
    """Return a window's tracks. One that is still is kept only if it may have moved in another window."""
    if not len(regions) or not len(tracklets := Tracklets.of(regions)):
        return []
    paths = find_paths(tracklets, count_objects(tracklets, seen))
    holders, kept = (
        np.bincount([each for path in paths for each in path] or [0], minlength=len(tracklets)),
        [],
    )
    for path in sorted(paths, key=lambda path: tracklets.lengths[path].sum()):
        rows = _observed(tracklets, path, holders)
        goes_on = rows[0, FRAME] < own.start or rows[-1, FRAME] >= own.stop
        if not rows[:, TOUCHING].all() and (goes_on or _Motion.of(rows).counts()):
            kept.append(path)
        else:
            holders[path] -= 1
    tracks = [_placed(_observed(tracklets, path, holders)) for path in kept]
    spans = np.array([rows[[0, -1], FRAME] for rows in tracks]).reshape(-1, 2)
    return [
        rows
        for rows, (first, last) in zip(tracks, spans, strict=True)
        if not any(
            _is_part(rows, tracks[k]) for k in np.flatnonzero((spans[:, 0] <= last) & (spans[:, 1] >= first))
        )
    ]


def _continued(before: list[np.ndarray], after: list[np.ndarray], cut: int) -> dict[int, int]:
    """For tracks of one window, find those of the window before that have the same rows near the `cut`."""
    owners = {
        tuple(row): number
        for number, rows in enumerate(before)
        for row in rows[rows[:, FRAME] >= cut - OVERLAP].tolist()
    }
    agreement = np.zeros((len(after), len(before)))
    for number, rows in enumerate(after):
        for row in map(tuple, rows[rows[:, FRAME] < cut + OVERLAP].tolist()):
            if row in owners:
                agreement[number, owners[row]] += 1 / (1 + abs(row[FRAME] - cut))
    return {
        i: j for i, j in zip(*linear_sum_assignment(agreement, maximize=True), strict=True) if agreement[i, j]
    }


def _trimmed(rows: np.ndarray) -> np.ndarray:
    """Drop the rows before a track first moves steadily and after it last does, which raindrops may have added."""
    swerves = np.abs(np.diff(centres(rows), 2, axis=0)).max(axis=1)
    is_steady = swerves <= np.sqrt(rows[1:-1, AREA]) / 2 + 2
    starts = np.flatnonzero(is_steady[:-1] & is_steady[1:])
    return rows[starts[0] : starts[-1] + SHORTEST] if len(starts) else rows[:0]


def _scene_size(motions: Iterable[_Motion]) -> float:
    """Return the median size of moving things, each counted by how far it went."""
    sizes, travels = np.array(list(motions)).reshape(-1, 2).T
    return float(np.quantile(sizes, 0.5, method="inverted_cdf", weights=travels)) if len(sizes) else 0


def link_tracks(chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield the tracks in consecutive chunks of the `objects` variable, in the order in which they began.

    A chunk is (frame, object, field), and the fields of `object_colours` may follow its own. A track is (frame in
    view, `TRACK_FIELDS`). While it touches another, its box and area are estimates.
    """
    recent: deque[_Motion] = deque(maxlen=_REMEMBERED)
    last: list[np.ndarray] = []
    pieces: list[list[np.ndarray]] = []  # so far, of each of the last window's tracks
    waiting: list[np.ndarray] = []
    for regions, seen, own in _windows(chunks):
        found = _solve(regions, seen, own)
        earlier = _continued(last, found, own.start)
        ended = [each for number, each in enumerate(pieces) if number not in earlier.values()]
        pieces = [pieces[earlier[number]] if number in earlier else [] for number in range(len(found))]
        for rows, parts in zip(found, pieces, strict=True):
            parts += filter(len, [rows[(rows[:, FRAME] >= own.start) & (rows[:, FRAME] < own.stop)]])
        is_open = [rows[-1, FRAME] >= own.stop for rows in found]
        ended += [each for each, goes_on in zip(pieces, is_open, strict=True) if not goes_on]
        last, pieces = list(compress(found, is_open)), list(compress(pieces, is_open))

        tracks = sorted(filter(len, (_trimmed(np.vstack(parts)) for parts in ended if parts)), key=_order)
        motions = list(map(_Motion.of, tracks))
        recent.extend(filter(_Motion.counts, motions))
        scene_size = _scene_size(recent)
        waiting = sorted(
            [*waiting, *compress(tracks, (each.counts(scene_size) for each in motions))], key=_order
        )
        horizon = min((parts[0][0, FRAME] for parts in pieces if parts), default=own.stop)
        yield from (rows for rows in waiting if rows[0, FRAME] < horizon)
        waiting = [rows for rows in waiting if rows[0, FRAME] >= horizon]


def _order(rows: np.ndarray) -> list[int]:
    return list(rows[0].tolist())
