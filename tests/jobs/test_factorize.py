import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from planted import plant, relative_error
from stores import assert_same_arrays, load, rebuilt, save, snapshot

from ormf import OrmfError
from ormf.pipeline import apply, factorize, open_result, verify
from ormf.pipeline.sources import open_source

TRUTH = plant(n=1300, d=120)


@pytest.mark.filterwarnings("error")
def test_the_store_holds_the_planted_parts(tmp_path):
    outcome = factorize(save(tmp_path / "in.zarr", TRUTH.data), tmp_path / "out.zarr")
    result = load(tmp_path / "out.zarr")
    assert outcome.figures["rank"] == 4
    assert relative_error(rebuilt(result), TRUTH.clean) < 0.005
    flagged = result.outliers.values != 0
    assert np.mean(flagged != TRUTH.is_outlier) < 0.001
    np.testing.assert_allclose(
        (rebuilt(result) + result.outliers.values)[flagged], TRUTH.data[flagged], atol=1e-5
    )
    np.testing.assert_array_equal(result.dictionary, result.dictionary_history[-1])
    np.testing.assert_allclose(result.outlier_share, 0.1, atol=0.01)
    assert result.learned_samples[-1] == 1300
    assert result.attrs["details"]["rank_evidence"][3] > 10
    lazy = open_result(tmp_path / "out.zarr").low_rank
    assert isinstance(lazy.data, da.Array)
    np.testing.assert_allclose(lazy, rebuilt(result), atol=1e-5)


def test_names_coordinates_and_units_are_kept(tmp_path):
    coords = {
        "time": pd.date_range("2020-01-01", periods=1300, freq="h"),
        "lat": np.arange(10.0),
        "atom": list("abcdefghijkl"),
    }
    field = xr.DataArray(TRUTH.data.reshape(-1, 10, 12), coords, list(coords), "sst", {"units": "K"})
    factorize(field.transpose("lat", "time", "atom").assign_coords(height=2.0), tmp_path / "out.zarr")
    result = open_result(tmp_path / "out.zarr")
    assert result.outliers.dims == ("time", "lat", "input_atom")
    assert result.low_rank.attrs["units"] == "K"
    assert result.height == 2.0
    np.testing.assert_array_equal(result.time, field.time)
    assert list(result.input_atom.values) == coords["atom"]
    assert relative_error(result.low_rank.values.reshape(1300, -1), TRUTH.clean) < 0.005


def test_several_sample_dimensions(tmp_path):
    cube = xr.DataArray(TRUTH.data.reshape(26, 50, 120), dims=("y", "x", "band")).transpose("band", "y", "x")
    factorize(cube, tmp_path / "out.zarr", sample_dim=("y", "x"))
    result = open_result(tmp_path / "out.zarr")
    assert result.codes.dims == ("y", "x", "atom")
    assert relative_error(result.low_rank.values.reshape(1300, -1), TRUTH.clean) < 0.005
    assert "Samples" in verify(tmp_path / "out.zarr", cube).facts


def test_chunking_and_format_change_nothing(tmp_path, monkeypatch):
    factorize(TRUTH.data, tmp_path / "memory.zarr")
    np.save(tmp_path / "in.npy", TRUTH.data)
    zarr.create_array(
        tmp_path / "columns.zarr", data=TRUTH.data, chunks=(1300, 7), zarr_format=2, fill_value=0
    )
    for name in ("in.npy", "columns.zarr"):
        factorize(tmp_path / name, tmp_path / f"{name}.out")
        assert_same_arrays(tmp_path / f"{name}.out", tmp_path / "memory.zarr")

    source = open_source(tmp_path / "columns.zarr")
    source.needs_restaging = True
    monkeypatch.setattr("ormf.pipeline.sources.restaging._TILE_BYTES", 100_000)
    before = set(tmp_path.iterdir())
    assert "Scratch space" in factorize(source, tmp_path / "restaged.zarr", dry_run=True).facts
    assert set(tmp_path.iterdir()) == before
    factorize(source, tmp_path / "restaged.zarr")
    assert_same_arrays(tmp_path / "restaged.zarr", tmp_path / "memory.zarr")
    assert {path.name for path in set(tmp_path.iterdir()) - before} <= {
        "restaged.zarr",
        ".restaged.zarr.lock",
    }


