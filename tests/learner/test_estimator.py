import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from planted import plant, relative_error
from sklearn.decomposition import PCA
from sklearn.utils.estimator_checks import parametrize_with_checks
from threadpoolctl import threadpool_info, threadpool_limits

from ormf import ORMF, OrmfError
from ormf.kernels.threads import serial_blas
from ormf.pipeline import apply, factorize, load_estimator, open_result

RNG = np.random.default_rng(0)
DEGENERATE = {
    "zeros": np.zeros((50, 20)),
    "constant": np.full((50, 20), 3.0),
    "constant columns": np.tile(np.arange(20.0), (50, 1)),
    "no noise": RNG.random((300, 2)) @ RNG.random((2, 20)),
    "one sample": RNG.random((1, 20)),
    "two samples": RNG.random((2, 20)),
    "one feature": RNG.random((50, 1)),
    "one entry": np.ones((1, 1)),
}


@parametrize_with_checks([ORMF(), ORMF(2)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "options", [{}, {"n_components": 5}, {"nonneg": True}, {"n_components": 5, "nonneg": True}], ids=str
)
@pytest.mark.parametrize("name", DEGENERATE)
def test_degenerate_input_is_rebuilt(name, options):
    data = DEGENERATE[name]
    model = ORMF(batch_size=48, **options).fit(data)
    codes, outliers = model.decompose(data)
    assert np.isfinite(model.noise_).all()
    rebuilt = codes @ model.components_ + outliers
    if name in ("two samples", "one feature"):  # nothing tells signal from noise, so the mean is right too
        np.testing.assert_allclose(rebuilt.mean(axis=0), data.mean(axis=0), atol=0.05)
        assert np.linalg.norm(rebuilt - data) < 1.02 * np.linalg.norm(data - data.mean(axis=0))
    else:
        np.testing.assert_allclose(rebuilt, data, atol=0.01)


def test_uint8_never_wraps():
    frames = np.full((120, 24, 24), 200, np.uint8)
    places = np.random.default_rng(0).random(frames.shape)
    frames[places < 0.02], frames[places > 0.98] = 10, 250
    data = frames.reshape(120, -1)
    outliers = ORMF().fit(data).decompose(data)[1]
    np.testing.assert_allclose(outliers, data - 200.0, atol=0.5)


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (RNG.normal(size=(50, 8)), {"nonneg": True}, "negative"),
        (np.full((50, 8), np.nan), {}, "only gaps"),
        (np.ones((50, 8)), {"n_components": 0}, "rank"),
        (np.ones((50, 8)), {"exact": (1, 0)}, "penalties"),
        (np.ones((50, 8)), {"device": "abacus"}, "cpu or cuda"),
        (np.ones((50, 8)), {"max_iter": 0}, "max_iter"),
    ],
)
def test_refusals_name_the_cause(data, options, cause):
    with pytest.raises(OrmfError, match=cause):
        ORMF(**options).fit(data)


def test_settings_that_change_between_partial_fits_take_effect_or_are_refused():
    rng = np.random.default_rng(0)
    before, after = (rng.normal(size=(3000, 2)) @ rng.normal(size=(2, 40)) for _ in range(2))
    model = ORMF(2).partial_fit(before + rng.normal(0, 1, before.shape))
    model.set_params(half_life=100).partial_fit(after + rng.normal(0, 1, after.shape))
    assert relative_error(model.inverse_transform(model.transform(after)), after) < 0.2
    with pytest.raises(OrmfError, match="n_components has changed"):
        model.set_params(n_components=3).partial_fit(after)


def test_estimators_that_overlap_in_time_leave_blas_its_threads():
    with threadpool_limits(2, user_api="blas"):
        first, second = serial_blas(), serial_blas()
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert min(each["num_threads"] for each in threadpool_info()) == 1
        second.__exit__(None, None, None)
        assert max(each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas") == 2


def test_the_detector_finds_planted_samples():
    truth = plant(n=1000, d=60, outliers=0)
    data, rng = truth.data.copy(), np.random.default_rng(0)
    data[:5] += rng.normal(0, 10 * np.std(truth.data - truth.clean), (5, 60))
    data[5:10] += 10 * (
        truth.clean[5:10] - truth.clean.mean(axis=0)
    )  # in the atoms' span, so with no residual
    model = ORMF()
    labels, scores = model.fit_predict(data), model.score_samples(data)
    assert (labels[:10] == -1).all() and np.mean(labels[10:] == -1) < 0.02
    assert np.median(scores) == pytest.approx(-1, abs=0.05)


def test_a_column_that_is_mostly_zero_does_not_drive_the_score():
    data = plant(n=2000, d=30, outliers=0).data
    data[:, :3] = (RNG.random((2000, 3)) < 0.03) * RNG.exponential(1e3, (2000, 3))
    data[0, 3:] += RNG.normal(size=27)
    scores = -ORMF().fit(data).score_samples(data)
    assert scores.argmax() == 0 and scores[1:].max() < 10


def test_explained_variance_is_that_of_principal_components():
    data = RNG.normal(size=(3000, 3)) * [5, 3, 1] @ RNG.normal(size=(3, 40)) + RNG.normal(7, 2, (3000, 40))
    ratios = ORMF().fit(data).explained_variance_ratio_
    np.testing.assert_allclose(ratios[:3], PCA(3).fit(data).explained_variance_ratio_, atol=0.01)
    assert ratios[3:].sum() < 0.001


@pytest.mark.parametrize("kind", ["memmap", "dask"])
def test_an_array_on_disk_is_read_a_batch_at_a_time(tmp_path, monkeypatch, kind):
    data, lengths, check = plant(n=9000, d=20).data, [], ORMF._checked
    expected = ORMF(batch_size=1000).fit(data)
    np.save(tmp_path / "data.npy", data)
    lazy = np.load(tmp_path / "data.npy", "r") if kind == "memmap" else da.from_array(data, (1000, 20))
    monkeypatch.setattr(
        ORMF, "_checked", lambda self, X, reset: lengths.append(len(X)) or check(self, X, reset)
    )
    model = ORMF(batch_size=1000).fit(lazy)
    scores = model.score_samples(lazy)
    assert max(lengths) <= 4096
    np.testing.assert_array_equal(model.components_, expected.components_)
    np.testing.assert_allclose(scores, expected.score_samples(data), rtol=1e-3)


def test_a_pickle_holds_no_samples():
    data = plant(n=700, d=30).data
    saved = pickle.dumps(ORMF(batch_size=100, half_life=1e4).fit(data)) + pickle.dumps(ORMF().fit(data))
    assert not any(sample.tobytes() in saved for sample in data)


@pytest.mark.parametrize(
    "form", [np.asarray, lambda data: pd.DataFrame(data).add_prefix("s")], ids=["array", "table"]
)
def test_stores_and_estimators_stand_in_for_each_other(tmp_path, form):
    data = form(plant(n=900, d=30).data)
    factorize(data[:600], tmp_path / "learned")
    model = load_estimator(tmp_path / "learned")
    apply(tmp_path / "learned", data, tmp_path / "by store")
    apply(model, data[:700], tmp_path / "by estimator")
    assert apply(model, data, tmp_path / "by estimator").figures["new_samples"] == 200
    for name in "by store", "by estimator":
        result = open_result(tmp_path / name)
        assert result.sizes["version"] == 1
        np.testing.assert_allclose(result.codes, model.transform(data), atol=1e-4)
        np.testing.assert_allclose(result.outlier_score, -model.score_samples(data), rtol=1e-3)
    assert model.partial_fit(data[600:]).n_components_ == result.sizes["atom"]
