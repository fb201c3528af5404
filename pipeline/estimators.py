"""A store as a scikit-learn estimator, and an estimator as the model of `apply`."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from ormf.errors import OrmfError
from ormf.estimator import ORMF
from ormf.learner.stream import Progress
from ormf.pipeline.changes.continuity import stored_features
from ormf.pipeline.engine.job import Learned
from ormf.pipeline.engine.run import run_job
from ormf.pipeline.jobs.matrix import MatrixJob
from ormf.pipeline.options import FactorizeOptions
from ormf.pipeline.sources import open_source
from ormf.pipeline.store.commit import Commit
from ormf.pipeline.store.places import Place, place_of
from ormf.pipeline.store.record import Record
from ormf.pipeline.store.states import StateFolder


def load_estimator(path: str | os.PathLike[str]) -> ORMF:
    """The latest dictionary of a result of `factorize`, as a fitted estimator. Its features are flat, in C order."""
    commit = Commit.at(path)
    record, names = commit.record, stored_features(commit)
    settings = {
        each.name: record.settings[each.name]
        for each in fields(FactorizeOptions)
        if each.name in record.settings
    }
    if record.kind != MatrixJob.kind or settings.get("tensor"):
        raise OrmfError(f"{commit.place.label} holds no plain matrix dictionary; give a result of factorize.")
    with open_source(np.broadcast_to(np.float32(0), (max(record.rank, 2), record.n_features))) as blank:
        job = MatrixJob(blank, FactorizeOptions(**settings))
        job.plan = record.plan
        job.load(StateFolder(commit.place, str(record.position.frozen_state)))
    chosen = asdict(job.learner.settings)
    chosen["n_components"], chosen["random_state"] = chosen.pop("rank"), chosen.pop("seed")
    estimator = ORMF(**{name: chosen[name] for name in ORMF().get_params().keys() & chosen})
    estimator._adopt(job.learner, job.encoder)
    estimator.n_features_in_ = record.n_features
    if names:
        estimator.feature_names_in_ = np.array(names, object)
    return estimator


@contextmanager
def as_store(estimator: ORMF) -> Iterator[Place]:
    """A temporary result with the estimator's dictionary, and only its mean for samples."""
    check_is_fitted(estimator)
    learner, encoder = estimator._learner, estimator._encoder

    class Adopting(MatrixJob):
        def learn(self, start: int, stop: int) -> Generator[Learned]:
            self.progress = Progress(learner, encoder, encoder.calibration)
            yield Learned(stop, True)

        def alerts(self, place: Place, record: Record) -> None:
            """These samples are no history."""

    mean = np.broadcast_to(
        encoder.model.mean @ encoder.model.atoms, (max(encoder.rank, 2), estimator.n_features_in_)
    )
    names = getattr(estimator, "feature_names_in_", None)
    with TemporaryDirectory() as folder:
        samples = mean if names is None else pd.DataFrame(mean, columns=names)
        run_job(Adopting, samples, f"{folder}/model", FactorizeOptions(**asdict(learner.settings)))
        place = place_of(f"{folder}/model")
        place.label = "the estimator"  # a later run must name the same model
        yield place
