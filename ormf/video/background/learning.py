"""Learning a video one segment at a time, each ending in a frozen background."""

from __future__ import annotations

from dataclasses import dataclass, replace

import cv2
import numpy as np

from ormf.kernels.threads import run_ranges
from ormf.video.background import lighting, noise, plate, thumbnails, update
from ormf.video.background.detail import Detail
from ormf.video.background.model import Background
from ormf.video.background.sampling import CameraPath, FrameSampler, ReadRows, Sample
from ormf.video.grid import GAP, Grid, widen
from ormf.video.masks.comparison import Comparison, compare
from ormf.video.masks.regions import DOT, GHOST
from ormf.video.settings import VideoSettings

State = dict[str, np.ndarray]

_MARGIN = 0.011  # around an object, for its blur and its contact shadow
_SHADOW, _FAINT = 0.2, 1.3  # further around it, patches that differ by so many noise levels are left out too
_LARGE = 0.2  # of the picture
_CROWDED = 0.3  # a frame of which more is covered is not learned
_CLEAREST = 0.1  # but this share of the frames always is
_FIRST_ROUNDS = 2
_FIRST_MEMORY = 2.0
_FIRST_VOTES = 2  # frames that must show a ghost; later it takes half of a segment
_MEMORY = 16.0  # in sampled frames: half as many as a segment brings
_STAYS = 0.9  # the share of a segment for which a cell is covered by something that has stopped
_LOST = 0.6  # the share of the picture that is covered in every frame, once the view itself has changed
_PATH_ARRAYS = "transforms", "found", "checksums"
_UNSEEN = -1  # the age of a cell that has never been in view


@dataclass(frozen=True)
class Scene:
    """All that a segment leaves: what its frames are encoded with, and what the next one starts from."""

    background: Background
    detail: Detail
    age: np.ndarray
    """The frames for which each cell has been covered."""
    thumbnail: np.ndarray
    """The thumbnail of the last frame."""
    path: CameraPath | None
    overlay: np.ndarray
    """What goes with a moving camera, as in `Sample`."""
    has_ended: bool

    def arrays(self) -> State:
        own = {"age": self.age, "thumbnail": self.thumbnail, "overlay": self.overlay}
        own |= {"texture": self.detail.texture, "grain_level": self.detail.grain}
        own |= {name: getattr(self.path, name) for name in _PATH_ARRAYS if self.path}
        return self.background.arrays() | own | {"ends_scene": np.array(self.has_ended)}

    @classmethod
    def from_arrays(cls, shape: tuple[int, int, int], state: State) -> Scene:
        path = CameraPath(0, *(state[name] for name in _PATH_ARRAYS)) if "found" in state else None
        models = Background.from_arrays(shape, state), Detail(state["texture"], state["grain_level"])
        return cls(
            *models, state["age"], state["thumbnail"], path, state["overlay"], bool(state["ends_scene"])
        )


@dataclass(frozen=True)
class Segment:
    """The result of learning from the frames before `stop`."""

    stop: int
    scene: Scene
    codes: np.ndarray
    """The (frame, atom) codes of the sampled frames."""
    misfit: float
    """Their mean square residual before the last step, in noise levels."""
    covered: float
    """The share of their cells that was left out."""
    change: float
    """How far the usual background moved in the last step, relative to its size."""


