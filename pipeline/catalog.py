"""The jobs. The command line, the Prefect flows and job files are all made from this list."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ormf.pipeline.exports.options import ExportOptions
from ormf.pipeline.jobs.images.options import DenoiseOptions
from ormf.pipeline.jobs.networks.options import LearnOptions, ReconstructOptions, ScoreOptions
from ormf.pipeline.options import FactorizeOptions, NoOptions, SeparateOptions, StoreOptions, VerifyOptions
from ormf.pipeline.report.options import ReportOptions


@dataclass(frozen=True)
class Entry:
    name: str
    help: str
    paths: dict[str, str]
    """The positional arguments, with their help."""
    options: type[NoOptions]
    target: str
    """`module:function`. It takes the paths and then the options by keyword, tells `events.progress` how far
    it is, and returns an `events.Outcome`."""

    @property
    def identifier(self) -> str:
        return self.name.replace(" ", "_")

    @property
    def function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = pkgutil.resolve_name(self.target)
        return function


_STORE = "the result store to write or go on with, such as out.zarr or s3://bucket/out.zarr"
_DATA = "zarr, netCDF, HDF5, .npy, .mat, TIFF, Parquet, CSV, AnnData, video; a folder, a quoted glob or a URL"
_GRAPH = {"graph": "an edge list, a Matrix Market file or a .mat file"}
_MOTIFS = {"model": "a store from `ormf network learn`"}

JOBS = {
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
        Entry(
            "denoise",
            "remove impulse noise from an image, or fill in missing pixels",
            {"image": "grey or colour, 8 or 16 bit", "output": "the restored image, such as out.png"},
            DenoiseOptions,
            "ormf.pipeline.jobs.images.denoising:denoise",
        ),
        Entry(
            "network learn",
            "learn a dictionary of a network's motifs",
            _GRAPH | {"model": "the result store to write, such as model.zarr"},
            LearnOptions,
            "ormf.pipeline.networks:learn",
        ),
        Entry(
            "network reconstruct",
            "rebuild a network from a dictionary of motifs",
            _MOTIFS | _GRAPH | {"output": "the kept edges, as CSV: source,target,weight"},
            ReconstructOptions,
            "ormf.pipeline.networks:reconstruct",
        ),
        Entry(
            "network score",
            "score pairs of nodes, to find missing edges or suspicious ones",
            _MOTIFS | _GRAPH | {"pairs": "CSV: source,target", "output": "CSV: source,target,score"},
            ScoreOptions,
            "ormf.pipeline.networks:score",
        ),
    )
}

_RESULT = {"result": "a result store"}

# These only read a result, and so are not flows.
TOOLS = {
    entry.name: entry
    for entry in (
        Entry("info", "say what a result holds", _RESULT, NoOptions, "ormf.pipeline.store.info:describe"),
        Entry(
            "verify",
            "check every chunk of a result, and some samples against the input",
            _RESULT,
            VerifyOptions,
            "ormf.pipeline.store.verification:verify",
        ),
        Entry(
            "report",
            "draw a result as one web page",
            _RESULT | {"output": "the page to write, such as report.html"},
            ReportOptions,
            "ormf.pipeline.report.page:write_report",
        ),
        Entry(
            "export",
            "write a result as a video, as frames or as a table",
            _RESULT | {"output": "an .mp4, .csv or .parquet file, or a folder for PNG frames"},
            ExportOptions,
            "ormf.pipeline.exports.export:export",
        ),
    )
}
