"""Coding under a shared Gram matrix as one compiled call, from the input's values to codes or to their sums.

It works on two samples at a time, which stay in the cache. BLAS would
spend longer on packing its operands than on these products.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ormf.kernels import reference
from ormf.kernels.compiling import kernel, leaf
from ormf.kernels.fused import add_column_sums, narrow_row, scaling_for, standardise_row, weigh_row
from ormf.kernels.tiles import add_dots, copy, fit_pair, new_tile, prefetch

SETTLED, DOUBTFUL, UNSETTLED, LACKING = range(4)
"""How a sample ends. A doubtful one has settled with many outliers. One that is lacking has too few entries for the
shared Gram matrix, or has lost one of high leverage."""
CODES, ENTRIES, SUMS = range(3)
"""What is kept: see `Swept`."""

_ZERO, _ONE = np.float32(0), np.float32(1)
_has_many_outliers = leaf(reference.has_many_outliers)


class Terms(NamedTuple):
    """Those of `solvers.SharedGram` and `coder.Coder`. Python passes a plain tuple, which is typed sooner."""

    basis: np.ndarray
    variance: np.ndarray
    """These two are `padded`."""
    gains: np.ndarray
    atom_covariance: np.ndarray
    bias: np.ndarray
    tolerance: float
    sweeps: int
    has_leverage: bool
    first_clip: float
    tail: float
    limits: tuple[float, float, float, float]
    n_known: int
    least_observed: float
    rejected_share: float


class Swept(NamedTuple):
    u: np.ndarray
    covariance: np.ndarray
    """Both are (samples, rank)."""
    clip: np.ndarray
    sums: np.ndarray
    """Those of `reference.weigh`."""
    ending: np.ndarray
    entries: np.ndarray
    """With ENTRIES: z, the influences and the weights, as (3, samples, features)."""
    totals: np.ndarray
    """With SUMS: those of `reference.column_sums`, and then the weighted sums of (1, u) times the influences. They are
    (2, 5 + rank, features), of the settled samples and of the others that are not lacking."""


class _Pair(NamedTuple):
    """The two samples in hand. The first five are as in `Swept`, and the others are room to work in."""

    u: np.ndarray
    covariance: np.ndarray
    clip: np.ndarray
    sums: np.ndarray
    ending: np.ndarray
    steps: np.ndarray
    pulled: np.ndarray


@leaf
def _sweep_pair(terms: Terms, tiles: np.ndarray, pair: _Pair, following: np.ndarray) -> None:
    """Sweep the unsettled of two samples. `tiles` hold z, the influences, the weights, and a spare row.

    Meanwhile the `following` samples are fetched into the cache."""
    basis, variance, gains, atom_covariance, bias, tolerance, sweeps, has_leverage = terms[:8]
    _, tail, limits, n_known, least_observed, rejected_share = terms[8:]
    u, covariance, clip, sums, ending, steps, pulled = pair
    (n_pieces, depth, width), z, influence, weights = basis.shape, tiles[0], tiles[1], tiles[2]
    if has_leverage:
        weights.fill(0)
    for left in range(sweeps - 1, -1, -1):
        steps.fill(0)
        for row in range(2):
            if ending[row] == UNSETTLED:
                sums[row].fill(0)
        for p in range(n_pieces):
            for row in range(len(following) if left == sweeps - 1 and n_pieces > 1 else 0):
                prefetch(following[row, p * width : (p + 1) * width])
            # A sample that has ended keeps its influences.
            first = influence[p, 0] if ending[0] == UNSETTLED else tiles[3, 0, 0]
            fit_pair(first, influence[p, 1] if ending[1] == UNSETTLED else tiles[3, 0, 0], u, basis[p])
            for row in range(2):
                if ending[row] == UNSETTLED:
                    entries = z[p, row], influence[p, row], weights[p, row], variance[p, 0]
                    weigh_row(entries, clip[row], np.float32(tail), sums[row], has_leverage)
            add_dots(steps, influence[p], basis[p], 2, depth, width)
        fit_pair(pulled[0], pulled[1], u, atom_covariance)
        for row in range(2):
            if ending[row] != UNSETTLED:
                continue
            observed, weight = sums[row, 0], sums[row, 1]
            mean_weight, energy = weight / np.float32(n_known), _ZERO
            for k in range(len(gains)):
                gradient = steps[row, k] - u[row, k] - mean_weight * (pulled[row, k] + bias[k])
                covariance[row, k] = _ONE / (_ONE + mean_weight * gains[k])
                steps[row, k] = gradient * covariance[row, k]
                energy += steps[row, k] * gradient
            wanted, is_steady = narrow_row(clip[row], sums[row], energy, limits)
            if observed < least_observed or sums[row, 4] > 0:
                ending[row] = LACKING
            elif is_steady and energy < tolerance:
                ending[row] = DOUBTFUL if _has_many_outliers(observed, weight, rejected_share) else SETTLED
            elif left:
                clip[row] = wanted
                for k in range(len(gains)):
                    u[row, k] += steps[row, k]
        if ending[0] != UNSETTLED and ending[1] != UNSETTLED:
            break


@leaf
def _add_sample(
    totals: np.ndarray, tiles: np.ndarray, row: int, variance: np.ndarray, u: np.ndarray, counted: np.float32
) -> None:
    for p in range(len(totals)):
        influence = tiles[1, p, row]
        add_column_sums(totals[p], (tiles[0, p, row], influence, tiles[2, p, row], variance[p, 0]), counted)
        for k in range(len(u) + 1):
            factor, sums = counted * (u[k - 1] if k else _ONE), totals[p, 4 + k]
            for j in range(len(influence)):
                sums[j] += factor * influence[j]


@leaf
def _gather(out: np.ndarray, pieces: np.ndarray, k: int) -> None:
    for p in range(len(pieces)):
        copy(out[p * pieces.shape[2] :], pieces[p, k])


@kernel
def _new_tiles(basis: np.ndarray) -> np.ndarray:
    n_pieces, _, width = basis.shape
    tiles = new_tile(8 * n_pieces, width).reshape(4, n_pieces, 2, width)
    tiles[0].fill(np.nan)
    return tiles


@leaf
def _start_pair(pair: _Pair, first_clip: float, turn: np.ndarray, n_rows: int) -> None:
    """A sample that has settled goes on with its u times `turn`, and any other starts anew."""
    u, _, clip, _, ending, before, _ = pair
    for row in range(2):
        is_warm = ending[row] <= DOUBTFUL
        for k in range(u.shape[1]):
            before[row, k], u[row, k] = u[row, k], 0
        for a in range(len(turn) if is_warm else 0):
            for k in range(len(turn)):
                u[row, k] += before[row, a] * turn[a, k]
        clip[row] = clip[row] if is_warm else first_clip
        ending[row] = UNSETTLED if row < n_rows else LACKING


@leaf
def _settle_all(
    batch: np.ndarray,
    scaling: np.ndarray,
    coarse: Terms,
    whole: Terms,
    places: np.ndarray,
    turn: np.ndarray,
    tiles: Any,
    pair: _Pair,
    out: Any,
) -> None:
    u, covariance, clip, sums, ending, entries, totals = out
    (few, every), variance, core = tiles, whole.variance, whole.limits[0]
    _, n_pieces, _, width = every.shape
    for top in range(0, len(batch), 2):
        n_rows = min(2, len(batch) - top)
        for row in range(n_rows):
            for p in range(n_pieces):
                at = p * width
                standardise_row(every[0, p, row], batch[top + row, at : at + width], scaling, at)
            for k in range(places.shape[1]):
                few[0, places[0, k], row, places[1, k]] = every[0, places[2, k], row, places[3, k]]
        pair.ending.fill(UNSETTLED)
        if len(turn):
            _start_pair(pair, coarse.first_clip, turn, n_rows)
            _sweep_pair(coarse, few, pair, batch[:0])
        _start_pair(pair, whole.first_clip, turn, n_rows)
        _sweep_pair(whole, every, pair, batch[top + 2 : top + 4])
        for row in range(n_rows):
            i = top + row
            for k in range(u.shape[1]):
                u[i, k], covariance[i, k] = pair.u[row, k], pair.covariance[row, k]
            for k in range(5):
                sums[i, k] = pair.sums[row, k]
            clip[i], ending[i] = pair.clip[row], pair.ending[row]
            for part in range(len(entries)):
                _gather(entries[part, i], every[part], row)
            if len(totals) and ending[i] != LACKING:
                _add_sample(
                    totals[min(ending[i], 1)], every, row, variance, u[i], np.float32((core / clip[i]) ** 2)
                )


@kernel
def settle(
    batch: np.ndarray,
    centre: np.ndarray,
    noise: np.ndarray,
    levels: tuple[Any, Any],
    some: np.ndarray,
    turn: np.ndarray,
    kept: int,
) -> tuple[np.ndarray, ...]:
    """Return a `Swept`. Of the two `levels` of `Terms`, the first is for `some` features, if any are given.

    A sample that settles on those starts from there, with its u times `turn`."""
    coarse, whole = Terms(*levels[0]), Terms(*levels[1])
    (count, n_features), rank, (n_pieces, depth, width) = batch.shape, len(whole.gains), whole.basis.shape
    u, covariance = np.empty((count, rank), np.float32), np.empty((count, rank), np.float32)
    clip, sums, ending = (
        np.empty(count, np.float32),
        np.empty((count, 5), np.float32),
        np.empty(count, np.int8),
    )
    entries, n_totals = np.empty((3 * (kept == ENTRIES), count, n_features), np.float32), 2 * (kept == SUMS)
    totals = new_tile(n_totals * n_pieces * (5 + rank), width).reshape(n_totals, n_pieces, 5 + rank, width)
    tiles, places = (_new_tiles(coarse.basis), _new_tiles(whole.basis)), np.empty((4, len(some)), np.uint32)
    for k in range(len(some)):
        places[0, k], places[1, k] = divmod(k, tiles[0].shape[3])
        places[2, k], places[3, k] = divmod(some[k], width)
    pair = _Pair(
        new_tile(2, depth),
        new_tile(2, depth),
        np.zeros(2, np.float32),
        new_tile(2, 5),
        np.zeros(2, np.int8),
        new_tile(2, depth),
        new_tile(2, whole.atom_covariance.shape[1]),
    )
    out = u, covariance, clip, sums, ending, entries, totals
    _settle_all(batch, scaling_for(centre, noise), coarse, whole, places, turn, tiles, pair, out)
    gathered = np.empty((n_totals, 5 + rank, n_features), np.float32)
    for part in range(n_totals):
        for k in range(5 + rank):
            _gather(gathered[part, k], totals[part], k)
    return u, covariance, clip, sums, ending, entries, gathered
