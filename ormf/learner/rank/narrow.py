"""A narrow table refitted by maximum-likelihood factor analysis of its covariance.

Where each feature has a large say in the codes, the three steps move noise levels very slowly, and one more atom
makes up for a wrong level. Fisher scoring (Jöreskog, 1967) moves all levels together.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ormf.learner.coding import Coding
from ormf.learner.model import Model
from ormf.learner.sizes import row_blocks


def _factors(covariance: np.ndarray, count: int, n_samples: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the loadings, as (count, features), and each feature's noise level."""
    logs = np.zeros(len(covariance))
    for _ in range(16):
        noise = np.exp(logs / 2)
        values, axes = np.linalg.eigh(covariance / np.outer(noise, noise))
        left, rest = values[:-count], axes[:, :-count]
        # A weak prior keeps a level that the data says little about from falling to zero.
        information = (rest @ rest.T) ** 2 + np.eye(len(logs)) * 2 / n_samples
        step = np.linalg.solve(information, rest**2 @ (left - 1) - (logs - logs.mean()) * 2 / n_samples)
        if (longest := np.abs(step).max()) < 0.02:
            break
        logs += step / max(longest, 1)
    return (axes[:, -count:] * np.sqrt(np.maximum(values[-count:] - 1, 0))).T * noise, noise


def _expected_moments(coding: Coding) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the covariance of the known features, in noise levels. Gaps and outliers count by their
    posterior."""
    known, shares = coding.model.known, coding.row_weight / coding.row_weight.sum()
    filled, lost = (coding.fit() + coding.influence)[:, known], 1 - coding.weights[:, known]
    basis, roots = coding.whitened.basis[:, known], lost * np.sqrt(shares, dtype=np.float32)[:, None]
    spread = np.diag(shares @ lost)
    for rows in row_blocks((len(lost), basis.size)):
        unseen = basis * roots[rows, None]
        spread += np.tensordot(unseen, coding.covariance_matrices(rows) @ unseen, ((0, 1), (0, 1)))
    mean = shares @ filled
    return mean, ((filled - mean).T * shares) @ (filled - mean) + spread


def analysed(coding: Coding, rank: int) -> Model | None:
    """Return a model of this rank, of which the mean is one atom, if the table is narrow."""
    model, known = coding.model, coding.model.known
    if not 1 < rank < known.sum() or known.sum() > min(8 * model.rank, 64):
        return None
    mean, covariance = _expected_moments(coding)
    loadings, levels = _factors(covariance, rank - 1, coding.row_weight.sum())
    atoms, noise, is_mean = np.zeros_like(model.atoms[:rank]), model.noise.copy(), np.arange(rank) == 0
    atoms[:, known] = np.vstack([mean, loadings]) * noise[known]
    atoms[0] += coding.whitened.centre
    noise[known] *= levels
    simpler = Model.certain(atoms, np.maximum(noise, model.floor), model.floor, known)
    return replace(simpler, rejected_share=model.rejected_share).with_codes(
        is_mean * 1.0, np.diag(~is_mean * 1.0)
    )
