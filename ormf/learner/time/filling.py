"""Encoding with time: peaks are told from spikes, gaps are filled from both sides, and the future is a gap."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from ormf.batches import batches
from ormf.kernels.pivoting import nearest_nonneg
from ormf.learner.coder import code
from ormf.learner.encoding import Encoding
from ormf.learner.fills import Fills, in_gaps
from ormf.learner.gaussian_encoder import GaussianEncoder
from ormf.learner.losses import RobustLoss
from ormf.learner.time.dynamics import Coded, Dynamics
from ormf.learner.time.series import Series
from ormf.learner.time.smoother import WINDOW_ENTRIES, smooth

_LEAST_MEMORY = 0.25  # of a feature whose residuals follow on from each other
_NEARER = 0.8  # under 1, so that two spikes in a row do not vouch for each other
_GROSS = 8.0  # times a feature's cutoff or spread, past which a value is a fault however long it lasts
_WILD = 16.0  # noise levels, past which a value, real or not, would mislead a Gaussian smoother
_LEAST_SQUARES = RobustLoss(core=1e6)


def margin(n_features: int) -> int:
    """Return how many rows on each side of a minibatch have a say in its gaps."""
    return int(np.clip(WINDOW_ENTRIES // 8 // n_features, 4, 512))


@dataclass(frozen=True)
class Timing:
    """All that is known of an input's gaps and of its course in time. The default knows nothing."""

    dynamics: Dynamics | None = None
    memory: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """Each feature's correlation between one ordinary residual and the next."""
    uses_time: bool = False
    """Whether time explains some of the variance, and filled hidden entries as well as each row by itself did."""
    error_factor: float = 1.0
    """What standard errors are multiplied by, so that ±1.645 of them held nine in ten of those entries."""
    held_out: np.ndarray = field(default_factory=lambda: np.full(3, np.nan))
    """As `holdout.errors`, on those entries."""
    n_pending: int = 0
    """The last rows, which have not been measured yet."""