class SegmentLearner:
    """Learns the background of each segment from frames that `read_rows` gives."""

    def __init__(
        self, settings: VideoSettings, shape: tuple[int, int, int], read_rows: ReadRows, n_frames: int
    ) -> None:
        self.settings, self.sampler = settings, FrameSampler(shape, read_rows, n_frames)

    def planned_stop(self, start: int) -> int:
        """Return where the segment that begins at `start` ends, unless the scene ends near there or before."""
        n_frames = self.sampler.n_frames
        return (
            n_frames
            if n_frames - start <= self.settings.longest_segment
            else start + self.settings.segment_frames
        )

    def learn(self, start: int, scene: Scene | None) -> Segment:
        """Learn the segment that begins at frame `start`, from what the one before it left."""
        stop = self.planned_stop(start)
        segment = self._follow(start, stop, scene) if scene and not scene.has_ended else None
        return segment or self._begin(start, stop, scene)

    def _begin(self, start: int, stop: int, before: Scene | None) -> Segment:
        """Learn the first segment of a scene, from frames well ahead of it."""
        settings, sampler = self.settings, self.sampler
        horizon = min(max(start + settings.look_ahead, stop), sampler.n_frames)
        count = settings.first_samples(Grid(*sampler.shape).n_cells)
        opening = sampler.opening(start, stop, horizon, count, before.path if before else None)
        sample, stop, dissolves = opening.sample, opening.stop, opening.dissolves
        grid, unseen = sample.grid, (sample.pictures[:, 0] == GAP).all(axis=0)
        background = plate.first_background(grid, sample.pictures)
        for _ in range(_FIRST_ROUNDS):
            background, comparison = self._compare_and_repair(background, sample, _FIRST_VOTES)
            background, codes, excluded = self._step(background, sample, comparison, _FIRST_MEMORY, 0)
        detail = Detail.none(grid).learn(sample, codes, excluded)
        if (sample.stop > stop or sample.indices[0] < start) and not dissolves:
            path, ends_scene, overlay = sample.path, sample.ends_scene, sample.overlay
            del sample, opening
            sample = replace(
                sampler.sample(grid, start, stop, settings.samples, path),
                ends_scene=ends_scene,
                overlay=overlay,
            )
        background, comparison = self._compare_and_repair(background, sample, len(sample.pictures) // 2 + 1)
        segment = self._finish(background, detail, sample, comparison, _MEMORY, np.where(unseen, _UNSEEN, 0))
        return self._dissolve(segment, start, stop, before) if dissolves else segment

    def _dissolve(self, segment: Segment, start: int, stop: int, before: Scene | None) -> Segment:
        """Make a segment a mixture of two backgrounds, in which the one that fades is an atom of the next."""
        new = segment.scene.background
        grid, n_kept = new.grid, max(self.settings.rank - 1, 1)
        first, last = self.sampler.pictures(grid, np.array([start, stop - 1]))
        fading = np.where(first == GAP, new.plate, first) + grid.bias
        if before and not before.path:
            old = before.background
            picture = self.sampler.pictures(old.grid, np.array([start]))
            fading = (old.render(old.code(picture)[0], picture[0])[1] + old.grid.bias) * (
                grid.gain / old.grid.gain
            )
        new = replace(new, atoms=new.atoms[:n_kept], mean_code=new.mean_code[:n_kept])
        new = new.with_atoms((fading - grid.bias - new.plate)[None])
        scene = replace(
            segment.scene, background=new, thumbnail=thumbnails.of(last[None])[0], has_ended=False
        )
        codes = np.stack([new.mean_code, new.mean_code + np.eye(len(new.mean_code))[-1]])
        return replace(segment, stop=stop, scene=scene, codes=codes)

    def _follow(self, start: int, stop: int, scene: Scene) -> Segment | None:
        """Learn a later segment of a scene. Return None if the scene is over."""
        background, settings = scene.background, self.settings
        last = scene.path.transforms[-1] if scene.path else np.eye(3)
        sample = self.sampler.continuation(background, start, stop, settings.samples, last, scene.thumbnail)
        if sample is None:
            return None
        if scene.path and sample.path:  # the next canvas may want frames from before this segment
            earlier = replace(scene.path, start=start - len(scene.path.found))
            sample = replace(sample, path=earlier.joined(sample.path))
        pictures, n_frames, age = sample.pictures, sample.stop - start, scene.age
        if (age == _UNSEEN).any() and (shown := (age == _UNSEEN) & (pictures[:, 0] != GAP)).any():
            background = plate.repaint(background, pictures, background.code(pictures), shown)
            age = np.where(shown.any(axis=0), 0, age)
        background, comparison = self._compare_and_repair(
            background, sample, least_votes=max(2, len(pictures) // 2)
        )
        covered = comparison.kinds >= GHOST
        if n_frames >= settings.segment_frames and min(map(np.count_nonzero, covered)) > _LOST * age.size:
            return None

        stays = covered.sum(axis=0, dtype=np.int16) >= _STAYS * len(covered)
        settled = stays & (age >= settings.absorb_after)
        age = np.where(stays, age + n_frames, np.minimum(age, 0))
        if settled.any():
            # An object's rim may have flickered out of the mask, and must go with the rest of it.
            settled = widen(settled, background.grid.length(_MARGIN))
            background = plate.repaint(
                background, pictures, comparison.codes, np.broadcast_to(settled, covered.shape)
            )
            age[settled], comparison = 0, compare(background, pictures)

        # A short run has few frames to tell, and must not outweigh the past by sampling them densely.
        memory = _MEMORY * max(1.0, len(pictures) / settings.samples * settings.segment_frames / n_frames)
        return self._finish(
            background, scene.detail, sample, comparison, memory, age, background is not scene.background
        )

    def _compare_and_repair(
        self, background: Background, sample: Sample, least_votes: int
    ) -> tuple[Background, Comparison]:
        """Compare the frames with the background, once it has their light and is rid of ghosts."""
        comparison, grid = compare(background, sample.pictures), background.grid
        if relit := lighting.add_light(background, sample.pictures, comparison.codes):
            return relit, compare(relit, sample.pictures)
        ghosts = comparison.kinds == GHOST
        is_ghost = ghosts.sum(axis=0, dtype=np.int16) >= least_votes
        if not is_ghost.any():
            return background, comparison
        radius = grid.length(_MARGIN) + 1
        shown = widen(ghosts & is_ghost, radius) & ~widen(comparison.kinds >= DOT, radius)
        background = plate.repaint(background, sample.pictures, comparison.codes, shown)
        return background, compare(background, sample.pictures)

    def _step(
        self,
        background: Background,
        sample: Sample,
        comparison: Comparison,
        memory: float,
        least: float = _LARGE,
    ) -> tuple[Background, np.ndarray, np.ndarray]:
        """Return the new background, the sample's codes under it, and the cells that were left out."""
        excluded = _excluded_cells(background, sample.pictures, comparison, least)
        return *update.step(background, sample.pictures, excluded, memory, self.settings.rank), excluded

    def _finish(
        self,
        old: Background,
        detail: Detail,
        sample: Sample,
        comparison: Comparison,
        memory: float,
        age: np.ndarray,
        is_due: bool = True,
    ) -> Segment:
        """Take a last step, unless none `is_due` and the background has settled, and describe the segment."""
        new, codes = old, comparison.codes
        if is_due or not update.is_settled(
            old, sample.pictures, _excluded_cells(old, sample.pictures, comparison, _LARGE)
        ):
            new, codes, excluded = self._step(old, sample, comparison, memory)
            detail = detail.learn(sample, codes, excluded)
        scene = Scene(
            new,
            detail,
            age.astype(np.int32),
            thumbnails.of(sample.pictures[-1:])[0],
            sample.path
            and sample.path.between(
                max(sample.path.start, sample.stop - self.settings.longest_segment), sample.stop
            ),
            sample.overlay,
            sample.ends_scene,
        )
        covered = np.count_nonzero(comparison.kinds >= GHOST) / comparison.kinds.size
        change = np.linalg.norm(new.plate - old.plate) / (np.linalg.norm(old.plate) or 1)
        return Segment(
            sample.stop, scene, codes, float(np.mean(comparison.scores**2)), float(covered), float(change)
        )


def _excluded_cells(
    background: Background, pictures: np.ndarray, comparison: Comparison, least: float
) -> np.ndarray:
    """Mark the (picture, y, x) cells not to learn from: objects, and the change around those over `least`.

    That is their shadow, or a part of them that the mask missed. Learned, it would raise the noise and become an
    atom, so that more of the object is missed next time. But the light around someone who stays must be followed, so
    once a scene has its first background this is only for large objects.
    """
    grid, excluded = background.grid, comparison.kinds >= GHOST
    faint, size = _FAINT / background.whitening[7], grid.length(_SHADOW)

    def work(first: int, last: int) -> None:
        scratch, patches = np.empty((2, *grid.shape), np.float32)
        for i in range(first, last):
            objects = comparison.kinds[i] > DOT
            if np.count_nonzero(objects) > least * grid.n_cells:
                noise.patch_means(*background.render(comparison.codes[i], pictures[i]), scratch, patches)
                changed = (np.abs(patches) > faint) & widen(objects, size) | objects
                count, labels = cv2.connectedComponents(changed.view(np.uint8))
                excluded[i] |= (np.bincount(labels[objects], minlength=count) > 0)[labels]
            excluded[i] = widen(excluded[i], grid.length(_MARGIN))

    run_ranges(work, len(pictures), pictures.size)
    shares = np.array([np.count_nonzero(cells) for cells in excluded]) / grid.n_cells
    excluded[shares > max(_CROWDED, np.quantile(shares, _CLEAREST))] = True
    return excluded
