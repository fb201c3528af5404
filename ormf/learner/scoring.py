"""The outlier score: how improbable a sample is, on a scale where the model's own samples are about 1.

Three energies add up to it: of the residuals, of the codes, and of the distance to the nearest typical samples. The
last counts only in a table, whose outliers the model was fitted to as well, so that it may explain them.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

from ormf.batches import dense
from ormf.device import Device
from ormf.kernels import energy, order
from ormf.kernels.reference import Array
from ormf.learner.coding import Coder, Coding
from ormf.learner.model import Model
from ormf.learner.sizes import row_blocks

_IN_TIME = np.array([1, 0.4, 0])  # codes wander slowly, so they bring less news with each sample
_LEAST_ENERGIES = np.array(
    [0.1, 0.1, 0.01]
)  # data with no noise has none, and rounding is not to be magnified
_DISTANCE = 4.0  # how much more than its due the third energy counts in a table
_MOST_CHANGE = 4.0
_LEAST_ROWS = 8
_LEAST_TYPICAL, _MOST_TYPICAL, _TYPICAL_ENTRIES = 16, 128, 2**15


class Scales(NamedTuple):
    """A gauge as the kernels take it, under one model."""

    residuals: np.ndarray
    values: np.ndarray
    typical: np.ndarray | None
    """None if the distance does not count."""


@dataclass(frozen=True)
class Gauge:
    """How far ordinary samples really stray. A noise level describes only the middle of a feature's residuals.

    A feature that has not been observed has NaN."""

    tails: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """The size of each feature's residuals with their tails, in noise levels."""
    centre: np.ndarray = field(default_factory=lambda: np.zeros(0))
    spread: np.ndarray = field(default_factory=lambda: np.zeros((2, 0)))
    """Each feature's median, and its sizes below and above that, in the input's units."""
    typical: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    """Some samples from the three quarters that are nearest to the median, so that outliers find few of their kind."""
    weights: np.ndarray = field(default_factory=lambda: np.array([1.0, 1.0, 0.0]))
    """Of the three energies."""
    limit: float = 3.0
    """A score above this is past Tukey's far fence, or among the highest thousandth."""

    def scales(self, model: Model) -> Scales:
        whole = self.widened(model)
        rows = ((np.vstack([whole.centre, whole.typical]) - model.frame.centre) / model.noise).astype(
            np.float32
        )
        values = np.vstack([rows[0], model.noise / whole.spread], dtype=np.float32)
        typical = energy.fused_positions(rows, rows, values)[1:] if self.weights[2] else None
        return Scales((1 / whole.tails).astype(np.float32), values, typical)

    def widened(self, model: Model) -> Gauge:
        """With the model's word for the features that have not been measured."""
        frame, whole = model.frame, {}
        given = {
            "tails": 1,
            "centre": frame.centre,
            "spread": frame.spread * model.noise,
            "typical": frame.centre,
        }
        for name, new in given.items():
            old = getattr(self, name)
            blank = np.full((*old.shape[:-1], len(model.noise) - len(self.tails)), np.nan)
            whole[name] = np.where(np.isnan(old := np.hstack([old, blank])), new, old)
        return replace(self, **whole)  # type: ignore[arg-type]

    def score(self, energies: np.ndarray) -> np.ndarray:
        return np.sqrt((energies * self.weights).sum(axis=1)).astype(np.float32)


def energies(coder: Coder, coding: Coding, fit: Array, scales: Scales) -> np.ndarray:
    """The three of each sample, for each entry that it has."""
    return _energies(coder.device, coding.z, fit, _code_energy(coder, coding), scales)


def _code_energy(coder: Coder, coding: Coding) -> np.ndarray:
    return energy.energy(coding.u).sum(axis=1) * bool(coder.fallback)  # codes in a ball have no normal law


def _energies(device: Device, z: Array, fit: Array, codes: np.ndarray, scales: Scales) -> np.ndarray:
    put, is_fused = device.put, isinstance(z, np.ndarray)
    sums = energy.fused_sums if is_fused else energy.reference_sums
    count, residual = device.get(sums(z, fit, put(scales.residuals))).T
    found = np.stack([residual, codes, 0 * codes], axis=1) / np.maximum(count, 1)[:, None]
    if scales.typical is not None:
        positions = energy.fused_positions if is_fused else energy.reference_positions
        distances = _distances(positions(z, fit, put(scales.values)), put(scales.typical))
        found[:, 2] = device.get(distances) * (count > 0)
    return found


