"""An atom for light that has not been seen before, such as a lamp that is switched on.

Until it has an atom, a strong change of light is masked like an object and so is never learned. It is smooth
and keeps the scene's texture, which lets it be fitted directly, also behind whatever stands in the way.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.polynomial.legendre import legvander

from ormf.video.background import cuts
from ormf.video.background.model import Background
from ormf.video.grid import GAP, STEPS

_DEGREE = 4
_TERMS = np.add.outer(np.arange(_DEGREE + 1), np.arange(_DEGREE + 1)) <= _DEGREE
_THRESHOLDS = (1.0, 0.5, 0.3, 0.2, 0.12, 0.08)  # of Tukey's biweight, on the logarithm of the gain
_LIT = 20.0 * STEPS
_FITS = 4.0  # noise levels
_POOR_FIT, _GOOD_FIT, _CLEARLY_BETTER = 0.8, 0.6, 0.12  # shares of the probes that fit
_CANDIDATES = 3
_SAME_SCENE = 0.5  # or smooth light would do for a plain object that fills the frame


def _basis(size: int) -> np.ndarray:
    return legvander(np.linspace(-1, 1, size), _DEGREE)


def _fit_field(seen: np.ndarray, usual: np.ndarray, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients of a smooth log gain, and a log gain for each plane on top of it."""
    logs = np.log(np.maximum(seen, 1) / np.maximum(usual, 1))
    trust = np.clip(np.minimum(seen, usual).mean(axis=0) / _LIT, 0, 1) ** 2
    field, weights = np.full(len(terms), np.median(logs)), trust
    for threshold in _THRESHOLDS:
        weights = trust * np.maximum(1 - ((logs.mean(axis=0) - field) / threshold) ** 2, 0) ** 2
        weighted = terms.T * weights
        coefficients = np.linalg.solve(
            weighted @ terms + np.eye(terms.shape[1]), weighted @ logs.mean(axis=0)
        )
        field = terms @ coefficients
    return coefficients, (logs - field) @ weights / (weights.sum() + 1)


def add_light(background: Background, pictures: np.ndarray, codes: np.ndarray) -> Background | None:
    """The background with one more atom, if smooth light explains one of the pictures that fit worst."""
    grid, probes = background.grid, background.probes
    seen, atoms = background.probed(pictures), background.probed(background.atoms)
    limit = _FITS / background.probed(background.per_noise)

    def fit_share(values: np.ndarray, fitted: np.ndarray) -> np.ndarray:
        return np.mean((np.abs(values - fitted).max(axis=-2) < limit) | (values[..., 0, :] == GAP), axis=-1)

    shares = fit_share(seen, np.tensordot(codes, atoms, 1) - np.float32(grid.bias))
    for i in np.argsort(shares, kind="stable")[:_CANDIDATES]:
        if shares[i] > _POOR_FIT:
            break
        if cuts.likeness(cuts.thumbnails(np.stack([pictures[i], background.plate])))[0, 1] < _SAME_SCENE:
            continue
        usual = background.probed(background.plate)
        y, x = np.divmod(probes, grid.shape[1])
        terms = (_basis(grid.shape[0])[y, :, None] * _basis(grid.shape[1])[x, None, :])[:, _TERMS]
        coefficients, colour = _fit_field(seen[i], usual, terms)
        relit = usual * np.exp(terms @ coefficients + colour[:, None])
        if fit_share(seen[i], relit) > max(_GOOD_FIT, shares[i] + _CLEARLY_BETTER):
            return _with_field(background, coefficients, colour)
    return None


def _with_field(background: Background, coefficients: np.ndarray, colour: np.ndarray) -> Background:
    grid, square = background.grid, np.zeros(_TERMS.shape)
    square[_TERMS] = coefficients
    field = (_basis(grid.height) @ square @ _basis(grid.width).T).astype(np.float32)
    change = np.expm1(np.clip(field[..., None] + np.resize(colour, grid.channels).astype(np.float32), -4, 4))
    lit = background.usual.astype(np.float32) @ background.dictionary - np.float32(grid.black)
    atom = lit * change.ravel() / np.float32(grid.level)
    return replace(
        background,
        dictionary=np.vstack([background.dictionary, atom]),
        usual=np.append(background.usual, 0),
        spread=np.append(background.spread, 0.3 * grid.level),
    )
