"""Connected regions of a mask, as runs along rows, and what each region turns out to be."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ormf.kernels.compiling import kernel, leaf
from ormf.video.background.noise import colour, whiten
from ormf.video.grid import STEPS

SPECK, SWAY, LIGHT, GHOST, DOT, OBJECT = range(1, 7)
"""The kinds of region: too small; scenery that is displaced, relit or uncovered; a tiny object, or a larger one."""

N_OBJECTS = 256
OBJECT_FIELDS = ("top", "left", "bottom", "right", "area")
COLOUR_FIELDS = tuple(f"{half} {plane}" for half in ("upper", "lower") for plane in ("red", "green", "blue"))


def _sunflower(count: int) -> np.ndarray:
    """Return (count, 2) points that are spread evenly over the unit disc."""
    steps = np.arange(count) + 0.5
    points = np.sqrt(steps / count) * np.exp(1j * np.pi * (3 - np.sqrt(5)) * steps)
    return np.stack([points.imag, points.real], axis=1)


SWAY_OFFSETS = _sunflower(24)
SWAY_STRIDE = 4  # cells of a run that share one search
FAINT_EDGE = 12.0 * STEPS  # summed over the planes: contrast below this says little either way


class RegionThresholds(NamedTuple):
    """The thresholds that tell kinds of region apart.

    Areas are in cells. An outline scores −1 if its edges are the background's, and 1 if they are the frame's.
    """

    speck: int
    small: int
    hole: int
    dot_step: int
    """How far a dot may move from one frame to the next."""
    sway: float
    """How far wind displaces the scenery."""
    sway_match: float = 3.0
    """The Mahalanobis distance within which a colour matches that of a nearby background cell."""
    smallest_dot: int = 3
    dot_contrast: float = 12.0
    """The mean distance of a dot from the background, in noise levels."""
    ghost_outline: float = -0.2
    object_outline: float = 0.15
    same_texture: float = 0.8

    @classmethod
    def for_cells(cls, n_cells: int) -> RegionThresholds:
        return cls(
            speck=min(n_cells // 4000, 16),
            small=n_cells // 800,
            hole=n_cells // 250,
            dot_step=max(round(0.08 * n_cells**0.5), 24),
            sway=0.025 * n_cells**0.5,
        )


@kernel
def find_runs(labels: np.ndarray, inside: np.bool_) -> np.ndarray:
    """Return rows of (y, start, stop, region) for the cells that are set, or with `inside` false for the others.

    Set cells join at corners and the others do not. Regions are numbered from 0 in order of appearance.
    """
    height, width = labels.shape
    changes = np.zeros(height, np.int32)
    for y in range(height):
        left, right, count = labels[y], labels[y, 1:], np.int32(0)
        for x in range(width - 1):
            count = np.int32(count + ((left[x] != 0) != (right[x] != 0)))
        changes[y] = count
    most = changes.sum() // 2 + height
    runs, parent = np.empty((most, 4), np.int32), np.arange(most)
    n_runs = above = 0
    reach = 1 if inside else 0
    for y in range(height):
        row, first, start = labels[y], n_runs, 0
        for piece in range(changes[y] + 1):
            is_set, stop = row[start] != 0, width if piece == changes[y] else start + 1
            while stop < width and (row[np.uint64(stop)] != 0) == is_set:
                stop += 1
            if is_set == inside:
                runs[n_runs, 0], runs[n_runs, 1], runs[n_runs, 2] = y, start, stop
                while above < first and runs[above, 2] + reach <= start:
                    above += 1
                for other in range(above, first):
                    if runs[other, 1] >= stop + reach:
                        break
                    a, b = _root(parent, other), _root(parent, n_runs)
                    parent[max(a, b)] = min(a, b)
                n_runs += 1
            start = stop
        above = first
    n_regions = 0
    for i in range(n_runs):
        runs[i, 3] = n_regions if parent[i] == i else runs[parent[i], 3]
        n_regions += parent[i] == i
    return runs[:n_runs]


@leaf
def _root(parent: np.ndarray, run: int) -> int:
    while parent[run] != run:
        parent[run] = parent[parent[run]]
        run = parent[run]
    return run


@kernel
def boxes_of(runs: np.ndarray) -> np.ndarray:
    """Return the `OBJECT_FIELDS` of each region, as (region, field)."""
    boxes, n_regions = np.zeros((len(runs), 5), np.int32), 0
    for i in range(len(runs)):
        y, start, stop, region = runs[i, 0], runs[i, 1], runs[i, 2], runs[i, 3]
        if region == n_regions:
            boxes[region, 0], boxes[region, 1] = y, start
            n_regions += 1
        boxes[region, 1], boxes[region, 2] = min(boxes[region, 1], start), y + 1
        boxes[region, 3] = max(boxes[region, 3], stop)
        boxes[region, 4] += stop - start
    return boxes[:n_regions]


@leaf
def _paint(labels: np.ndarray, run: np.ndarray, value: int) -> None:
    cells = labels[run[0], run[1] : run[2]]
    for x in range(len(cells)):
        cells[x] = value


@kernel
def fill_holes(labels: np.ndarray, largest: int) -> None:
    """Set the holes in a (y, x) mask that have up to `largest` cells."""
    height, width = labels.shape
    runs = find_runs(labels, np.bool_(False))
    boxes = boxes_of(runs)
    for i in range(len(runs)):
        box = boxes[runs[i, 3]]
        if box[4] <= largest and box[0] > 0 and box[1] > 0 and box[2] < height and box[3] < width:
            _paint(labels, runs[i], 1)


@leaf
def _vote(observed: np.ndarray, expected: np.ndarray, outer: int, rim: int, inner: int) -> float:
    """Return up to 1 if the edge between two cells is the frame's, and down to −1 if it is the background's.

    Blur spreads an edge over a few cells, so the one further in counts too.
    """
    seen_rim = seen_inner = usual_rim = usual_inner = 0
    for plane in range(3):
        seen_rim += abs(observed[plane, rim] - observed[plane, outer])
        seen_inner += abs(observed[plane, inner] - observed[plane, outer])
        usual_rim += abs(expected[plane, rim] - expected[plane, outer])
        usual_inner += abs(expected[plane, inner] - expected[plane, outer])
    new, old = max(seen_rim, seen_inner), max(usual_rim, usual_inner)
    return (new - old) / (new + old + FAINT_EDGE)


@kernel
def measure(
    picture: np.ndarray, background: np.ndarray, labels: np.ndarray, runs: np.ndarray, n_regions: int
) -> np.ndarray:
    """Return (region, 2): the score of its outline, and the correlation of its texture with the background's."""
    height, width = labels.shape
    observed, expected = picture.reshape(3, -1), background.reshape(3, -1)
    sums = np.zeros((n_regions, 5))
    for i in range(len(runs)):
        y, start, stop, region = runs[i, 0], runs[i, 1], runs[i, 2], runs[i, 3]
        row, votes, count = y * width, 0.0, 0
        if 2 <= start < width - 1:
            votes, count = (
                votes + _vote(observed, expected, row + start - 2, row + start, row + start + 1),
                count + 1,
            )
        if 2 <= stop < width - 1:
            votes, count = (
                votes + _vote(observed, expected, row + stop + 1, row + stop - 1, row + stop - 2),
                count + 1,
            )
        for way in (-1, 1):
            if 0 <= y + 2 * way < height and 0 <= y - way < height:
                beyond = labels[y + way, start:stop]
                for x in range(len(beyond)):
                    if not beyond[x]:
                        rim = row + start + x
                        votes += _vote(observed, expected, rim + 2 * way * width, rim, rim - way * width)
                        count += 1
        shared = new = old = np.float32(0)
        green, usual_green = picture[1, y, start:stop], background[1, y, start:stop]
        further, usual_further = green[2:], usual_green[2:]
        for x in range(len(further)):
            g = np.float32(further[x]) - np.float32(green[x])
            h = np.float32(usual_further[x]) - np.float32(usual_green[x])
            # Roots, so that one long edge does not outvote the rest.
            shared += np.sqrt(abs(g * h)) * np.sign(g * h)
            new, old = new + abs(g), old + abs(h)
        total = sums[region]
        total[0], total[1] = total[0] + votes, total[1] + count
        total[2], total[3], total[4] = total[2] + shared, total[3] + new, total[4] + old
    scores = np.empty((n_regions, 2))
    for region in range(n_regions):
        scores[region, 0] = sums[region, 0] / max(sums[region, 1], 1.0)
        scores[region, 1] = sums[region, 2] / (np.sqrt(sums[region, 3] * sums[region, 4]) + FAINT_EDGE)
    return scores


