"""The input with its gaps filled, and if asked with its outliers replaced, and a flag and an error for each value."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from ormf.learner.fills import within
from ormf.pipeline.events import checkpoint
from ormf.pipeline.exports.earlier import FLAG, Flag
from ormf.pipeline.exports.originals import Original
from ormf.pipeline.results.stored import Stored, as_labels, largest
from ormf.pipeline.sources import Source

ERROR = "_error"
FLAGS = tuple(flag.name.lower() for flag in Flag)
_NAMED = 5


class Cleaner:
    """The `Edit` that puts the fills in place of gaps, and if it `replaces`, the low-rank part in place of outliers."""

    def __init__(self, stored: Stored, source: Source, replaces: bool) -> None:
        self.original, self._replaces = Original(stored, source), replaces
        meanings = {"flag_values": np.arange(len(FLAGS), dtype=np.int8), "flag_meanings": " ".join(FLAGS)}
        self.beside: Mapping[str, tuple[Any, dict[str, Any]]] = {
            FLAG: (np.int8, meanings),
            ERROR: (np.float32, {"long_name": "the standard error of each value that is an estimate"}),
        }
        self._counts = Counter[str]()
        self._by_feature = np.zeros((3, next(iter(stored.features.values()))))
        """Along the first feature dimension: values replaced, by how much, and the sum of the absolute values."""

    def block(self, lines: slice, features: slice) -> dict[str, np.ndarray]:
        stored = self.original.stored
        checkpoint("exporting", lines.start * stored.line, stored.n_samples, "samples")
        values, flags, is_last_copy = self.original.read(lines, features)
        where, estimates = (
            (lines, *[slice(None)] * (len(stored.samples) - 1), features),
            stored.low_rank(lines, (features,)),
        )
        errors = np.full(values.shape, np.nan, np.float32)
        if "bounds_history" in stored:
            bounds = stored["bounds_history"][stored.record.position.versions - 1, :, features]
            estimates = within(estimates, bounds) if np.isfinite(bounds[2]).all() else estimates
        if self._replaces:
            flags[(flags == Flag.OBSERVED) & (stored["outliers"][where] != 0) & ~is_last_copy] = (
                Flag.OUTLIER_REPLACED
            )
        if "noise_history" in stored:
            np.copyto(
                errors,
                stored["noise_history"][stored.record.position.versions - 1, features],
                where=flags == Flag.OUTLIER_REPLACED,
            )
        if "fills" in stored:
            fills = stored["fills"][where]
            is_filled = (fills == fills) & (flags != Flag.OBSERVED)
            estimates, errors = (
                np.where(is_filled, fills, estimates),
                np.where(is_filled, stored["fill_error"][where], errors),
            )
        flags[(flags == Flag.GAP_FILLED) & np.isnan(estimates)] = Flag.NEVER_OBSERVED
        edited = np.where(flags == Flag.OBSERVED, values, estimates)
        self._tally(features, values, edited, flags)
        return {"": edited, FLAG: flags, ERROR: errors}

    def _tally(self, features: slice, values: np.ndarray, edited: np.ndarray, flags: np.ndarray) -> None:
        self._counts.update(dict(zip(FLAGS, np.bincount(flags.ravel()).tolist(), strict=False)))
        is_replaced, axis = flags == Flag.OUTLIER_REPLACED, len(self.original.stored.samples)
        others = tuple(each for each in range(flags.ndim) if each != axis)
        self._by_feature[:, features] += (
            is_replaced.sum(axis=others),
            np.sum(np.abs(np.subtract(values, edited, dtype=float)), axis=others, where=is_replaced),
            np.sum(np.abs(values, dtype=float), axis=others, where=is_replaced | (flags == Flag.OBSERVED)),
        )

    def facts(self) -> dict[str, str]:
        """Say how many values have each flag, and where replacing them has changed most."""
        facts = {name.replace("_", " ").capitalize(): f"{n:,} values" for name, n in (+self._counts).items()}
        stored, (counts, changes, sums) = self.original.stored, self._by_feature
        dim, shares = next(iter(stored.features)), changes / np.maximum(sums, 1e-300)
        if len(worst := largest(shares, _NAMED, 0)):
            ticks = stored.ticks(dim, worst)
            names = as_labels(worst if ticks is None else ticks)
            names = [
                name if ticks is not None and ticks.dtype == object else f"{dim} {name}" for name in names
            ]
            facts["Changed most"] = "; ".join(
                f"{name}: {counts[at]:,.0f} values, by {shares[at]:.2%} of its total"
                for name, at in zip(names, worst, strict=True)
            )
        return facts
