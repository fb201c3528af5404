"""Which cells of a picture are foreground: evidence in each cell, pooled between neighbours.

The labels are those of a two-state Markov random field. A boundary is cheap where the picture has an edge
that the background lacks, so objects are filled out to their outlines and specks of noise vanish. Each cell
is linked to the three cells above it and the three below. With no link along a row, the field is solved by
one sweep of tree-reweighted messages down the picture and one back up, a whole row at a time.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ormf.kernels.compiling import kernel, leaf
from ormf.video.background.noise import colour, patch_means, whiten
from ormf.video.grid import STEPS

_ZERO, _ONE, _THREE = np.float32(0), np.float32(1), np.float32(3)
DARK = np.float32(24 * STEPS)
"""Added to sums over the three planes, so that the ratio of two near-black cells stays near one."""
_SHARPEST = np.uint16(2**14)  # three of these fit 16 bits
_STRIP, _STRETCH = 2048, 64


class FieldParameters(NamedTuple):
    """The parameters of the field. Evidence is positive for foreground, and each value is on a plateau of F."""

    threshold: np.float32 = np.float32(4.8)
    """The distance from the background, in noise levels, at which the evidence is zero."""
    patch_threshold: np.float32 = np.float32(4.0)
    threshold_in_patch: np.float32 = np.float32(2.0)
    high_noise: np.float32 = np.float32(7 * STEPS)
    """Above this noise level, a patch past its threshold lowers `threshold` towards `threshold_in_patch`."""
    slope: np.float32 = np.float32(0.5)
    max_against: np.float32 = np.float32(0.25)
    """Less than `max_evidence`, since part of an object often matches what is behind it."""
    max_evidence: np.float32 = np.float32(0.7)
    shadow_depth: np.float32 = np.float32(0.45)
    """The share of its light that a cell can lose and still be taken for shadow."""
    brightening_weight: np.float32 = np.float32(2.5)
    """How much more a gain of light counts than a loss."""
    shadow_slope: np.float32 = np.float32(1.5)
    hue_threshold: np.float32 = np.float32(3.0)
    tint: np.float32 = np.float32(0.017 / STEPS)
    """Shadows are lit by the sky or the walls, so their hue may stray the more, the deeper they are."""
    texture_threshold: np.float32 = np.float32(3.5)
    texture_slope: np.float32 = np.float32(0.3)
    boundary_cost: np.float32 = np.float32(1.8)
    """The cost of a boundary between neighbours that look alike."""
    edge: np.float32 = np.float32(24 * STEPS)
    """The contrast, summed over the planes, that halves a bond."""
    damping: np.float32 = np.float32(1 / 3)
    """Each cell lies on three chains of links, and gives each a third of its belief."""


PARAMETERS = FieldParameters()
GREY_PARAMETERS = FieldParameters(shadow_depth=np.float32(0.15))
"""Without hue, a plain dark object looks like a shadow."""


@leaf
def _gains(picture: np.ndarray, background: np.ndarray, gains: np.ndarray) -> None:
    for j in range(len(gains)):
        observed = np.float32(picture[0, j]) + np.float32(picture[1, j]) + np.float32(picture[2, j])
        expected = np.float32(background[0, j]) + np.float32(background[1, j]) + np.float32(background[2, j])
        gains[j] = (observed + DARK) / (abs(expected) + DARK)


@leaf
def least_distance(inverse_noise: np.float32, parameters: FieldParameters) -> np.float32:
    """Return the distance at which the evidence is zero in a patch that has changed."""
    return max(parameters.threshold * parameters.high_noise * inverse_noise, parameters.threshold_in_patch)


@leaf
def _change(
    picture: np.ndarray,
    background: np.ndarray,
    whitening: np.ndarray,
    parameters: FieldParameters,
    out: np.ndarray,
) -> None:
    """Replace the patch means in `out` with the evidence of any change."""
    for j in range(len(out)):
        (p0, p1, p2), (b0, b1, b2) = colour(picture, j), colour(background, j)
        z0, z1, z2 = whiten(whitening, j, p0 - b0, p1 - b1, p2 - b2)
        distance, in_patch = np.sqrt(z0 * z0 + z1 * z1 + z2 * z2), least_distance(whitening[6, j], parameters)
        with_patch = min(abs(out[j]) * whitening[7, j] - parameters.patch_threshold, distance - in_patch)
        changed = max(distance - parameters.threshold, with_patch) * parameters.slope
        out[j] = min(max(changed, -parameters.max_against), parameters.max_evidence)


@leaf
def _discount_light(
    picture: np.ndarray,
    background: np.ndarray,
    whitening: np.ndarray,
    roughness: np.ndarray,
    parameters: FieldParameters,
    start: int,
    out: np.ndarray,
) -> None:
    """Lower the evidence of cells from `start` that keep their hue and texture, and are not too dark."""
    for k in range(len(out)):
        j = np.uint64(start + k)
        (p0, p1, p2), (b0, b1, b2) = colour(picture, j), colour(background, j)
        z0, z1, z2 = whiten(whitening, j, p0 - b0, p1 - b1, p2 - b2)
        y0, y1, y2 = whiten(whitening, j, b0, b1, b2)
        zz, zy = z0 * z0 + z1 * z1 + z2 * z2, z0 * y0 + z1 * y1 + z2 * y2
        light = zy / (y0 * y0 + y1 * y1 + y2 * y2 + np.float32(1e-3))
        tint = parameters.tint * light
        hue = np.sqrt(abs(zz - light * zy) / (_ONE + tint * tint * (b0 * b0 + b1 * b1 + b2 * b2)))
        texture = roughness[j] * (abs(b0 + b1 + b2) + DARK) * whitening[6, j] / _THREE
        not_light = max(
            (max(-light, parameters.brightening_weight * light) - parameters.shadow_depth)
            * parameters.shadow_slope,
            max(
                (hue - parameters.hue_threshold) * parameters.slope,
                (texture - parameters.texture_threshold) * parameters.texture_slope,
            ),
        )
        out[k] = max(min(out[k], not_light), -parameters.max_against)


@kernel
def fill_evidence(
    picture: np.ndarray,
    background: np.ndarray,
    whitening: np.ndarray,
    parameters: FieldParameters,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill in the (y, x) evidence that each cell of a (3, y, x) picture is foreground.

    `scratch` holds two planes or more.
    """
    _, height, width = picture.shape
    gains, roughness = scratch[0], scratch[1]
    patch_means(picture, background, gains, out)
    picture, background, whitening = (
        picture.reshape(3, -1),
        background.reshape(3, -1),
        whitening.reshape(8, -1),
    )
    _gains(picture, background, gains.reshape(-1))
    for y in range(height):
        above, below, rough = gains[max(y - 1, 0)], gains[min(y + 1, height - 1)], roughness[y]
        for x in range(width):
            rough[x] = abs(below[x] - above[x])
        left, right, inner = gains[y], gains[y, 2:], roughness[y, 1:]
        for x in range(width - 2):
            inner[x] += abs(right[x] - left[x])
    evidence, flat_roughness = out.reshape(-1), roughness.reshape(-1)
    _change(picture, background, whitening, parameters, evidence)
    # Most of a picture has not changed, and its evidence cannot fall further.
    for start in range(0, len(evidence), _STRETCH):
        stretch, n_changed = evidence[start : start + _STRETCH], np.int32(0)
        for j in range(len(stretch)):
            n_changed = np.int32(n_changed + (stretch[j] > -parameters.max_against))
        if n_changed:
            _discount_light(picture, background, whitening, flat_roughness, parameters, start, stretch)


