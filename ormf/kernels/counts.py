"""The kernels of `reference_counts` for CSR. Their time follows the stored entries, among which NaN is a gap.

Counts come in clumps, and the clumps are Poisson events. That is the negative binomial whose variance is its mean
times a dispersion, the one kind of overdispersion under which the zeros need no visit.
"""

from __future__ import annotations

import numpy as np

from ormf.kernels.compiling import kernel, leaf
from ormf.kernels.reference_counts import ANSCOMBE, LEAST_EXPOSURE, LEAST_FIT, TRUSTING_SWEEPS
from ormf.kernels.tiles import new_tile

_ZERO, _ONE, _HALF, _EIGHT, _TINY, _ANSCOMBE = map(np.float32, (0, 1, 0.5, 8, 1e-30, ANSCOMBE))
_LANES = 32  # a sample is padded with zeros to whole vectors
_COUNTS, _DISPERSIONS, _RATES, _KEPT, _RATIOS = range(5)


@kernel
def events_per_count(dispersion: np.float32) -> np.float32:
    """About log(dispersion) / (dispersion − 1), in a form that vectorises and does not cancel."""
    root = np.sqrt(dispersion)
    fourth = np.sqrt(root) + _ONE
    return _EIGHT / (fourth * fourth * (root + _ONE))


@leaf
def _weigh(work: np.ndarray, size: int, cutoff: np.float32) -> None:
    for p in range(size):
        count, dispersion, rate = work[_COUNTS, p], work[_DISPERSIONS, p], work[_RATES, p]
        root = np.sqrt(rate + _ANSCOMBE * dispersion) + _HALF * cutoff * np.sqrt(dispersion)
        room, excess = root * root - _ANSCOMBE * dispersion - rate, count - rate
        share = room / excess
        work[_KEPT, p] = rate + room * share * share if excess > room else count
    for p in range(size):
        count, extra, rate = work[_KEPT, p], work[_DISPERSIONS, p] - _ONE, work[_RATES, p]
        first = count if count < _ONE else _ONE
        others = (count - first) / (rate + _HALF * extra)
        work[_RATIOS, p] = first / rate + others * events_per_count(_ONE + others * extra)


@leaf
def _mix(codes: np.ndarray, local: np.ndarray, rates: np.ndarray, size: int) -> None:
    for p in range(size):
        rates[p] = np.float32(LEAST_FIT)
    for k in range(len(codes)):
        code = codes[k]
        for p in range(size):
            rates[p] += code * local[k, p]


@leaf
def _sweep(
    codes: np.ndarray,
    local: np.ndarray,
    ratios: np.ndarray,
    size: int,
    own: np.ndarray,
    run: int,
    toll: np.float32,
) -> tuple[np.float32, np.bool]:
    """A step of EM from the codes ahead, and momentum. Returns how far it went, and whether it had overshot."""
    exposure, prior, ahead, events, whole = own[0], own[1], own[2], own[3], own[4]
    total, lent = _ZERO, _TINY
    for k in range(len(codes)):
        pull = _ZERO
        for p in range(size):
            pull += local[k, p] * ratios[p]
        given = ahead[k] * pull
        events[k] = given * given / (given + toll + _TINY) + prior[k]
        total, lent = total + given, lent + prior[k]
    kept = events.sum() - lent
    moved, along, momentum = _ZERO, _ZERO, np.float32(run / (run + 3))
    for k in range(len(codes)):
        new = events[k] * total / (kept * exposure[k] + lent * whole[k])
        metric = (new - codes[k]) / (new + codes[k] + _TINY) * exposure[k]
        moved, along = moved + metric * (new - codes[k]), along + metric * (new - ahead[k])
        ahead[k], codes[k] = max(new + momentum * (new - codes[k]), _HALF * new), new
    return moved, along < 0


