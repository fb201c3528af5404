"""Rows that two files both have, as when an export begins with the end of the one before, or is delivered twice."""

from __future__ import annotations

import numpy as np
import pandas as pd

from ormf.pipeline.sources import Source
from ormf.pipeline.sources.ranges import Ranges
from ormf.pipeline.store import checksums

_VALUES_AT_ONCE = 2**19


def repeated(source: Source, own: range, other: range) -> Ranges | None:
    """The samples among `own` that have a date of the `other` samples.

    None if any of them differs there in a value or a text label, as the rows of another site would.
    """
    dim = source.layout.sample_dim
    mine, theirs = (source.sample_coords(each.start, each.stop) for each in (own, other))
    if source.layout.line > 1 or not all(
        dim in each and each[dim].dtype.kind == "M" for each in (mine, theirs)
    ):
        return Ranges()
    if not (dates := pd.Index(theirs[dim].values)).is_unique:
        return None
    places = dates.get_indexer(mine[dim].values)
    shared = np.flatnonzero((places >= 0) & ~np.isnat(mine[dim].values))
    texts = [name for name in mine.keys() & theirs.keys() if mine[name].dtype.kind in "OU"]
    if not all(
        np.array_equal(mine[name].values[shared], theirs[name].values[places[shared]]) for name in texts
    ):
        return None
    for some in (shared[:1], shared[1:]):  # the first spares unlike files a pass
        if _checksums(source, own.start + some) != _checksums(source, other.start + places[some]):
            return None
    return Ranges.where(np.isin(np.arange(len(own)), shared), own.start)


def _checksums(source: Source, samples: np.ndarray) -> bytes:
    step = max(_VALUES_AT_ONCE // source.layout.n_features, 1)
    blocks = (source.read_rows(samples[at : at + step]) for at in range(0, len(samples), step))
    return b"".join(checksums.of_rows(rows).tobytes() for rows in blocks)
