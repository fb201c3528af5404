"""Samples under a dictionary that is frozen: their codes, outliers and scores."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ormf.errors import OrmfError
from ormf.kernels.reference import Array
from ormf.kernels.threads import map_pieces
from ormf.learner.coding import Coder
from ormf.learner.model import Model, without_cache
from ormf.learner.scoring import Gauge, energies, measure
from ormf.learner.sizes import row_blocks
from ormf.totals import Totals

_NEGLIGIBLE = 0.1


@dataclass(frozen=True)
class Encoding:
    codes: np.ndarray
    outliers: np.ndarray
    score: np.ndarray
    """How improbable each sample is: about 1 for an ordinary one."""
    totals: Totals


@dataclass(frozen=True)
class Encoder:
    """A model as users see it: atoms of unit length, padded with atoms of zeros to `rank`."""

    model: Model
    rank: int
    gauge: Gauge = field(default_factory=Gauge)

    __getstate__ = without_cache

    def gauged(self, rows: np.ndarray, is_timed: bool, earlier: Gauge, share: float) -> Encoder:
        """With scores that are about 1 for such `rows`. They stand for this `share` of all that was learned."""
        return replace(self, gauge=measure(self._coder, rows, is_timed, earlier, share))

    @cached_property
    def _coder(self) -> Coder:
        return Coder(self.model)

    @cached_property
    def _lengths(self) -> np.ndarray:
        return self.model.method.constraint.lengths(self.model)

    @cached_property
    def dtype(self) -> type[np.floating]:
        """float32, unless that would round the low-rank part by more than the noise, as on a large offset."""
        model = self.model
        rounding = np.finfo(np.float32).eps * (np.abs(model.mean) @ np.abs(model.atoms))
        return (
            np.float64
            if ((rounding > model.noise) & (model.noise > 2 * model.floor)).any() and self._coder.fallback
            else np.float32
        )

    @cached_property
    def dictionary(self) -> np.ndarray:
        atoms = np.zeros((self.rank, len(self.model.noise)), self.dtype)
        np.divide(self.model.atoms, self._lengths[:, None], out=atoms[: self.model.rank])
        return atoms

    @property
    def noise(self) -> np.ndarray:
        """NaN for a feature that has never been observed."""
        return np.where(self.model.known, self.model.noise, np.nan).astype(np.float32)

    def serves_for(self, later: Encoder) -> bool:
        """Whether a later model differs so little that samples lose next to nothing under this one."""
        old, new = self.model, later.model
        if (self.rank, old.atoms.shape) != (later.rank, new.atoms.shape) or (old.known != new.known).any():
            return False
        if not self._coder.fallback:  # the published algorithm encodes under its last atoms
            return False
        # The later model's regular part, less all that these atoms can express, in noise levels.
        regular, spanned = new.root @ (new.atoms / old.noise), np.linalg.qr((old.atoms / old.noise).T)[0]
        lost = np.sum((regular - regular @ spanned @ spanned.T) ** 2, axis=0)
        changes = np.log([new.noise / old.noise, new.frame.spread / old.frame.spread])
        shift = np.abs(new.frame.centre - old.frame.centre) / (old.noise * old.frame.spread)
        return bool(
            max(lost.mean() ** 0.5, lost.max() ** 0.5 / 4, np.abs(changes).max(), shift.max()) < _NEGLIGIBLE
        )

    def _stored(self, codes: np.ndarray) -> np.ndarray:
        codes = np.pad(codes * self._lengths, ((0, 0), (0, self.rank - self.model.rank)))
        if not (np.abs(codes) <= np.finfo(self.dtype).max).all():
            raise too_large()
        return codes.astype(self.dtype)

    def codes(self, batch: Array) -> np.ndarray:
        coder = self._coder
        blocks = row_blocks(batch.shape, coder.device)
        return self._stored(np.vstack(map_pieces(lambda rows: coder(batch[rows, ...]).codes, blocks)))

    def __call__(self, batch: Array) -> Encoding:
        model, coder, outliers = self.model, self._coder, np.empty(batch.shape, np.float32)
        device, cutoff, scales = coder.device, model.method.noise_model.cutoff, self.gauge.scales(model)

        def encode(rows: slice) -> tuple[np.ndarray, ...]:
            values = device.put(batch[rows, ...])
            coding = coder(values)
            fit = coding.fit(outliers[rows])
            score = self.gauge.score(energies(coder, coding, fit, scales))
            found, sums = device.kernels.split(values, coding.z, fit, device.put(model.noise), cutoff)
            outliers[rows] = device.get(found)
            return coding.codes, score, device.get(sums)

        pieces = map_pieces(encode, row_blocks(batch.shape, device))
        codes, score, sums = map(np.concatenate, zip(*pieces, strict=True))
        unit = float(model.noise.max())
        if sums[:, 6].max() * unit > np.finfo(np.float32).max and np.isinf(outliers).any():
            raise too_large()
        totals = np.delete(sums.sum(axis=0), 3) * [1, 1, 1, unit**2, unit**2, unit, unit]
        return Encoding(self._stored(codes), outliers, score, Totals(*totals.tolist()))


def too_large() -> OrmfError:
    return OrmfError(
        "The values are too large for results in float32, which ends at 3.4e38; scale them down."
    )
