"""The video kernels in plain array code: the definitions that the compiled ones are held to.

A picture is (3, y, x) in working values, and `whitening` is what `noise.whitening_planes` returns.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from ormf.video.background import fitting, noise, update
from ormf.video.grid import GAP
from ormf.video.masks import regions
from ormf.video.masks.pixels import RIM_SHARE
from ormf.video.masks.random_field import DARK, FieldParameters
from ormf.video.masks.regions import RegionThresholds

_CORNERS = np.ones((3, 3), bool)


def shrink(images: np.ndarray, cell: int, gain: float, bias: float = 0.0) -> np.ndarray:
    """(frame, y, x, channel) as (frame, 3, y, x): the mean of each cell, times `gain`, less `bias`."""
    n_frames, height, width, channels = images.shape
    planes = images[..., [plane if plane < channels else 0 for plane in range(3)]].astype(np.float64)
    planes = np.pad(planes, [(0, 0), (0, -height % cell), (0, -width % cell), (0, 0)], "edge")
    means = planes.reshape(n_frames, -1, cell, planes.shape[2] // cell, cell, 3).mean(axis=(2, 4))
    return means.transpose(0, 3, 1, 2) * gain - bias


def fit_code(values: np.ndarray, atoms: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """The code of `values` (3, probe) on `atoms` (atom, 3, probe), both in noise levels."""
    stiffness = fitting.PRIOR_WEIGHT

    def squares(code: np.ndarray) -> np.ndarray:
        return np.nan_to_num(np.mean((values - np.tensordot(code, atoms, 1)) ** 2, axis=0), nan=np.inf)

    def reweight(code: np.ndarray, thresholds: np.ndarray) -> tuple[np.ndarray, float]:
        for threshold in thresholds:
            weights = np.maximum(1 - squares(code) / threshold**2, 0) ** 2
            gram = np.einsum("apj,bpj,j->ab", atoms, atoms, weights)
            gradient = np.einsum(
                "apj,pj,j->a", atoms, np.nan_to_num(values - np.tensordot(code, atoms, 1)), weights
            )
            damping = np.diag(stiffness + 1e-5 * np.diag(gram))
            code = code + np.linalg.solve(gram + damping, gradient + stiffness * (usual - code))
        return code, weights[~np.isnan(values[0])].mean()

    best, agreement = reweight(usual, fitting.NARROW)
    if agreement >= fitting.GOOD_FIT:
        return best
    other, other_agreement = reweight(usual, fitting.WIDE)
    prior_cost = np.sum((stiffness * (other - usual) ** 2)[1:])
    return (
        other
        if other_agreement > agreement + fitting.WIDE_MARGIN and prior_cost < fitting.MAX_PRIOR_COST
        else best
    )


def render(codes: np.ndarray, atoms: np.ndarray, bias: float, ceiling: float) -> np.ndarray:
    return np.clip(np.tensordot(codes, atoms, 1) - bias, GAP + 1, ceiling)


def residual_sums(pictures, excluded, bias, atoms, inverse_noise, codes, clips, factors):
    """(factor, 3, cell): sums of the weighted residuals, and last of the weights."""
    residuals = pictures + np.float64(bias) - (codes @ atoms).reshape(pictures.shape)
    sizes = np.abs(residuals) * inverse_noise / clips[:, None, None]
    weights = (
        np.clip(update.TAIL - sizes, 0, 1) / np.maximum(sizes, 1) * ~(excluded[:, None] | (pictures == GAP))
    )
    return np.r_[
        np.tensordot(factors[:, :-1].T, weights * residuals, 1), np.tensordot(factors[:, -1:].T, weights, 1)
    ]


def whiten(colours: np.ndarray, whitening: np.ndarray) -> np.ndarray:
    first = colours[0] * whitening[0]
    second = (colours[1] - whitening[1] * first) * whitening[2]
    return np.stack(
        [first, second, (colours[2] - whitening[3] * first - whitening[4] * second) * whitening[5]]
    )


def patch_means(picture: np.ndarray, background: np.ndarray) -> np.ndarray:
    residual = (picture.astype(np.float64) - background).mean(axis=0)
    return ndimage.uniform_filter(residual, 2 * noise.PATCH_REACH + 1, mode="constant")


def products(
    picture: np.ndarray, background: np.ndarray, excluded: np.ndarray, whitening: np.ndarray, freedom: float
) -> np.ndarray:
    """(8, y, x): where a cell is shown, its capped `noise.PAIRS`, its patch², and the freedom."""
    residual = picture.astype(np.float64) - background
    residual *= noise.CAP / np.maximum(np.linalg.norm(whiten(residual, whitening), axis=0), noise.CAP)
    patch = np.minimum(np.abs(patch_means(picture, background)), noise.CAP / whitening[7])
    pairs = [residual[a] * residual[b] for a, b in noise.PAIRS]
    return np.stack([*pairs, patch**2, np.full(patch.shape, freedom)]) * ~excluded


def fill_evidence(
    picture: np.ndarray, background: np.ndarray, whitening: np.ndarray, parameters: FieldParameters
) -> np.ndarray:
    """The evidence that each cell is foreground."""
    picture, background = picture.astype(np.float64), background.astype(np.float64)
    z, y = whiten(picture - background, whitening), whiten(background, whitening)
    distance = np.linalg.norm(z, axis=0)
    in_patch = np.maximum(
        parameters.threshold * parameters.high_noise * whitening[6], parameters.threshold_in_patch
    )
    patch = np.abs(patch_means(picture, background)) * whitening[7]
    changed = np.maximum(
        distance - parameters.threshold, np.minimum(patch - parameters.patch_threshold, distance - in_patch)
    )

    light = (z * y).sum(axis=0) / ((y * y).sum(axis=0) + 1e-3)
    hue = np.linalg.norm(z - light * y, axis=0) / np.hypot(
        1, parameters.tint * light * np.linalg.norm(background, axis=0)
    )
    brightness = np.abs(background.sum(axis=0)) + DARK
    gains = np.pad((picture.sum(axis=0) + DARK) / brightness, [(1, 1), (0, 0)], "edge")
    roughness = np.abs(gains[2:] - gains[:-2])
    roughness[:, 1:-1] += np.abs(gains[1:-1, 2:] - gains[1:-1, :-2])
    not_light = np.maximum.reduce(
        [
            (np.maximum(-light, parameters.brightening_weight * light) - parameters.shadow_depth)
            * parameters.shadow_slope,
            (hue - parameters.hue_threshold) * parameters.slope,
            (roughness * brightness / 3 * whitening[6] - parameters.texture_threshold)
            * parameters.texture_slope,
        ]
    )
    return np.clip(
        np.minimum(changed * parameters.slope, not_light), -parameters.max_against, parameters.max_evidence
    )


def fill_boundary_costs(
    picture: np.ndarray, background: np.ndarray, parameters: FieldParameters
) -> np.ndarray:
    """(3, y, x): the cost of a boundary between a cell and those below it: left, middle and right."""
    boundary_costs = np.zeros(picture.shape)
    for way in range(3):
        seen, usual = (
            np.roll(p, (-1, 1 - way), (1, 2)) - p.astype(np.float64) for p in (picture, background)
        )
        edge = np.minimum(np.abs(seen).sum(axis=0), np.abs(seen - usual).sum(axis=0))
        boundary_costs[way] = parameters.boundary_cost / (1 + (edge / parameters.edge) ** 2)
    boundary_costs[:, -1] = boundary_costs[0, :, 0] = boundary_costs[2, :, -1] = 0
    return boundary_costs


def solve_field(evidence: np.ndarray, boundary_costs: np.ndarray, parameters: FieldParameters) -> np.ndarray:
    """Each cell's belief, positive for foreground, after messages have gone down the picture and back up."""
    belief, sent = evidence.astype(np.float64), np.zeros(boundary_costs.shape)
    for y in range(len(belief) - 1):
        sent[:, y] = np.clip(parameters.damping * belief[y], -boundary_costs[:, y], boundary_costs[:, y])
        belief[y + 1] += sum(np.roll(sent[way, y], way - 1) for way in range(3))
    for y in reversed(range(len(belief) - 1)):
        below = np.stack([np.roll(belief[y + 1], 1 - way) for way in range(3)])
        belief[y] += np.clip(
            parameters.damping * below - sent[:, y], -boundary_costs[:, y], boundary_costs[:, y]
        ).sum(axis=0)
    return belief


