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

_GAP_ATTRS = ("_FillValue", "missing_value")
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
        return (
            cast if not np.isnan(declared) and (self.dtype.kind == "f" or cast == declared or wraps) else None
        )

    def _limited(self, low: Any, high: Any) -> Packing:
        given = [each for each in (low, high) if each is not None]
        # Floats that limit scaled integers are in the units of the values, as in NCEP's files.
        are_values = (
            self.is_scaled and self.dtype.kind != "f" and any(each.dtype.kind == "f" for each in given)
        )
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
            target[...] = (
                np.multiply(numbers, self.scale, dtype="f8") + self.offset if self.is_scaled else numbers
            )
        for mark in self.gaps:
            is_gap = is_gap | (numbers == mark)
        if self.is_limited:
            is_gap = is_gap | (numbers < self.low) | (numbers > self.high)
        if is_gap.any():
            np.copyto(target, np.nan, where=is_gap)

    def pack(self, values: np.ndarray) -> np.ndarray:
        """The nearest stored numbers that are no gaps. NaN becomes the first mark of a gap, if there is one."""
        numbers, is_whole = (
            (values - self.offset) / self.scale if self.is_scaled else values,
            self.dtype.kind != "f",
        )
        low, high = max(self.low, self._extremes[0]), min(self.high, self._extremes[1])
        numbers = np.clip(np.round(np.nan_to_num(numbers)) if is_whole else numbers, low, high).astype(
            self.dtype
        )
        for mark in map(int, self.gaps if is_whole else ()):
            near = (mark + side * step for step in range(1, len(self.gaps) + 1) for side in (-1, 1))
            numbers[numbers == mark] = next(
                (n for n in near if low <= n <= high and n not in self.gaps), mark
            )
        if self.gaps:
            numbers[np.isnan(values)] = self.gaps[0]
        return numbers.view(self.stored)

    def __or__(self, other: Packing) -> Packing:
        """One that holds the values of both."""
        if self == other:
            return self
        is_scaled = self.is_scaled or other.is_scaled
        return Packing(np.dtype("f8") if is_scaled else np.result_type(self.dtype, other.dtype))


def exact_dtype(dtypes: Iterable[np.dtype[Any]]) -> np.dtype[Any]:
    """The float that rounds none of these types, as far as the machine has one."""
    return np.dtype(
        np.longdouble if any(each.kind in "iu" and each.itemsize > 4 for each in dtypes) else "f8"
    )


def _numbers(declared: Any) -> list[Any]:
    try:
        values = np.ravel([] if declared is None else declared)
        return list(values if values.dtype.kind in "iuf" else values.astype(np.float64))
    except (TypeError, ValueError):
        return []
