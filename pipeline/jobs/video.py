"""`separate`: a video, learned and encoded one segment at a time."""

from __future__ import annotations

import re
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline.engine.job import Encoded, Job, Learned
from ormf.pipeline.engine.overlap import WriteBehind
from ormf.pipeline.engine.plan import Cost, Plan
from ormf.pipeline.jobs.video_frames import HeldFrames
from ormf.pipeline.options import SeparateOptions
from ormf.pipeline.sources import Layout, Source, read_image
from ormf.pipeline.store.arrays import Slot
from ormf.pipeline.store.schema import FEATURES, Variable
from ormf.pipeline.store.states import StateFolder
from ormf.recycling import Recycler
from ormf.video import memory
from ormf.video.background.learning import SegmentLearner
from ormf.video.background.model import Background
from ormf.video.encoding import HALO, encode, outlier_dtype
from ormf.video.masks.regions import N_OBJECTS, OBJECT_FIELDS
from ormf.video.settings import DEFAULT_ABSORB_AFTER, DEFAULT_RANK, SAMPLES, VideoSettings

_MOST_CHANNELS = 4
_CHUNK_VALUES = 2**22  # in whole frames where they fit, which are written without a copy
_BATCH_VALUES = 2**25
_MOST_HELD_BYTES = 3e9  # a segment of 1080p


def _frame_shape(layout: Layout) -> tuple[int, int, int]:
    height, width, channels = (*layout.features.values(), 1, 1, 1)[:3]
    if len(layout.samples) != 1 or len(layout.features) not in (2, 3) or channels > _MOST_CHANNELS:
        found = ", ".join(f"{size:,} {name}" for name, size in (layout.samples | layout.features).items())
        raise OrmfError(
            f"The input is ({found}), and a video is (frame, y, x) or (frame, y, x, up to {_MOST_CHANNELS} "
            "channels); check --var and --sample-dim, or use factorize."
        )
    return height, width, channels


def _region(roi: str, height: int, width: int) -> np.ndarray:
    """The pixels that `--roi` names."""
    if box := re.fullmatch(r"\s*" + r"[\s,;]+".join([r"(\d+)"] * 4) + r"\s*", roi):
        left, top, across, down = map(int, box.groups())
        region = np.zeros((height, width), bool)
        region[top : top + down, left : left + across] = True
    elif not Path(roi).suffix[1:2].isalpha():
        raise OrmfError(f"The region {roi!r} is neither X,Y,WIDTH,HEIGHT in whole pixels nor an image file.")
    else:
        image = np.atleast_3d(read_image(roi)).max(axis=2)
        if image.shape != (height, width):
            size = f"{image.shape[1]}×{image.shape[0]}"
            raise OrmfError(f"The region's image is {size} and the frames are {width}×{height}; resize it.")
        region = image > image.max() / 8  # JPEG leaves specks in the black
    if not region.any():
        raise OrmfError(
            f"The region {roi!r} holds no pixel of the {width}×{height} frames; widen or move it."
        )
    return region


