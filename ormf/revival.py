"""Idle atoms put to work when a minibatch shows something that the dictionary lacks.

A robust learner is deaf to news: a new kind of sample looks like outliers, and outliers teach nothing. So a
surprising minibatch is factorized on its own, and its atoms take the place of any that only fit noise.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ormf import start
from ormf.kernels.small import damped
from ormf.pilot import fit_pilot

if TYPE_CHECKING:
    from ormf.learner import Learner

_FEWEST_SAMPLES = 16
_ABOVE_NOISE = 4.0  # in energy, so twice the singular value that noise reaches


def _noise_energy(n_features: int, n_samples: int) -> float:
    """The energy for each sample, in squared noise levels, that the best atom finds in pure noise."""
    return float(1 + np.sqrt(n_features / n_samples)) ** 2


def _idle(learner: Learner) -> list[int]:
    """Atoms that carry no more than noise, beyond what the others could carry for them."""
    geometry, kept = learner.geometry, list(range(learner.rank))
    moments = learner.moments * (learner.unit / geometry.noise) ** 2
    limit = _ABOVE_NOISE * _noise_energy(geometry.n_features, min(learner.n_seen, 512))
    while kept:
        among = np.ix_(kept, kept)
        # An atom is spare if it lies in the span of the others, or if its codes follow from theirs.
        own_length = (
            1 / np.diag(np.linalg.inv(damped(geometry.gram[among]))) * (np.diag(geometry.gram)[kept] > 0)
        )
        energy = np.diag(moments)[kept] * (
            np.diag(geometry.gram)[kept] if learner.settings.nonneg else own_length
        )
        if energy.min() >= limit:
            break
        kept.pop(int(np.argmin(energy)))
    return [k for k in range(learner.rank) if k not in kept]


def revive_idle(learner: Learner) -> bool:
    """Returns whether any atom was replaced."""
    idle = _idle(learner)
    if not idle:
        return False
    shards, nonneg = learner.shards, learner.settings.nonneg
    rng = np.random.default_rng([learner.settings.seed, learner.n_steps])
    features = start.choose_features(shards, learner.n_features, rng)
    sample = start.gather_batch(shards, features)
    if len(sample) < _FEWEST_SAMPLES:
        return False
    pilot = fit_pilot(sample, None, nonneg, rng, max_rank=learner.rank)
    root_metric = np.sqrt(pilot.metric)
    known = np.delete(start.gather_atoms(shards, features), idle, axis=0) * root_metric
    news = (
        pilot.atoms * root_metric * np.sqrt(np.mean(pilot.codes**2, axis=0))[:, None] / pilot.weighting.noise
    )
    limit = _ABOVE_NOISE * _noise_energy(len(features), len(sample))
    sources: list[int] = []
    for _ in idle:
        beyond = news - np.linalg.lstsq(known.T, news.T, rcond=1e-8)[0].T @ known
        energy = np.vecdot(beyond, beyond)
        best = int(np.argmax(energy))
        if energy[best] < limit:
            break
        sources.append(best)
        known = np.vstack([known, news[best] / np.linalg.norm(news[best])])
    if sources:
        slots = idle[: len(sources)]
        shards.map(start.replace_atoms, pilot, nonneg, slots, sources)
        learner.forget(np.array(slots))
    return bool(sources)
