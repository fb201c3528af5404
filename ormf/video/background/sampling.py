"""Which frames to learn from: some of those before the scene ends, moved onto one canvas if the camera moves."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ormf.kernels.threads import map_pieces, thread_count
from ormf.video.background import camera, canvas, cuts, thumbnails
from ormf.video.background.model import Background
from ormf.video.grid import GAP, Frames, Grid

ReadRows = Callable[[np.ndarray], Frames]

WHOLE_FRAMES = 10
"""Frames of a sample that are kept at full resolution."""
PIECE = 8
"""Frames that are read at a time."""

_MOMENT = 2  # frames: more than one, as some cameras send each frame twice
_SHORTEST = 24  # frames that are worth a segment of their own
_GLANCE, _FEW_CORNERS = 6, 100  # a camera is taken to be fixed from every sixth picture
_LOST_FRAMES = 3
_OVERHANG = 0.03
_WIDEST_SAMPLE, _WIDEST_BEHIND = 2.2, 1.7  # views
_LONGEST_DISSOLVE = 128


def frames_at_once() -> int:
    """Return how many frames of a sample are read together, so that each thread has one."""
    return max(PIECE, thread_count())


def checksum(frame: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(frame).data)


def _spread(start: int, stop: int, count: int) -> np.ndarray:
    return np.unique(np.linspace(start, stop - 1, count).round().astype(np.int64))


@dataclass(frozen=True)
class CameraPath:
    """The transforms of a moving camera in consecutive frames, from `start` on."""

    start: int
    transforms: np.ndarray
    found: np.ndarray
    checksums: np.ndarray

    @property
    def stop(self) -> int:
        return self.start + len(self.found)

    def between(self, start: int, stop: int) -> CameraPath:
        frames = slice(start - self.start, stop - self.start)
        return CameraPath(start, self.transforms[frames], self.found[frames], self.checksums[frames])

    def joined(self, later: CameraPath) -> CameraPath:
        names = "transforms", "found", "checksums"
        return CameraPath(
            self.start, *(np.concatenate([getattr(self, name), getattr(later, name)]) for name in names)
        )


def _is_one_sample(transforms: np.ndarray, shape: tuple[int, int]) -> bool:
    return bool(camera.widths(transforms, shape)[-1] <= _WIDEST_SAMPLE)


def _is_on_canvas(transforms: np.ndarray, shape: tuple[int, int]) -> bool:
    """Tell whether the last view is inside the canvas, and not so small there that it would be blurred."""
    sides = np.ptp(camera.corners(transforms[-1], shape), axis=1)
    is_sharp = (sides * 1.1 * camera.MOST_WIDTH >= shape[::-1]).all()
    return bool(is_sharp and camera.overhang(transforms[-1:], shape)[0] <= _OVERHANG)


@dataclass(frozen=True)
class Sample:
    """Working pictures of frames that are spread evenly up to `stop`."""

    grid: Grid
    indices: np.ndarray
    stop: int
    pictures: np.ndarray
    whole: np.ndarray
    """Which of the pictures are in `frames` too."""
    frames: list[np.ndarray]
    overlay: np.ndarray
    """A picture of what goes with a moving camera, such as a caption, and gaps elsewhere."""
    path: CameraPath | None = None
    ends_scene: bool = False


@dataclass(frozen=True)
class SceneStart:
    """The sample from which a scene's first background is made, and the end of its first segment."""

    sample: Sample
    """It reaches well ahead, so that whoever is there at first leaves no ghost."""
    stop: int
    dissolves: bool = False
    """Whether that segment is a dissolve into the scene."""