def _distances(positions: Array, typical: Array) -> Array:
    """The mean square to the nearest eighth of `typical`, or to the median if there are none. It is the distance to
    a measure (Chazal, Cohen-Steiner and Mérigot, 2011), which follows any shape and overlooks a small cluster."""
    xp, (count, width) = array_namespace(positions), typical.shape
    squares = xp.vecdot(positions, positions)
    if count:
        rest = positions @ (-2 * typical.T)
        rest += xp.vecdot(typical, typical)
        # The nearest of all may be the sample itself.
        squares += xp.mean(xp.sort(rest, axis=1, stable=False)[:, 1 : 1 + count // 8], axis=1)
    return xp.clip(squares, min=0.0) / width


def gauge_size(n_features: int) -> int:
    """How many samples to measure on."""
    return int(np.clip(2**20 // n_features, 2 * _LEAST_ROWS, 4096))


def sizes(values: np.ndarray) -> np.ndarray:
    """Each column's root mean square, with its few largest values cut down to the next one. At least 1."""
    sizes, observed = np.nan_to_num(np.abs(values), copy=False), np.count_nonzero(values == values, axis=0)
    place = max(len(values) - 3 - len(values) // 1000, 0)
    np.minimum(sizes, np.partition(sizes, place, axis=0)[place], out=sizes)
    return np.maximum(np.sqrt(np.einsum("ij,ij->j", sizes, sizes, dtype=float) / np.maximum(observed, 1)), 1)


def measure(coder: Coder, rows: np.ndarray, is_timed: bool, earlier: Gauge, share: float) -> Gauge:
    """On `rows`, which stand for this `share` of all that was learned. `earlier` stands for the rest."""
    model, get = coder.model, coder.device.get
    rows = dense(rows)
    rows = rows[np.isfinite(rows).any(axis=1)]
    if len(rows) < _LEAST_ROWS:
        return earlier
    (z, fit), codes = np.empty((2, *rows.shape), np.float32), np.empty(len(rows))
    for block in row_blocks(rows.shape, coder.device):
        coding = coder(rows[block])
        z[block], fit[block], codes[block] = get(coding.z), get(coding.fit()), _code_energy(coder, coding)
    middle = order.medians(order.sorted_columns(z)).astype(np.float32)
    spread = np.stack([sizes(np.maximum(side * (z - middle), 0)) for side in (-(2**0.5), 2**0.5)])
    centre, none = model.frame.centre + middle * model.noise, np.zeros((0, len(middle)))
    gauge = Gauge(sizes(z - fit), centre, spread * model.noise, none, np.array([1, 1, not is_timed]))
    is_minor = share < 0.8 and len(earlier.tails) > 0
    if is_minor:
        earlier = earlier.widened(model)
        tails, spread = (
            _blended(old**2, new**2, share) ** 0.5
            for old, new in ((earlier.tails, gauge.tails), (earlier.spread, gauge.spread))
        )
        moved = np.clip(gauge.centre - earlier.centre, -earlier.spread[0], earlier.spread[1])
        gauge = replace(gauge, tails=tails, centre=earlier.centre + share * moved, spread=spread)
    if not is_timed:
        typical = _typical(model, z, fit, gauge.scales(model))
        if is_minor and len(earlier.typical):
            typical = np.vstack([typical[: int(np.ceil(share * len(earlier.typical)))], earlier.typical])
        count = min(len(typical), _MOST_TYPICAL, _TYPICAL_ENTRIES // len(middle))
        gauge = replace(gauge, typical=typical[: count * (count >= _LEAST_TYPICAL)].copy())
    found = _energies(Device(), z, fit, codes, gauge.scales(model))
    weights = _IN_TIME if is_timed else _table_weights(found)
    weights = weights / max(float(np.median(found @ weights)), float(_LEAST_ENERGIES @ weights))
    lower, upper, rare = np.quantile(np.sqrt(found @ weights), [0.25, 0.75, 0.999])
    own = np.r_[weights, max(min(upper + 3 * (upper - lower), rare), 1)]
    own = _blended(np.r_[earlier.weights, earlier.limit], own, share) if is_minor else own
    known = np.where(model.known, 1, np.nan)
    measured = (each * known for each in (gauge.tails, gauge.centre, gauge.spread, gauge.typical))
    return Gauge(*measured, weights=own[:3], limit=float(own[3]))  # type: ignore[misc]


def _typical(model: Model, z: np.ndarray, fit: np.ndarray, scales: Scales) -> np.ndarray:
    """In no order, and with their gaps filled."""
    positions = energy.fused_positions(z, fit, scales.values)
    nearer = np.argsort(np.vecdot(positions, positions), kind="stable")[: 3 * len(z) // 4]
    rows = np.random.default_rng(0).permutation(np.sort(nearer))[:_MOST_TYPICAL]
    return model.frame.centre + np.where(np.isnan(z[rows]), fit[rows], z[rows]) * model.noise


def _table_weights(found: np.ndarray) -> np.ndarray:
    """An energy counts by its degrees of freedom, 2 mean² / variance. Where the model fits as it should, the
    residuals have nearly all."""
    views = np.stack([found[:, 0] + found[:, 1], found[:, 2]])
    views = np.minimum(views, np.quantile(views, 0.99, axis=1, keepdims=True))
    joint, distance = (views.mean(axis=1) + 1e-3) / (views.var(axis=1) + 1e-6)
    return np.array([joint, joint, _DISTANCE * distance])


def _blended(old: np.ndarray, new: np.ndarray, share: float) -> np.ndarray:
    """One run of faulty samples moves it little."""
    return (1 - share) * old + share * np.clip(new, old / _MOST_CHANGE, old * _MOST_CHANGE)