@leaf
def _distance(
    picture: np.ndarray, background: np.ndarray, whitening: np.ndarray, cell: int, other: int
) -> float:
    """Return the Mahalanobis distance of the picture's `cell` from the background's `other`. Arrays are flat."""
    (p0, p1, p2), (b0, b1, b2) = colour(picture, cell), colour(background, other)
    z0, z1, z2 = whiten(whitening, other, p0 - b0, p1 - b1, p2 - b2)
    return float(np.sqrt(z0 * z0 + z1 * z1 + z2 * z2))


@kernel
def _displaced_areas(
    picture: np.ndarray,
    background: np.ndarray,
    whitening: np.ndarray,
    is_restless: np.ndarray,
    thresholds: RegionThresholds,
    runs: np.ndarray,
    n_regions: int,
) -> np.ndarray:
    """Count each region's restless cells whose colour the background has nearby, as when a branch sways."""
    (height, width), areas = is_restless.shape, np.zeros(n_regions)
    observed, expected, whitening = (
        picture.reshape(3, -1),
        background.reshape(3, -1),
        whitening.reshape(8, -1),
    )
    offsets = np.rint(SWAY_OFFSETS * thresholds.sway).astype(np.int64)
    for i in range(len(runs)):
        y, start, stop, region = runs[i, 0], runs[i, 1], runs[i, 2], runs[i, 3]
        for first in range(start, stop, SWAY_STRIDE):
            count = min(SWAY_STRIDE, stop - first)
            x = first + count // 2
            for k in range(len(offsets) if is_restless[y, x] else 0):
                v, u = min(max(y + offsets[k, 0], 0), height - 1), min(max(x + offsets[k, 1], 0), width - 1)
                if (
                    _distance(observed, expected, whitening, y * width + x, v * width + u)
                    < thresholds.sway_match
                ):
                    areas[region] += count
                    break
    return areas


