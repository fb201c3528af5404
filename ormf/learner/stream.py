"""The one loop: learn a range of a stream's samples, then freeze the model.

The estimator, the jobs, the workers and the shards all drive it. They differ only in the `Executor` that they give.

A model that has seen many samples moves little, so a step may be the sum of many minibatches' digests. Steps double
in size while nothing surprises the model, and a minibatch that does is a step by itself. Neither the steps nor the
result depend on the executor.

A model that settles early in a long segment is frozen provisionally, so that a job can encode what the loop reads.
If it serves as well as the last model, the segment ends with it.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from operator import add
from typing import Any, Protocol, TypeVar

import numpy as np

from ormf.batches import Range, batches, stacked
from ormf.kernels.reference import Array
from ormf.kernels.threads import map_pieces
from ormf.learner.backends import Backend, Cpu
from ormf.learner.choosing import start_learner
from ormf.learner.encoding import Encoder
from ormf.learner.likelihoods.base import Digest
from ormf.learner.online import Learner
from ormf.learner.scoring import ScoreCalibration
from ormf.learner.sizes import pilot_rows
from ormf.settings import LearnerSettings

T = TypeVar("T")

_LONGEST_STRIDE, _FEWEST_STEPS = (
    64,
    256,
)  # a step is longer than the first only in an input of over both's product
_THINNEST, _LEAST_TASKS = 8, 32
_EARLY = 0.5
"""The share of a segment within which the model must settle to be frozen provisionally. That share is read again."""


class Reader(Protocol):
    """Samples as rows of a dense or a sparse array."""

    def read(self, start: int, stop: int) -> Array: ...

    def read_rows(self, rows: np.ndarray) -> Array: ...


class Executor(Protocol):
    """A way to run tasks where the samples can be read."""

    def run(self, task: Callable[[Reader], T]) -> T: ...

    def total(
        self, read: Callable[[Reader, int, int], Any], compute: Callable[[Any], T], ranges: Sequence[Range]
    ) -> T:
        """Return the sum, in order, of `compute(read(reader, start, stop))` over the ranges."""


@dataclass(frozen=True)
class InProcess:
    """The executor for samples that any thread of this process may read."""

    reader: Reader

    def run(self, task: Callable[[Reader], T]) -> T:
        return task(self.reader)

    def total(
        self, read: Callable[[Reader, int, int], Any], compute: Callable[[Any], T], ranges: Sequence[Range]
    ) -> T:
        return reduce(add, map_pieces(lambda each: compute(read(self.reader, *each)), ranges))


@dataclass(frozen=True)
class Course:
    """What stays the same throughout a stream."""

    settings: LearnerSettings
    batch: int
    """The samples in a minibatch."""
    pilot: int
    """The most samples that the start draws on."""
    max_rank: int | None = None
    chunk: int = 1
    """The samples that the reader decodes together."""
    is_timed: bool = False
    """The model of time needs all of a segment, so such a stream gets no provisional encoder."""
    backend: type[Backend] = Cpu

    def drawn(self, start: int, stop: int, count: int) -> np.ndarray:
        return start + pilot_rows(stop - start, min(count, self.pilot), self.settings.seed, self.chunk)


@dataclass(frozen=True)
class Progress:
    """All that the loop needs in order to go on. A segment is the samples between two freezes."""

    learner: Learner | None = None
    encoder: Encoder | None = None
    """The model as it was last frozen, or an earlier one that serves as well."""
    calibration: ScoreCalibration = field(default_factory=ScoreCalibration)
    segment_start: int | None = None
    """The first sample of the segment under way, if one is."""
    pilot: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """The samples of this segment that the start has learned, in order."""
    stride: int = 1
    """The minibatches that the next step may take."""
    provisional: Encoder | None = None
    """The encoder that the segment under way will end with, if it still serves then."""


@dataclass(frozen=True)
class PartialSum:
    """The digest of some minibatches, up to the first that surprises the model."""

    digest: Digest[Any] | None
    n_batches: int
    is_cut: bool = False

    def __add__(self, later: PartialSum) -> PartialSum:
        if self.is_cut:
            return self
        both = self.digest + later.digest if self.digest and later.digest else self.digest or later.digest
        return PartialSum(both, self.n_batches + later.n_batches, later.is_cut)


def may_merge(settings: LearnerSettings, n_features: int) -> bool:
    """A dictionary that follows a drift, or that starts from samples, needs a step for each minibatch."""
    return not (settings.half_life or settings.in_ball(n_features))


def is_unlearned(pilot: np.ndarray, start: int, stop: int) -> np.ndarray:
    is_new = np.ones(stop - start, bool)
    is_new[pilot[bisect_left(pilot, start) : bisect_left(pilot, stop)] - start] = False
    return is_new


def _read_new(pilot: np.ndarray, reader: Reader, start: int, stop: int) -> Array | None:
    if not (n_learned := bisect_left(pilot, stop) - bisect_left(pilot, start)):
        return reader.read(start, stop)
    return reader.read(start, stop)[is_unlearned(pilot, start, stop)] if n_learned < stop - start else None


def _start(course: Course, learner: Learner | None, rows: np.ndarray, reader: Reader) -> Learner:
    pilot = reader.read_rows(rows)
    return (
        learner.restarted(pilot)
        if learner
        else start_learner(course.settings, pilot, course.backend, course.max_rank)
    )


def _step(learner: Learner, pilot: np.ndarray, samples: Range, is_last: bool, reader: Reader) -> Learner:
    if (batch := _read_new(pilot, reader, *samples)) is None:
        return learner
    return (learner.tested(batch) if is_last else learner).step(batch)


def _read_thinned(
    pilot: np.ndarray, unknown: np.ndarray, size: int, thinning: int, reader: Reader, start: int, stop: int
) -> tuple[Array | None, int, int]:
    """Return one sample in `thinning`, and any with a new feature; and how many samples and minibatches were read."""
    pieces, count, rng, ranges = [], 0, np.random.default_rng(start), list(batches(start, stop, size))
    for samples in ranges:
        if (batch := _read_new(pilot, reader, *samples)) is not None:
            count += batch.shape[0]
            if thinning > 1:
                is_drawn = rng.permutation(len(batch)) % thinning == 0
                batch = batch[
                    is_drawn | np.isfinite(batch[:, unknown]).any(axis=1) if len(unknown) else is_drawn
                ]
            pieces.append(batch)
    return stacked(pieces) if pieces else None, count, len(ranges)


def _partial_sum(learner: Learner, read: tuple[Array | None, int, int]) -> PartialSum:
    batch, count, n_batches = read
    if not count:
        return PartialSum(None, n_batches)
    digest = learner.digest(batch)
    if learner.surprise(digest.misfits).max() > learner.threshold:
        return PartialSum(None, 0, is_cut=True)
    return PartialSum(digest.standing_for(count), n_batches)


def _calibration(
    encoder: Encoder,
    rows: np.ndarray,
    is_timed: bool,
    earlier: ScoreCalibration,
    share: float,
    reader: Reader,
) -> ScoreCalibration:
    return encoder.calibrated(reader.read_rows(rows), is_timed, earlier, share).calibration


@dataclass
class Steps:
    """The loop's work, where one task holds all the features of its samples. `shards` has the other kind."""

    course: Course
    executor: Executor

    def start(self, learner: Learner | None, rows: np.ndarray) -> Learner:
        return self.executor.run(partial(_start, self.course, learner, rows))

    def step(self, learner: Learner, pilot: np.ndarray, samples: Range, is_last: bool) -> Learner:
        """Learn one minibatch. The last of a segment first tests the model."""
        return self.executor.run(partial(_step, learner, pilot, samples, is_last))

    def may_merge(self, learner: Learner) -> bool:
        return may_merge(learner.settings, learner.n_features)

    def merged(self, learner: Learner, pilot: np.ndarray, ranges: list[Range], may_thin: bool) -> PartialSum:
        """Digest several minibatches under one model. Once samples are to spare, only some are drawn."""
        thinning = max(min(learner.spare_factor, _THINNEST, self.course.batch // 8), 1) if may_thin else 1
        size = max(min(thinning, len(ranges) // _LEAST_TASKS), 1)
        groups = [(ranges[k][0], ranges[k : k + size][-1][1]) for k in range(0, len(ranges), size)]
        read = partial(
            _read_thinned, pilot, np.flatnonzero(~learner.model.known), self.course.batch, thinning
        )
        return self.executor.total(read, partial(_partial_sum, learner), groups)

    def frozen(self, progress: Progress, learner: Learner, segment: Range) -> Progress:
        """Give `progress` the encoder for a segment that has ended."""
        encoder, calibration = learner.encoder, progress.calibration
        for earlier in progress.provisional, progress.encoder:
            if earlier and earlier.serves_for(encoder):
                return replace(progress, encoder=earlier, calibration=earlier.calibration, provisional=None)
        if encoder.calibration_size:
            rows, share = (
                self.course.drawn(*segment, encoder.calibration_size),
                learner.share_of(len(range(*segment))),
            )
            calibration = self.executor.run(
                partial(_calibration, encoder, rows, self.course.is_timed, calibration, share)
            )
        encoder = replace(encoder, calibration=calibration)
        return replace(progress, encoder=encoder, calibration=calibration, provisional=None)


def learn(steps: Steps, progress: Progress, start: int, stop: int) -> Generator[tuple[int, Progress]]:
    """Learn these samples, and freeze. After each step, yield the next sample and the state to go on from there."""
    course, learner, pilot, stride = steps.course, progress.learner, progress.pilot, progress.stride
    learner = learner and replace(
        learner, max_rank=course.settings.rank or course.max_rank or learner.max_rank
    )
    first = start if progress.segment_start is None else progress.segment_start
    if learner is None or (progress.segment_start is None and learner.wants_restart(stop - start)):
        rows = course.drawn(start, stop, course.pilot)
        learner = steps.start(learner, rows)
        pilot = rows if learner.counts_pilot else rows[:0]
    ranges, done = list(batches(start, stop, course.batch)), 0
    longest = max(_LONGEST_STRIDE, (stop - first) // course.batch // _FEWEST_STEPS)
    n_final = learner.n_seen + stop - start - (len(pilot) - bisect_left(pilot, start))
    # A provisional model first learns as many samples as thinning would draw from all, and so is as exact.
    unthinned = n_final // _THINNEST * (not course.is_timed)
    while done < len(ranges) - 1:
        count = min(stride, len(ranges) - 1 - done)
        if count > 1 and steps.may_merge(learner):
            total = steps.merged(learner, pilot, ranges[done : done + count], learner.n_seen >= unthinned)
            learner, count = learner.advance(total.digest) if total.digest else learner, total.n_batches
            stride = 1 if total.is_cut else min(2 * stride, longest)
        else:
            learner, count, stride = steps.step(learner, pilot, ranges[done], is_last=False), 1, 2
        done += count
        is_early = not course.is_timed and ranges[done][0] - first <= _EARLY * (stop - first)
        is_due = (
            is_early and not progress.provisional and steps.may_merge(learner) and learner.n_seen >= unthinned
        )
        if is_due and learner.spare_factor >= _THINNEST:
            ahead = steps.frozen(progress, replace(learner, n_seen=n_final), (first, stop))
            progress = replace(progress, provisional=ahead.encoder)
        if count:
            yield (
                ranges[done][0],
                replace(progress, learner=learner, segment_start=first, pilot=pilot, stride=stride),
            )
    learner = steps.step(learner, pilot, ranges[-1], is_last=True).padded()
    ended = replace(progress, learner=learner, segment_start=None, pilot=pilot[:0], stride=2)
    yield stop, steps.frozen(ended, learner, (first, stop))
