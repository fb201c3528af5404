"""The outliers of a sparse input, which are stored as a list for each sample and read as an array."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ormf.pipeline.store.arrays import StoredArray, array_metadata
from ormf.pipeline.store.places import Place

NAME = "outlier_list"
_CHUNK_ENTRIES = 2**22


def as_lists(outliers: Any) -> np.ndarray:
    """Each row of a CSR matrix as text, such as "7:12.5 30:-3.0"."""
    entries = [f"{place}:{value!s}" for place, value in zip(outliers.indices, outliers.data, strict=True)]
    return np.array([" ".join(entries[slice(*ends)]) for ends in pairwise(outliers.indptr.tolist())], object)


class _Dense:
    """Takes a number, a slice or an array of numbers for each axis."""

    dtype, ndim = np.dtype(np.float32), 2

    def __init__(self, lists: Any, n_features: int) -> None:
        self._lists, self.shape = lists, (lists.shape[0], n_features)

    def __getitem__(self, key: Any) -> np.ndarray:
        samples, *features = key if isinstance(key, tuple) else (key,)
        lists = np.asarray(self._lists.oindex[samples], object)
        out = np.zeros((*lists.shape, self.shape[1]), np.float32)
        for row, text in zip(out.reshape(-1, self.shape[1]), lists.ravel(), strict=True):
            for place, _, value in (entry.partition(":") for entry in text.split()):
                row[int(place)] = float(value)
        return out[(..., *features)]

    @property
    def oindex(self) -> _Dense:
        return self


@dataclass(frozen=True)
class ListedOutliers(StoredArray):
    """What `outliers` would be. It can only be opened."""

    lists: StoredArray

    @classmethod
    def of(cls, place: Place, arrays: dict[str, Any]) -> ListedOutliers:
        lists, history = StoredArray(place, NAME, arrays[NAME]), arrays["dictionary_history"]
        dims = lists.metadata["dimension_names"][0], history["dimension_names"][2]
        width, attrs = history["shape"][2], lists.metadata["attributes"]
        attrs = attrs | {"long_name": "the residual where it is an outlier, else 0"}
        shape, chunks = (lists.shape[0], width), (_CHUNK_ENTRIES // width, width)
        return cls(place, "outliers", array_metadata(dims, shape, chunks, "float32", attrs), lists)

    def open(self) -> Any:
        return _Dense(self.lists.open(), self.shape[1])
