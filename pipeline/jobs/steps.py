"""A matrix's minibatches as steps of learning, each of which threads or workers may share.

Once a model has seen many samples it moves little, so a step may be the sum of many minibatches' digests.
Steps double in size while nothing surprises the model. A minibatch that does is a step by itself.
"""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ormf.batches import stacked
from ormf.kernels.threads import beside
from ormf.learner import Learner, start_learner
from ormf.learner.encoding import Encoder
from ormf.learner.online import Digest
from ormf.learner.scoring import Gauge
from ormf.pipeline.engine.executor import Work
from ormf.pipeline.sources.ranges import Range, batches
from ormf.settings import LearnerSettings

if TYPE_CHECKING:
    from ormf.pipeline.jobs.matrix import MatrixJob

_LONGEST_STRIDE = 64  # for two threads of a cluster, or for any number here
_ENOUGH = 256  # samples for each atom, which leave it an error of a sixteenth of the noise
_THINNEST = 8


def may_merge(settings: LearnerSettings, n_features: int) -> bool:
    """A dictionary that follows a drift, or that starts from samples, needs a step for each minibatch."""
    return not (settings.half_life or settings.in_ball(n_features))


def begin(learner: Learner | None, rows: np.ndarray, most: int, job: MatrixJob) -> Learner:
    is_sparse = job.plan.nonzeros > 0
    pilot = job.source.read_sparse_rows(rows) if is_sparse else job.source.read_rows(rows)
    settings = replace(job.chosen, noise="poisson") if is_sparse else job.chosen
    return learner.restarted(pilot) if learner else start_learner(settings, pilot, job.device, most)


def gauged(rows: np.ndarray, share: float, encoder: Encoder, earlier: Gauge, job: MatrixJob) -> Gauge:
    return encoder.gauged(job.source.read_rows(rows), job.scores_along_time, earlier, share).gauge


def _read(pilot: np.ndarray, job: MatrixJob, start: int, stop: int) -> Any:
    """The samples of a range that the start has not learned, if there are any."""
    is_new = ~np.isin(np.arange(start, stop), pilot[slice(*np.searchsorted(pilot, [start, stop]))])
    if not is_new.any():
        return None
    batch = job.read(start, stop, stop)
    return batch if is_new.all() else batch[is_new]


def _step(learner: Learner, batch: Any, is_last: bool) -> Learner:
    if batch is None:
        return learner
    return (learner.tested(batch) if is_last else learner).step(batch)


def _read_and_step(
    learner: Learner, pilot: np.ndarray, samples: Range, is_last: bool, job: MatrixJob
) -> Learner:
    return _step(learner, _read(pilot, job, *samples), is_last)


@dataclass(frozen=True)
class _Calm:
    """The digest of some minibatches, up to the first that surprises the model. It holds no sample."""

    digest: Digest | None
    count: int
    is_cut: bool = False

    def __add__(self, later: _Calm) -> _Calm:
        if self.is_cut:
            return self
        both = self.digest + later.digest if self.digest and later.digest else self.digest or later.digest
        return _Calm(both, self.count + later.count, later.is_cut)


def _thinning(learner: Learner, size: int) -> int:
    """One sample in so many is enough, once every feature has been seen so often that its atoms are all but exact."""
    if learner.settings.noise == "poisson":  # a rare feature is observed in every sample, and counted in few
        return 1
    enough = learner.summaries.weight[learner.model.known].min() // (_ENOUGH * (learner.model.rank + 1))
    return int(max(min(enough, _THINNEST, size // 8), 1))


def _read_some(
    pilot: np.ndarray, known: np.ndarray, thinning: int, job: MatrixJob, start: int, stop: int
) -> tuple[Any, int]:
    """One sample in `thinning` of each minibatch, and any that has a new feature; and how many they stand for."""
    pieces, count, rng = [], 0, np.random.default_rng(start)
    for samples in batches(start, stop, job.plan.batch):
        if (batch := _read(pilot, job, *samples)) is not None:
            count += batch.shape[0]
            if thinning > 1:
                is_drawn = rng.permutation(len(batch)) % thinning == 0
                batch = batch[is_drawn | np.isfinite(batch[:, ~known]).any(axis=1)]
            pieces.append(batch)
    return stacked(pieces) if pieces else None, count


def _digest(learner: Learner, job: MatrixJob, start: int, stop: int, read: tuple[Any, int]) -> _Calm:
    (batch, count), n_batches = read, len(list(batches(start, stop, job.plan.batch)))
    if not count:
        return _Calm(None, n_batches)
    digest = learner.digest(batch)
    misfits = digest.misfits
    if learner.surprise(misfits).max() > learner.threshold:
        return _Calm(None, 0, is_cut=True)
    factor = count / batch.shape[0]
    misfits = replace(
        misfits, rows=misfits.rows[:0].copy(), losses=np.zeros(0), count=count, sums=misfits.sums * factor
    )
    return _Calm(Digest(digest.summaries * factor, misfits, digest.loss * factor), n_batches)


def _calm(job: MatrixJob, learner: Learner, ranges: list[Range]) -> _Calm:
    """Thinned minibatches are digested several at a time, while that leaves a task for each thread."""
    thinning, executor = _thinning(learner, job.plan.batch), job.executor
    size = max(min(thinning, len(ranges) // (4 * (executor.width if executor.is_remote else 2))), 1)
    groups = [(ranges[k][0], ranges[k : k + size][-1][1]) for k in range(0, len(ranges), size)]
    work = Work(partial(_read_some, job.pilot, learner.model.known, thinning), partial(_digest, learner))
    return executor.total(job, work, groups)


def through(job: MatrixJob, learner: Learner, ranges: list[Range]) -> Generator[tuple[int, Learner]]:
    """After each step, how far it has come, and the learner."""
    executor, is_merging = job.executor, may_merge(job.chosen, job.source.layout.n_features)
    if not (is_merging or executor.is_remote):
        batch = _read(job.pilot, job, *ranges[0])
        for following in ranges[1:]:
            step, read = partial(_step, learner, batch, False), partial(_read, job.pilot, job, *following)
            learner, batch = beside(step, read)
            yield following[0], learner
        yield ranges[-1][1], _step(learner, batch, True)
        return
    done, longest = 0, _LONGEST_STRIDE * (max(executor.width // 2, 1) if executor.is_remote else 1)
    while done < len(ranges):
        # The last minibatch tests the model, and what is left of it waits for the next run's samples.
        count = min(job.stride, len(ranges) - done - 1)
        if count > 1:
            calm = _calm(job, learner, ranges[done : done + count])
            learner, count = learner.advance(calm.digest) if calm.digest else learner, calm.count
            job.stride = 1 if calm.is_cut else min(2 * job.stride, longest)
        else:
            is_last, count = done + 1 == len(ranges), 1
            learner = executor.run(job, partial(_read_and_step, learner, job.pilot, ranges[done], is_last))
            job.stride = 2 if is_merging else 1
        done += count
        if count:
            yield ranges[done - 1][1], learner