def fill_holes(mask: np.ndarray, largest: int) -> np.ndarray:
    holes, _ = ndimage.label(ndimage.binary_fill_holes(mask) & ~mask)
    return mask | ((holes > 0) & (np.bincount(holes.ravel())[holes] <= largest))


def measure(picture: np.ndarray, background: np.ndarray, region: np.ndarray) -> tuple[float, float]:
    """A region's outline score, and the correlation of its texture with the background's."""
    both, votes = np.stack([picture, background]).astype(np.float64), []
    for axis, way in ((0, -1), (0, 1), (1, -1), (1, 1)):
        place, size = np.indices(region.shape)[axis], region.shape[axis]
        fits = (np.minimum(place + 2 * way, place - way) >= 0) & (
            np.maximum(place + 2 * way, place - way) < size
        )
        outer, inner = np.roll(both, -2 * way, axis + 2), np.roll(both, way, axis + 2)
        new, old = np.maximum(np.abs(both - outer).sum(axis=1), np.abs(inner - outer).sum(axis=1))
        votes += list(
            ((new - old) / (new + old + regions.FAINT_EDGE))[region & fits & ~np.roll(region, -way, axis)]
        )
    g, h = (both[:, 1, :, 2:] - both[:, 1, :, :-2])[:, region[:, 2:] & region[:, 1:-1] & region[:, :-2]]
    shared = np.sum(np.sqrt(np.abs(g * h)) * np.sign(g * h))
    return sum(votes) / max(len(votes), 1), shared / (
        np.sqrt(np.abs(g).sum() * np.abs(h).sum()) + regions.FAINT_EDGE
    )


