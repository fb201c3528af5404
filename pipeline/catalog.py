"""The jobs. The command line, the Prefect flows and job files are all made from this list."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ormf.pipeline.options import FactorizeOptions, Options, SeparateOptions, StoreOptions


@dataclass(frozen=True)
class Entry:
    name: str
    help: str
    paths: dict[str, str]
    """The positional arguments, with their help. The last is the output."""
    options: type[Options]
    target: str
    """`module:function`. It takes the paths and then the options by keyword, tells `events.progress` how far
    it is, and returns an `events.Outcome`."""

    @property
    def function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = pkgutil.resolve_name(self.target)
        return function


_STORE = "the result store to write or go on with, such as out.zarr or s3://bucket/out.zarr"
_DATA = "zarr, netCDF, HDF5, .npy, .mat, TIFF, Parquet, CSV, AnnData, video; a folder, a quoted glob or a URL"

CATALOG = {
    entry.name: entry
    for entry in (
        Entry(
            "factorize",
            "split any array into a low-rank part and outliers",
            {"input": _DATA, "output": _STORE},
            FactorizeOptions,
            "ormf.pipeline.api:factorize",
        ),
        Entry(
            "separate",
            "split a video into its background and what moves",
            {
                "input": "a video, a folder of frames or clips, or a (frame, y, x[, channel]) array",
                "output": _STORE,
            },
            SeparateOptions,
            "ormf.pipeline.api:separate",
        ),
        Entry(
            "apply",
            "encode other data under the dictionary of an earlier result",
            {"model": "a result store, which is only read", "input": _DATA, "output": _STORE},
            StoreOptions,
            "ormf.pipeline.api:apply",
        ),
    )
}
