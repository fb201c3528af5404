"""Frames against the background: their codes, and the kind of region that each cell lies in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from threading import get_ident

import numpy as np

from ormf.kernels.compiling import kernel
from ormf.kernels.threads import share_out, thread_count
from ormf.recycling import Recycler
from ormf.video.background import views
from ormf.video.background.model import Background
from ormf.video.masks import labelling, regions

GROUP = 9
"""Frames that share one reading of the atoms. One more than a power of two, which leaves room for the halo."""


@dataclass(frozen=True)
class Comparison:
    codes: np.ndarray
    kinds: np.ndarray
    """For each frame and cell, zero or the kind of region that it lies in."""
    scores: np.ndarray
    """Each frame's root mean square residual, in noise levels."""


@kernel
def _label(
    pictures: np.ndarray,
    backgrounds: np.ndarray,
    white: np.ndarray,
    rules: labelling.Rules,
    limits: regions.Limits,
    scratch: np.ndarray,
    kinds: np.ndarray,
    scores: np.ndarray,
) -> None:
    """One call for many frames, since each return to Python waits for the GIL."""
    evidence, bonds = scratch[0], scratch[1:]
    for i in range(len(pictures)):
        scores[i] = labelling.weigh(pictures[i], backgrounds[i], white, rules, bonds, evidence)
        labelling.bind(pictures[i], backgrounds[i], rules, bonds)
        labelling.settle(evidence, bonds, rules, kinds[i])
        regions.fill_holes(kinds[i], limits.hole)
        regions.classify(pictures[i], backgrounds[i], white, limits, kinds[i])


def compare(
    background: Background,
    frames: np.ndarray | Sequence[np.ndarray],
    transforms: np.ndarray | None = None,
    recycler: Recycler | None = None,
) -> Comparison:
    """Code and label frames, given as rows or as working pictures. `transforms` move them onto the canvas."""
    grid, n_frames = background.grid, len(frames)
    codes, scores = np.empty((n_frames, len(background.usual)), np.float32), np.empty(n_frames, np.float32)
    empty = (recycler or Recycler()).empty
    kinds = empty((n_frames, *grid.shape), np.uint8, "kinds")
    white, _ = background.white, background.regression  # worked out once, not on each thread
    rules = (
        labelling.GREY_RULES if background.is_grey else labelling.RULES,
        regions.Limits.for_cells(grid.n_cells),
    )
    group = min(GROUP, -(-n_frames // thread_count()))

    def work(first: int, last: int) -> None:
        here, thread = slice(first, last), get_ident()
        buffers = empty((2, group, 3, *grid.shape), np.int16, ("pictures", thread))
        scratch = empty((4, *grid.shape), np.float32, ("scratch", thread))
        pictures, backgrounds = buffers[:, : last - first]
        for i, picture in enumerate(pictures, first):
            if frames[i].ndim > 1:
                picture[:] = frames[i]
            else:
                grid.picture(frames[i], picture)
            if transforms is not None:
                views.stabilise(picture, transforms[i])
        codes[here] = background.code(pictures)
        background.render(codes[here], pictures, backgrounds)
        _label(pictures, backgrounds, white, *rules, scratch, kinds[here], scores[here])

    share_out(work, n_frames, group, n_frames * 3 * grid.n_cells)
    return Comparison(codes, kinds, scores)
