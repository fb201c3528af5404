"""What some features say of each sample's codes, in information form, so that it adds over features."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ormf.kernels.reference import pack
from ormf.learner.coding import Coding
from ormf.learner.model import Model
from ormf.learner.priors import NormalPrior


def _common_lift(model: Model) -> np.ndarray:
    """Return a whitening that depends on the codes' prior alone, and so is the same for any features."""
    assert isinstance(model.prior, NormalPrior)
    return model.prior.lift(model.covariance)


def common_basis(model: Model) -> np.ndarray:
    """Return the basis that goes with the u of `Evidence.coding`."""
    return model.basis_along(model.mean, _common_lift(model)).basis


@dataclass(frozen=True)
class Evidence:
    precision: np.ndarray
    """(samples, rank, rank), without the prior's."""
    information: np.ndarray
    """The precision times the most likely codes, as (samples, rank)."""
    observed: np.ndarray
    """The number of each sample's entries."""
    weighted: np.ndarray
    """The same number times the sample's weight."""

    def __add__(self, other: Evidence) -> Evidence:
        return Evidence(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __getitem__(self, rows: slice | np.ndarray) -> Evidence:
        return Evidence(*(each[rows] for each in vars(self).values()))

    @classmethod
    def of(cls, coding: Coding) -> Evidence:
        # The coding's basis is the common one rotated, so the nearest rotation maps one to the other.
        left, _, right = np.linalg.svd(coding.whitened.lift @ np.linalg.pinv(_common_lift(coding.model)))
        turn, posterior = left @ right, np.linalg.inv(coding.covariance_matrices().astype(np.float64))
        observed, weight = np.count_nonzero(coding.z == coding.z, axis=1), coding.row_weight
        precision = turn.T @ (posterior - np.eye(len(turn))) @ turn * weight[:, None, None]
        information = (posterior @ coding.u[:, :, None])[:, :, 0] @ turn * weight[:, None]
        return cls(precision, information, observed, observed * weight)

    def coding(self, model: Model, batch: np.ndarray) -> Coding:
        """Weigh some features' entries under the codes that this evidence gives."""
        covariances = np.linalg.inv(self.precision + np.eye(model.rank))
        u, nothing = (covariances @ self.information[:, :, None])[:, :, 0], np.zeros(0)
        posterior = Coding(
            model,
            replace(model.whitened, lift=_common_lift(model)),
            z=nothing,
            codes=model.mean + u @ _common_lift(model),
            u=u,
            weights=nothing,
            influence=nothing,
            variance=nothing,
            row_weight=self.weighted / np.maximum(self.observed, 1),
            loss=nothing,
            diagonals=np.zeros(u.shape, np.float32),
            own=np.ones(len(u), bool),
            covariances=pack(covariances).astype(np.float32),
        )
        return posterior.carried_to(model, batch)
