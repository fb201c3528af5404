import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from ormf.errors import OrmfError
from ormf.pipeline import export, factorize
from ormf.pipeline.exports import copies


def spoiled(truth, seed=0):
    """The data, and its flags: 5% gaps and some spikes."""
    rng = np.random.default_rng(seed)
    flags = rng.choice(3, truth.shape, p=[0.945, 0.05, 0.005])
    return np.where(flags == 1, np.nan, truth + 0.01 * rng.normal(size=truth.shape) + 9 * (flags == 2)), flags


def planted(*shapes):
    rng = np.random.default_rng(0)
    codes = rng.normal(size=(200, 2))
    return [np.tensordot(codes, rng.normal(size=(2, *shape)), 1) for shape in shapes]


@pytest.mark.parametrize("name", ["cleaned.nc", "cleaned.zarr"])
def test_a_field_keeps_its_names_units_and_calendar(tmp_path, monkeypatch, name):
    (truth,) = planted((6, 8))
    values, flags = spoiled(truth)
    values[:, 0, :2], flags[:, 0, :2] = np.nan, 3
    coords = {
        "time": xr.date_range("2000-01-01", periods=200, calendar="360_day", use_cftime=True),
        "atom": ("atom", np.arange(6.0), {"units": "m"}),  # a name that the store uses itself
        "lat": (("atom", "x"), np.arange(48.0).reshape(6, 8)),
    }
    data = xr.DataArray(values, coords, ("time", "atom", "x"), "sst", {"units": "K", "long_name": "warmth"})
    data.to_netcdf(tmp_path / "in.nc")
    factorize(tmp_path / "in.nc", tmp_path / "out.zarr")
    export(tmp_path / "out.zarr", tmp_path / name)
    monkeypatch.setattr(copies, "_BLOCK_VALUES", 3000)
    monkeypatch.setattr(copies, "_MOST_BLOCK_VALUES", 2000)
    outcome = export(tmp_path / "out.zarr", tmp_path / name)
    with xr.open_dataset(tmp_path / name) as found:
        xr.testing.assert_identical(found["sst"].coords.to_dataset(), data.coords.to_dataset())
        assert found["sst"].attrs.items() >= data.attrs.items() and found["time"].dt.calendar == "360_day"
        is_kept = found["sst_flag"].values == 0
        np.testing.assert_array_equal(found["sst"].values[is_kept], values[is_kept])
        np.testing.assert_array_equal(found["sst_flag"].values[flags > 0], flags[flags > 0])
        np.testing.assert_allclose(found["sst"], np.where(flags == 3, np.nan, truth), atol=0.1)
        assert is_kept[flags == 0].mean() > 0.99
    assert outcome.facts["Gap filled"] == f"{np.sum(flags == 1):,} values"


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_64BIT", "zarr"])
def test_the_inputs_credit_is_kept(tmp_path, kind):
    credit = {"license": "CC BY 4.0", "institution": "Météo", "version": 2.5}
    own = {"history": "regridded", "uuid": "1234", "time_coverage_end": "2020"}
    data = xr.Dataset({"sst": (("time", "y", "x"), planted((4, 5))[0])}, attrs=credit | own)
    path = tmp_path / ("in.zarr" if kind == "zarr" else "in.nc")
    data.to_zarr(path, consolidated=False) if kind == "zarr" else data.to_netcdf(path, format=kind)
    factorize(path, tmp_path / "out.zarr")
    for _ in range(2):
        export(tmp_path / "out.zarr", tmp_path / "cleaned.nc")
    with xr.open_dataset(tmp_path / "cleaned.nc") as found:
        assert found.attrs == credit | {"input_history": "regridded", "history": "ormf export"}


@pytest.mark.parametrize("dims", [("y", "x"), ("station", "depth")])
def test_several_variables_come_apart_again(tmp_path, dims):
    u, v = planted((4, 5), (4, 5) if dims == ("y", "x") else (3, 6))
    data = {
        "u": (("time", "y", "x"), spoiled(u)[0], {"units": "m/s"}),
        "v": (("time", *dims), v, {"units": "K"}),
    }
    coords = {"time": pd.date_range("2020", periods=200), dims[0]: np.arange(v.shape[1]) * 0.5}
    xr.Dataset(data, coords).to_netcdf(tmp_path / "in.nc")
    factorize(tmp_path / "in.nc", tmp_path / "out.zarr", var=("u", "v"))
    export(tmp_path / "out.zarr", tmp_path / "cleaned.nc")
    with xr.open_dataset(tmp_path / "cleaned.nc") as found:
        truth = xr.Dataset(data, coords).assign(u=(data["u"][0], u))
        xr.testing.assert_allclose(found[["u", "v"]], truth, atol=0.1)
        assert (found["u"].units, found["v"].units) == ("m/s", "K")
        assert found["time"].encoding["units"].startswith("days since")


def test_a_table_stays_a_table_and_says_which_rows_have_lost_their_input(tmp_path):
    (truth,) = planted((12,))
    (values, flags), names = spoiled(truth), [f"sensor {each}" for each in range(12)]
    frame = pd.DataFrame(values, pd.date_range("2020", periods=200, freq="h", name="time"), names)
    (tmp_path / "days").mkdir()
    for day in 0, 1:
        frame[100 * day : 100 * day + 100].to_csv(tmp_path / "days" / f"{day}.csv")
    factorize(tmp_path / "days", tmp_path / "out.zarr")
    (tmp_path / "days" / "0.csv").unlink()
    export(tmp_path / "out.zarr", tmp_path / "cleaned.csv")
    found = pd.read_csv(tmp_path / "cleaned.csv", index_col="time", parse_dates=True)
    assert (found.index == frame.index).all()
    np.testing.assert_allclose(found[names], truth, atol=0.1)
    found_flags = found[[f"{name}_flag" for name in names]].to_numpy()
    assert (found_flags[:100] == 4).all() and (found_flags[100:] == flags[100:]).mean() > 0.99
    shutil.rmtree(tmp_path / "days")
    with pytest.raises(OrmfError, match="only it has the observed values"):
        export(tmp_path / "out.zarr", tmp_path / "cleaned.nc")


def test_nothing_else_is_overwritten(field, tmp_path):
    field[0].to_netcdf(tmp_path / "mine.nc")
    shutil.copytree(field[1], tmp_path / "result.zarr")
    export(field[1], tmp_path / "added.nc")
    xr.Dataset({"note": 1}).to_netcdf(tmp_path / "added.nc", mode="a")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    for output in *tmp_path.iterdir(), field[1], field[1].with_name("input.zarr"), tmp_path / "cleaned.csv":
        with pytest.raises(OrmfError):
            export(field[1], output)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before
