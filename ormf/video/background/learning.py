"""Learning a video one segment at a time, each ending in a frozen background."""

from __future__ import annotations

from dataclasses import dataclass, replace

import cv2
import numpy as np

from ormf.kernels.threads import run_ranges
from ormf.video.background import lighting, noise, plate, thumbnails, update
from ormf.video.background.detail import Detail
from ormf.video.background.model import Background
from ormf.video.background.sampling import Footage, Path, ReadRows, Sample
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
_UNSEEN = -1  # the age of a cell that has never been in view


@dataclass(frozen=True)
class Scene:
    """All that a segment leaves: what its frames are encoded with, and what the next one starts from."""

    background: Background
    detail: Detail
    age: np.ndarray
    """The frames for which each cell has been covered."""
    thumbnail: np.ndarray
    """Of the last frame."""
    path: Path | None
    overlay: np.ndarray
    """See `Sample`."""
    has_ended: bool

    def arrays(self) -> State:
        own = {
            "age": self.age,
            "thumbnail": self.thumbnail,
            "ends_scene": np.array(self.has_ended),
            "overlay": self.overlay,
        }
        path = {name: getattr(self.path, name) for name in ("transforms", "found", "checksums") if self.path}
        return (
            self.background.arrays()
            | {"texture": self.detail.texture, "grain_level": self.detail.grain}
            | own
            | path
        )

    @classmethod
    def from_arrays(cls, shape: tuple[int, int, int], state: State) -> Scene:
        path = Path(0, state["transforms"], state["found"], state["checksums"]) if "found" in state else None
        background, detail = (
            Background.from_arrays(shape, state),
            Detail(state["texture"], state["grain_level"]),
        )
        return cls(
            background,
            detail,
            state["age"],
            state["thumbnail"],
            path,
            state["overlay"],
            bool(state["ends_scene"]),
        )


@dataclass(frozen=True)
class Segment:
    stop: int
    scene: Scene
    codes: np.ndarray
    """Of the sampled frames."""
    misfit: float
    """Their mean square residual before the last step, in noise levels."""
    covered: float
    """The share of their cells that was left out."""
    change: float
    """How far the usual background moved in the last step, relative to its size."""


