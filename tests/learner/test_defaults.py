"""What the learner finds when it is told nothing."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from planted import plant, relative_error, subspace_error

from ormf import ORMF


def low_rank(model, data):
    return model.inverse_transform(model.transform(data))


def test_many_outliers_on_one_side_do_not_pull_a_wide_fit():
    truth = plant(n=1000, d=2500, rank=20, outliers=0.3, seed=4)
    assert relative_error(low_rank(ORMF().fit(truth.data), truth.data), truth.clean) < 0.002


@pytest.mark.parametrize(
    "case",
    [
        {"outliers": 0.0},
        {"outliers": 0.1},
        {"outliers": 0.3},
        {"outliers": 0.05, "gaps": 0.2, "by_class": True},
        {"outliers": 0.1, "noise": 0.0},
        {"n": 200, "d": 4000},
    ],
    ids=str,
)
def test_rank_low_rank_part_and_outliers_are_found(case):
    truth = plant(**case)
    model = ORMF().fit(truth.data)
    codes, outliers = model.decompose(truth.data)
    assert model.n_components_ == 4
    assert model.rank_evidence_[3] > 10 > 3 > model.rank_evidence_[4]
    assert relative_error(codes @ model.components_, truth.clean) < 0.005
    assert np.mean((outliers != 0) != truth.is_outlier) < 0.002


def test_outliers_that_hide_in_each_others_gaps_get_no_atom():
    truth = plant(2000, 1500, 20, outliers=0.05, gaps=0.2, by_class=True, seed=6)
    assert ORMF().fit(truth.data).n_components_ == 20


def test_a_class_of_three_samples_gets_its_atom():
    truth = plant(n=400, d=600, outliers=0.05)
    truth.data[[50, 200, 350]] += 0.05 * np.random.default_rng(0).random(600)
    assert ORMF().fit(truth.data).n_components_ == 5


@settings(max_examples=6)
@given(st.sampled_from([1e-20, 1e-3, 6e4, 1e20]), st.integers(0, 100), st.booleans())
def test_scaled_data_gives_the_scaled_answer(scale, seed, nonneg):
    data = plant(n=700, seed=seed).data
    plain, scaled = ORMF(nonneg=nonneg).fit(data), ORMF(nonneg=nonneg).fit(data * scale)
    (codes, outliers), (scaled_codes, scaled_outliers) = plain.decompose(data), scaled.decompose(data * scale)
    assert relative_error(scaled_codes / scale @ scaled.components_, codes @ plain.components_) < 1e-3
    assert relative_error(scaled_outliers / scale, outliers) < 1e-3


def test_each_feature_has_its_own_unit_and_noise():
    rng = np.random.default_rng(0)
    clean = rng.normal(size=(2000, 3)) @ rng.normal(size=(3, 120))
    noise, unit = 10 ** rng.uniform(-2.5, -0.5, 120), 10 ** rng.uniform(-3, 4, 120)
    is_outlier = rng.random(clean.shape) < 0.03
    data = (clean + noise * (rng.normal(size=clean.shape) + 12 * is_outlier)) * unit
    model = ORMF().fit(data)
    assert model.n_components_ == 3
    assert np.quantile(np.abs(model.noise_ / (noise * unit) - 1), 0.9) < 0.2
    assert np.mean((model.decompose(data)[1] != 0) != is_outlier) < 0.002


def test_gaps_are_filled_and_never_outliers():
    truth = plant(gaps=0.1)
    data = truth.data.copy()
    data[5], data[:, 7], data[:, 150:], data[9, :60], data[11, 3] = np.nan, np.nan, np.nan, np.inf, -np.inf
    model = ORMF().fit(np.ma.masked_where(np.isnan(data), np.nan_to_num(data, nan=1e20, posinf=np.inf)))
    codes, outliers = model.decompose(data)
    assert not outliers[~np.isfinite(data)].any()
    filled, known = codes @ model.components_, np.ix_(np.arange(2000) != 5, np.r_[:7, 8:150])
    assert relative_error(filled[known], truth.clean[known]) < 0.005
    np.testing.assert_allclose(filled[5, 8:150], truth.clean[:, 8:150].mean(axis=0), atol=0.03)


def test_a_feature_that_appears_late_is_learned():
    truth = plant(n=3000)
    truth.data[:1500, :20] = np.nan
    model = ORMF(4).fit(truth.data[:1500]).partial_fit(truth.data[1500:])
    assert relative_error(low_rank(model, truth.data), truth.clean) < 0.005


@pytest.mark.parametrize("nonneg", [False, True])
def test_idle_atoms_are_revived_for_classes_that_come_later(nonneg):
    truth = plant(n=12_000, outliers=0.05, by_class=True)
    model = ORMF(4, nonneg=nonneg)
    for piece in np.array_split(truth.data, 50):
        model.partial_fit(piece)
    assert relative_error(low_rank(model, truth.data), truth.clean) < 0.01


def test_a_rare_large_code_is_not_taken_for_outliers():
    truth = plant(d=600)
    model = ORMF().fit(truth.data)
    loud = 50 * truth.atoms + truth.data[:4] - truth.clean[:4]
    assert relative_error(low_rank(model, loud), 50 * truth.atoms) < 1e-3


def test_wild_samples_and_entries_do_no_harm():
    truth = plant()
    truth.data[::50] = np.random.default_rng(0).normal(0, 1e6, (40, 200))
    truth.data[3::7, 11] = 1e30
    model = ORMF().fit(truth.data)
    assert model.n_components_ == 4
    assert subspace_error(model.components_, truth.atoms) < 0.005


def test_repeated_samples_do_not_raise_the_rank():
    truth = plant(n=100, d=1000, rank=3, outliers=0.01)
    model = ORMF().fit(np.tile(truth.data, (10, 1)))
    assert model.n_components_ == 3
    assert relative_error(low_rank(model, truth.data), truth.clean) < 0.005


@pytest.mark.parametrize(
    "case", [{"rank": 30, "gaps": 0.1}, {"rank": 20, "gaps": 0.2, "by_class": True}], ids=str
)
def test_a_high_rank_is_found(case):
    truth = plant(n=1500, d=800, outliers=0.05, **case)
    model = ORMF().fit(truth.data)
    assert model.n_components_ == case["rank"]
    assert relative_error(low_rank(model, truth.data), truth.clean) < 0.005


def test_a_half_life_follows_a_drift():
    rng = np.random.default_rng(0)
    first, last, along = (
        rng.normal(size=(3, 100)),
        rng.normal(size=(3, 100)),
        np.linspace(0, 1, 8000)[:, None],
    )
    codes = rng.normal(size=(8000, 3))
    data = (1 - along) * (codes @ first) + along * (codes @ last) + rng.normal(0, 0.05, (8000, 100))
    assert subspace_error(ORMF(3, half_life=150).fit(data).components_, last) < 0.06
    assert subspace_error(ORMF(3).fit(data).components_, last) > 0.2


def test_nonneg_finds_the_parts():
    truth = plant()
    model = ORMF(nonneg=True).fit(truth.data)
    assert model.components_.min() >= 0
    assert model.transform(truth.data).min() >= 0
    parts = truth.atoms / np.linalg.norm(truth.atoms, axis=1, keepdims=True)
    assert (parts @ model.components_.T).max(axis=1).min() > 0.99


def test_more_atoms_than_features_give_sparse_codes():
    rng = np.random.default_rng(0)
    atoms = rng.normal(size=(30, 20))
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    codes = rng.normal(size=(8000, 30)) * (rng.random((8000, 30)).argsort(axis=1) < 2)
    data = codes @ atoms + rng.normal(0, 0.02, (8000, 20))
    model = ORMF(30).fit(data)
    assert np.mean(np.abs(atoms @ model.components_.T).max(axis=1) > 0.97) > 0.8
    assert np.count_nonzero(model.transform(data), axis=1).mean() < 12
    assert relative_error(low_rank(model, data), codes @ atoms) < 0.25


@pytest.mark.parametrize("nonneg", [False, True])
def test_atoms_keep_their_order_and_sign(nonneg):
    data = plant(n=4000).data
    model = ORMF(nonneg=nonneg).fit(data[:1000])
    before = model.components_.copy()
    assert np.vecdot(before, model.partial_fit(data[1000:]).components_).min() > 0.99


def test_counts_are_factorized_rather_than_called_outliers():
    rng = np.random.default_rng(0)
    rates = np.eye(3)[rng.integers(3, size=2000)] @ rng.gamma(0.5, 0.6, (3, 300))
    counts = rng.poisson(rates).astype(np.float32)
    model = ORMF().fit(counts)
    codes, outliers = model.decompose(counts)
    assert relative_error(codes @ model.components_, rates) < 0.3
    assert np.mean(outliers != 0) < 0.03


def test_flags_in_a_table_are_not_outliers():
    rng = np.random.default_rng(0)
    data = rng.normal(size=(2000, 2)) @ rng.normal(size=(2, 12)) + rng.normal(0, 0.1, (2000, 12))
    data[:, 0], data[:, 1] = rng.random(2000) < 0.4, 7
    assert np.mean(ORMF().fit(data).decompose(data)[1] != 0, axis=0).max() < 0.02
