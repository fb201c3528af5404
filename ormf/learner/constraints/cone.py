"""The narrowest cone of non-negative atoms around some samples.

Any wider cone fits as well, so the fit alone does not say which atoms are the real parts.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from ormf.kernels.pivoting import solve_nonneg
from ormf.kernels.small import damped
from ormf.learner.basis import triangle

_MOST_PASSES = 150
_PUREST = 0.1  # of the samples that each atom has on average


class _Cone(NamedTuple):
    atoms: np.ndarray
    weights: np.ndarray
    misfits: np.ndarray
    """Each sample's squared distance from it."""


def tightest(
    codes: np.ndarray, basis: np.ndarray, stray: float, max_rank: int
) -> tuple[np.ndarray, np.ndarray]:
    """Atoms and their weights for the samples `codes @ basis`, which chance moves by `stray` in each direction.

    There are as many atoms as the basis has, or up to `max_rank` where no such cone can hold the samples."""
    rank = len(basis)
    # What lies outside the true cone if all samples are on its faces; but never a noticeable loss of fit.
    variation = np.sum(((codes - codes.mean(axis=0)) @ triangle(basis.T).T) ** 2) / len(codes)
    allowed = min(rank * stray**2 / 2, basis.shape[1] / 50 + variation / 500)
    cone = _widened(codes, basis, _narrowest(codes, basis, _purest(codes, basis), stray) @ basis, allowed)
    while len(cone.atoms) < min(max_rank, 2 * rank) and cone.misfits.mean() > 4 * allowed:
        worst = codes[np.argmax(cone.misfits)] @ basis
        wider = _widened(codes, basis, np.vstack([cone.atoms, worst]), allowed)
        if wider.misfits.mean() > 0.8 * cone.misfits.mean():
            break
        cone = wider
    return cone.atoms, cone.weights


def _purest(codes: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Successive projections: each is the mean of the samples furthest from the span of those before."""
    mass = np.abs(codes @ basis.sum(axis=1))
    codes = codes / (mass + mass.mean() + 1e-300)[:, None]  # of a faint sample, the direction is mostly noise
    points, chosen = codes @ triangle(basis.T).T, []
    count = max(int(_PUREST * len(codes) / len(basis)), 1)
    for _ in basis:
        along = points @ points[np.argmax(np.vecdot(points, points))]
        near = np.argsort(-along, kind="stable")[: np.clip(np.sum(along > along.max() / 2), 1, count)]
        chosen.append(codes[near].mean(axis=0))
        axis = points[near].mean(axis=0)
        points -= np.outer(points @ axis, axis / max(axis @ axis, 1e-300))
    return np.array(chosen)


def _narrowest(codes: np.ndarray, basis: np.ndarray, edges: np.ndarray, stray: float) -> np.ndarray:
    """From these `edges`, those of the cone of least volume that samples leave only by about `stray`."""
    rank, edges = len(edges), edges * np.abs(codes @ np.linalg.pinv(edges)).mean(axis=0)[:, None]
    shares = codes @ np.linalg.pinv(edges)
    mean, metric = shares.mean(axis=0), np.linalg.inv(damped(edges @ (basis @ basis.T) @ edges.T, 1e-12))

    def cost(flat: np.ndarray, stiffness: float) -> tuple[float, np.ndarray]:
        faces = flat.reshape(rank, rank)
        lengths, means = np.sqrt(np.vecdot(faces.T @ metric, faces.T)), np.maximum(mean @ faces, 1e-9)
        distances = np.minimum(shares @ faces, 0) / lengths
        misfits = np.mean(distances**2, axis=0)
        slope = shares.T @ distances / len(shares) / lengths - metric @ faces * misfits / lengths**2
        volume = np.log(means).sum() - np.linalg.slogdet(faces)[1]
        slope = 2 * stiffness * slope + np.outer(mean, 1 / means) - np.linalg.pinv(faces).T
        return volume + stiffness * misfits.sum(), slope.ravel()

    # Softer faces than the first would let the cone collapse. Where chance is that large, the edges are as good.
    faces, softest = np.eye(rank), 20 * metric.trace()
    if not 0 < softest < stray**-2:
        return edges
    for stiffness in np.geomspace(softest, min((2 * stray) ** -2, 1e5 * softest), 4):
        faces = minimize(cost, faces.ravel(), (stiffness,), "L-BFGS-B", jac=True, options={"maxiter": 100}).x
        faces = faces.reshape(rank, rank)
    return np.linalg.pinv(faces) @ edges


def _widened(codes: np.ndarray, basis: np.ndarray, atoms: np.ndarray, allowed: float) -> _Cone:
    """Alternating least squares, which moves the atoms outwards, until the misfit is `allowed`."""
    atoms, weights = np.maximum(atoms, 0), np.ones((len(codes), len(atoms)))
    sizes = np.vecdot(codes @ (basis @ basis.T), codes)
    for passes in range(_MOST_PASSES):
        if passes:
            atoms = solve_nonneg(weights.T @ weights, basis.T @ (codes.T @ weights), atoms.T).T
        atoms = atoms / np.maximum(np.linalg.norm(atoms, axis=1, keepdims=True), 1e-300)
        gram, targets = atoms @ atoms.T, codes @ (basis @ atoms.T)
        weights = solve_nonneg(gram, targets, weights)
        misfits = sizes - np.vecdot(2 * targets - weights @ gram, weights)
        if misfits.mean() <= allowed:
            break
    return _Cone(np.ascontiguousarray(atoms), weights, misfits)
