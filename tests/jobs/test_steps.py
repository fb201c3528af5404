"""A long input, of which learning takes ever less."""

import numpy as np
import pytest
from planted import relative_error
from stores import assert_same_arrays, save

from ormf import ORMF
from ormf.kernels.threads import limit_threads
from ormf.learner.online import Learner
from ormf.pipeline import factorize, open_result


@pytest.fixture(autouse=True)
def small_minibatches(monkeypatch):
    monkeypatch.setattr("ormf.learner.sizes.MINIBATCH_ENTRIES", 2**14)


@pytest.fixture
def clean():
    rng = np.random.default_rng(0)
    return rng.normal(size=(60_000, 2)) @ rng.normal(size=(2, 64))


def noisy(clean):
    return (clean + np.random.default_rng(1).normal(0, 0.1, clean.shape)).astype(np.float32)


def test_a_part_of_the_samples_learns_as_well_on_any_number_of_threads(clean, tmp_path, monkeypatch):
    source, digest, counts = save(tmp_path / "in.zarr", noisy(clean), rows=256), Learner.digest, []
    with limit_threads(1):
        factorize(source, tmp_path / "one.zarr")
    monkeypatch.setattr(Learner, "digest", lambda *given: counts.append(len(given[1])) or digest(*given))
    factorize(source, tmp_path / "out.zarr")
    assert sum(counts) < len(clean) / 3
    assert_same_arrays(tmp_path / "out.zarr", tmp_path / "one.zarr")
    assert np.std(open_result(tmp_path / "out.zarr").low_rank.values - clean) < 1.1 * 0.1 * np.sqrt(2 / 64)


def test_fit_and_factorize_do_the_same_work(clean, tmp_path):
    data = noisy(clean)[:20_000]
    model, result = ORMF().fit(data), open_result(factorize(data, tmp_path / "out.zarr").output)
    np.testing.assert_array_equal(model.components_, result.dictionary)
    np.testing.assert_allclose(model.history_["loss"], result.loss, rtol=1e-6)


def test_a_late_kind_of_sample_and_a_late_feature_are_still_learned(clean, tmp_path, monkeypatch):
    monkeypatch.setattr("ormf.learner.stream.pilot_rows", lambda _, count, *rest: np.arange(count))
    rng, late = np.random.default_rng(2), slice(41_000, 41_300)
    clean[late] += rng.normal(size=(300, 1)) * rng.normal(size=64)
    data = noisy(clean)
    data[:55_000, 7] = data[55_100:, 7] = np.nan
    factorize(save(tmp_path / "in.zarr", data, rows=256), tmp_path / "out.zarr")
    result = open_result(tmp_path / "out.zarr")
    assert result.sizes["atom"] == 3
    assert relative_error(result.low_rank[late, 8:], clean[late, 8:]) < 0.03
    assert relative_error(result.low_rank[:40_000, 7], clean[:40_000, 7]) < 0.1
