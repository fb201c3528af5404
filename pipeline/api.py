"""The jobs that write a result store, as Python functions. Their options are those of `options`."""

from __future__ import annotations

import os
import pkgutil
from dataclasses import asdict, fields
from typing import Any

from ormf.errors import OrmfError
from ormf.pipeline.engine.job import Job
from ormf.pipeline.engine.run import run_job
from ormf.pipeline.events import Outcome
from ormf.pipeline.options import StoreOptions
from ormf.pipeline.store.places import place_of
from ormf.pipeline.store.record import require_record

Location = str | os.PathLike[str]

_JOBS = {"matrix": "ormf.pipeline.jobs.matrix:MatrixJob", "video": "ormf.pipeline.jobs.video:VideoJob"}


def _job(kind: str) -> type[Job[Any]]:
    job_type: type[Job[Any]] = pkgutil.resolve_name(_JOBS[kind])
    return job_type


def factorize(input: Any, output: Location, **options: Any) -> Outcome:
    """Split any array into a low-rank part and outliers, or take in what is new since the last run.

    `input` is a path, a glob, a URL, or a NumPy, dask, xarray, pandas or SciPy object.
    """
    job_type = _job("matrix")
    return run_job(job_type, input, output, job_type.options_type.parse(options))


def separate(input: Any, output: Location, **options: Any) -> Outcome:
    """Split a video into its background and what moves, or take in what is new since the last run."""
    job_type = _job("video")
    return run_job(job_type, input, output, job_type.options_type.parse(options))


def apply(model: Location, input: Any, output: Location, **options: Any) -> Outcome:
    """Encode `input` under the latest dictionary of the result at `model`, which is only read."""
    given, place = StoreOptions.parse(options), place_of(model)
    record = require_record(place)
    if record.kind not in _JOBS:
        raise OrmfError(
            f"{place.label} holds a dictionary of {record.kind} patterns; use the command that made it."
        )
    job_type = _job(record.kind)
    names = {each.name for each in fields(job_type.options_type)}
    learned_with = {name: value for name, value in record.settings.items() if name in names}
    merged = job_type.options_type(**asdict(given), **learned_with)
    return run_job(job_type, input, output, merged, model=place)
