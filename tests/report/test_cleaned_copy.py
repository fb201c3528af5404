"""What comes back is the user's file, and an export keeps what only it still holds."""

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from ormf.errors import OrmfError
from ormf.pipeline import export, factorize

RANDOM = np.random.default_rng(0)
TRUTH = np.tensordot(RANDOM.normal(size=(80, 2)), RANDOM.normal(size=(2, 3, 4)), 1) + RANDOM.normal(
    0, 0.01, (80, 3, 4)
)
GAPS = RANDOM.random(TRUTH.shape) < 0.05
TIMES = pd.date_range("2024-03-30", periods=80, freq="h", name="time")
TABLE = pd.DataFrame(np.where(GAPS, np.nan, TRUTH).reshape(80, -1), TIMES, [f"s{n}" for n in range(12)])


def raw(path):
    return xr.load_dataset(path, decode_cf=False)


def write_grid(path, numbers, first=0, **attrs):
    with netCDF4.Dataset(path, "w") as file:
        for dim, size in ("time", len(numbers)), ("y", 3), ("x", 4), ("nv", 2):
            file.createDimension(dim, size)
        hours, units = (
            first + np.arange(len(numbers)),
            {"units": "hours since 1990-1-1 00:00:00", "calendar": "gregorian"},
        )
        for name, dims, values, own in (
            ("time", ("time",), hours.astype("i4"), units | {"bounds": "time_bnds"}),
            ("time_bnds", ("time", "nv"), np.c_[hours, hours + 1].astype("i4"), {}),
            ("x", ("x",), np.arange(4.0), {"bounds": "x_bnds"}),
            ("x_bnds", ("x", "nv"), np.arange(4.0)[:, None] + [-0.5, 0.5], {}),
            (
                "crs",
                (),
                np.int32(0),
                {"grid_mapping_name": "transverse_mercator", "crs_wkt": "PROJCRS" * 400},
            ),
            ("v", ("time", "y", "x"), numbers, attrs | {"grid_mapping": "crs"}),
        ):
            variable = file.createVariable(name, values.dtype, dims, fill_value=own.pop("_FillValue", None))
            variable[...] = values
            variable.setncatts(own)
    return path


@pytest.mark.parametrize(
    ("dtype", "size", "attrs", "name"),
    [
        ("f8", 1, {}, "cleaned.nc"),
        ("i4", 1e8, {}, "cleaned.zarr"),
        ("i8", 1e17, {"_FillValue": -1}, "cleaned.nc"),
        (
            "i2",
            2000,
            {"_FillValue": -32768, "scale_factor": np.float32(1e-4), "add_offset": np.float32(9e4)},
            "cleaned.nc",
        ),
        ("i2", 2000, {"valid_min": np.int16(-30000), "scale_factor": 0.1}, "cleaned.zarr"),
    ],
)
def test_observed_values_are_the_input_s_own_on_its_own_grid(tmp_path, dtype, size, attrs, name):
    numbers = (TRUTH * size).astype(dtype) + RANDOM.integers(0, 2, TRUTH.shape).astype(dtype) * (size > 1)
    numbers[GAPS & bool(attrs)] = attrs.get("_FillValue", -32768)
    factorize(write_grid(tmp_path / "in.nc", numbers, **attrs), tmp_path / "out.zarr", rank=3)
    for _ in range(2):
        export(tmp_path / "out.zarr", tmp_path / name)
    given, found = raw(tmp_path / "in.nc"), raw(tmp_path / name)
    is_kept = found.v_flag.values == 0
    assert found.v.dtype == dtype and is_kept.mean() > 0.9
    np.testing.assert_array_equal(found.v.values[is_kept], numbers[is_kept])
    np.testing.assert_allclose(found.v / size, TRUTH, atol=0.2)
    assert found.v.attrs.items() >= given.v.attrs.items() and ("_FillValue" in found.v.attrs) == (
        "_FillValue" in attrs or dtype == "f8"
    )
    for each in "time", "time_bnds", "x", "x_bnds", "crs":
        assert (
            found[each].dtype == given[each].dtype and found[each].attrs.items() >= given[each].attrs.items()
        )
        np.testing.assert_array_equal(found[each], given[each])


def test_files_that_are_packed_differently_come_back_unpacked_and_outlive_their_input(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for number, scale in enumerate((1e-3, 3e-4)):
        write_grid(
            folder / f"{number}.nc",
            (TRUTH[40 * number :][:40] / scale).astype("i2"),
            40 * number,
            scale_factor=scale,
        )
    given = xr.concat([xr.load_dataset(folder / f"{number}.nc").v for number in range(2)], "time").values
    factorize(folder, tmp_path / "out.zarr", rank=3)
    export(tmp_path / "out.zarr", tmp_path / "cleaned.nc")
    before = xr.load_dataset(tmp_path / "cleaned.nc")
    np.testing.assert_array_equal(before.v.values[before.v_flag == 0], given[before.v_flag == 0])
    (folder / "0.nc").unlink()
    export(tmp_path / "out.zarr", tmp_path / "cleaned.nc")
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "cleaned.nc"), before)


def read(path):
    if path.suffix == ".parquet":
        return pd.read_parquet(path)
    cells = pd.read_csv(path, dtype=object)  # Python parses the numbers, and rounds none
    return cells.astype(dict.fromkeys(cells.columns[1:], float))


@pytest.mark.parametrize("name", ["cleaned.csv", "cleaned.parquet"])
def test_a_table_keeps_its_types_its_zone_and_what_its_input_has_lost(tmp_path, name):
    table = TABLE.assign(s0=(TRUTH[:, 0, 0] * 1e8).astype("i4"), s1=TABLE.s1.astype("f4"))
    table, store = table.tz_localize("UTC").tz_convert("Europe/Berlin"), tmp_path / "out.zarr"
    (folder := tmp_path / "in").mkdir()
    table[:40].to_parquet(folder / "0.parquet")
    table[40:].to_parquet(folder / "1.parquet")
    factorize(folder, store, rank=3)
    export(store, tmp_path / name)
    before = read(tmp_path / name)
    assert list(map(str, before.time)) == list(map(str, table.index))
    assert name == "cleaned.csv" or (before.dtypes[table.columns] == table.dtypes).all()
    for column in table:
        is_kept = before[f"{column}_flag"].to_numpy() == 0
        np.testing.assert_array_equal(
            before[column][is_kept].astype(table[column].dtype), table[column][is_kept]
        )
    (folder / "0.parquet").unlink()
    table[40:].drop(columns="s5").to_parquet(folder / "1.parquet")
    export(store, tmp_path / name)
    pd.testing.assert_frame_equal(read(tmp_path / name).astype(before.dtypes), before, rtol=1e-6, atol=0)
    table[40:].to_parquet(folder / "1.parquet")
    factorize(folder, store, rank=3, overwrite=True)
    with pytest.raises(OrmfError, match="40 of its samples are not in this result"):
        export(store, tmp_path / name)
    pd.testing.assert_frame_equal(read(tmp_path / name).astype(before.dtypes), before, rtol=1e-6, atol=0)
