"""What tables share: which columns are labels, and how they become coordinates."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import pandas as pd

from ormf.errors import OrmfError
from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.base import Request
from ormf.pipeline.sources.boxes import Box
from ormf.pipeline.sources.fields import Field, refuse_var
from ormf.pipeline.sources.long_tables import widen
from ormf.pipeline.sources.views import View

_UNIT = r"([ _]?[(\[].*|[ _](s|ms|us|ns|sec|seconds|min|h|utc))?"
_TIME = re.compile(rf"(date|time|date[ _]?time|time[ _]?stamp){_UNIT}", re.IGNORECASE)
_LABEL = re.compile(r"label|class|id|.+[ _]id|index|__index_level_\d+__|unnamed: 0", re.IGNORECASE)
# These name a label before the first feature, and could be a measurement after it. T is a temperature.
_LEADING_LABEL = re.compile(
    rf"|(?-i:t){_UNIT}|sample|frame|name|row|step|epoch|year|month|day|hour|minute|#|no\.", re.IGNORECASE
)
_UNNAMED = re.compile(r"|__index_level_\d+__|unnamed: 0", re.IGNORECASE)


def is_time_name(name: str) -> bool:
    return bool(_TIME.fullmatch(name) or re.fullmatch(f"t{_UNIT}", name))


def is_label_name(name: str, leading: bool) -> bool:
    """Whether a column of numbers says when or which, rather than how much."""
    return bool(
        (leading and _LEADING_LABEL.fullmatch(name)) or _TIME.fullmatch(name) or _LABEL.fullmatch(name)
    )


def label_values(column: Any) -> np.ndarray:
    """A pandas column as NumPy numbers, text, or times in UTC."""
    values = pd.Index(column)
    if isinstance(values, pd.PeriodIndex):
        values = values.to_timestamp()
    if values.inferred_type in ("date", "datetime", "datetime64"):
        return pd.to_datetime(values, utc=True).tz_localize(None).as_unit("ns").to_numpy()
    if values.dtype.kind in "biufm" and not (values.hasnans and values.dtype.kind in "biu"):
        return np.asarray(values, getattr(values.dtype, "numpy_dtype", values.dtype))
    if values.dtype.kind in "biu":
        return values.to_numpy(np.float64, na_value=np.nan)
    return values.astype(object).fillna("").to_numpy()


def table_source(
    values: Field,
    columns: np.ndarray | None,
    labels: Sequence[tuple[str, Any]],
    label: str,
    request: Request,
    resources: ExitStack,
) -> ArraySource:
    """`labels` are the columns that are not features, as names and lazy arrays."""
    refuse_var(request.var, label)
    if not values.shape[1]:
        raise OrmfError(f"{label} has no column of numbers; give a table with one sample in each row")
    coords: dict[str, Any] = {}
    for name, array in labels:
        name = ("time" if array.dtype.kind == "M" else "sample") if _UNNAMED.fullmatch(name) else name
        name = name.replace("/", "_")  # zarr would take it for a path
        while name in coords or name == "feature":
            name += "_"
        coords[name] = array
    dim = _row_dim(coords)
    notes = [f"These columns are taken as labels, not as features: {', '.join(coords)[:200]}"] * (
        len(coords) > 1
    )
    is_timed = dim in coords and (coords[dim].dtype.kind == "M" or is_time_name(dim))
    names = list(map(str, range(values.shape[1]) if columns is None else columns))
    if is_timed and (wide := widen(values, names, coords, dim, label, resources)):
        values, columns, coords, notes = wide.values, wide.sensors, {dim: wide.times}, wide.notes
    fields = {name: Field(array, (dim,)) for name, array in coords.items()}
    if columns is not None:
        fields["feature"] = Field(columns, ("feature",))
    values.dims, values.coords = (dim, "feature"), fields
    asked = [dim if name in coords else name for name in request.sample_dims]
    source = ArraySource(values, label, asked, threads=1)
    source.notes = tuple(notes)
    return source


def _row_dim(coords: Mapping[str, Any]) -> str:
    times = [name for name, array in coords.items() if array.dtype.kind == "M"]
    return next(iter([*times, *filter(is_time_name, coords), *coords, "sample"]))


def open_frame(frame: pd.DataFrame, label: str, request: Request) -> ArraySource:
    labels = []
    if not frame.index.equals(pd.RangeIndex(len(frame))) or frame.index.name is not None:
        levels = enumerate(frame.index.names)
        labels = [(str(name or ""), label_values(frame.index.get_level_values(n))) for n, name in levels]
    features: list[int] = []
    for position, (name, dtype) in enumerate(zip(frame.columns, frame.dtypes, strict=True)):
        if dtype.kind == "c":
            raise OrmfError(f"Column {name} holds complex numbers; ormf needs real numbers")
        numeric = dtype.kind in "biuf" or (
            dtype == object  # noqa: E721 - a NumPy dtype
            and pd.api.types.infer_dtype(frame.iloc[:, position])
            in ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")
        )
        if numeric and not is_label_name(str(name), leading=not features):
            features.append(position)
        else:
            labels.append((str(name), label_values(frame.iloc[:, position])))

    def read(box: Box) -> np.ndarray:
        part = frame.iloc[box[0]].iloc[:, features[box[1]]]
        return part.to_numpy(object if (part.dtypes == "object").any() else np.float64, na_value=np.nan)

    names = label_values(frame.columns[features].to_flat_index())
    values, resources = Field(View((len(frame), len(features)), np.float64, read)), ExitStack()
    source = table_source(values, names, labels, label, request, resources)
    source.resources = resources
    return source
