"""From what the user gave to the adapter that reads it."""

from __future__ import annotations

import importlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from ormf.errors import OrmfError
from ormf.pipeline.sources.base import Part, Request, Source
from ormf.pipeline.sources.files import (
    File,
    children,
    locate,
    opening,
    reading,
    redact,
    relative_name,
)
from ormf.pipeline.sources.joined import FrameFolder, JoinedSource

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
    var: str | Sequence[str] | None = None,
    sample_dims: Sequence[str] = (),
    known_parts: Sequence[Part] = (),
) -> Source:
    """Open a path, a glob, a URL, or an array or a table in memory.

    `sample_dims` holds names or axis numbers. `known_parts` are the `parts` of an earlier run: a file that
    has not changed since is counted without being opened.
    """
    if isinstance(input, Source):
        return input
    var = (var if var is None or isinstance(var, str) else ",".join(var)) or None
    request = Request(var, (sample_dims,) if isinstance(sample_dims, str) else tuple(map(str, sample_dims)))
    if not isinstance(input, str | os.PathLike):
        from ormf.pipeline.sources.objects import open_object

        return open_object(input, request)
    with opening(redact(os.fspath(input))):
        place, matches = locate(input)
        if matches is None and place.is_folder and not place.is_zarr:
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


def _adapter(file: File) -> str | None:
    if file.is_folder:
        return "zarr_stores" if file.is_zarr else None
    return _ADAPTERS.get(file.suffix)


def _open_file(file: File, known: Part | None, request: Request) -> Source:
    adapter, request = _adapter(file), replace(request, known=known)
    if adapter is None:
        raise OrmfError(
            f"The name of {file.label} does not tell its format; give zarr, .nc, .h5, .h5ad, .mat, .npy, "
            ".npz, .tif, .parquet, .csv, a video, or a folder of images"
        )
    # A file that was opened before fails as a read does, so that it is tried again.
    with (reading if known else opening)(file.label), ExitStack() as resources:
        source = importlib.import_module(f"ormf.pipeline.sources.formats.{adapter}").open_file(
            file, request, resources
        )
        source.resources = resources.pop_all()
    return source


def _join(place: File, matches: list[File], request: Request, known_parts: Sequence[Part]) -> Source:
    """Join the files of the kind that makes up most of a folder. The others are strays."""
    by_kind: dict[str, list[File]] = {}
    for file in matches:
        if not file.is_temporary and (kind := _adapter(file)):
            by_kind.setdefault("notes" if file.suffix == ".txt" else kind, []).append(file)
    if len(by_kind) > 1:
        by_kind.pop("notes", None)
    kind = _main_kind(place, by_kind, {part.name for part in known_parts})
    files = by_kind.pop(kind)
    strays = [file for others in by_kind.values() for file in others]
    if kind == "images":  # such as cover.jpg among numbered PNG frames
        usual = Counter(file.suffix for file in files).most_common(1)[0][0]
        odd = {
            file
            for file in files
            if file.suffix != usual and not re.search(r"\d", file.name[: -len(file.suffix)])
        }
        files, strays = (
            [file for file in files if file not in odd],
            [*strays, *sorted(odd, key=lambda file: file.name)],
        )
    named = {relative_name(file, place): file for file in files}
    open_file = partial(_open_file, request=request)
    source = (FrameFolder if kind == "images" else JoinedSource)(
        named, open_file, known_parts, kind == "video"
    )
    waiting = [file for file in matches if file.is_temporary and not file.name.startswith(".")]
    for left, why in (strays, "of another format"), (waiting, "with a temporary name"):
        if left:
            source.notes += (f"{len(left)} file(s) {why} are left out, such as {left[0].name}",)
    return source


def _main_kind(place: File, by_kind: dict[str, list[File]], known_names: set[str]) -> str:
    ranked = sorted(by_kind, key=lambda kind: -len(by_kind[kind]))
    if not ranked:
        raise OrmfError(f"{place.label} has no file of a format that ormf reads; check the path or the glob")
    for kind in ranked:
        if known_names and relative_name(by_kind[kind][0], place) in known_names:
            return kind
    if len(ranked) > 1 and len(by_kind[ranked[0]]) < 2 * len(by_kind[ranked[1]]):
        first, second = (by_kind[kind][0].suffix for kind in ranked[:2])
        raise OrmfError(
            f"{place.label} mixes {first} and {second} files; choose with a glob such as '*{first}'"
        )
    return ranked[0]
