"""The kernels of `reference`, compiled, fused and blocked for the cache, on all cores.

A tile of the minibatch is read once, in its own dtype, and everything is done to it before the next. Sums
are grouped by fixed spans of features, so the result does not depend on the number of threads.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from ormf.kernels.compiling import kernel, leaf
from ormf.kernels.reference import LARGEST_SCORE
from ormf.kernels.threads import run_ranges
from ormf.kernels.tiles import TILE_ROWS, TILE_WIDTH, add_dots, load, new_tile, padded, subtract_product

_SPAN = 64 * TILE_WIDTH
_GROUP = 4 * TILE_ROWS  # samples that share one copy of a block of atoms
_UNROLLED = 64
_ZERO, _ONE, _TWO = np.float32(0), np.float32(1), np.float32(2)
_INFINITY, _TINY, _LARGEST_SCORE = np.float32(np.inf), np.float32(1e-30), np.float32(LARGEST_SCORE)


@leaf
def _pull_rows(
    tile: np.ndarray,
    width: int,
    per_noise: np.ndarray,
    leverage: np.ndarray,
    clip: np.ndarray,
    reject: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Replace residuals by their pull on the codes, and add up each sample's clipped z² and count."""
    for i in range(len(clip)):
        limit, end = clip[i], reject[i]
        squares = count = _ZERO
        for j in range(width):
            z = tile[i, j] * per_noise[j]
            takes_part = (abs(tile[i, j]) < _INFINITY) & (leverage[j] > _ZERO)
            size = abs(z) if takes_part else _ZERO
            inner = size if size < limit else limit
            fading = end - size if size < end else _ZERO
            pull = inner if inner < fading else fading
            tile[i, j] = (pull if z > _ZERO else -pull) * leverage[j]
            squares += inner * inner
            count += _ONE if takes_part else _ZERO
        sums[i, 0] += squares
        sums[i, 1] += count


@kernel
def _add_grams(
    tile: np.ndarray,
    block: np.ndarray,
    width: int,
    per_noise: np.ndarray,
    metric: np.ndarray,
    clip: np.ndarray,
    reject: np.ndarray,
    grams: np.ndarray,
) -> None:
    """Add the block's share of each sample's weighted Gram matrix. Only the lower triangle is complete."""
    for i in range(len(clip)):
        limit, end = clip[i], reject[i]
        for j in range(width):
            size = abs(tile[i, j] * per_noise[j])
            size = size if size > _TINY else _TINY
            inner = size if size < limit else limit
            fading = end - size if size < end else _ZERO
            weight = (inner if inner < fading else fading) / size
            tile[i, j] = weight * metric[j] if abs(tile[i, j]) < _INFINITY else _ZERO
    products = new_tile(len(block), TILE_WIDTH)
    for k in range(grams.shape[0]):
        for other in range(k + 1):
            for j in range(width):
                products[other, j] = block[k, j] * block[other, j]
        add_dots(grams[k], tile, products, len(clip), k + 1, width)


