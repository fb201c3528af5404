"""Models for `apply` that are no result store: a table of the user's own atoms, or a learner in memory."""

from __future__ import annotations

import os
import re
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, fields, replace
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import xarray as xr

from ormf.errors import OrmfError
from ormf.learner.encoding import Encoder
from ormf.learner.given import learner_of
from ormf.learner.online import Learner
from ormf.learner.scoring import ScoreCalibration
from ormf.learner.sizes import minibatch_size, pilot_rows
from ormf.learner.stream import Progress
from ormf.pipeline.changes.continuity import stored_features
from ormf.pipeline.engine.job import Learned
from ormf.pipeline.engine.run import run_job
from ormf.pipeline.engine.scores import runs_along_time
from ormf.pipeline.jobs.matrix import MatrixJob
from ormf.pipeline.options import FactorizeOptions, StoreOptions
from ormf.pipeline.sources import Layout, Source, open_source
from ormf.pipeline.sources.base import Conventions
from ormf.pipeline.sources.matching import are_same_labels, as_names, feature_names, listed
from ormf.pipeline.store.commit import Commit
from ormf.pipeline.store.places import Place, place_of
from ormf.pipeline.store.record import Record, read_record
from ormf.pipeline.store.states import StateFolder
from ormf.settings import LearnerSettings


def frozen_job(commit: Commit) -> MatrixJob:
    """Load the learner and the encoder of a result's latest dictionary."""
    record, names = commit.record, {each.name for each in fields(FactorizeOptions)}
    settings = {name: value for name, value in record.settings.items() if name in names}
    with open_source(np.broadcast_to(np.float32(0), (max(record.rank, 2), record.n_features))) as blank:
        job = MatrixJob(blank, FactorizeOptions(**settings))
        job.plan = record.plan
        job.load(StateFolder(commit.place, str(record.position.frozen_state)))
    return job


@contextmanager
def as_store(
    learner: Learner, encoder: Encoder, shape: tuple[int, ...], names: Any, label: str
) -> Iterator[Place]:
    """Make a temporary result with this dictionary, for features of this `shape`, which may have `names`."""

    class Adopting(MatrixJob):
        def learn(self, start: int, stop: int) -> Generator[Learned]:
            self.progress = Progress(learner, encoder, encoder.calibration)
            yield Learned(stop, True)

        def alerts(self, place: Place, record: Record) -> None:
            """These samples are no history."""

    mean = np.broadcast_to(
        (encoder.model.mean @ encoder.model.atoms).reshape(shape), (max(encoder.rank, 2), *shape)
    )
    samples = mean if names is None else xr.DataArray(mean, {"feature": list(names)}, ("sample", "feature"))
    with TemporaryDirectory() as folder:
        run_job(Adopting, samples, f"{folder}/model", FactorizeOptions(**asdict(learner.settings)))
        place = place_of(f"{folder}/model")
        place.label = label  # a later run must name the same model
        yield place


def _is_label(name: str, values: np.ndarray, is_first: bool, layout: Layout) -> bool:
    """Tell whether a column of numbers places the features, as wavelengths do, and so is no atom."""
    steps = np.diff(values)
    is_axis = is_first and len(steps) > 2 and steps[0] != 0 and np.allclose(steps, steps[0], 1e-2, 0)
    is_alike = any(are_same_labels(values, each.values) for each in layout.coords.values())
    return bool(is_axis or is_alike or name in layout.features or name in layout.coords)


