"""Series of any length, thinned to what a chart can show without losing a peak."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ormf.batches import batches
from ormf.pipeline.results.facts import drift
from ormf.pipeline.results.modes import Modes
from ormf.pipeline.results.stored import Stored

BINS = 1000
_MOST_CODE_BLOCKS = 32
_CURVE_BLOCK = 2**20
_DRIFT_VALUES, _DRIFT_STEPS, _DRIFT_SAMPLES = 2**26, 40, 1024


class Envelope:
    """The least, mean and greatest value in each of up to `BINS` equal stretches. NaN where there is none."""

    def __init__(self, length: int, width: int = 1) -> None:
        self.length, self.n_bins = length, min(length, BINS)
        self.low, self.high = np.full((2, self.n_bins, width), np.nan)
        self._sum, self._count = np.zeros((2, self.n_bins, width))

    def add(self, first: int, values: np.ndarray) -> None:
        values = np.where(np.isfinite(values), values, np.nan).reshape(len(values), -1)
        of_each = np.arange(first, first + len(values)) * self.n_bins // self.length
        starts = np.flatnonzero(np.diff(of_each, prepend=-1))
        bins = of_each[starts]
        self.low[bins] = np.fmin(self.low[bins], np.fmin.reduceat(values, starts))
        self.high[bins] = np.fmax(self.high[bins], np.fmax.reduceat(values, starts))
        self._sum[bins] += np.add.reduceat(np.nan_to_num(values), starts, dtype=np.float64)
        self._count[bins] += np.add.reduceat(~np.isnan(values), starts, dtype=np.float64)

    @property
    def mean(self) -> np.ndarray:
        return self._sum / np.where(self._count > 0, self._count, np.nan)

    @property
    def positions(self) -> np.ndarray:
        """The middle of each stretch."""
        starts = -(-np.arange(self.n_bins + 1) * self.length // max(self.n_bins, 1))
        return (starts[:-1] + starts[1:] - 1) // 2

    @property
    def is_thinned(self) -> bool:
        return self.length > self.n_bins


@dataclass(frozen=True)
class Scores:
    envelope: Envelope
    unusual: list[tuple[int, float]]
    """Samples and their scores, the highest first."""


def read_scores(stored: Stored, count: int) -> Scores:
    """Every score is read. Along time the unusual samples are kept apart, as neighbours show the same incident."""
    envelope, array = Envelope(stored.n_samples), stored["outlier_score"]
    apart = min(stored.n_samples // (3 * count), 100) if stored.is_timed else 0
    most = count * (2 * apart + 1)
    samples, scores = np.empty(0, np.int64), np.empty(0, np.float32)
    for lines in stored.blocks("outlier_score"):
        first, values = lines.start * stored.line, array[lines].ravel()
        envelope.add(first, values)
        rivals = np.flatnonzero(values > (scores[-1] if len(scores) == most else -np.inf))
        samples, scores = np.r_[samples, first + rivals], np.r_[scores, values[rivals]]
        best = np.argsort(-scores, kind="stable")[:most]
        samples, scores = samples[best], scores[best]
    unusual: list[tuple[int, float]] = []
    for sample, score in zip(samples.tolist(), scores.tolist(), strict=True):
        if len(unusual) < count and all(abs(sample - other) > apart for other, _ in unusual):
            unusual.append((sample, score))
    return Scores(envelope, unusual)


@dataclass(frozen=True)
class Codes:
    """The codes of the atoms, or the scores of the modes."""

    read: Callable[[slice], np.ndarray]
    envelope: Envelope
    usage: np.ndarray
    """Each atom's share of the counts or else of the squared codes, or each mode's of the variance."""
    is_partial: bool
    """Whether only evenly spaced stretches were read."""
    are_modes: bool

    def name(self, column: int) -> str:
        return f"Mode {column + 1}" if self.are_modes else f"Atom {column}"


def read_codes(stored: Stored, modes: Modes | None = None) -> Codes:
    def read(lines: slice) -> np.ndarray:
        codes = np.asarray(stored["codes"][lines])
        return modes.scores(codes, stored["dictionary_version"][lines]) if modes else codes

    width, blocks = len(modes.shares) if modes else stored.rank, stored.blocks("codes")
    envelope, sums = Envelope(stored.n_samples, width), np.zeros(width)
    for number in spread(len(blocks), _MOST_CODE_BLOCKS):
        codes = read(blocks[number]).reshape(-1, width)
        envelope.add(blocks[number].start * stored.line, codes)
        sums += np.nansum(codes.astype(np.float64) ** (1 if stored.is_counts else 2), axis=0)
    usage = modes.shares if modes else sums / (sums.sum() or 1)
    return Codes(read, envelope, usage, len(blocks) > _MOST_CODE_BLOCKS, modes is not None)


def read_curves(stored: Stored) -> dict[str, Envelope]:
    """What was recorded after each minibatch."""
    length, curves = stored.record.position.minibatches, {}
    for name in ("learned_samples", "loss", "outlier_share", "dictionary_change"):
        curves[name] = Envelope(length)
        for start, stop in batches(0, length, _CURVE_BLOCK):
            curves[name].add(start, stored[name][start:stop])
    return curves


def read_drift(stored: Stored) -> dict[int, float]:
    """Of evenly spaced versions, each from the one before it. Fewer are measured as the dictionary grows."""
    versions, *others = stored.sizes("dictionary_history").values()
    steps, found = min(_DRIFT_VALUES // (2 * int(np.prod(others))), _DRIFT_STEPS), {}
    raw, rest = stored.as_stored(), (0,) * (len(stored.samples) - 1)
    used = raw["dictionary_version"]  # which never falls, in the order in which the samples came
    for old in spread(versions - 1, steps):
        stop = bisect_left(range(used.shape[0]), old + 1, key=lambda line: used[(line, *rest)])
        lines = slice(max(stop - max(_DRIFT_SAMPLES // stored.line, 1), 0), stop)
        codes = raw["codes"][lines][used[lines] == old]
        if len(codes):
            found[old + 1] = drift(stored.place, stored.record, old, old + 1, codes)
    return found


def spread(length: int, count: int) -> list[int]:
    """Up to `count` evenly spaced numbers below `length`, the last among them."""
    return np.linspace(length - 1, 0, min(count, length)).round().astype(int)[::-1].tolist()
