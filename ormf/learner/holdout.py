"""Entries that are hidden from a model, in the shapes of the input's own gaps, and its error on them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ormf.learner.coder import code
from ormf.learner.coding import Coding
from ormf.learner.model import Model

_SHARE = 0.1
_RUNS, _SHIFTS = 32, 4
_STRETCHES = 8
_TESTED_ENTRIES = 2**17


def like_gaps(is_gap: np.ndarray, rng: np.random.Generator, share: float = _SHARE) -> np.ndarray:
    """Return a mask of about this `share` of the observed entries. Both arrays are (samples, features).

    Runs of samples take on the gaps of other runs, so the mask has the input's clouds, outages and empty samples.
    Where those are too few, each sample hides some stretches of adjacent features. No feature loses over half."""
    is_seen, hidden, count = ~is_gap, np.zeros_like(is_gap), len(is_gap)
    seen = is_seen.sum(axis=0)
    known, wanted, runs = seen > 0, share * seen.sum(), np.arange(count) * _RUNS // count
    places = (np.cumsum(known) / max(known.sum(), 1)).astype(np.float32)
    # A sample that lacks much already takes only part of another's gaps, or it would be unlike any real one.
    is_whole = 4 * is_seen.sum(axis=1, keepdims=True) >= 3 * known.sum()
    for _ in range(_SHIFTS if (seen[known] < count).any() else 0):
        windows = (4 * (places + rng.random((_RUNS, 1)))) % 4 < 1
        borrowed = np.roll(is_gap, rng.integers(count // 8, count - count // 8), axis=0)
        borrowed &= is_seen & ~hidden & (windows[runs] | is_whole)
        taken = _RUNS * (wanted - hidden.sum()) / max(borrowed.sum(), 1)
        hidden |= borrowed & (rng.permutation(_RUNS) + 1 <= taken)[runs, None]
    if 2 * hidden.sum() < wanted:
        parts, places = np.divmod(places * _STRETCHES, 1)
        phases = places - rng.random((count, _STRETCHES + 1), np.float32)[:, parts.astype(int)]
        hidden |= is_seen & (phases + (phases < 0) < share * (1 - hidden.sum() / wanted))
    return hidden & (2 * hidden.sum(axis=0) <= seen)


class Hidden(NamedTuple):
    """Entries of some samples. Each array has an item for each."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    @classmethod
    def among(cls, values: np.ndarray, rng: np.random.Generator) -> Hidden:
        """Choose entries `like_gaps` of these (samples, features), and a smaller share of many."""
        mask = like_gaps(~np.isfinite(values), rng, min(_SHARE, _TESTED_ENTRIES / 4 / values.size))
        rows, columns = np.nonzero(mask)
        return cls(rows, columns, values[mask].astype(np.float64))

    def blanked(self, values: np.ndarray) -> np.ndarray:
        """Return a copy of the samples with gaps for these entries."""
        values = values.astype(np.result_type(values, np.float32))
        values[self.rows, self.columns] = np.nan
        return values

    def residuals(self, coding: Coding) -> np.ndarray:
        """Return the values less their fit, in the input's units."""
        centre, noise = coding.whitened.centre[self.columns], coding.model.noise[self.columns]
        return np.asarray(self.values - centre - coding.fit()[self.rows, self.columns] * noise)

    def errors(self, blind: np.ndarray, seen: Coding) -> np.ndarray:
        """Return the root mean square of the `blind` residuals and of those from the features' means, and the ratio
        of the two with each feature in units of its own spread.

        Entries that are outliers when they are `seen` are left out. All three are NaN if few remain."""
        model, columns = seen.model, self.columns
        is_regular = np.abs(self.residuals(seen)) <= model.loss.cutoff * model.noise[columns]
        is_regular &= model.known[columns]
        if is_regular.sum() < 16:
            return np.full(3, np.nan)
        both = np.stack([blind, self.values - (model.mean @ model.atoms)[columns]])[:, is_regular]
        spread = (seen.whitened.spread * model.noise)[columns[is_regular]]
        plain, relative = (np.sqrt(np.mean(each**2, axis=1)) for each in (both, both / spread))
        return np.r_[plain, relative[0] / relative[1] if relative[1] else 1.0]


def errors(model: Model, batch: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `Hidden.errors` for a model that has not learned this batch of (samples, features)."""
    values = batch[:: 1 + max(batch.size // _TESTED_ENTRIES, len(batch) // 512)]
    hidden = Hidden.among(values, rng)
    return hidden.errors(hidden.residuals(code(model, hidden.blanked(values))), code(model, values))
