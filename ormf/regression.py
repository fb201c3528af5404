"""Robust regressions on a matrix in memory: rows on atoms, or columns on codes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ormf.coding import CLIP, Coding, Geometry, Objective, Prior, code
from ormf.noise import row_medians, row_noise, row_quantiles
from ormf.shard import OneShard, Shard

GRAM_ENTRIES = 2**20
"""Rows that are solved together may each need a Gram matrix. Together they have about this many entries."""
_BLOCK_ENTRIES = 2**20


def regress(
    data: np.ndarray,
    basis: np.ndarray,
    noise: np.ndarray,
    metric: np.ndarray,
    objective: Objective,
    start: np.ndarray,
    reach: float | np.ndarray,
    prior: Prior | None = None,
) -> Coding:
    """Code each row of `data` on the rows of `basis`."""
    shard = Shard(slice(0, data.shape[1]))
    shard.restore({"atoms": basis, "noise": noise, "metric": metric})
    shards = OneShard(shard)
    geometry, reach, parts = Geometry.of(shards), np.broadcast_to(reach, len(data)), []
    step = max(GRAM_ENTRIES // len(basis) ** 2, 32)
    for rows in (slice(first, first + step) for first in range(0, len(data), step)):
        shard.load(data[rows])
        parts.append(vars(code(shards, geometry, objective, start[rows], reach[rows], prior)))
    return Coding(**{name: np.concatenate([part[name] for part in parts]) for name in parts[0]})


def with_gaps(values: np.ndarray) -> np.ndarray:
    """A float32 copy in which every gap is NaN."""
    values = np.array(values, np.float32, order="C")
    values[np.isinf(values)] = np.nan
    return values


@dataclass(frozen=True)
class ColumnFit:
    atoms: np.ndarray
    noise: np.ndarray
    count: np.ndarray


def _first_clip(columns: np.ndarray) -> np.ndarray:
    """Wide enough for a feature that only a few classes of sample use, but not for wild values."""
    sizes = np.where(columns != 0, np.abs(columns), np.nan)
    return np.minimum(row_quantiles(sizes, 0.95), 1000 * row_medians(sizes))


def fit_columns(
    columns: np.ndarray,
    codes: np.ndarray,
    looseness: np.ndarray,
    floor: np.ndarray,
    nonneg: bool,
    previous: ColumnFit | None = None,
    reach: float = 3.0,
) -> ColumnFit:
    """Atoms and noise levels from codes. `columns` has a feature in each row, and NaN for gaps.

    `looseness` is how many times the usual noise each sample has.
    """
    unit = float(np.abs(codes).max()) or 1.0
    if previous is None:
        start, widest = np.zeros((len(columns), codes.shape[1])), _first_clip(columns)
    else:
        start, widest = previous.atoms.T * unit, reach * previous.noise
    # Each column is measured in its own floor, so that one threshold serves features of any unit.
    with np.errstate(over="ignore"):  # a value that wild becomes a gap
        scaled = columns / floor[:, None].astype(np.float32)
    objective = Objective(clip=CLIP, nonneg=nonneg, tolerance=0.05)
    coding = regress(
        scaled, codes.T / unit, looseness, looseness**-2.0, objective, start / floor[:, None], widest / floor
    )
    scaled -= coding.codes.astype(np.float32) @ (codes.T / unit).astype(np.float32)
    # The residual of an entry that is left out of the fit, which is what a new sample will show.
    spare = np.maximum(1 - codes.shape[1] / np.maximum(coding.observed, 1), 0.1)
    noise = floor * np.maximum(row_noise(scaled / looseness.astype(np.float32)) / spare, 1)
    return ColumnFit((coding.codes * floor[:, None]).T / unit, noise, coding.observed)


def column_blocks(n_rows: int, n_columns: int) -> list[slice]:
    """Ranges of columns whose temporary copies are small."""
    step = max(1, _BLOCK_ENTRIES // max(n_rows, 512))
    return [slice(start, min(start + step, n_columns)) for start in range(0, n_columns, step)]