@pytest.mark.parametrize("noise", [0.0, 0.002])
def test_a_signal_in_the_last_features_alone_is_found(tmp_path, noise):
    small = plant(n=300, d=150, rank=2, outliers=0.02)
    data = np.random.default_rng(0).normal(0, noise, (300, 12_000)).astype(np.float32)
    data[:, -150:] = small.data
    zarr.create_array(tmp_path / "in.zarr", data=data, chunks=(100, 500), zarr_format=2, fill_value=0)
    factorize(tmp_path / "in.zarr", tmp_path / "out.zarr")
    result = load(tmp_path / "out.zarr")
    assert result.sizes["atom"] == 2
    assert relative_error(rebuilt(result)[:, -150:], small.clean) < 0.01


def test_float64_on_a_large_offset_keeps_its_detail(tmp_path):
    small = plant(n=400, d=40, rank=2, outliers=0)
    data = 1e9 + small.data.astype(np.float64)
    data[123, 7] += 20
    factorize(data, tmp_path / "out.zarr")
    result = open_result(tmp_path / "out.zarr")
    assert result.outliers[123, 7] == pytest.approx(20, abs=0.1)
    assert relative_error(result.low_rank.values - 1e9, small.clean) < 0.01
    verify(tmp_path / "out.zarr", data)


def test_more_atoms_than_features_are_refused(tmp_path):
    with pytest.raises(OrmfError, match="2,000"):
        factorize(TRUTH.data[:500, :40], tmp_path / "out.zarr", rank=2000)
    assert not (tmp_path / "out.zarr").exists()


def test_infinities_are_reported(tmp_path):
    data = TRUTH.data.copy()
    data[3, :7] = np.inf
    assert "7 infinite" in factorize(data, tmp_path / "out.zarr").notes[0]


def test_apply_leaves_the_model_as_it_was(tmp_path):
    model = tmp_path / "model.zarr"
    factorize(TRUTH.data[:800], model, nonneg=True)
    before = snapshot(model)
    for stop in (1000, 1300):
        apply(model, TRUTH.data[800:stop], tmp_path / "out.zarr")
    result = load(tmp_path / "out.zarr")
    assert snapshot(model) == before
    assert result.sizes["version"] == 1
    assert result.codes.min() >= 0
    np.testing.assert_array_equal(result.dictionary, load(model).dictionary)
    assert relative_error(rebuilt(result), TRUTH.clean[800:]) < 0.005
    with pytest.raises(OrmfError, match="features"):
        apply(model, TRUTH.data[:, :50], tmp_path / "other.zarr")
    with pytest.raises(OrmfError, match="overlaps the model"):
        apply(model, TRUTH.data, model, overwrite=True)


@pytest.mark.parametrize("overwrite", [False, True])
def test_nothing_else_is_ever_overwritten(tmp_path, overwrite):
    source = save(tmp_path / "in.zarr", TRUTH.data)
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers" / "thesis.txt").write_text("mine")
    other = save(tmp_path / "other.zarr", TRUTH.data[:5])
    before = snapshot(tmp_path)
    for output in (
        tmp_path / "papers",
        tmp_path / "papers" / "thesis.txt",
        other,
        source,
        f"{source}/inside",
    ):
        with pytest.raises(OrmfError, match="choose"):
            factorize(source, output, overwrite=overwrite)
    assert {name: data for name, data in snapshot(tmp_path).items() if not name.endswith(".lock")} == before


def test_bad_input_does_not_cost_the_old_result(tmp_path):
    factorize(TRUTH.data, tmp_path / "out.zarr")
    before = snapshot(tmp_path / "out.zarr")
    for bad in (tmp_path / "absent.zarr", np.full((9, 9), np.nan)):
        with pytest.raises(OrmfError):
            factorize(bad, tmp_path / "out.zarr", overwrite=True)
    assert snapshot(tmp_path / "out.zarr") == before


def test_verify_names_what_is_wrong(tmp_path):
    source, output = save(tmp_path / "in.zarr", TRUTH.data), tmp_path / "out.zarr"
    factorize(source, output)
    assert "match" in verify(output).facts["Samples"]
    zarr.open_array(output / "outliers", mode="r+")[0] = 5
    with pytest.raises(OrmfError, match="differ from the input, the first at 0"):
        verify(output)
    (output / "outliers" / "c.0.0").unlink()
    chunk = output / "codes" / "c.0.0"
    chunk.write_bytes(chunk.read_bytes()[:50] + b"?" + chunk.read_bytes()[51:])
    with pytest.raises(OrmfError, match=r"codes/c\.0\.0 is corrupted, outliers/c\.0\.0 is missing"):
        verify(output)
