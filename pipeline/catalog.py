"""The jobs. The Python functions, the command line, the Prefect flows and job files are all made from this list."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ormf.pipeline.exports.options import ExportOptions
from ormf.pipeline.jobs.images.options import DenoiseOptions
from ormf.pipeline.jobs.networks.options import LearnOptions, ReconstructOptions, ScoreOptions
from ormf.pipeline.options import (
    FactorizeOptions,
    MarkOptions,
    NoOptions,
    SeparateOptions,
    StoreOptions,
    VerifyOptions,
)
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
    kind: str | None = None
    """Of the store that the engine learns for this job, as its record names it."""
    learner: str | None = None
    """`module:class` of the `engine.job.Job` that learns that kind."""
    optional: tuple[str, ...] = ()
    """The paths that may be left out. The function tells which is which of those that it is given."""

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
            kind="matrix",
            learner="ormf.pipeline.jobs.matrix:MatrixJob",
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
            kind="video",
            learner="ormf.pipeline.jobs.video:VideoJob",
        ),
        Entry(
            "apply",
            "encode data under the dictionary of an earlier result, or under your own atoms",
            {
                "model": "a result store, which is only read, or a table of atoms such as atoms.csv",
                "input": _DATA,
                "output": _STORE,
            },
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
            "ormf.pipeline.jobs.networks.jobs:learn",
        ),
        Entry(
            "network reconstruct",
            "rebuild a network from a dictionary of motifs",
            _MOTIFS | _GRAPH | {"output": "the kept edges, as CSV: source,target,weight"},
            ReconstructOptions,
            "ormf.pipeline.jobs.networks.jobs:reconstruct",
        ),
        Entry(
            "network score",
            "find a network's missing edges and its suspicious ones, or score a list of pairs",
            {"model": "a store from `ormf network learn`, which is not needed"}
            | _GRAPH
            | {
                "pairs": "CSV: source,target; for a table of groups, three nodes",
                "output": "the scores, as CSV",
            },
            ScoreOptions,
            "ormf.pipeline.jobs.networks.scores:score",
            optional=("model", "pairs"),
        ),
    )
}


def job_type(kind: str) -> Any:
    """The `engine.job.Job` class for a kind of store, or None where the engine does not run that kind."""
    learners = {entry.kind: entry.learner for entry in JOBS.values()}
    return pkgutil.resolve_name(learner) if (learner := learners.get(kind)) else None


_RESULT = {"result": "a result store"}

# These take no input, and so are not flows.
TOOLS = {
    entry.name: entry
    for entry in (
        Entry("info", "say what a result holds", _RESULT, NoOptions, "ormf.pipeline.results.info:describe"),
        Entry(
            "verify",
            "check every chunk of a result, and some samples against the input",
            _RESULT,
            VerifyOptions,
            "ormf.pipeline.results.verification:verify",
        ),
        Entry(
            "mark",
            "say that a period was bad and is never to be learned, or was fine and needs no alert",
            _RESULT | {"verdict": "bad or fine"},
            MarkOptions,
            "ormf.pipeline.jobs.marking:mark",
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
            "write part of a result for other programs",
            _RESULT
            | {
                "output": "such as events.csv, crossings.csv, overlay.mp4, clips/, background.png or cleaned.nc"
            },
            ExportOptions,
            "ormf.pipeline.exports.export:export",
        ),
    )
}
