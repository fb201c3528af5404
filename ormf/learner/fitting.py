"""Samples that are at hand, fitted by repeating the three steps on them while the noise levels narrow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from ormf.batches import stacked
from ormf.kernels import order
from ormf.kernels.threads import map_pieces
from ormf.learner.coder import UNCONVERGED_SHARE, Coder
from ormf.learner.coding import Coding
from ormf.learner.constraints import Constraint
from ormf.learner.model import Model
from ormf.learner.noise import FINEST, LEAST_SPARE
from ormf.learner.search import report
from ormf.learner.sizes import THREAD_ENTRIES
from ormf.learner.summaries import OwnGrams, Summaries, summarise
from ormf.learner.update import update

ROUGH = 0.12
"""A fit has roughly settled when a pass changes its noise levels by less than this share."""
_MOST_PASSES = 40


@dataclass(frozen=True)
class Samples:
    """Values with NaN for gaps, and what each feature's own values say of its noise."""

    values: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    extremes: np.ndarray
    """Two rows: what only a few values lie below, and above."""
    floor: np.ndarray
    """The noise that rounding gives, to the dtype or to a step."""
    known: np.ndarray
    tied: np.ndarray
    """The features that often repeat their median, as flags and rainfall do."""

    @classmethod
    def of(cls, values: np.ndarray) -> Samples:
        values = np.array(values, np.result_type(values, np.float32), order="C")
        values[np.isinf(values)] = np.nan
        ordered = order.sorted_columns(values)
        centre, count = order.medians(ordered), np.count_nonzero(ordered == ordered, axis=1)
        scale, few = order.dense_moments(ordered)[1], np.minimum(1 + count // 400, count // 2)
        extremes = np.nan_to_num(ordered[np.arange(len(count)), [few, count - 1 - few]])
        floor = 4 * np.finfo(values.dtype).eps * np.abs(centre) + FINEST * scale / 10
        floor = np.maximum(floor, order.rounding_steps(ordered) / np.sqrt(12))
        floor = np.where(floor > 0, floor, np.median(floor[floor > 0]) if floor.any() else 1e-12)
        ties = np.count_nonzero(ordered == centre[:, None].astype(values.dtype), axis=1)
        tied = np.flatnonzero((ties > np.maximum(count / 4, 1)) & (ties < count))
        return cls(values, centre, scale, extremes, floor, count > 0, tied)

    def least_noise(self, residual: np.ndarray) -> np.ndarray:
        """Where one value repeats, the noise is judged by the others: as it is if they are fitted, and else so
        that they are outliers only if they are rare. `residual` is that of the `tied` features."""
        distance, least = np.abs(self.values[:, self.tied] - self.centre[self.tied]), self.floor.copy()
        size, error = (
            order.medians(order.sorted_columns(np.where(distance > 0, each, np.nan)))
            for each in (distance, np.abs(residual))
        )
        share = np.count_nonzero(distance > 0, axis=0) / np.count_nonzero(distance >= 0, axis=0)
        least[self.tied] = np.maximum(least[self.tied], np.minimum(1.48 * error, 3 * share**2 * size))
        return least

    def first_model(self) -> Model:
        """Each feature's median, with all else as noise."""
        floor = self.least_noise(self.values[:, self.tied] - self.centre[self.tied])
        model = Model.certain(self.centre[None], np.maximum(self.scale, floor), floor, self.known)
        return model.with_codes(np.ones(1), np.zeros((1, 1)))


def _narrowed(model: Model, coding: Coding, summaries: Summaries, samples: Samples) -> Model:
    """Outliers that lie within the core hold a noise level up, and it keeps them there. The densest half of the
    residuals breaks that circle. A level narrows no faster than its feature's atoms settle."""
    before, weight, residual = coding.model.noise, np.maximum(summaries.weight, 1e-9), coding.z - coding.fit()
    moved = np.linalg.norm(coding.model.root @ (model.atoms - coding.model.atoms), axis=0)
    least = np.clip(np.sqrt(1 + model.rank) * moved, before / 4, before / 2)
    least = np.maximum(least, FINEST * coding.whitened.spread * before)
    which = (model.noise > least) & (weight > 4 + 3 * model.rank) & (summaries.freedom > LEAST_SPARE * weight)
    centre, scale = order.dense_moments(order.sorted_columns(residual, which))
    # Where they have pulled the fit to one side, it takes a narrower core to let go of them.
    scale *= np.maximum(scale**2 / np.maximum(scale**2 + 2 * centre**2, 1e-300), 0.4)
    scale *= np.sqrt(weight[which] / summaries.freedom[which]) * (1.25 + 3 / np.sqrt(weight[which]))
    # A feature's residuals answer to its noise level only as far as the codes leave them alone.
    boost = np.sqrt(np.clip(weight / np.maximum(summaries.freedom, 1e-9), 1, 9))
    noise = before * np.minimum((model.noise / before) ** boost, np.maximum(model.noise / before, 2))
    floor = samples.least_noise(residual[:, samples.tied] * before[samples.tied])
    noise[which] = np.minimum(noise[which], scale * before[which])
    return replace(model, noise=np.maximum(np.maximum(noise, least), floor), floor=floor)


def _code_on_threads(model: Model, values: np.ndarray) -> Coding:
    """Code blocks of samples side by side. The blocks do not depend on the number of threads."""
    count = min(values.size // THREAD_ENTRIES, len(values) // 64)
    parts = map_pieces(Coder(model, UNCONVERGED_SHARE), np.array_split(values, max(count, 1)))
    if any(len(each.variance) > 1 for each in parts):
        parts = [replace(each, variance=np.broadcast_to(each.variance, each.z.shape)) for each in parts]
    names = [
        each.name for each in fields(Coding)[2:] if len(parts[0].variance) > 1 or each.name != "variance"
    ]
    return replace(parts[0], **{name: stacked([getattr(each, name) for each in parts]) for name in names})


def code_tempered(model: Model, values: np.ndarray) -> Coding:
    """Code samples with gaps, with a wider posterior where the noise is alike in many features, as on a fine grid.

    Such features say no more of the codes than a few would. The products of two samples' residuals show how many
    count as one."""
    coding, rows = _code_on_threads(model, values), slice(None, None, 1 + len(values) // 64)
    some, gaps = coding.influence[rows], np.isnan(coding.z[rows])[:, model.known].mean()
    if not gaps > 0.1:
        return coding
    some, apart = some / max(np.abs(some).max(), 1e-30), ~np.eye(len(some), dtype=bool)
    alike = ((some @ some.T) ** 2)[apart].sum() / max((some**2 @ some.T**2)[apart].sum(), 1e-30)
    # Up to 2 is chance. The fit has taken the likest part out of the residuals, the more so the more gaps there
    # are. Cap the variance inflation, or shrinkage runs away.
    factor = np.float32(1 + min(8 * gaps * max(alike - 2, 0), model.known.sum() / 50))
    return replace(coding, diagonals=coding.diagonals * factor, covariances=coding.covariances * factor)


class Fit(NamedTuple):
    coding: Coding
    summaries: Summaries
    is_unsettled: np.ndarray
    """The features whose noise levels were still falling."""
    model: Model
    """What the last pass has made of the coding's model."""


def is_costly(coding: Coding) -> bool:
    """Tell whether the samples with a Gram matrix of their own take a good part of a second at each pass."""
    return len(coding.covariances) * len(coding.model.noise) * coding.model.rank**2 > 2**29


def refit(
    model: Model,
    samples: Samples,
    tolerance: float,
    constraint: Constraint,
    is_exact: bool = False,
    coder: Callable[[Model, np.ndarray], Coding] = code_tempered,
) -> Fit:
    """Until the noise levels settle on the whole."""
    for passes in range(_MOST_PASSES):
        report(model.rank)
        coding = coder(model, samples.values)
        summaries = summarise(coding)
        model = update(coding.model, summaries, constraint, OwnGrams.of(coding, is_exact))[0]
        model = _narrowed(model, coding, summaries, samples)
        change = np.log(model.noise / coding.model.noise)
        is_falling, tolerance = change < -0.4, max(tolerance, ROUGH * is_costly(coding))
        if passes and abs(change.mean()) < tolerance and is_falling.mean() <= tolerance:
            break
    return Fit(coding, summaries, is_falling, model)
