"""Job files: a job, its paths, its options and when to run it, in TOML."""

from __future__ import annotations

import os
import re
import tomllib
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import pandas as pd
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from pydantic import TypeAdapter, ValidationError
from tzlocal import get_localzone_name

from ormf.errors import OrmfError
from ormf.pipeline.budget import memory_budget
from ormf.pipeline.catalog import JOBS, Entry
from ormf.pipeline.options import StoreOptions
from ormf.pipeline.sources.files import redact


@dataclass(frozen=True)
class ScheduledJob:
    name: str
    entry: Entry
    parameters: dict[str, Any]
    schedule: CronSchedule | IntervalSchedule


def _interval(every: object) -> timedelta:
    try:
        interval = (
            pd.Timedelta(every.lower())
            if isinstance(every, str) and re.search("[a-z]", every, re.I)
            else None
        )
    except ValueError:
        interval = None
    if interval is None or not interval >= timedelta(seconds=1):
        raise OrmfError(f'every = {every!r} is not a length of time; write it like "30s", "15min" or "2h"')
    return timedelta(seconds=interval.total_seconds())


def _schedule(values: dict[str, Any]) -> CronSchedule | IntervalSchedule:
    cron, every = values.pop("cron", None), values.pop("every", None)
    timezone = values.pop("timezone", None) or get_localzone_name()
    if (cron is None) == (every is None):
        raise OrmfError('give one of cron = "0 2 * * *" and every = "15min"')
    if cron is not None:
        return CronSchedule(cron=cron, timezone=timezone)
    return IntervalSchedule(interval=_interval(every), timezone=timezone)


def _path(name: str, value: object, folder: Path) -> str:
    if not isinstance(value, str) or not value:
        raise OrmfError(f'{name} is missing; add a line such as {name} = "data/{name}.zarr"')
    if "://" not in value:
        return os.path.normpath(folder / Path(value).expanduser())
    if redact(value) != value:
        raise OrmfError(
            f"the URL of {name} holds credentials, which Prefect would store; put them in the environment"
        )
    return value


def _parse(values: dict[str, Any], file: Path) -> ScheduledJob:
    job = str(values.pop("job", "")).lower().strip().replace("_", " ").replace("-", " ")
    if job not in JOBS:
        raise OrmfError(f"job must be one of {', '.join(JOBS)}")
    entry, name, schedule = JOBS[job], str(values.pop("name", file.stem)), _schedule(values)
    needed = [key for key in entry.paths if key in values or key not in entry.optional]
    paths = {key: _path(key, values.pop(key, None), file.parent) for key in needed}
    if values.get("overwrite"):
        raise OrmfError("overwrite would discard the result at every run; remove it")
    if issubclass(entry.options, StoreOptions) or "period" in values:
        values.setdefault("live", True)
    options = entry.options.parse(values)
    values |= {name: list(getattr(options, name)) for name in options.repeatable() if name in values}
    TypeAdapter(entry.options).validate_python(values)
    memory_budget(values.get("memory"))
    return ScheduledJob(name, entry, paths | values, schedule)


def read_job_file(path: str | os.PathLike[str]) -> ScheduledJob:
    """Paths in the file are relative to its folder."""
    file = Path(path).expanduser().resolve()
    try:
        given = tomllib.loads(file.read_text("utf-8-sig"))
        values = {key.lower().replace("-", "_"): value for key, value in given.items()}
        if len(values) < len(given):
            raise OrmfError("a key is given twice, in different spellings; keep one")
        return _parse(values, file)
    except OSError as error:
        problem = f"{error.strerror}; check the path"
    except UnicodeDecodeError:
        problem = "it is not UTF-8 text; save it as UTF-8"
    except tomllib.TOMLDecodeError as error:
        problem = f'{error}; write key = "value" on each line, with plain quotes'
    except ValidationError as error:
        first = error.errors()[0]
        problem = ": ".join([*map(str, first["loc"][:1]), first["msg"].removeprefix("Value error, ")])
    except OrmfError as error:
        problem = str(error)
    raise OrmfError(f"Cannot use the job file {path}: {problem}")
