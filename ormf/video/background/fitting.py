"""Codes of frames from a few of their cells, and the backgrounds that the codes give.

The learner's coder assumes that most of a sample is clean. A bus or a branch can hide most of a frame, so this
one starts from the usual background and trusts only the cells that agree with it. If few do, it starts
again from a wide threshold, and keeps the fit that explains more cells.
"""

from __future__ import annotations

import numpy as np

from ormf.kernels.compiling import kernel
from ormf.kernels.small import eliminate
from ormf.kernels.tiles import add_dots, combine, new_tile
from ormf.video.grid import GAP, LARGEST

# Thresholds of Tukey's biweight, in noise levels, for one reweighted step each.
NARROW = np.array([8, 5, 4], np.float32)
WIDE = np.array([300, 60, 30, 16, 10, 6, 4, 4], np.float32)
GOOD_FIT = 0.7
"""The mean weight above which no second start is tried. A clean frame has about 0.9."""

WIDE_MARGIN, MAX_PRIOR_COST = 0.2, 900.0
"""A free fit can agree with the very object that hides the scene. So it must win by this much mean weight, and
keep the codes after the first, which is the gain, within about 15 of their standard deviations."""

PRIOR_WEIGHT = 4.0
"""The weight of the mean code. It is high, since neighbouring cells err together."""

_ZERO, _ONE = np.float32(0), np.float32(1)


@kernel
def _reweight(
    values: np.ndarray,
    atoms: np.ndarray,
    mean_code: np.ndarray,
    thresholds: np.ndarray,
    code: np.ndarray,
) -> float:
    """Improve `code` in place, and return the mean weight of the cells in view, in the last step."""
    rank, n_probes = len(code), values.shape[1]
    residual, weights = np.empty((3, n_probes), np.float32), np.empty(n_probes, np.float32)
    weighted = np.zeros((atoms.shape[1] + 2, n_probes), np.float32)
    agreement, n_seen = _ZERO, 0
    for j in range(n_probes):
        n_seen += values[0, j] == values[0, j]
    for threshold in thresholds:
        for plane in range(3):
            for j in range(n_probes):
                residual[plane, j] = values[plane, j]
            for k in range(rank):
                amount = np.float32(code[k])
                for j in range(n_probes):
                    residual[plane, j] -= amount * atoms[plane, k, j]
        agreement, per_square = _ZERO, _ONE / (np.float32(3) * threshold * threshold)
        for j in range(n_probes):
            red, green, blue = residual[0, j], residual[1, j], residual[2, j]
            left = _ONE - (red * red + green * green + blue * blue) * per_square
            weights[j] = left * left if left > _ZERO else _ZERO  # false for a gap too
            agreement += weights[j]
        sums = np.zeros((len(weighted), atoms.shape[1]), np.float32)
        for plane in range(3):
            for k in range(rank):
                for j in range(n_probes):
                    weighted[k, j] = weights[j] * atoms[plane, k, j]
            for j in range(n_probes):
                weighted[rank, j] = weights[j] * residual[plane, j] if weights[j] > _ZERO else _ZERO
            add_dots(sums, weighted, atoms[plane], rank + 1, rank, n_probes)
        gram, step = np.empty((rank, rank)), np.empty(rank)
        for k in range(rank):
            for other in range(rank):
                gram[k, other] = sums[k, other]
            gram[k, k] += PRIOR_WEIGHT + 1e-5 * gram[k, k]
            step[k] = sums[rank, k] + PRIOR_WEIGHT * (mean_code[k] - code[k])
        eliminate(gram, step)
        for k in range(rank):
            code[k] += step[k]
    return float(agreement) / max(n_seen, 1)


@kernel
def fit_codes(
    pictures: np.ndarray,
    bias: float,
    probes: np.ndarray,
    inverse_noise: np.ndarray,
    atoms: np.ndarray,
    mean_code: np.ndarray,
    codes: np.ndarray,
) -> None:
    """Fill in the (picture, atom) `codes` of (picture, 3, y, x) by robust regression on their probes.

    `atoms` is (3, rank padded to a multiple of 4, probe), in noise levels.
    """
    values = np.empty((3, len(probes)), np.float32)
    for i in range(len(pictures)):
        planes = pictures[i].reshape(3, -1)
        for plane in range(3):
            for j in range(len(probes)):
                value = planes[plane, probes[j]]
                values[plane, j] = np.nan if value == GAP else (value + bias) * inverse_noise[j]
        best = mean_code.copy()
        agreement = _reweight(values, atoms, mean_code, NARROW, best)
        if agreement < GOOD_FIT:
            other, prior_cost = mean_code.copy(), 0.0
            other_agreement = _reweight(values, atoms, mean_code, WIDE, other)
            for k in range(1, len(mean_code)):
                prior_cost += PRIOR_WEIGHT * (other[k] - mean_code[k]) ** 2
            if other_agreement > agreement + WIDE_MARGIN and prior_cost < MAX_PRIOR_COST:
                best = other
        for k in range(len(best)):
            codes[i, k] = best[k]


@kernel
def render(
    code: np.ndarray,
    atoms: np.ndarray,
    bias: float,
    ceiling: float,
    corner: tuple[int, int],
    picture: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill in `out` with the (3, y, x) background of the window at `corner`, and the gaps of `picture` with it too."""
    (rank, _, height, width), (_, rows, columns) = atoms.shape, picture.shape
    flat, values = atoms.reshape(rank, -1), new_tile(1, columns)[0]
    offset, highest = np.float32(-bias), np.float32(ceiling)
    for plane in range(3):
        for y in range(rows):
            combine(values, offset, code, flat, (plane * height + corner[0] + y) * width + corner[1])
            observed, background = picture[plane, y], out[plane, y]
            for x in range(columns):
                expected = np.int32(min(max(np.rint(values[x]), -LARGEST), highest))
                background[x], observed[x] = expected, expected if observed[x] == GAP else observed[x]
