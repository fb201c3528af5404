"""Which of a file's arrays to read, with their coordinates: one, several side by side, or a map as one sample."""

from __future__ import annotations

import itertools
import math
import posixpath
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import dask
import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.base import Request, Source
from ormf.pipeline.sources.dask_arrays import DaskSource
from ormf.pipeline.sources.fields import LINKS, Field, described, holds_dates, text_of
from ormf.pipeline.sources.growth import follow_coordinates
from ormf.pipeline.sources.side_by_side import SideBySide
from ormf.pipeline.sources.views import with_axis

_MOST_LISTED, _MOST_COMMAS = 20, 8
_MAP_AXES = {"lat", "latitude", "lon", "longitude", "rlat", "rlon", "y", "x", "south_north", "nlat"}
_NAMING_HELPERS = ("coordinates", "ancillary_variables", *LINKS)

Settle = Callable[[ArraySource], None]
"""Works out how much of the array's end is written."""


class NoSuchVariableError(OrmfError):
    """Another file of the folder may have it."""


def open_variables(
    fields: Mapping[str, Field],
    request: Request,
    label: str,
    threads: int = 1,
    settle: Settle | None = None,
    attrs: Mapping[str, Any] | None = None,
) -> Source:
    """The variables that `--var` names; or else the only likely one, or a series for each sensor."""
    helpers = {
        _beside(name, helper)
        for name, stored in fields.items()
        for attr in _NAMING_HELPERS
        for helper in _named(stored, attr)
    }
    data = {n: f for n, f in fields.items() if n not in helpers and not n.endswith(("_bnds", "_bounds"))}
    likely = [
        name
        for name, stored in data.items()
        if sum(size != 1 for size in stored.shape) >= 2 and stored.dtype.kind in "biufc"
    ]
    sensors = [] if likely or request.var else _sensors(data)
    likely = likely or [name for name, stored in data.items() if len(stored.shape) >= 2]
    names = sensors or choose({name: f.shape for name, f in fields.items()}, likely, request.var, label)
    chosen = {name: replace(fields[name], coords=_coordinates(name, fields)) for name in names}
    if request.is_part and len(names) == len(chosen[names[0]].shape) == 1:  # a file for each sensor
        chosen[names[0]] = _with_dim(chosen[names[0]], 1, "variable")
        settle = None
    if len(chosen) == 1:
        source: Source = open_array(chosen[names[0]], request, label, threads, settle, fields)
    else:
        sources = {
            name: open_array(
                stored if len(stored.shape) > 1 else _with_dim(stored, 1, "variable"),
                request,
                f"{name} in {label}",
                threads,
                settle if len(stored.shape) > 1 else None,
                fields,
            )
            for name, stored in chosen.items()
        }
        source = SideBySide(sources, label)
    source.variable = None if sensors else ",".join(names)
    source.layout = replace(source.layout, file_attrs=described(attrs or {}))
    return source


def open_array(
    stored: Field,
    request: Request,
    label: str,
    threads: int = 1,
    settle: Settle | None = None,
    others: Mapping[str, Field] | None = None,
) -> ArraySource:
    """One array, along its times unless `request` says otherwise. `others` are the arrays beside it."""
    dims, asked = stored.dims or (), request.sample_dims
    if dims and "time" not in map(str.lower, dims) and asked in ((), ("time",)):
        dated = [dim for dim in dims if dim in stored.coords and holds_dates(stored.coords[dim])]
        if dated:
            asked = (dated[0],)
        elif others is not None and (sample := _as_one_sample(stored, others, request)):
            stored, asked, settle = sample, ("0",), None
    if request.is_verbatim and others:
        stored = replace(stored, coords=stored.coords | dict(_linked(stored, others)))
    if dask.is_dask_collection(stored.array):
        return DaskSource(stored, label, asked)
    source = ArraySource(stored, label, asked, threads=threads)
    follow_coordinates(source)
    if settle:
        settle(source)
    return source


def _linked(stored: Field, others: Mapping[str, Field]) -> Iterator[tuple[str, Field]]:
    """Its grid mapping, and the bounds of its coordinates, which are in the units of those."""
    beside = {posixpath.basename(name): each for name, each in others.items() if each.dims is not None}
    for owner, link in itertools.product([stored, *stored.coords.values()], LINKS):
        for name in beside.keys() & _named(owner, link) - stored.coords.keys():
            found = beside[name]
            if owner is not stored and owner.dims:
                is_timed = holds_dates(owner)
                units = {
                    key: owner.attrs[key] for key in ("units", "calendar") if is_timed and key in owner.attrs
                }
                if len(found.shape) == len(owner.shape):  # of a single time, which has become a dimension
                    found = _with_dim(found, 0, owner.dims[0])
                found = replace(found, dims=(*owner.dims, (found.dims or ())[-1]), attrs=units | found.attrs)
            yield name, found


