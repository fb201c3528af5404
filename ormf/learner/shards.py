"""A learner whose features are divided into shards, each a `Learner` on its own range.

Each shard codes the samples by itself. What it finds is evidence about the codes, and evidence adds.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ormf.kernels.reference import pack
from ormf.learner.coding import Coding, code
from ormf.learner.features import Features
from ormf.learner.model import Frame, Model, matrix_root
from ormf.learner.online import Learner
from ormf.learner.review import Misfits


@dataclass(frozen=True)
class Evidence:
    """For each sample, in the coordinates in which the codes' prior is standard normal."""

    precision: np.ndarray
    information: np.ndarray
    """The precision times the best codes."""
    trust: np.ndarray
    """Two rows: the observed entries, and the same counted by the shard's trust in the sample."""

    def __add__(self, other: Evidence) -> Evidence:
        return Evidence(
            self.precision + other.precision, self.information + other.information, self.trust + other.trust
        )

    @classmethod
    def of(cls, model: Model, batch: np.ndarray) -> Evidence:
        coding, identity = code(model, batch), np.eye(model.rank)
        # The shard's frame is the common one turned, so the nearest rotation maps one to the other.
        left, _, right = np.linalg.svd(coding.frame.lift @ np.linalg.pinv(matrix_root(model.covariance)))
        turn, posterior = left @ right, np.linalg.inv(coding.covariance_matrices().astype(np.float64))
        observed, trust = np.isfinite(batch).sum(axis=1), coding.trust
        precision = turn.T @ (posterior - identity) @ turn * trust[:, None, None]
        information = (posterior @ coding.u[:, :, None])[:, :, 0] @ turn * trust[:, None]
        return cls(precision, information, np.stack([observed, observed * trust]))

    def coding(self, model: Model, batch: np.ndarray) -> Coding:
        """Of one shard's entries, under the codes that all shards' evidence gives."""
        covariances = np.linalg.inv(self.precision + np.eye(model.rank))
        u, frame = (
            (covariances @ self.information[:, :, None])[:, :, 0],
            Frame.along(model, model.mean, matrix_root(model.covariance)),
        )
        trust, own = self.trust[1] / np.maximum(self.trust[0], 1), np.ones(len(u), bool)
        codes, packed = frame.origin + u @ frame.lift, pack(covariances).astype(np.float32)
        agreed = Coding(
            model,
            frame,
            None,
            codes,
            u,
            None,
            None,
            None,
            trust,
            0 * trust,
            0 * u.astype(np.float32),
            own,
            packed,
        )
        return model.method.constraint.confine_codes(agreed.carried_to(model, batch))


def with_features(learner: Learner, features: Features) -> Learner:
    misfits = Misfits.none(len(features.model.noise))
    return replace(learner, model=features.model, summaries=features.summaries, misfits=misfits)


def rejoined(pieces: Sequence[tuple[Learner, slice]]) -> Learner:
    """These ranges of these learners' features, side by side."""
    parts = [Features(each.model, each.summaries).select(features) for each, features in pieces]
    return with_features(pieces[0][0], Features.side_by_side(parts))
