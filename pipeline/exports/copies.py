"""Writing a copy of the input in which some values are replaced, as arrays or as a table.

Which values those are, and what takes their place, is an `Edit`'s to say.
"""

from __future__ import annotations

import itertools
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from datetime import timedelta, timezone
from pathlib import Path
from typing import Any, Protocol

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
import zarr

from ormf.batches import batches
from ormf.pipeline.exports import tables
from ormf.pipeline.exports.earlier import FLAG, stored_label
from ormf.pipeline.exports.netcdf import portable
from ormf.pipeline.exports.originals import Original, Variable
from ormf.pipeline.output_files import replacing_folder
from ormf.pipeline.results.stored import Stored
from ormf.pipeline.sources.extras import require
from ormf.pipeline.sources.fields import LINKS
from ormf.pipeline.sources.tables.wide import OFFSET
from ormf.pipeline.sources.times import in_units_of
from ormf.pipeline.store.atomic import drafting

_MARK = "ormf export"
_BLOCK_VALUES, _MOST_BLOCK_VALUES = 2**21, 2**23
_BESIDE = "ancillary_variables"
_OF_ONE_FILE = re.compile(r"(?i)id|uuid|tracking_id|date_\w+|time_coverage_\w+|(start|stop)_(time|date)")


class Edit(Protocol):
    original: Original
    beside: Mapping[str, tuple[Any, dict[str, Any]]]
    """What is written beside each variable or column: the suffix of its name, with its type and attributes."""

    def block(self, lines: slice, features: slice) -> dict[str, np.ndarray]:
        """The values under "", and the rest by suffix, each shaped as `Original.read` gives them."""


def table(edit: Edit, path: Path | None = None) -> Iterator[tables.Columns]:
    """A row for each sample and a column for each feature, and then those beside them. `path` is the output."""
    original, stored = edit.original, edit.original.stored
    with ExitStack() as stack:
        if path:
            original.keep_earlier(path, stack)
        packings = original.columns()
        for labels, lines in tables.by_sample(stored, "outliers"):
            block, columns = edit.block(lines, slice(0, len(packings))), tables.Columns()
            for suffix in "", *edit.beside:
                pairs = zip(packings, block[suffix].reshape(-1, len(packings)).T, strict=True)
                own = {name + suffix: each if suffix else packings[name].pack(each) for name, each in pairs}
                columns |= tables.joined(own, columns)
            yield tables.joined(_in_their_zone(stored, labels, path) if path else labels, columns)


def _in_their_zone(stored: Stored, labels: tables.Columns, path: Path) -> tables.Columns:
    """Text has each time's offset, and Parquet the name of the zone."""
    dim, is_text = stored.record.sample_dim, path.suffix.lower() == ".csv"
    if OFFSET not in labels or labels[dim].dtype.kind != "M":
        return labels
    times: Any = pd.DatetimeIndex(labels[dim], tz="UTC")
    if is_text:
        local = zip(
            times, (timezone(timedelta(seconds=each)) for each in labels[OFFSET].tolist()), strict=True
        )
        times = np.array(
            ["" if time is pd.NaT else str(time.tz_convert(zone)) for time, zone in local], object
        )
    elif zone := stored.record.arrays[OFFSET]["attributes"].get("time_zone"):
        times = times.tz_convert(zone).array
    else:
        return labels
    return {name: times if name == dim else each for name, each in labels.items() if name != OFFSET}


def _counted(times: xr.Variable, encoding: Mapping[str, Any]) -> xr.Variable:
    """Dates as numbers in the input's own units and calendar, and in its own type if they fit that."""
    own = {key: encoding[key] for key in ("units", "calendar") if key in encoding}
    if times.dtype.kind != "M" or "units" not in own:
        return times
    with warnings.catch_warnings(action="ignore"):  # that fractions are needed
        plain = xr.Variable(times.dims, times.values, encoding={"calendar": "standard"} | own)
        counts = xr.coders.CFDatetimeCoder().encode(plain).values
    counts = np.where(np.isnat(times.values), np.nan, counts) if np.isnat(times.values).any() else counts
    with np.errstate(invalid="ignore"):
        narrow = counts.astype(encoding["dtype"])
    counts = narrow if np.array_equal(narrow, counts, equal_nan=True) else counts
    return xr.Variable(times.dims, counts, times.attrs | own)


def _coordinates(original: Original) -> dict[str, xr.Variable]:
    """Names that the store had to change are changed back."""
    stored, layout, coords = original.stored, original.source.layout, {}
    dims = dict(zip([*stored.samples, *stored.features], [*layout.samples, *layout.features], strict=True))
    names = {name: given for given, name in stored.record.names.items()} | dims
    for name in filter(stored.__contains__, [*dims, *stored.record.coordinates.split()]):
        if stored.sizes(name).keys() <= (stored.samples if layout.members else dims).keys():
            coords[names.get(name, name)] = label = stored_label(stored, name)
            label.dims = [dims[str(dim)] for dim in label.dims]
    for each in (each for each in original.variables() if each.place and each.features):
        coords |= {name: own for name, own in each.layout.coords.items() if {*own.dims} <= {*each.features}}
    return coords


def _named_in(attrs: Mapping[Any, Any], link: str) -> list[str]:
    return str(attrs.get(link, "")).replace(":", " ").split()


