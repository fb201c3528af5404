"""An atom for light that has not been seen before, such as a lamp that is switched on.

Until it has an atom, a strong change of light is masked like an object and so is never learned. It is smooth
and keeps the scene's texture, which lets it be fitted directly, also behind whatever stands in the way.
"""

from __future__ import annotations

import numpy as np
from numpy.polynomial.legendre import legvander

from ormf.video.background import thumbnails
from ormf.video.background.model import Background
from ormf.video.grid import GAP, STEPS, Grid

_DEGREE = 4
_TERMS = np.add.outer(np.arange(_DEGREE + 1), np.arange(_DEGREE + 1)) <= _DEGREE
_THRESHOLDS = (1.0, 0.5, 0.3, 0.2, 0.12, 0.08)  # of Tukey's biweight, on the logarithm of the gain
_LIT = 20.0 * STEPS
_FITS = 4.0  # noise levels
_POOR_FIT, _GOOD_FIT, _CLEARLY_BETTER = 0.8, 0.6, 0.12  # shares of the probes that fit
_CANDIDATES = 3
_SPREAD = 0.3  # how much of the new light a frame is expected to have
_PLAIN_TO_SEE = 10.0 * STEPS
_SAME_SCENE = 0.5  # or smooth light would do for a plain object that fills the frame


def _basis(size: int) -> np.ndarray:
    return legvander(np.linspace(-1, 1, size), _DEGREE)


def _fit_field(
    observed: np.ndarray, expected: np.ndarray, terms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients of a smooth log gain between two (3, probe) arrays, and each plane's own log gain."""
    logs = np.log(np.maximum(observed, 1) / np.maximum(expected, 1))
    bare_share = np.clip(np.minimum(observed, expected).mean(axis=0) / _LIT, 0, 1) ** 2
    field, weights = np.full(len(terms), np.median(logs)), bare_share
    for threshold in _THRESHOLDS:
        weights = bare_share * np.maximum(1 - ((logs.mean(axis=0) - field) / threshold) ** 2, 0) ** 2
        weighted = terms.T * weights
        coefficients = np.linalg.solve(
            weighted @ terms + np.eye(terms.shape[1]), weighted @ logs.mean(axis=0)
        )
        field = terms @ coefficients
    return coefficients, (logs - field) @ weights / (weights.sum() + 1)


def _terms(grid: Grid) -> np.ndarray:
    """Return the (probe, term) values of the polynomials that make up a smooth field."""
    y, x = np.divmod(grid.probes, grid.shape[1])
    return (_basis(grid.shape[0])[y, :, None] * _basis(grid.shape[1])[x, None, :])[:, _TERMS]


def unexplained(grid: Grid, before: np.ndarray, after: np.ndarray) -> float:
    """Return the share of the picture `after` that smooth light on `before` does not explain."""
    old, new, terms = grid.probed(before).astype(float), grid.probed(after).astype(float), _terms(grid)
    coefficients, colour = _fit_field(new, old, terms)
    relit = np.minimum(old * np.exp(terms @ coefficients + colour[:, None]), grid.ceiling)
    return float(np.mean((np.abs(new - relit) > _PLAIN_TO_SEE) & (np.minimum(old, new) != GAP), axis=1).max())


def add_light(background: Background, pictures: np.ndarray, codes: np.ndarray) -> Background | None:
    """Return the background with one more atom, if smooth light explains one of the pictures that fit worst."""
    grid = background.grid
    observed, atoms = grid.probed(pictures), grid.probed(background.atoms)
    limit = _FITS / grid.probed(background.inverse_noise)

    def fit_share(values: np.ndarray, fitted: np.ndarray) -> np.ndarray:
        return np.mean((np.abs(values - fitted).max(axis=-2) < limit) | (values[..., 0, :] == GAP), axis=-1)

    shares = fit_share(observed, np.tensordot(codes, atoms, 1) - np.float32(grid.bias))
    for i in np.argsort(shares, kind="stable")[:_CANDIDATES]:
        if shares[i] > _POOR_FIT:
            break
        filled = np.where(pictures[i] == GAP, background.plate, pictures[i])
        if thumbnails.likeness(thumbnails.of(np.stack([filled, background.plate])))[0, 1] < _SAME_SCENE:
            continue
        expected, terms = grid.probed(background.plate), _terms(grid)
        coefficients, colour = _fit_field(observed[i], expected, terms)
        relit = expected * np.exp(terms @ coefficients + colour[:, None])
        if fit_share(observed[i], relit) > max(_GOOD_FIT, shares[i] + _CLEARLY_BETTER):
            square = np.zeros(_TERMS.shape)
            square[_TERMS] = coefficients
            field = _basis(grid.shape[0]) @ square @ _basis(grid.shape[1]).T + colour[:, None, None]
            return background.with_atoms(_SPREAD * background.plate[None] * np.expm1(field.clip(-4, 4)))
    return None
