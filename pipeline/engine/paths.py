"""Refusing an output that is also the job's input or its model."""

from __future__ import annotations

import io
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd
from zarr.storage import FsspecStore, LocalStore

from ormf.errors import OrmfError
from ormf.pipeline.sources import Source
from ormf.pipeline.store.places import Place


def _is_inside(inner: str, outer: str) -> bool:
    inner, outer = (each if "://" in each else Path(each).resolve().as_posix() for each in (inner, outer))
    return f"{inner.rstrip('/')}/".startswith(f"{outer.rstrip('/')}/")


def _stores_behind(lazy: Any) -> list[str]:
    """The zarr stores that an object reads. A pickler visits all that it holds, and nothing is written."""
    found = []

    class Visitor(cloudpickle.Pickler):
        def persistent_id(self, each: Any) -> int | None:
            if isinstance(each, LocalStore):
                found.append(str(each.root))
            elif isinstance(each, FsspecStore):
                found.append(each.fs.unstrip_protocol(each.path).removeprefix("file://"))
            return 0 if isinstance(each, np.ndarray | pd.DataFrame | LocalStore | FsspecStore) else None

    with suppress(Exception):  # what cannot be pickled, such as an open HDF5 file, is no zarr store
        Visitor(io.BytesIO()).dump(lazy)
    return found


def check_apart(input: Any, source: Source, output: Place, model: Place | None) -> None:
    label, origin = output.label, source.identity.removesuffix(f"#{source.variable}")
    is_read = any(_is_inside(each, label) for each in ([origin] if origin else _stores_behind(input)))
    if is_read or (origin and _is_inside(label, origin) and not source.parts):
        raise OrmfError(f"The output {label} overlaps the input; choose a path beside it.")
    if model and (_is_inside(label, model.label) or _is_inside(model.label, label)):
        raise OrmfError(f"The output {label} overlaps the model; choose a path beside it.")
