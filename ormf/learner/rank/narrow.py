"""The least rank that a narrow table needs, by maximum-likelihood factor analysis of its covariance.

Where each feature has a large say in the codes, the three steps move noise levels very slowly, and what a wrong
level leaves in the residual looks like one more atom. Fisher scoring (Jöreskog, 1967) moves all levels together.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.special import chdtri

from ormf.learner.coding import Coding
from ormf.learner.model import Model


def _factor(covariance: np.ndarray, rank: int, count: int) -> tuple[np.ndarray, np.ndarray, float]:
    """The loadings, the noise levels, and the likelihood ratio statistic of `count` samples against the model."""
    logs = np.zeros(len(covariance))
    for _ in range(16):
        noise = np.exp(logs / 2)
        values, axes = np.linalg.eigh(covariance / np.outer(noise, noise))
        left, rest = np.maximum(values[:-rank], 1e-12), axes[:, :-rank]
        # A weak prior keeps a level that the data says little about from falling to zero.
        information = (rest @ rest.T) ** 2 + np.eye(len(logs)) * 2 / count
        step = np.linalg.solve(information, rest**2 @ (left - 1) - (logs - logs.mean()) * 2 / count)
        if (longest := np.abs(step).max()) < 0.02:
            break
        logs += step / max(longest, 1)
    loadings = axes[:, -rank:] * np.sqrt(np.maximum(values[-rank:] - 1, 0))
    return loadings.T * noise, noise, count * float(np.sum(left - np.log(left) - 1))


def simplest(coding: Coding) -> Model | None:
    """The model of the least rank that the samples without gaps or outliers do not reject, if it is another."""
    model, known, width = coding.model, coding.model.known, int(coding.model.known.sum())
    if width > min(8 * model.rank, 64):
        return None
    z = coding.z[(coding.weights[:, known] > 0).all(axis=1)][:, known].astype(np.float64)
    found = None
    for rank in range(model.rank - 2, 0, -1) if len(z) > 10 * width else ():
        loadings, noise, statistic = _factor(np.cov(z.T), rank, len(z))
        if statistic > chdtri(max(((width - rank) ** 2 - width - rank) / 2, 1), 1e-4):
            break
        found = np.vstack([z.mean(axis=0), loadings]), noise
    if found is None:
        return None
    atoms, noise = np.zeros((len(found[0]), len(known))), model.noise.copy()
    atoms[:, known] = found[0] * model.noise[known]
    atoms[0] += coding.whitened.centre
    noise[known] *= found[1]
    is_mean = np.arange(len(atoms)) == 0
    simpler = Model.certain(atoms, np.maximum(noise, model.floor), model.floor, known)
    return replace(simpler, rejected_share=model.rejected_share).with_codes(
        is_mean * 1.0, np.diag(~is_mean * 1.0)
    )
