"""A stream's course in time from one run to the next: what is known of it, and its last rows."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from ormf.batches import Range, dense
from ormf.kernels.threads import map_pieces
from ormf.learner.encoding import Encoding
from ormf.learner.fills import Fills, within
from ormf.learner.gaussian_encoder import GaussianEncoder
from ormf.learner.stream import Reader
from ormf.learner.time import filling, study
from ormf.learner.time.filling import Timing
from ormf.learner.time.series import Series


class SeriesReader(Protocol):
    def read(self, start: int, stop: int) -> np.ndarray: ...

    def series(self, start: int, stop: int, values: np.ndarray) -> Series:
        """Give these rows their times."""


@dataclass(frozen=True)
class Timeline:
    timing: Timing = field(default_factory=Timing)
    recent: Series = field(default_factory=Series.empty)
    """The rows before `stop`, as they were read. The input may no longer have them."""
    stop: int = 0

    def _before(self, start: int) -> Series:
        return self.recent if start == self.stop else Series.empty()

    def without(self, samples: Iterable[Range]) -> Timeline:
        """Make gaps of these rows among the recent ones."""
        is_dropped, first = np.zeros((len(self.recent), 1), bool), self.stop - len(self.recent)
        for start, stop in samples:
            is_dropped[max(start - first, 0) : max(stop - first, 0)] = True
        values = np.where(is_dropped, np.float32(np.nan), self.recent.values)
        return replace(self, recent=replace(self.recent, values=values))

    def windows(self, encoder: GaussianEncoder, segment: Range, reader: SeriesReader) -> list[Series]:
        """Read the rows of a segment that are to be studied. There are none unless that is due."""
        is_due = study.is_due(self.timing, encoder, len(range(*segment)))
        ranges = study.windows(*segment, len(encoder.model.noise)) if is_due else []
        return map_pieces(lambda each: read_series(reader, *each), ranges)

    def studied(
        self,
        encoder: GaussianEncoder,
        segment: Range,
        share: float,
        optimism: float,
        seed: int,
        new: list[Series],
    ) -> Timeline:
        """Learn from the `windows` of a segment that has ended, and stands for this `share` of all that was learned."""
        (start, stop), timing = segment, self.timing
        if not new:
            return replace(self, timing=replace(timing, n_pending=timing.n_pending + stop - start))
        recent = self._before(start) if len(new[0]) == stop - start else Series.empty()
        share = min(share * (1 + timing.n_pending / (stop - start)), 1)
        return replace(
            self,
            timing=study.measured(
                encoder, timing, recent, new, share, optimism, np.random.default_rng([seed, stop])
            ),
        )

    def with_margins(
        self, encoder: GaussianEncoder, rows: Range, limit: int, reader: SeriesReader
    ) -> tuple[Series, slice]:
        """Read some rows, and their neighbours up to `limit` if they have gaps. Return all, and where these lie."""
        (start, stop), values = rows, reader.read(*rows)
        if not (self.timing.uses_time and encoder.lacks_readings(values)):
            return Series.counted(values), slice(0, len(values))
        reach = filling.margin(values.shape[1])
        own, recent = reader.series(start, stop, values), self._before(start)
        # Late and corrected rows have their neighbours among the earlier ones.
        apart = np.maximum(own.times.min() - recent.times, recent.times - own.times.max())
        before = recent[np.sort(np.argsort(apart, kind="stable")[:reach])]
        before = before or read_series(reader, max(start - reach, 0), start)
        series = before + own + read_series(reader, stop, min(stop + reach, limit))
        return series, slice(len(before), len(before) + len(values))

    def encode(self, encoder: GaussianEncoder, series: Series, own: slice) -> tuple[Encoding, Fills | None]:
        return filling.encode(encoder, self.timing, series, own)

    def revised(self, encoder: GaussianEncoder, limit: int, reader: SeriesReader) -> Fills | None:
        """Fill the gaps of the last rows again, now that the rows up to `limit` have followed them.

        If the dynamics have just been measured, all the recent rows gain by it."""
        reach, width = filling.margin(len(encoder.model.noise)), self.recent.values.shape[1]
        count = min(reach, len(self.recent)) if self.timing.n_pending else len(self.recent)
        if not (self.timing.uses_time and count) or np.isfinite(self.recent.tail(count).values).all():
            return None
        before = self.recent.tail(count + reach)
        series = before + read_series(reader, self.stop, min(self.stop + reach, limit))
        fills = self.encode(encoder, series, slice(len(before) - count, len(before)))[1]
        for each in fills or ():
            each[:, width:] = np.nan  # those features did not exist yet
        return fills

    def advanced(self, stop: int, n_features: int, reader: SeriesReader) -> Timeline:
        """Hold the last rows before `stop`."""
        size = study.recent_size(n_features)
        start = max(self.stop, stop - size) if self.stop <= stop else max(stop - size, 0)
        return replace(
            self, recent=(self._before(start) + read_series(reader, start, stop)).tail(size), stop=stop
        )

    def forecast(self, encoder: GaussianEncoder, times: np.ndarray, clock: np.ndarray) -> Fills:
        """Return the expected values at these later times, and their standard errors."""
        dynamics, known = self.timing.dynamics, encoder.model.known
        assert dynamics is not None
        past = self.recent[np.argsort(self.recent.times, kind="stable")].tail(4 * filling.margin(len(known)))
        past = filling.without_spikes(encoder, self.timing.memory, past, encoder.codes(past.values))
        series = past + Series(np.full((len(times), len(known)), np.nan, np.float32), times, clock)
        means, errors = filling.smoothed(encoder, dynamics, series, np.arange(len(past), len(series)))
        return Fills(
            *(
                np.where(known, each, np.nan)
                for each in (within(means, encoder.bounds), errors * self.timing.error_factor)
            )
        )


def without_time(
    encoder: GaussianEncoder, rows: np.ndarray, optimism: float, seed: int, reader: Reader
) -> Timeline:
    """Calibrate the errors of the fills on these rows of samples that have no order."""
    series = Series.counted(dense(reader.read_rows(rows)))
    return Timeline(study.tried(encoder, Timing(), series, optimism, np.random.default_rng(seed)))


def read_series(reader: SeriesReader, start: int, stop: int) -> Series:
    return reader.series(start, stop, reader.read(start, stop)) if start < stop else Series.empty()