def _peaks(
    encoder: GaussianEncoder,
    memory: np.ndarray,
    values: np.ndarray,
    residuals: np.ndarray,
    which: np.ndarray,
    is_waking: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of the entries `which` that are nearer to their neighbours than their fit is.

    In the features marked `is_waking`, that is enough, whatever their size."""
    rows, columns = np.divmod(np.flatnonzero(which), which.shape[1])
    model, sizes, sides = (
        encoder.model,
        residuals[rows, columns].astype(float),
        np.stack([rows - 1, rows + 1]),
    )
    neighbours = values[sides % len(values), columns].astype(float)
    is_there = (sides >= 0) & (sides < len(values)) & np.isfinite(neighbours)
    apart = values[rows, columns] - np.sum(neighbours, axis=0, where=is_there) / np.maximum(
        is_there.sum(axis=0), 1
    )
    is_near = is_there.any(axis=0) & (np.abs(apart) < _NEARER * np.abs(apart - sizes))
    gross = _GROSS * np.maximum(encoder.scales.limits[2:].max(axis=0), model.whitened.spread) * model.noise
    is_peak = is_near & (memory[columns] > _LEAST_MEMORY) & (np.abs(sizes) < gross[columns])
    is_peak |= is_near & is_waking[columns]
    return rows[is_peak], columns[is_peak]


def residual_levels(
    encoder: GaussianEncoder, values: np.ndarray, codes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the residuals of `Domain.readings` in the input's units, and the same over the noise at their level."""
    fit, model = codes @ encoder.dictionary, encoder.model
    residuals = np.where(np.isfinite(values) & model.known, values - fit, np.nan)
    return residuals, residuals / (model.noise * np.maximum(encoder.noise_at(fit), 1)).astype(np.float32)


def without_spikes(encoder: GaussianEncoder, memory: np.ndarray, series: Series, codes: np.ndarray) -> Series:
    """Return the readings with a gap for each wild one, which says little of its neighbours."""
    values = encoder.domain.readings(series.values)
    residuals, levels = residual_levels(encoder, values, codes)
    is_spike = np.abs(levels) > _WILD
    is_spike[_peaks(encoder, memory, values, residuals, is_spike, np.zeros(len(memory), bool))] = False
    return replace(series, values=np.where(is_spike | np.isnan(residuals), np.float32(np.nan), values))


def coded(encoder: GaussianEncoder, series: Series) -> Coded:
    """Code rows that have no spikes. The series of the dynamics are linear in the values, so no entry loses weight."""
    model = replace(
        encoder.model,
        loss=_LEAST_SQUARES,
        regimes=np.zeros(0),
        prior=replace(encoder.model.prior, nonneg=False),
    )
    size = max(WINDOW_ENTRIES // len(model.noise), 16)
    return Coded(
        series,
        np.vstack([code(model, series.values[slice(*each)]).codes for each in batches(0, len(series), size)]),
    )


def smoothed(encoder: GaussianEncoder, dynamics: Dynamics, series: Series, rows: np.ndarray) -> Fills:
    """Smooth a series that has no spikes, and return the estimates and their errors in these rows."""
    means, errors = smooth(encoder.model, dynamics, coded(encoder, series))
    return Fills(means[rows], errors[rows] * encoder.noise_at(means[rows]))


def estimates(encoder: GaussianEncoder, dynamics: Dynamics, series: Series, wanted: np.ndarray) -> Fills:
    """Smooth rows that have no spikes, in windows with margins. Windows with none of the `wanted` rows stay NaN."""
    n_features = series.values.shape[1]
    found = Fills(*np.full((2, *series.values.shape), np.nan, encoder.dtype))
    reach = margin(n_features)
    count = -(-len(series) // max(WINDOW_ENTRIES // n_features, 8 * reach))
    for rows in np.array_split(np.arange(len(series)), count):
        if len(rows := rows[wanted[rows]]):
            first = max(rows[0] - reach, 0)
            window = series[first : rows[-1] + 1 + reach]
            found.values[rows], found.errors[rows] = smoothed(encoder, dynamics, window, rows - first)
    return found


def _recoded(
    encoder: GaussianEncoder, encoding: Encoding, raw: np.ndarray, rows: np.ndarray, completed: np.ndarray
) -> None:
    """Give these rows the codes of their completed values, and their outliers the residuals that follow."""
    model, whitened = encoder.model, encoder.model.whitened
    precision = whitened.gram + np.eye(model.rank)
    u = np.nan_to_num((completed - whitened.centre) / model.noise) @ whitened.basis.T / precision.diagonal()
    codes, inverse = whitened.origin + u @ whitened.lift, np.linalg.pinv(whitened.lift, rcond=1e-9)
    codes = nearest_nonneg(inverse @ precision @ inverse.T, codes) if model.prior.nonneg else codes
    encoding.codes[rows] = encoder.stored(codes)
    residuals, is_outlier = (
        raw[rows] - encoding.codes[rows] @ encoder.dictionary,
        encoding.outliers[rows] != 0,
    )
    encoding.outliers[rows] = np.where(is_outlier, residuals, 0)
    is_regular = np.isfinite(residuals) & ~is_outlier & model.known
    encoding.largest[rows] = np.max(np.abs(residuals) / model.noise, axis=1, where=is_regular, initial=0)


def _keep_peaks(
    encoder: GaussianEncoder, memory: np.ndarray, values: np.ndarray, encoding: Encoding
) -> Encoding:
    """A feature that has never moved has no noise to judge by, so a change in it that lasts is real."""
    model = encoder.model
    is_waking = (model.noise < 2 * model.floor) & (model.whitened.spread < 1.1) & (memory != 0).any()
    if not (encoding.totals.outliers and (is_waking | (memory > _LEAST_MEMORY)).any()):
        return encoding
    peaks = _peaks(
        encoder, memory, encoder.domain.readings(values), encoding.outliers, encoding.outliers != 0, is_waking
    )
    return encoder.without_outliers(encoding, *peaks)


def encode(
    encoder: GaussianEncoder, timing: Timing, series: Series, own: slice
) -> tuple[Encoding, Fills | None]:
    """Encode the rows `own` of a series. The others are their neighbours, and any may be out of order."""
    raw, memory = series.values[own], np.pad(timing.memory, (0, series.values.shape[1] - len(timing.memory)))
    encoding = _keep_peaks(encoder, memory, raw, encoder(raw))
    if not (timing.dynamics and timing.uses_time and encoder.lacks_readings(raw)):
        return encoding, encoder.fills(raw, encoding, timing.error_factor)
    before, after = (
        encoder.codes(each) if len(each) else encoding.codes[:0]
        for each in (series.values[: own.start], series.values[own.stop :])
    )
    order = np.argsort(series.times, kind="stable")
    clean = without_spikes(encoder, memory, series[order], np.vstack([before, encoding.codes, after])[order])
    is_gap, places = ~np.isfinite(raw) & encoder.model.known, np.argsort(order)[own]
    rows, wanted = (
        np.flatnonzero((is_gap | encoder.domain.is_code(raw)).any(axis=1)),
        np.zeros(len(series), bool),
    )
    wanted[places[rows]] = True
    means, errors = (each[places] for each in estimates(encoder, timing.dynamics, clean, wanted))
    readings = clean.values[places[rows]]
    _recoded(
        encoder,
        encoding,
        raw,
        rows,
        np.where(np.isnan(readings) | (encoding.outliers[rows] != 0), means[rows], readings),
    )
    return encoding, in_gaps(
        is_gap, means, errors * timing.error_factor, encoder.bounds
    ) if is_gap.any() else None
