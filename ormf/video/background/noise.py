"""The noise of each cell, as a covariance between its three planes.

Leaves against the sky and edges under jitter vary along one line in colour space. A covariance tolerates that
line and stays sensitive to every other colour. Ripples and grain average out over a patch and an object does
not, so a seventh number is the variance of the mean brightness of the patch around the cell.
"""

from __future__ import annotations

from itertools import combinations_with_replacement

import cv2
import numpy as np

from ormf.kernels.compiling import kernel, leaf
from ormf.video.grid import STEPS, rounded

PAIRS = tuple(combinations_with_replacement(range(3), 2))

# Floors, for what a few dozen frames do not show: compression, soft shadows and reflections.
BRIGHTNESS_FLOOR = 2.0 * STEPS
COLOUR_FLOOR = 2.0 * STEPS
GAIN_FLOOR = 0.0125
CAP = np.float32(5.0)
"""A residual counts as this many noise levels at most, so a missed object inflates the noise only so far."""
POOL = 1.0  # cells
PATCH_FLOOR = 5.0 * STEPS
PATCH_REACH = 3

_ZERO = np.float32(0)
_Triple = tuple[np.float32, np.float32, np.float32]


def isotropic(levels: np.ndarray, patch_levels: np.ndarray) -> np.ndarray:
    """Return the `root_of` noise that is mostly in the brightness."""
    pairs = [levels**2 * (1.0 if a == b else 0.8) for a, b in PAIRS]
    return root_of(np.stack([*pairs, patch_levels**2], dtype=np.float32))


def root_of(covariance: np.ndarray) -> np.ndarray:
    """Return the (7, y, x) Cholesky factor as `PAIRS`, and the patch's noise level, both `rounded`.

    A factor stays valid however it is rounded, whereas a covariance would not.
    """
    l00, l10, l20, l11, l21, l22 = _cholesky(
        *(covariance[k] + np.float32(a == b) for k, (a, b) in enumerate(PAIRS))
    )
    return rounded(np.stack([l00, l10, l20, l11, l21, l22, np.sqrt(covariance[6])]))


def covariance_of(root: np.ndarray) -> np.ndarray:
    """Undo `root_of`."""
    l00, l10, l20, l11, l21, l22, patch = root
    pairs = l00**2, l00 * l10, l00 * l20, l10**2 + l11**2, l10 * l20 + l11 * l21, l20**2 + l21**2 + l22**2
    return np.stack([*pairs, patch**2])


def _cholesky(*pairs: np.ndarray) -> tuple[np.ndarray, ...]:
    """Factor a matrix that is given as its `PAIRS`, and return the lower triangle column by column."""
    # The share of the diagonal keeps the factor real in float32 when the planes are copies.
    c00, c01, c02, c11, c12, c22 = (
        c * np.float32(1.0001) if a == b else c for c, (a, b) in zip(pairs, PAIRS, strict=True)
    )
    l00 = np.sqrt(c00)
    l10, l20 = c01 / l00, c02 / l00
    l11 = np.sqrt(c11 - l10**2)
    l21 = (c12 - l20 * l10) / l11
    return l00, l10, l20, l11, l21, np.sqrt(c22 - l20**2 - l21**2)


def whitening_planes(covariance: np.ndarray, plate: np.ndarray) -> np.ndarray:
    """Return the (8, y, x) Cholesky factor with its diagonal inverted, then the reciprocal cell and patch noise."""
    gain = np.float32(GAIN_FLOOR) * plate
    l00, l10, l20, l11, l21, l22 = _cholesky(
        *(
            covariance[k] + gain[a] * gain[b] + (BRIGHTNESS_FLOOR**2 + (a == b) * COLOUR_FLOOR**2)
            for k, (a, b) in enumerate(PAIRS)
        )
    )
    level = np.sqrt((covariance[0] + covariance[3] + covariance[5]) / 3) + BRIGHTNESS_FLOOR
    inverse_patch_noise = 1 / np.sqrt(covariance[6] + PATCH_FLOOR**2 + gain[1] ** 2)
    return np.stack([1 / l00, l10, 1 / l11, l20, l21, 1 / l22, 1 / level, inverse_patch_noise])


