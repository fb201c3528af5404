"""The columns of a table, as its format gives them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from ormf.errors import OrmfError
from ormf.pipeline.sources.base import Status

TEXT = np.dtype(object)
"""The type of every column that does not hold numbers."""
TEXT_TYPES = pa.string(), pa.large_string()
_FEWEST_HEAD_ROWS, _MOST_HEAD_ROWS = 32, 1024


class Column(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    is_label: bool = False
    """Whether the format says so, as of a pandas index."""
    units: str = ""


class Table(ABC):
    chunks: tuple[int, int] | None = None
    """The rows and the columns that are decoded together."""
    held_bytes = 0
    is_streamed = False
    """Whether it is being read through in blocks, so that what is decoded with one is worth keeping for the next."""
    sheet: str | None = None
    """The sheet that `--var` chose."""

    def __init__(self, label: str, columns: Sequence[Column], n_rows: int) -> None:
        self.label, self.columns, self.n_rows, self.status = label, list(columns), n_rows, Status()
        self.memo: dict[str, Any] = {}
        """JSON values that passes over it have found, and that hold while its file stays unchanged."""
        self._constants: dict[int, str] = {}
        self._heads: dict[int, Any] = {}

    @abstractmethod
    def numbers(self, rows: slice, places: Sequence[int], dtype: Any) -> np.ndarray:
        """A matrix of these columns, with NaN for each gap."""

    @abstractmethod
    def _cells(self, rows: slice, place: int) -> Any: ...

    def cells(self, rows: slice, place: int) -> Any:
        """Of one column, as an Arrow array."""
        if place in self._constants:
            return pa.repeat(self._constants[place], rows.stop - rows.start)
        if place in self._heads and rows.stop <= len(self._heads[place]):
            return self._heads[place][rows]
        cells = self._cells(rows, place)
        cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
        cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
        if rows == self.head:
            self._heads[place] = cells
        return cells

    def names(self, places: Sequence[int]) -> np.ndarray | None:
        """None without a header."""
        names = [self.columns[place].name for place in places]
        return np.array(names, object) if any(names) else None

    def title(self, place: int) -> str:
        return self.columns[place].name or f"column {place + 1}"

    def add_constant(self, name: str, value: str) -> None:
        """A column that is kept in the file's path, such as `sensor=a/`."""
        if all(column.name != name for column in self.columns):
            self._constants[len(self.columns)] = value
            self.columns.append(Column(name, TEXT, is_label=True))

    def is_constant(self, place: int) -> bool:
        return place in self._constants

    @property
    def head(self) -> slice:
        """The rows that show what a column holds."""
        cheap = max(self.chunks[0] if self.chunks else self.n_rows, _FEWEST_HEAD_ROWS)
        return slice(0, min(self.n_rows, cheap, _MOST_HEAD_ROWS))


def label_values(column: Any) -> np.ndarray:
    """A column of pandas or Arrow as NumPy numbers, text, or times in UTC."""
    if isinstance(column, pa.Array) and column.type in TEXT_TYPES:
        coded = column.fill_null("").dictionary_encode()  # so that equal cells are one object
        return np.asarray(coded.dictionary, object)[np.asarray(coded.indices)]
    values = pd.Index(column.to_pandas() if isinstance(column, pa.Array) else column)
    if isinstance(values, pd.PeriodIndex):
        values = values.to_timestamp()
    if values.inferred_type in ("date", "datetime", "datetime64"):
        return pd.to_datetime(values, utc=True).tz_localize(None).to_numpy()
    if values.dtype.kind in "biufm" and not (values.hasnans and values.dtype.kind in "biu"):
        return np.asarray(values, getattr(values.dtype, "numpy_dtype", values.dtype))
    if values.dtype.kind in "biu":
        return values.to_numpy(np.float64, na_value=np.nan)
    return values.to_numpy(object, na_value="")


class FrameTable(Table):
    """A pandas data frame, whose index comes first."""

    def __init__(self, frame: pd.DataFrame, label: str) -> None:
        self._frame, index = frame, frame.index
        is_numbered = index.equals(pd.RangeIndex(len(frame))) and index.name is None
        columns = [
            Column(str(name or ""), TEXT, is_label=True) for name in ([] if is_numbered else index.names)
        ]
        self._n_levels = len(columns)
        for place, (name, dtype) in enumerate(zip(frame.columns, frame.dtypes, strict=True)):
            if dtype.kind == "c":
                raise OrmfError(f"Column {name} holds complex numbers; ormf needs real numbers")
            is_numeric = dtype.kind in "biuf" or (
                dtype == TEXT
                and pd.api.types.infer_dtype(frame.iloc[:, place])
                in ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")
            )
            columns.append(Column(str(name), np.dtype(np.float64) if is_numeric else TEXT))
        super().__init__(label, columns, len(frame))

    def numbers(self, rows: slice, places: Sequence[int], dtype: Any) -> np.ndarray:
        part = self._frame.iloc[rows].iloc[:, np.subtract(places, self._n_levels)]
        return part.to_numpy(object if (part.dtypes == "object").any() else dtype, na_value=np.nan).astype(
            dtype, copy=False
        )

    def _cells(self, rows: slice, place: int) -> Any:
        is_level = place < self._n_levels
        part = (
            self._frame.index[rows].get_level_values(place)
            if is_level
            else self._frame.iloc[rows, place - self._n_levels]
        )
        if isinstance(part.dtype, pd.PeriodDtype | pd.IntervalDtype):
            part = label_values(part)
        try:
            cells = pa.array(part, from_pandas=True)
            if not pa.types.is_nested(cells.type):
                return cells
        except pa.ArrowException:  # objects of several types, or of one that Arrow lacks
            pass
        return pa.array(map(str, label_values(part)), pa.string())

    def names(self, places: Sequence[int]) -> np.ndarray:
        return label_values(self._frame.columns[np.subtract(places, self._n_levels)].to_flat_index())
