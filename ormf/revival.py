"""Idle atoms put to work when a minibatch shows something that the dictionary lacks.

A robust learner is deaf to news: a new kind of sample looks like outliers, and outliers teach nothing. So a
surprising minibatch is factorized on its own, and its atoms take the place of any that only fit noise.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ormf import start
from ormf.pilot import fit_pilot

if TYPE_CHECKING:
    from ormf.learner import Learner

_FEWEST_SAMPLES = 16
_HEAD_START = 0.05
# In multiples of the energy that noise reaches: an atom below the first gives way to one above the second.
_IDLE = 1.3
_ABOVE_NOISE = 4.0
_IDLE_SPARE = 10  # squared noise levels for each feature


def _noise_energy(n_features: int, n_samples: int) -> float:
    """The energy for each sample, in squared noise levels, that the best atom finds in pure noise."""
    return float(1 + np.sqrt(n_features / n_samples)) ** 2


def _idle(learner: Learner) -> list[int]:
    """Atoms that carry no more than noise, and spare ones that carry little or repeat another, weakest first."""
    geometry = learner.geometry
    energy = np.diag(learner.moments) * np.diag(geometry.gram) * (learner.unit / geometry.noise) ** 2
    noise = _IDLE * _noise_energy(geometry.n_features, min(learner.n_seen, 512))
    idle = energy < np.where(learner.spare, max(_IDLE_SPARE * geometry.n_features, noise), noise)
    idle |= learner.spare & geometry.twins
    return [k for k in np.argsort(energy, kind="stable").tolist() if idle[k]]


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
        learner.spare[slots] = False
        learner.forget(np.array(slots))
        # Coding has to expect codes of this size, or it would take them for outliers once more.
        learner.moments[slots, slots] = _HEAD_START * np.mean(
            (pilot.codes[:, sources] / learner.unit) ** 2, axis=0
        )
    return bool(sources)
