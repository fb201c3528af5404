"""How well a model predicts entries that it has not seen, beside how well their features' means do."""

from __future__ import annotations

import numpy as np

from ormf.learner.coder import code
from ormf.learner.model import Model

_ROWS, _ENTRIES = 128, 1024


def set_aside(values: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of at most one in a hundred of the entries."""
    rows = rng.choice(len(values), min(len(values), _ROWS, max(2**19 // values.shape[1], 4)), replace=False)
    count = min(_ENTRIES, values.size // 100, len(rows) * max(values.shape[1] // 10, 1))
    rows, columns = np.resize(rows, count), rng.integers(values.shape[1], size=count)
    is_observed = np.isfinite(values[rows, columns]) & (np.isfinite(values[:256, columns]).sum(axis=0) > 4)
    return rows[is_observed], columns[is_observed]


def hidden(values: np.ndarray, entries: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    values = values.astype(np.result_type(values, np.float32))
    values[entries] = np.nan
    return values


def errors(model: Model, values: np.ndarray, entries: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """The root mean square errors of the model and of the mean, and the ratio of the two with each feature in
    units of its own spread. Entries that are outliers when they are seen are left out. NaN if few remain."""
    rows, places = np.unique(entries[0], return_inverse=True)
    values, columns = values[rows], entries[1]
    if len(columns) < 16:
        return np.full(3, np.nan)
    seen, unseen = code(model, values), code(model, hidden(values, (places, columns)))
    z, fit, guess = (each[places, columns].astype(np.float64) for each in (seen.z, seen.fit(), unseen.fit()))
    regular = np.abs(z - fit) <= model.loss.cutoff
    if regular.sum() < 16:
        return np.full(3, np.nan)
    mean = (model.mean @ model.atoms[:, columns] - seen.whitened.centre[columns]) / model.noise[columns]
    both, columns = np.stack([z - guess, z - mean])[:, regular], columns[regular]
    plain, relative = (
        np.sqrt(np.mean((both * unit) ** 2, axis=1))
        for unit in (model.noise[columns], 1 / seen.whitened.spread[columns])
    )
    return np.r_[plain, relative[0] / relative[1] if relative[1] else 1.0]
