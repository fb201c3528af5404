import numpy as np
import pytest
import xarray as xr

from ormf.errors import OrmfError
from ormf.pipeline import factorize, open_result
from ormf.pipeline.results import modes as modes_module


def principal_components(values):
    centred = values - values.mean(axis=0)
    _, strengths, patterns = np.linalg.svd(centred, full_matrices=False)
    return patterns, strengths**2 / np.sum(centred**2)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_modes_are_those_of_the_data_which_is_not_read_again(tmp_path, is_weighted):
    rng, lat = np.random.default_rng(0), np.linspace(0, 85, 12)
    values = np.tensordot(rng.normal(size=(600, 3)) * [4, 2, 1], rng.normal(size=(3, 12, 10)), 1)
    values += rng.uniform(270, 300, (12, 10)) + rng.normal(size=values.shape)
    values[:, :2, :3] = np.nan
    factorize(xr.DataArray(values, {"lat": lat}, ("time", "lat", "lon")), tmp_path / "out.zarr")
    result = open_result(tmp_path / "out.zarr")
    weights = np.sqrt(np.cos(np.deg2rad(result["lat"]))) if is_weighted else None
    modes, sea = result.modes(weights), ~np.isnan(values[0])
    patterns, shares = principal_components(
        (values * (weights.values[:, None] if is_weighted else 1))[:, sea]
    )
    assert np.abs(np.vecdot(modes["patterns"].values[:3, sea], patterns[:3])).min() > 0.999
    np.testing.assert_allclose(modes["explained_variance_ratio"][:3], shares[:3], atol=0.01)
    np.testing.assert_allclose(modes["mean"], values.mean(axis=0), atol=0.2)
    assert np.isnan(modes["patterns"].values[:, ~sea]).all() and modes["scores"].dims == ("time", "mode")
    for wrong in result["outlier_score"], result["lat"][:3], np.ones(7):
        with pytest.raises(OrmfError, match="along the features"):
            result.modes(wrong)


def test_standardized_modes_do_not_depend_on_the_features_units(tmp_path):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(600, 2)) * [3, 1] @ rng.normal(size=(2, 20)) + rng.normal(0, 0.3, (600, 20))
    factorize(values * 10 ** rng.uniform(-3, 3, 20), tmp_path / "out.zarr")
    modes = open_result(tmp_path / "out.zarr").modes(standardize=True)
    patterns, shares = principal_components(values / values.std(axis=0))
    assert np.abs(np.vecdot(modes["patterns"].values[:2], patterns[:2])).min() > 0.999
    np.testing.assert_allclose(modes["explained_variance_ratio"][:2], shares[:2], atol=0.01)


@pytest.mark.parametrize("spare", [0, 100])
def test_modes_span_all_versions(tmp_path, monkeypatch, spare):
    monkeypatch.setattr(modes_module, "_SPARE", spare)
    rng, values = np.random.default_rng(1), np.empty((0, 30))
    atoms = rng.normal(size=(2, 30))
    for run in range(5):
        atoms += 0.2 * rng.normal(size=atoms.shape)
        values = np.vstack(
            [values, rng.normal(run, [3, 1], (200, 2)) @ atoms + rng.normal(0, 0.3, (200, 30))]
        )
        np.save(tmp_path / "data.npy", values)
        factorize(tmp_path / "data.npy", tmp_path / "out.zarr", rank=2, half_life=100)
    result = open_result(tmp_path / "out.zarr")
    modes, low_rank = result.modes(), result["low_rank"].values.astype(float)
    found, scores = modes["patterns"].values, modes["scores"].values
    assert len(np.unique(result["dictionary_version"])) > 2
    assert np.abs(np.vecdot(found[:2], principal_components(low_rank)[0][:2])).min() > 0.9999
    np.testing.assert_allclose(found @ found.T, np.eye(len(found)), atol=1e-9)
    np.testing.assert_allclose(np.corrcoef(scores.T), np.eye(len(found)), atol=1e-6)
    np.testing.assert_allclose(scores, (low_rank - low_rank.mean(axis=0)) @ found.T, atol=1e-3)


def test_what_never_varies_has_no_modes(tmp_path):
    factorize(np.zeros((20, 4)), tmp_path / "out.zarr")
    modes = open_result(tmp_path / "out.zarr").modes()
    assert modes["scores"].values.shape == (20, 0) and not modes["mean"].any()
