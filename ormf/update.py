"""Steps 2 and 3 on one shard: summarise a coded minibatch, and move the atoms.

The surrogate is tr(Wᵀ A W) − 2 tr(Wᵀ B). A shard keeps C = B − A W, its slope at the current atoms. As
X − S = H W + ψ(X − H W), summarising a minibatch is C ← (1 − w) C + w Hᵀ ψ / n.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ormf.coding import CLIP, Coding
from ormf.kernels.small import damped
from ormf.noise import NoiseRules
from ormf.pilot import Weighting
from ormf.regression import column_blocks
from ormf.shard import Shard, Shards, total
from ormf.start import fit_features

_WEIGHTED_VARIANCE = 0.9425  # Σ ψ(z) z / Σ ψ(z) / z for standard normal z, at the default clip and rejection
_DESCENT_PASSES = 3
_SEEN_ENOUGH = 8  # times the rank


@dataclass(frozen=True)
class Summary:
    """What the shards need of a coded minibatch."""

    coding: Coding
    trust: np.ndarray
    """Each sample's weight: 1, or less where it fits badly as a whole."""
    weight: float
    """w, the minibatch's share of the summaries."""
    gains: np.ndarray
    """Times ψ, these give the change in C, or the change in W where there is no constraint."""
    largest_boost: float
    """How far the step of a feature with many gaps may be lengthened without overshooting."""
    track_noise: bool


def summarise(shard: Shard, summary: Summary) -> tuple[float, float, float, float]:
    """Returns the observed entries, the outliers among them, the loss, and the atoms' squared change."""
    xp, floats, coding, w = shard.device.xp, shard.device.floats, summary.coding, summary.weight
    vectors = map(floats, (coding.clip, coding.reject, summary.gains, summary.trust))
    change, sums = shard.device.kernels.summarise(
        shard.batch, floats(coding.codes), shard.atoms, shard.noise, *vectors
    )
    observed, outliers, loss, kept, squares = (sums[k, :] for k in range(5))
    young = shard.count < _SEEN_ENOUGH * shard.atoms.shape[0]
    shard.newcomers = (young & (observed > shard.count)) | ((shard.metric == 0) & (outliers > 0))
    shard.count = shard.count + observed
    if summary.track_noise:
        n_samples = len(coding.codes)
        trusted = float(summary.trust.sum()) or 1.0
        shard.presence = (1 - w) * shard.presence + kept * (w / trusted)
        presence = xp.clip(shard.presence, 1e-6, None)
        change *= xp.clip(1 / presence, 1.0, summary.largest_boost)
        variance = squares / xp.clip(kept, 1e-6, None) / _WEIGHTED_VARIANCE
        rate = kept * (w / n_samples) / presence
        # A feature that is mostly outliers has changed. Its noise level grows until it can be learned again.
        lost = xp.astype(outliers > observed / 2, xp.float32) * min(3 * w, 1.0)
        shard.noise = xp.maximum(shard.noise * xp.sqrt(1 + rate * (variance - 1) + 3 * lost), shard.floor)
    if shard.slack.shape[0]:
        shard.slack *= 1 - w
        shard.slack += change
        moved = 0.0
    else:
        shard.atoms = shard.atoms + change
        moved = float(xp.sum(xp.vecdot(change, change)))
    return float(xp.sum(observed, dtype=xp.float64)), float(xp.sum(outliers)), float(xp.sum(loss)), moved


def _propose(shard: Shard, k: int, column: np.ndarray, nonneg: bool) -> float:
    """Minimise over atom `k` alone, given column `k` of A. Returns the squared norm of the proposal."""
    xp = shard.device.xp
    proposal = shard.atoms[k, :] + shard.slack[k, :] / float(column[k])
    shard.proposal = xp.clip(proposal, 0.0, None) if nonneg else proposal
    return float(xp.vecdot(shard.proposal, shard.proposal))


def _accept(shard: Shard, k: int, column: np.ndarray, factor: float) -> float:
    atom = shard.proposal * factor
    step = atom - shard.atoms[k, :]
    shard.atoms[k, :] = atom
    shard.slack -= shard.device.floats(column[:, None]) * step
    return float(shard.device.xp.vecdot(step, step))


def _used(moments: np.ndarray) -> list[int]:
    diagonal = np.diag(moments)
    return np.flatnonzero(diagonal > 1e-12 * diagonal.max()).tolist()


def descend_in_ball(shards: Shards, moments: np.ndarray, nonneg: bool) -> float:
    """Block coordinate descent with each atom kept in the unit ball. Returns the atoms' squared change."""
    moved = 0.0
    for _ in range(_DESCENT_PASSES):
        for k in _used(moments):
            norm = np.sqrt(total(shards, _propose, k, moments[k], nonneg))
            moved += total(shards, _accept, k, moments[k], 1 / max(float(norm), 1.0))
    return moved


def descend_nonneg(shard: Shard, moments: np.ndarray) -> float:
    """The same without the ball, where features are independent and a shard needs no other."""
    xp, floats = shard.device.xp, shard.device.floats
    rows, moved = floats(damped(moments)), 0.0
    rank, n_features = shard.atoms.shape
    for block in column_blocks(rank * 8, n_features) if n_features > 2**14 else [slice(0, n_features)]:
        atoms, slack = shard.atoms[:, block], shard.slack[:, block]
        steps = xp.zeros_like(atoms)
        for _ in range(_DESCENT_PASSES):
            for k in _used(moments):
                wanted = steps[k, :] + (slack[k, :] - rows[k, :] @ steps) / rows[k, k]
                steps[k, :] = xp.maximum(wanted, -atoms[k, :])
        shard.slack[:, block] = slack - rows @ steps
        shard.atoms[:, block] = atoms + steps
        moved += float(xp.sum(steps * steps))
    return moved


def fit_newcomers(
    shard: Shard, coding: Coding, rules: NoiseRules, weighting: Weighting, nonneg: bool
) -> None:
    """Fit afresh the features that were missing or zero until this minibatch, such as a new sensor."""
    candidates = np.flatnonzero(shard.device.get(shard.newcomers))
    if not len(candidates):
        return
    state = {name: values.copy() for name, values in shard.state().items()}
    looseness = np.maximum(coding.clip / CLIP, 1)
    for block in column_blocks(len(looseness), len(candidates)):
        part = fit_features(shard, candidates[block], coding.codes, looseness, rules, weighting, nonneg)
        for name, values in part.items():
            state[name][..., candidates[block]] = values
    shard.restore(state)
