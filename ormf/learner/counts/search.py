"""What the search for the rank proposes for counts, and how well each proposal predicts hidden samples.

Hiding entries would fill up a sparse matrix. So whole samples are hidden, and each part of their features is
predicted from the other parts.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from ormf.batches import compressed, with_values
from ormf.kernels.counts import rates_at
from ormf.kernels.threads import map_pieces
from ormf.learner.counts.em import CountCoder, refit
from ormf.learner.counts.model import CountModel, CountSummaries
from ormf.learner.counts.seeding import cluster_sums, sample_numbers, spectrum, tilts
from ormf.learner.search import Rule

_HIDDEN_EVERY, _FOLDS = 4, 8
_PASSES, _SWEEPS = 20, 20
_CLEARLY = 1.25
_LEAST_SHARE = 0.005
"""In real counts the directions have no end, so an atom must save this share of the deviance."""


def with_concentration(model: CountModel, counts: csr_array) -> CountModel:
    """Fit `concentration`, so that the deepest third of the samples stray as far as the shallowest third."""
    if (some := counts[:: 1 + counts.shape[0] // 1024]).shape[0] < 16:
        return model
    coding = (coder := CountCoder(model))(some, sweeps=_SWEEPS)
    losses = coder.losses(
        replace(coding, counts=with_values(some, np.minimum(coding.counts.data, coding.kept)))
    )
    depths = coding.codes @ model.atoms.sum(axis=1) * coding.units
    thirds = np.array_split(np.argsort(depths), 3)[::2]
    (low, high), (shallow, deep) = (
        [float(np.median(each[third])) for third in thirds] for each in (losses * coding.units, depths)
    )
    is_finite = high > _CLEARLY * low and deep > 2 * shallow > 0
    found = max((low * deep - high * shallow) / (high - low), shallow) if is_finite else np.inf
    return replace(model, concentration=found)


@dataclass(frozen=True)
class CountTrial:
    """Each array has an item for each stored entry of the hidden samples."""

    model: CountModel
    events: np.ndarray
    """The entry's count in independent events, less most of a burst."""
    shares: np.ndarray
    """Its predicted share of the counts of its fold."""
    deviance: float
    """That of the hidden samples, in nats."""

    @property
    def rank(self) -> int:
        return self.model.rank

    def gain_over(self, present: CountTrial) -> float:
        fee = _LEAST_SHARE * min(self.deviance, present.deviance) * (self.rank - present.rank)
        return float(np.maximum(self.events, present.events) @ np.log(self.shares / present.shares)) - fee