class SegmentLearner:
    def __init__(
        self, settings: VideoSettings, shape: tuple[int, int, int], read_rows: ReadRows, n_frames: int
    ) -> None:
        self.settings, self.footage = settings, Footage(shape, read_rows, n_frames)

    def planned_stop(self, start: int) -> int:
        """Where the segment that begins at `start` ends, unless the scene ends near there or before."""
        n_frames = self.footage.n_frames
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
        settings, footage = self.settings, self.footage
        horizon = min(max(start + settings.look_ahead, stop), footage.n_frames)
        count = settings.first_samples(Grid(*footage.shape).n_cells)
        opening = footage.opening(start, stop, horizon, count, before.path if before else None)
        sample, stop, dissolves = opening.sample, opening.stop, opening.dissolves
        grid, unseen = sample.grid, (sample.pictures[:, 0] == GAP).all(axis=0)
        background = plate.first_background(grid, sample.pictures)
        for _ in range(_FIRST_ROUNDS):
            background, seen = self._look(background, sample, _FIRST_VOTES)
            background, codes, hidden = self._step(background, sample, seen, _FIRST_MEMORY, 0)
        detail = Detail.none(grid).learn(sample, codes, hidden)
        if (sample.stop > stop or sample.indices[0] < start) and not dissolves:
            path, ends_scene, overlay = sample.path, sample.ends_scene, sample.overlay
            del sample, opening
            sample = replace(
                footage.sample(grid, start, stop, settings.samples, path),
                ends_scene=ends_scene,
                overlay=overlay,
            )
        background, seen = self._look(background, sample, len(sample.pictures) // 2 + 1)
        segment = self._finish(background, detail, sample, seen, _MEMORY, np.where(unseen, _UNSEEN, 0))
        return self._dissolve(segment, start, stop, before) if dissolves else segment

    def _dissolve(self, segment: Segment, start: int, stop: int, before: Scene | None) -> Segment:
        """A dissolve is a mixture of two backgrounds, so the one that fades is an atom of the next."""
        new = segment.scene.background
        grid, n_kept = new.grid, max(self.settings.rank - 1, 1)
        first, last = self.footage.pictures(grid, np.array([start, stop - 1]))
        fading = np.where(first == GAP, new.plate, first) + grid.bias
        if before and not before.path:
            old = before.background
            picture = self.footage.pictures(old.grid, np.array([start]))
            fading = (old.render(old.code(picture)[0], picture[0])[1] + old.grid.bias) * (
                grid.gain / old.grid.gain
            )
        new = replace(new, atoms=new.atoms[:n_kept], usual=new.usual[:n_kept])
        new = new.with_atoms((fading - grid.bias - new.plate)[None])
        scene = replace(
            segment.scene, background=new, thumbnail=thumbnails.of(last[None])[0], has_ended=False
        )
        codes = np.stack([new.usual, new.usual + np.eye(len(new.usual))[-1]])
        return replace(segment, stop=stop, scene=scene, codes=codes)

    def _follow(self, start: int, stop: int, scene: Scene) -> Segment | None:
        background, settings = scene.background, self.settings
        last = scene.path.transforms[-1] if scene.path else np.eye(3)
        sample = self.footage.continuation(background, start, stop, settings.samples, last, scene.thumbnail)
        if sample is None:
            return None
        if scene.path and sample.path:  # the next canvas may want frames from before this segment
            earlier = replace(scene.path, start=start - len(scene.path.found))
            sample = replace(sample, path=earlier.joined(sample.path))
        pictures, n_frames, age = sample.pictures, sample.stop - start, scene.age
        if (age == _UNSEEN).any() and (shown := (age == _UNSEEN) & (pictures[:, 0] != GAP)).any():
            background = plate.repaint(background, pictures, background.code(pictures), shown)
            age = np.where(shown.any(axis=0), 0, age)
        background, seen = self._look(background, sample, least_votes=max(2, len(pictures) // 2))
        covered = seen.kinds >= GHOST
        if n_frames >= settings.segment_frames and min(map(np.count_nonzero, covered)) > _LOST * age.size:
            return None

        stays = covered.sum(axis=0, dtype=np.int16) >= _STAYS * len(covered)
        settled = stays & (age >= settings.absorb_after)
        age = np.where(stays, age + n_frames, np.minimum(age, 0))
        if settled.any():
            # An object's rim may have flickered out of the mask, and must go with the rest of it.
            settled = widen(settled, background.grid.length(_MARGIN))
            background = plate.repaint(
                background, pictures, seen.codes, np.broadcast_to(settled, covered.shape)
            )
            age[settled], seen = 0, compare(background, pictures)

        # A short run has few frames to tell, and must not outweigh the past by sampling them densely.
        memory = _MEMORY * max(1.0, len(pictures) / settings.samples * settings.segment_frames / n_frames)
        return self._finish(
            background, scene.detail, sample, seen, memory, age, background is not scene.background
        )

    def _look(
        self, background: Background, sample: Sample, least_votes: int
    ) -> tuple[Background, Comparison]:
        """Compare the frames with the background, once it has their light and is rid of ghosts."""
        seen, grid = compare(background, sample.pictures), background.grid
        if relit := lighting.add_light(background, sample.pictures, seen.codes):
            return relit, compare(relit, sample.pictures)
        ghosts = seen.kinds == GHOST
        haunted = ghosts.sum(axis=0, dtype=np.int16) >= least_votes
        if not haunted.any():
            return background, seen
        radius = grid.length(_MARGIN) + 1
        shown = widen(ghosts & haunted, radius) & ~widen(seen.kinds >= DOT, radius)
        background = plate.repaint(background, sample.pictures, seen.codes, shown)
        return background, compare(background, sample.pictures)

    def _step(
        self, background: Background, sample: Sample, seen: Comparison, memory: float, least: float = _LARGE
    ) -> tuple[Background, np.ndarray, np.ndarray]:
        """The new background, the sample's codes under it, and the cells that were left out."""
        hidden = _hidden(background, sample.pictures, seen, least)
        return *update.step(background, sample.pictures, hidden, memory, self.settings.rank), hidden

    def _finish(
        self,
        old: Background,
        detail: Detail,
        sample: Sample,
        seen: Comparison,
        memory: float,
        age: np.ndarray,
        is_due: bool = True,
    ) -> Segment:
        new, codes = old, seen.codes
        if is_due or not update.is_settled(old, sample.pictures, _hidden(old, sample.pictures, seen, _LARGE)):
            new, codes, hidden = self._step(old, sample, seen, memory)
            detail = detail.learn(sample, codes, hidden)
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
        covered = np.count_nonzero(seen.kinds >= GHOST) / seen.kinds.size
        change = np.linalg.norm(new.plate - old.plate) / (np.linalg.norm(old.plate) or 1)
        return Segment(
            sample.stop, scene, codes, float(np.mean(seen.scores**2)), float(covered), float(change)
        )


def _hidden(background: Background, pictures: np.ndarray, seen: Comparison, least: float) -> np.ndarray:
    """The cells not to learn from: objects and, where they cover over `least`, what has changed around them.

    That is their shadow, or a part of them that the mask missed. Learned, it would raise the noise and become
    an atom, so that more of the object is missed next time. But the light around someone who stays must be
    followed, so once a scene has its first background this is only for large objects.
    """
    grid, hidden = background.grid, seen.kinds >= GHOST
    faint, size = _FAINT / background.white[7], grid.length(_SHADOW)

    def work(first: int, last: int) -> None:
        scratch, patches = np.empty((2, *grid.shape), np.float32)
        for i in range(first, last):
            objects = seen.kinds[i] > DOT
            if np.count_nonzero(objects) > least * grid.n_cells:
                noise.patch_means(*background.render(seen.codes[i], pictures[i]), scratch, patches)
                changed = (np.abs(patches) > faint) & widen(objects, size) | objects
                count, labels = cv2.connectedComponents(changed.view(np.uint8))
                hidden[i] |= (np.bincount(labels[objects], minlength=count) > 0)[labels]
            hidden[i] = widen(hidden[i], grid.length(_MARGIN))

    run_ranges(work, len(pictures), pictures.size)
    shares = np.array([np.count_nonzero(cells) for cells in hidden]) / grid.n_cells
    hidden[shares > max(_CROWDED, np.quantile(shares, _CLEAREST))] = True
    return hidden
