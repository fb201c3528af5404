"""Reading a result."""

from __future__ import annotations

import json
import os
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from zarr.storage import WrapperStore

from ormf.pipeline.report.notebook import Result
from ormf.pipeline.sources.times import ANY_YEAR
from ormf.pipeline.store import listed
from ormf.pipeline.store.commit import Commit, rebuild, stored_steps
from ormf.pipeline.store.places import ROOT
from ormf.pipeline.store.publishing import shared_root


class _AtCommit(WrapperStore[Any]):
    """The store with the root of one record, whatever has been committed or consolidated since."""

    def __init__(self, store: Any, root: bytes) -> None:
        super().__init__(store)
        self._root = root

    def _with_store(self, store: Any) -> _AtCommit:
        return _AtCommit(store, self._root)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if key == ROOT:
            return prototype.buffer.from_bytes(self._root)
        return await self._store.get(key, prototype, byte_range)


def _block(
    commit: Commit, codes: np.ndarray, versions: np.ndarray, transforms: Any, *indices: np.ndarray
) -> np.ndarray:
    features = tuple(slice(int(each[0]), int(each[-1]) + 1) for each in indices)
    noise = commit.get("noise_history")
    return rebuild(codes, versions, commit["dictionary_history"], features, transforms, noise)


def _low_rank(result: xr.Dataset, commit: Commit) -> tuple[Any, ...]:
    codes, versions, atoms = result["codes"], result["dictionary_version"], result["dictionary_history"]
    n_sample_dims, dims = versions.ndim, (*versions.dims, *atoms.dims[2:])
    like = result["outliers" if "outliers" in result else "mask"]
    sample_chunks = like.data.chunks[:n_sample_dims]
    samples, features = tuple(range(n_sample_dims)), tuple(range(n_sample_dims, len(dims)))
    edges = [da.arange(sum(sizes), chunks=(sizes,)) for sizes in atoms.data.chunks[2:]]
    transforms: tuple[Any, Any] = None, None
    if "transform" in result:
        transforms = result["transform"].data.rechunk((*sample_chunks, -1, -1)), (*samples, -1, -2)
    values = da.blockwise(
        partial(_block, commit),
        samples + features,
        *(codes.data.rechunk((*sample_chunks, -1)), (*samples, -3)),
        *(versions.data.rechunk(sample_chunks), samples),
        *transforms,
        *(each for axis, edge in zip(features, edges, strict=True) for each in (edge, (axis,))),
        concatenate=True,
        meta=np.empty((0,) * len(dims), np.result_type(np.float32, codes.dtype, atoms.dtype)),
    )
    return dims, values, codes.attrs | {"long_name": "the regular part: codes times their dictionary"}


def _outliers(commit: Commit) -> tuple[Any, ...]:
    array = commit.record.array(commit.place, "outliers")
    values = da.from_array(
        array.open(), array.chunks, name=False, fancy=False, meta=np.empty((0, 0), np.float32)
    )
    return array.metadata["dimension_names"], values, array.metadata["attributes"]


def open_result(path: str | os.PathLike[str]) -> Result:
    """The result as it stood at its last commit, read lazily and in the input's order, with `low_rank` added."""
    commit = Commit.at(path)
    place, record = commit.place, commit.record
    root = json.dumps(shared_root(place, record)).encode()
    result = xr.open_zarr(_AtCommit(place.zarr_store(), root), consolidated=True, decode_times=ANY_YEAR)
    for name in {"dictionary", "dictionary_history", "outliers"} & set(result):
        if result[name].dtype.itemsize < 4:
            result[name] = result[name].astype(np.float32)
    if listed.NAME in result:
        result["outliers"] = _outliers(commit)
    result["low_rank"] = _low_rank(result, commit)
    if record.kind == "matrix" and "fills" not in result:  # no sample has had a gap
        result["fills"] = result["fill_error"] = xr.full_like(result["low_rank"], np.nan).drop_attrs(
            deep=False
        )
    if not record.is_in_order:
        result = result.isel({result["codes"].dims[0]: stored_steps(record.order, np.arange(record.n_steps))})
    result.encoding["source"] = place.url
    return Result.of(result, place, record)
