"""The robust start: rank, noise levels and codes of a small sample of the data, held in memory.

Atoms are added while the clipped residual has a direction stronger than noise could make, and after each
addition codes and atoms are refitted in turn. Directions that end up no stronger than noise are dropped.
"""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from ormf.coding import CLIP, REJECT, Objective, Prior
from ormf.kernels.small import damped, solve_codes
from ormf.noise import COMMON_SHARE, Floors, NoiseRules, row_medians, row_noise
from ormf.regression import ColumnFit, fit_columns, regress

MAX_RANK = 64
"""The largest rank that is chosen unasked."""

NOISELESS = 2e-5
"""Noise below this share of a feature's size is only rounding."""

_MAX_ROUNDS = 30
_SPARE_ATOMS = 3  # room for the atoms that one-sided outliers hold until they are recognised
# Faint directions after a cliff in the spectrum are what outliers leave behind, not signal.
_FAINT = 3.0
_CLIFF = 10.0
_LONE_LEVERAGE = 0.9
_FEW_SAMPLES = 32
_SAME_NOISE = 3.0
_MANY = 32
_PATTERN = 1.5
_MAX_RELATIVE_PRECISION = 3.0


@dataclass(frozen=True)
class Weighting:
    """The rule that turns a feature's noise level into its weight in the codes."""

    noise: float
    relative_noise: float

    @classmethod
    def of(cls, noise: np.ndarray, size: np.ndarray) -> Weighting:
        live = size > 0
        if not live.any():
            return cls(1.0, 0.0)
        relative = noise[live] / size[live]
        # Features that are all noise, or have none, do not show how precise one with a signal can be.
        telling = relative[(relative > NOISELESS) & (relative < 0.5)]
        usual = np.median(telling if len(telling) > len(relative) / 20 else relative)
        return cls(float(np.median(noise[live])), float(usual))

    def scales(self, noise: np.ndarray, size: np.ndarray) -> np.ndarray:
        # Otherwise a constant or duplicated feature, which is fitted perfectly, would claim an atom.
        ratio = np.maximum(noise, size * self.relative_noise / _MAX_RELATIVE_PRECISION) / self.noise
        # Features of about the same noise count alike, so that such data gets its plain least squares fit.
        return ratio / np.clip(ratio, 1 / _SAME_NOISE, _SAME_NOISE)

    def metric(self, noise: np.ndarray, size: np.ndarray) -> np.ndarray:
        return np.where(size > 0, self.scales(noise, size) ** -2.0, 0)


@dataclass(frozen=True)
class PilotFit:
    codes: np.ndarray
    atoms: np.ndarray
    looseness: np.ndarray
    rules: NoiseRules
    weighting: Weighting
    metric: np.ndarray
    strengths: np.ndarray
    """The evidence for the rank: singular values, where noise alone reaches 1."""
    rank_found: int
    misfit: float