def read_atoms(table: Source, layout: Layout, label: str) -> tuple[np.ndarray, list[str] | None]:
    """Return a table's atoms as (rank, the features of `layout`), with NaN for a feature that it lacks; and their
    names, if it has any. They may be in its rows or in its columns."""
    values = table.read(0, table.layout.n_samples).astype(np.float64)
    columns = feature_names(table.layout) or [""] * values.shape[1]
    is_atom = np.array([bool(re.fullmatch(r"atom_\d+", name)) for name in columns])
    is_exported = is_atom.any()
    if not is_exported:
        is_atom = ~np.array([_is_label(name, values[:, k], k == 0, layout) for k, name in enumerate(columns)])
    coords = [each.values for each in table.sample_coords(0, len(values)).values() if each.ndim == 1]
    rows = list(filter(None, map(as_names, [*coords, *values.T[~is_atom]])))
    titles = [name for name, is_kept in zip(columns, is_atom, strict=True) if is_kept]
    in_columns, in_rows = values.T[is_atom], values
    # Each way to read it: the atoms, the names of their features, and their own names.
    ways = [(in_columns, names, titles) for names in rows or [[]]]
    ways += [] if is_exported else [(in_rows, columns, rows[0] if rows else [])]
    if wanted := feature_names(layout):
        atoms, names, titles = max(ways, key=lambda way: len({*way[1]} & {*wanted}))
        if 2 * len({*names} & {*wanted}) >= max(min(len(names), len(wanted)), 1):
            places = {name: place for place, name in enumerate(names)}
            padded = np.pad(atoms, ((0, 0), (0, 1)), constant_values=np.nan)
            return padded[:, [places.get(name, -1) for name in wanted]], titles if any(titles) else None
    for atoms, names, titles in ways:
        if atoms.shape[1] == layout.n_features and len(atoms):
            if wanted and not all(each.isdecimal() for each in wanted) and any(map(_is_word, names)):
                raise OrmfError(
                    f"The features of {label} ({listed(names, 3)}) are not those of the input ({listed(wanted, 3)}); "
                    "name them alike, or leave the names out of the table."
                )
            return atoms, titles if any(titles) else None
    raise OrmfError(
        f"{label} has {len(values):,} rows of {len(titles):,} numbers, and the input has {layout.n_features:,} "
        "features; give a row or a column for each feature, or name the features alike in both."
    )


def _is_word(name: str) -> bool:
    return bool(name) and not name.isdecimal()


def _fitted(atoms: np.ndarray, source: Source) -> tuple[Learner, Encoder]:
    n_samples, n_features = source.layout.n_samples, source.layout.n_features
    count = minibatch_size(LearnerSettings(), n_features, source.nonzeros)
    rows = pilot_rows(n_samples, min(count, 2048), 0, source.chunk_samples)
    pilot = (source.read_sparse_rows if source.nonzeros else source.read_rows)(rows)
    learner = learner_of(atoms, pilot)
    if not (learner.model.known & learner.model.atoms.any(axis=0)).any():
        raise OrmfError("The input has no values where the atoms have any; check the table, and --var.")
    some = pilot[:: 1 + len(rows) // max(learner.encoder.calibration_size, 1)]
    return learner, learner.encoder.calibrated(some, runs_along_time(source), ScoreCalibration(), 1.0)


def model_of(
    table: Any, input: Any, output: Any, options: StoreOptions, stack: ExitStack
) -> tuple[Place, list[str]]:
    """Return a temporary result with the table's atoms, which lasts until `stack` closes, and notes for the user.

    The first run finds the noise in its input. Later runs keep that, for as long as the table stays the same."""
    record = None if options.overwrite else read_record(place := place_of(output))
    earlier = Commit(place, record) if record and record.position.versions else None
    with ExitStack() as opened:
        source = open_source(
            input,
            var=options.var or (record.input.variable if record else None),
            sample_dims=options.sample_dim or (record.input.sample_dim if record else ()),
            known_features=stored_features(earlier) if earlier else (),
            conventions=Conventions(options.date_order),
        )
        layout = (source if isinstance(input, Source) else opened.enter_context(source)).layout
        given = opened.enter_context(open_source(table))
        label = (
            given.identity.removesuffix(f"#{given.variable}")
            if isinstance(table, str | os.PathLike)
            else "the atoms"
        )
        atoms, titles = read_atoms(given, layout, label)
        job = frozen_job(earlier) if earlier and record and record.settings.get("model") == label else None
        if job and _has_atoms(job.encoder, atoms):
            learner, encoder = replace(job.learner, model=job.encoder.model), job.encoder
        elif layout.n_samples:
            learner, encoder = _fitted(atoms, source)
        else:
            raise OrmfError(
                "The input has no samples, from which to find its noise; check the path and --var."
            )
    notes = (
        [f"In their order, the atoms are {listed(titles, 64)}"] if titles and titles[0] != "atom_0" else []
    )
    if lacking := np.count_nonzero(np.isnan(atoms).any(axis=0)):
        notes.append(f"{lacking:,} feature(s) that the atoms lack are left out")
    shape, names = tuple(layout.features.values()), feature_names(layout)
    return stack.enter_context(as_store(learner, encoder, shape, names, label)), notes


def _has_atoms(encoder: Encoder, atoms: np.ndarray) -> bool:
    old, new = encoder.model.atoms, np.where(np.isfinite(atoms).all(axis=0), atoms, 0)
    return old.shape == new.shape and bool(np.allclose(old, new, 1e-9, 0))
