"""The first model for counts. Clusters of samples give the first atoms, and the search goes on from there."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from ormf.learner.counts.em import CountCoder, refit
from ormf.learner.counts.model import CountModel
from ormf.learner.counts.search import CountSearch, with_concentration
from ormf.learner.counts.seeding import cluster_sums, spectrum, without_bursts
from ormf.learner.first_fit import FirstFit

_LOOK, _MOST_PASSES = 24, 300


def first_model(counts: csr_array, atoms: np.ndarray) -> CountModel:
    """Make a model of `atoms`, as (rank, features). One count is 1, unless the values have been scaled."""
    (n_samples, n_features), positive = counts.shape, counts.data[counts.data > 0]
    unit = float(np.quantile(positive, 0.1, method="lower")) if (positive % 1).any() else 1.0
    known = np.bincount(counts.indices[np.isnan(counts.data)], minlength=n_features) < n_samples
    moments = np.full(len(atoms), 1.0), np.zeros((len(atoms), len(atoms)))
    return CountModel(atoms, np.full(n_features, unit), unit, known, *moments)


def start(counts: csr_array, rank: int | None, max_rank: int, rng: np.random.Generator) -> FirstFit:
    """Fit (samples, features) counts. With no `rank`, the search begins at the widest gap in their spectrum."""
    tamed = without_bursts(counts)
    points, strengths = spectrum(tamed, rank or _LOOK, rng)
    guess = rank or min(1 + int(np.argmax(np.r_[0, strengths[1:-1] / strengths[2:]])), max_rank)
    atoms = cluster_sums(tamed, points, guess, rng)
    atoms += 0.1 * atoms.mean(axis=0) * rng.uniform(0.9, 1.1, atoms.shape)  # no two alike, and none ruled out
    sizes = atoms.sum(axis=1) + 1e-300
    model = replace(first_model(counts, atoms / sizes[:, None]), mean=sizes / counts.shape[0])
    for _ in range(4):  # the dispersions make up for a wrong concentration, so they settle in turns
        model = with_concentration(refit(model, counts, 4)[0], counts)
        if model.concentration == np.inf:
            break
    if not rank and (search := CountSearch.on(counts, max_rank, rng)).hidden.nnz:
        model = search.best_from(model)
        # More atoms may explain all of the straying. Short of that they only copy deep samples, which hides it.
        if with_concentration(model, counts).concentration == np.inf:
            model = replace(model, concentration=np.inf)
        strengths = strengths if 2 * model.rank <= _LOOK else spectrum(tamed, 2 * model.rank, rng)[1]
    model, summaries = refit(refit(model, counts, _MOST_PASSES, is_sparse=True)[0], counts, 1)
    coder = CountCoder(model)
    loss = float(coder.losses(coder(counts[:: 1 + counts.shape[0] // 256])).mean())
    return FirstFit(
        model, summaries, np.arange(counts.shape[0]), loss, strengths[: 0 if rank else model.rank + 4]
    )