@leaf
def colour(planes: np.ndarray, j: int) -> _Triple:
    """Return cell `j` of (3, cell) planes."""
    return np.float32(planes[0, j]), np.float32(planes[1, j]), np.float32(planes[2, j])


@leaf
def whiten(whitening: np.ndarray, j: int, v0: np.float32, v1: np.float32, v2: np.float32) -> _Triple:
    """Return a colour in the noise levels of cell `j`, where `whitening` is `whitening_planes` as (8, cell)."""
    z0 = v0 * whitening[0, j]
    z1 = (v1 - whitening[1, j] * z0) * whitening[2, j]
    return z0, z1, (v2 - whitening[3, j] * z0 - whitening[4, j] * z1) * whitening[5, j]


@kernel
def patch_means(picture: np.ndarray, background: np.ndarray, scratch: np.ndarray, out: np.ndarray) -> None:
    """Fill in the (y, x) mean residual of the patch around each cell of a (3, y, x) picture."""
    _, height, width = picture.shape
    side = 2 * PATCH_REACH + 1
    row = np.zeros(width + side - 1, np.float32)
    inner, column_sums = row[PATCH_REACH:], np.zeros(width, np.float32)
    for y in range(height + PATCH_REACH):
        # Sums of whole numbers below 2²⁴ are exact, so the running sum does not drift.
        if y < height:
            for x in range(width):
                red = np.float32(picture[0, y, x]) - np.float32(background[0, y, x])
                green = np.float32(picture[1, y, x]) - np.float32(background[1, y, x])
                inner[x] = red + green + np.float32(picture[2, y, x]) - np.float32(background[2, y, x])
            for x in range(width):
                total = _ZERO
                for right in range(side):
                    total += row[x + right]
                scratch[y, x] = total
                column_sums[x] += total
        if y >= side:
            leaving = scratch[y - side]
            for x in range(width):
                column_sums[x] -= leaving[x]
        if y >= PATCH_REACH:
            means = out[y - PATCH_REACH]
            for x in range(width):
                means[x] = column_sums[x] * np.float32(1 / (3 * side * side))


@kernel
def add_products(
    picture: np.ndarray,
    background: np.ndarray,
    excluded: np.ndarray,
    whitening: np.ndarray,
    freedom: np.float32,
    sums: np.ndarray,
) -> None:
    """Add to the (8, y, x) `sums`, where a cell is shown: its capped `PAIRS`, its patch's square, and `freedom`."""
    height, width = excluded.shape
    r, patches = np.empty((3, width), np.float32), np.empty((2, height, width), np.float32)
    patch_means(picture, background, patches[1], patches[0])
    for y in range(height):
        for plane in range(3):
            seen, usual = picture[plane, y], background[plane, y]
            for x in range(width):
                r[plane, x] = np.float32(seen[x]) - np.float32(usual[x])
        for x in range(width):
            z0 = r[0, x] * whitening[0, y, x]
            z1 = (r[1, x] - whitening[1, y, x] * z0) * whitening[2, y, x]
            z2 = (r[2, x] - whitening[3, y, x] * z0 - whitening[4, y, x] * z1) * whitening[5, y, x]
            share = CAP / max(np.sqrt(z0 * z0 + z1 * z1 + z2 * z2), CAP)
            share = _ZERO if excluded[y, x] else share
            r[0, x], r[1, x], r[2, x] = r[0, x] * share, r[1, x] * share, r[2, x] * share
        for k, (a, b) in enumerate(PAIRS):
            first, second, total = r[a], r[b], sums[k, y]
            for x in range(width):
                total[x] += first[x] * second[x]
        total, count = sums[6, y], sums[7, y]
        for x in range(width):
            size = min(abs(patches[0, y, x]), CAP / whitening[7, y, x])
            total[x] += _ZERO if excluded[y, x] else size * size
            count[x] += _ZERO if excluded[y, x] else freedom


def blend(covariance: np.ndarray, weight: float, sums: np.ndarray) -> np.ndarray:
    """Return the mean of the old covariance, counted as `weight` frames, and the products in and around each cell."""
    pooled = np.stack(
        [cv2.GaussianBlur(plane, (5, 5), POOL, borderType=cv2.BORDER_REFLECT) for plane in sums]
    )
    return (np.float32(weight) * covariance + pooled[:7]) / (np.float32(weight) + pooled[7])