class VideoJob(Job[SeparateOptions]):
    """A plan's `pilot` is the number of frames held for learning: a whole segment, or only its samples."""

    kind = "video"
    options_type = SeparateOptions

    def __init__(self, source: Source, options: SeparateOptions) -> None:
        super().__init__(source, options)
        if options.device != "cpu":
            raise OrmfError(
                f"Video is separated on the CPU only, not on {options.device!r}; leave out --device."
            )
        self.shape = _frame_shape(source.layout)
        self.region = None if options.roi is None else _region(str(options.roi), *self.shape[:2])
        self._settings(SAMPLES)
        self._frames: HeldFrames | None = None
        self._background: Background | None = None
        self._reads_ahead = False
        self._recycler = Recycler()

    def _settings(self, pilot: int) -> VideoSettings:
        rank, absorb_after = self.options.rank, self.options.absorb_after
        return VideoSettings(
            rank=DEFAULT_RANK if rank is None else rank,
            absorb_after=DEFAULT_ABSORB_AFTER if absorb_after is None else absorb_after,
            samples=min(pilot, SAMPLES),
        )

    def settings(self) -> dict[str, Any]:
        given = self._settings(SAMPLES)
        roi = self.options.roi and str(self.options.roi)
        return {
            "rank": given.rank,
            "absorb_after": given.absorb_after,
            "roi": str(Path(roi).resolve()) if roi and Path(roi).is_file() else roi,
            "roi_checksum": None if self.region is None else zlib.crc32(self.region.tobytes()),
        }

    def plans(self) -> Iterator[Plan]:
        layout, segment = self.source.layout, self._settings(SAMPLES).longest_segment
        best = next((n for n in (64, 32) if n * layout.n_features <= _BATCH_VALUES), 16)
        frames = next((n for n in (16, 8, 4, 2) if n * layout.n_features <= _CHUNK_VALUES), 1)
        sizes = [(n, SAMPLES) for n in (64, 32, 16, 8, 4) if n <= best] + [(4, 24), (4, 16), (2, 12)]
        if segment * layout.n_features * layout.dtype.itemsize <= _MOST_HELD_BYTES:
            sizes.insert(0, (best, segment))
        for batch, pilot in dict.fromkeys(sizes):
            yield Plan(batch, min(batch, frames), 2 * _CHUNK_VALUES, 1, pilot, self.rank)

    def cost(self, plan: Plan) -> Cost:
        layout, settings = self.source.layout, self._settings(plan.pilot)
        frame, n_frames = layout.n_features * layout.dtype.itemsize, layout.n_samples
        batch, outlier_size = min(plan.batch, n_frames), outlier_dtype(layout.dtype).itemsize
        held = min((plan.pilot if plan.pilot > SAMPLES else 0) + 4 * batch, n_frames) * frame
        waiting = (plan.prefetch + 1) * (batch + 2 * HALO) * frame
        chunks = (
            3 * min(plan.chunk_samples, batch) * min(layout.n_features, plan.chunk_features) * outlier_size
        )
        learning = memory.learning_bytes(self.shape, layout.dtype, settings, n_frames)
        encoding = memory.encoding_bytes(self.shape, self.rank, batch) + waiting
        written = 2 * memory.separation_bytes(self.shape, layout.dtype, batch) + chunks
        return Cost(
            memory=held + written + max(learning, encoding),
            disk_per_sample=layout.n_features
            * (0.1 * outlier_size + 4 * self.rank / settings.segment_frames),
            seconds_per_sample=layout.n_features * 15e-9,
        )

    @property
    def rank(self) -> int:
        return self._settings(SAMPLES).rank

    @property
    def frames(self) -> HeldFrames:
        if self._frames is None:
            self._frames = HeldFrames(self.source, self.plan.batch)
        return self._frames

    @property
    def background(self) -> Background:
        if self._background is None:
            self._background = Background.from_arrays(self.shape, self.state)
        return self._background

    def variables(self) -> dict[str, Variable]:
        layout = self.source.layout
        outliers = "the residual in the mask and wherever it is large, else 0"
        objects = f"the largest objects: {', '.join(OBJECT_FIELDS)}, in pixels; then rows of 0"
        object_dims = ("object", N_OBJECTS), ("object_field", len(OBJECT_FIELDS))
        return {
            "outliers": Variable("sample", (FEATURES,), outlier_dtype(layout.dtype).name, outliers, True),
            "mask": Variable("sample", tuple(layout.features)[:2], "bool", "the foreground"),
            "objects": Variable("sample", object_dims, "int32", objects),
        }

    def details(self) -> dict[str, Any]:
        return {"grey_level": float(self.state["largest_level"])}

    def learn(self, start: int, stop: int) -> Generator[Learned]:
        settings, self._background = self._settings(self.plan.pilot), None
        learner = SegmentLearner(settings, self.shape, self.frames.read_rows, stop)
        self._reads_ahead = self.plan.pilot > SAMPLES
        if self._reads_ahead:
            self.frames.hold(start, learner.planned_stop(start), stop)
        segment = learner.learn(start, self.state)
        level = np.maximum(self.state.get("largest_level", 0.0), segment.background.grid.level)
        self.state, self._background = segment.state | {"largest_level": np.array(level)}, segment.background
        yield Learned(segment.stop, True, segment.misfit, segment.covered, segment.change)

    def load(self, folder: StateFolder) -> None:
        super().load(folder)
        self._background = None

    def write_version(self, slots: dict[str, Slot], behind: WriteBehind) -> None:
        behind.submit(slots["dictionary_history"].write, self.state["dictionary"][None])

    def read(self, start: int, stop: int, limit: int) -> list[np.ndarray]:
        """The frames, and the halo before and after them."""
        first, last = max(start - HALO, 0), min(stop + HALO, limit)
        # The next segment is decoded while this one is encoded, in the room that this one frees.
        end = stop + self._settings(SAMPLES).segment_frames if self._reads_ahead else last
        self.frames.keep_only(first, first + self.plan.pilot + 2 * self.plan.batch)
        self.frames.hold(first, end, limit)
        return [self.frames.read(*each) for each in ((start, stop), (first, start), (stop, last))]

    def encode(self, start: int, stop: int, batch: list[np.ndarray]) -> Encoded:
        frames, before, after = batch
        found = encode(self.background, frames, list(before), list(after), self.region, self._recycler)
        totals: dict[str, float] = {"observed": found.outliers.size, "outliers": found.n_outliers}
        if frames.dtype.kind == "f":
            totals["observed"] = sum(int(np.count_nonzero(np.isfinite(frame))) for frame in frames)
            totals["infinite"] = sum(int(np.count_nonzero(np.isinf(frame))) for frame in frames)
        values = {"codes": found.codes, "outliers": found.outliers, "outlier_score": found.scores}
        return Encoded(start, stop, values | {"mask": found.masks, "objects": found.objects}, totals)
