"""Wide or sparse rows as a bounded number of channels, each made of some neighbouring features.

Counts are summed. Other features may have unlike units, so they are standardised and averaged.
"""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array, issparse

from ormf.kernels import order
from ormf.kernels.reference import Array

_MOST_CHANNELS, _MOST_SPARSE = 4096, 128  # single counts are mostly 0, and only their sums say anything
_BLOCK_ENTRIES = 2**18


def group_size(n_features: int, is_sparse: bool) -> int:
    """Return how many features a channel has. It is kept when more features come."""
    return -(-n_features // (_MOST_SPARSE if is_sparse else _MOST_CHANNELS))


def _centre_and_spread(rows: np.ndarray) -> np.ndarray:
    ordered = order.sorted_columns(np.where(np.isfinite(rows), rows, np.nan))
    centre = np.where(np.isnan(ordered[:, 0]), np.nan, order.medians(ordered))
    return np.array([centre, order.medians(order.sorted_columns(np.abs(ordered.T - centre)))])


def with_scales(scales: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return each feature's centre and spread, as (2, features), measuring on `rows` those that are still NaN.

    They are then kept, so that a channel goes on meaning the same."""
    blocks = np.array_split(rows, 1 + rows.size // _BLOCK_ENTRIES, axis=1)
    centre, spread = np.hstack(list(map(_centre_and_spread, blocks)))
    spread = np.where(spread > 0, spread, np.median(spread[spread > 0]) if (spread > 0).any() else 1)
    known = np.pad(scales, [(0, 0), (0, len(centre) - scales.shape[1])], constant_values=np.nan)
    return np.where(np.isnan(known[0]), [centre, spread], known)


def as_channels(rows: Array, group: int, scales: np.ndarray) -> np.ndarray:
    """Return (rows, features) as (rows, channels). Only dense rows with several features in a channel need `scales`."""
    firsts = np.arange(0, rows.shape[1], group)
    if issparse(rows):
        places = rows.data.astype(np.float32), rows.indices // group, rows.indptr
        return np.asarray(csr_array(places, (rows.shape[0], len(firsts))).toarray())
    if group == 1:
        return np.asarray(rows)
    found = np.empty((len(rows), len(firsts)), np.float32)
    for place, row in enumerate(rows):
        z = (row - scales[0]) / scales[1]
        sums, counts = (
            np.add.reduceat(each, firsts, dtype=float)
            for each in (np.where(np.isfinite(z), z, 0), np.isfinite(z))
        )
        found[place] = np.clip(sums / np.where(counts, counts, np.nan), -1e30, 1e30)
    return found