def _link(original: Original, coords: dict[str, xr.Variable], arrays: dict[str, xr.Variable]) -> None:
    """Add the bounds and the grid mappings, and give times their own units again."""
    dim, n_lines = original.source.layout.sample_dim, original.stored.n_lines
    for each in original.variables():
        for name, encoding in each.layout.encodings.items():
            if (owner := coords.get(name) if name else arrays[each.name]) is None:
                continue
            for link in encoding.keys() & LINKS:
                found = (
                    _along_samples(original, n_lines) if name and dim in owner.dims else each.layout.coords
                )
                linked = [word for word in _named_in(encoding, link) if word in found]
                owner.attrs |= {link: encoding[link]} if linked else {}
                for word in set(linked) - coords.keys() - arrays.keys():
                    arrays[word] = _counted(in_units_of(found[word], owner), encoding)
            if name in coords:
                coords[name] = _counted(coords[name], encoding)


def _along_samples(original: Original, n_lines: int) -> dict[str, xr.Variable]:
    """The bounds of times, which the store does not keep. Those of files that are gone are the earlier export's."""
    found = original.source.sample_coords(0, n_lines)
    if original.earlier:
        lines, source = original.earlier.lines, original.earlier.values
        for name, old in source.sample_coords(0, source.layout.samples[source.layout.sample_dim]).items():
            if name in found and old.ndim == 2 and old.dtype.kind in "fM" and found[name].dtype.kind in "fM":
                is_lost = found[name].isnull().values.all(axis=1) & (lines >= 0)
                found[name].values[is_lost] = in_units_of(old, found[name]).values[lines[is_lost]]
    return found


def _template(edit: Edit, n_lines: int, width: int) -> xr.Dataset:
    """With lazy values that are never computed."""
    original, arrays = edit.original, dict[str, xr.Variable]()
    layout, coords = original.source.layout, _coordinates(original)
    samples = dict(zip(layout.samples, original.stored.samples.values(), strict=True))
    for each in original.variables():
        sizes, first = samples | each.features, [width] if each.place is None else []
        chunks = (n_lines, *[-1] * (len(samples) - 1), *first, *[-1] * (len(each.features) - len(first)))
        attrs = {key: value for key, value in each.layout.attrs.items() if key != "actual_range"}
        attrs |= each.packing.declared | {_BESIDE: " ".join(each.name + suffix for suffix in edit.beside)}
        for suffix, (dtype, own) in {"": (each.packing.stored, attrs), **edit.beside}.items():
            lazy = da.empty(tuple(sizes.values()), chunks=chunks, dtype=dtype)
            arrays[each.name + suffix] = xr.Variable(sizes, lazy, own)
    _link(original, coords, arrays)
    kept = {name: value for name, value in layout.file_attrs.items() if not _OF_ONE_FILE.fullmatch(name)}
    kept |= {"input_history": kept["history"]} if "history" in kept else {}
    return portable(xr.Dataset(arrays, coords, kept | {"history": _MARK}))


def write_arrays(path: Path, edit: Edit) -> None:
    """As netCDF-4 or zarr, by the suffix. Blocks follow the input's chunks, so that each is decoded once."""
    original, stored = edit.original, edit.original.stored
    n_steps, *others = stored.features.values()
    step = stored.line * math.prod(others)
    together = min(original.source.chunk_samples // stored.line, _MOST_BLOCK_VALUES // step)
    n_lines = min(max(_BLOCK_VALUES // (step * n_steps), together, 1), stored.n_lines)
    width = min(max(_MOST_BLOCK_VALUES // (step * n_lines), 1), n_steps)
    with ExitStack() as stack, ExitStack() as earlier:
        original.keep_earlier(path, earlier)
        template = _template(edit, n_lines, width)
        if path.suffix.lower() == ".zarr":
            draft = stack.enter_context(replacing_folder(path))
            template.to_zarr(draft, compute=False, consolidated=True, zarr_format=2)
            target = zarr.open_group(draft, mode="r+")
        else:
            netcdf, draft = require("netCDF4", "hdf5"), stack.enter_context(drafting(path))
            lazy = {name: each.data.chunksize for name, each in template.items() if each.chunks}
            packed = {name: {"zlib": True, "complevel": 1, "chunksizes": lazy[name]} for name in lazy}
            template.to_netcdf(draft, engine="netcdf4", encoding=packed, compute=False)
            target = stack.enter_context(netcdf.Dataset(draft, "a"))
            target.set_auto_maskandscale(False)
        variables = original.variables()
        for start, stop in batches(0, stored.n_lines, n_lines):
            for first, end in batches(0, n_steps, width if variables[0].place is None else n_steps):
                _write(target, edit, variables, slice(start, stop), slice(first, end))


def _write(target: Any, edit: Edit, variables: list[Variable], lines: slice, features: slice) -> None:
    rows = (slice(None),) * len(edit.original.stored.samples)
    for (suffix, values), each in itertools.product(edit.block(lines, features).items(), variables):
        if each.place is not None:
            values = values[*rows, each.place].reshape(*values.shape[: len(rows)], *each.features.values())
        where = (lines, *rows[1:], features) if each.place is None else lines
        target[each.name + suffix][where] = values if suffix else each.packing.pack(values)


def is_ours(path: Path) -> bool:
    """Whether it is an earlier export, to which nothing has been added."""
    try:
        with xr.open_dataset(path, engine="zarr" if path.is_dir() else "netcdf4", decode_cf=False) as found:
            ours = {name for name, each in found.items() if f"{name}{FLAG}" in _named_in(each.attrs, _BESIDE)}
            for attrs in found.attrs, *(each.attrs for each in found.variables.values()):
                ours.update(*(_named_in(attrs, link) for link in (*LINKS, _BESIDE, "coordinates")))
            return found.attrs.get("history") == _MARK and ours >= set(found)
    except (OSError, ValueError, KeyError):
        return False
