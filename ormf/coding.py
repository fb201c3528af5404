"""Step 1: codes and outliers of a minibatch under a fixed dictionary.

With S solved in closed form, each sample is a robust regression in `rank` unknowns. The clipping threshold
starts wide and narrows no faster than the codes settle, so that nothing is taken for an outlier merely
because it has not been fitted yet. Only then do gross outliers lose all their weight.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ormf.kernels.small import damped, solve_codes
from ormf.shard import Shard, Shards, total

CLIP = 2.0
"""Residuals count fully up to this many noise levels, which costs 1% efficiency on Gaussian noise."""
REJECT = 2.5
"""Residuals past this many times the clip have no weight."""

# A sample whose mean min(z / clip, 1)² stays above this fits badly as a whole, and keeps a wider clip.
# It is the largest share of outliers that one sample can have.
_BREAKDOWN = 0.45
_FASTEST_CHANGE = 4.0
_SHARED_GRAM_SWEEPS = 14
_MAX_SWEEPS = 50
_MAX_EXACT_SWEEPS = 500
_WIDEST_CLIP = 1e15  # its square, summed, still fits float32


@dataclass(frozen=True)
class Geometry:
    """What coding needs to know of the dictionary as a whole."""

    gram: np.ndarray
    support: np.ndarray
    """The number of features that each atom is in effect spread over."""
    n_features: int
    noise: float
    """The noise level of a feature of weight one."""

    @classmethod
    def of(cls, shards: Shards) -> Geometry:
        gram, fourth, n_features, noise_energy = total(shards, Shard.geometry)
        support = np.divide(np.diag(gram) ** 2, fourth, out=np.ones(len(gram)), where=fourth > 0)
        n_features = max(n_features, 1)
        return cls(gram, support, n_features, np.sqrt(noise_energy / n_features) or 1.0)

    def size_of(self, steps: np.ndarray) -> np.ndarray:
        """How many noise levels each step in the codes moves the features that it touches."""
        steps = steps / self.noise
        by_atom = steps**2 * np.diag(self.gram)
        concentration = (by_atom @ (1 / self.support)) / np.maximum(by_atom.sum(axis=1), 1e-300)
        return np.sqrt(np.abs(np.vecdot(steps @ self.gram, steps)) * concentration)


@dataclass(frozen=True)
class Objective:
    clip: float | np.ndarray = CLIP
    """The narrowest threshold, in noise levels."""
    shrink: float = 0.0
    """λ1 / 2."""
    nonneg: bool = False
    adaptive: bool = True
    """Widen the threshold for samples that fit badly, and reject gross outliers. Off, the loss is Huber's."""
    tolerance: float = 0.02
    """A sample is done when a step moves it by less than this share of its threshold."""


@dataclass(frozen=True)
class Coding:
    codes: np.ndarray
    clip: np.ndarray
    reject: np.ndarray
    misfit: np.ndarray
    """The mean of min(z, clip)² in each sample: about 1 where the dictionary fits."""
    observed: np.ndarray


def _next_clip(
    clip: np.ndarray,
    moved: np.ndarray,
    misfit: np.ndarray,
    breakdown: np.ndarray | None,
    narrowest: np.ndarray,
) -> np.ndarray:
    wanted = 2 * moved
    if breakdown is not None:
        # A fixed-point step towards the M-estimate of scale; the power makes it Newton's on Gaussian noise.
        wanted = np.maximum(wanted, clip * (misfit / clip**2 / breakdown) ** 1.25)
    wanted = np.clip(wanted, clip / _FASTEST_CHANGE, clip * _FASTEST_CHANGE)
    return np.minimum(np.maximum(wanted, narrowest), _WIDEST_CLIP)


def code(
    shards: Shards, geometry: Geometry, objective: Objective, start: np.ndarray, reach: float | np.ndarray
) -> Coding:
    """Code the loaded minibatch from `start`, which is expected to be off by about `reach` noise levels."""
    n_samples, rank = start.shape
    codes = start.astype(np.float64)
    narrowest = np.broadcast_to(np.minimum(objective.clip, _WIDEST_CLIP), n_samples)
    clip = np.minimum(np.maximum(narrowest, reach), _WIDEST_CLIP)
    rejecting = np.zeros(n_samples, bool)
    misfit, observed = np.zeros(n_samples), np.zeros(n_samples)
    scale = np.diag(geometry.gram)
    shared_gram, own_grams = damped(geometry.gram), None
    rows = np.arange(n_samples)

    def reject(which: np.ndarray | slice) -> np.ndarray:
        return np.where(rejecting[which], REJECT * clip[which], np.inf)

    for sweep in range(_MAX_SWEEPS if objective.adaptive else _MAX_EXACT_SWEEPS):
        before, limit = codes[rows], clip[rows]
        pull, squares, observed[rows] = total(shards, Shard.sweep, rows, before, limit, reject(rows))
        count = np.maximum(observed[rows], 1)
        misfit[rows] = squares / count

        # The shared Gram matrix bounds every sample's own, so its steps are safe, but they are short where
        # a sample has gaps or an atom's features are mostly outliers.
        if sweep >= _SHARED_GRAM_SWEEPS:
            gram = damped(total(shards, Shard.curvature, rows, before, limit, reject(rows)), scale)
        else:
            if sweep == 0 and (observed < geometry.n_features).any():
                unlimited = np.full(n_samples, np.inf)
                own_grams = damped(total(shards, Shard.curvature, rows, before, unlimited, unlimited), scale)
            gram = shared_gram if own_grams is None else own_grams[rows]
        codes[rows] = solve_codes(gram, pull, before, objective.shrink, objective.nonneg)
        moved = geometry.size_of(codes[rows] - before)

        # Residuals of a fit with few spare features understate the noise (Maronna and Yohai, 2010).
        spare = 1.0 if objective.shrink else np.maximum(1 - rank / count, 1 / 3)
        breakdown = np.broadcast_to(_BREAKDOWN * spare, len(rows)) if objective.adaptive else None
        clip[rows] = _next_clip(limit, moved, misfit[rows], breakdown, narrowest[rows])
        change = np.abs(clip[rows] / limit - 1)
        if objective.adaptive:
            done = rejecting[rows] & (change < 0.1) & (moved < objective.tolerance * limit)
            rejecting[rows] |= (change < 0.3) & (moved < 0.25 * limit)
        else:
            size = np.minimum(limit, np.sqrt(misfit[rows]) + 1e-3 * geometry.size_of(before))
            done = (limit == narrowest[rows]) & (moved <= objective.tolerance * size)
        rows = rows[~done]
        if not len(rows):
            break
    return Coding(codes, clip, reject(slice(None)), misfit, observed)
