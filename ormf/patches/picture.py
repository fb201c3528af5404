"""A whole image, measured, sampled and restored a tile at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from ormf.kernels.rounds import on_threads
from ormf.patches import noise as measures
from ormf.patches.holes import fill_smoothly
from ormf.patches.prediction import FAINT, Predictor, stride
from ormf.patches.restoration import cosine_dictionary, margin, restore

Box = tuple[slice, slice]

CROP = 64
"""The side of the crops that stand for the whole image while it is measured and learned from."""
N_CROPS = 48
_COUNTING_TILE = 256


def tiles(shape: Sequence[int], side: int) -> list[Box]:
    """Nearly equal boxes that cover an image, none longer than `side`."""
    spans = []
    for length in shape[:2]:
        count = math.ceil(length / side)
        spans.append([slice(length * i // count, length * (i + 1) // count) for i in range(count)])
    return list(itertools.product(*spans))


class Picture:
    """A (y, x, channel) image of unsigned integers. Its pixels under `holes` are overwritten."""

    def __init__(self, image: np.ndarray, holes: np.ndarray | None, patch_size: int, seed: int = 0) -> None:
        self.image, self.patch_size, self.seed = image, patch_size, seed
        if holes is not None:
            fill_smoothly(image, holes)
        self._holes = np.broadcast_to(False, image.shape[:2]) if holes is None else holes
        boxes = tiles(image.shape, CROP)
        self._crops = [
            boxes[i] for i in np.sort(np.random.default_rng(seed).permutation(len(boxes))[:N_CROPS])
        ]

    def _cut(self, box: Box) -> tuple[np.ndarray, np.ndarray]:
        return self.image[box].astype(np.float32), self._holes[box][..., None]

    @cached_property
    def noise(self) -> measures.Noise:
        crops = [self._cut(box)[0] for box in self._crops]
        scale = measures.measure_scale(crops, float(self.image.min()), float(self.image.max()))

        def count(box: Box) -> np.ndarray:
            values, holes = self._cut(box)
            return measures.count_isolated(values, ~holes, scale)

        # Every pixel is counted, because the crops would miss rare impulses such as hot pixels.
        counts = np.sum(list(on_threads(count, tiles(self.image.shape, _COUNTING_TILE))), axis=0)
        return measures.with_genuine_extremes(measures.with_rates(scale, counts, self.image.shape[2]), crops)

    @cached_property
    def _screened(self) -> list[np.ndarray]:
        """The crops, in levels, less the impulses that show without a learned dictionary."""
        noise, cosines = self.noise, Predictor(cosine_dictionary(self.patch_size, self.image.shape[2]))
        pieces = on_threads(lambda box: restore(*self._cut(box), noise, cosines, passes=1), self._crops)
        return [piece.values / noise.level for piece in pieces]

    def patches(self, start: int, stop: int) -> np.ndarray:
        """Samples `start:stop` of an endless series of screened patches, centred and scaled, as rows."""
        crops, size = self._screened, self.patch_size
        bits = np.random.PCG64(self.seed)
        draws = np.random.Generator(bits.advance(3 * start)).random((stop - start, 3))
        patches = np.empty((stop - start, size, size, self.image.shape[2]), np.float32)
        for patch, (which, down, across) in zip(patches, draws.tolist(), strict=True):
            crop = crops[int(which * len(crops))]
            y, x = int(down * (crop.shape[0] - size + 1)), int(across * (crop.shape[1] - size + 1))
            patch[:] = crop[y : y + size, x : x + size]
        rows = (patches - patches.mean(axis=(1, 2), keepdims=True)).reshape(-1, math.prod(patches.shape[1:]))
        return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + FAINT * math.sqrt(rows.shape[1]))

    def restored(
        self,
        dictionary: np.ndarray,
        tile_side: int,
        rebuild: bool = False,
        report: Callable[[int, int], None] | None = None,
    ) -> np.ndarray:
        """The image without its impulses and holes, or with `rebuild`, every pixel as the dictionary has it.

        Tiles overlap by all that has a bearing on a pixel, so `tile_side` changes only the rounding.
        `report` is told how many tiles are done, and of how many.
        """
        noise, predictor, result = self.noise, Predictor(dictionary), np.empty_like(self.image)
        reach, step = margin(predictor.size), stride(predictor.size, self.image.shape[2])

        def restore_tile(box: Box) -> None:
            if not (rebuild or noise.rate or self._holes[box].any()):
                result[box] = self.image[box]
                return
            # Each tile starts on the grid of patches that the whole image has.
            top, left = (max(span.start - reach, 0) // step * step for span in box)
            wider = slice(top, box[0].stop + reach + step), slice(left, box[1].stop + reach + step)
            piece = restore(*self._cut(wider), noise, predictor)
            values = piece.approximation if rebuild else piece.values
            inner = values[box[0].start - top : box[0].stop - top, box[1].start - left : box[1].stop - left]
            result[box] = np.clip(np.rint(inner), noise.low, noise.high)

        boxes = tiles(self.image.shape, tile_side)
        for done, _ in enumerate(on_threads(restore_tile, boxes), 1):
            if report:
                report(done, len(boxes))
        return result
