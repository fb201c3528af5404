"""Selecting, joining and padding the features of a dataclass whose arrays run along them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np

from ormf.kernels.threads import map_pieces
from ormf.learner.sizes import THREAD_ENTRIES, row_blocks


class _ByFeature(Protocol):
    PER_FEATURE: ClassVar[tuple[str, ...]]
    """The fields whose last axis runs over the features."""
    __dataclass_fields__: ClassVar[dict[str, Any]]


ByFeature = TypeVar("ByFeature", bound=_ByFeature)


def without_cache(instance: Any) -> dict[str, object]:
    """Return a dataclass's fields alone, so that what it has cached is not sent to workers."""
    return {each.name: getattr(instance, each.name) for each in fields(instance)}


def each_feature_array(whole: ByFeature, change: Callable[[str, np.ndarray], np.ndarray]) -> ByFeature:
    return replace(whole, **{name: change(name, getattr(whole, name)) for name in whole.PER_FEATURE})


def joined(parts: Sequence[ByFeature]) -> ByFeature:
    return each_feature_array(parts[0], lambda name, _: np.hstack([getattr(part, name) for part in parts]))


def with_part(whole: ByFeature, features: np.ndarray, part: ByFeature) -> ByFeature:
    def merged(name: str, values: np.ndarray) -> np.ndarray:
        values = values.copy()
        values[..., features] = getattr(part, name)
        return values

    return each_feature_array(whole, merged)


def with_unknown_features(whole: ByFeature, count: int) -> ByFeature:
    """Append features that are all zero, but for their scales, which others are divided by."""

    def padded(name: str, values: np.ndarray) -> np.ndarray:
        widths = [*[(0, 0)] * (values.ndim - 1), (0, count)]
        is_scale = name in ("noise", "floor", "dispersion")
        return np.pad(values, widths, "minimum") if is_scale else np.pad(values, widths)

    return each_feature_array(whole, padded)


def by_columns(work: Callable[..., Sequence[np.ndarray]], *arrays: np.ndarray) -> list[np.ndarray]:
    """Do work in which no feature depends on another, in blocks of features on threads. Features are the last axis."""

    def on_block(block: slice) -> Sequence[np.ndarray]:
        return work(*(np.ascontiguousarray(each[..., block]) for each in arrays))

    n_samples, n_features = arrays[0].shape
    parts = map_pieces(on_block, row_blocks((n_features, max(n_samples, 1)), THREAD_ENTRIES))
    return [np.concatenate(each, axis=-1) for each in zip(*parts, strict=True)]
