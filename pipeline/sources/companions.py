"""Variables that are kept in separate files, such as u_2024.nc and v_2024.nc."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ormf.errors import OrmfError
from ormf.pipeline.sources.base import Layout, Part, Request, Source
from ormf.pipeline.sources.files import File, UnlikeError, UnreadableError, as_one
from ormf.pipeline.sources.joined import JoinedSource, Known, set_aside
from ormf.pipeline.sources.matching import are_same_labels
from ormf.pipeline.sources.parts import time_span
from ormf.pipeline.sources.side_by_side import SideBySide
from ormf.pipeline.sources.times import in_seconds
from ormf.pipeline.sources.variables import NoSuchVariableError

Opener = Callable[[Request, File, Part | None], Source]
_UNLIKE = "; give each variable the same times, in files that begin together"


def join_companions(
    files: Mapping[str, File], open_file: Opener, request: Request, known: Known
) -> JoinedSource | None:
    """Files that begin at the same time are read side by side, as one part that is named after the first.

    None if no file has any of the variables.
    """
    variables = list(dict.fromkeys(str(request.var).split(",")))
    # The files of a known part are not opened again to pair them.
    width = len(variables)
    kept = [part.memo if width > 1 and part.memo else [part.name] * width for part in known.parts]
    kept = [names for names in kept if files.keys() >= set(names) and len(names) == width]
    others = files.keys() - {name for names in kept for name in names}
    new = {name: file for name, file in files.items() if name in others}
    found, notes, alerts = _paired(new, variables, open_file, request)
    if not (sets := {names[0]: names for names in kept + found}):
        if notes:
            raise OrmfError(f"No files hold {' and '.join(variables)} for the same times; check --var")
        return None
    order = {files[name].path: dict(zip(variables, names, strict=True)) for name, names in sets.items()}

    def open_set(first: File, part: Part | None) -> Source:
        names = order[first.path]
        with ExitStack() as resources:
            opened = (
                open_file(replace(request, var=each), files[name], part and replace(part, memo=None))
                for each, name in names.items()
            )
            source = _side_by_side(list(map(resources.enter_context, opened)), " and ".join(names.values()))
            source.memo, source.resources = list(names.values()), resources.pop_all()
        return source

    joined = JoinedSource(
        {name: as_one([files[each] for each in names]) for name, names in sets.items()},
        open_set if width > 1 else partial(open_file, request),
        known,
        are_clips=False,
        request=request,
    )
    joined.notes, joined.alerts = (*joined.notes, *notes[:1]), (*joined.alerts, *dict.fromkeys(alerts))
    return joined


def _paired(
    files: Mapping[str, File], variables: list[str], open_file: Opener, request: Request
) -> tuple[list[list[str]], list[str], list[str]]:
    """For each period, the file of each variable; notes on periods that lack one; and alerts on damaged files."""
    periods, spans = dict[Any, dict[str, str]](), list[tuple[float, float, str]]()
    sets, notes, alerts = [], [], []
    for name, variable in itertools.product(files, variables):
        try:
            with open_file(replace(request, var=variable), files[name], None) as source:
                first, last = time_span(source)
        except NoSuchVariableError:
            continue
        except UnreadableError as error:
            alerts.append(set_aside(error))
            continue
        # Files that tell no time go by the numbers in their names.
        period = tuple(re.findall(r"\d+", name.replace(variable, ""))) if first is None else first
        if (other := periods.setdefault(period, {}).setdefault(variable, name)) != name:
            raise OrmfError(f"{other} and {name} both hold {variable} from the same time; choose with a glob")
        spans += [] if first is None or last is None else [(first, last, name)]
    for period, found in periods.items():
        name, lacking = min(found.values()), [variable for variable in variables if variable not in found]
        if not lacking:
            sets.append([found[variable] for variable in variables])
        elif isinstance(period, float) and (longer := [each for a, b, each in spans if a < period <= b]):
            raise OrmfError(f"{name} begins in the middle of {longer[0]}{_UNLIKE}")
        else:
            notes.append(f"No file has {lacking[0]} for the times of {name}, which is left for a later run")
    return sets, notes, alerts


def _side_by_side(sources: list[Any], label: str) -> Source:
    grids: dict[str, Layout] = {}
    for source in sources:  # in two files, one name may stand for two grids
        layout = source.layout
        names = {
            dim: f"{dim}_{source.variable}"
            for dim in layout.features
            if _differs(dim, layout, grids.setdefault(dim, layout))
        }
        coords = {names.get(name, name): each.to_base_variable() for name, each in layout.coords.items()}
        for each in coords.values():
            each.dims = [names.get(dim, dim) for dim in each.dims]
        source.layout = replace(
            layout, features={names.get(d, d): n for d, n in layout.features.items()}, coords=coords
        )
    both = SideBySide({source.variable: source for source in sources}, label)
    both.variable, dim = ",".join(each.variable for each in sources), both.layout.sample_dim
    steps = both.layout.samples[dim]
    times = [each[dim] for source in sources if dim in (each := source.sample_coords(0, steps))]
    if not all(
        np.array_equal(in_seconds(each), in_seconds(times[0])) for each in times if each.dtype.kind in "iufM"
    ):
        raise UnlikeError(f"The {dim} of {label} differs{_UNLIKE}")
    if any(source.layout.n_samples > both.layout.n_samples for source in sources):
        both.notes += (f"{label} differ in length; samples that only one has are left for a later run",)
    return both


def _differs(dim: str, this: Layout, other: Layout) -> bool:
    labels = [each.coords[dim].values for each in (this, other) if dim in each.coords]
    return this.features[dim] != other.features[dim] or not all(
        are_same_labels(each, labels[0]) for each in labels
    )