@kernel
def classify(
    picture: np.ndarray,
    background: np.ndarray,
    whitening: np.ndarray,
    is_restless: np.ndarray,
    thresholds: RegionThresholds,
    labels: np.ndarray,
) -> None:
    """Replace each region of the (y, x) `labels` with its kind."""
    runs = find_runs(labels, np.bool_(True))
    boxes = boxes_of(runs)
    scores = measure(picture, background, labels, runs, len(boxes))
    displaced = _displaced_areas(picture, background, whitening, is_restless, thresholds, runs, len(boxes))
    contrast, flat = (
        np.zeros(len(boxes)),
        (picture.reshape(3, -1), background.reshape(3, -1), whitening.reshape(8, -1)),
    )
    for i in range(len(runs)):
        y, start, stop, region = runs[i, 0], runs[i, 1], runs[i, 2], runs[i, 3]
        if (
            boxes[region, 4] < thresholds.small + thresholds.dot_step
        ):  # the middle of a run speaks for the run
            middle = y * labels.shape[1] + (start + stop) // 2
            contrast[region] += (stop - start) * _distance(*flat, middle, middle)
    for i in range(len(runs)):
        region = runs[i, 3]
        area, outline, texture = boxes[region, 4], scores[region, 0], scores[region, 1]
        is_dot = area >= thresholds.smallest_dot and contrast[region] >= thresholds.dot_contrast * area
        if is_dot and outline >= thresholds.object_outline:
            kind = DOT
        elif area < thresholds.speck:
            kind = SPECK
        elif outline < thresholds.ghost_outline:
            kind = GHOST
        elif 2 * displaced[region] > area:
            kind = SWAY
        elif texture > thresholds.same_texture and area >= thresholds.small:
            kind = LIGHT
        else:
            kind = OBJECT
        _paint(labels, runs[i], kind)


