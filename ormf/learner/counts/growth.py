"""Growth for counts: new features, and atoms for new kinds of sample."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from ormf.batches import with_values
from ormf.learner.counts.em import CountCoder, refit
from ormf.learner.counts.model import CountModel, CountSummaries
from ormf.learner.counts.start import start
from ormf.learner.misfits import Misfits

_WORST, _PASSES = 512, 12
_CLEAR_GAIN, _CLEAR_SHARE = 20.0, 0.1  # of a sample's deviance; chance gains 20 once in 100,000 times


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


def _deviances(model: CountModel, rows: csr_array) -> np.ndarray:
    coder = CountCoder(model)
    return coder.deviances(coder(rows))


def _with_features(model: CountModel, rows: csr_array, which: np.ndarray) -> CountModel:
    """They begin with the same share in all atoms."""
    depths, part = CountCoder(model)(rows).codes.sum(axis=1) * model.unit, rows[:, which]
    atoms = model.atoms.copy()
    part.data = np.nan_to_num(part.data)
    atoms[:, which] = part.sum(axis=0) / max(depths.sum(), model.unit)
    return replace(model, atoms=atoms, known=model.known | which)


def _with_atoms(model: CountModel, rows: csr_array, max_rank: int, rng: np.random.Generator) -> CountModel:
    """Half of the rows are fitted by themselves. An atom of theirs is added if some of the others clearly need it."""
    fresh, others = start(rows[::2], None, max_rank, rng).model, rows[1::2]
    # How badly a burst is fitted must not decide.
    coding = CountCoder(model.extended(fresh.atoms))(others)
    others = with_values(others, np.where(coding.kept < coding.counts.data, np.nan, others.data))
    before = _deviances(model, others)
    for atom in fresh.atoms[np.argsort(-fresh.mean)] * model.known:
        if model.rank == max_rank or not atom.any():
            break
        grown = model.extended(atom[None] / atom.sum())
        after = _deviances(grown, others)
        clear = np.maximum(_CLEAR_GAIN, _CLEAR_SHARE * before)
        if np.sum(before - after > clear) >= 3 + 2 * np.sum(after - before > clear):
            model, before = grown, after
    return model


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
        grown = _with_atoms(grown, rows[np.argsort(-misfits.losses, kind="stable")[:_WORST]], max_rank, rng)
    return (
        None if grown is model else refit(grown, rows, _PASSES, summaries.extended(grown.rank - model.rank))
    )
