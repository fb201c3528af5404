"""The learner: code a minibatch, summarise it, update the dictionary."""

from __future__ import annotations

from dataclasses import astuple, dataclass, replace

import numpy as np

from ormf import start, update
from ormf.coding import CLIP, Coding, Geometry, Objective, Prior, code
from ormf.device import Device
from ormf.errors import OrmfError
from ormf.kernels.reference import Array
from ormf.kernels.small import damped
from ormf.noise import NoiseRules, row_medians
from ormf.pilot import MAX_RANK, Weighting, fit_pilot
from ormf.revival import revive_idle
from ormf.settings import LearnerSettings
from ormf.shard import OneShard, Shard, Shards, total

CUTOFF = 4.0
"""A residual past this many noise levels is an outlier. Gaussian noise gets there 6 times in 100,000."""

_SPARSE_WARM_UP = 40
_FIRST_SPARSITY = 2.0
_SURPRISE = 1.15
_UNUSED = 0.05


@dataclass(frozen=True)
class Step:
    """What one minibatch did."""

    codes: np.ndarray
    loss: float
    """The mean loss of an entry under the dictionary before the step, in squared noise levels."""
    outlier_share: float
    change: float
    """The root mean square distance that the atoms moved, relative to their length."""


@dataclass(frozen=True)
class Encoding:
    """A minibatch under a fixed dictionary. Its outliers are left on the shards."""

    codes: np.ndarray
    score: np.ndarray
    """Each sample's root mean square residual, in noise levels."""
    totals: dict[str, float]