def _middles(region: np.ndarray, longest: int = 2**16) -> Iterator[tuple[int, int, int]]:
    """The y, middle x and length of each run, or of each piece of a longer one."""
    for rows, columns in ndimage.find_objects(ndimage.label(region, [[0, 0, 0], [1, 1, 1], [0, 0, 0]])[0]):
        for first in range(columns.start, columns.stop, longest):
            length = min(longest, columns.stop - first)
            yield rows.start, first + length // 2, length


def _is_nearby(colour, background, whitening, limits, y, x):
    """Whether a colour is usual for one of the cells around (y, x)."""
    offsets = np.rint(regions.SWAY_OFFSETS * limits.sway).astype(int)
    v, u = np.clip(np.array([y, x]) + offsets, 0, np.array(background.shape[1:]) - 1).T
    distances = np.linalg.norm(
        whiten(colour[:, None] - 1.0 * background[:, v, u], whitening[:, v, u]), axis=0
    )
    return distances.min() < limits.sway_match


def classify(
    picture: np.ndarray,
    background: np.ndarray,
    whitening: np.ndarray,
    is_restless: np.ndarray,
    limits: RegionThresholds,
    mask: np.ndarray,
) -> np.ndarray:
    """The kind of region that each cell of the mask lies in."""
    labels, n_regions = ndimage.label(mask, _CORNERS)
    kinds, distances = (
        np.zeros(mask.shape, np.uint8),
        np.linalg.norm(whiten(picture - 1.0 * background, whitening), axis=0),
    )
    for region in (labels == label for label in range(1, n_regions + 1)):
        (outline, texture), area = measure(picture, background, region), region.sum()
        contrast = sum(length * distances[y, x] for y, x, length in _middles(region)) / area
        is_dot = (
            limits.smallest_dot <= area < limits.small + limits.dot_step and contrast >= limits.dot_contrast
        )
        displaced = sum(
            length * (is_restless[y, x] and _is_nearby(picture[:, y, x], background, whitening, limits, y, x))
            for y, x, length in _middles(region, regions.SWAY_STRIDE)
        )
        tests = {
            regions.DOT: is_dot and outline >= limits.object_outline,
            regions.SPECK: area < limits.speck,
            regions.GHOST: outline < limits.ghost_outline,
            regions.SWAY: displaced > area / 2,
            regions.LIGHT: texture > limits.same_texture and area >= limits.small,
        }
        kinds[region] = next((kind for kind, holds in tests.items() if holds), regions.OBJECT)
    return kinds


def keep_objects(kinds: np.ndarray, now: int, limits: RegionThresholds) -> np.ndarray:
    """The mask of one frame: regions that are large and clear, in both frames beside it, or dots near one there."""
    beside = kinds[[max(now - 1, 0), min(now + 1, len(kinds) - 1)]]
    labels, _ = ndimage.label(kinds[now] >= regions.DOT, _CORNERS)
    mask = np.zeros(labels.shape, bool)
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        region, near = (
            labels == label,
            (slice(max(side.start - limits.dot_step, 0), side.stop + limits.dot_step) for side in box),
        )
        kind = kinds[now][region][0]
        is_clear = region.sum() >= limits.small
        has_leapt = kind == regions.DOT and (beside[:, *near] >= regions.DOT).any()
        if is_clear or has_leapt or (beside[:, region] >= regions.DOT).any(axis=1).all():
            mask |= region
    return mask


def draw_mask(residuals: np.ndarray, cells: np.ndarray, cell: int) -> np.ndarray:
    """One frame's mask. A cell on a rim keeps the pixels with a good share of its largest residual."""
    height, width, _ = residuals.shape
    sizes = np.pad(np.abs(residuals[..., :3]).sum(axis=2), [(0, -height % cell), (0, -width % cell)])
    sizes = sizes.reshape(len(cells), cell, -1, cell)
    strong = sizes >= RIM_SHARE * sizes.max(axis=(1, 3), keepdims=True)
    inner = ndimage.binary_erosion(cells, border_value=1)
    kept = cells[:, None, :, None] & (inner[:, None, :, None] | strong)
    return kept.reshape(len(cells) * cell, -1)[:height, :width]


def split(residuals: np.ndarray, limits: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """The outliers among (frame, y, x, channel) residuals: those in the mask, and those past their limit."""
    return np.where(np.isfinite(residuals) & (masks[..., None] | (np.abs(residuals) > limits)), residuals, 0)