@kernel
def _row_sums(
    batch: np.ndarray,
    rows: np.ndarray,
    codes: np.ndarray,
    atoms: np.ndarray,
    noise: np.ndarray,
    metric: np.ndarray,
    clip: np.ndarray,
    reject: np.ndarray,
    want_grams: bool,
    products: np.ndarray,
    sums: np.ndarray,
    first: int,
    last: int,
) -> None:
    """Items `first:last` of a sweep or a curvature pass. An item is a span of features × a group of rows."""
    rank, n_features = atoms.shape
    n_groups = (len(rows) + _GROUP - 1) // _GROUP
    tile = new_tile(TILE_ROWS, TILE_WIDTH)
    block = new_tile(padded(rank), TILE_WIDTH)
    factors = new_tile(3, TILE_WIDTH)
    per_noise, weights, leverage = factors[0], factors[1], factors[2]
    all_atoms = np.arange(rank)
    for item in range(first, last):
        span, top = item // n_groups, item % n_groups * _GROUP
        for start in range(span * _SPAN, min((span + 1) * _SPAN, n_features), TILE_WIDTH):
            width = min(TILE_WIDTH, n_features - start)
            load(block, atoms, all_atoms, start, width)
            levels, given = noise[start : start + width], metric[start : start + width]
            for j in range(width):
                per_noise[j], weights[j], leverage[j] = _ONE / levels[j], given[j], given[j] * levels[j]
            # Features of no weight fill the last vectors, as a loop's scalar tail costs more than its body.
            filled = (width + _UNROLLED - 1) // _UNROLLED * _UNROLLED
            for j in range(width, filled):
                weights[j] = leverage[j] = _ZERO
            for row in range(top, min(top + _GROUP, len(rows)), TILE_ROWS):
                here = slice(row, min(row + TILE_ROWS, len(rows)))
                height = here.stop - row
                load(tile, batch, rows[here], start, width)
                subtract_product(tile, codes[row:], block, height, rank, filled)
                out = products[span, row // TILE_ROWS]
                if want_grams:
                    _add_grams(tile, block, filled, per_noise, weights, clip[here], reject[here], out)
                else:
                    _pull_rows(tile, filled, per_noise, leverage, clip[here], reject[here], sums[span, here])
                    add_dots(out[0], tile, block, height, rank, filled)


@leaf
def _pull_columns(
    tile: np.ndarray,
    width: int,
    per_noise: np.ndarray,
    clip: np.ndarray,
    reject: np.ndarray,
    trust: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Replace residuals by minus their pull, and add to each feature's sums."""
    for i in range(len(clip)):
        limit, end, counted = clip[i], reject[i], trust[i]
        # Two loops, because LLVM gives up on vectorising one that writes to six rows.
        for j in range(width):
            observed = abs(tile[i, j]) < _INFINITY
            size = abs(tile[i, j] * per_noise[j]) if observed else _ZERO
            inner = size if size < limit else limit
            sums[0, j] += _ONE if observed else _ZERO
            sums[1, j] += _ONE if size > _TWO * limit else _ZERO
            sums[2, j] += inner * (_TWO * (size if size < end else end) - inner)
        for j in range(width):
            observed = abs(tile[i, j]) < _INFINITY
            z = tile[i, j] * per_noise[j]
            size = abs(z) if abs(z) > _TINY else _TINY
            inner = size if size < limit else limit
            fading = end - size if size < end else _ZERO
            pull = (inner if inner < fading else fading) if observed else _ZERO
            sums[3, j] += counted * pull / size
            sums[4, j] += counted * pull * (size if size < end else _ZERO)
            tile[i, j] = -pull if z > _ZERO else pull


@kernel
def _column_sums(
    batch: np.ndarray,
    codes: np.ndarray,
    atoms: np.ndarray,
    noise: np.ndarray,
    clip: np.ndarray,
    reject: np.ndarray,
    gains: np.ndarray,
    trust: np.ndarray,
    change: np.ndarray,
    sums: np.ndarray,
    first: int,
    last: int,
) -> None:
    rank, n_features = atoms.shape
    tile = new_tile(TILE_ROWS, TILE_WIDTH)
    block = new_tile(padded(rank), TILE_WIDTH)
    per_noise = new_tile(1, TILE_WIDTH)[0]
    all_atoms, rows = np.arange(rank), np.arange(len(batch))
    for start in range(first * TILE_WIDTH, min(last * TILE_WIDTH, n_features), TILE_WIDTH):
        width = min(TILE_WIDTH, n_features - start)
        load(block, atoms, all_atoms, start, width)
        levels = noise[start : start + width]
        for j in range(width):
            per_noise[j] = _ONE / levels[j]
        moved, totals = new_tile(len(block), TILE_WIDTH), new_tile(len(sums), TILE_WIDTH)
        for row in range(0, len(batch), TILE_ROWS):
            here = slice(row, min(row + TILE_ROWS, len(batch)))
            height = here.stop - row
            load(tile, batch, rows[here], start, width)
            subtract_product(tile, codes[row:], block, height, rank, width)
            _pull_columns(tile, width, per_noise, clip[here], reject[here], trust[here], totals)
            subtract_product(moved, gains[row // TILE_ROWS], tile, rank, height, width)
        for k in range(rank):
            out = change[k, start : start + width]
            for j in range(width):
                out[j] = moved[k, j] * levels[j]
        for k in range(len(sums)):
            out = sums[k, start : start + width]
            for j in range(width):
                out[j] = totals[k, j]


@leaf
def _split_row(
    values: np.ndarray,
    residual: np.ndarray,
    noise: np.ndarray,
    cutoff: np.float32,
    per_unit: np.float32,
    outliers: np.ndarray,
    sums: np.ndarray,
) -> None:
    seen = flagged = infinite = score = unexplained = energy = _ZERO
    for j in range(len(values)):
        value, left = np.float32(values[j]), residual[j]
        observed = abs(value) < _INFINITY
        size = abs(left / noise[j]) if observed else _ZERO
        is_outlier = size > cutoff
        regular = observed & (not is_outlier)
        outliers[j] = left if is_outlier else _ZERO
        size = size if size < _LARGEST_SCORE else _LARGEST_SCORE
        left, kept = (left * per_unit if regular else _ZERO), (value * per_unit if regular else _ZERO)
        seen += _ONE if observed else _ZERO
        flagged += _ONE if is_outlier else _ZERO
        infinite += _ONE if abs(value) == _INFINITY else _ZERO
        score += size * size
        unexplained += left * left
        energy += kept * kept
    for k, total in enumerate((seen, flagged, infinite, score, unexplained, energy)):
        sums[k] += total


@kernel
def _split(
    batch: np.ndarray,
    codes: np.ndarray,
    atoms: np.ndarray,
    noise: np.ndarray,
    cutoff: np.float32,
    per_unit: np.float32,
    outliers: np.ndarray,
    sums: np.ndarray,
    first: int,
    last: int,
) -> None:
    rank, n_features = atoms.shape
    n_groups = (len(batch) + _GROUP - 1) // _GROUP
    tile = new_tile(TILE_ROWS, TILE_WIDTH)
    block = new_tile(padded(rank), TILE_WIDTH)
    all_atoms, rows = np.arange(rank), np.arange(len(batch))
    for item in range(first, last):
        span, top = item // n_groups, item % n_groups * _GROUP
        for start in range(span * _SPAN, min((span + 1) * _SPAN, n_features), TILE_WIDTH):
            width = min(TILE_WIDTH, n_features - start)
            there = slice(start, start + width)
            load(block, atoms, all_atoms, start, width)
            for row in range(top, min(top + _GROUP, len(batch)), TILE_ROWS):
                height = min(TILE_ROWS, len(batch) - row)
                load(tile, batch, rows[row : row + height], start, width)
                subtract_product(tile, codes[row:], block, height, rank, width)
                for i in range(row, row + height):
                    values, out = batch[i, there], outliers[i, there]
                    _split_row(values, tile[i - row], noise[there], cutoff, per_unit, out, sums[span, i])


def _read_only(array: np.ndarray) -> np.ndarray:
    """numba compiles again for a read-only array, so every input is passed as one."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def _pad(codes: np.ndarray) -> np.ndarray:
    n_rows, rank = codes.shape
    out = np.zeros((math.ceil(n_rows / TILE_ROWS) * TILE_ROWS, math.ceil(rank / 4) * 4), np.float32)
    out[:n_rows, :rank] = codes
    return out


def _items(n_rows: int, n_features: int) -> tuple[int, int]:
    n_spans = math.ceil(n_features / _SPAN)
    return n_spans, n_spans * math.ceil(n_rows / _GROUP)


def _over_rows(
    want_grams: bool,
    batch: np.ndarray,
    rows: np.ndarray,
    codes: np.ndarray,
    atoms: np.ndarray,
    *vectors: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Products as (span, tile, 1 or rank, row in the tile, padded rank), and the two sums of a sweep."""
    rank, n_features = atoms.shape
    n_spans, n_items = _items(len(rows), n_features)
    codes = _pad(codes)
    depth = rank if want_grams else 1
    products = np.zeros((n_spans, len(codes) // TILE_ROWS, depth, TILE_ROWS, codes.shape[1]), np.float32)
    sums = np.zeros((n_spans, len(rows), 2))
    inputs: tuple[Any, ...] = (
        _read_only(batch),
        rows,
        codes,
        _read_only(atoms),
        *map(_read_only, vectors),
        want_grams,
        products,
        sums,
    )
    run_ranges(partial(_row_sums, *inputs), n_items, len(rows) * n_features * depth)
    return products, sums.sum(axis=0)


@kernel
def _gather_grams(products: np.ndarray, grams: np.ndarray) -> None:
    for i in range(len(grams)):
        for k in range(grams.shape[1]):
            for span in range(len(products)):
                lower = products[span, i // TILE_ROWS, k, i % TILE_ROWS]
                for other in range(k + 1):
                    grams[i, k, other] += lower[other]
            for other in range(k):
                grams[i, other, k] = grams[i, k, other]


def sweep(
    batch: np.ndarray, rows: np.ndarray, codes: np.ndarray, *rest: np.ndarray
) -> tuple[np.ndarray, ...]:
    """See `reference.sweep`."""
    products, sums = _over_rows(False, batch, rows, codes, *rest)
    pull = products.sum(axis=0, dtype=np.float64).reshape(-1, products.shape[-1])
    return pull[: len(rows), : codes.shape[1]], sums[:, 0], sums[:, 1]


def curvature(batch: np.ndarray, rows: np.ndarray, codes: np.ndarray, *rest: np.ndarray) -> np.ndarray:
    """See `reference.curvature`."""
    grams = np.zeros((*codes.shape, codes.shape[1]))
    _gather_grams(_over_rows(True, batch, rows, codes, *rest)[0], grams)
    return grams


def summarise(
    batch: np.ndarray,
    codes: np.ndarray,
    atoms: np.ndarray,
    noise: np.ndarray,
    clip: np.ndarray,
    reject: np.ndarray,
    gains: np.ndarray,
    trust: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """See `reference.summarise`."""
    change, sums = np.empty(atoms.shape, np.float32), np.empty((5, len(noise)), np.float32)
    gains = _pad(gains)
    by_tile = gains.reshape(-1, TILE_ROWS, gains.shape[1]).transpose(0, 2, 1).copy()
    inputs: tuple[Any, ...] = (
        _read_only(batch),
        _pad(codes),
        *map(_read_only, (atoms, noise, clip, reject)),
        by_tile,
        _read_only(trust),
        change,
        sums,
    )
    n_blocks = math.ceil(len(noise) / TILE_WIDTH)
    run_ranges(partial(_column_sums, *inputs), n_blocks, batch.size)
    return change, sums


def split(
    batch: np.ndarray, codes: np.ndarray, atoms: np.ndarray, noise: np.ndarray, cutoff: float, unit: float
) -> tuple[np.ndarray, np.ndarray]:
    """See `reference.split`."""
    n_spans, n_items = _items(*batch.shape)
    outliers, sums = np.empty(batch.shape, np.float32), np.zeros((n_spans, len(batch), 6))
    arrays = _read_only(batch), _pad(codes), _read_only(atoms), _read_only(noise)
    inputs: tuple[Any, ...] = (*arrays, np.float32(cutoff), np.float32(1 / unit), outliers, sums)
    run_ranges(partial(_split, *inputs), n_items, batch.size)
    return outliers, sums.sum(axis=0)
