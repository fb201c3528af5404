"""The export that is about to be replaced. Once input files are deleted, it alone has their observed values."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from enum import IntEnum
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from pyarrow import parquet

from ormf.errors import OrmfError
from ormf.pipeline.results.stored import Stored
from ormf.pipeline.sources import Layout, Source, open_source
from ormf.pipeline.sources.base import runs
from ormf.pipeline.sources.fields import as_text
from ormf.pipeline.sources.matching import feature_names
from ormf.pipeline.sources.times import calendar_of, in_seconds
from ormf.pipeline.store.agreement import agrees

FLAG = "_flag"
"""The suffix of the variable, or the column, that is beside each of the input's."""
TABLES = (".csv", ".parquet")
_CHECKED_LINES, _LEAST_AGREEMENT = 16, 0.75


class Flag(IntEnum):
    OBSERVED = 0
    GAP_FILLED = 1
    OUTLIER_REPLACED = 2
    NEVER_OBSERVED = 3
    INPUT_GONE = 4


def stored_label(stored: Stored, name: str) -> xr.Variable:
    """A coordinate in the result's order. Dates that NumPy can hold are decoded, in any year."""
    dims, attrs = list(stored.sizes(name)), dict(stored.record.arrays[name]["attributes"])
    values = np.asarray(stored[name][(slice(None),) * len(dims)])
    kind = "m" if "dtype" in attrs else "M" if attrs.get("calendar") == "proleptic_gregorian" else None
    unit = {"nanoseconds": "ns", "microseconds": "us"}.get(
        attrs.get("units", "").removesuffix(" since 1970-01-01")
    )
    if kind and unit and values.dtype == np.int64:
        values = values.view(f"{kind}8[{unit}]")
        attrs = {key: value for key, value in attrs.items() if key not in ("units", "calendar", "dtype")}
    return xr.Variable(dims, values.astype(object) if values.dtype.kind == "T" else values, attrs)


def flagged_names(path: Path) -> set[str]:
    """The variables or columns of a file that have flags. What cannot be opened has none."""
    try:
        if path.suffix.lower() in TABLES:
            names = (
                pd.read_csv(path, nrows=0)
                if path.suffix.lower() == ".csv"
                else parquet.read_schema(path).names
            )
        else:
            with xr.open_dataset(
                path, engine="zarr" if path.is_dir() else "netcdf4", decode_cf=False
            ) as found:
                names = list(found.data_vars)
    except (OSError, ValueError, KeyError):
        return set()
    return {name.removesuffix(FLAG) for name in names if name.endswith(FLAG)} & set(names)


def _keys(labels: xr.Variable | None, n_lines: int) -> pd.MultiIndex:
    """A label that is repeated is known by which repeat it is."""
    if labels is None:
        values = np.arange(n_lines, dtype=np.float64)
    elif calendar_of(labels) or labels.dtype.kind in "biuf":
        values = in_seconds(labels).round(4) if calendar_of(labels) else as_text(labels.values).astype("f8")
    else:
        values = np.array([text.removeprefix("'") for text in as_text(labels.values)], object)
    return pd.MultiIndex.from_arrays([values, pd.Series(values).groupby(values, dropna=False).cumcount()])


class Earlier:
    """It is read as any input is, and refused unless the result has each of its samples and variables."""

    def __init__(
        self, path: Path, names: Sequence[str], stored: Stored, layout: Layout, stack: ExitStack
    ) -> None:
        """`names` are those that the new export will have, and `layout` is the input's."""
        self._path, self._stored, held = path, stored, flagged_names(path)
        is_table = path.suffix.lower() in TABLES
        for name in held - set(names):
            raise self._in_the_way(f"it has {name}, which this result lacks")

        def opened(written: list[str]) -> Source:
            var = [each for each, name in zip(written, names, strict=True) if name in held]
            known = written if is_table or layout.members else feature_names(layout) or ()
            dims = () if is_table else tuple(layout.samples)
            source = open_source(path, var=var, sample_dims=dims, known_features=known, is_verbatim=True)
            return stack.enter_context(source)

        taken = set(names)  # by a column of the input's own
        flags = [f"input_{name}{FLAG}" if name + FLAG in taken else name + FLAG for name in names]
        try:
            self.values, self._flags = opened([*names]), opened(flags)
        except OrmfError as error:
            raise self._in_the_way("it is not laid out like this result") from error
        own = self.values.layout
        if own.n_features != stored.record.n_features or own.n_samples % stored.line:
            raise self._in_the_way("it is not laid out like this result")
        self.lines = self._matched(stored.line // own.line)
        """Where it has each line of the result, or -1."""

    def _in_the_way(self, reason: str) -> OrmfError:
        problem = f"{self._path.name} may hold observed values that are nowhere else: {reason}"
        return OrmfError(f"{problem}; remove it, or choose another name.")

    def _matched(self, rows_in_line: int) -> np.ndarray:
        stored, own = self._stored, self.values.layout
        coords = self.values.sample_coords(0, own.samples[own.sample_dim])
        name = next(iter(stored.coordinates(stored.record.sample_dim)), None)
        theirs = None if name is None else coords.get(name, coords.get(own.sample_dim))
        old = _keys(None if theirs is None else theirs[::rows_in_line], own.n_samples // stored.line)
        new = _keys(None if name is None or theirs is None else stored_label(stored, name), stored.n_lines)
        if n_missing := np.count_nonzero(new.get_indexer(old) < 0):
            raise self._in_the_way(f"{n_missing * stored.line:,} of its samples are not in this result")
        return np.asarray(old.get_indexer(new))

    def check(self, lines: np.ndarray) -> None:
        """That it has these lines of the result as the result was made from them."""
        shares = []
        for line in lines[:: 1 + len(lines) // _CHECKED_LINES].tolist():
            values, flags = self.read(np.array([line]), slice(0, self._stored.record.n_features))
            observed = np.where(flags == Flag.OBSERVED, values, np.nan)[0]
            shares.append(agrees(self._stored, slice(line, line + 1), observed).mean())
        if np.mean(shares or [1]) < _LEAST_AGREEMENT:
            raise self._in_the_way("its values are not those that this result was made from")

    def read(self, lines: np.ndarray, features: slice) -> list[np.ndarray]:
        """Its values and its flags for these lines of the result, each as (lines, samples in a line, features)."""
        own, size = self.lines[lines], self._stored.line
        spans = [
            (int(own[run][0]) * size, (int(own[run][-1]) + 1) * size)
            for run in runs(own - np.arange(len(own)))
        ]
        found = (
            np.vstack([each.read(*span, features) for span in spans]) for each in (self.values, self._flags)
        )
        return [each.reshape(len(own), size, -1) for each in found]