def _leading(matrix: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """A randomized truncated SVD (Halko, Martinsson and Tropp, 2011)."""
    basis = rng.standard_normal((matrix.shape[1], min(count + 6, *matrix.shape)), np.float32)
    for _ in range(2):
        basis = matrix.T @ np.linalg.qr(matrix @ basis)[0]
    basis = np.linalg.qr(matrix @ basis)[0]
    left, values, right = np.linalg.svd(basis.T @ matrix, full_matrices=False)
    return (basis @ left)[:, :count], values[:count], right[:count]


def _principal(codes: np.ndarray, atoms: np.ndarray) -> tuple[np.ndarray, ...]:
    """The SVD of `codes @ atoms`, without forming it."""
    (left, upper), (right, lower) = np.linalg.qr(codes), np.linalg.qr(atoms.T)
    u, values, vt = np.linalg.svd(upper @ lower.T, full_matrices=False)
    return left @ u, values, vt @ right.T


def _leverage(factor: np.ndarray) -> np.ndarray:
    return np.vecdot(factor @ np.linalg.inv(damped(factor.T @ factor)), factor)


def _has_pattern(far: np.ndarray, rng: np.random.Generator) -> bool:
    """Whether the same entries are outliers in many samples together, which chance would not do."""
    centred = far.astype(np.float32)
    centred -= centred.mean(axis=0)
    centred -= centred.mean(axis=1, keepdims=True)
    return bool(_leading(centred, 1, rng)[1][0] > _PATTERN * centred.std() * np.sqrt(far.shape).sum())


def _leniency(size: np.ndarray, to_all: bool = False) -> np.ndarray:
    """By how much to raise the noise of each row, given its residuals in noise levels."""
    far = size > REJECT * CLIP
    share = np.count_nonzero(far, axis=1) / np.maximum(np.count_nonzero(size >= 0, axis=1), 1)
    doubtful = share > max(COMMON_SHARE, 0 if to_all else np.median(share) + COMMON_SHARE / 2)
    factors = np.ones(len(size))
    factors[doubtful] = row_medians(np.where(far[doubtful], size[doubtful], np.nan)) / CLIP
    return factors


class _Fit:
    def __init__(self, sample: np.ndarray, rules: NoiseRules, rng: np.random.Generator) -> None:
        self.sample, self.columns, self.rng = sample, np.ascontiguousarray(sample.T), rng
        self.rules, self.floors = rules, Floors(self.columns, rules)
        self.size, self.floor, centre = self.floors.size, self.floors.given(), self.floors.centre
        noise = np.maximum(row_noise(self.columns - centre[:, None]), self.floor)
        self.fit = ColumnFit(centre[None].astype(np.float64), noise, np.zeros(len(noise)))
        self.codes, self.looseness = np.ones((len(sample), 1)), np.ones(len(sample))
        self.set(self.codes, self.fit.atoms)
        self.observed = np.isfinite(sample)
        self.n_rows = max(int(self.observed.any(axis=1).sum()), 1)
        self.n_columns = max(int(np.count_nonzero(self.size)), 1)
        self.edge = np.sqrt(self.n_rows) + np.sqrt(self.n_columns)  # Marchenko and Pastur
        # Below this, an atom adds more noise than it removes (Gavish and Donoho, 2014).
        aspect = min(self.n_rows, self.n_columns) / max(self.n_rows, self.n_columns)
        optimal = np.sqrt(2 * (aspect + 1) + 8 * aspect / (aspect + 1 + np.sqrt(aspect**2 + 14 * aspect + 1)))
        self.worthwhile = optimal / (1 + np.sqrt(aspect))

    @property
    def rank(self) -> int:
        return self.codes.shape[1]

    @property
    def weighting(self) -> Weighting:
        return Weighting.of(self.fit.noise, self.size)

    @property
    def metric(self) -> np.ndarray:
        return self.weighting.metric(self.fit.noise, self.size)

    def set(self, codes: np.ndarray, atoms: np.ndarray) -> None:
        """The data's scale is kept in the codes, where float32 never squares it."""
        norms = np.linalg.norm(atoms, axis=1)
        norms[norms == 0] = 1
        self.codes, self.fit = codes * norms, replace(self.fit, atoms=atoms / norms[:, None])

    def refit(self, nonneg: bool = False, clip: float = CLIP) -> None:
        objective = Objective(clip=clip, nonneg=nonneg, tolerance=0.05)
        fit = self.fit
        prior = Prior.of(self.codes)
        coding = regress(
            self.sample, fit.atoms, fit.noise, self.metric, objective, self.codes, 2 * CLIP, prior
        )
        self.codes, self.misfit = coding.codes, coding.mean_misfit
        self.looseness = np.maximum(coding.clip / max(CLIP, np.median(coding.clip)), 1)
        self.fit = fit_columns(self.columns, self.codes, self.looseness, self.floor, nonneg, fit)
        self.floor = self.floors.given((self.codes, self.fit.atoms))

    def standardised(self) -> np.ndarray:
        """The residual in noise levels."""
        z = self.sample - self.codes.astype(np.float32) @ self.fit.atoms.astype(np.float32)
        with np.errstate(over="ignore"):
            z /= self.fit.noise.astype(np.float32)
        z /= self.looseness[:, None].astype(np.float32)
        return z

    def give_benefit_of_doubt(self) -> None:
        """Be lenient with features and samples that have far more outliers than the rest: an atom may
        explain them. So too where all have very many, in a pattern, as samples of many classes do."""
        size = np.abs(self.standardised())
        far = size > REJECT * CLIP
        to_all = far.sum() > COMMON_SHARE * self.observed.sum() and _has_pattern(far, self.rng)
        self.fit = replace(self.fit, noise=self.fit.noise * _leniency(size.T, to_all))
        self.looseness = self.looseness * _leniency(np.abs(self.standardised()))

    def looks_like_counts(self) -> bool:
        """Whether most entries repeat their feature's usual value, and the fit makes nothing of the others."""
        differs, n_observed = np.abs(self.sample - self.floors.centre) > 0, np.count_nonzero(self.observed)
        if not 0 < np.count_nonzero(differs) < n_observed / 2:
            return False
        # Counts that were centred no longer repeat zero. Unlike a still scene, some of their features never repeat.
        if (
            np.count_nonzero(self.sample == 0) < n_observed / 2
            and np.quantile(differs.mean(axis=0), 0.9) < 0.5
        ):
            return False
        explained = np.abs(self.standardised()[differs]) < REJECT * CLIP
        # Where features that often vary are fitted exactly, the rest really are outliers.
        exact = np.broadcast_to(self.fit.noise < 1e-2 * self.size, differs.shape)[differs]
        return bool(np.mean(explained & exact) < 0.25)

    def leftover(self, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The strongest directions of the residual without its outliers: codes, atoms and strengths."""
        z, noise = self.standardised(), self.fit.noise
        pull = np.clip(z, -CLIP, CLIP)
        pull = np.where(np.abs(z) < 2 * REJECT * CLIP, pull, 0)
        power = np.sqrt(np.maximum(np.einsum("ij,ij->j", pull, pull) / self.n_rows, 0.25))
        left, values, right = _leading(pull / power, count, self.rng)
        # The residual has lost `rank` dimensions each way, and the same power is shared among the rest.
        rows, columns = max(self.n_rows - self.rank, 1), max(self.n_columns - self.rank, 1)
        edge = (np.sqrt(rows) + np.sqrt(columns)) * np.sqrt(self.n_rows * self.n_columns / (rows * columns))
        return left * values * self.looseness[:, None], right * noise * power, values / edge

    def add(self, codes: np.ndarray, atoms: np.ndarray) -> None:
        self.set(np.hstack([self.codes, codes]), np.vstack([self.fit.atoms, atoms]))

    def _shared(self) -> tuple[np.ndarray, np.ndarray]:
        """Directions of the codes and their singular values in noise levels, without what serves only
        one feature or one sample: such an atom has caught outliers."""
        # The codes absorb part of each feature's noise, which must not make the atoms look stronger.
        leverage = _leverage((self.fit.atoms * np.sqrt(self.metric)).T)
        atoms = self.fit.atoms / self.fit.noise * np.sqrt(np.maximum(1 - leverage, 1 - _LONE_LEVERAGE))
        codes = self.codes / self.looseness[:, None]
        if self.n_columns > 2 * self.rank + 2:
            atoms = atoms * (leverage < _LONE_LEVERAGE)
        if self.n_rows > 2 * self.rank + 2:
            codes = codes * (_leverage(codes) < _LONE_LEVERAGE)[:, None]
        left, values, _ = _principal(codes, atoms)
        return self.codes @ np.linalg.lstsq(codes, left, rcond=1e-10)[0], values / self.edge

    def strengths(self) -> np.ndarray:
        return self._shared()[1]

    def prune(self) -> None:
        directions, strengths = self._shared()
        rank = np.count_nonzero(strengths > self.worthwhile)
        cliffs = np.flatnonzero((strengths[1:] < _FAINT) & (strengths[:-1] > _CLIFF * strengths[1:]))
        # The first direction is often the mean, which dwarfs the rest without ending the signal.
        cliffs = cliffs[(cliffs > 0) | (strengths[1:][cliffs] < _FAINT / 2)]
        codes = directions[:, : max(1, min([rank, *(cliffs + 1)]))]
        weights = 1 / self.looseness[:, None]
        self.set(
            codes, np.linalg.lstsq(codes * weights, self.codes * weights, rcond=1e-10)[0] @ self.fit.atoms
        )
        self.keep(self.rank)
        self.dropped = strengths[self.rank :]

    def keep(self, rank: int) -> None:
        """Rotate to orthogonal atoms in order of importance, and keep the first `rank`."""
        scales = self.weighting.scales(self.fit.noise, self.size)
        left, values, right = _principal(self.codes / self.looseness[:, None], self.fit.atoms / scales)
        signs = np.where(right.sum(axis=1) < 0, -1, 1)
        codes = left * values * signs * self.looseness[:, None]
        self.set(codes[:, :rank], (right * signs[:, None] * scales)[:rank])

    def grow(self, most: int) -> None:
        for _ in range(_MAX_ROUNDS):
            before, added = self.fit.noise, 0
            if self.rank < most:
                self.give_benefit_of_doubt()
                codes, atoms, strengths = self.leftover(min(max(12, self.rank), most - self.rank))
                added = int(np.count_nonzero(strengths > self.worthwhile))
                self.add(codes[:, :added], atoms[:added])
            self.refit(clip=CLIP / 4)
            rank = self.rank
            self.prune()
            gain = np.mean(np.log(before / self.fit.noise)[self.size > 0]) if self.size.any() else 0
            if gain < 0.02 and added <= rank - self.rank:
                return

    def _capped_loss(self, noise: np.ndarray) -> float:
        size = np.abs(self.sample - self.codes @ self.fit.atoms) / noise
        return float(np.nansum(np.minimum(size, 1.5 * CLIP) ** 2))

    def without_private_atoms(self) -> _Fit:
        """An atom that a few samples share may be a rare class, or their outliers, which hide in each other's
        gaps. It is the latter if the fit does as well without it."""
        squares = (self.codes[:, -1] / self.looseness) ** 2
        if self.rank == 1 or squares.sum() ** 2 >= min(_FEW_SAMPLES, self.n_rows / 16) * (squares @ squares):
            return self
        trial = copy(self)
        trial.keep(self.rank - 1)
        trial.refit()
        trial.refit()
        trial.keep(trial.rank)
        lost = trial._capped_loss(self.fit.noise) - self._capped_loss(self.fit.noise)
        return trial.without_private_atoms() if lost < (self.worthwhile * self.edge) ** 2 else self

    def make_nonneg(self, rank: int) -> None:
        """Refactor the low-rank part into non-negative factors, from its most distinct samples."""
        scales = self.weighting.scales(self.fit.noise, self.size)
        signed_codes, signed_atoms = self.codes / self.looseness[:, None], self.fit.atoms / scales
        left, values, right = _principal(signed_codes, signed_atoms)
        points = left * values
        # Successive projection (Araújo and others, 2001), on samples scaled alike unless they are faint.
        lengths = np.linalg.norm(points, axis=1)
        remaining = points / np.maximum(lengths, np.median(lengths) / 2 + 1e-300)[:, None]
        chosen = list(self.rng.integers(len(points), size=rank))
        for k in range(min(rank, self.rank)):
            chosen[k] = np.argmax(np.linalg.norm(remaining, axis=1))
            direction = remaining[chosen[k]] / (np.linalg.norm(remaining[chosen[k]]) or 1)
            remaining = remaining - np.outer(remaining @ direction, direction)
        atoms, codes = np.maximum(points[chosen] @ right, 0), np.zeros((len(points), rank))
        for _ in range(40):
            gram = atoms @ atoms.T
            codes = solve_codes(damped(gram), points @ (right @ atoms.T) - codes @ gram, codes, nonneg=True)
            gram = codes.T @ codes
            pull = right.T @ (points.T @ codes) - atoms.T @ gram
            atoms = solve_codes(damped(gram), pull, atoms.T, nonneg=True).T
        norms = np.linalg.norm(atoms, axis=1)
        order = np.argsort(-norms * np.linalg.norm(codes, axis=0), kind="stable")
        norms[norms == 0] = 1
        self.set(
            (codes * norms * self.looseness[:, None])[:, order], (atoms / norms[:, None] * scales)[order]
        )


def _distinct_rows(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows to fit, and each row's place among them. The noise of a repeated sample would pass for signal."""
    whole_rows = np.ascontiguousarray(sample).view(f"V{sample.itemsize * sample.shape[1]}").ravel()
    _, first, copies = np.unique(whole_rows, return_index=True, return_inverse=True)
    # Among few features or few kinds of sample, repeats are the data's nature.
    if min(len(first), sample.shape[1]) < _MANY:
        return np.arange(len(sample)), np.arange(len(sample))
    return np.sort(first), np.argsort(np.argsort(first))[copies]


def fit_pilot(
    sample: np.ndarray, rank: int | None, nonneg: bool, rng: np.random.Generator, max_rank: int = MAX_RANK
) -> PilotFit:
    """Factorize `sample` (float32, NaN for gaps) at `rank`, or at the rank that it shows."""
    distinct, copies = _distinct_rows(sample)
    sample = sample[distinct]
    fit = _Fit(sample, NoiseRules.of(sample), rng)
    # With fewer than two features or four samples to an atom, a robust fit cannot be told from its noise.
    most = min(
        max_rank if rank is None else rank + _SPARE_ATOMS, max(min(fit.n_rows // 4, fit.n_columns // 2), 1)
    )
    fit.grow(most)
    if fit.looks_like_counts():
        fit = _Fit(sample, replace(fit.rules, counts=True), rng)
        fit.grow(most)
    fit = fit.without_private_atoms()
    rank_found = fit.rank
    strengths = np.concatenate([fit.strengths(), fit.dropped[:5] if len(fit.dropped) else fit.leftover(5)[2]])
    rank = rank or rank_found
    if rank < fit.rank:
        fit.keep(rank)
        fit.refit()
        fit.refit()
    fit.refit()
    fit.keep(rank)
    if rank > fit.rank:
        fit.add(*fit.leftover(rank - fit.rank)[:2])
        if rank_found == most:  # growth was cut short, so these may be more than noise
            for _ in range(3):
                fit.refit()
        fit.keep(rank)
    if nonneg:
        fit.make_nonneg(rank)
        fit.refit(nonneg=True)
    missing = rank - fit.rank
    fit.add(np.zeros((len(sample), missing)), np.zeros((missing, sample.shape[1])))
    return PilotFit(
        fit.codes[copies],
        fit.fit.atoms,
        fit.looseness[copies],
        fit.rules,
        fit.weighting,
        fit.metric,
        strengths,
        rank_found,
        fit.misfit,
    )
