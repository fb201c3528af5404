"""Step 1: codes and outliers of a minibatch under a fixed dictionary.

With S solved in closed form, each sample is a robust regression in `rank` unknowns. The threshold starts as
wide as samples usually are from their mean, and narrows no faster than the codes settle, so that nothing is
taken for an outlier merely because it has not been fitted yet.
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
_BREAKDOWN = 0.55
_SPARSE_REJECT = 10.0  # what sparse codes cannot afford yet is still worth learning from
_FEW_FEATURES = 64
_TWIN_COSINE = 0.99
_LASTING_PRIOR = 0.01  # enough to settle a sample that is nearly all gaps
# The clip at most halves with a sweep, or one sample in a hundred of 200 features loses an atom to its outliers.
_FEATURES_FOR_HASTE = 200  # under each atom, from which it may fall to a quarter
_FASTEST_WIDENING = 4.0
_LEAST_PULL = 0.3
_STEADY_PULL = 0.6  # the bias from outliers shrinks by their share at each step, which is under a half
_SHARED_GRAM_SWEEPS = 12
_MAX_SWEEPS = 50
_MAX_EXACT_SWEEPS = 500
_MAX_LASSO_SWEEPS = 3  # with no outliers, the small problem is the whole problem
# A Gram matrix for each sample costs as much as rank / 3 sweeps, and its solution more still.
_MOST_ATOMS_FOR_OWN_GRAMS = 12
_FEW_GAPS = 0.1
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
        support = np.divide(
            np.diag(gram) ** 2, fourth, out=np.full(len(gram), float(n_features or 1)), where=fourth > 0
        )
        n_features = max(n_features, 1)
        return cls(gram, support, n_features, np.sqrt(noise_energy / n_features) or 1.0)

    @property
    def is_fragile(self) -> bool:
        """Whether some atom rests on so few features that a handful of outliers could decide its code."""
        return bool(self.support.min() < _FEW_FEATURES)

    @property
    def twins(self) -> np.ndarray:
        """The atoms that all but repeat an earlier one."""
        lengths = np.sqrt(self.gram.diagonal())
        return np.asarray(
            (np.abs(np.triu(self.gram, 1)) > _TWIN_COSINE * np.outer(lengths, lengths)).any(axis=0)
        )

    def length_of(self, steps: np.ndarray) -> np.ndarray:
        """The length, in noise levels, of the change that each step in the codes makes to its sample."""
        return np.sqrt(np.abs(np.einsum("ik,ik->i", steps @ self.gram, steps))) / self.noise

    def size_of(self, steps: np.ndarray) -> np.ndarray:
        """How many noise levels each step in the codes moves the features that it touches."""
        squares, diagonal = steps**2, self.gram.diagonal()
        concentration = squares @ (diagonal / self.support) / np.maximum(squares @ diagonal, 1e-300)
        return self.length_of(steps) * np.sqrt(concentration)


@dataclass(frozen=True)
class Objective:
    clip: float = CLIP
    """The narrowest threshold, in noise levels."""
    shrink: float = 0.0
    """λ1 / 2."""
    nonneg: bool = False
    adaptive: bool = True
    """Widen the threshold for samples that fit badly, and reject gross outliers. Off, the loss is Huber's."""
    tolerance: float = 0.02
    """A sample is done when a step moves it by less than this share of its threshold."""
    stragglers: float = 0.0
    """The share of the samples that need not be waited for."""


@dataclass(frozen=True)
class Coding:
    codes: np.ndarray
    clip: np.ndarray
    reject: np.ndarray
    misfit: np.ndarray
    """The mean of min(z, clip)² in each sample: about 1 where the dictionary fits."""
    observed: np.ndarray

    @property
    def mean_misfit(self) -> float:
        return float(np.minimum(self.misfit, CLIP**2) @ self.observed / max(self.observed.sum(), 1))


@dataclass(frozen=True)
class Prior:
    """Where codes usually lie."""

    mean: np.ndarray
    moments: np.ndarray

    @classmethod
    def of(cls, codes: np.ndarray) -> Prior:
        return cls(codes.mean(axis=0), codes.T @ codes / len(codes))

    def reach(self, geometry: Geometry) -> float:
        """A first clip for samples that start from the mean, so that rejection begins at their usual distance."""
        spread = np.sqrt(np.maximum(np.diag(self.moments) - self.mean**2, 0))
        return 0.4 * float(np.linalg.norm(geometry.size_of(np.diag(spread))))

    def precision(self, geometry: Geometry) -> np.ndarray:
        """In the units of the Gram matrix. No atom is taken to vary less than noise would make it."""
        return np.linalg.inv(damped(self.moments / geometry.noise**2 + np.linalg.inv(damped(geometry.gram))))


