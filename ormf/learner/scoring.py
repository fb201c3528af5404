"""The outlier score: how improbable a sample is, on a scale where the model's own samples are about 1.

Three energies add up to it: of the residuals, of the codes, and of the distance to the nearest typical samples. The
last counts only in a table, whose outliers the model was fitted to as well, so that it may explain them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import numpy as np

from ormf.kernels import energy, order
from ormf.kernels.splitting import padded_terms
from ormf.kernels.threads import map_pieces
from ormf.learner.coder import Coder
from ormf.learner.evidence import Evidence
from ormf.learner.model import Model
from ormf.learner.noise_profile import NoiseProfile
from ormf.learner.per_feature import by_columns, each_feature_array, joined
from ormf.learner.sizes import THREAD_ENTRIES, row_blocks
from ormf.learner.solvers import floats

_IN_TIME = np.array([1, 0.2, 0])  # codes wander slowly, so they bring less news with each sample
_LEAST_ENERGIES = np.array([0.1, 0.1, 0.01])  # so that the rounding of noiseless data is not magnified
_DISTANCE = 4.0  # how much more than its due the third energy counts in a table
_MOST_CHANGE, _MOST_CORRELATION = 4.0, 0.95
_LEAST_ROWS = 8
_MOST_CLUSTERS, _CLUSTER_ENTRIES = 64, 2**13


class Scales(NamedTuple):
    """A calibration as the kernels take it, under one model."""

    features: np.ndarray
    typical: np.ndarray
    """As positions: see `energy.reference_positions`."""
    limits: np.ndarray
    """See `reference.split`."""
    padded: np.ndarray
    """The same for `splitting.split`."""


@dataclass(frozen=True)
class ScoreCalibration:
    """How far ordinary samples really stray. A noise level describes only the middle of a feature's residuals.

    A feature that has not been observed has NaN."""

    PER_FEATURE: ClassVar[tuple[str, ...]] = ("tails", "centre", "spread", "typical")

    tails: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """The size of each feature's residuals with their tails, in noise levels. See also `_wandering`."""
    centre: np.ndarray = field(default_factory=lambda: np.zeros(0))
    spread: np.ndarray = field(default_factory=lambda: np.zeros((2, 0)))
    """Each feature's median, and its sizes below and above that, in the input's units."""
    typical: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    """Means of clusters of ordinary samples, less `centre`. No sample is kept, since models get passed on."""
    weights: np.ndarray = field(default_factory=lambda: np.array([1.0, 1.0, 0.0]))
    """Of the three energies."""
    limit: float = 3.0
    """A score above this is past Tukey's far fence, or among the highest thousandth."""
    profile: NoiseProfile = field(default_factory=NoiseProfile)

    def select(self, features: slice) -> ScoreCalibration:
        profile = each_feature_array(self.profile, lambda _, values: values[..., features])
        return replace(each_feature_array(self, lambda _, values: values[..., features]), profile=profile)

    @classmethod
    def side_by_side(cls, parts: Sequence[ScoreCalibration]) -> ScoreCalibration:
        """Join those of several shards. Each has its own clusters, so only the medians are left as typical."""
        whole = joined([replace(each, typical=each.typical[:0]) for each in parts]) if parts[1:] else parts[0]
        return replace(whole, profile=joined([each.profile for each in parts]))

    def scales(self, model: Model) -> Scales:
        whole = self.widened(model)
        centre = (whole.centre - model.whitened.centre) / model.noise
        features = np.vstack([centre, model.noise / whole.spread, 1 / whole.tails], dtype=np.float32)
        z = (centre + whole.typical / model.noise).astype(np.float32)
        typical, limits = energy.fused_positions(z, z, features) if len(z) else z, self.profile.limits(model)
        return Scales(
            features, typical, limits, padded_terms(features, limits, model.noise, model.whitened.spread)
        )

    def widened(self, model: Model) -> ScoreCalibration:
        """With the model's word for the features that have not been measured."""
        whitened, whole = model.whitened, {}
        given = {"tails": 1, "centre": whitened.centre, "spread": whitened.spread * model.noise, "typical": 0}
        for name, new in given.items():
            old = getattr(self, name)
            blank = np.full((*old.shape[:-1], len(model.noise) - len(self.tails)), np.nan)
            whole[name] = np.where(np.isnan(old := np.hstack([old, blank])), new, old)
        return replace(self, **whole)  # type: ignore[arg-type]

    def score(self, energies: np.ndarray) -> np.ndarray:
        return np.sqrt((energies * self.weights).sum(axis=1)).astype(np.float32)


