"""Codes, outliers, masks and objects of a range of frames, from one frozen background."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import cv2
import numpy as np

from ormf.kernels.compiling import read_only
from ormf.kernels.threads import share_out
from ormf.recycling import Recycler
from ormf.video.background import camera, canvas
from ormf.video.background.learning import Scene
from ormf.video.background.sampling import checksum
from ormf.video.background.versions import OUTLIER_CUTOFF, Version
from ormf.video.grid import Grid
from ormf.video.masks import pixels, regions
from ormf.video.masks.comparison import Comparison, compare

HALO = 1
"""Frames on each side of a range that its masks depend on."""

_ROWS_A_TURN, _FRAMES_A_TURN = 60, 2
_MOST_CHANGED = 0.5  # of a frame, beyond which its mask is not trusted
_SOFTNESS = 0.25  # the share of an edge's contrast that resampling may get wrong


@dataclass(frozen=True)
class Separation:
    """The result for some frames, under the names of a store's variables."""

    codes: np.ndarray
    outliers: np.ndarray | None
    """(frame, feature): int16 for uint8 frames, else float32."""
    outlier_score: np.ndarray
    mask: np.ndarray
    objects: np.ndarray
    """(frame, object, field): `regions.OBJECT_FIELDS` in pixels, the largest first, then rows of zeros."""
    object_colours: np.ndarray
    """(frame, object, field): `regions.COLOUR_FIELDS`, in grey levels."""
    transform: np.ndarray
    trusted: np.ndarray


def outlier_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.int16 if dtype == np.uint8 else np.float32)


