"""The input with its gaps filled and its outliers replaced, and a flag for each value."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from ormf.pipeline.events import checkpoint
from ormf.pipeline.exports.copies import is_ours, table, write_arrays
from ormf.pipeline.exports.earlier import FLAG, Flag
from ormf.pipeline.exports.originals import Original
from ormf.pipeline.results.stored import Stored
from ormf.pipeline.sources import Source

__all__ = ["FLAGS", "Cleaner", "is_ours", "table", "write_arrays"]

FLAGS = tuple(flag.name.lower() for flag in Flag)


class Cleaner:
    """The `Edit` that puts the low-rank part in place of gaps and outliers."""

    def __init__(self, stored: Stored, source: Source) -> None:
        self.original = Original(stored, source)
        meanings = {"flag_values": np.arange(len(FLAGS), dtype=np.int8), "flag_meanings": " ".join(FLAGS)}
        self.beside: Mapping[str, tuple[Any, dict[str, Any]]] = {FLAG: (np.int8, meanings)}
        self.counts = Counter[str]()
        """The values that have been given each of the `FLAGS`."""

    def block(self, lines: slice, features: slice) -> dict[str, np.ndarray]:
        stored = self.original.stored
        checkpoint("exporting", lines.start * stored.line, stored.n_samples, "samples")
        values, flags, is_last_copy = self.original.read(lines, features)
        low_rank = stored.low_rank(lines, (features,))
        outliers = stored["outliers"][(lines, *[slice(None)] * (len(stored.samples) - 1), features)]
        flags[(flags == Flag.OBSERVED) & (outliers != 0) & ~is_last_copy] = Flag.OUTLIER_REPLACED
        flags[(flags == Flag.GAP_FILLED) & np.isnan(low_rank)] = Flag.NEVER_OBSERVED
        self.counts.update(dict(zip(FLAGS, np.bincount(flags.ravel()).tolist(), strict=False)))
        return {"": np.where(flags == Flag.OBSERVED, values, low_rank), FLAG: flags}
