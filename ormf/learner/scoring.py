"""The outlier score: how improbable a sample is, on a scale where the model's own samples are about 1.

Three energies add up to it: of the residuals, of the codes, and of each feature alone. The last counts only in a
table, whose outliers the model was fitted to as well, so that it may explain them.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from ormf.batches import dense
from ormf.kernels import energy, order
from ormf.kernels.reference import Array
from ormf.learner.coding import Coder, Coding
from ormf.learner.model import Model
from ormf.learner.sizes import row_blocks

_IN_TIME = np.array([1, 0.4, 0])  # codes wander slowly, so they bring less news with each sample
_ALONE = 4.0  # how much more than its due the third energy counts in a table
_MOST_CHANGE = 4.0
_LEAST_ROWS = 8


@dataclass(frozen=True)
class Gauge:
    """How far ordinary samples really stray. A noise level describes only the middle of a feature's residuals."""

    tails: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """The size of each feature's residuals with their tails, in noise levels."""
    centre: np.ndarray = field(default_factory=lambda: np.zeros(0))
    spread: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """Each feature's median, and its size about that, in the input's units."""
    weights: np.ndarray = field(default_factory=lambda: np.array([1.0, 1.0, 0.0]))
    """Of the three energies."""
    limit: float = 3.0
    """A score above this is past Tukey's far fence, or among the highest thousandth."""

    def scales(self, model: Model) -> np.ndarray:
        """As the kernels take them."""
        whole = self.widened(model)
        centre = (whole.centre - model.frame.centre) / model.noise
        return np.stack([1 / whole.tails, centre, model.noise / whole.spread], dtype=np.float32)

    def widened(self, model: Model) -> Gauge:
        """With the model's word for the features that have not been measured."""
        count, frame = len(self.tails), model.frame
        given = np.ones(len(model.noise)), frame.centre, frame.spread * model.noise
        own = self.tails, self.centre, self.spread
        tails, centre, spread = (np.r_[old, new[count:]] for old, new in zip(own, given, strict=True))
        return replace(self, tails=tails, centre=centre, spread=spread)

    def score(self, energies: np.ndarray) -> np.ndarray:
        return np.sqrt((energies * self.weights).sum(axis=1)).astype(np.float32)


def energies(coder: Coder, coding: Coding, fit: Array, scales: np.ndarray) -> np.ndarray:
    """The three of each sample, for each entry that it has."""
    device = coder.device
    sums = energy.fused_sums if isinstance(fit, np.ndarray) else energy.reference_sums
    return _per_entry(device.get(sums(coding.z, fit, device.put(scales))), _code_energy(coder, coding))


def _code_energy(coder: Coder, coding: Coding) -> np.ndarray:
    return energy.energy(coding.u).sum(axis=1) * bool(coder.fallback)  # codes in a ball have no normal law


def _per_entry(sums: np.ndarray, codes: np.ndarray) -> np.ndarray:
    count, residual, alone = sums.T
    return np.stack([residual, codes, alone], axis=1) / np.maximum(count, 1)[:, None]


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
    z, fit, codes = np.empty(rows.shape, np.float32), np.empty(rows.shape, np.float32), np.empty(len(rows))
    for block in row_blocks(rows.shape, coder.device):
        coding = coder(rows[block])
        z[block], fit[block] = get(coding.z), get(coding.fit())
        codes[block] = _code_energy(coder, coding)
    middle = order.medians(order.sorted_columns(z)).astype(np.float32)
    gauge = Gauge(sizes(z - fit), model.frame.centre + middle * model.noise, sizes(z - middle) * model.noise)
    is_minor = share < 0.8 and len(earlier.tails) > 0
    if is_minor:
        earlier = earlier.widened(model)
        tails, spread = (
            _blended(old**2, new**2, share) ** 0.5
            for old, new in ((earlier.tails, gauge.tails), (earlier.spread, gauge.spread))
        )
        moved = np.clip(gauge.centre - earlier.centre, -earlier.spread, earlier.spread)
        gauge = Gauge(tails, earlier.centre + share * moved, spread)
    found = _per_entry(energy.fused_sums(z, fit, gauge.scales(model)), codes)
    weights = _IN_TIME if is_timed else _table_weights(found)
    # Data with no noise has no energy, and its rounding errors are not to be magnified.
    weights = weights / max(float(np.median(found @ weights)), 0.1 * weights.sum())
    lower, upper, rare = np.quantile(np.sqrt(found @ weights), [0.25, 0.75, 0.999])
    own = np.r_[weights, max(min(upper + 3 * (upper - lower), rare), 1)]
    own = _blended(np.r_[earlier.weights, earlier.limit], own, share) if is_minor else own
    return replace(gauge, weights=own[:3], limit=float(own[3]))


def _table_weights(found: np.ndarray) -> np.ndarray:
    """An energy counts by its degrees of freedom, 2 mean² / variance. Where the model fits as it should, the
    residuals have nearly all."""
    views = np.stack([found[:, 0] + found[:, 1], found[:, 2]])
    views = np.minimum(views, np.quantile(views, 0.99, axis=1, keepdims=True))
    joint, alone = (views.mean(axis=1) + 1e-3) / (views.var(axis=1) + 1e-6)
    return np.array([joint, joint, _ALONE * alone])


def _blended(old: np.ndarray, new: np.ndarray, share: float) -> np.ndarray:
    """One run of faulty samples moves it little."""
    return (1 - share) * old + share * np.clip(new, old / _MOST_CHANGE, old * _MOST_CHANGE)
