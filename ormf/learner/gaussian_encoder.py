"""The encoder for Gaussian noise. Its atoms have unit length."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array, issparse

from ormf.batches import dense, in_dense_pieces
from ormf.kernels.reference import Array
from ormf.learner.backends import Backend, Cpu
from ormf.learner.coder import Coder
from ormf.learner.constraints import FREE, Constraint
from ormf.learner.domain import TURN
from ormf.learner.encoding import Encoder, Encoding, too_large
from ormf.learner.evidence import Evidence
from ormf.learner.model import Model
from ormf.learner.scoring import Scales, ScoreCalibration, calibration_size, measure
from ormf.totals import Totals

_NEGLIGIBLE = 0.1  # noise levels
_FLOAT32 = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class GaussianEncoder(Encoder):
    model: Model
    constraint: Constraint = FREE
    backend: type[Backend] = Cpu

    @cached_property
    def _backend(self) -> Backend:
        return self.backend(self.model)

    @cached_property
    def scales(self) -> Scales:
        return self.calibration.scales(self.model)

    @property
    def calibration_size(self) -> int:
        return calibration_size(len(self.model.known))

    def calibrated(
        self,
        rows: Array,
        is_timed: bool,
        earlier: ScoreCalibration,
        share: float,
        evidence: Evidence | None = None,
    ) -> Self:
        return replace(
            self,
            calibration=measure(
                Coder(self.model), self.domain.readings(dense(rows)), is_timed, earlier, share, evidence
            ),
        )

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.constraint.lengths(self.model)

    @cached_property
    def dtype(self) -> type[np.floating]:
        """float32, unless that would round the low-rank part by more than the noise, as on a large offset."""
        model = self.model
        rounding = np.finfo(np.float32).eps * (np.abs(model.mean) @ np.abs(model.atoms))
        is_coarse = ((rounding > model.noise) & (model.noise > 2 * model.floor)).any()
        return np.float64 if is_coarse and model.has_normal_codes else np.float32

    @property
    def cutoff(self) -> float:
        return self.model.loss.cutoff

    @property
    def noise(self) -> np.ndarray:
        return np.where(self.model.known, self.model.noise, np.nan).astype(np.float32)

    def _is_close_to(self, later: Self) -> bool:
        old, new = self.model, later.model
        if not old.has_normal_codes:  # the published algorithm encodes under its last atoms
            return False
        # The later model's regular part, less all that these atoms can express, in noise levels.
        regular, spanned = new.root @ (new.atoms / old.noise), np.linalg.qr((old.atoms / old.noise).T)[0]
        lost = np.sum((regular - regular @ spanned @ spanned.T) ** 2, axis=0)
        changes = np.log([new.noise / old.noise, new.whitened.spread / old.whitened.spread])
        shift = np.abs(new.whitened.centre - old.whitened.centre) / (old.noise * old.whitened.spread)
        return bool(
            max(lost.mean() ** 0.5, lost.max() ** 0.5 / 4, np.abs(changes).max(), shift.max()) < _NEGLIGIBLE
        )

    def codes(self, batch: Array) -> np.ndarray:
        pieces = in_dense_pieces(batch)
        return self.stored(np.vstack([self._backend.codes(self.domain.readings(piece)) for piece in pieces]))

    def __call__(self, batch: Array, evidence: Evidence | None = None) -> Encoding:
        if issparse(batch):
            parts = map(self, in_dense_pieces(batch))
            return Encoding.stacked([replace(each, outliers=csr_array(each.outliers)) for each in parts])
        encoding = self._encode(self.domain.readings(batch), evidence)
        encoding = self._with_codes_as_outliers(batch, encoding) if len(self.domain.coded) else encoding
        return self._with_angles(batch, encoding) if len(self.domain.angles) else encoding

    def _encode(self, values: np.ndarray, evidence: Evidence | None = None) -> Encoding:
        split, unit = self._backend.encode(values, self.scales, evidence), float(self.model.noise.max())
        if split.sums[:, 6].max() * unit > _FLOAT32 and np.isinf(split.outliers).any():
            raise too_large()
        totals = Totals(
            *(split.sums.sum(axis=0)[[0, 1, 2, 4, 5, 6, 7]] * [1, 1, 1, 1, 1, unit, unit]).tolist()
        )
        score, largest = self.calibration.score(split.energies), split.sums[:, 3].astype(np.float32)
        return Encoding(self.stored(split.codes), split.outliers, score, totals, largest, split.variance)

    def _with_codes_as_outliers(self, batch: np.ndarray, encoding: Encoding) -> Encoding:
        """A code for "no reading" has no say in the fit. It is an outlier, and adds to its sample's score."""
        is_code = self.domain.is_code(batch) & self.model.known
        if not len(rows := np.flatnonzero(is_code.any(axis=1))):
            return encoding
        residuals = np.clip(batch[rows] - encoding.codes[rows] @ self.dictionary, -_FLOAT32, _FLOAT32)
        encoding.outliers[rows] += np.where(is_code[rows], residuals, 0)
        encoding.score[rows] = self._encode(batch[rows]).score
        count = float(np.count_nonzero(is_code))
        return replace(encoding, totals=encoding.totals + Totals(observed=count, outliers=count))

    def _with_angles(self, batch: np.ndarray, encoding: Encoding) -> Encoding:
        """An angle that is whole turns from its fit is no outlier."""
        angles = self.domain.angles
        residuals, outliers = (
            batch[:, angles] - encoding.codes @ self.dictionary[:, angles],
            encoding.outliers[:, angles],
        )
        limits = self.scales.limits[2:, angles].max(axis=0) * self.model.noise[angles]
        with np.errstate(invalid="ignore"):
            is_near = (np.abs((residuals + TURN / 2) % TURN - TURN / 2) < limits) & (
                np.abs(batch[:, angles]) <= TURN
            )
        encoding.outliers[:, angles] = np.where(outliers != 0, residuals, 0)
        turns = np.max(
            np.abs(residuals) / self.model.noise[angles],
            axis=1,
            where=np.isfinite(residuals) & (outliers == 0),
            initial=0,
        )
        np.maximum(encoding.largest, turns, out=encoding.largest, casting="unsafe")
        rows, which = np.nonzero(is_near & (outliers != 0))
        return self.without_outliers(encoding, rows, angles[which])

    def without_outliers(self, encoding: Encoding, rows: np.ndarray, columns: np.ndarray) -> Encoding:
        """Take these entries as regular after all. The encoding's arrays change in place."""
        sizes = np.abs(encoding.outliers[rows, columns])
        np.maximum.at(encoding.largest, rows, (sizes / self.model.noise[columns]).astype(np.float32))
        encoding.outliers[rows, columns] = 0
        return replace(
            encoding,
            totals=encoding.totals + Totals(outliers=-len(rows), outlier_mass=-sizes.sum(dtype=float)),
        )

    def lacks_readings(self, batch: np.ndarray) -> bool:
        """Tell whether a feature that has been learned has a gap or a code for "no reading" in the batch."""
        has_gaps = batch.dtype.kind == "f" and (~np.isfinite(batch).all(axis=0) & self.model.known).any()
        return bool(has_gaps or (len(self.domain.coded) and self.domain.is_code(batch).any()))

    def noise_at(self, fit: np.ndarray) -> np.ndarray:
        """Return the noise in noise levels, at a fit of shape (samples, features) in the input's units."""
        levels = ((fit - self.model.whitened.centre) / self.model.noise).astype(np.float32)
        return self.calibration.profile.scales(self.model, levels)

    def _errors(self, fit: np.ndarray, encoding: Encoding) -> np.ndarray:
        variance = 0 if encoding.variance is None else encoding.variance
        return np.asarray(self.model.noise * np.sqrt(1 + variance) * self.noise_at(fit))

    @cached_property
    def bounds(self) -> np.ndarray:
        bounds, angles = self.calibration.profile.widened(self.model).bounds, self.domain.angles
        bounds = np.vstack([bounds, np.zeros(bounds.shape[1])])
        bounds[:, angles] = self.domain.firsts, self.domain.firsts + TURN, np.ones(len(angles))
        return bounds
