"""From settings and some samples to a learner: which likelihood, which back end, and which kind of step."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import issparse

from ormf.errors import OrmfError
from ormf.kernels.reference import Array
from ormf.learner.backends import Backend, Cpu
from ormf.learner.counts.em import CountCoder
from ormf.learner.counts.recognition import are_counts
from ormf.learner.encoding import too_large
from ormf.learner.likelihoods.base import Likelihood
from ormf.learner.likelihoods.gaussian import Gaussian
from ormf.learner.likelihoods.poisson import Poisson
from ormf.learner.method import Method
from ormf.learner.online import Learner
from ormf.learner.sparse import ExactLearner, SparseLearner
from ormf.settings import LearnerSettings


def find_backend(device: str) -> type[Backend]:
    if device == "cpu":
        return Cpu
    if device != "cuda":
        raise OrmfError(f"There is no device {device!r}; choose cpu or cuda.")
    try:
        from ormf.learner import gpu
    except ImportError:
        raise OrmfError(
            "Device cuda needs JAX: install ormf's cuda12 or cuda13 extra, or use device cpu."
        ) from None
    gpu.device()
    return gpu.Gpu


def likelihood_for(
    settings: LearnerSettings, n_features: int, backend: type[Backend] = Cpu
) -> Likelihood[Any, Any]:
    """Settings that leave the noise open give the Gaussian."""
    if settings.noise == Poisson.name:
        return Poisson(backend.count_coder or CountCoder)
    return Gaussian(Method.of(settings, n_features), backend)


def learner_type(settings: LearnerSettings, n_features: int) -> type[Learner]:
    return ExactLearner if settings.exact else SparseLearner if settings.in_ball(n_features) else Learner


def with_noise_for(settings: LearnerSettings, samples: Array) -> LearnerSettings:
    """Choose the likelihood that suits these samples, unless one was given."""
    if settings.noise != "auto":
        return settings
    may_count = settings.allows_poisson and not settings.in_ball(samples.shape[1])
    return replace(
        settings, noise=Poisson.name if may_count and are_counts(samples, settings.nonneg) else Gaussian.name
    )


def _check(pilot: Array, likelihood: Likelihood[Any, Any]) -> None:
    if issparse(pilot):
        pilot = np.r_[pilot.data, np.zeros(int(pilot.nnz < np.prod(pilot.shape)))]
    values = pilot.ravel()[:: 1 + 2 * (pilot.size // 200_000)]
    values = values[np.isfinite(values)].astype(np.float64)
    if not len(values) and not np.isfinite(pilot).any():
        raise OrmfError(
            "The samples hold only gaps (NaN or infinite); check the variable and its fill value."
        )
    if len(values):
        if np.median(np.abs(values)) > np.finfo(np.float32).max:
            raise too_large()
        likelihood.check(values)


def start_learner(
    settings: LearnerSettings, pilot: Array, backend: type[Backend] = Cpu, max_rank: int | None = None
) -> Learner:
    """Make a first model from `pilot`, as (samples, features). `max_rank` is the highest that memory allows."""
    settings, n_features = with_noise_for(settings, pilot), pilot.shape[1]
    likelihood = likelihood_for(settings, n_features, backend)
    _check(pilot if likelihood.keeps_sparse else likelihood.prepared(pilot), likelihood)
    max_rank = settings.rank or max_rank or n_features
    return learner_type(settings, n_features).started(settings, likelihood, pilot, max_rank)
