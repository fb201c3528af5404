"""How stored numbers stand for values, by the CF conventions: their type, their scale and their marks of a gap.

xarray neither applies a valid range nor, through its public API, decodes an array of ours lazily.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

UNWRITTEN = "_unwritten"
"""An attribute that an adapter adds for a mark of a gap which the format has and the file does not declare."""
_GAP_ATTRS = ("_FillValue", "missing_value", UNWRITTEN)
_RANGE_ATTRS = ("valid_range", "valid_min", "valid_max")
PACKING_ATTRS = (*_GAP_ATTRS, *_RANGE_ATTRS, "scale_factor", "add_offset", "_Unsigned")


@dataclass(frozen=True)
class Packing:
    stored: np.dtype[Any]
    is_unsigned: bool = False
    """Whether signed integers are stored in place of unsigned ones."""
    scale: float = 1.0
    offset: float = 0.0
    gaps: tuple[Any, ...] = ()
    low: Any = -math.inf
    high: Any = math.inf
    """Numbers beyond these are gaps too. Like `gaps`, they are not scaled."""
    attrs: dict[str, Any] = field(default_factory=dict, compare=False)
    """The attributes that say all this, in their own types."""

    @classmethod
    def of(cls, dtype: np.dtype[Any], attrs: Mapping[str, Any]) -> Packing:
        """Files often declare these numbers in another type than that of their values."""
        said = {name: attrs[name] for name in PACKING_ATTRS if name in attrs}
        scale, offset = (
            float([*_numbers(said.get(name)), neutral][0])
            for name, neutral in (("scale_factor", 1), ("add_offset", 0))
        )
        limits = _numbers(said.get("valid_range"))
        if len(limits) != 2:
            limits = [[*_numbers(said.get(name)), None][0] for name in _RANGE_ATTRS[1:]]
        is_unsigned = "true" in str(said.get("_Unsigned")).lower() or (dtype == "i1" and limits[1] == 255)
        packing = cls(dtype.newbyteorder("="), dtype.kind == "i" and is_unsigned, scale, offset, attrs=said)
        gaps = [packing._mark(each) for name in _GAP_ATTRS for each in _numbers(said.get(name))]
        return replace(packing._limited(*limits), gaps=tuple(each for each in gaps if each is not None))

    def _mark(self, declared: Any) -> Any:
        with np.errstate(over="ignore", invalid="ignore"):
            cast = declared.astype(self.dtype)
        wraps = self.is_unsigned and declared.dtype.kind in "iu"
        fits = self.dtype.kind == "f" or cast == declared or wraps
        return cast if fits and not np.isnan(declared) else None

    def _limited(self, low: Any, high: Any) -> Packing:
        has_floats = any(each is not None and each.dtype.kind == "f" for each in (low, high))
        # Floats that limit scaled integers are in the units of the values, as in NCEP's files.
        are_values = has_floats and self.is_scaled and self.dtype.kind != "f"
        low, high = (
            end if each is None or np.isnan(each) else self._limit(each, are_values)
            for each, end in ((low, -math.inf), (high, math.inf))
        )
        if are_values and self.scale < 0:
            low, high = (-each if math.isinf(each) else each for each in (high, low))
        least, most = self._extremes
        low, high = -math.inf if low <= least else low, math.inf if high >= most else high
        return replace(self, low=low, high=high) if low < high else self

    def _limit(self, declared: Any, is_value: bool) -> Any:
        if is_value:
            return float(np.round((float(declared) - self.offset) / self.scale))
        is_cast = self.dtype.kind == "f" or (self.is_unsigned and declared < 0)
        with np.errstate(over="ignore"):
            return (declared.astype(self.dtype) if is_cast else declared).item()

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """Of the numbers before they are scaled."""
        return np.dtype(f"u{self.stored.itemsize}") if self.is_unsigned else self.stored

    @property
    def _extremes(self) -> tuple[Any, Any]:
        if self.dtype.kind in "iu":
            return np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
        return (0, 1) if self.dtype.kind == "b" else (-math.inf, math.inf)

    @property
    def is_scaled(self) -> bool:
        return (self.scale, self.offset) != (1, 0)

    @property
    def is_limited(self) -> bool:
        return (self.low, self.high) != (-math.inf, math.inf)

    @property
    def is_plain(self) -> bool:
        """Whether the numbers are the values, and none of them marks a gap."""
        return not (self.is_scaled or self.gaps or self.is_limited)

    def unpack(self, numbers: Any, target: np.ndarray) -> None:
        """Into `target`, with NaN for gaps and masked values, and infinity for what is too large for it."""
        is_gap, numbers = np.ma.getmask(numbers), np.asarray(np.ma.getdata(numbers))
        numbers = numbers.astype(self.dtype) if self.is_unsigned else numbers
        with np.errstate(over="ignore"):
            values = np.multiply(numbers, self.scale, dtype="f8") + self.offset if self.is_scaled else numbers
            target[...] = values
        for mark in self.gaps:
            is_gap = is_gap | (numbers == mark)
        if self.is_limited:
            is_gap = is_gap | (numbers < self.low) | (numbers > self.high)
        if is_gap.any():
            np.copyto(target, np.nan, where=is_gap)

    def pack(self, values: np.ndarray) -> np.ndarray:
        """The nearest stored numbers that are no gaps. NaN becomes the first mark of a gap, if there is one."""
        numbers = (values - self.offset) / self.scale if self.is_scaled else values
        low, high = max(self.low, self._extremes[0]), min(self.high, self._extremes[1])
        if is_whole := self.dtype.kind != "f":
            numbers = np.round(np.nan_to_num(numbers))
        numbers = np.clip(numbers, low, high).astype(self.dtype)
        for mark in map(int, self.gaps if is_whole else ()):
            near = (mark + side * step for step in range(1, len(self.gaps) + 1) for side in (-1, 1))
            free = (each for each in near if low <= each <= high and each not in self.gaps)
            numbers[numbers == mark] = next(free, mark)
        if self.gaps and (is_whole or self.attrs.keys() & {"_FillValue", "missing_value"}):
            numbers[np.isnan(values)] = self.gaps[0]
        return numbers.view(self.stored)

    def with_gap(self) -> Packing | None:
        """With a `_FillValue`, if some number stands for no value."""
        least, most = self._extremes
        marks = [*self.gaps, *([most] if self.high < most else []), *([least] if self.low > least else [])]
        gaps = tuple(np.array(marks[:1], self.dtype)) + self.gaps
        return replace(self, gaps=gaps, attrs=self.attrs | {"_FillValue": gaps[0]}) if marks else None

    @property
    def declared(self) -> dict[str, Any]:
        """The attributes for a file of these numbers."""
        said = {name: _numbers(each) for name, each in self.attrs.items() if name != UNWRITTEN}
        marks = [mark for mark in map(self._mark, said.pop("_FillValue", [])) if mark is not None]
        attrs: dict[str, Any] = {name: np.squeeze(numbers)[()] for name, numbers in said.items() if numbers}
        attrs |= {"_FillValue": marks[0].view(self.stored)} if marks else {}
        return attrs | ({"_Unsigned": "true"} if self.is_unsigned else {})

    def __or__(self, other: Packing) -> Packing:
        """One that holds the values of both."""
        if self == other:
            return self
        is_scaled = self.is_scaled or other.is_scaled
        return Packing(np.dtype("f8") if is_scaled else np.result_type(self.dtype, other.dtype))


def exact_dtype(dtypes: Iterable[np.dtype[Any]]) -> np.dtype[Any]:
    """The float that rounds none of these types, as far as the machine has one."""
    is_long = any(each.kind in "iu" and each.itemsize > 4 for each in dtypes)
    return np.dtype(np.longdouble if is_long else np.float64)


def _numbers(declared: Any) -> list[Any]:
    try:
        values = np.ravel([] if declared is None else declared)
        return list(values if values.dtype.kind in "iuf" else values.astype(np.float64))
    except (TypeError, ValueError):
        return []
