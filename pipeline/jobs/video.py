"""`separate`: a video, learned and encoded one segment at a time."""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline.budget import Cost
from ormf.pipeline.engine.job import Encoded, Job, Learned
from ormf.pipeline.jobs import video_states
from ormf.pipeline.jobs.video_frames import HeldFrames
from ormf.pipeline.options import SeparateOptions
from ormf.pipeline.results.stored import Stored
from ormf.pipeline.results.visits import visit_alerts
from ormf.pipeline.sources import Layout, Source, read_image
from ormf.pipeline.store.arrays import Slot
from ormf.pipeline.store.commit import Commit
from ormf.pipeline.store.fields import Details, Plan
from ormf.pipeline.store.places import Place
from ormf.pipeline.store.record import Record
from ormf.pipeline.store.schema import FEATURES, USUAL_VARIABLES, Variable
from ormf.pipeline.store.states import StateFolder
from ormf.recycling import Recycler
from ormf.totals import Totals
from ormf.video import memory
from ormf.video.background.learning import Scene, Segment, SegmentLearner
from ormf.video.background.versions import Version
from ormf.video.encoding import HALO, Encoder, outlier_dtype
from ormf.video.masks.regions import COLOUR_FIELDS, N_OBJECTS, OBJECT_FIELDS
from ormf.video.settings import DEFAULT_ABSORB_AFTER, DEFAULT_RANK, SAMPLES, SEGMENT_FRAMES, VideoSettings

_MOST_CHANNELS = 4
_TIGHT, _FAST = ("zstd", 1, "shuffle"), ("lz4", 5, "shuffle")
_LARGE_FRAME = 2**21  # values. In larger frames, zstd takes longer over the outliers than any other work
_UNTRUSTED_FRAMES = 12  # fewer are not worth an alert, and do not part two ranges
_RANGES_NAMED = 5
_CHUNK_VALUES = 2**25  # in whole frames, which are written without a copy. Each file costs a millisecond
_CHUNK_FEATURES = 2**23
_BATCH_VALUES = 2**25
_MOST_HELD_BYTES = 3e9  # a segment of 1080p


def _frame_axes(layout: Layout) -> list[str]:
    """Return the names of y, x and any channels. Axes of length 1 do not count, unless there are too few others."""
    axes = list(layout.features)
    for name in [name for name in axes if layout.features[name] == 1]:
        if len(axes) > 2:
            axes.remove(name)
    channels = math.prod(layout.features[name] for name in axes[2:])
    if len(layout.samples) != 1 or len(axes) not in (2, 3) or channels > _MOST_CHANNELS:
        found = ", ".join(f"{size:,} {name}" for name, size in (layout.samples | layout.features).items())
        raise OrmfError(
            f"The input is ({found}), and a video is (frame, y, x) or (frame, y, x, up to {_MOST_CHANNELS} "
            "channels); check --var and --sample-dim, or use factorize."
        )
    return axes


def _region(roi: str, height: int, width: int) -> np.ndarray:
    """Mark the (y, x) pixels that `--roi` names."""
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


def _untrusted_ranges(trusted: np.ndarray, first: int) -> list[str]:
    """Return a sentence that names the ranges of frames whose masks cannot be trusted, if there are any."""
    frames = first + np.flatnonzero(~trusted)
    runs = np.split(frames, np.flatnonzero(np.diff(frames) > _UNTRUSTED_FRAMES) + 1)
    ranges = [
        f"{run[0]:,} to {run[-1]:,}" for run in runs if len(run) >= min(_UNTRUSTED_FRAMES, len(trusted) or 1)
    ]
    more = f" and {len(ranges) - _RANGES_NAMED} more ranges" if len(ranges) > _RANGES_NAMED else ""
    why = "the background explains less than half of the picture, or the camera could not be followed"
    return [f"the masks of frames {', '.join(ranges[:_RANGES_NAMED])}{more} cannot be trusted: {why}"][
        : len(ranges)
    ]


