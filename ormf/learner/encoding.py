"""Samples under a dictionary that is frozen: their codes, outliers and scores."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from ormf.batches import stacked
from ormf.errors import OrmfError
from ormf.kernels.reference import Array
from ormf.learner.domain import Domain
from ormf.learner.fills import Fills, in_gaps
from ormf.learner.losses import CUTOFF
from ormf.learner.per_feature import without_cache
from ormf.learner.scoring import ScoreCalibration
from ormf.totals import Totals


@dataclass(frozen=True)
class Encoding:
    codes: np.ndarray
    """(samples, rank)"""
    outliers: Array
    """(samples, features), and sparse if the batch was."""
    score: np.ndarray
    """How improbable each sample is: about 1 for an ordinary one."""
    totals: Totals
    largest: np.ndarray
    """Each sample's largest residual that is no outlier, in noise levels. It is 0 for counts."""
    variance: np.ndarray | None = None
    """The variance of the fit at each entry, in noise levels, where a dense batch has gaps."""

    @classmethod
    def stacked(cls, parts: Sequence[Encoding]) -> Encoding:
        codes, outliers, score = map(
            stacked, zip(*((e.codes, e.outliers, e.score) for e in parts), strict=True)
        )
        return cls(
            codes,
            outliers,
            score,
            sum((each.totals for each in parts), Totals()),
            np.concatenate([each.largest for each in parts]),
        )


@dataclass(frozen=True)
class Encoder(ABC):
    """A model as users see it: with atoms of a standard length, padded with atoms of zeros to `rank`."""

    model: Any
    rank: int
    calibration: ScoreCalibration = field(default_factory=ScoreCalibration)
    domain: Domain = field(default_factory=Domain)

    __getstate__ = without_cache

    @abstractmethod
    def __call__(self, batch: Array) -> Encoding:
        """Encode a dense or a sparse batch."""

    @abstractmethod
    def codes(self, batch: Array) -> np.ndarray:
        """Return only the codes, which is quicker."""

    @property
    @abstractmethod
    def lengths(self) -> np.ndarray:
        """What each of the model's atoms is divided by."""

    @property
    @abstractmethod
    def noise(self) -> np.ndarray:
        """Each feature's noise level, or NaN if it has never been observed."""

    @abstractmethod
    def _is_close_to(self, later: Self) -> bool: ...

    @property
    def cutoff(self) -> float:
        """The noise levels from which a residual is an outlier."""
        return CUTOFF

    @property
    def dtype(self) -> type[np.floating]:
        return np.float32

    @property
    def calibration_size(self) -> int:
        """How many samples `calibrated` wants."""
        return 0

    def calibrated(self, rows: Array, is_timed: bool, earlier: ScoreCalibration, share: float) -> Self:
        """Make scores about 1 for such `rows`. They stand for this `share` of all that was learned."""
        return self

    @property
    def bounds(self) -> np.ndarray:
        """Each feature's least and greatest possible value, and 1 if it is an angle, as (3, features)."""
        return np.tile([[0], [np.inf], [0]], len(self.model.known))

    def fills(self, batch: np.ndarray, encoding: Encoding, error_factor: float = 1.0) -> Fills | None:
        """Estimate the gaps of a dense batch from each sample's other entries, if it has any."""
        if (
            encoding.totals.observed >= len(batch) * self.model.known.sum()
            or not (is_gap := ~np.isfinite(batch) & self.model.known).any()
        ):
            return None
        fit = encoding.codes @ self.dictionary
        return in_gaps(is_gap, fit, self._errors(fit, encoding) * error_factor, self.bounds)

    def _errors(self, fit: np.ndarray, encoding: Encoding) -> np.ndarray:
        """Return the standard errors of values whose mean is `fit`."""
        return np.asarray(np.sqrt(np.maximum(fit, 0) * self.model.dispersion))

    @cached_property
    def dictionary(self) -> np.ndarray:
        atoms = np.zeros((self.rank, len(self.model.known)), self.dtype)
        np.divide(self.model.atoms, self.lengths[:, None], out=atoms[: self.model.rank])
        return atoms

    def serves_for(self, later: Self) -> bool:
        """Tell whether a later model differs so little that samples lose next to nothing under this one."""
        old, new = self.model, later.model
        is_alike = (self.rank, old.atoms.shape) == (later.rank, new.atoms.shape) and (
            old.known == new.known
        ).all()
        return bool(
            is_alike and len(self.domain.coded) == len(later.domain.coded) and self._is_close_to(later)
        )

    def stored(self, codes: np.ndarray) -> np.ndarray:
        codes, spare = codes * self.lengths, self.rank - self.model.rank
        codes = np.pad(codes, ((0, 0), (0, spare))) if spare else codes
        if not (np.abs(codes) <= np.finfo(self.dtype).max).all():
            raise too_large()
        return codes.astype(self.dtype)


def too_large() -> OrmfError:
    return OrmfError(
        "The values are too large for results in float32, which ends at 3.4e38; scale them down."
    )
