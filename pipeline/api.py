"""The jobs that write a result store, as Python functions. Their options are those of `options`."""

from __future__ import annotations

import os
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any

from ormf.errors import OrmfError
from ormf.pipeline.catalog import JOBS, job_type
from ormf.pipeline.engine.run import Run
from ormf.pipeline.events import Outcome
from ormf.pipeline.options import StoreOptions
from ormf.pipeline.store.places import Place, place_of
from ormf.pipeline.store.record import require_record

if TYPE_CHECKING:
    from ormf.estimator import ORMF

Location = str | os.PathLike[str]


def open_run(job: str, *paths: Any, **options: Any) -> Run:
    """`factorize`, `separate` or `apply`, locked and planned, for a caller who advances and closes it."""
    if job == "apply":
        return _open_apply(*paths, options=options)
    learner = job_type(str(JOBS[job].kind))
    input, output = paths
    return Run(learner, input, output, learner.options_type.parse(options))


def _open_apply(model: Location | Place, input: Any, output: Location, *, options: dict[str, Any]) -> Run:
    given, place = StoreOptions.parse(options), model if isinstance(model, Place) else place_of(model)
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


def apply(model: Location | ORMF, input: Any, output: Location, **options: Any) -> Outcome:
    """Encode `input` under the latest dictionary of the result at `model`, which is only read, or under
    that of a fitted estimator."""
    if isinstance(model, str | os.PathLike):
        return open_run("apply", model, input, output, **options).finish()
    from ormf.pipeline.estimators import as_store  # scikit-learn is slow to import

    with as_store(model) as place:
        return _open_apply(place, input, output, options=options).finish()