@leaf
def _has_object_near(kinds: np.ndarray, box: np.ndarray, dot_step: int) -> bool:
    for y in range(max(box[0] - dot_step, 0), min(box[2] + dot_step, len(kinds))):
        for kind in kinds[y, max(box[1] - dot_step, 0) : box[3] + dot_step]:
            if kind >= DOT:
                return True
    return False


@kernel
def keep_objects(kinds: np.ndarray, now: int, thresholds: RegionThresholds, mask: np.ndarray) -> None:
    """Fill in the (y, x) mask of frame `now`, from the kinds of (frame, y, x).

    It has the regions that are large, or in both frames beside it, and the dots near an object in one of those.
    """
    cells, kind = mask.reshape(-1), kinds[now].reshape(-1)
    for j in range(len(cells)):
        cells[j] = kind[j] >= DOT
    runs = find_runs(mask, np.bool_(True))
    boxes = boxes_of(runs)
    beside = kinds[max(now - 1, 0)], kinds[min(now + 1, len(kinds) - 1)]
    overlaps, is_kept = np.zeros((len(boxes), 2), np.bool_), np.zeros(len(boxes), np.bool_)
    for r in range(len(runs)):
        y, start, stop, region = runs[r, 0], runs[r, 1], runs[r, 2], runs[r, 3]
        own, box = kinds[now, y, start], boxes[region]
        is_kept[region] |= box[4] >= thresholds.small
        for side in range(0 if is_kept[region] else 2):
            for x in range(start, stop):
                overlaps[region, side] |= beside[side][y, x] >= DOT
            is_kept[region] |= (
                own == DOT and y == box[0] and _has_object_near(beside[side], box, thresholds.dot_step)
            )
    for r in range(len(runs)):
        region = runs[r, 3]
        if not (is_kept[region] or (overlaps[region, 0] and overlaps[region, 1])):
            _paint(mask, runs[r], 0)


@kernel
def list_objects(
    mask: np.ndarray,
    image: np.ndarray,
    cell: int,
    gain: float,
    bias: float,
    objects: np.ndarray,
    colours: np.ndarray,
) -> None:
    """Fill in `OBJECT_FIELDS`, in cells, and `COLOUR_FIELDS`, in grey levels, for the largest regions of a mask.

    `image` is the (y, x, channel) frame, of which one pixel stands for each cell. The results are zero on entry.
    """
    runs = find_runs(mask, np.bool_(True))
    boxes = boxes_of(runs)
    sums = np.zeros((len(boxes), 2, 4))
    for i in range(len(runs)):
        y, start, stop, region = runs[i, 0], runs[i, 1], runs[i, 2], runs[i, 3]
        # The middle row of a box belongs to both halves.
        twice, middle = 2 * y + 1, boxes[region, 0] + boxes[region, 2]
        for half in range(twice > middle, 1 + (twice >= middle)):
            sums[region, half, 3] += stop - start
            for plane in range(3):
                values, total = image[y * cell, :, plane if plane < image.shape[2] else 0], np.float32(0)
                for x in range(start, stop):
                    value = np.float32(values[np.uint64(x * cell)])
                    total += value if abs(value) < np.inf else np.float32(bias / gain)
                sums[region, half, plane] += total
    for place in range(min(len(boxes), len(objects))):
        largest = np.argmax(boxes[:, 4])
        for field in range(len(OBJECT_FIELDS)):
            objects[place, field] = boxes[largest, field]
        for half, plane in np.ndindex(2, 3):
            mean = sums[largest, half, plane] / sums[largest, half, 3]
            colours[place, 3 * half + plane] = min(max(np.rint((mean * gain - bias) / STEPS), 0), 255)
        boxes[largest, 4] = 0
