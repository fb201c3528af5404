"""The encoder for Gaussian noise. Its atoms have unit length."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array, issparse

from ormf.batches import dense, in_dense_pieces
from ormf.kernels.reference import Array
from ormf.kernels.threads import map_pieces
from ormf.learner.backends import Backend, Cpu
from ormf.learner.coder import Coder
from ormf.learner.constraints import FREE, Constraint
from ormf.learner.encoding import Encoder, Encoding, too_large
from ormf.learner.evidence import Evidence
from ormf.learner.model import Model
from ormf.learner.scoring import Scales, ScoreCalibration, calibration_size, measure
from ormf.learner.sizes import row_blocks
from ormf.totals import Totals

_NEGLIGIBLE = 0.1  # noise levels


@dataclass(frozen=True)
class GaussianEncoder(Encoder):
    model: Model
    constraint: Constraint = FREE
    backend: type[Backend] = Cpu

    @cached_property
    def _coder(self) -> Coder:
        return Coder(self.model)

    @cached_property
    def _bound(self) -> tuple[Backend, Scales]:
        return self.backend(self.model), self.calibration.scales(self.model)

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
            self, calibration=measure(self._coder, dense(rows), is_timed, earlier, share, evidence)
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
        def code(piece: np.ndarray) -> np.ndarray:
            return np.vstack(map_pieces(lambda rows: self._coder(piece[rows]).codes, row_blocks(piece.shape)))

        return self._stored(np.vstack([code(piece) for piece in in_dense_pieces(batch)]))

    def __call__(self, batch: Array, evidence: Evidence | None = None) -> Encoding:
        if issparse(batch):
            parts = map(self, in_dense_pieces(batch))
            return Encoding.stacked([replace(each, outliers=csr_array(each.outliers)) for each in parts])
        backend, scales = self._bound
        split, unit = backend.encode(batch, scales, evidence), float(self.model.noise.max())
        if split.sums[:, 6].max() * unit > np.finfo(np.float32).max and np.isinf(split.outliers).any():
            raise too_large()
        totals = np.delete(split.sums.sum(axis=0), 3) * [1, 1, 1, unit**2, unit**2, unit, unit]
        score = self.calibration.score(split.energies)
        return Encoding(self._stored(split.codes), split.outliers, score, Totals(*totals.tolist()))
