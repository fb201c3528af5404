"""Frames against the background: their codes, and the kind of region that each cell lies in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ormf.kernels.compiling import kernel
from ormf.kernels.threads import share_out, thread_count
from ormf.recycling import Recycler
from ormf.video import strips
from ormf.video.background import canvas, fitting
from ormf.video.background.model import Background
from ormf.video.masks import random_field, regions, windows

GROUP = 18
"""Frames that share one reading of the atoms. Sixteen, and their halo."""
SCRATCH_PLANES = 15
"""The float32 planes of a thread: four for the random field, eight of noise, and three that hold two pictures."""
_OUTSIDE = np.float32(4)


@dataclass(frozen=True)
class Comparison:
    """What some frames hold that a background does not."""

    codes: np.ndarray
    kinds: np.ndarray
    """For each frame and cell, zero or the kind of region that it lies in."""
    scores: np.ndarray
    """Each frame's root mean square residual, in noise levels."""


@kernel
def _label(
    pictures: np.ndarray,
    codes: np.ndarray,
    atoms: np.ndarray,
    bias: float,
    ceiling: float,
    whitening: np.ndarray,
    is_restless: np.ndarray,
    parameters: random_field.FieldParameters,
    thresholds: regions.RegionThresholds,
    scratch: np.ndarray,
    kinds: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Fill in the `kinds` and `scores` of many pictures in one call, since each return to Python waits for the GIL."""
    found = windows.screen(pictures, codes, atoms, bias, ceiling, whitening, parameters, kinds)
    _, height, width = kinds.shape
    floats, shorts = scratch[:12].reshape(-1), scratch[12:].reshape(-1).view(np.int16)
    for i in range(len(pictures)):
        scores[i], boxes = found[i], windows.find_windows(kinds[i])
        kinds[i].fill(0)
        for top, left, bottom, right in boxes:
            box, shape = (top, left, bottom, right), (bottom - top, right - left)
            size = shape[0] * shape[1]
            noise = (
                whitening if shape == (height, width) else windows.cut_out(whitening, box, floats[4 * size :])
            )
            picture = windows.cut_out(pictures[i], box, shorts)
            background, planes = shorts[3 * size : 6 * size].reshape(3, *shape), floats[: 4 * size]
            evidence, boundary_costs = planes[:size].reshape(shape), planes[size:].reshape(3, *shape)
            fitting.render(codes[i], atoms, bias, ceiling, (top, left), picture, background)
            random_field.fill_evidence(picture, background, noise, parameters, boundary_costs, evidence)
            # Beyond the window is background, which pulls on its rim with all of its bonds.
            for x in range(shape[1]):
                evidence[0, x] -= _OUTSIDE * (top > 0)
                evidence[-1, x] -= _OUTSIDE * (bottom < height)
            for y in range(shape[0]):
                evidence[y, 0] -= _OUTSIDE * (left > 0)
                evidence[y, -1] -= _OUTSIDE * (right < width)
            labels = np.empty(shape, np.uint8)
            random_field.fill_boundary_costs(picture, background, parameters, boundary_costs)
            random_field.solve_field(evidence, boundary_costs, parameters, labels)
            regions.fill_holes(labels, thresholds.hole)
            regions.classify(
                picture, background, noise, is_restless[top:bottom, left:right], thresholds, labels
            )
            for y in range(shape[0]):
                strips.copy(labels[y], kinds[i, top + y, left:], shape[1])


def compare(
    background: Background,
    frames: np.ndarray | Sequence[np.ndarray],
    transforms: np.ndarray | None = None,
    recycler: Recycler | None = None,
) -> Comparison:
    """Code and label frames, given as rows or as working pictures. `transforms` move them onto the canvas."""
    grid, n_frames = background.grid, len(frames)
    codes, scores = (
        np.empty((n_frames, len(background.mean_code)), np.float32),
        np.empty(n_frames, np.float32),
    )
    empty = (recycler or Recycler()).empty
    kinds = empty((n_frames, *grid.shape), np.uint8, "kinds")
    noise, _ = (
        (background.whitening, background.is_restless),
        background.regression,
    )  # worked out once, not on each thread
    parameters = random_field.PARAMETERS, regions.RegionThresholds.for_cells(grid.n_cells)
    if background.is_grey:  # a distance then has one dimension, and not three
        parameters = (
            random_field.GREY_PARAMETERS,
            parameters[1]._replace(sway_match=parameters[1].sway_match / 3**0.5),
        )
    group = -(-n_frames // max(thread_count(), -(-n_frames // GROUP)))

    def work(first: int, last: int) -> None:
        here = slice(first, last)
        pictures = empty((group, 3, *grid.shape), np.int16, "pictures")[: last - first]
        scratch = empty((SCRATCH_PLANES, grid.n_cells), np.float32, "scratch")
        for i, picture in enumerate(pictures, first):
            if frames[i].ndim > 1:
                picture[:] = frames[i]
            else:
                grid.picture(frames[i], picture)
            if transforms is not None:
                canvas.stabilise(picture, transforms[i])
        codes[here] = background.code(pictures)
        model = strips.padded(codes[here]), background.atoms, grid.bias, grid.ceiling, *noise
        _label(pictures, *model, *parameters, scratch, kinds[here], scores[here])

    share_out(work, n_frames, group, n_frames * 3 * grid.n_cells)
    return Comparison(codes, kinds, scores)