class _Coder:
    """The state of each sample of one minibatch, from sweep to sweep."""

    def __init__(
        self, shards: Shards, geometry: Geometry, objective: Objective, start: np.ndarray, prior: Prior | None
    ) -> None:
        self.shards, self.geometry, self.objective = shards, geometry, objective
        self.codes = start.astype(np.float64)
        self.narrowest = min(objective.clip, _WIDEST_CLIP)
        self.clip, self.misfit, self.observed = np.zeros((3, len(start)))
        self.is_small = len(geometry.gram) <= _MOST_ATOMS_FOR_OWN_GRAMS
        is_plain = objective.adaptive and not objective.shrink
        # Features are regressed on codes without a prior, and can do with the short steps.
        self.fragile = is_plain and geometry.is_fragile and (self.is_small or prior is not None)
        self.prior = (prior.mean, prior.precision(geometry)) if prior and self.fragile else None
        self.fastest_narrowing = 4 if geometry.support.min() >= _FEATURES_FOR_HASTE else 2
        self.shared_gram: np.ndarray | None = None

    def _own_grams(self, rows: np.ndarray, clip: np.ndarray, reject: np.ndarray) -> np.ndarray:
        grams = total(self.shards, Shard.curvature, rows, self.codes[rows], clip, reject)
        return damped(grams, np.diag(self.geometry.gram))

    def _bounding_grams(self, rows: np.ndarray) -> np.ndarray:
        """Gram matrices that ignore outliers, so that they serve every sweep. Their steps are safe, but short
        where a few outliers are much of an atom's features."""
        if self.shared_gram is None:
            everyone, unlimited = np.arange(len(self.codes)), np.full(len(self.codes), np.inf)
            enough = self.geometry.n_features * (1 if self.is_small else 1 - _FEW_GAPS)
            has_gaps = (self.observed < enough).any()
            self.shared_gram = (
                self._own_grams(everyone, unlimited, unlimited) if has_gaps else damped(self.geometry.gram)
            )
        return self.shared_gram if self.shared_gram.ndim == 2 else self.shared_gram[rows]

    def step(self, rows: np.ndarray, rejecting: bool, own_grams: bool) -> np.ndarray:
        """Move the codes of `rows` once. Returns how far, in noise levels."""
        objective, before, clip = self.objective, self.codes[rows], self.clip[rows]
        reject = clip * (REJECT if rejecting else np.inf)
        pull, squares, self.observed[rows] = total(self.shards, Shard.sweep, rows, before, clip, reject)
        self.misfit[rows] = squares / np.maximum(self.observed[rows], 1)
        gram = self._own_grams(rows, clip, reject) if own_grams else self._bounding_grams(rows)
        if self.prior and rejecting:
            # While the clip is wide, a weak atom must not be free to follow an outlier.
            mean, precision = self.prior
            strength = np.maximum((clip / CLIP) ** 2 - 1, _LASTING_PRIOR) * (
                self.misfit[rows] < 0.4 * clip**2
            )
            gram += strength[:, None, None] * precision
            pull = pull - strength[:, None] * ((before - mean) @ precision)
        self.codes[rows] = solve_codes(gram, pull, before, objective.shrink, objective.nonneg)
        return self.geometry.size_of(self.codes[rows] - before)

    def _next_clip(self, rows: np.ndarray, moved: np.ndarray) -> np.ndarray:
        clip = self.clip[rows]
        if not self.objective.adaptive:
            return np.maximum(clip / _FASTEST_WIDENING, self.narrowest)
        # Residuals of a fit with few spare features understate the noise (Maronna and Yohai, 2010).
        spare = np.maximum(1 - len(self.geometry.gram) / np.maximum(self.observed[rows], 1), 1 / 3)
        saturation = self.misfit[rows] / clip**2 / (_BREAKDOWN * (1 if self.objective.shrink else spare))
        # A fixed-point step towards the M-estimate of scale; the power makes it Newton's on Gaussian noise.
        wanted = np.maximum(np.minimum(2 * moved, clip), clip * saturation * np.sqrt(saturation))
        wanted = np.clip(wanted, clip / self.fastest_narrowing, clip * _FASTEST_WIDENING)
        # With no residual near the clip there is nothing to be careful of.
        wanted = np.where(self.misfit[rows] < 1e-3 * clip**2, np.minimum(wanted, clip / 8), wanted)
        return np.clip(wanted, self.narrowest, _WIDEST_CLIP)

    def settle(self, rows: np.ndarray, rejecting: bool, tolerance: float) -> None:
        """Sweep until the codes and the clip of each of `rows` stand still."""
        adaptive = self.objective.adaptive
        may_speed_up = self.is_small and not (adaptive and self.objective.shrink)
        exact_sweeps = _MAX_EXACT_SWEEPS if self.narrowest < _WIDEST_CLIP else _MAX_LASSO_SWEEPS
        few = self.objective.stragglers * len(rows)
        for sweep in range(_MAX_SWEEPS if adaptive else exact_sweeps):
            if len(rows) <= few:
                break
            clip = self.clip[rows]
            moved = self.step(
                rows, rejecting, self.fragile or (sweep >= _SHARED_GRAM_SWEEPS and may_speed_up)
            )
            self.clip[rows] = self._next_clip(rows, moved)
            if adaptive:
                done = (np.abs(self.clip[rows] / clip - 1) < 0.1) & (moved < tolerance * clip)
            else:
                size = np.sqrt(self.misfit[rows]) + 1e-3 * self.geometry.size_of(self.codes[rows])
                done = (clip == self.narrowest) & (moved <= tolerance * np.minimum(clip, size))
            rows = rows[~done]

    def _huber_step(self, rows: np.ndarray) -> np.ndarray:
        """Returns the length of the step over all features together, in clips."""
        before = self.codes[rows]
        self.step(rows, False, False)
        return self.geometry.length_of(self.codes[rows] - before) / self.clip[rows]

    def _still_pulled(self, rows: np.ndarray, widenings: list[float]) -> np.ndarray:
        """The rows whose Huber steps do not die down, as the clip is widened by each factor in turn."""
        length = self._huber_step(rows)
        for factor in widenings:
            rows, length = rows[length > _LEAST_PULL], length[length > _LEAST_PULL]
            if not len(rows):
                break
            self.clip[rows] = np.minimum(self.clip[rows] * factor, _WIDEST_CLIP)
            earlier, length = length, self._huber_step(rows)
            length[length < _STEADY_PULL * earlier] = 0
        return rows[length > _LEAST_PULL]

    def _unexplained(self, rows: np.ndarray, codes: np.ndarray, clip: np.ndarray) -> np.ndarray:
        """A loss that grows like the logarithm of the residuals, and so can compare fits of unlike scale."""
        ladder = (np.minimum(clip * factor, _WIDEST_CLIP) for factor in (1.5, 12, 100))
        sums = [
            total(self.shards, Shard.sweep, rows, codes[rows], wide, wide)[1] / wide**2 for wide in ladder
        ]
        return np.sum(sums, axis=0)

    def reconsider(self, rows: np.ndarray) -> bool:
        """Rejection can mistake a large code on a few features for outliers. Where what was rejected keeps
        pulling one way, follow it under Huber's convex loss, and keep whichever fit leaves less unexplained.

        Returns whether that changed any sample."""
        first = self.codes.copy(), self.clip.copy(), self.misfit.copy()
        rows = self._still_pulled(rows, [1.0])
        better = np.zeros(len(self.codes), bool)
        if len(rows):
            self._still_pulled(rows, [_FASTEST_WIDENING] * 10)
            self.settle(rows, False, 0.2)
            self.settle(rows, True, self.objective.tolerance)
            narrower = np.minimum(self.clip, first[1])[rows]
            better[rows] = self._unexplained(rows, self.codes, narrower) < self._unexplained(
                rows, first[0], narrower
            )
        for values, earlier in zip((self.codes, self.clip, self.misfit), first, strict=True):
            values[~better] = earlier[~better]
        return bool(better.any())


def code(
    shards: Shards,
    geometry: Geometry,
    objective: Objective,
    start: np.ndarray,
    reach: float | np.ndarray,
    prior: Prior | None = None,
) -> Coding:
    """Code the loaded minibatch from `start`, with a first clip of `reach` noise levels."""
    coder = _Coder(shards, geometry, objective, start, prior)
    coder.clip[:] = np.clip(reach, coder.narrowest, _WIDEST_CLIP)
    rows = np.arange(len(start))
    if objective.adaptive and not objective.shrink:
        coder.settle(rows, True, objective.tolerance)
        # Where stragglers may be left behind, some samples can show that hardly any would change.
        is_asked = rows % max(int(objective.stragglers * len(rows)), 1) == 0
        if coder.reconsider(rows[is_asked]) and not is_asked.all():
            coder.reconsider(rows[~is_asked])
    else:
        # Sparse codes start from zero, where any atom that a sample needs would look like outliers.
        coder.settle(rows, False, objective.tolerance)
    reject = coder.clip * (
        np.inf if not objective.adaptive else _SPARSE_REJECT if objective.shrink else REJECT
    )
    return Coding(coder.codes, coder.clip, reject, coder.misfit, coder.observed)
