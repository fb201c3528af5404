"""Learning a video one segment at a time, each ending in a frozen version of the background."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ormf.video.background import cuts, lighting, plate, update
from ormf.video.background.model import Background, Comparison
from ormf.video.grid import Grid
from ormf.video.masks.regions import GHOST, LIGHT, OBJECT
from ormf.video.settings import VideoSettings

ReadRows = Callable[[np.ndarray], np.ndarray]
State = dict[str, np.ndarray]

_MARGIN = 0.011  # around an object, for its blur and its contact shadow
_MOMENT = 2  # frames: more than one, as some cameras send each frame twice
_FIRST_ROUNDS = 4
_FIRST_MEMORY = 2.0
_FIRST_VOTES = 2  # frames that must show a ghost; later it takes half of a segment
_MEMORY = 16.0  # in sampled frames: half as many as a segment brings
_STAYS = 0.9  # the share of a segment for which a cell is covered by something that has stopped
_LOST = 0.6  # the share of the picture that is covered in every frame, once the view itself has changed


@dataclass(frozen=True)
class Segment:
    stop: int
    background: Background
    state: State
    """What the next segment starts from. It includes `background.arrays()`."""
    misfit: float
    """The mean square residual of the sampled frames before the last step, in noise levels."""
    covered: float
    """The share of their cells that was left out."""
    change: float
    """How far the usual background moved in the last step, relative to its size."""


@dataclass(frozen=True)
class _Sample:
    """Frames spread evenly over a stretch that holds no cut."""

    grid: Grid
    indices: np.ndarray
    frames: np.ndarray
    pictures: np.ndarray
    stop: int


def widen(cells: np.ndarray, reach: int) -> np.ndarray:
    """Dilate the last two axes by a square."""
    for _ in range(2):
        wider = cells.copy("K")
        for shift in range(1, reach + 1):
            wider[..., shift:] |= cells[..., :-shift]
            wider[..., :-shift] |= cells[..., shift:]
        cells = wider.swapaxes(-1, -2)
    return cells


class SegmentLearner:
    def __init__(
        self, settings: VideoSettings, shape: tuple[int, int, int], read_rows: ReadRows, n_frames: int
    ) -> None:
        self.settings, self.shape, self.read_rows, self.n_frames = settings, shape, read_rows, n_frames

    def planned_stop(self, start: int) -> int:
        """Where the segment that begins at `start` ends, unless the scene ends near there or before."""
        is_last = self.n_frames - start <= self.settings.longest_segment
        return self.n_frames if is_last else start + self.settings.segment_frames

    def learn(self, start: int, state: State | None) -> Segment:
        """Learn the segment that begins at frame `start`, from the state that the one before it left."""
        stop = self.planned_stop(start)
        segment = self._follow(start, stop, state) if state and not state["ends_scene"] else None
        return segment or self._begin(start, stop)

    def _sample(
        self, start: int, stop: int, count: int, grid: Grid | None, before: np.ndarray | None
    ) -> _Sample | None:
        """None if the scene that ended with the thumbnail `before` does not go on."""
        while stop > start:
            indices = np.unique(np.linspace(start, stop - 1, count).round().astype(np.int64))
            frames = self.read_rows(indices)
            fitted = grid or Grid.fit(self.shape, frames)
            pictures = fitted.pictures(frames)
            known, thumbs = indices, cuts.thumbnails(pictures)
            if before is not None:
                known, thumbs = np.append(start - 1, indices), np.concatenate([before[None], thumbs])
            cut = cuts.first_cut(known, thumbs, self._thumbnail_reader(fitted), self.n_frames)
            if cut is None:
                return _Sample(fitted, indices, frames, pictures, stop)
            stop = cut
            del frames, pictures
        return None

    def _thumbnail_reader(self, grid: Grid) -> Callable[[int, int], np.ndarray]:
        def read(start: int, stop: int) -> np.ndarray:
            rows = (self.read_rows(np.array([index])) for index in range(start, stop))
            return np.concatenate([cuts.thumbnails(grid.pictures(row)) for row in rows])

        return read

    def _begin(self, start: int, stop: int) -> Segment:
        """A new scene. Its plate comes from well ahead, so that whoever is there at first leaves no ghost."""
        horizon = min(max(start + self.settings.look_ahead, stop), self.n_frames)
        sample = self._sample(
            start, horizon, self.settings.first_samples(Grid(*self.shape).n_cells), None, None
        )
        assert sample is not None
        grid, scene_stop = sample.grid, sample.stop
        background = plate.first_background(grid, sample.frames, sample.pictures, self._moments_later(sample))
        for _ in range(_FIRST_ROUNDS):
            background, seen = self._look(background, sample, _FIRST_VOTES)
            background = self._step(background, sample, seen, _FIRST_MEMORY)
        if scene_stop - start > self.settings.longest_segment:
            del sample
            sample = self._sample(start, stop, self.settings.samples, grid, None)
            assert sample is not None
        ends_scene = sample.stop == scene_stop < horizon or sample.stop < stop
        background, seen = self._look(background, sample, len(sample.frames) // 2 + 1)
        return self._finish(background, sample, seen, _MEMORY, np.zeros(grid.shape, np.int32), ends_scene)

    def _moments_later(self, sample: _Sample) -> np.ndarray:
        later = sample.indices + _MOMENT
        later = np.maximum(np.where(later < sample.stop, later, later - 2 * _MOMENT), sample.indices[0])
        pieces = np.array_split(later, -(-len(later) // 4))
        return np.concatenate([sample.grid.pictures(self.read_rows(piece)) for piece in pieces])

    def _follow(self, start: int, stop: int, state: State) -> Segment | None:
        background = Background.from_arrays(self.shape, state)
        sample = self._sample(start, stop, self.settings.samples, background.grid, state["thumbnail"])
        if sample is None:
            return None
        n_samples, n_frames = len(sample.frames), sample.stop - start
        background, seen = self._look(background, sample, least_votes=max(2, n_samples // 2))
        covered = seen.kinds >= GHOST
        if n_frames >= self.settings.segment_frames and covered.mean(axis=(1, 2)).min() > _LOST:
            return None

        stays = covered.mean(axis=0, dtype=np.float32) >= _STAYS
        age = np.where(stays, state["age"] + n_frames, 0).astype(np.int32)
        settled = stays & (state["age"] >= self.settings.absorb_after)
        if settled.any():
            # An object's rim may have flickered out of the mask, and must go with the rest of it.
            settled = widen(settled, background.grid.length(_MARGIN))
            shown = np.broadcast_to(settled, covered.shape)
            background = plate.repaint(background, sample.frames, sample.pictures, seen.codes, shown)
            age[settled], seen = 0, background.compare(sample.pictures)

        # A short run has few frames to tell, and must not outweigh the past by sampling them densely.
        memory = _MEMORY * max(
            1.0, n_samples / self.settings.samples * self.settings.segment_frames / n_frames
        )
        if _relit(seen).any():
            background = self._step(background, sample, seen, memory)
            seen = background.compare(sample.pictures)
        return self._finish(background, sample, seen, memory, age, sample.stop < stop)

    def _look(
        self, background: Background, sample: _Sample, least_votes: int
    ) -> tuple[Background, Comparison]:
        """Compare the frames with the background, once it has their light and is rid of ghosts."""
        seen, grid = background.compare(sample.pictures), background.grid
        if relit := lighting.add_light(background, sample.pictures, seen.codes):
            return relit, relit.compare(sample.pictures)
        ghosts = seen.kinds == GHOST
        haunted = ghosts.sum(axis=0, dtype=np.int16) >= least_votes
        if not haunted.any():
            return background, seen
        reach = grid.length(_MARGIN) + 1
        shown = widen(ghosts & haunted, reach) & ~widen(seen.kinds == OBJECT, reach)
        background = plate.repaint(background, sample.frames, sample.pictures, seen.codes, shown)
        return background, background.compare(sample.pictures)

    def _step(self, background: Background, sample: _Sample, seen: Comparison, memory: float) -> Background:
        hidden = widen(seen.kinds >= GHOST, background.grid.length(_MARGIN))
        return update.step(
            background,
            sample.frames,
            sample.pictures,
            seen.codes,
            hidden,
            _relit(seen),
            memory,
            self.settings.rank,
        )

    def _finish(
        self,
        old: Background,
        sample: _Sample,
        seen: Comparison,
        memory: float,
        age: np.ndarray,
        ends_scene: bool,
    ) -> Segment:
        new = self._step(old, sample, seen, memory)
        thumbnail = cuts.thumbnails(sample.pictures[-1:])[0]
        state = new.arrays() | {"age": age, "thumbnail": thumbnail, "ends_scene": np.array(ends_scene)}
        covered = np.count_nonzero(seen.kinds >= GHOST) / seen.kinds.size
        change = np.linalg.norm(new.plate - old.plate) / (np.linalg.norm(old.plate) or 1)
        return Segment(sample.stop, new, state, float(np.mean(seen.scores**2)), float(covered), float(change))


def _relit(seen: Comparison) -> np.ndarray:
    """The frames in which the light has changed over a good part of the picture."""
    return np.array([np.count_nonzero(kinds == LIGHT) > 0.02 * kinds.size for kinds in seen.kinds])