class FrameSampler:
    """Reads frames as working pictures, and finds where a scene ends and how its camera moves."""

    def __init__(self, shape: tuple[int, int, int], read_rows: ReadRows, n_frames: int) -> None:
        self.shape, self.read_rows, self.n_frames = shape, read_rows, n_frames

    def _fit_grid(self, start: int, stop: int) -> Grid:
        (first,) = self.read_rows(np.array([start]))
        return Grid.fit(
            self.shape,
            first if first.dtype == np.uint8 else np.asarray(self.read_rows(_spread(start, stop, PIECE))),
        )

    def pictures(self, grid: Grid, indices: np.ndarray) -> np.ndarray:
        return grid.pictures(self.read_rows(indices))

    def sample(self, grid: Grid, start: int, stop: int, count: int, path: CameraPath | None = None) -> Sample:
        """Sample `count` frames evenly. They are read once and in order, since going back costs a decoder a seek."""
        indices = _spread(start, stop, count)
        whole = _spread(0, len(indices), WHOLE_FRAMES if grid.has_detail else 0)
        pictures, frames = np.empty((len(indices), 3, *grid.shape), np.int16), []
        for first in range(0, len(indices), size := frames_at_once()):
            rows = self.read_rows(indices[first : first + size])
            grid.shrink(rows, pictures[first:])
            frames += [row for place, row in enumerate(rows, first) if place in whole]
        overlay = np.full(pictures.shape[1:] if path else 0, GAP, np.int16)
        if path:
            transforms = path.transforms[indices - path.start]
            from_middle = np.linalg.inv(transforms[len(indices) // 2]) @ transforms
            # While the camera hardly moves, everything would seem to be an overlay.
            if np.median(camera.distance(from_middle, grid.shape)) >= camera.MOVED:
                overlay = canvas.find_overlay(pictures)
            canvas.stabilise_all(pictures, transforms, overlay)
        return Sample(grid, indices, stop, pictures, whole, frames, overlay, path)

    def _count_still(self, sample: Sample, first: np.ndarray) -> int:
        """Count the pictures that were taken before the camera moved from where it took `first`."""
        key, pictures, count = camera.Keyframe(first, _FEW_CORNERS), sample.pictures, len(sample.indices)

        def has_moved(i: int) -> bool:
            """Compare with `first`, or with a nearer picture if the camera has gone too far for that."""
            moved = key.has_moved(pictures[i])
            if moved is None and key.can_register:
                own, later = camera.Keyframe(pictures[i], _FEW_CORNERS), sample.indices[i : i + 1] + _MOMENT
                moved = own.has_moved(pictures[i - 1]) if i else None
                if moved is None and later[0] < self.n_frames:
                    moved = own.has_moved(self.pictures(sample.grid, later)[0])
            return bool(moved)

        glances = range((count - 1) % _GLANCE, count, _GLANCE)
        for i, moved in zip(glances, map_pieces(key.has_moved, [pictures[i] for i in glances]), strict=True):
            if moved is not False and has_moved(i):
                return next(filter(has_moved, range(max(i - _GLANCE + 1, 0), i)), i)
        return count

    def _track(
        self,
        grid: Grid,
        frames: range,
        key: camera.Keyframe,
        last: np.ndarray,
        fits: Callable[[np.ndarray, tuple[int, int]], bool],
    ) -> CameraPath:
        """Follow the camera while its views so far fit, and until the scene is lost or loses its colour."""
        checksums: list[int] = []
        colours: list[np.ndarray] = []

        def pictures() -> Iterator[np.ndarray]:
            for first in frames[::PIECE]:
                rows = self.read_rows(np.arange(first, min(first + PIECE, frames.stop)))
                checksums.extend(map(checksum, rows))
                piece = grid.pictures(rows)
                colours.extend(thumbnails.colourfulness(thumbnails.of(piece)))
                yield from piece

        transforms, found, count = np.empty((len(frames), 3, 3)), np.empty(len(frames), bool), 0
        for transforms[count], found[count] in camera.follow(pictures(), key, last):
            is_switched = cuts.differ_in_colour(colours[max(count - 1, 0)], colours[count])
            if is_switched or not fits(transforms[: count + 1], grid.shape):
                break
            count += 1
            if count >= _LOST_FRAMES and not found[count - _LOST_FRAMES : count].any():
                count -= _LOST_FRAMES
                break
        path = CameraPath(frames.start, transforms, found, np.array(checksums, np.uint32))
        return path.between(frames.start, frames.start + count)

    def opening(
        self, start: int, stop: int, horizon: int, count: int, before: CameraPath | None
    ) -> SceneStart:
        """Sample a new scene, looking as far as `horizon`. Its first segment ends at `stop`, unless the scene ends
        first.

        `before` is the path of a camera that was moving up to `start`.
        """
        first, furthest, is_fixed = start, horizon, False
        while True:
            grid = self._fit_grid(first, horizon)
            sample = self.sample(grid, first, horizon, count)
            n_still = len(sample.indices) if is_fixed else self._count_still(sample, sample.pictures[0])
            if before and not is_fixed and furthest - start < _SHORTEST:  # too few to tell that it stopped
                n_still = 0
            indices, thumbs = sample.indices[: n_still + 1], thumbnails.of(sample.pictures[: n_still + 1])
            change = cuts.first_transition(grid, indices, thumbs, partial(self.pictures, grid), self.n_frames)
            if not change and n_still == len(sample.indices):
                ends_scene = horizon < furthest and horizon <= stop and not is_fixed
                return SceneStart(replace(sample, ends_scene=ends_scene), min(stop, horizon), first > start)
            last_still = int(indices[max(n_still - 1, 0)])
            del sample
            if change and change.start < change.stop and change.start - first < _SHORTEST:
                first, stop = change.stop, min(stop, change.stop)
            elif change:
                horizon = change.start
            elif first > start or last_still >= stop:
                horizon, is_fixed = last_still + 1, True
            else:
                path = self._path_around(grid, start, horizon, before)
                if path.stop - start > _LOST_FRAMES or (before and path.stop == horizon):
                    if camera.distance(path.transforms, grid.shape).max() >= camera.MOVED:
                        return self._moving_opening(grid, path, start, stop, count)
                    horizon, is_fixed = path.stop, True
                else:  # too blurred or too plain to follow
                    horizon, is_fixed = min(start + _SHORTEST, horizon), True

    def _path_around(self, grid: Grid, start: int, horizon: int, before: CameraPath | None) -> CameraPath:
        """Return the camera's path from `start` on, after as much of the path `before` as shows the same things."""

        def track(first: int) -> CameraPath:
            key = camera.Keyframe(self.pictures(grid, np.array([first]))[0])
            return self._track(grid, range(first, horizon), key, np.eye(3), _is_one_sample)

        if before and start:
            behind = np.linalg.inv(before.transforms[-1]) @ before.transforms
            first = start - np.count_nonzero(camera.widths(behind[::-1], grid.shape) <= _WIDEST_BEHIND)
            before = replace(before, start=start - len(behind), transforms=behind).between(
                max(int(first), 0), start
            )
            # Those frames may have been deleted since, or belong to another recording.
            ends = self.read_rows(np.array([before.start, start - 1]))
            if list(map(checksum, ends)) == before.checksums[[0, -1]].tolist():
                path = track(start - 1)
                if path.stop > start:
                    return before.between(before.start, start - 1).joined(path)
        return track(start)

    def _moving_opening(self, grid: Grid, path: CameraPath, start: int, stop: int, count: int) -> SceneStart:
        ahead = path.between(start, path.stop).transforms
        n_held = int(np.count_nonzero(camera.widths(ahead, grid.shape) <= camera.MOST_WIDTH))
        path = replace(path, transforms=camera.canvas_for(ahead[:n_held], grid.shape) @ path.transforms)
        return SceneStart(self.sample(grid, path.start, path.stop, count, path), min(stop, start + n_held))

    def continuation(
        self,
        background: Background,
        start: int,
        stop: int,
        count: int,
        last: np.ndarray,
        thumbnail: np.ndarray,
    ) -> Sample | None:
        """Sample more of the scene whose last frame had the transform `last`. Return None if the scene is over."""
        grid, planned = background.grid, stop
        while stop > start:
            sample = self.sample(grid, start, stop, count)
            if not canvas.is_fixed(last):
                is_at_rest = self._count_still(sample, sample.pictures[0]) == len(sample.indices) >= count
                if not is_at_rest:
                    return self._moving_continuation(background, start, stop, count, last)
                if camera.distance(last, grid.shape) >= camera.MOVED:
                    return None
            elif self._count_still(sample, background.plate) < len(sample.indices):
                return self._moving_continuation(background, start, stop, count, last)
            change = self._next_transition(sample, thumbnail, stop == planned)
            if not change or change.start >= stop:
                return replace(sample, ends_scene=stop < planned)
            stop = change.start
            del sample
        return None

    def _moving_continuation(
        self, background: Background, start: int, stop: int, count: int, last: np.ndarray
    ) -> Sample | None:
        grid = background.grid
        path = self._track(grid, range(start, stop), camera.Keyframe(background.plate), last, _is_on_canvas)
        return (
            None
            if path.stop < min(start + _SHORTEST, stop)
            else self.sample(grid, start, path.stop, count, path)
        )

    def _next_transition(self, sample: Sample, before: np.ndarray, looks_on: bool) -> cuts.Transition | None:
        """Return the first change of scene in a sample, given the thumbnail of the frame `before` it."""
        grid, pictures = sample.grid, sample.pictures
        indices, thumbs = [sample.indices[:1] - 1, sample.indices], [before[None], thumbnails.of(pictures)]
        # A dissolve that has only begun shows what it is in the frames after these.
        recent = thumbnails.difference(thumbs[1][:-2], thumbs[1][2:])
        if looks_on and len(recent) and recent[-1] > max(cuts.CHANGE / 2, 1.5 * np.median(recent)):
            for frame in range(
                sample.stop + PIECE, min(sample.stop + _LONGEST_DISSOLVE, self.n_frames), PIECE
            ):
                indices.append(np.array([frame]))
                thumbs.append(thumbnails.of(self.pictures(grid, indices[-1])))
        read = partial(self.pictures, grid)
        return cuts.first_transition(
            grid, np.concatenate(indices), np.concatenate(thumbs), read, self.n_frames
        )