@kernel
def code_counts(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    features: np.ndarray,
    exposure: np.ndarray,
    prior: np.ndarray,
    codes: np.ndarray,
    limits: tuple[int, float, float, float],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Improve `codes`, of which a row of zeros starts afresh. Returns each entry's rate and what is kept of it, and
    `reference_counts.feature_sums`.

    A row of `features` has a feature's part in each atom, its dispersion, and its events per count. `exposure` is
    the events in each whole atom. The `limits` are the most sweeps, their tolerance, the cutoff for bursts, and a toll
    in events on each atom that a sample uses. A sample's rows are gathered once, and all its sweeps run on that copy.
    """
    (sweeps, tolerance, cutoff, toll), rank, longest = limits, len(prior), _LANES
    for i in range(len(codes)):
        longest = max(longest, indptr[i + 1] - indptr[i] + _LANES)
    local, work = new_tile(rank, longest // _LANES * _LANES), new_tile(5, longest // _LANES * _LANES)
    work.fill(1)
    own, rates, kept = np.empty((5, rank), np.float32), np.empty_like(values), np.empty_like(values)
    sums = np.zeros((len(features), rank + 5))
    for i in range(len(codes)):
        span, row = slice(indptr[i], indptr[i + 1]), codes[i]
        for k in range(rank):
            own[0, k], own[1, k], own[2, k], own[4, k] = exposure[k], prior[k], row[k], exposure[k]
        size, total = _gather(indices[span], values[span], features, local, work, own[0])
        trusting, run = 0, 0
        for k in range(rank):
            own[0, k] = max(own[0, k], np.float32(LEAST_EXPOSURE) * exposure[k])
        if row.sum() == 0:
            trusting = TRUSTING_SWEEPS
            for k in range(rank):
                own[2, k] = row[k] = total / (rank * own[0, k])
        for sweep in range(sweeps):
            _mix(own[2], local, work[_RATES], size)
            _weigh(work, size, np.float32(1e15 if sweep < trusting else cutoff))
            moved, has_overshot = _sweep(row, local, work[_RATIOS], size, own, run, np.float32(toll))
            run = 0 if has_overshot else run + 1
            if moved < tolerance and sweep > trusting:
                break
        _mix(row, local, work[_RATES], size)
        _weigh(work, size, np.float32(cutoff))
        _add(indices[span], values[span], features, row, work, sums, rates[span], kept[span])
    return rates, kept, sums


@leaf
def _gather(
    indices: np.ndarray,
    values: np.ndarray,
    features: np.ndarray,
    local: np.ndarray,
    work: np.ndarray,
    exposure: np.ndarray,
) -> tuple[int, np.float32]:
    """Takes the gaps out of `exposure`. Returns the padded size, and about how many events there are."""
    rank, size, total = len(local), -(-len(values) // _LANES) * _LANES, _ZERO
    for p in range(len(values)):
        j, value = np.uint32(indices[p]), values[p]
        for k in range(rank):
            local[k, p] = features[j, k]
        if value != value:
            value = _ZERO
            for k in range(rank):
                exposure[k] -= features[j, k] * features[j, rank + 1]
        work[_COUNTS, p], work[_DISPERSIONS, p] = value, features[j, rank]
        total += value * features[j, rank + 1]
    for p in range(len(values), size):
        work[_COUNTS, p] = 0
    return size, total


@leaf
def _add(
    indices: np.ndarray,
    values: np.ndarray,
    features: np.ndarray,
    codes: np.ndarray,
    work: np.ndarray,
    sums: np.ndarray,
    rates: np.ndarray,
    kept: np.ndarray,
) -> None:
    """Add one sample to `reference_counts.feature_sums`."""
    rank = len(codes)
    for p in range(len(values)):
        j, count, rate, ratio = np.uint32(indices[p]), work[_KEPT, p], work[_RATES, p], work[_RATIOS, p]
        rates[p], kept[p] = rate, count
        if values[p] != values[p]:
            count, ratio = rate, features[j, rank + 1]
            sums[j, rank] += 1
            sums[j, rank + 2] += rate
        else:
            sums[j, rank + 1] += count < values[p]
            sums[j, rank + 4] += count
        sums[j, rank + 3] += count * (count - rate - rate)
        for k in range(rank):
            sums[j, k] += ratio * codes[k]


@kernel
def rates_at(rows: np.ndarray, columns: np.ndarray, codes: np.ndarray, atoms: np.ndarray) -> np.ndarray:
    """Some entries of codes @ atoms."""
    rates = np.zeros(len(rows))
    for p in range(len(rows)):
        for k in range(len(atoms)):
            rates[p] += codes[rows[p], k] * atoms[k, columns[p]]
    return rates
