"""The principal components of the low-rank part, from its factors alone.

Under one version, the centred samples are `[codes, 1] @ [atoms; -mean]`. So the square root of that version's
moments of `[codes, 1]`, times those few rows, has the same scatter as all of its samples.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from ormf.errors import OrmfError
from ormf.pipeline.results.stored import Stored

_SPARE = 8  # directions kept from version to version, besides twice the rank
_ROUNDING = 1e-13  # of the sum of squares: what float32 factors cannot tell from nothing
_MINOR = 1e-3  # the share from which versions that differ give more modes than the rank


@dataclass(frozen=True)
class Modes:
    mean: np.ndarray
    patterns: np.ndarray
    shares: np.ndarray
    to_scores: np.ndarray
    """For each version, the matrix that takes `[codes, 1]` to scores."""
    are_standardized: bool

    def scores(self, codes: np.ndarray, versions: np.ndarray) -> np.ndarray:
        scores = np.empty((*versions.shape, len(self.shares)))
        for version in np.unique(versions).tolist():
            matrix = self.to_scores[version]
            scores[versions == version] = codes[versions == version] @ matrix[:-1] + matrix[-1]
        return scores


def _moments(stored: Stored) -> dict[int, np.ndarray]:
    moments: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((stored.rank + 1, stored.rank + 1)))
    for lines in stored.blocks("codes"):
        versions = stored["dictionary_version"][lines].ravel()
        codes = np.c_[
            np.nan_to_num(stored["codes"][lines]).reshape(len(versions), -1), np.ones(len(versions))
        ]
        for version in np.unique(versions).tolist():
            own = codes[versions == version]
            moments[version] += own.T @ own
    return moments


def _version(stored: Stored, version: int) -> tuple[np.ndarray, np.ndarray]:
    """The atoms, with 0 for a feature that this version never saw, and the noise, with NaN there."""
    atoms = stored["dictionary_history"][version].reshape(stored.rank, -1)
    noise = (
        stored["noise_history"][version].ravel() if "noise_history" in stored else np.zeros(atoms.shape[1])
    )
    return np.where(np.isnan(noise), 0, np.nan_to_num(atoms)).astype(float), noise.astype(float)


def _eigen(symmetric: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The largest first, with a vector in each row."""
    values, vectors = np.linalg.eigh(symmetric)
    return values[::-1].clip(0), vectors.T[::-1]


def find_modes(stored: Stored, weights: np.ndarray | None = None, standardize: bool = False) -> Modes:
    shape = tuple(stored.features.values())
    weights = np.ones(shape).ravel() if weights is None else weights
    moments = _moments(stored)
    sums, counts, noises = np.zeros((3, len(weights)))
    for version, moment in moments.items():
        atoms, noise = _version(stored, version)
        sums += moment[-1, :-1] @ atoms
        counts += moment[-1, -1] * ~np.isnan(noise)
        noises += moment[-1, -1] * np.nan_to_num(noise) ** 2
    mean = sums / np.maximum(counts, 1)

    def centred(version: int) -> np.ndarray:
        atoms, noise = _version(stored, version)
        return np.vstack([atoms, -mean * ~np.isnan(noise)]) * weights

    def scattered(version: int) -> np.ndarray:
        values, vectors = _eigen(moments[version])
        return np.asarray(np.sqrt(values)[:, None] * vectors @ centred(version))

    if standardize:
        squares = sum(np.sum(scattered(version) ** 2, axis=0) for version in moments) + noises * weights**2
        weights = weights**2 * np.sqrt(counts / np.where(squares > 0, squares, np.inf))
    leading, scatter = np.empty((0, len(weights))), 0.0
    for rows in map(scattered, moments):
        scatter += np.vdot(rows, rows)
        leading = np.vstack([leading, rows])
        values, vectors = _eigen(leading @ leading.T)
        leading = vectors[: 2 * stored.rank + _SPARE] @ leading
    is_real = values[: len(leading)] > _ROUNDING * (scatter + counts @ (mean * weights) ** 2)
    basis = np.linalg.qr(leading[is_real].T).Q.T

    # A last rotation makes the scores uncorrelated, whatever was dropped on the way.
    to_scores = np.zeros((stored.record.position.versions, stored.rank + 1, len(basis)))
    for version in moments:
        to_scores[version] = centred(version) @ basis.T
    values, vectors = _eigen(
        np.sum([to_scores[v].T @ moment @ to_scores[v] for v, moment in moments.items()], 0)
    )
    shares = values / (scatter + noises @ weights**2 or 1)
    count = max(stored.rank, np.count_nonzero(shares > _MINOR))
    patterns = vectors[:count] @ basis
    signs = np.sign(np.take_along_axis(patterns, np.abs(patterns).argmax(axis=1, keepdims=True), axis=1))
    seen = np.where(counts > 0, 1, np.nan)
    patterns, to_scores = signs * patterns * seen, to_scores @ (signs * vectors[:count]).T
    return Modes(
        (mean * seen).reshape(shape), patterns.reshape(-1, *shape), shares[:count], to_scores, standardize
    )


def _flat_weights(weights: Any, like: xr.DataArray) -> np.ndarray:
    try:
        with xr.set_options(arithmetic_join="exact"):
            spread = xr.ones_like(like, float) * weights
        if spread.dims != like.dims:
            raise ValueError
    except (ValueError, TypeError):
        dims = ", ".join(map(str, like.dims))
        raise OrmfError(
            f"The weights must be numbers along the features ({dims}), with their labels."
        ) from None
    return np.nan_to_num(spread.values.ravel())


def modes(stored: Stored, result: xr.Dataset, weights: Any, standardize: bool) -> xr.Dataset:
    """See `Result.modes`."""
    if not stored.n_samples:
        raise OrmfError(f"{stored.name} has no encoded samples yet; run its job again until it ends.")
    like = result["dictionary_history"].isel(version=0, atom=0, drop=True)
    found = find_modes(stored, None if weights is None else _flat_weights(weights, like), standardize)
    scores = xr.apply_ufunc(
        found.scores,
        result["codes"],
        result["dictionary_version"],
        input_core_dims=[["atom"], []],
        output_core_dims=[["mode"]],
        dask="parallelized",
        output_dtypes=[float],
        dask_gufunc_kwargs={"output_sizes": {"mode": len(found.shares)}, "allow_rechunk": True},
        keep_attrs=False,
    )
    units = {"units": stored.units} if stored.units else {}
    variables = {
        "mean": (like.dims, found.mean, units),
        "patterns": (("mode", *like.dims), found.patterns),
        "scores": scores.assign_attrs({} if standardize else units),
        "explained_variance_ratio": ("mode", found.shares),
    }
    return xr.Dataset(variables, {**like.coords, "mode": np.arange(1, len(found.shares) + 1)})