@dataclass(frozen=True)
class CountSearch:
    seen: csr_array
    hidden: csr_array
    folds: np.ndarray
    """The fold of each feature."""
    past: CountSummaries | None
    """Of earlier samples, which the first atoms must go on fitting."""
    rule: Rule
    max_rank: int
    rng: np.random.Generator

    @classmethod
    def on(
        cls, counts: csr_array, max_rank: int, rng: np.random.Generator, past: CountSummaries | None = None
    ) -> CountSearch:
        n_samples, n_features = counts.shape
        is_hidden = rng.permutation(n_samples) % _HIDDEN_EVERY == 1
        rule = Rule(np.count_nonzero(np.bincount(counts.indices)) / _HIDDEN_EVERY, n_samples)
        folds = rng.permutation(n_features) % _FOLDS
        return cls(counts[~is_hidden], counts[is_hidden], folds, past, rule, max_rank, rng)

    def refitted(self, model: CountModel) -> CountTrial:
        past = self.past and self.past.extended(model.rank - len(self.past.mean))
        model = refit(model, self.seen, _PASSES, past)[0]
        coder, hidden = CountCoder(model), self.hidden
        whole, rows, shares = coder(hidden, sweeps=_SWEEPS), sample_numbers(hidden), np.ones(hidden.nnz)

        def predict(fold: int) -> None:
            is_in = self.folds == fold
            blind = CountCoder(replace(model, atoms=model.atoms * ~is_in, known=model.known & ~is_in))
            codes, which = blind(hidden, sweeps=_SWEEPS).codes + 1e-20, is_in[hidden.indices]
            rates = rates_at(rows[which], hidden.indices[which], codes, coder.atoms)
            shares[which] = rates / (codes @ (coder.atoms @ is_in))[rows[which]]

        map_pieces(predict, range(_FOLDS))
        events = np.where(np.isnan(whole.counts.data), 0, whole.kept * coder.worth[hidden.indices])
        return CountTrial(model, events, np.maximum(shares, 1e-7), coder.deviances(whole).sum() / 2)

    def more(self, is_wide: bool, present: CountTrial) -> CountTrial | None:
        """Propose the clusters that fit worst: of all samples less their bursts, or if `is_wide` of the worst
        samples as they are, which shows a kind that is all bursts."""
        model, coder = present.model, CountCoder(present.model)
        count = min(1 + model.rank // (8 if is_wide else 3), self.max_rank - model.rank)
        coding = coder(self.seen, sweeps=_SWEEPS)
        counts, losses = coding.counts.data, coder.losses(coding)
        is_kept = counts == (counts if is_wide else coding.kept)
        samples, n_clusters = (
            with_values(self.seen, np.where(is_kept, counts, coding.rates)),
            2 * (model.rank + count),
        )
        if is_wide:
            n_poor = min(8 * count, np.count_nonzero(losses > 2 * np.quantile(losses, 0.25) + 1))
            samples, n_clusters = samples[np.argsort(-losses, kind="stable")[:n_poor]], 2 * count
        if count < 1 or samples.shape[0] < 2:
            return None
        points, strengths = spectrum(samples, n_clusters + 4, self.rng)
        if not (is_wide or (strengths[model.rank :] ** 2 > _CLEARLY).any()):
            return None
        sums = cluster_sums(samples, points, n_clusters, self.rng)
        coder = CountCoder(replace(model, unit=1.0, dispersion=coder.dispersion, concentration=np.inf))
        coding = coder(compressed(sums), sweeps=4)  # so few that nothing is taken for a burst
        worst = np.argsort(-coder.deviances(coding), kind="stable")[:count]
        atoms = np.maximum(sums - coding.codes @ model.atoms / 2, 0)[worst] * model.known
        atoms /= atoms.sum(axis=1, keepdims=True) + 1e-300
        return self.refitted(model.extended(atoms + model.atoms.mean(axis=0) / 10))

    def split(self, present: CountTrial) -> CountTrial | None:
        """Propose to halve the atoms that differ most between samples. Parts that come together share one at first."""
        model, coder = present.model, CountCoder(present.model)
        if (count := min(1 + model.rank // 4, self.max_rank - model.rank)) < 1:
            return None
        coding, events = coder(self.seen, sweeps=_SWEEPS), (coder.atoms * coder.worth).astype(np.float32)
        ratios = np.where(np.isnan(coding.counts.data), 1, coding.kept / coding.rates)
        found = tilts(with_values(self.seen, ratios), coding.codes, events, self.rng)
        strengths = np.sqrt(np.vecdot(found**2, events)) + 1e-30
        which, atoms = np.argsort(-strengths, kind="stable")[:count], model.atoms.copy()
        change = 0.8 * np.tanh(found[which] / strengths[which, None]) * atoms[which]
        atoms[which] -= change
        return self.refitted(replace(model, atoms=atoms).extended(model.atoms[which] + change))

    def fewer(self, present: CountTrial) -> CountTrial | None:
        """Propose to drop the new atom that the others can best stand in for."""
        model, n_old = present.model, len(self.past.mean) if self.past else 0
        if model.rank == n_old:
            return None
        sizes = model.atoms.sum(axis=1) + 1e-300
        roots = np.sqrt(model.atoms / sizes[:, None])
        alone = model.mean * sizes / np.maximum(np.linalg.pinv(roots @ roots.T).diagonal(), 1)
        return self.refitted(
            model.turned(np.delete(np.eye(model.rank), n_old + alone[n_old:].argmin(), axis=0))
        )

    def best_from(self, model: CountModel) -> CountModel:
        """Growth leaves the old atoms whole. What surprises a model is mostly bursts, so it seeks those first."""
        clusters, bursts = partial(self.more, False), partial(self.more, True)
        proposers = (bursts, clusters) if self.past else (self.split, bursts, clusters)
        return self.rule.shrunk(self.rule.grown(self.refitted(model), *proposers), self.fewer).model
