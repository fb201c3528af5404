"""The input with its gaps filled and its outliers replaced, and a flag for each value."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
import zarr

from ormf.pipeline.events import checkpoint
from ormf.pipeline.exports import tables
from ormf.pipeline.exports.netcdf import portable
from ormf.pipeline.output_files import replacing_folder
from ormf.pipeline.results.stored import Stored, holds
from ormf.pipeline.sources import Layout, Source
from ormf.pipeline.sources.base import runs
from ormf.pipeline.sources.extras import require
from ormf.pipeline.sources.ranges import batches
from ormf.pipeline.store.atomic import drafting

FLAGS = ("observed", "gap_filled", "outlier_replaced", "never_observed", "input_gone")
_MARK = "ormf export"
_BLOCK_VALUES, _MOST_BLOCK_VALUES = 2**21, 2**24
_OF_STORED_VALUES = ("valid_range", "valid_min", "valid_max", "actual_range", "ancillary_variables")
_OF_ONE_FILE = re.compile(r"(?i)id|uuid|tracking_id|date_\w+|time_coverage_\w+|(start|stop)_(time|date)")


class Cleaner:
    def __init__(self, stored: Stored, source: Source) -> None:
        self.stored, self.source = stored, source
        self.counts = Counter[str]()
        """The values that have been given each of the `FLAGS`."""

    def block(self, lines: slice, features: slice) -> tuple[np.ndarray, np.ndarray]:
        """Values and flags. `features` is a range of the first feature dimension."""
        stored, start = self.stored, lines.start * self.stored.line
        checkpoint("exporting", start, stored.n_samples, "samples")
        low_rank = stored.low_rank(lines, (features,))
        inner, stop = math.prod(list(stored.features.values())[1:]), lines.stop * stored.line
        values = self.source.read(start, stop, slice(features.start * inner, features.stop * inner))
        values = values.reshape(low_rank.shape)
        outliers = stored["outliers"][(lines, *[slice(None)] * (len(stored.samples) - 1), features)]
        flags = np.where(np.isfinite(values), 2 * (outliers != 0), 1).astype(np.int8)
        if not holds(self.source, start, stop):
            flags[[not holds(self.source, *each) for each in batches(start, stop, stored.line)]] = 4
        flags[np.isnan(low_rank) & (flags == 1)] = 3
        self.counts.update(dict(zip(FLAGS, np.bincount(flags.ravel()).tolist(), strict=False)))
        return np.where(flags == 0, values, low_rank), flags


def table(cleaner: Cleaner) -> Iterator[tables.Columns]:
    """A row for each sample and a column for each feature; then the features' flags."""
    stored = cleaner.stored
    ((dim, width),) = stored.features.items()
    names = [stored.coordinate(name).astype(str) for name in stored.coordinates(dim)]
    is_named = names and len(set(names[0])) == width
    headers = names[0].tolist() if is_named else [f"{dim}_{each}" for each in range(width)]
    for labels, lines in tables.by_sample(stored, "outliers"):
        values, flags = (each.reshape(-1, width).T for each in cleaner.block(lines, slice(0, width)))
        columns = dict(zip(headers, values, strict=True))
        flagged = tables.joined(
            {f"{name}_flag": each for name, each in zip(headers, flags, strict=True)}, columns
        )
        yield tables.joined(labels, columns | flagged)


@dataclass(frozen=True)
class _Variable:
    name: str
    layout: Layout
    features: dict[str, int]
    place: slice | None = None
    """Where it lies along the result's first feature dimension, if it is one of several."""


def _variables(stored: Stored, layout: Layout) -> list[_Variable]:
    def plain(name: str) -> str:
        return name.strip("/").replace("/", "_")

    if not layout.members:
        features = dict(zip(layout.features, stored.features.values(), strict=True))
        return [_Variable(plain(stored.record.input.variable or "cleaned"), layout, features)]
    names, found = stored.coordinate("variable"), []
    for place in runs(np.unique(names, return_inverse=True)[1]):
        own = layout.members.get(names[place.start])
        features = own.features if own and own.n_features > 1 else {}
        found.append(_Variable(plain(names[place.start]), own or layout, features, place))
    return found


def _coordinates(stored: Stored, source: Source) -> dict[Any, xr.Variable]:
    """Names that the store had to change are changed back."""
    layout, coords = source.layout, {}
    dims = dict(zip([*stored.samples, *stored.features], [*layout.samples, *layout.features], strict=True))
    own = {*layout.coords, *source.sample_coords(0, 0)}
    names = {f"input_{name}": name for name in own if f"input_{name}" not in own} | dims
    for name in filter(stored.__contains__, [*dims, *stored.record.coordinates.split()]):
        if (along := stored.sizes(name)).keys() <= (stored.samples if layout.members else dims).keys():
            values, attrs = (
                stored[name][(slice(None),) * len(along)],
                stored.record.arrays[name]["attributes"],
            )
            coords[names.get(name, name)] = [dims[dim] for dim in along], values, attrs
    return dict(xr.decode_cf(xr.Dataset(coords=coords), mask_and_scale=False).variables)


