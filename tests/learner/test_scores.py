"""The outlier score in a table, on shapes that one normal distribution does not describe."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from ormf import ORMF


def table(latent, seed=0):
    rng = np.random.default_rng(seed)
    return latent @ rng.normal(size=(latent.shape[1], 8)) + rng.normal(0, 0.3, (len(latent), 8))


def test_samples_in_the_empty_middle_of_a_ring_score_high():
    turns = np.random.default_rng(1).uniform(0, 2 * np.pi, 1000)
    latent, is_inside = 5 * np.c_[np.cos(turns), np.sin(turns)], np.arange(1000) < 20
    latent[is_inside] = 0
    data = table(latent)
    assert roc_auc_score(is_inside, -ORMF().fit(data).score_samples(data)) > 0.8


def test_outliers_that_are_alike_do_not_vouch_for_each_other():
    latent, is_outlier = np.random.default_rng(1).normal(size=(1000, 3)), np.arange(1000) < 150
    latent[is_outlier] = 3 + latent[is_outlier] / 10
    data = table(latent)
    assert roc_auc_score(is_outlier, -ORMF().fit(data).score_samples(data)) > 0.97


def test_a_column_that_is_first_observed_in_a_small_batch_leaves_ordinary_scores_near_one():
    data = table(np.random.default_rng(1).normal(size=(3300, 2))) + 1000
    data[:3000, 0] = np.nan
    model = ORMF().fit(data[:3000]).partial_fit(data[3000:])
    assert np.median(model.score_samples(data[3000:])) == pytest.approx(-1, abs=0.25)
