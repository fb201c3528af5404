"""From what the user gave to the adapter that reads it."""

from __future__ import annotations

import copy
import importlib
import os
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline.sources.base import Conventions, Part, Request, Source
from ormf.pipeline.sources.companions import join_companions
from ormf.pipeline.sources.files import File, children, failing, locate, opening, redact, relative_name
from ormf.pipeline.sources.folders import adapter_by_content, adapter_for, sort_out, with_subfolders
from ormf.pipeline.sources.frame_folders import FrameFolder
from ormf.pipeline.sources.joined import JoinedSource, Known
from ormf.pipeline.sources.matching import Columns, feature_names
from ormf.pipeline.sources.packing import exact_dtype
from ormf.pipeline.sources.tables.opening import TableFolder, table_source
from ormf.pipeline.sources.tables.roles import check_chosen
from ormf.pipeline.sources.variables import NoSuchVariableError

# These take a pass to count, so even a lone file is a `Part`, which spares later runs that pass.
_COUNTED = {"video", "csv_files"}
_TABLES = {"csv_files", "parquet", "excel"}  # which have `open_table` in place of `open_file`


def open_source(
    input: Any,
    *,
    var: str | Sequence[str] | None = None,
    sample_dims: Sequence[str] = (),
    known_parts: Sequence[Part] = (),
    known_features: Sequence[str] = (),
    known_sizes: Sequence[tuple[str, int]] = (),
    conventions: Conventions | None = None,
    is_verbatim: bool = False,
    room: int = 0,
) -> Source:
    """Open a path, a glob, a URL, or an array or a table in memory.

    `var` names one variable or several. `sample_dims` holds names or axis numbers. `known_parts` are the
    `parts` of an earlier run: a file that has not changed since is counted without being opened. Features
    with names are given in the order of `known_features`, and new ones after those.
    Clips are scaled to `known_sizes`. `conventions` are those of an earlier run's `status`.
    For `is_verbatim` and `room`, see `Request`.
    """
    if isinstance(input, Source):
        return _matched(input, known_features)
    var = (var if var is None or isinstance(var, str) else ",".join(var)) or None
    sample_dims = (sample_dims,) if isinstance(sample_dims, str) else tuple(map(str, sample_dims))
    conventions = copy.deepcopy(conventions or Conventions())
    request = Request(var, sample_dims, False, is_verbatim, conventions, frozenset(known_features), room=room)
    if isinstance(input, str | os.PathLike):
        source = _open_path(input, request, Known(known_parts, known_features, known_sizes))
    else:
        from ormf.pipeline.sources.objects import open_object

        source = _matched(open_object(input, request), known_features)
    source.status.conventions, source.scratch = conventions, request.scratch
    try:
        check_chosen(request, source.identity.removesuffix(f"#{source.variable}") or "The input")
    except OrmfError:
        source.close()
        raise
    return source


def _open_path(input: str | os.PathLike[str], request: Request, known: Known) -> Source:
    with opening(redact(os.fspath(input))):
        place, matches = locate(input)
        if matches is not None:
            source = _join(place, with_subfolders(matches, is_chosen=True), request, known)
        elif place.is_folder and not place.is_zarr:
            source = _join(place, with_subfolders(children(place)), request, known)
        else:
            source = _open_alone(place, request, known)
    source.identity = place.label + (f"#{source.variable}" if source.variable else "")
    return source


def read_image(location: str | os.PathLike[str], *, alpha: bool = False) -> np.ndarray:
    """One image as (y, x) or (y, x, 3), in uint8, uint16 or float32.

    With `alpha`, an image that has transparency keeps it as one more channel.
    """
    with opening(redact(os.fspath(location))):
        file, _ = locate(location)
        return _adapter("tiff" if adapter_for(file) == "tiff" else "images").read_page(file, alpha)


def _adapter(name: str) -> Any:
    return importlib.import_module(f"ormf.pipeline.sources.formats.{name}")


def _open_file(kind: str, request: Request, file: File, known: Part | None) -> Source:
    with failing(file, bool(known)), ExitStack() as resources:
        if kind in _TABLES:
            source = table_source(
                _adapter(kind).open_table(file, replace(request, known=known), resources), request, resources
            )
        else:
            source = _adapter(kind).open_file(file, replace(request, known=known), resources)
        source.resources = resources.pop_all()
    if request.is_verbatim and source.layout.packings and kind not in _TABLES:
        exact = exact_dtype(each.dtype for each in source.layout.packings.values())
        source.conform(replace(source.layout, dtype=exact))
        source.layout = replace(source.layout, is_verbatim=True)
    return source


def _open_alone(file: File, request: Request, known: Known) -> Source:
    kind = adapter_for(file) or adapter_by_content(file)
    if kind is None:
        raise OrmfError(
            f"The name of {file.label} does not tell its format, and it is no video; give zarr, .nc, .h5, "
            ".h5ad, .hspy, .mat, .npy, .npz, .tif, .parquet, .csv, .xlsx, a video, or a folder of images"
        )
    if kind in _COUNTED:
        known = _counted_by_these_rules(known) if kind in _TABLES else known
        return JoinedSource({file.name: file}, partial(_open_file, kind, request), known, kind == "video")
    source = _open_file(kind, request, file, None)
    if not file.is_folder and (file.modified_ns or file.tag):
        source.status.stamp = zlib.crc32(file.stamp.encode())
    return _matched(source, known.features)


def _counted_by_these_rules(known: Known) -> Known:
    """A table's part that lacks `members` was counted by an earlier release, and is taken to have changed."""
    return known._replace(
        parts=[replace(part, tag="?") if part.members is None else part for part in known.parts]
    )


def _matched(source: Source, known_features: Sequence[str]) -> Source:
    columns, names = Columns(known_features), known_features and feature_names(source.layout)
    if not names or columns.difference(names):
        return source
    columns.add(source.layout)
    return columns.matched(source)


def _join(place: File, matches: list[File], request: Request, known: Known) -> Source:
    kind, files, notes = sort_out(place, matches, {part.name for part in known.parts})
    if kind == "tiff":
        files = _adapter(kind).first_of_each_set(files)
    named = {relative_name(file, place): file for file in files}
    open_file = partial(_open_file, kind, request := replace(request, is_part=True))
    if kind in _TABLES:
        source = TableFolder(
            named, _adapter(kind).open_table, request, _counted_by_these_rules(known)
        ).source()
        source.notes += notes
        return source
    try:
        if kind in ("images", "video"):  # which have threads of their own
            source = (FrameFolder if kind == "images" else JoinedSource)(
                named, open_file, known, kind == "video"
            )
        else:
            source = JoinedSource(named, open_file, known, False, request)
    except NoSuchVariableError:
        if (apart := join_companions(named, partial(_open_file, kind), request, known)) is None:
            raise
        source = apart
    if kind == "images" and source.layout.n_samples > len(source.parts):  # some are animated
        source.close()
        source = JoinedSource(named, open_file, known, False)
    source.notes += notes
    return source