def _template(cleaner: Cleaner, variables: list[_Variable], n_lines: int, width: int) -> xr.Dataset:
    """With lazy values that are never computed."""
    stored, coords = cleaner.stored, _coordinates(cleaner.stored, cleaner.source)
    samples = dict(zip(cleaner.source.layout.samples, stored.samples.values(), strict=True))
    arrays = {}
    for each in variables:
        sizes, flag = samples | each.features, f"{each.name}_flag"
        first = [width] if each.place is None else []
        chunks = (n_lines, *[-1] * (len(samples) - 1), *first, *[-1] * (len(each.features) - len(first)))
        lazy = da.empty(
            tuple(sizes.values()), chunks=chunks, dtype=np.result_type(np.float32, stored["codes"].dtype)
        )
        attrs = {key: value for key, value in each.layout.attrs.items() if key not in _OF_STORED_VALUES}
        meanings = {"flag_values": np.arange(len(FLAGS), dtype=np.int8), "flag_meanings": " ".join(FLAGS)}
        arrays[each.name] = (list(sizes), lazy, attrs | {"ancillary_variables": flag})
        arrays[flag] = (list(sizes), lazy.astype(np.int8), meanings)
        if each.place and each.features:
            coords |= each.layout.coords
    given = cleaner.source.layout.file_attrs
    kept = {name: value for name, value in given.items() if not _OF_ONE_FILE.fullmatch(name)}
    kept |= {"input_history": given["history"]} if "history" in given else {}
    return portable(xr.Dataset(arrays, coords, kept | {"history": _MARK}))


def write_arrays(path: Path, cleaner: Cleaner) -> None:
    """As netCDF-4 or zarr, by the suffix. Blocks follow the input's chunks, so that each is decoded once."""
    stored, variables = cleaner.stored, _variables(cleaner.stored, cleaner.source.layout)
    n_steps, *others = stored.features.values()
    step = stored.line * math.prod(others)
    together = min(cleaner.source.chunk_samples // stored.line, _MOST_BLOCK_VALUES // step)
    n_lines = min(max(_BLOCK_VALUES // (step * n_steps), together, 1), stored.n_lines)
    width = min(max(_MOST_BLOCK_VALUES // (step * n_lines), 1), n_steps)
    template = _template(cleaner, variables, n_lines, width)
    with ExitStack() as stack:
        if path.suffix.lower() == ".zarr":
            draft = stack.enter_context(replacing_folder(path))
            template.to_zarr(draft, compute=False, consolidated=True, zarr_format=2)
            target = zarr.open_group(draft, mode="r+")
        else:
            netcdf, draft = require("netCDF4", "hdf5"), stack.enter_context(drafting(path))
            packed = {
                name: {"zlib": True, "complevel": 1, "chunksizes": each.data.chunksize}
                for name, each in template.items()
            }
            template.to_netcdf(draft, engine="netcdf4", encoding=packed, compute=False)
            target = stack.enter_context(netcdf.Dataset(draft, "a"))
        for start, stop in batches(0, stored.n_lines, n_lines):
            _write_lines(target, cleaner, variables, slice(start, stop), width)


def _write_lines(target: Any, cleaner: Cleaner, variables: list[_Variable], lines: slice, width: int) -> None:
    samples = list(cleaner.stored.samples.values())[1:]
    is_one, n_steps = variables[0].place is None, next(iter(cleaner.stored.features.values()))
    for start, stop in batches(0, n_steps, width if is_one else n_steps):
        block, rows = cleaner.block(lines, slice(start, stop)), (slice(None),) * len(samples)
        for each in variables:
            for name, values in zip((each.name, f"{each.name}_flag"), block, strict=True):
                if is_one:
                    target[name][(lines, *rows, slice(start, stop))] = values
                else:
                    target[name][lines] = values[:, *rows, each.place].reshape(
                        -1, *samples, *each.features.values()
                    )


def is_ours(path: Path) -> bool:
    """Whether it is an earlier export, to which nothing has been added."""
    try:
        with xr.open_dataset(
            path, engine="zarr" if path.is_dir() else "netcdf4", decode_times=False
        ) as found:
            flags = {each.attrs.get("ancillary_variables") for each in found.values()} - {None}
            return found.attrs.get("history") == _MARK and len(found) == 2 * len(flags)
    except (OSError, ValueError, KeyError):
        return False
