"""The model, and the coordinates in which samples are coded under it.

    x[i, j] = codes[i] · atoms[:, j] + noise[j] ε,   codes[i] ~ Normal(mean, covariance)

The data's mean is an atom whose code has no variance, or it lies in the span of the others.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar

import numpy as np

if TYPE_CHECKING:
    from ormf.device import Device
    from ormf.learner.constraints import Constraint
    from ormf.learner.noise import NoiseModel


def without_cache(instance: Any) -> dict[str, object]:
    """A dataclass's fields alone: what it has cached is not sent to workers."""
    return {each.name: getattr(instance, each.name) for each in fields(instance)}


@dataclass(frozen=True)
class Method:
    """What varies between one kind of factorization and another."""

    noise_model: NoiseModel
    constraint: Constraint
    device: Device


@dataclass(frozen=True)
class Model:
    """All in float64, which holds a small signal on a large offset."""

    PER_FEATURE: ClassVar[tuple[str, ...]] = ("atoms", "noise", "floor", "known")

    method: Method
    atoms: np.ndarray
    """W, as (rank, features)."""
    noise: np.ndarray
    floor: np.ndarray
    """The least that `noise` may be."""
    known: np.ndarray
    """The features that have been learned. The others count as gaps."""
    mean: np.ndarray
    covariance: np.ndarray
    uncertainty: np.ndarray
    """The covariance of a feature's atoms, in noise levels, summed over the features."""
    doubt: np.ndarray
    """The same as a sample meets it: less, since the sample has helped to fit its own features."""
    rejected: float = 1.0
    """The usual share of the entries that have no weight."""
    regimes: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """If the codes come in regimes, each one's share of the second moments of (1, codes − mean)."""

    __getstate__ = without_cache

    @classmethod
    def certain(
        cls, method: Method, atoms: np.ndarray, noise: np.ndarray, floor: np.ndarray, known: np.ndarray
    ) -> Model:
        """With atoms that are beyond doubt, and codes that are all 0 until `with_codes` says otherwise."""
        rank = len(atoms)
        return cls(method, atoms, noise, floor, known, np.zeros(rank), *np.zeros((3, rank, rank)))

    def with_codes(self, mean: np.ndarray, covariance: np.ndarray) -> Model:
        return replace(self, mean=mean, covariance=covariance, regimes=np.zeros(0))

    def combined(self, lift: np.ndarray) -> Model:
        """With atoms that are these combinations of the present ones, and codes yet to be given."""
        uncertainty, doubt = (lift @ each @ lift.T for each in (self.uncertainty, self.doubt))
        return replace(self, atoms=lift @ self.atoms, uncertainty=uncertainty, doubt=doubt)

    def extended(self, atoms: np.ndarray, variances: np.ndarray) -> Model:
        """With more atoms, whose codes have these variances."""
        uncertainty, doubt, covariance = (
            np.pad(each, (0, len(atoms))) for each in (self.uncertainty, self.doubt, self.covariance)
        )
        covariance[self.rank :, self.rank :] = np.diag(variances)
        grown = replace(self, atoms=np.vstack([self.atoms, atoms]), uncertainty=uncertainty, doubt=doubt)
        return grown.with_codes(np.pad(self.mean, (0, len(atoms))), covariance)

    def select(self, features: slice | np.ndarray) -> Model:
        share = self.known[features].sum() / max(self.known.sum(), 1)
        part = each_feature_array(self, lambda _, values: values[..., features])
        return replace(part, uncertainty=self.uncertainty * share, doubt=self.doubt * share)

    @property
    def rank(self) -> int:
        return len(self.atoms)

    @cached_property
    def frame(self) -> Frame:
        return self.method.constraint.frame(self)

    @cached_property
    def root(self) -> np.ndarray:
        """The upper triangular R with Rᵀ R = E[h hᵀ], under which codes have unit size. A first atom that
        holds a huge offset stays out of the other rows of R W."""
        stacked = np.vstack([self.mean, matrix_root(self.covariance)])
        sizes = np.linalg.norm(stacked, axis=0)
        return triangle(np.vstack([stacked, np.diag(np.where(sizes > 0, 1e-6 * sizes, 1.0))]))


def triangle(matrix: np.ndarray) -> np.ndarray:
    """The R of its QR decomposition."""
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def matrix_root(covariance: np.ndarray) -> np.ndarray:
    """An L with Lᵀ L = `covariance`. The column of a code that does not vary is exactly zero."""
    sizes = np.sqrt(np.maximum(covariance.diagonal(), 0))
    safe = np.where(sizes > 0, sizes, 1)
    values, vectors = np.linalg.eigh(covariance / safe / safe[:, None])
    return (vectors * np.sqrt(np.maximum(values, 0))).T * sizes


@dataclass(frozen=True)
class Frame:
    """codes = origin + u @ lift, so that in noise levels x − centre = u @ basis + ε."""

    origin: np.ndarray
    lift: np.ndarray
    centre: np.ndarray
    basis: np.ndarray
    gram: np.ndarray
    """Of the basis, with the doubt about the atoms."""

    @classmethod
    def along(cls, model: Model, origin: np.ndarray, lift: np.ndarray) -> Frame:
        basis = lift @ model.atoms
        basis /= model.noise
        gram = basis @ basis.T + lift @ model.doubt @ lift.T
        return cls(origin, lift, origin @ model.atoms, basis.astype(np.float32), gram)

    @classmethod
    def whitened(cls, model: Model) -> Frame:
        """The frame in which u is standard normal and `gram` is diagonal, the strongest direction first."""
        frame = cls.along(model, model.mean, matrix_root(model.covariance))
        gains, axes = np.linalg.eigh(frame.gram)
        axes, gram = axes.T[::-1], np.diag(np.maximum(gains[::-1], 0))
        return replace(frame, lift=axes @ frame.lift, basis=axes.astype(np.float32) @ frame.basis, gram=gram)

    @cached_property
    def spread(self) -> np.ndarray:
        """How far each feature is from the centre for a u of unit size, in noise levels."""
        return np.sqrt(1 + np.einsum("kj,kj->j", self.basis, self.basis), dtype=np.float64)


class _ByFeature(Protocol):
    PER_FEATURE: ClassVar[tuple[str, ...]]
    """The fields whose last axis runs over the features."""
    __dataclass_fields__: ClassVar[dict[str, Any]]


ByFeature = TypeVar("ByFeature", bound=_ByFeature)


def each_feature_array(whole: ByFeature, change: Callable[[str, np.ndarray], np.ndarray]) -> ByFeature:
    return replace(whole, **{name: change(name, getattr(whole, name)) for name in whole.PER_FEATURE})


def joined(parts: Sequence[ByFeature]) -> ByFeature:
    return each_feature_array(parts[0], lambda name, _: np.hstack([getattr(part, name) for part in parts]))


def with_part(whole: ByFeature, features: np.ndarray, part: ByFeature) -> ByFeature:
    def merged(name: str, values: np.ndarray) -> np.ndarray:
        values = values.copy()
        values[..., features] = getattr(part, name)
        return values

    return each_feature_array(whole, merged)


def with_unknown_features(whole: ByFeature, count: int) -> ByFeature:
    def padded(name: str, values: np.ndarray) -> np.ndarray:
        widths = [*[(0, 0)] * (values.ndim - 1), (0, count)]
        return np.pad(values, widths, "minimum") if name in ("noise", "floor") else np.pad(values, widths)

    return each_feature_array(whole, padded)