@leaf
def _contrast(difference: int) -> np.uint16:
    """Return the size of a difference in 16 bits, which fit twice as many cells in a vector.

    A difference wraps only past 16 ranges of grey.
    """
    return min(np.uint16(abs(np.int16(difference))), _SHARPEST)


@leaf
def _new_edges(observed: np.ndarray, expected: np.ndarray, start: int, step: int, edges: np.ndarray) -> None:
    """Fill in the contrast between cells from `start` and those `step` on, as far as the background lacks it."""
    s0, s1, s2 = observed[0, start:], observed[1, start:], observed[2, start:]
    u0, u1, u2 = expected[0, start:], expected[1, start:], expected[2, start:]
    t0, t1, t2, v0, v1, v2 = s0[step:], s1[step:], s2[step:], u0[step:], u1[step:], u2[step:]
    for j in range(len(edges)):
        g0, g1, g2 = s0[j] - t0[j], s1[j] - t1[j], s2[j] - t2[j]
        new = _contrast(g0 - u0[j] + v0[j]) + _contrast(g1 - u1[j] + v1[j]) + _contrast(g2 - u2[j] + v2[j])
        edges[j] = min(np.uint16(_contrast(g0) + _contrast(g1) + _contrast(g2)), np.uint16(new))


@kernel
def fill_boundary_costs(
    picture: np.ndarray, background: np.ndarray, parameters: FieldParameters, boundary_costs: np.ndarray
) -> None:
    """Fill in the (3, y, x) cost of a boundary between each cell and those below it: left, middle and right."""
    _, height, width = picture.shape
    observed, expected, strip = picture.reshape(3, -1), background.reshape(3, -1), np.empty(_STRIP, np.uint16)
    square = parameters.edge * parameters.edge
    for way in range(3):
        step, flat = width + way - 1, boundary_costs[way].reshape(-1)
        for start in range(0, len(flat) - step, _STRIP):
            edges, out = strip[: len(flat) - step - start], flat[start:]
            _new_edges(observed, expected, start, step, edges)
            for j in range(len(edges)):
                edge = np.float32(edges[j])
                out[j] = parameters.boundary_cost * square / (square + edge * edge)
        for x in range(width):
            boundary_costs[way, height - 1, x] = 0
    for y in range(height):
        boundary_costs[0, y, 0] = boundary_costs[2, y, width - 1] = 0


@kernel
def solve_field(
    evidence: np.ndarray, boundary_costs: np.ndarray, parameters: FieldParameters, labels: np.ndarray
) -> None:
    """Fill in the (y, x) labels, after messages have gone down the picture and back up. `evidence` is overwritten."""
    height, width = evidence.shape
    # Rows with a spare cell at each end, where the bond is zero.
    sent, belief = np.zeros((3, width + 2), np.float32), np.zeros(width + 2, np.float32)
    for y in range(height):
        row = evidence[y]
        for x in range(width):
            row[x] += sent[0, x + 2] + sent[1, x + 1] + sent[2, x]
        for way in range(3):
            boundary_cost, out = boundary_costs[way, y], sent[way, 1:]
            for x in range(width):
                out[x] = min(max(parameters.damping * row[x], -boundary_cost[x]), boundary_cost[x])
    total = np.empty(width, np.float32)
    for y in range(height - 1, -1, -1):
        row = evidence[y]
        for x in range(width):
            total[x] = row[x]
        for way in range(3):
            boundary_cost, below = boundary_costs[way, y], belief[way:]
            for x in range(width):
                # What went down this link is worked out again, which is cheaper than keeping it.
                down = min(max(parameters.damping * row[x], -boundary_cost[x]), boundary_cost[x])
                total[x] += min(
                    max(parameters.damping * below[x] - down, -boundary_cost[x]), boundary_cost[x]
                )
        label, inner = labels[y], belief[1:]
        for x in range(width):
            inner[x] = total[x]
            label[x] = total[x] > _ZERO