def code_energy(model: Model, u: np.ndarray, observed: np.ndarray, evidence: Evidence | None) -> np.ndarray:
    """A shard takes the share of it that it has of the sample's entries."""
    whole = energy.of_rows(floats(u)) * model.has_normal_codes
    return np.asarray(whole if evidence is None else whole * observed / np.maximum(evidence.observed, 1))


def calibration_size(n_features: int) -> int:
    """How many samples to measure on."""
    return int(np.clip(2**20 // n_features, 2 * _LEAST_ROWS, 4096))


def sizes(values: np.ndarray) -> np.ndarray:
    """Each column's root mean square, with its few largest values cut down to the next one. At least 1."""
    sizes, observed = np.nan_to_num(np.abs(values), copy=False), np.count_nonzero(values == values, axis=0)
    place = max(len(values) - 3 - len(values) // 1000, 0)
    np.minimum(sizes, np.partition(sizes, place, axis=0)[place], out=sizes)
    return np.maximum(np.sqrt(np.einsum("ij,ij->j", sizes, sizes, dtype=float) / np.maximum(observed, 1)), 1)


def _wandering(residuals: np.ndarray) -> np.ndarray:
    """Return what each column's size is multiplied by. Residuals that follow on from each other have not shown how
    far they go, and bring less news. Each is worth (1 − ρ) / (1 + ρ) of an independent one."""
    signs = np.nan_to_num(np.sign(residuals), copy=False)  # on which a fault has little effect
    signs -= signs.mean(axis=0)
    alike = np.einsum("ij,ij->j", signs[1:], signs[:-1]) / (np.einsum("ij,ij->j", signs, signs) + 1e-9)
    rho = np.clip(np.sin(np.pi / 2 * (alike - len(signs) ** -0.5)), 0, _MOST_CORRELATION)
    return np.asarray(((1 + rho) / (1 - rho)) ** 0.25)


def _sides(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's median, and its `sizes` below and above that."""
    ordered = order.sorted_columns(z)
    middle, count = order.medians(ordered), np.count_nonzero(ordered == ordered, axis=1)
    ordered -= middle[:, None].astype(np.float32)
    few = np.minimum(2 + count // 1000, count // 2)
    low, high = np.nan_to_num(ordered[np.arange(len(count)), [few, count - 1 - few], None])
    sides = np.maximum(np.fmin(ordered, 0), low), np.minimum(np.fmax(ordered, 0), high)
    squares = np.array([np.einsum("ij,ij->i", each, each, dtype=float) for each in sides])
    return middle, np.maximum(np.sqrt(2 * squares / np.maximum(count, 1)), 1)


def measure(
    coder: Coder,
    rows: np.ndarray,
    is_timed: bool,
    earlier: ScoreCalibration,
    share: float,
    evidence: Evidence | None = None,
) -> ScoreCalibration:
    """Calibrate on `rows`, which stand for this `share` of all that was learned. `earlier` stands for the rest."""
    model, is_seen = coder.model, np.isfinite(rows).any(axis=1)
    rows, evidence = rows[is_seen], evidence and evidence[is_seen]
    if len(rows) < _LEAST_ROWS:
        return earlier
    (z, fit), u = np.empty((2, *rows.shape), np.float32), np.empty((len(rows), model.rank))

    def take(block: slice) -> None:
        coding = coder(rows[block], evidence and evidence[block])
        z[block], fit[block], u[block] = coding.z, coding.fit(), coding.u

    map_pieces(take, row_blocks(rows.shape, THREAD_ENTRIES))

    def columns(z: np.ndarray, fit: np.ndarray) -> tuple[np.ndarray, ...]:
        return *_sides(z), sizes(z - fit) * (_wandering(z - fit) if is_timed else 1)

    middle, spread, tails = by_columns(columns, z, fit)
    centre, none = model.whitened.centre + middle * model.noise, np.zeros((0, len(middle)))
    calibration = ScoreCalibration(tails, centre, spread * model.noise, none)
    is_minor = share < 0.8 and len(earlier.tails) > 0
    if is_minor:
        earlier = earlier.widened(model)
        tails, spread = (
            _blended(old**2, new**2, share) ** 0.5
            for old, new in ((earlier.tails, calibration.tails), (earlier.spread, calibration.spread))
        )
        moved = np.clip(calibration.centre - earlier.centre, -earlier.spread[0], earlier.spread[1])
        calibration = replace(calibration, tails=tails, centre=earlier.centre + share * moved, spread=spread)
    count = min(_MOST_CLUSTERS, _CLUSTER_ENTRIES // len(middle))
    if not is_timed and count > 1:
        typical = _typical(model, z, fit, calibration.scales(model), count)
        if is_minor and (kept := len(earlier.typical)):
            typical = np.vstack([typical[: int(np.ceil(share * kept))], earlier.typical], dtype=np.float32)[
                : max(kept, len(typical))
            ]
        calibration = replace(calibration, typical=typical)
    scales = calibration.scales(model)
    sums = energy.fused_sums(z, fit, scales.features)
    positions = energy.fused_positions(z, fit, scales.features) if len(scales.typical) else z
    found = energy.per_entry(sums, code_energy(model, u, sums[:, 0], evidence), positions, scales.typical)
    weights = _IN_TIME if is_timed else _table_weights(found)
    weights = weights / max(float(np.median(found @ weights)), float(_LEAST_ENERGIES @ weights))
    lower, upper, rare = np.quantile(np.sqrt(found @ weights), [0.25, 0.75, 0.999])
    own = np.r_[weights, max(min(upper + 3 * (upper - lower), rare), 1)]
    own = _blended(np.r_[earlier.weights, earlier.limit], own, share) if is_minor else own
    known = np.where(model.known, 1, np.nan).astype(np.float32)
    measured = (
        each * known
        for each in (calibration.tails, calibration.centre, calibration.spread, calibration.typical)
    )
    profile = NoiseProfile.of(model, rows, z, fit, middle) if model.has_normal_codes else earlier.profile
    profile = (
        profile.after(earlier.profile.widened(model), share)
        if is_minor and model.has_normal_codes
        else profile
    )
    return ScoreCalibration(*measured, weights=own[:3], limit=float(own[3]), profile=profile)  # type: ignore[misc]


def _typical(model: Model, z: np.ndarray, fit: np.ndarray, scales: Scales, count: int) -> np.ndarray:
    """Up to `count`, in no order, from the three quarters of the samples that are nearest to the median, where
    outliers find few of their kind. They are halved along their widest direction, again and again."""
    rng, nearer = (
        np.random.default_rng(0),
        np.argsort(energy.fused_sums(z, fit, scales.features)[:, 2], kind="stable"),
    )
    rows = rng.permutation(np.sort(nearer[: max(3 * len(z) // 4, _LEAST_ROWS)]))[: 2 * _LEAST_ROWS * count]
    halvings = int(np.log2(min(count, len(rows) // _LEAST_ROWS)))
    rows = rows[: len(rows) >> halvings << halvings]
    z, fit, clusters = z[rows], fit[rows], np.arange(len(rows))[None]
    positions = energy.fused_positions(z, fit, scales.features)
    for _ in range(halvings):
        apart = positions[clusters]
        apart -= apart.mean(axis=1, keepdims=True)
        along = rng.standard_normal((*clusters.shape, 1), np.float32)
        for _ in range(3):
            along = apart @ (apart.mT @ along)
            along /= np.abs(along).max() or 1
        clusters = np.take_along_axis(clusters, along[..., 0].argsort(), axis=1).reshape(
            2 * len(clusters), -1
        )
    means = np.where(np.isnan(z), fit, z)[rng.permutation(clusters)].mean(axis=1, dtype=float)
    return ((means - scales.features[0]) * model.noise).astype(np.float32)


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
