"""The rule for the rank, and the hidden data that it goes by."""

import numpy as np
import pytest
from planted import plant, relative_error
from scipy.ndimage import gaussian_filter

from ormf import ORMF
from ormf.kernels.threads import limit_threads
from ormf.learner.choosing import start_learner
from ormf.learner.constraints import FREE
from ormf.learner.fitting import Samples, refit
from ormf.learner.holdout import like_gaps
from ormf.learner.model import Model
from ormf.settings import LearnerSettings


def low_rank(model, data):
    return model.inverse_transform(model.transform(data))


def smooth(rng, shape, width):
    field = gaussian_filter(rng.normal(size=shape), (0, width, width)).reshape(shape[0], -1)
    return field / field.std()


def sensors(count=1000, seed=0):
    rng = np.random.default_rng(seed)
    clean = rng.normal(size=(count, 2)) @ rng.normal(size=(2, 12)) + rng.uniform(20, 300, 12)
    return clean + rng.normal(0, 0.1, clean.shape), clean, rng


def test_what_is_hidden_has_the_shape_of_the_gaps():
    rng = np.random.default_rng(0)
    is_gap = np.repeat(rng.random((64, 30)) < 0.1, 20, axis=0)
    is_gap[rng.random(1280) < 0.05], is_gap[:, 0], is_gap[:1200, 1] = True, True, True
    hidden = like_gaps(is_gap, rng)
    assert not (hidden & is_gap).any()
    assert hidden.sum() == pytest.approx(0.1 * np.sum(~is_gap), rel=0.2)
    assert np.mean(hidden[1:][hidden[:-1]]) > 0.5
    assert np.sum((hidden | is_gap).all(axis=1) & hidden.any(axis=1)) > 10
    assert hidden[:, 1].sum() <= np.sum(~is_gap[:, 1]) / 2


@pytest.mark.parametrize("width", [3, 8, 400])
def test_without_gaps_stretches_of_features_are_hidden_and_hardly_a_whole_sample(width):
    hidden = like_gaps(np.zeros((2000, width), bool), np.random.default_rng(0))
    np.testing.assert_allclose(hidden.mean(axis=0), 0.1, atol=0.03)
    assert hidden.all(axis=1).mean() < 0.005
    assert width < 400 or np.mean(hidden[:, 1:][hidden[:, :-1]]) > 0.7


def test_the_error_on_what_was_set_aside_is_that_in_the_real_gaps():
    data, _, rng = sensors(3000)
    is_gap = (rng.random((3000, 1)) < 0.1) & (rng.random(data.shape) < 0.9)
    model = ORMF().fit(np.where(is_gap, np.nan, data))
    real = np.sqrt(np.mean((low_rank(model, np.where(is_gap, np.nan, data)) - data)[is_gap] ** 2))
    assert real > 0.5
    assert model._learner.held_out[0] == pytest.approx(real, rel=0.2)


def test_odd_columns_leave_the_sensors_as_they_are():
    data, clean, rng = sensors()
    rain, prices = rng.exponential(2, 1000) * (rng.random(1000) < 0.1), rng.lognormal(3, 1.5, 1000)
    modes, counter = rng.choice([1, 2, 7, 50], 1000, p=[0.94, 0.03, 0.02, 0.01]), np.arange(1000) * 97
    for column in (rain, prices, modes, counter):
        model = ORMF().fit(table := np.c_[data, column])
        assert model.n_components_ == 3
        assert np.std(low_rank(model, table)[:, :12] - clean) < 0.045


@pytest.mark.parametrize(("share", "size"), [(0.1, 1e6), (0.3, 30), (0.3, 1e3), (0.3, 1e12)])
def test_gross_outliers_of_any_size_leave_the_rank_and_the_fit(share, size):
    data, clean, rng = sensors()
    is_outlier = rng.random(data.shape) < share
    data += is_outlier * size * rng.uniform(0.5, 1.5, data.shape)
    model = ORMF().fit(data)
    assert model.n_components_ == 3
    assert np.quantile(np.abs(low_rank(model, data) - clean)[is_outlier.sum(axis=1) <= 4], 0.9) < 0.1


@pytest.mark.parametrize("seed", range(2))
def test_a_strong_pattern_in_the_last_few_samples_becomes_an_atom(seed):
    rng = np.random.default_rng(seed)
    data = rng.normal(size=(4000, 2)) @ rng.normal(size=(2, 60)) + rng.normal(0, 0.1, (4000, 60))
    data[-8:] += np.outer(rng.uniform(20, 40, 8), rng.normal(size=60))
    encoder = start_learner(LearnerSettings(), data[:2000]).step(data[2000:]).encoder
    assert encoder.rank == 3
    assert np.std(encoder.codes(data[-8:]) @ encoder.dictionary - data[-8:]) < 0.2


def test_a_few_wide_samples_are_not_each_copied_into_an_atom():
    """Each shadow is shared by the two or three samples with the nearest light."""
    rng, lights = np.random.default_rng(0), np.linspace(0, 1, 48)[:, None]
    shadows = np.abs(lights - rng.random(1500)) < 0.04
    data = (
        rng.normal(size=(48, 3)) @ rng.normal(size=(3, 1500)) - 0.4 * shadows + rng.normal(0, 0.1, (48, 1500))
    )
    assert 3 <= ORMF().fit(data).n_components_ <= 6
    assert ORMF(12).fit(data).components_.any(axis=1).all()


def test_a_costly_search_follows_a_high_rank_to_its_end_but_not_an_endless_trail(monkeypatch):
    monkeypatch.setattr("ormf.learner.rank.matrix.is_costly", lambda coding: True)
    rng = np.random.default_rng(0)
    data = rng.normal(size=(400, 40)) @ rng.normal(size=(40, 330)) + rng.normal(0, 0.1, (400, 330))
    assert ORMF().fit(data).n_components_ == 40
    assert ORMF().fit(np.maximum(smooth(rng, (400, 12, 12), 2.5), 0)).n_components_ < 54


def test_features_whose_noise_is_alike_count_as_fewer_where_there_are_gaps():
    rng, shape = np.random.default_rng(0), (40, 40, 50)
    atoms, codes = smooth(rng, (2, 40, 50), 8), rng.normal(size=(40, 2))
    data = np.where(smooth(rng, shape, 2) < 0, np.nan, codes @ atoms + 0.3 * smooth(rng, shape, 2))
    samples = Samples.of(data)
    true = Model.certain(atoms, np.full(2000, 0.3), samples.floor, samples.known)
    coding = refit(true.with_codes(np.zeros(2), np.eye(2)), samples, 1, FREE).coding
    lift = coding.whitened.lift
    expected = np.trace(lift.T @ coding.covariance_matrices().mean(axis=0) @ lift)
    assert 1 / 3 < np.sum((coding.codes - codes) ** 2, axis=1).mean() / expected < 3


def test_the_start_does_not_depend_on_the_number_of_threads():
    truth = plant(600, 800, gaps=0.3)
    with limit_threads(1):
        alone = ORMF().fit(truth.data)
    np.testing.assert_array_equal(ORMF().fit(truth.data).components_, alone.components_)
    assert relative_error(low_rank(alone, truth.data), truth.clean) < 0.005
