"""From a table's files to a source. A long table is one table, however it is cut into files."""

from __future__ import annotations

import math
import posixpath
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from ormf.errors import OrmfError
from ormf.pipeline.sources import files
from ormf.pipeline.sources.base import Part, Request, Source
from ormf.pipeline.sources.files import AmbiguousDatesError, File, UnlikeError, UnreadableError
from ormf.pipeline.sources.joined import JoinedSource, Known, set_aside
from ormf.pipeline.sources.parts import partitions
from ormf.pipeline.sources.tables import keys, names
from ormf.pipeline.sources.tables.long import check_long, long_source
from ormf.pipeline.sources.tables.roles import Roles
from ormf.pipeline.sources.tables.table import Table
from ormf.pipeline.sources.tables.wide import wide_source

OpenTable = Callable[[File, Request, ExitStack], Table]


def table_source(table: Table, request: Request, resources: ExitStack) -> Source:
    """Of a table that is all of the input."""
    roles = Roles(table, request)
    if not request.conventions.keys and keys.candidates(roles):
        sample = keys.Sample(roles)
        sample.add(roles)
        sample.settle(request.conventions)
    return long_source([roles], resources) if request.conventions.keys else wide_source(roles)


class TableFolder:
    """A wide table's files are joined one by one. Those of a long table that overlap in time are read as one."""

    def __init__(self, named: Mapping[str, File], opener: OpenTable, request: Request, known: Known) -> None:
        self._files, self._open_table, self._request, self._known = named, opener, request, known
        self._names = {file.path: name for name, file in named.items()}
        self._is_searching, self._has_asked_around = False, False
        self._alerts, self._asking = list[str](), threading.RLock()

    def source(self) -> JoinedSource:
        if not self._request.conventions.keys and all(part.members is None for part in self._known.parts):
            self._find_keys()
        if not self._request.conventions.keys:
            return JoinedSource(self._files, self._open_wide, self._known, False, self._request)
        groups = self._groups()
        stamped = {name: files.as_one([self._files[each] for each in groups[name]]) for name in groups}

        def open_group(file: File, known: Part | None) -> Source:
            with ExitStack() as resources, files.failing(file, bool(known)):
                source = long_source(self._each(list(groups[file.path]), bool(known)), resources)
                source.status.members, source.memo = groups[file.path], None
                source.resources = resources.pop_all()
            return source

        named = {name: replace(file, path=name) for name, file in stamped.items()}
        joined = JoinedSource(named, open_group, self._known, False, self._request)
        joined.alerts += tuple(self._alerts)
        return joined

    @contextmanager
    def _roles(self, name: str, is_known: bool = False, known: Part | None = None) -> Iterator[Roles]:
        file = self._files[name]
        with ExitStack() as resources:
            with files.failing(file, is_known):
                table = self._open_table(file, replace(self._request, known=known), resources)
                for key, value in partitions(name).items():
                    table.add_constant(key, value)
                if keys.FILE in self._request.conventions.keys or self._is_searching:
                    table.add_constant(keys.FILE, posixpath.splitext(name)[0])
                roles = self._with_date_order(name, table)
            yield roles

    def _with_date_order(self, name: str, table: Table) -> Roles:
        """Dates that do not show their order take that of any other file."""
        conventions, before = self._request.conventions, replace(table.status)
        try:
            return Roles(table, self._request)
        except AmbiguousDatesError:
            table.status = before
            with self._asking:
                others = [] if self._has_asked_around else [other for other in self._files if other != name]
                self._has_asked_around = True
                for other in others:
                    if not conventions.date_order:
                        with suppress(OrmfError), self._roles(other):
                            pass
            return Roles(table, self._request)

    def _each(self, group: Sequence[str], is_known: bool) -> Iterator[Roles]:
        for name in group:
            with self._roles(name, is_known) as roles:
                yield roles

    def _open_wide(self, file: File, known: Part | None) -> Source:
        with ExitStack() as resources:
            roles = resources.enter_context(self._roles(self._names[file.path], bool(known), known))
            with files.failing(file, bool(known)):
                source = wide_source(roles)
            source.resources = resources.pop_all()
        return source

    def _find_keys(self) -> None:
        """Files that are each a wide table stay rows of one, unless a column is named like a sensor."""
        sample, self._is_searching = None, True
        for name in self._files:
            with suppress(UnreadableError), self._roles(name) as roles, files.opening(roles.table.label):
                if sample is None:
                    if not (found := keys.candidates(roles)):
                        break
                    sample, alone = keys.Sample(roles), replace(self._request.conventions)
                    sample.add(roles)
                    sample.settle(alone)
                    is_narrow = len(roles.features) <= (keys.FEW_VALUES if partitions(name) else 1)
                    if not (alone.keys or is_narrow or names.SENSOR.fullmatch(found[0])):
                        sample = None
                        break
                else:
                    sample.add(roles)
        self._is_searching = False
        if sample:
            sample.settle(self._request.conventions)

    def _span(self, name: str) -> list[Any]:
        """The file's stamp, and its first and last time if it has any."""
        conventions, ends = self._request.conventions, list[Any]()
        with self._roles(name) as roles, files.opening(roles.table.label):
            check_long(roles)
            for times in (times for _, _, times in keys.blocks(roles) if len(times)):
                own = times[[times.argmin(), times.argmax()]]
                ends += keys.on_grid(own, conventions.step, conventions.shift).tolist()
        return [self._files[name].stamp, *([min(ends), max(ends)] if ends else [])]

    def _groups(self) -> dict[str, dict[str, Any]]:
        """By the name of their part, which they keep from run to run. Unchanged files are not opened."""
        parts = [part for part in self._known.parts if part.members]
        earlier = {name: (part.name, span) for part in parts for name, span in (part.members or {}).items()}
        spans, errors = {}, []
        for name, file in self._files.items():
            is_same = name in earlier and earlier[name][1][0] == file.stamp and (file.modified_ns or file.tag)
            try:
                spans[name] = earlier[name][1] if is_same else self._span(name)
            except (UnreadableError, UnlikeError) as error:
                errors.append(error)
        if not spans or (not self._known.parts and any(isinstance(each, UnlikeError) for each in errors)):
            raise min(errors, key=lambda each: not isinstance(each, UnlikeError))
        self._alerts = list(map(set_aside, errors))
        chains, end = [[name] for name in spans if len(spans[name]) == 1], -math.inf
        for name in sorted((name for name in spans if len(spans[name]) > 1), key=lambda name: spans[name][1]):
            if spans[name][1] > end:
                chains.append([])
            chains[-1].append(name)
            end = max(end, spans[name][2])
        groups: dict[str, dict[str, Any]] = {}
        for chain in (sorted(chain, key=files.natural_order) for chain in chains):
            titles = [*(earlier[name][0] for name in chain if name in earlier), *chain]
            free = (each for each in titles if each not in groups and (each in chain or each not in spans))
            groups[next(free)] = {name: spans[name] for name in chain}
        return groups
