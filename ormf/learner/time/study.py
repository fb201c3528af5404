"""Learning a `Timing` when a segment ends: measure the dynamics, and try them on entries that are hidden."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ormf.batches import Range
from ormf.kernels.threads import map_pieces
from ormf.learner.gaussian_encoder import GaussianEncoder
from ormf.learner.holdout import like_gaps
from ormf.learner.losses import CUTOFF
from ormf.learner.time import filling
from ormf.learner.time.dynamics import Dynamics
from ormf.learner.time.filling import Timing
from ormf.learner.time.series import Series

_RECENT_ENTRIES, _MEASURED_ENTRIES, _TRIED_ENTRIES = 2**19, 2**20, 2**17
_LEAST_ROWS = 16
_MOST_WINDOWS, _SHORTEST_WINDOW = 4, 2048
_GROWTH = 0.1  # of the rows that have been measured, which is worth measuring again for
_SLACK = 1.05  # of the error without time, which the hidden entries flatter, since the atoms have seen them
_LEAST_TIMED = 0.1  # of the variance
_NINE_IN_TEN, _STRETCHES, _USUAL_LOG_FACTOR = 1.645, 8, 0.2


def recent_size(n_features: int) -> int:
    """Return how many of the last rows are held from one run to the next."""
    return int(np.clip(_RECENT_ENTRIES // n_features, 4, 2**15))


def windows(start: int, stop: int, n_features: int) -> list[Range]:
    """Return the runs of rows to measure: all of a short segment, and else some that are spread up to its end."""
    count = max(min(_MEASURED_ENTRIES // n_features, 2**16), _LEAST_ROWS)
    if stop - start <= count:
        return [(start, stop)]
    n_windows = int(np.clip(count // _SHORTEST_WINDOW, 1, _MOST_WINDOWS))
    ends = (stop - (stop - start) * k // n_windows for k in reversed(range(n_windows)))
    return [(end - count // n_windows, end) for end in ends]


def is_due(timing: Timing, encoder: GaussianEncoder, n_new: int) -> bool:
    """Tell whether the rows that have come, or a change of the model, call for measuring."""
    pending, n_features = timing.n_pending + n_new, len(encoder.model.noise)
    if not (timing.dynamics and _suits(timing.dynamics, encoder)):
        return True
    return pending >= min(_GROWTH * timing.dynamics.n_rows, recent_size(n_features) / 2)


def _suits(dynamics: Dynamics, encoder: GaussianEncoder) -> bool:
    return (dynamics.lift.shape[1], len(dynamics.scales)) == encoder.model.atoms.shape


def _is_several_series(series: Series) -> bool:
    """Tell whether many rows go back to a time that has had a row, as those of a second site do."""
    times = series.times[np.isfinite(series.values).any(axis=1)]
    is_again = np.ones(len(times), bool)
    is_again[np.unique(times, return_index=True)[1]] = False
    return bool(np.count_nonzero(is_again & (times < np.maximum.accumulate(times))) > len(times) / 10)


def _memory(encoder: GaussianEncoder, pieces: Sequence[tuple[Series, np.ndarray]]) -> np.ndarray:
    sums = np.zeros((2, len(encoder.model.noise)))
    for series, codes in pieces:
        levels = filling.residual_levels(encoder, encoder.domain.readings(series.values), codes)[1]
        is_pair = (np.abs(levels[1:]) < CUTOFF) & (np.abs(levels[:-1]) < CUTOFF)
        now, before = np.where(is_pair, levels[1:], 0), np.where(is_pair, levels[:-1], 0)
        sums += np.einsum("ij,ij->j", now, before), np.einsum("ij,ij->j", now, now) + 1e-9
    # A few rows say little of one feature, so each is drawn towards all.
    return np.asarray((sums[0] + 10 * sums[0].sum() / sums[1].sum()) / (sums[1] + 10))


def tried(
    encoder: GaussianEncoder, timing: Timing, series: Series, optimism: float, rng: np.random.Generator
) -> Timing:
    """Fill entries of the last rows that are hidden for the purpose, with time and without, and keep what is better.

    The atoms have seen those entries, so the errors on them are multiplied by the learner's `optimism`."""
    series, model = series.tail(max(_TRIED_ENTRIES // series.values.shape[1], 4 * _LEAST_ROWS)), encoder.model
    truth = encoder.domain.readings(series.values)
    hidden = like_gaps(~np.isfinite(truth), rng) & model.known & (encoder(series.values).outliers == 0)
    if np.count_nonzero(hidden) < _LEAST_ROWS:
        return timing
    series, columns = (
        replace(series, values=np.where(hidden, np.float32(np.nan), series.values)),
        np.nonzero(hidden)[1],
    )
    ways = [
        replace(timing, uses_time=each, error_factor=1.0) for each in (False, True)[: 1 + timing.uses_time]
    ]
    fills = [filling.encode(encoder, each, series, slice(0, len(series)))[1] for each in ways]
    misses = [
        np.abs(encoder.domain.readings(each.values) - truth)[hidden].astype(float) for each in fills if each
    ]
    spread = (model.whitened.spread * model.noise)[columns]
    plain_error, timed_error = (np.minimum(misses[k] / spread, 2).mean() for k in (0, -1))
    best = -int(timed_error < _SLACK * plain_error)
    chosen, both = (
        fills[best],
        np.stack([misses[best], np.abs(truth[hidden] - model.whitened.centre[columns])]),
    )
    assert chosen is not None
    plain, relative = (
        np.sqrt(np.mean(each**2, axis=1)) for each in (both, np.minimum(both / spread, CUTOFF))
    )
    factor = _error_factor(misses[best] / np.maximum(chosen.errors[hidden], 1e-30))
    held_out = np.r_[plain, relative[0] / (relative[1] or 1)] * [optimism, 1, optimism]
    return replace(ways[best], error_factor=factor * optimism, held_out=held_out)


def _error_factor(ratios: np.ndarray) -> float:
    """Return what makes nine in ten of these misses, in standard errors and in order of time, smaller than 1.645.

    Misses in one outage go together, so it is drawn towards 1 by how much stretches of them differ."""
    whole, *parts = (
        np.log(np.quantile(each, 0.9) / _NINE_IN_TEN + 1e-9)
        for each in (ratios, *np.array_split(ratios, _STRETCHES))
    )
    return float(np.exp(whole / (1 + np.var(parts, ddof=1) / _STRETCHES / _USUAL_LOG_FACTOR**2)))


def measured(
    encoder: GaussianEncoder,
    timing: Timing,
    recent: Series,
    new: Sequence[Series],
    share: float,
    optimism: float,
    rng: np.random.Generator,
) -> Timing:
    """Add the windows of a segment, which stands for this `share` of all that was learned. `recent` precedes them."""
    earlier = timing.dynamics if timing.dynamics and _suits(timing.dynamics, encoder) else None
    # While all rows are still at hand, they are measured afresh, under the model as it is now.
    earlier = earlier if len(recent) >= recent_size(len(encoder.model.noise)) else None
    pieces = [recent + new[0]] if len(new) == 1 else list(new)
    if _is_several_series(pieces[-1]):
        return tried(encoder, Timing(), pieces[-1], optimism, rng)
    pieces = [each[np.argsort(each.times, kind="stable")] for each in pieces]
    if len(pieces[-1]) < _LEAST_ROWS:
        return Timing()
    with_codes = map_pieces(lambda each: (each, encoder.codes(each.values)), pieces)
    memory = _memory(encoder, with_codes)
    coded = map_pieces(
        lambda each: filling.coded(encoder, filling.without_spikes(encoder, memory, *each)), with_codes
    )
    if earlier:
        known = max(len(recent) - timing.n_pending, 0) * (len(new) == 1)
        count = sum(map(len, pieces)) - known
        kept = min(count * (1 - share) / share / earlier.n_rows, 1)
        dynamics = (earlier * kept).with_windows(encoder.model, coded, known)
    else:
        dynamics = Dynamics.begun(encoder.model, coded)
    timing = Timing(dynamics, memory, uses_time=dynamics.shares(encoder.model).sum() > _LEAST_TIMED)
    # Trying a few rows of very wide data would cost more than the rest of a job that has nothing to fill.
    is_costly = len(memory) * 4 * _LEAST_ROWS > _TRIED_ENTRIES and not encoder.lacks_readings(
        pieces[-1].values
    )
    return timing if is_costly else tried(encoder, timing, pieces[-1], optimism, rng)
