"""Data as it really comes: with offsets, units, clouds, rare kinds of sample, and later surprises."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from planted import plant, relative_error
from scipy.ndimage import gaussian_filter

from ormf import ORMF, OrmfError


def low_rank(model, data):
    return model.inverse_transform(model.transform(data))


def gaussian(n, d, rank, noise, seed=0):
    rng = np.random.default_rng(seed)
    clean = rng.normal(size=(n, rank)) @ rng.normal(size=(rank, d))
    return clean + noise * rng.normal(size=(n, d)), clean


@pytest.mark.parametrize("seed", range(3))
def test_a_column_with_a_large_offset_is_fitted_and_its_dropout_found(seed):
    data, _ = gaussian(400, 12, 2, 0.05, seed)
    data[:, 10] = 1013 + np.random.default_rng(seed).normal(0, 0.1, 400)
    data[200, 10] = 900
    model = ORMF().fit(data)
    codes, outliers = model.decompose(data)
    assert model.n_components_ == 3
    assert np.abs(codes @ model.components_[:, 10] - 1013).max() < 0.2
    assert outliers[200, 10] == pytest.approx(-113, abs=0.2)
    assert np.count_nonzero(outliers) < 5


@pytest.mark.parametrize("seed", range(2))
def test_a_field_under_clouds_is_filled(seed):
    rng = np.random.default_rng(seed)
    modes = gaussian_filter(rng.normal(size=(4, 20, 25)), (0, 3, 3)).reshape(4, -1)
    clean = 285 + np.linspace(0, 10, 500) + rng.normal(size=(120, 4)) @ (modes / modes.std())
    cover = gaussian_filter(rng.normal(size=(120, 20, 25)), (0, 2, 2)).reshape(120, -1)
    is_cloud = cover < np.quantile(cover, 0.6)
    data = np.where(is_cloud, np.nan, clean + rng.normal(0, 0.1, clean.shape)).astype(np.float32)
    model = ORMF().fit(data)
    assert model.n_components_ == 5
    assert np.sqrt(np.mean((low_rank(model, data) - clean)[is_cloud] ** 2)) < 0.1


@pytest.mark.parametrize("seed", range(3))
def test_sensors_of_unlike_units_and_offsets_each_get_their_noise_level(seed):
    rng = np.random.default_rng(seed)
    noise, unit = 10 ** rng.uniform(-1.5, -0.5, 40), 10 ** rng.uniform(-3, 4, 40)
    data = (gaussian(6000, 40, 4, noise, seed)[0] + rng.normal(0, 300, 40)) * unit
    model = ORMF().fit(data)
    assert model.n_components_ == 5
    assert np.abs(model.noise_ / (noise * unit) - 1).max() < 0.25
    assert np.mean(model.decompose(data)[1] != 0) < 3e-4


@pytest.mark.parametrize("rank", [None, 4])
@pytest.mark.parametrize("offset", [1e5, 1e7, 1e9])
def test_a_spike_on_a_huge_offset_is_found(offset, rank):
    data, clean = gaussian(1500, 30, 3, 0.05)
    data[700, 4] += 20
    model = ORMF(rank).fit(data + offset)
    codes, outliers = model.decompose(data + offset)
    assert outliers[700, 4] == pytest.approx(20, abs=0.3)
    assert np.count_nonzero(outliers) < 15
    assert relative_error(codes @ model.components_ - offset, clean) < 0.02


def groups(seed, everywhere=True, n=2000, sizes=(0.5, 1.5)):
    rng = np.random.default_rng(seed)
    inside = np.arange(n)[:, None] * 10 // n == np.arange(500) // 50
    clean = inside * np.outer(rng.uniform(*sizes, n), rng.uniform(0.5, 1.5, 500))
    return clean + rng.normal(0, 0.02, clean.shape) * (inside | everywhere), clean


@pytest.mark.parametrize("everywhere", [True, False], ids=["noise everywhere", "zeros elsewhere"])
@pytest.mark.parametrize("sizes", [(0.5, 1.5), (1, 1)], ids=["of any size", "of one size"])
def test_groups_of_samples_on_their_own_features_are_atoms(everywhere, sizes):
    data, clean = groups(0, everywhere, sizes=sizes)
    model = ORMF().fit(data)
    assert model.n_components_ == 10
    assert relative_error(low_rank(model, data), clean) < 0.02


@pytest.mark.parametrize("nonneg", [False, True])
def test_the_rank_grows_as_new_groups_come(nonneg):
    data, clean = groups(1, n=6000)
    model, ranks = ORMF(nonneg=nonneg), []
    for piece in np.array_split(data, 20):
        ranks.append(model.partial_fit(piece).n_components_)
    assert ranks == np.repeat(np.arange(1, 11), 2).tolist()
    assert relative_error(low_rank(model, data), clean) < 0.02


@pytest.mark.parametrize(("seed", "width", "height"), [(0, 2.5, 1), (1, 1.2, 0.4), (2, 1.2, 4)])
def test_a_minority_phase_is_an_atom_and_cosmic_rays_are_outliers(seed, width, height):
    rng, channel = np.random.default_rng(seed), np.arange(600)

    def bands(*centres, width):
        return sum(np.exp(-0.5 * ((channel - centre) / width) ** 2) for centre in centres)

    phase = np.outer(
        (rng.random(2500) < 0.05) * rng.uniform(0.5, 1, 2500), height * bands(150, 420, width=width)
    )
    clean = rng.random((2500, 2)) @ [bands(100, 300, width=40), bands(250, 500, width=30)] + phase
    data = clean + rng.normal(0, 0.02, clean.shape)
    rows, places = rng.choice(2500, 200, replace=False), rng.integers(598, size=200)
    data[rows, places] += rng.uniform(2, 20, 200)
    data[rows, places + 1] += rng.uniform(1, 5, 200)
    model = ORMF().fit(data)
    codes, outliers = model.decompose(data)
    assert model.n_components_ == 3
    assert np.abs(codes @ model.components_ - clean)[phase > 0.3 * height].mean() < 0.02
    assert (outliers[rows, places] > 1.5).all()


@pytest.mark.parametrize(("n", "d", "rank"), [(3000, 20, 14), (3000, 1000, 100)])
def test_a_rank_has_no_cap(n, d, rank):
    data, clean = gaussian(n, d, rank, 0.05)
    model = ORMF().fit(data)
    assert model.n_components_ == rank
    assert relative_error(low_rank(model, data), clean) < 0.02


@pytest.mark.parametrize("pieces", [[12], [12, 13, 14, 40, 41, 200], [1, 2, 3]], ids=str)
def test_a_first_run_of_few_rows_does_not_fix_the_rank(pieces):
    data, clean = gaussian(3000, 60, 8, 0.05)
    model = ORMF()
    for piece in np.split(data, pieces):
        model.partial_fit(piece)
    assert model.n_components_ == 8
    assert relative_error(low_rank(model, data), clean) < 0.01


def test_a_new_kind_of_sample_is_learned_from_small_pieces():
    data, clean = gaussian(2400, 60, 3, 0.05)
    extra = gaussian(2400, 60, 1, 0, seed=5)[1] * (np.arange(2400) >= 2000)[:, None]
    model = ORMF().fit(data[:2000])
    before = model.components_.copy()
    for piece in np.array_split((data + extra)[2000:], 80):
        model.partial_fit(piece)
    assert model.n_components_ == 4
    assert np.vecdot(before, model.components_[:3]).min() > 0.99
    assert relative_error(low_rank(model, data + extra), clean + extra) < 0.02


@pytest.mark.parametrize("seed", range(8))
def test_spare_nonneg_atoms_do_no_harm(seed):
    rng = np.random.default_rng(seed)
    data = rng.random((500, 2)) @ rng.random((2, 30))
    model = ORMF(10, nonneg=True, random_state=seed).fit(data)
    assert model.components_.shape == (10, 30)
    assert relative_error(low_rank(model, data), data) < 0.01


def test_a_feature_that_was_never_observed_has_no_low_rank_part():
    data = plant(n=600).data + 280
    data[:, 7] = np.nan
    filled = low_rank(ORMF().fit(data), data)
    assert np.isnan(filled[:, 7]).all()
    assert np.isfinite(np.delete(filled, 7, axis=1)).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [1e-42, 1e-36, 1e30, 1e36, 2e37, 1e100])
def test_values_near_the_limits_of_float32_are_right_or_refused(scale):
    data, clean = gaussian(400, 100, 2, 0.01)
    data = (data * scale).astype(np.float32 if scale < 1e38 else np.float64)
    try:
        model = ORMF().fit(data)
        codes, outliers = model.decompose(data)
    except OrmfError as refusal:
        assert "scale them" in str(refusal)
        assert not 1e-37 < scale < 1e37
    else:
        assert relative_error(codes.astype(float) / scale @ model.components_, clean) < 0.01
        assert np.isfinite(outliers).all()


@pytest.mark.parametrize(("width", "rank"), [(3, 1), (6, 2), (8, 3), (10, 5)])
def test_a_narrow_table_gets_no_atom_for_a_wrong_noise_level(width, rank):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        clean = rng.normal(size=(3000, rank)) @ rng.normal(size=(rank, width))
        model = ORMF()
        codes = model.fit_transform(clean + rng.normal(0, 0.1, clean.shape))
        assert model.n_components_ == rank
        assert np.std(model.inverse_transform(codes) - clean) < 0.115 * np.sqrt(rank / width)


@pytest.mark.parametrize("seed", range(4))
def test_one_gross_outlier_in_a_narrow_table_is_blamed_on_its_own_feature(seed):
    rng = np.random.default_rng(seed)
    clean, noise = rng.normal(size=(5000, 4)) @ rng.normal(size=(4, 10)), 0.1 * rng.lognormal(0, 0.5, 10)
    is_outlier = rng.random(clean.shape) < 0.03
    data = clean + rng.normal(0, noise, clean.shape) + is_outlier * rng.uniform(5, 20, clean.shape)
    model = ORMF()
    error = np.std(model.inverse_transform(model.fit_transform(data)) - clean, axis=1)
    assert model.n_components_ == 4
    assert np.mean(error[is_outlier.sum(axis=1) == 1] > 0.5) < 0.04


def test_threads_may_share_a_model_and_it_keeps_no_samples():
    data = plant(n=3600).data
    model = ORMF().fit(data)
    size, pieces = len(pickle.dumps(model)), np.array_split(data, 40)
    with ThreadPoolExecutor(4) as pool:
        shared = list(pool.map(model.transform, pieces))
    np.testing.assert_array_equal(np.vstack(shared), np.vstack([model.transform(piece) for piece in pieces]))
    assert len(pickle.dumps(model)) < 1.01 * size < data.nbytes / 20


def test_regimes_fill_the_gaps_of_a_narrow_table():
    rng = np.random.default_rng(0)
    atoms = rng.normal(size=(5, 12))
    clean = (3 * rng.normal(size=(6, 5))[rng.integers(6, size=2000)] + rng.normal(0, 0.1, (2000, 5))) @ atoms
    is_gap = rng.random(clean.shape) < 0.5
    data = np.where(is_gap, np.nan, clean + rng.normal(0, 0.2, clean.shape))
    mean, covariance = clean.mean(axis=0), np.cov(clean.T)
    best_linear = [
        mean
        + covariance[:, ~gap]
        @ np.linalg.solve((covariance + 0.04 * np.eye(12))[~gap][:, ~gap], (row - mean)[~gap])
        for row, gap in zip(data, is_gap, strict=True)
    ]
    ours, linear = (
        np.sqrt(np.mean((fill - clean)[is_gap] ** 2))
        for fill in (low_rank(ORMF().fit(data), data), best_linear)
    )
    assert ours < 0.75 * linear
