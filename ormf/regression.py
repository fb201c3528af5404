"""Robust regressions on a matrix in memory: rows on atoms, or columns on codes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ormf.coding import CLIP, Coding, Geometry, Objective, code
from ormf.shard import OneShard, Shard

_MAD_TO_SIGMA = 1.4826
_INLIER_LIMIT = 3.0
_VARIANCE_WITHIN_LIMIT = 0.9733  # of a standard normal variable cut at ±3
_BLOCK_ENTRIES = 2**20


def regress(
    data: np.ndarray,
    basis: np.ndarray,
    noise: np.ndarray,
    metric: np.ndarray,
    objective: Objective,
    start: np.ndarray,
    reach: float | np.ndarray,
) -> Coding:
    """Code each row of `data` on the rows of `basis`."""
    shard = Shard(slice(0, data.shape[1]))
    shard.restore({"atoms": basis, "noise": noise, "metric": metric})
    shard.load(data)
    shards = OneShard(shard)
    return code(shards, Geometry.of(shards), objective, start, reach)


def row_medians(values: np.ndarray) -> np.ndarray:
    """Medians that leave NaN out, and are zero for an empty row. Many times faster than `np.nanmedian`."""
    ordered = np.sort(values, axis=1)
    count = values.shape[1] - np.count_nonzero(np.isnan(ordered), axis=1)
    rows = np.arange(len(values))
    lower, upper = ordered[rows, np.maximum(count - 1, 0) // 2], ordered[rows, count // 2]
    return np.where(count > 0, lower / 2 + upper / 2, 0)


def row_noise(residual: np.ndarray) -> np.ndarray:
    """The standard deviation of each row's inliers, starting from the median so that outliers cannot raise it."""
    size = np.abs(residual)
    first = np.maximum(_MAD_TO_SIGMA * row_medians(size), np.finfo(np.float32).tiny)
    with np.errstate(over="ignore"):
        z = size / first[:, None]
    inside = z < _INLIER_LIMIT
    z = np.where(inside, z, 0)
    variance = np.vecdot(z, z) / np.maximum(np.count_nonzero(inside, axis=1), 1)
    return first * np.sqrt(variance / _VARIANCE_WITHIN_LIMIT)


def with_gaps(values: np.ndarray) -> np.ndarray:
    """A float32 copy in which every gap is NaN."""
    values = np.array(values, np.float32, order="C")
    values[np.isinf(values)] = np.nan
    return values


@dataclass(frozen=True)
class NoiseRules:
    """What the data as a whole says about the noise of any one feature."""

    least: float
    """The noise that rounding alone gives, or a minute share of the data's size."""
    mostly_zero: bool
    """Counts and the like. Their zeros say nothing about the noise, so a median would call all else outliers."""

    @classmethod
    def of(cls, columns: np.ndarray) -> NoiseRules:
        seen = columns[np.isfinite(columns)]
        nonzero = seen[seen != 0]
        if not len(nonzero):
            return cls(1.0, False)
        some = nonzero[:: 1 + len(nonzero) // 50_000].astype(np.float64)
        least = 1e-12 * float(np.median(np.abs(some)))
        levels = np.unique(some)
        if len(levels) > 2:
            gaps = np.diff(levels)
            step = float(gaps.min())
            on_grid = np.mean(np.abs(gaps / step - np.round(gaps / step)) < 0.02) > 0.95
            # A few widely spaced values are a drawing, not a measurement that was rounded.
            if on_grid and 16 * step <= np.abs(levels).max() <= 2**17 * step:
                least = step / np.sqrt(12)
        return cls(max(least, 1e-36), len(nonzero) < len(seen) / 2)

    def floors(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The typical size of each row of `columns`, and the least noise that it may be given."""
        size = np.abs(columns)
        typical = row_medians(np.where(size > 0, size, np.nan))
        # float32 rebuilds a value to about 1e-6 of its size; the margin is for codes that are sums of many.
        floor = np.maximum(1e-5 * typical, self.least)
        if self.mostly_zero:
            share = np.count_nonzero(size > 0, axis=1) / np.maximum(np.count_nonzero(size >= 0, axis=1), 1)
            floor = np.maximum(floor, typical * np.sqrt(share * (1 - share)))
        return typical, floor


@dataclass(frozen=True)
class ColumnFit:
    atoms: np.ndarray
    noise: np.ndarray
    count: np.ndarray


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
        start, widest = np.zeros((len(columns), codes.shape[1])), 4 * row_medians(np.abs(columns))
    else:
        start, widest = previous.atoms.T * unit, reach * previous.noise
    # Each column is measured in its own floor, so that one threshold serves features of any unit.
    scaled = columns / floor[:, None].astype(np.float32)
    objective = Objective(clip=CLIP, nonneg=nonneg, tolerance=0.05)
    coding = regress(
        scaled, codes.T / unit, looseness, looseness**-2.0, objective, start / floor[:, None], widest / floor
    )
    scaled -= coding.codes.astype(np.float32) @ (codes.T / unit).astype(np.float32)
    spare = np.maximum(1 - codes.shape[1] / np.maximum(coding.observed, 1), 0.1)
    noise = floor * np.maximum(row_noise(scaled / looseness.astype(np.float32)) / np.sqrt(spare), 1)
    return ColumnFit((coding.codes * floor[:, None]).T / unit, noise, coding.observed)


def column_blocks(n_rows: int, n_columns: int) -> list[slice]:
    """Ranges of columns whose temporary copies are small."""
    step = max(1, _BLOCK_ENTRIES // max(n_rows, 512))
    return [slice(start, min(start + step, n_columns)) for start in range(0, n_columns, step)]
