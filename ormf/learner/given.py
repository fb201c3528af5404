"""A learner for atoms that the user gives. Only the noise and the prior of the codes come from the samples."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import issparse

from ormf.batches import dense
from ormf.kernels.reference import Array
from ormf.learner.choosing import likelihood_for
from ormf.learner.constraints import Constraint
from ormf.learner.counts import em
from ormf.learner.counts.model import CountModel, CountSummaries
from ormf.learner.counts.recognition import STRAY, are_counts
from ormf.learner.counts.search import with_concentration
from ormf.learner.counts.start import first_model
from ormf.learner.domain import Domain
from ormf.learner.fitting import ROUGH, Samples, refit
from ormf.learner.likelihoods.gaussian import Gaussian
from ormf.learner.likelihoods.poisson import Poisson
from ormf.learner.misfits import Misfits
from ormf.learner.model import Model
from ormf.learner.online import Learner
from ormf.learner.per_feature import without_cache
from ormf.learner.ridge import Atoms
from ormf.learner.summaries import OwnGrams, Summaries
from ormf.settings import LearnerSettings


@dataclass(frozen=True)
class _Held(Constraint):
    def fit_atoms(self, model: Model, summaries: Summaries, own: OwnGrams | None) -> Atoms:
        return Atoms(model.atoms, model.posterior_covariance, model.atom_covariance, 0.0)


def _gaussian(atoms: np.ndarray, values: np.ndarray) -> tuple[Model, Summaries, bool]:
    """Also tell whether the codes are amounts: whether neither they nor the atoms are more than slightly negative."""
    samples = Samples.of(values)
    tame = np.where(np.isnan(samples.values), samples.centre, np.clip(samples.values, *samples.extremes))
    codes = np.linalg.lstsq(atoms[:, samples.known].T, tame[:, samples.known].T)[0].T
    noise = np.maximum(samples.first_model().noise, np.median(np.abs(tame - codes @ atoms), axis=0))
    model = Model.certain(atoms, noise, samples.floor, samples.known)
    model = model.with_codes(codes.mean(axis=0), codes.T @ codes / len(codes))
    coding, summaries, _, model = refit(model, samples, ROUGH / 4, _Held())
    # Each atom is lent one sample of its own, so that it can serve even if these samples have none of it.
    lengths = np.linalg.norm(atoms * samples.known / model.noise, axis=1) + 1e-300
    usual = np.linalg.norm(model.root @ (atoms * samples.known / model.noise)) * atoms.any(axis=1) / lengths
    model = model.with_codes(model.mean, model.covariance + np.diag(usual**2) / len(values))
    shares = [
        np.sum(np.minimum(e, 0) ** 2) / (np.sum(e**2) + 1e-300) for e in (atoms, coding.codes * lengths)
    ]
    return replace(model, is_given=True), summaries, bool(shares[0] < STRAY and shares[1] < 10 * STRAY)


def _poisson(atoms: np.ndarray, counts: Array) -> tuple[CountModel, CountSummaries]:
    model = first_model(counts, atoms)
    for _ in range(4):
        coder = em.CountCoder(model := with_concentration(model, counts))
        summaries = coder.summarise(coder(counts))
        model = replace(em.update(model, summaries)[0], atoms=model.atoms)
    return model, summaries


def learner_of(atoms: np.ndarray, pilot: Array) -> Learner:
    """Fit (samples, features) by `atoms`, as (rank, features). A feature that is NaN in any atom is left out.

    Whole numbers are also taken for counts if each atom is a distribution over the features, as a signature is."""
    is_covered, rank = np.isfinite(atoms).all(axis=0), len(atoms)
    atoms, values = (
        np.where(is_covered, atoms, 0.0),
        pilot.data if issparse(pilot) else pilot[np.isfinite(pilot)],
    )
    sums = atoms.sum(axis=1)
    is_counted = (
        (values % 1 == 0).all() and values.min(initial=0) >= 0 and np.allclose(sums[sums > 0], 1, 0.1)
    )
    model: Model | CountModel
    if atoms.min() >= 0 and (is_counted or are_counts(pilot, seeks_parts=True)):
        settings, domain, counts = LearnerSettings(noise=Poisson.name), Domain(), Poisson().prepared(pilot)
        counts.data[~is_covered[counts.indices]] = np.nan
        model, count_summaries = _poisson(atoms, counts)
        summaries: Summaries | CountSummaries = count_summaries
        model = replace(model, known=model.known & is_covered)
    else:
        domain = Domain().extended(pilot := np.where(is_covered, dense(pilot), np.float32(np.nan)))
        model, summaries, nonneg = _gaussian(atoms, domain.readings(pilot))
        settings = LearnerSettings(nonneg=nonneg, noise=Gaussian.name)
    likelihood, misfits = likelihood_for(settings, len(is_covered)), Misfits.none(len(is_covered))
    model = likelihood.restored(**without_cache(model))
    return Learner(settings, likelihood, model, summaries, misfits, rank, rank, pilot.shape[0], domain=domain)
