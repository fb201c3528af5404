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


class Rules(NamedTuple):
    """Evidence is positive for foreground. Each value lies on a broad plateau of the F-measure."""

    threshold: np.float32 = np.float32(4.8)
    """The distance from the background, in noise levels, at which the evidence is zero."""
    patch_threshold: np.float32 = np.float32(4.0)
    backed_threshold: np.float32 = np.float32(2.0)
    grainy: np.float32 = np.float32(7 * STEPS)
    """Above this noise level, a patch past its threshold lowers `threshold` towards `backed_threshold`."""
    slope: np.float32 = np.float32(0.5)
    most_against: np.float32 = np.float32(0.25)
    """Less than `most_for`, since part of an object often matches what is behind it."""
    most_for: np.float32 = np.float32(0.7)
    shade: np.float32 = np.float32(0.45)
    """The share of its light that a cell can lose and still be taken for shadow."""
    glare: np.float32 = np.float32(2.5)
    """How much more a gain of light counts than a loss."""
    shade_slope: np.float32 = np.float32(1.5)
    hue_threshold: np.float32 = np.float32(3.0)
    tint: np.float32 = np.float32(0.017 / STEPS)
    """Shadows are lit by the sky or the walls, so their hue may stray the more, the deeper they are."""
    texture_threshold: np.float32 = np.float32(3.5)
    texture_slope: np.float32 = np.float32(0.3)
    bond: np.float32 = np.float32(1.8)
    """The cost of a boundary between neighbours that look alike."""
    edge: np.float32 = np.float32(24 * STEPS)
    """The contrast, summed over the planes, that halves a bond."""
    damping: np.float32 = np.float32(1 / 3)
    """Each cell lies on three chains of links, and gives each a third of its belief."""


RULES = Rules()
GREY_RULES = Rules(shade=np.float32(0.15))
"""Without hue, a plain dark object looks like a shadow."""


@leaf
def _gains(picture: np.ndarray, background: np.ndarray, gains: np.ndarray) -> None:
    for j in range(len(gains)):
        seen = np.float32(picture[0, j]) + np.float32(picture[1, j]) + np.float32(picture[2, j])
        usual = np.float32(background[0, j]) + np.float32(background[1, j]) + np.float32(background[2, j])
        gains[j] = (seen + DARK) / (abs(usual) + DARK)


@leaf
def least_distance(per_noise: np.float32, rules: Rules) -> np.float32:
    """The distance at which the evidence is zero in a patch that has changed."""
    return max(rules.threshold * rules.grainy * per_noise, rules.backed_threshold)


@leaf
def _change(
    picture: np.ndarray, background: np.ndarray, white: np.ndarray, rules: Rules, out: np.ndarray
) -> None:
    """The evidence of any change, in place of the patch means."""
    for j in range(len(out)):
        (p0, p1, p2), (b0, b1, b2) = colour(picture, j), colour(background, j)
        z0, z1, z2 = whiten(white, j, p0 - b0, p1 - b1, p2 - b2)
        distance, backed = np.sqrt(z0 * z0 + z1 * z1 + z2 * z2), least_distance(white[6, j], rules)
        with_patch = min(abs(out[j]) * white[7, j] - rules.patch_threshold, distance - backed)
        changed = max(distance - rules.threshold, with_patch) * rules.slope
        out[j] = min(max(changed, -rules.most_against), rules.most_for)


@leaf
def _discount_light(
    picture: np.ndarray,
    background: np.ndarray,
    white: np.ndarray,
    roughness: np.ndarray,
    rules: Rules,
    start: int,
    out: np.ndarray,
) -> None:
    """Lower the evidence of cells from `start` that keep their hue and texture, and are not too dark."""
    for k in range(len(out)):
        j = np.uint64(start + k)
        (p0, p1, p2), (b0, b1, b2) = colour(picture, j), colour(background, j)
        z0, z1, z2 = whiten(white, j, p0 - b0, p1 - b1, p2 - b2)
        y0, y1, y2 = whiten(white, j, b0, b1, b2)
        zz, zy = z0 * z0 + z1 * z1 + z2 * z2, z0 * y0 + z1 * y1 + z2 * y2
        light = zy / (y0 * y0 + y1 * y1 + y2 * y2 + np.float32(1e-3))
        tint = rules.tint * light
        hue = np.sqrt(abs(zz - light * zy) / (_ONE + tint * tint * (b0 * b0 + b1 * b1 + b2 * b2)))
        texture = roughness[j] * (abs(b0 + b1 + b2) + DARK) * white[6, j] / _THREE
        not_light = max(
            (max(-light, rules.glare * light) - rules.shade) * rules.shade_slope,
            max(
                (hue - rules.hue_threshold) * rules.slope,
                (texture - rules.texture_threshold) * rules.texture_slope,
            ),
        )
        out[k] = max(min(out[k], not_light), -rules.most_against)


