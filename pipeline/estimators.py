"""A store as a scikit-learn estimator, and an estimator as the model of `apply`."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from dataclasses import asdict

import numpy as np
from sklearn.utils.validation import check_is_fitted

from ormf.errors import OrmfError
from ormf.estimator import ORMF
from ormf.pipeline.changes.continuity import stored_features
from ormf.pipeline.jobs import given
from ormf.pipeline.jobs.matrix import MatrixJob
from ormf.pipeline.store.commit import Commit
from ormf.pipeline.store.places import Place


def load_estimator(path: str | os.PathLike[str]) -> ORMF:
    """The latest dictionary of a result of `factorize`, as a fitted estimator. Its features are flat, in C order."""
    commit = Commit.at(path)
    record, names = commit.record, stored_features(commit)
    if record.kind != MatrixJob.kind or record.settings.get("tensor"):
        raise OrmfError(f"{commit.place.label} holds no plain matrix dictionary; give a result of factorize.")
    job = given.frozen_job(commit)
    chosen = asdict(job.learner.settings)
    chosen["n_components"], chosen["random_state"] = chosen.pop("rank"), chosen.pop("seed")
    estimator = ORMF(**{name: chosen[name] for name in ORMF().get_params().keys() & chosen})
    estimator._adopt(job.learner, job.encoder)
    estimator.n_features_in_ = record.n_features
    if names:
        estimator.feature_names_in_ = np.array(names, object)
    return estimator


def as_store(estimator: ORMF) -> AbstractContextManager[Place]:
    """Make a temporary result with the estimator's dictionary."""
    check_is_fitted(estimator)
    shape, names = (estimator.n_features_in_,), getattr(estimator, "feature_names_in_", None)
    return given.as_store(estimator._learner, estimator._encoder, shape, names, "the estimator")