class Learner:
    """Online robust matrix factorization of minibatches with a sample in each row, and NaN for gaps.

    Call `start` with samples from all over the data, `step` with each minibatch, then `freeze` and `encode`.
    The features are in this process, unless `shards` is given; the caller then loads each minibatch into the
    shards, and passes None in its place.
    """

    def __init__(
        self,
        settings: LearnerSettings,
        n_features: int,
        shards: Shards | None = None,
        device: Device | None = None,
    ) -> None:
        self.settings, self.n_features = settings, n_features
        self.shards = shards or OneShard(Shard(slice(0, n_features), device))
        self.sparsity, self.in_ball = settings.sparsity_for(n_features), settings.in_ball(n_features)
        self.moments = np.zeros((0, 0))
        """A, for codes in `unit`s."""
        self.mean = np.zeros(0)
        self.spare = np.zeros(0, bool)
        """Atoms that the data has not called for so far."""
        self.unit = 1.0
        self.n_steps = self.n_seen = 0
        self.usual_misfit = 1.0
        self.rules, self.weighting = NoiseRules(1.0, False), Weighting(1.0, 0.0)
        self.strengths = np.zeros(0)
        """The evidence for the rank: singular values of the first samples, where noise alone reaches 1."""
        self._geometry: Geometry | None = None

    @property
    def rank(self) -> int:
        return len(self.mean)

    @property
    def dictionary(self) -> np.ndarray:
        return np.hstack(self.shards.map(Shard.fetch, "atoms"))

    @property
    def noise(self) -> np.ndarray:
        return np.hstack(self.shards.map(Shard.fetch, "noise"))

    @property
    def outliers(self) -> np.ndarray:
        """Those of the minibatch last encoded."""
        parts = self.shards.map(getattr, "outliers")
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    @property
    def geometry(self) -> Geometry:
        if self._geometry is None:
            self._geometry = Geometry.of(self.shards)
        return self._geometry

    @property
    def objective(self) -> Objective:
        nonneg, exact = self.settings.nonneg, self.settings.exact
        if exact:
            return Objective(exact[1] / 2, exact[0] / 2, nonneg, adaptive=False, tolerance=1e-4)
        if not self.sparsity:
            return Objective(nonneg=nonneg)
        return Objective(CLIP, self.sparsity * self.geometry.noise, nonneg, tolerance=0.1)

    @property
    def cutoff(self) -> float:
        """In noise levels, which are 1 for the exact algorithm."""
        return min(self.settings.exact[1] / 2, 1e30) if self.settings.exact else CUTOFF

    def start(self, pilot: Array | None, max_rank: int = MAX_RANK) -> None:
        """Choose the rank, the noise levels and the first atoms. The pilot's samples are not used up."""
        self._load(pilot)
        settings, rng = self.settings, np.random.default_rng(self.settings.seed)
        sample = start.gather_batch(self.shards, start.choose_features(self.shards, self.n_features, rng))
        if np.isnan(sample).all():
            raise OrmfError(
                "The samples hold only gaps (NaN or infinite); check the variable and its fill value."
            )
        if settings.nonneg:
            _refuse_negative(sample)
        # A power of two, so that dividing by it rounds nothing.
        size = row_medians(np.where(sample != 0, np.abs(sample), np.nan).reshape(1, -1))[0]
        self.unit = float(2.0 ** np.frexp(size)[1])
        self.rules = replace(NoiseRules.of(sample), counts=int(np.count_nonzero(sample)) < sample.size / 2)
        rank, self.n_steps, self.n_seen = settings.rank, 0, 0
        if rank is None or not self.in_ball:
            fit = fit_pilot(sample, rank, settings.nonneg, rng, max_rank)
            rank, self.strengths, self.weighting = fit.codes.shape[1], fit.strengths, fit.weighting
        self.moments, self.mean = np.zeros((rank, rank)), np.zeros(rank)
        if self.in_ball:
            self._start_from_samples(sample, rng)
            return
        self.rules = fit.rules
        self.shards.map(start.adopt_pilot, fit, settings.nonneg)
        self._fold(fit.codes / self.unit, fit.looseness**-2.0, 1.0)
        self.n_seen, self.usual_misfit = len(sample), fit.misfit
        self.spare = np.arange(rank) >= fit.rank_found
        self.freeze()
        if self.geometry.is_fragile:
            self.shards.map(start.allow_for_leverage, np.linalg.inv(damped(self.geometry.gram)))
            self._geometry = None

    def _start_from_samples(self, sample: np.ndarray, rng: np.random.Generator) -> None:
        exact, candidates = self.settings.exact, np.flatnonzero(np.nan_to_num(sample).any(axis=1))
        candidates = candidates if len(candidates) else np.arange(len(sample))
        rows = rng.choice(candidates, self.rank, replace=len(candidates) < self.rank)
        self.shards.map(
            start.adopt_samples, rows, self.unit, self.settings.nonneg, None if exact else self.rules
        )
        self._normalise()
        sparsity = self.sparsity
        # Atoms find their places quickly only while each sample can afford very few of them.
        for factor in np.geomspace(_FIRST_SPARSITY, 1, 0 if exact else _SPARSE_WARM_UP):
            self.sparsity = sparsity * factor
            self._learn(self.code(None), weight=0.7)
            self.n_steps += 1
        self.sparsity = sparsity
        self.n_steps = 0 if exact else 2

    def code(self, batch: Array | None, roughly: bool = False) -> Coding:
        """Step 1 alone. Codes that are only summarised may be rough, since their errors average out."""
        self._load(batch)
        n_samples = self.shards.map(Shard.n_samples)[0]
        prior = Prior(self.mean * (0 if self.in_ball else self.unit), self.moments * self.unit**2)
        first, reach = np.tile(prior.mean, (n_samples, 1)), prior.reach(self.geometry)
        objective = self.objective
        if roughly and objective.adaptive:
            objective = replace(objective, tolerance=0.1, stragglers=0.01)
        return code(self.shards, self.geometry, objective, first, reach, prior)

    def step(self, batch: Array | None) -> Step:
        coding = self.code(batch, roughly=True)
        if not coding.observed.any():
            return Step(coding.codes, np.nan, 0.0, 0.0)
        if not self.in_ball and coding.mean_misfit > _SURPRISE * self.usual_misfit and revive_idle(self):
            self._normalise()
            coding = self.code(None, roughly=True)
        weight = self._weight(len(coding.codes))
        # It rises at once, so that a surprise which nothing can be done about is looked into only once.
        self.usual_misfit = max(
            coding.mean_misfit, (1 - weight) * self.usual_misfit + weight * coding.mean_misfit
        )
        self.n_steps += 1
        self.n_seen += len(coding.codes)
        return self._learn(coding, weight)

    def freeze(self) -> None:
        """Give the atoms unit length, ready to be stored. The low-rank part does not change."""
        if not self.in_ball:
            self._normalise()

    def encode(self, batch: Array | None) -> Encoding:
        codes = self.code(batch).codes.astype(np.float32)
        sums = total(self.shards, Shard.split, codes, self.cutoff, self.unit)
        observed, outliers, infinite, squares, unexplained, energy = sums.T
        totals = {
            "observed": observed.sum(),
            "outliers": outliers.sum(),
            "infinite": infinite.sum(),
            "unexplained": unexplained.sum() * self.unit**2,
            "energy": energy.sum() * self.unit**2,
        }
        score = np.sqrt(squares / np.maximum(observed, 1)).astype(np.float32)
        return Encoding(codes, score, {name: float(value) for name, value in totals.items()})

    def state(self) -> dict[str, np.ndarray]:
        """Everything but the shards' own state."""
        scalars = (
            self.unit,
            self.n_steps,
            self.n_seen,
            self.usual_misfit,
            *astuple(self.rules),
            *astuple(self.weighting),
        )
        return {
            "moments": self.moments,
            "mean": self.mean,
            "spare": self.spare,
            "strengths": self.strengths,
            "scalars": np.array(scalars, np.float64),
        }

    def restore(self, state: dict[str, np.ndarray]) -> None:
        self.moments, self.mean, self.spare = state["moments"], state["mean"], state["spare"]
        self.strengths = state["strengths"]
        self.unit, n_steps, n_seen, self.usual_misfit, least, counts, *weighting = state["scalars"].tolist()
        self.n_steps, self.n_seen = int(n_steps), int(n_seen)
        self.rules, self.weighting = NoiseRules(least, bool(counts)), Weighting(*weighting)
        self._geometry = None

    def unload(self) -> None:
        """Let go of the last minibatch."""
        self.shards.map(Shard.unload)

    def _load(self, batch: Array | None) -> None:
        if batch is not None:
            self.shards.map(Shard.load, batch)

    def _weight(self, n_samples: int) -> float:
        if self.settings.exact:
            return 1 / (self.n_steps + 1)
        # Sparse coding starts far from its goal, and has to forget its first codes.
        weight = (self.n_steps + 1) ** -0.6 if self.in_ball else n_samples / (self.n_seen + n_samples)
        half_life = self.settings.half_life
        return max(weight, min(1 - 0.5 ** (n_samples / half_life), 0.95)) if half_life else weight

    def _fold(self, codes: np.ndarray, trust: np.ndarray, weight: float) -> np.ndarray:
        """A ← (1 − w) A + w Hᵀ H / n. Returns the minibatch's term."""
        term = (codes.T * trust) @ codes * (weight / len(codes))
        self.moments = (1 - weight) * self.moments + term
        self.mean = self.mean + weight * (trust @ (codes - self.mean)) / len(codes)
        return term

    def _learn(self, coding: Coding, weight: float) -> Step:
        exact, nonneg, n_samples = self.settings.exact, self.settings.nonneg, len(coding.codes)
        trust = np.where(
            coding.observed > 0, 1.0 if exact else (CLIP / coding.clip) ** (1 if self.in_ball else 2), 0.0
        )
        codes = coding.codes / self.unit
        term = self._fold(codes, trust, weight)
        inverse = np.linalg.inv(damped(self.moments))
        gains = codes * (trust * weight / n_samples / self.unit)[:, None]
        if not (self.in_ball or nonneg):
            gains = gains @ inverse
        boost = 1 / max(float(np.linalg.eigvals(inverse @ term).real.max()), 1e-6)
        summary = update.Summary(coding, trust, weight, gains, max(boost, 1.0), track_noise=not exact)
        observed, outliers, loss, moved = total(self.shards, update.summarise, summary)
        if self.in_ball:
            moved = update.descend_in_ball(self.shards, self.moments, nonneg)
            if not exact and self.n_steps % 4 == 3 and weight > 0.05:
                self._replace_unused(coding)
        else:
            if nonneg:
                moved = total(self.shards, update.descend_nonneg, self.moments)
            self.shards.map(update.fit_newcomers, coding, self.rules, self.weighting, nonneg)
        self._geometry = None
        if exact:
            loss += exact[0] * np.abs(coding.codes).sum()
        observed = max(observed, 1)
        return Step(coding.codes, loss / observed, outliers / observed, float(np.sqrt(moved / self.rank)))

    def _replace_unused(self, coding: Coding) -> None:
        """Atoms that sparse codes hardly use, or that repeat another, become the samples that fit worst."""
        usage = np.diag(self.moments)
        unused = (usage <= _UNUSED * np.median(usage)) | self.geometry.twins
        slots = np.flatnonzero(unused)[: len(coding.codes)]
        if len(slots):
            worst = np.argsort(-coding.misfit, kind="stable")[: len(slots)]
            self.shards.map(start.replace_with_samples, slots, worst, self.unit, self.settings.nonneg)
            self.forget(slots)
            self._normalise()

    def forget(self, slots: np.ndarray) -> None:
        """Drop what the summaries hold on these atoms."""
        keep = np.ones(self.rank)
        keep[slots] = 0
        self.moments, self.mean = self.moments * np.outer(keep, keep), self.mean * keep

    def _normalise(self) -> None:
        norms = np.sqrt(total(self.shards, Shard.squared_norms))
        norms[norms == 0] = 1
        self.shards.map(Shard.rescale, 1 / norms)
        self.moments, self.mean = self.moments * np.outer(norms, norms), self.mean * norms
        self._geometry = None


def _refuse_negative(sample: np.ndarray) -> None:
    """Noise and outliers may dip below zero. Data whose body does has no non-negative factors."""
    values = sample[np.isfinite(sample)].astype(np.float64)
    limit = np.quantile(np.abs(values), 0.9)
    values = np.clip(values, -limit, limit)
    if np.sum(np.minimum(values, 0) ** 2) > 0.15 * np.sum(values**2):
        share = np.mean(values < 0)
        raise OrmfError(
            f"{share:.0%} of the values are negative, so non-negative factors cannot fit; drop nonneg."
        )
