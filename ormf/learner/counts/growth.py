"""Growth for counts: new features, and atoms for new kinds of sample."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from ormf.learner.counts.em import CountCoder, refit
from ormf.learner.counts.model import CountModel, CountSummaries
from ormf.learner.counts.search import CountSearch
from ormf.learner.misfits import Misfits

_WORST, _PASSES = 512, 12


def misfits_of(model: CountModel, batch: csr_array, losses: np.ndarray, summaries: CountSummaries) -> Misfits:
    """The second of its sums is the counts less the rates, with a burst as the least that one can be."""
    gaps = np.bincount(batch.indices[np.isnan(batch.data)], minlength=batch.shape[1])
    excess = summaries.surplus.sum(axis=0) + 6 * model.dispersion * (summaries.observed - summaries.weight)
    return Misfits(batch, losses, len(losses), np.stack([len(losses) - gaps, excess]))


def surprise(model: CountModel, summaries: CountSummaries, misfits: Misfits) -> np.ndarray:
    """By how many standard deviations each feature's total is off in these samples."""
    observed, excess = misfits.sums
    expected = observed * (model.mean @ model.atoms) / model.dispersion + 1
    apart = 2 * np.abs(np.sqrt(np.maximum(expected + excess / model.dispersion, 0)) - np.sqrt(expected))
    apart /= np.sqrt(1 + np.minimum(observed / np.maximum(summaries.observed, 1), 3))
    return np.where(~model.known & (observed > 0), np.inf, apart)


def _with_features(model: CountModel, rows: csr_array, which: np.ndarray) -> CountModel:
    """They begin with the same share in all atoms."""
    depths, part = CountCoder(model)(rows).codes.sum(axis=1) * model.unit, rows[:, which]
    atoms = model.atoms.copy()
    part.data = np.nan_to_num(part.data)
    atoms[:, which] = part.sum(axis=0) / max(depths.sum(), model.unit)
    return replace(model, atoms=atoms, known=model.known | which)


def review(
    model: CountModel,
    summaries: CountSummaries,
    misfits: Misfits,
    surprise: np.ndarray,
    max_rank: int,
    rng: np.random.Generator,
) -> tuple[CountModel, CountSummaries] | None:
    """The model with the features and atoms that the misfits call for, if any. `summaries` are without them."""
    misfits, which = misfits.worst(), np.isinf(surprise)
    rows = csr_array(misfits.rows)
    grown = _with_features(model, rows, which) if which.any() else model
    if model.rank < max_rank and rows.shape[0] > 5:
        worst = rows[np.argsort(-misfits.losses, kind="stable")[:_WORST]]
        atoms = CountSearch.on(worst, max_rank, rng, summaries).best_from(grown).atoms[model.rank :]
        grown = grown.extended(atoms) if len(atoms) else grown
    return (
        None if grown is model else refit(grown, rows, _PASSES, summaries.extended(grown.rank - model.rank))
    )
