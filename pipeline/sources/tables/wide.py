"""A table with a sample in each row, as a source."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.base import Request
from ormf.pipeline.sources.fields import Field
from ormf.pipeline.sources.packing import Packing, exact_dtype
from ormf.pipeline.sources.tables import names
from ormf.pipeline.sources.tables.roles import Roles, check_chosen
from ormf.pipeline.sources.views import View

OFFSET = "utc_offset"
"""The coordinate that, added to the time, gives the local clock. Times in UTC, or in no zone, have none."""
_OFFSET_ATTRS = {"units": "s", "long_name": "how far the local clock is ahead of UTC"}


def value_dtype(request: Request, dtypes: Iterable[np.dtype[Any]]) -> np.dtype[Any]:
    if request.is_verbatim:
        return exact_dtype(dtypes)
    return np.dtype("f4" if all(each.kind in "bf" and each.itemsize <= 4 for each in dtypes) else "f8")


def time_dim(roles: Roles) -> str:
    """A job keeps the name that it began with."""
    assert roles.clock
    conventions, columns = roles.request.conventions, roles.clock.columns
    own = roles.table.columns[columns[0]].name
    name = "time" if len(columns) > 1 or names.UNNAMED.fullmatch(own) else own
    conventions.dim = conventions.dim or _unused(name, ())
    return conventions.dim


def time_coords(roles: Roles, times: Any, offsets: Any | None) -> dict[str, Field]:
    if not roles.clock:
        return {roles.name(roles.elapsed or 0): Field(times)}
    dim, first = time_dim(roles), roles.table.cells(roles.table.head, roles.clock.places[0])
    zone = getattr(first.type, "tz", None)
    coords = {dim: Field(times, (dim,))}
    if offsets is not None:
        coords[OFFSET] = Field(offsets, (dim,), _OFFSET_ATTRS | ({"time_zone": zone} if zone else {}))
    return coords


def _unused(name: str, taken: Container[str]) -> str:
    name = name.replace("/", "_")  # zarr would take it for a path
    while name in taken or name in ("feature", "units"):
        name += "_"
    return name


def wide_source(roles: Roles) -> ArraySource:
    table, features = roles.table, [place for place in roles.features if roles.is_taken(place)]
    if not features:
        check_chosen(roles.request, table.label)
        raise OrmfError(f"{table.label} has no column of numbers; give a table with one sample in each row")

    def lazy(read: Callable[[slice], np.ndarray]) -> View:
        return View((table.n_rows,), read(slice(0, min(table.n_rows, 1))).dtype, lambda box: read(box[0]))

    titles = {place: table.columns[place].name for place in roles.labels}
    titles = {place: "sample" if names.UNNAMED.fullmatch(name) else name for place, name in titles.items()}
    # Without a time, or in a job that began without one, a label names the rows.
    known = [place for place, name in titles.items() if name == roles.request.conventions.dim]
    timed = [place for place, name in titles.items() if names.is_time_name(name)]
    naming = (known if roles.clock else [*timed, *titles])[:1]
    labels = [
        place for place in titles if roles.is_taken(place) or place in naming or table.is_constant(place)
    ]
    coords: dict[str, Field] = {}
    if roles.clock and not naming:
        offsets = lazy(roles.offsets) if roles.clock.survey.is_zoned else None
        coords = time_coords(roles, lazy(roles.times), offsets)
    for place in sorted(labels, key=lambda place: place not in naming):
        coords[_unused(titles[place], coords)] = Field(lazy(partial(roles.label, place)))
    if roles.clock and naming:
        coords[_unused(roles.clock.name, coords)] = Field(lazy(roles.times))
    dtype = value_dtype(roles.request, {table.columns[place].dtype for place in features})
    values = View(
        (table.n_rows, len(features)), dtype, lambda box: roles.values(box[0], features[box[1]], dtype)
    )
    stored = Field(values, chunks=table.chunks, held_bytes=table.held_bytes)
    roles.describe(labels, features)
    if roles.is_reversed or {"1", "-1", "feature"} & {*roles.request.sample_dims}:
        roles.status.unsettled, roles.status.modified = 0, None
    kinds = [(table.columns[place].units, table.columns[place].dtype) for place in features]
    return matrix_source(roles, stored, coords, table.names(features), kinds)


def matrix_source(
    roles: Roles,
    stored: Field,
    coords: dict[str, Field],
    features: np.ndarray | None,
    kinds: Sequence[tuple[str, np.dtype[Any]]],
) -> ArraySource:
    """The first of `coords` names the rows. `kinds` are each feature's units and type."""
    request = roles.request
    dim, titles = next(iter(coords), "sample"), {*coords, *(column.name for column in roles.table.columns)}
    stored.dims = dim, "feature"
    stored.coords = {name: replace(each, dims=(dim,)) for name, each in coords.items()}
    if features is not None:
        stored.coords["feature"] = Field(features, ("feature",))
    if any(units for units, _ in kinds):
        stored.coords["units"] = Field(np.array([units for units, _ in kinds], object), ("feature",))
    asked = [
        dim if name in titles and not name.lstrip("-").isdecimal() else name for name in request.sample_dims
    ]
    source = ArraySource(stored, roles.table.label, asked, threads=1)
    source.status, source.variable = replace(roles.status, members={}), roles.variable
    if request.is_verbatim and features is not None:
        packings = {str(name): Packing(dtype) for name, (_, dtype) in zip(features, kinds, strict=True)}
        source.layout = replace(source.layout, packings=packings, is_verbatim=True)
    return source