@kernel
def weigh(
    picture: np.ndarray,
    background: np.ndarray,
    white: np.ndarray,
    rules: Rules,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    """See `reference.weigh`. `scratch` holds two planes or more."""
    _, height, width = picture.shape
    gains, roughness = scratch[0], scratch[1]
    patch_means(picture, background, gains, out)
    picture, background, white = picture.reshape(3, -1), background.reshape(3, -1), white.reshape(8, -1)
    _gains(picture, background, gains.reshape(-1))
    for y in range(height):
        above, below, rough = gains[max(y - 1, 0)], gains[min(y + 1, height - 1)], roughness[y]
        for x in range(width):
            rough[x] = abs(below[x] - above[x])
        left, right, inner = gains[y], gains[y, 2:], roughness[y, 1:]
        for x in range(width - 2):
            inner[x] += abs(right[x] - left[x])
    evidence, flat_roughness = out.reshape(-1), roughness.reshape(-1)
    _change(picture, background, white, rules, evidence)
    # Most of a picture has not changed, and its evidence cannot fall further.
    for start in range(0, len(evidence), _STRETCH):
        stretch, n_changed = evidence[start : start + _STRETCH], np.int32(0)
        for j in range(len(stretch)):
            n_changed = np.int32(n_changed + (stretch[j] > -rules.most_against))
        if n_changed:
            _discount_light(picture, background, white, flat_roughness, rules, start, stretch)


@leaf
def _contrast(difference: int) -> np.uint16:
    """In 16 bits, which fit twice as many cells in a vector. A difference wraps only past 16 ranges of grey."""
    return min(np.uint16(abs(np.int16(difference))), _SHARPEST)


@leaf
def _new_edges(seen: np.ndarray, usual: np.ndarray, start: int, step: int, edges: np.ndarray) -> None:
    """The contrast between cells from `start` and those `step` on, as far as the background lacks it."""
    s0, s1, s2 = seen[0, start:], seen[1, start:], seen[2, start:]
    u0, u1, u2 = usual[0, start:], usual[1, start:], usual[2, start:]
    t0, t1, t2, v0, v1, v2 = s0[step:], s1[step:], s2[step:], u0[step:], u1[step:], u2[step:]
    for j in range(len(edges)):
        g0, g1, g2 = s0[j] - t0[j], s1[j] - t1[j], s2[j] - t2[j]
        new = _contrast(g0 - u0[j] + v0[j]) + _contrast(g1 - u1[j] + v1[j]) + _contrast(g2 - u2[j] + v2[j])
        edges[j] = min(np.uint16(_contrast(g0) + _contrast(g1) + _contrast(g2)), np.uint16(new))


@kernel
def bind(picture: np.ndarray, background: np.ndarray, rules: Rules, bonds: np.ndarray) -> None:
    """See `reference.bind`."""
    _, height, width = picture.shape
    seen, usual, strip = picture.reshape(3, -1), background.reshape(3, -1), np.empty(_STRIP, np.uint16)
    square = rules.edge * rules.edge
    for way in range(3):
        step, flat = width + way - 1, bonds[way].reshape(-1)
        for start in range(0, len(flat) - step, _STRIP):
            edges, out = strip[: len(flat) - step - start], flat[start:]
            _new_edges(seen, usual, start, step, edges)
            for j in range(len(edges)):
                edge = np.float32(edges[j])
                out[j] = rules.bond * square / (square + edge * edge)
        for x in range(width):
            bonds[way, height - 1, x] = 0
    for y in range(height):
        bonds[0, y, 0] = bonds[2, y, width - 1] = 0


@kernel
def settle(evidence: np.ndarray, bonds: np.ndarray, rules: Rules, labels: np.ndarray) -> None:
    """See `reference.settle`. `evidence` is overwritten."""
    height, width = evidence.shape
    # Rows with a spare cell at each end, where the bond is zero.
    sent, belief = np.zeros((3, width + 2), np.float32), np.zeros(width + 2, np.float32)
    for y in range(height):
        row = evidence[y]
        for x in range(width):
            row[x] += sent[0, x + 2] + sent[1, x + 1] + sent[2, x]
        for way in range(3):
            bond, out = bonds[way, y], sent[way, 1:]
            for x in range(width):
                out[x] = min(max(rules.damping * row[x], -bond[x]), bond[x])
    total = np.empty(width, np.float32)
    for y in range(height - 1, -1, -1):
        row = evidence[y]
        for x in range(width):
            total[x] = row[x]
        for way in range(3):
            bond, below = bonds[way, y], belief[way:]
            for x in range(width):
                # What went down this link is worked out again, which is cheaper than keeping it.
                down = min(max(rules.damping * row[x], -bond[x]), bond[x])
                total[x] += min(max(rules.damping * below[x] - down, -bond[x]), bond[x])
        label, inner = labels[y], belief[1:]
        for x in range(width):
            inner[x] = total[x]
            label[x] = total[x] > _ZERO
