"""The jobs that write a result store, as Python functions. Their options are those of `options`."""

from __future__ import annotations

import os
import re
from contextlib import ExitStack
from dataclasses import asdict, fields
from typing import Any

from ormf.errors import OrmfError
from ormf.pipeline.catalog import JOBS, job_type
from ormf.pipeline.engine.run import Run
from ormf.pipeline.events import Outcome
from ormf.pipeline.options import StoreOptions
from ormf.pipeline.store.places import Place, place_of
from ormf.pipeline.store.record import require_record

Location = str | os.PathLike[str]
_TABLE = re.compile(r"\.(csv|tsv|txt|parquet|xlsx|npy)(\.(gz|bz2|xz|zst|zip))?$", re.IGNORECASE)


def open_run(job: str, *paths: Any, **options: Any) -> Run:
    """`factorize`, `separate` or `apply`, locked and planned, for a caller who advances and closes it."""
    if job == "apply":
        return _open_apply(*paths, options=options)
    learner = job_type(str(JOBS[job].kind))
    input, output = paths
    return Run(learner, input, output, learner.options_type.parse(options))


def _model_place(
    model: Any, input: Any, output: Location, given: StoreOptions, stack: ExitStack
) -> tuple[Place, list[str]]:
    """Return the store that holds the model, and notes for the user. Jobs are slow to import, so they wait."""
    if hasattr(model, "get_params"):
        from ormf.pipeline.estimators import as_store

        return stack.enter_context(as_store(model)), []
    if isinstance(model, str | os.PathLike) and not _TABLE.search(os.fspath(model)):
        return place_of(model), []
    from ormf.pipeline.jobs.given import model_of

    return model_of(model, input, output, given, stack)


def _open_apply(model: Any, input: Any, output: Location, *, options: dict[str, Any]) -> Run:
    given = StoreOptions.parse(options)
    with ExitStack() as stack:
        place, notes = _model_place(model, input, output, given, stack)
        run = _run_under(place, input, output, given)
        run.keep_until_closed(stack.pop_all(), notes)
    return run


def _run_under(place: Place, input: Any, output: Location, given: StoreOptions) -> Run:
    record = require_record(place)
    if (learner := job_type(record.kind)) is None:
        raise OrmfError(
            f"{place.label} holds a dictionary of {record.kind} patterns; use the command that made it."
        )
    names = {each.name for each in fields(learner.options_type)}
    learned_with = {name: value for name, value in record.settings.items() if name in names}
    return Run(learner, input, output, learner.options_type(**asdict(given), **learned_with), model=place)


def factorize(input: Any, output: Location, **options: Any) -> Outcome:
    """Split any array into a low-rank part and outliers, or take in what is new since the last run.

    `input` is a path, a glob, a URL, or a NumPy, dask, xarray, pandas or SciPy object.
    """
    return open_run("factorize", input, output, **options).finish()


def separate(input: Any, output: Location, **options: Any) -> Outcome:
    """Split a video into its background and what moves, or take in what is new since the last run."""
    return open_run("separate", input, output, **options).finish()


def apply(model: Any, input: Any, output: Location, **options: Any) -> Outcome:
    """Encode `input` under a dictionary that stays as it is.

    `model` is the path of a result, which is only read; a fitted estimator; or your own atoms, as the path of a
    table, a DataFrame or an array.
    """
    return open_run("apply", model, input, output, **options).finish()