@dataclass(frozen=True)
class Encoder:
    """Separates frames under one scene, and gives their codes under one stored version."""

    scene: Scene
    version: Version
    translation: np.ndarray
    """From codes of the scene's background to those of the version."""
    region: np.ndarray | None = None
    """The pixels that are watched."""
    keeps_outliers: bool = True
    recycler: Recycler = field(default_factory=Recycler)

    @property
    def grid(self) -> Grid:
        return self.scene.background.grid

    @cached_property
    def limits(self) -> np.ndarray:
        """The residual at which a value is an outlier, in the input's units, as (row of cells, value)."""
        grid, grain = self.grid, self.scene.detail.grain
        levels = (
            (1 / self.scene.background.inverse_noise)
            .repeat(grid.cell, 1)[:, : grid.width]
            .repeat(grid.channels, 1)
        )
        return (np.sqrt(levels**2 + grain**2) if len(grain) else levels) * np.float32(
            OUTLIER_CUTOFF / grid.gain
        )

    @property
    def mean_error_limit(self) -> float:
        """The most that a frame can differ, on average, from its background plus its outliers."""
        return float((self._canvas_limits if self.scene.path else self.limits).mean(dtype=np.float64))

    @cached_property
    def _watched(self) -> np.ndarray:
        assert self.region is not None
        return self.grid.touched(self.region)

    def encode(
        self, frames: np.ndarray, before: Sequence[np.ndarray] = (), after: Sequence[np.ndarray] = ()
    ) -> tuple[Separation, int]:
        """Separate `frames`, with the halo `before` and `after` them, and count their outliers."""
        rows, here = [*before, *frames, *after], slice(len(before), len(before) + len(frames))
        transforms, is_located = self._locate(rows)
        comparison = compare(
            self.scene.background, rows, transforms if self.scene.path else None, self.recycler
        )
        images = read_only(self.grid.images(frames))
        masks, objects, colours = self._masks(images, comparison, here, transforms[here])
        codes = (comparison.codes[here] @ self.translation).astype(np.float32)
        transforms = canvas.in_pixels(transforms[here], self.grid)
        outliers, count = self._outliers(images, codes, masks, transforms)
        in_view = np.prod(np.ptp(camera.corners(transforms, images.shape[1:3]), axis=2) + 1, axis=1)
        changed = np.array([np.count_nonzero(kinds) for kinds in comparison.kinds[here]]) * self.grid.cell**2
        trusted = is_located[here] & (changed <= _MOST_CHANGED * in_view)
        return Separation(
            codes, outliers, comparison.scores[here], masks, objects, colours, transforms, trusted
        ), count

    def _locate(self, rows: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return each frame's (3, 3) transform, in cells, and whether it was found.

        Frames that the camera was followed through are known by their checksums. Others, such as those that a model
        is applied to, are registered to the background.
        """
        path, transforms, found = (
            self.scene.path,
            np.tile(np.eye(3), (len(rows), 1, 1)),
            np.ones(len(rows), bool),
        )
        if path:
            places = {each: place for place, each in enumerate(path.checksums.tolist())}
            known = [places.get(checksum(row)) for row in rows]
            last = path.transforms[next((place for place in known if place is not None), -1)]
            for i, place in enumerate(known):
                if place is None:
                    key = camera.Keyframe(self.scene.background.plate)
                    transforms[i], found[i] = next(
                        camera.follow(self.grid.pictures(rows[i][None]), key, last)
                    )
                else:
                    transforms[i], found[i] = path.transforms[place], path.found[place]
                last = transforms[i]
        return transforms, found

    def _masks(
        self, images: np.ndarray, comparison: Comparison, here: slice, transforms: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the `mask`, `objects` and `object_colours` of (frame, y, x, channel) images."""
        grid, scene = self.grid, self.scene
        limits = regions.RegionThresholds.for_cells(grid.n_cells)
        masks = self.recycler.empty(images.shape[:3], bool, "masks")
        objects = np.zeros((len(images), regions.N_OBJECTS, len(regions.OBJECT_FIELDS)), np.int32)
        colours = np.zeros((*objects.shape[:2], len(regions.COLOUR_FIELDS)), np.uint8)

        def work(first: int, last: int) -> None:
            for i in range(first, last):
                mask = masks[i].view(np.uint8)
                cells = np.empty(grid.shape, np.uint8) if grid.cell > 1 else mask
                regions.keep_objects(comparison.kinds, here.start + i, limits, cells)
                if scene.path:
                    smooth = canvas.mask_as_seen(cells, transforms[i], grid.picture(images[i]), scene.overlay)
                    cells = (smooth > 127).view(np.uint8)
                if self.region is not None:
                    cells &= self._watched
                regions.list_objects(
                    cells, images[i], grid.cell, grid.gain, grid.bias, objects[i], colours[i]
                )
                if grid.cell == 1:
                    mask[:] = cells
                elif scene.path:
                    enlarged = cv2.resize(smooth, None, fx=grid.cell, fy=grid.cell)
                    mask[:] = enlarged[: grid.height, : grid.width] > 127
                else:
                    mask.fill(0)
                    background = (
                        comparison.codes[here.start + i],
                        scene.background.atoms,
                        scene.detail.texture,
                    )
                    pixels.draw_mask(images[i], cells, grid.cell, *background, grid.gain, mask)
                if self.region is not None:
                    mask &= self.region

        share_out(work, len(images), _FRAMES_A_TURN, masks.size)
        objects *= np.array([*[grid.cell] * 4, grid.cell**2], np.int32)
        np.minimum(objects[..., 2:4], (grid.height, grid.width), out=objects[..., 2:4], casting="unsafe")
        return masks, objects, colours

    def _outliers(
        self, images: np.ndarray, codes: np.ndarray, masks: np.ndarray, transforms: np.ndarray
    ) -> tuple[np.ndarray | None, int]:
        """Return the (frame, feature) outliers, unless they are not kept, and their number."""
        grid, version, n_frames = self.grid, self.version, len(images)
        if not self.keeps_outliers:
            return None, int(np.count_nonzero(masks)) * grid.channels
        values, covered = images.reshape(n_frames, grid.height, -1), masks.view(np.uint8)
        written = np.zeros((n_frames, grid.height, -(-grid.width // pixels.RUN)), bool)
        erase = partial(pixels.erase, written=written, channels=grid.channels)
        outliers = self.recycler.zeros(values.shape, outlier_dtype(images.dtype), erase)
        lines, limits, counts = version.lines, self.limits, []

        def fixed(first: int, last: int) -> None:
            background = codes, lines, version.pixels, grid.cell, limits
            counts.append(pixels.split_rows(values, *background, covered, outliers, written, first, last))

        def moving(i: int, _: int) -> None:
            one = slice(i, i + 1)
            usual = canvas.as_seen(version.background(codes[i]), transforms[i])
            limit = canvas.as_seen(self._canvas_limits, transforms[i], cv2.INTER_NEAREST)
            usual, limit = usual.reshape(values[i].shape), limit.reshape(values[i].shape)
            background = np.ones((1, 1), np.float32), usual[None], version.pixels[:0], 1, limit
            found = covered[one], outliers[one], written[one]
            counts.append(pixels.split_rows(values[one], *background, *found, 0, grid.height))

        if self.scene.path:
            share_out(moving, n_frames, 1, outliers.size)
        else:
            share_out(fixed, grid.shape[0], _ROWS_A_TURN, outliers.size)
        return outliers.reshape(n_frames, -1), sum(counts)

    @cached_property
    def _canvas_limits(self) -> np.ndarray:
        """The `limits` for a moving camera. They are wider at edges, where a frame is sharper than the canvas."""
        grid = self.grid
        usual = self.version.background(
            (self.scene.background.mean_code @ self.translation).astype(np.float32)
        )
        edges = cv2.morphologyEx(usual, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)).reshape(usual.shape)
        return (
            self.limits.repeat(grid.cell, 0)[: grid.height].reshape(usual.shape)
            + np.float32(_SOFTNESS) * edges
        )