class VideoJob(Job[SeparateOptions]):
    """A plan's `pilot` is the number of frames held for learning: a whole segment, or only its samples."""

    kind = "video"
    options_type = SeparateOptions
    learns_all = reads_in_turn = True

    def __init__(self, source: Source, options: SeparateOptions) -> None:
        super().__init__(source, options)
        if options.device != "cpu":
            raise OrmfError(
                f"Video is separated on the CPU only, not on {options.device!r}; leave out --device."
            )
        if options.keep not in ("all", "masks"):
            raise OrmfError(f"keep is all or masks, not {options.keep!r}.")
        self.is_plain = options.keep == "masks"
        self._outlier_size = 0 if self.is_plain else outlier_dtype(source.layout.dtype).itemsize
        self.axes = _frame_axes(source.layout)
        height, width, channels = [*(source.layout.features[name] for name in self.axes), 1][:3]
        self.shape = height, width, channels
        self.region = None if options.roi is None else _region(str(options.roi), *self.shape[:2])
        self._settings(SAMPLES)
        self._encoder: Encoder | None = None
        self._mean_error_limit = 0.0
        self._held_until = 0
        """The end of the segment that was learned last, if its frames are held."""
        self._learned_ahead: dict[tuple[int, int], tuple[Segment, Version]] = {}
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
        } | ({"keep": "masks"} if self.is_plain else {})

    def plans(self) -> Iterator[Plan]:
        layout, segment = self.source.layout, self._settings(SAMPLES).longest_segment
        best = 32 if 32 * layout.n_features <= _BATCH_VALUES else 16
        frames = next((n for n in (32, 16, 8, 4, 2) if n * layout.n_features <= _CHUNK_VALUES), 1)
        sizes = [(n, SAMPLES) for n in (32, 16, 8, 4) if n <= best] + [(4, 24), (4, 16), (2, 12)]
        if segment * layout.n_features * layout.dtype.itemsize <= _MOST_HELD_BYTES:
            sizes.insert(0, (best, segment))
        for batch, pilot in dict.fromkeys(sizes):
            yield Plan(batch, min(batch, frames), _CHUNK_FEATURES, pilot, self._settings(SAMPLES).rank)

    def _peak(self, plan: Plan, lanes: int) -> int:
        layout, settings = self.source.layout, self._settings(plan.pilot)
        frame, n_frames = layout.n_features * layout.dtype.itemsize, layout.n_samples
        batch = min(plan.batch, n_frames)
        held = plan.pilot * (plan.pilot > SAMPLES) + (lanes + 2) * batch
        held = min(held, n_frames) * frame
        chunk = min(plan.chunk_samples, batch) * min(layout.n_features, plan.chunk_features)
        written = (batch * layout.n_features + 3 * chunk) * self._outlier_size + batch * math.prod(
            self.shape[:2]
        )
        lane = (batch + 2 * HALO) * frame + written + memory.encoding_bytes(self.shape, batch)
        if self.executor.is_remote:  # each of a worker's threads has its own background and frames
            lane += memory.frozen_bytes(self.shape, settings.rank) + 3 * batch * frame
        return held + lanes * lane + memory.learning_bytes(self.shape, layout.dtype, settings, n_frames)

    def _lanes(self, plan: Plan) -> int:
        """Each lane reads, encodes and writes a minibatch. Threads beyond the lanes share their work."""
        if self.executor.is_remote:
            return self.executor.threads
        most = min(self.executor.threads, SEGMENT_FRAMES // plan.batch)
        return next((lanes for lanes in range(most, 1, -1) if self._peak(plan, lanes) <= self.budget), 1)

    @cached_property
    def lanes(self) -> int:
        return self._lanes(self.plan)

    def cost(self, plan: Plan) -> Cost:
        n_features = self.source.layout.n_features
        return Cost(
            memory=self._peak(plan, self._lanes(plan)),
            disk_per_sample=n_features * (0.002 + 0.02 * self._outlier_size),
            seconds_per_sample=n_features * 3e-9,
        )

    @property
    def rank(self) -> int:
        return len(self.encoder.version.cells)

    @cached_property
    def frames(self) -> HeldFrames:
        return HeldFrames(self.source, self.plan.batch)

    @property
    def encoder(self) -> Encoder:
        assert self._encoder is not None
        return self._encoder

    def variables(self) -> dict[str, Variable | None]:
        layout = self.source.layout
        outliers = "the residual in the mask and wherever it is large, else 0"
        objects = f"the largest objects: {', '.join(OBJECT_FIELDS)}, in pixels; then rows of 0"
        object_dims = ("object", N_OBJECTS), ("object_field", len(OBJECT_FIELDS))
        colours = f"the mean colour of each half of those objects: {', '.join(COLOUR_FIELDS)}"
        colour_dims = object_dims[0], ("colour_field", len(COLOUR_FIELDS))
        transform = "the homography from a frame's (x, y, 1) to the dictionary's pixels"
        matrix, identity = (("transform_row", 3), ("transform_column", 3)), ((1, 0, 0), (0, 1, 0), (0, 0, 1))
        plane, codec = tuple(self.axes[:2]), _FAST if layout.n_features > _LARGE_FRAME else _TIGHT
        return {
            "dictionary_history": replace(USUAL_VARIABLES["dictionary_history"], codec=_TIGHT),
            "outliers": None
            if self.is_plain
            else Variable(
                "sample", (FEATURES,), outlier_dtype(layout.dtype).name, outliers, True, codec=codec
            ),
            "mask": Variable("sample", plane, "bool", "the foreground", codec=_TIGHT),
            "objects": Variable("sample", object_dims, "int32", objects),
            "object_colours": Variable("sample", colour_dims, "uint8", colours),
            "transform": Variable("sample", matrix, "float32", transform, earlier=identity),
            "trusted": Variable("sample", (), "bool", "whether the mask can be trusted", earlier=True),
        }

    def describe(self, details: Details) -> None:
        details.mean_error_limit = self._mean_error_limit

    def alerts(self, place: Place, record: Record) -> list[str]:
        first = record.run_under_way.first
        trusted = Commit(place, record).as_stored()["trusted"][first:]
        return visit_alerts(Stored(place, record)) + _untrusted_ranges(trusted, first)

    def _next_segment(self, start: int, stop: int) -> tuple[Segment, Version]:
        learner = SegmentLearner(self._settings(self.plan.pilot), self.shape, self.frames.read_rows, stop)
        if self.plan.pilot > SAMPLES:
            self.frames.hold(start, learner.planned_stop(start), stop)
        last = self._encoder
        segment = learner.learn(start, last.scene if last else None)
        background = segment.scene.background
        if (
            last
            and last.grid == background.grid
            and last.version.represents(background, segment.codes, self.is_plain)
        ):
            return segment, last.version
        rank = 1 if self.is_plain else self.rank if last else self.options.rank or 1
        return segment, Version.of(segment.scene, rank, self.is_plain)

    def look_ahead(self, start: int, stop: int) -> None:
        if start == self._held_until < stop:
            self._learned_ahead = {(start, stop): self._next_segment(start, stop)}

    def learn(self, start: int, stop: int) -> Generator[Learned]:
        segment, version = self._learned_ahead.get((start, stop)) or self._next_segment(start, stop)
        is_new = not self._encoder or version is not self._encoder.version
        translation = version.translation(segment.scene.background)
        self._freeze(segment.scene, version, translation)
        self._held_until = segment.stop if self.plan.pilot > SAMPLES else 0
        self._mean_error_limit = max(self._mean_error_limit, self.encoder.mean_error_limit)
        yield Learned(segment.stop, True, segment.misfit, segment.covered, segment.change, new_version=is_new)

    def _freeze(self, scene: Scene, version: Version, translation: np.ndarray) -> None:
        self._encoder = Encoder(scene, version, translation, self.region, not self.is_plain, self._recycler)
        self._learned_ahead = {}

    def save(self, folder: StateFolder) -> None:
        encoder = self.encoder
        own = {"translation": encoder.translation, "mean_error_limit": np.array(self._mean_error_limit)}
        folder.write("state", video_states.pack(encoder.scene.arrays() | encoder.version.arrays() | own))

    def load(self, folder: StateFolder) -> None:
        state = video_states.unpack(self.shape, folder.read("state"))
        scene, self._mean_error_limit = Scene.from_arrays(self.shape, state), float(state["mean_error_limit"])
        self._freeze(scene, Version.from_arrays(scene.background.grid, state), state["translation"])

    def write_version(self, slots: dict[str, Slot]) -> None:
        slots["dictionary_history"].write(self.encoder.version.dictionary()[None])

    def read(self, start: int, stop: int, limit: int) -> list[np.ndarray]:
        """Return the frames, and the halo before and after them."""
        first, last = max(start - HALO, 0), min(stop + HALO, limit)
        behind = (self.lanes - 1) * self.plan.batch
        self.frames.keep_only(first - behind, last + self.plan.pilot + behind)
        self.frames.hold(first, last, limit)
        # A decoder cannot be shared out, so it gets on with the next segment in the room that this one frees.
        if self._held_until and self.frames.is_sequential:
            self.frames.hold(start + SEGMENT_FRAMES, stop + SEGMENT_FRAMES, limit)
        return [self.frames.read(*each) for each in ((start, stop), (first, start), (stop, last))]

    def encode(self, start: int, stop: int, batch: list[np.ndarray]) -> Encoded:
        frames, before, after = batch
        found, n_outliers = self.encoder.encode(frames, list(before), list(after))
        totals: dict[str, float] = {"observed": frames.size, "outliers": n_outliers}
        if frames.dtype.kind == "f":
            totals["observed"] = sum(int(np.count_nonzero(np.isfinite(frame))) for frame in frames)
            totals["infinite"] = sum(int(np.count_nonzero(np.isinf(frame))) for frame in frames)
        return Encoded(
            start,
            stop,
            {name: each for name, each in vars(found).items() if each is not None},
            Totals(**totals),
        )