def _as_one_sample(stored: Field, others: Mapping[str, Field], request: Request) -> Field | None:
    """A file that holds a map of one moment is one sample, not a sample for each latitude."""
    moments = {
        name: found
        for name, found in ({n: f for n, f in others.items() if n.lower() == "time"} | stored.coords).items()
        if math.prod(found.shape) == 1 and not set(found.dims or ()) & set(stored.dims or ())
        if holds_dates(found) or name.lower() == "time"
    }
    first = (stored.dims or ("",))[0].lower()
    is_map = first in _MAP_AXES
    is_moment = moments and (
        is_map or request.sample_dims or (request.is_part and first not in ("t", "frame"))
    )
    if not is_moment and not (is_map and request.is_part):
        return None
    dim = next(iter(moments), "file")
    for name, found in moments.items():
        values = np.asarray(found.array[(slice(None),) * len(found.shape)]).reshape(1)
        moments[name] = Field(values, (dim,), found.attrs)
    return replace(_with_dim(stored, 0, dim), coords=stored.coords | moments)


def _with_dim(stored: Field, axis: int, dim: str) -> Field:
    array = stored.array
    return replace(
        stored,
        array=np.expand_dims(array, axis) if dask.is_dask_collection(array) else with_axis(array, axis),
        dims=stored.dims and (*stored.dims[:axis], dim, *stored.dims[axis:]),
        chunks=stored.chunks and (*stored.chunks[:axis], 1, *stored.chunks[axis:]),
        read_into=None,
    )


def _sensors(fields: Mapping[str, Field]) -> list[str]:
    """The most series of numbers that run along one dimension, if there are two or more."""
    along: dict[tuple[str, ...], list[str]] = {}
    for name, stored in fields.items():
        is_series = sum(size != 1 for size in stored.shape) <= 1 and stored.dtype.kind in "biuf"
        is_label = posixpath.basename(name) in (stored.dims or ()) or holds_dates(stored)
        if stored.dims and is_series and not is_label and "flag_meanings" not in stored.attrs:
            along.setdefault(stored.dims, []).append(name)
    names = max(along.values(), key=len, default=[])
    return sorted(names) if len(names) > 1 else []


def split_names(var: str, known: Container[str]) -> list[str]:
    """The names in `var`, which has commas between them. A `known` name may have some of its own."""
    words, names = var.split(","), []
    words.reverse()
    while words:
        longer = (
            ",".join(words[: -count - 1 : -1]) for count in range(min(len(words), _MOST_COMMAS + 1), 1, -1)
        )
        names.append(next((name for name in longer if name.strip("/ ") in known), words[-1]))
        del words[-names[-1].count(",") - 1 :]
    return names


def choose(
    shapes: Mapping[str, Sequence[int]], likely: Iterable[str], var: str | None, label: str
) -> list[str]:
    """The variables that `var` names, with commas between them, or else the only likely one."""
    likely = list(likely)
    if var is None and len(likely) == 1:
        return likely
    missing = None
    if var is not None:
        names = []
        for asked in split_names(var, shapes):
            name = asked.strip("/ ")
            alike = [name] if name in shapes else [other for other in shapes if other.lower() == name.lower()]
            names += alike[:1]
            missing = missing if len(alike) == 1 else asked
        if missing is None:
            return list(dict.fromkeys(names))
    if not likely and (var is None or not shapes):
        raise OrmfError(f"{label} holds no numeric array with two or more dimensions; give another input")
    names = likely or list(shapes)
    listed = ", ".join(f"{name} ({' × '.join(map(str, shapes[name]))})" for name in names[:_MOST_LISTED])
    listed += f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    if var is None:
        raise OrmfError(f"{label} holds several variables; choose with --var from {listed}")
    raise NoSuchVariableError(f"{label} has no variable {missing!r}; choose with --var from {listed}")


def choose_one(
    shapes: Mapping[str, Sequence[int]], likely: Iterable[str], var: str | None, label: str
) -> str:
    name, *others = choose(shapes, likely, var, label)
    if others:
        raise OrmfError(f"Only one variable of {label} can be read at a time; give one --var")
    return name


def _coordinates(name: str, fields: Mapping[str, Field]) -> dict[str, Field]:
    stored, coords = fields[name], {}
    for other in (*(stored.dims or ()), *_named(stored, "coordinates")):
        found = fields.get(_beside(name, other), fields.get(other))
        if found is None or found is stored or found.dims is None:
            continue
        if set(found.dims) <= set(stored.dims or ()):
            coords[other] = found
    return coords | stored.coords


def _named(stored: Field, attr: str) -> list[str]:
    return text_of(stored.attrs, attr).replace(":", " ").split()


def _beside(name: str, other: str) -> str:
    return posixpath.join(posixpath.dirname(name), other)
