"""From what the user gave to the adapter that reads it."""

from __future__ import annotations

import importlib
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from ormf.errors import OrmfError
from ormf.pipeline.sources.base import Part, Request, Source
from ormf.pipeline.sources.files import ZARR_MARKERS, File, children, locate, opening, redact, relative_name
from ormf.pipeline.sources.joined import JoinedSource

# Each adapter is a module with `open_file(file, request, resources)`, imported when it is first needed.
_SUFFIXES = {
    "zarr_stores": ".zarr .zip",
    "netcdf": ".nc .nc4 .nc3 .cdf .netcdf",
    "hdf5": ".h5 .hdf5 .hdf .he5 .nwb .nxs",
    "h5ad": ".h5ad",
    "matlab": ".mat",
    "numpy_files": ".npy .npz",
    "tiff": ".tif .tiff .btf",
    "images": ".png .jpg .jpeg .bmp .pgm .ppm .pbm .pnm .webp .jp2 .avif",
    "video": ".mp4 .m4v .mov .avi .mkv .webm .mpg .mpeg .ts .mts .m2ts .wmv .asf .flv .ogv .3gp .mxf .vob "
    ".dv .y4m .mjpeg .mjpg .h264 .264 .h265 .hevc .m2v .nut .gif",
    "parquet": ".parquet .pq .parq",
    "csv_files": ".csv .tsv .txt .tab",
}
_ADAPTERS = {suffix: adapter for adapter, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}


def open_source(
    input: Any,
    *,
    var: str | None = None,
    sample_dims: Sequence[str] = (),
    known_parts: Sequence[Part] = (),
) -> Source:
    """Open a path, a glob, a URL, or an array or a table in memory.

    `sample_dims` holds names or axis numbers. `known_parts` are the `parts` of an earlier run: a file that
    has not changed since is counted without being opened.
    """
    if isinstance(input, Source):
        return input
    request = Request(var, (sample_dims,) if isinstance(sample_dims, str) else tuple(map(str, sample_dims)))
    if not isinstance(input, str | os.PathLike):
        from ormf.pipeline.sources.objects import open_object

        return open_object(input, request)
    with opening(redact(os.fspath(input))):
        place, matches = locate(input)
        if matches is None and place.is_folder and not _is_zarr(place):
            matches = children(place)
        if matches is not None:
            source: Source = _join(place, matches, request, known_parts)
        elif _adapter(place) == "video":
            source = JoinedSource(
                {place.name: place}, partial(_open_file, request=request), known_parts, True
            )
        else:
            source = _open_file(place, None, request)
    source.identity = place.label + (f"#{source.variable}" if source.variable else "")
    return source


def _is_zarr(folder: File) -> bool:
    return any(folder.has(marker) for marker in ZARR_MARKERS)


def _adapter(file: File) -> str | None:
    if file.is_folder:
        return "zarr_stores" if _is_zarr(file) else None
    return _ADAPTERS.get(file.suffix)


def _open_file(file: File, known: Part | None, request: Request) -> Source:
    adapter, request = _adapter(file), replace(request, known=known)
    if adapter is None:
        raise OrmfError(
            f"The name of {file.label} does not tell its format; give zarr, .nc, .h5, .h5ad, .mat, .npy, "
            ".npz, .tif, .parquet, .csv, a video, or a folder of images"
        )
    with opening(file.label), ExitStack() as resources:
        source = importlib.import_module(f"ormf.pipeline.sources.{adapter}").open_file(
            file, request, resources
        )
        source.resources = resources.pop_all()
    return source


def _join(place: File, matches: list[File], request: Request, known_parts: Sequence[Part]) -> Source:
    """Join the files of the kind that makes up most of a folder. The others are strays."""
    kinds = [(file, _adapter(file)) for file in matches if not file.is_temporary]
    weights = Counter(kind for _, kind in kinds if kind is not None)
    known_names = {part.name for part in known_parts}
    settled = [kind for file, kind in kinds if kind and relative_name(file, place) in known_names]
    if len(weights) > 1 and all(file.suffix == ".txt" for file, kind in kinds if kind == "csv_files"):
        weights.pop("csv_files", None)
    if not weights:
        raise OrmfError(f"{place.label} has no file of a format that ormf reads; check the path or the glob")
    ranked = weights.most_common(2)
    if not settled and len(ranked) > 1 and ranked[0][1] < 2 * ranked[1][1]:
        examples = [next(file.suffix for file, kind in kinds if kind == name) for name, _ in ranked]
        raise OrmfError(
            f"{place.label} mixes {examples[0]} and {examples[1]} files; choose with a glob such as "
            f"'*{examples[0]}'"
        )
    chosen = settled[0] if settled else ranked[0][0]
    files = [file for file, kind in kinds if kind == chosen]
    if any(file.suffix != ".txt" for file in files):
        files = [file for file in files if file.suffix != ".txt"]
    named = {relative_name(file, place): file for file in files}
    source = JoinedSource(named, partial(_open_file, request=request), known_parts, chosen == "video")
    strays = [file.name for file, kind in kinds if kind not in (None, chosen) and file.suffix != ".txt"]
    if strays:
        source.notes += (f"{len(strays)} file(s) of another format are left out, such as {strays[0]}",)
    waiting = [file.name for file in matches if file.is_temporary and not file.name.startswith(".")]
    if waiting:
        source.notes += (f"{len(waiting)} file(s) with a temporary name are left out, such as {waiting[0]}",)
    return source
