"""A mixture as the prior of the codes, for filling gaps.

Real samples come in regimes, such as night and rush hour. Where a sample's own entries leave its codes in doubt,
the regime that it is in says more of them than one normal distribution does.
"""

from __future__ import annotations

import numpy as np

from ormf.kernels import fused
from ormf.kernels.reference import pack, unpack
from ormf.learner.coding import Coding

_MOST_REGIMES = 24
_ROUNDS = 10
_ROWS = 512


def _posterior(coding: Coding, rows: np.ndarray, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """The mean u of these samples; the next `moments`, each a regime's share of E[(1, u)ᵀ(1, u)]; and the log
    of how much more probable the samples are than under one normal prior."""
    shares, means = moments[:, 0, 0], moments[:, 0, 1:] / moments[:, :1, 0]
    priors = np.linalg.inv(moments[:, 1:, 1:] / shares[:, None, None] - means[:, :, None] * means[:, None])
    offsets, changes = (
        np.log(shares) + np.linalg.slogdet(priors)[1] / 2,
        pack(priors - np.eye(means.shape[1])),
    )
    found, following, gain = [], np.zeros_like(moments), 0.0
    for some in np.array_split(rows, -(-len(rows) // _ROWS)):
        u = coding.u[some]
        _, precision, before = fused.solve_with_logs(
            pack(coding.covariance_matrices(some)), u.astype(np.float32)
        )
        # Each regime's posterior, as a step from the one under the normal prior.
        apart = means[:, None] - u
        pulled = apart @ priors
        gradient, grams = (pulled + u).astype(np.float32), precision + changes[:, None].astype(np.float32)
        steps, covariances, after = fused.solve_with_logs(np.concatenate(grams), np.concatenate(gradient))
        steps, after = steps.reshape(gradient.shape), after.reshape(len(means), -1)
        logs = (
            offsets[:, None]
            + (np.vecdot(steps, gradient) - np.vecdot(pulled, apart) + np.vecdot(u, u) - after - before) / 2
        )
        logs = np.nan_to_num(logs, nan=-1e30)
        total = np.logaddexp.reduce(logs)
        weights, placed = (
            np.exp(logs - total),
            np.pad(u + np.nan_to_num(steps), ((0, 0), (0, 0), (1, 0)), constant_values=1),
        )
        found.append(np.einsum("ki,kir->ir", weights, placed[:, :, 1:]))
        following += (placed * weights[:, :, None]).mT @ placed
        following[:, 1:, 1:] += unpack(
            (weights[:, None].astype(np.float32) @ covariances.reshape(grams.shape))[:, 0]
        )
        gain += total.sum()
    return np.concatenate(found), following / len(rows), gain


def _uncertain(coding: Coding) -> np.ndarray:
    """The samples with a gap at which the fit's variance is a good part of the noise."""
    is_gap = np.isnan(coding.z) & coding.model.known
    return np.flatnonzero((is_gap & (coding.variance > 0.1)).any(axis=1))


def _bordered(matrix: np.ndarray) -> np.ndarray:
    bordered = np.pad(matrix, (1, 0))
    bordered[0, 0] = 1
    return bordered


def fit_regimes(coding: Coding) -> np.ndarray:
    """`Model.regimes`, by EM. There are none unless the evidence pays for their parameters."""
    rows, rank = np.flatnonzero(coding.row_weight > 0.5), coding.model.rank
    count, none = min(_MOST_REGIMES, len(rows) // (6 * rank)), coding.model.regimes[:0]
    if count < 2 or len(_uncertain(coding)) < len(rows) / 10:
        return none
    # The first regimes come from halving the samples along their widest direction, again and again.
    groups, placed = [rows], np.pad(coding.u, ((0, 0), (1, 0)), constant_values=1)
    while len(groups) < count:
        widest = groups.pop(int(np.argmax([coding.u[each].var(axis=0).sum() * len(each) for each in groups])))
        apart = coding.u[widest] - coding.u[widest].mean(axis=0)
        is_above = apart @ np.linalg.svd(apart, full_matrices=False)[2][0] > 0
        groups += [widest[is_above], widest[~is_above]] if is_above.any() else [widest, widest]
    moments = np.stack([placed[each].T @ placed[each] for each in groups]) / len(rows)
    for _ in range(_ROUNDS):
        _, moments, gain = _posterior(coding, rows, _shrunk(moments, len(rows)))
    if gain < count * rank * (rank + 3) / 2:
        return none
    lift = _bordered(coding.whitened.lift)
    return np.asarray(lift.T @ _shrunk(moments, len(rows)) @ lift)


def _shrunk(moments: np.ndarray, count: int) -> np.ndarray:
    """As if each regime had one more sample for each atom, with the regimes' usual spread about its mean."""
    moments = moments[moments[:, 0, 0] * count > 1]
    centres = moments[:, 0, :, None] * moments[:, :1] / moments[:, :1, :1] ** 2
    usual = (moments - centres * moments[:, :1, :1]).sum(axis=0) + 1e-3 * np.diag(
        np.arange(moments.shape[1]) > 0
    )
    return np.asarray(moments + (centres + usual) * moments.shape[1] / count)


def refined(coding: Coding) -> Coding:
    """With the codes that the model's regimes give."""
    if not len(coding.model.regimes) or not len(rows := _uncertain(coding)):
        return coding
    whitened, u = coding.whitened, coding.u.copy()
    inverse, regimes = np.linalg.pinv(whitened.lift, rcond=1e-9), coding.model.regimes
    moments = _bordered(inverse).T @ regimes @ _bordered(inverse)
    moments[:, 1:, 1:] += (np.eye(len(inverse)) - whitened.lift @ inverse) * regimes[
        :, :1, :1
    ]  # a code that does not vary
    # The normal prior stays, with a small share, for samples of no known regime.
    u[rows] = _posterior(coding, rows, np.concatenate([moments, np.eye(len(u[0]) + 1)[None] / 1000]))[0]
    return coding.with_codes(u, whitened.origin + u @ whitened.lift)
