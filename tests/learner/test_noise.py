"""Cleaning keeps what is real, and finds what is not."""

import numpy as np
import pytest
from columns import other, sound

from ormf import ORMF
from ormf.pipeline import factorize


def cleaned(data, model=None):
    model = model or ORMF().fit(data)
    codes, outliers = model.decompose(data)
    return np.where(outliers != 0, codes @ model.components_, data), outliers != 0


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", ["rain", "prices", "modes", "heater"])
def test_a_column_with_tails_of_its_own_keeps_its_total_and_gross_spikes_are_still_found(kind, seed):
    data = np.c_[sound(seed=seed)[0], other(kind, seed=seed)]
    spikes = np.arange(50, 2000, 50), np.arange(39) % 12
    data[spikes] += 20
    data[1001, 12] = 1e6
    values, is_outlier = cleaned(data)
    assert is_outlier[spikes].all() and is_outlier[1001, 12]
    assert np.delete(values[:, 12], 1001).sum() == pytest.approx(np.delete(data[:, 12], 1001).sum(), rel=0.02)


@pytest.mark.parametrize("kind", ["rain", "modes", "heater", "counter"])
def test_the_share_that_is_explained_is_true_of_the_sound_sensors(kind, tmp_path):
    outcome = factorize(np.c_[sound()[0], other(kind)], tmp_path / "out.zarr")
    assert float(outcome.facts["Explained"].split("%")[0]) > 80


def test_tails_are_remembered_through_dry_days():
    data = np.c_[sound(4000)[0], other("rain", 4000) * (np.arange(4000) // 1000 % 3 == 0)]
    model = ORMF().fit(data[:1000])
    for day in np.split(data[1000:3000], 10):
        model.partial_fit(day)
    assert cleaned(data[3000:], model)[0][:, 12].sum() == pytest.approx(data[3000:, 12].sum(), rel=0.02)


def test_noise_that_grows_with_the_level_is_no_outlier():
    rng = np.random.default_rng(0)
    clean = rng.lognormal(0, 1, (3000, 1)) * rng.uniform(1, 2, 30)
    is_spike = rng.random(clean.shape) < 0.005
    is_outlier = cleaned(clean * rng.lognormal(0, 0.1, clean.shape) + is_spike * (3 + 3 * clean))[1]
    assert is_outlier[(clean > np.quantile(clean, 0.95)) & ~is_spike].mean() < 0.01
    assert is_outlier[is_spike].mean() > 0.95


@pytest.mark.parametrize("code", [-9999, 0, 1e20, 17.5])
@pytest.mark.parametrize("share", [0.03, 0.3])
def test_scattered_codes_for_no_reading_are_replaced_whatever_their_size(code, share):
    data, clean = sound()
    is_code = np.random.default_rng(1).random(data.shape) < share
    values, is_outlier = cleaned(np.where(is_code, code, data))
    assert is_outlier[is_code].all()
    assert np.sqrt(np.mean((values - clean) ** 2)) < 0.11


@pytest.mark.parametrize("where", [np.s_[7::400], np.s_[:1200, 4]], ids=["whole rows", "most of a column"])
def test_a_customary_code_is_no_atom(where):
    data, clean = sound()
    data[where] = -9999
    values, is_outlier = cleaned(data)
    assert is_outlier[where].all() and np.abs(values - clean).max() < 15


def test_a_code_that_first_comes_later_is_no_atom():
    data, clean = sound()
    data[1500::25] = -9999
    model = ORMF().fit(data[:1400])
    rank = model.n_components_
    assert model.partial_fit(data[1400:]).n_components_ == rank
    assert np.abs(cleaned(data, model)[0] - clean).max() < 15


def test_a_pump_that_is_off_is_no_dropout():
    data, rng = sound()[0], np.random.default_rng(2)
    is_on = np.repeat(rng.random(100) < 0.7, 20)[:, None]
    data = np.c_[data, is_on * rng.normal([300, 40, 7], [1, 0.2, 0.05], (2000, 3))]
    for rows in data, rng.permutation(data):
        assert cleaned(rows)[1][:, 12:].mean() < 0.005


def test_vanes_around_north_keep_their_readings():
    rng = np.random.default_rng(0)
    data = (rng.normal(0, 25, (1500, 1)) + rng.normal(0, 3, (1500, 8))) % 360
    data[700, 2] = (data[700, 2] + 120) % 360
    is_outlier = cleaned(data)[1]
    assert is_outlier[700, 2] and is_outlier.sum() < 5


def test_faults_that_begin_where_a_heavy_tail_ends_are_found():
    rng, (data, _) = np.random.default_rng(0), sound(4000)
    tail = np.where(rng.random(4000) < 0.03, 2 ** rng.triangular(2, 2, 5, 4000), rng.normal(size=4000))
    is_fault = rng.random(4000) < 0.01
    is_outlier = cleaned(np.c_[data, np.where(is_fault, rng.uniform(40, 55, 4000), tail)])[1][:, 12]
    assert is_outlier[is_fault].mean() > 0.9 and is_outlier[~is_fault].mean() < 0.001
