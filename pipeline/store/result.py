"""Reading a result."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from ormf.pipeline.report.notebook import Result
from ormf.pipeline.store.arrays import StoredArray
from ormf.pipeline.store.places import place_of
from ormf.pipeline.store.record import require_record


def rebuild(
    codes: np.ndarray, versions: np.ndarray, history: Any, features: tuple[slice, ...] = ()
) -> np.ndarray:
    """The low-rank part of some samples. `history` is indexed by version, and read only where needed."""
    shape = np.broadcast_to(0, history.shape[2:])[features].shape
    out = np.empty((*versions.shape, *shape), np.float32)
    for version in np.unique(versions).tolist():
        atoms = np.asarray(history[(version, slice(None), *features)])
        out[versions == version] = np.tensordot(codes[versions == version], atoms, 1)
    return out


def _block(history: StoredArray, codes: np.ndarray, versions: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    features = tuple(slice(int(each[0]), int(each[-1]) + 1) for each in indices)
    return rebuild(codes, versions, history.open(), features)


def open_result(path: str | os.PathLike[str]) -> Result:
    """The result as it stood at its last commit, read lazily, with `low_rank` added."""
    place = place_of(path)
    record = require_record(place)
    result = xr.open_zarr(place.zarr_store(read_only=True), consolidated=True)
    outliers, codes, versions = result["outliers"], result["codes"], result["dictionary_version"]
    # The record was read a moment before the arrays, which may know of a later version.
    history = record.array(place, "dictionary_history").with_length(result.sizes["version"])
    n_sample_dims = versions.ndim
    samples, features = tuple(range(n_sample_dims)), tuple(range(n_sample_dims, outliers.ndim))
    chunks, atom = outliers.data.chunks, outliers.ndim
    edges = [da.arange(sum(sizes), chunks=(sizes,)) for sizes in chunks[n_sample_dims:]]
    low_rank = da.blockwise(
        partial(_block, history),
        samples + features,
        *(codes.data.rechunk((*chunks[:n_sample_dims], -1)), (*samples, atom)),
        *(versions.data.rechunk(chunks[:n_sample_dims]), samples),
        *(each for axis, edge in zip(features, edges, strict=True) for each in (edge, (axis,))),
        concatenate=True,
        meta=np.empty((0,) * outliers.ndim, np.float32),
    )
    attrs = outliers.attrs | {"long_name": "the regular part: codes times their dictionary"}
    result["low_rank"] = (outliers.dims, low_rank, attrs)
    result.encoding["source"] = place.url
    return Result.of(result, place, record)
