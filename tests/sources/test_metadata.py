"""Arrays mean what their metadata says."""

import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tifffile
import xarray as xr
import zarr
from sources.source_checks import check, refused

from ormf.pipeline.sources import open_source
from ormf.pipeline.sources.packing import Packing

N = np.random.default_rng(0).integers(0, 100, (6, 20, 18))
GAPS = np.random.default_rng(1).random(N.shape) < 0.2
SEEN = np.where(GAPS, np.nan, N)
PLACE = [(33550, "d", 3, (30.0, 30.0, 0.0)), (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0))]
UTM = (34735, "H", 8, (1, 1, 0, 1, 3072, 0, 1, 32633))


def geotiff(path, values, nodata=None, items="", **options):
    tags = [*PLACE, UTM, (42112, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>")]
    tags += [(42113, "s", 0, nodata)] * bool(nodata)
    tifffile.imwrite(path, values, photometric="minisblack", metadata=None, extratags=tags, **options)
    return path


def netcdf(path, numbers, format="NETCDF4", fill_value=None, steps=6, **attrs):
    with netCDF4.Dataset(path, "w", format=format) as file:
        for dim, size in zip(("time", "y", "x"), (steps, 20, 18), strict=True):
            file.createDimension(dim, size)
        file.createVariable("time", "i2", ("time",))[:] = np.arange(6)
        variable = file.createVariable("v", numbers.dtype, ("time", "y", "x"), fill_value=fill_value)
        variable[:] = numbers
        variable.setncatts(attrs)
    return path


@pytest.mark.parametrize(
    ("dtype", "mark", "nodata"),
    [
        ("i2", 32767, "32767"),
        ("i2", -9999, "-9999.0"),
        ("u1", 255, "255"),
        ("f4", np.finfo("f4").min, "-3.4028234663852886e+38"),
        ("f4", np.finfo("f4").min, "-3.40282e+38"),
        ("f4", -3.4e38, "-3.4e+38"),
        ("f4", np.nan, "nan"),
    ],
)
def test_gdal_s_nodata_is_a_gap_and_zero_is_not(tmp_path, dtype, mark, nodata):
    for day, picture in enumerate(np.where(GAPS, mark, N).astype(dtype)):
        geotiff(tmp_path / f"{day}.tif", picture, nodata)
    layout = check(tmp_path, SEEN).layout
    assert (layout.coords["x"][0], layout.coords["y"][1]) == (500_015, 3_999_955)
    assert layout.coords["crs"].attrs["spatial_ref"] == "EPSG:32633"


@pytest.mark.parametrize("planes", ["separate", "contig"])
@pytest.mark.parametrize("cut", [{"tile": (16, 16), "compression": "zlib"}, {"rowsperstrip": 7}])
@pytest.mark.parametrize("scales", [np.full(6, 0.5), np.arange(1, 7) / 4])
def test_the_bands_of_a_geotiff_are_its_samples(tmp_path, planes, cut, scales):
    items = "".join(
        f'<Item sample="{band}" role="{role}">{value}</Item>'
        for band, scale in enumerate(scales)
        for role, value in (("scale", scale), ("offset", -3), ("unittype", "K"))
    )
    numbers = np.moveaxis(np.where(GAPS, 32767, N).astype("i2"), 0, 0 if planes == "separate" else -1)
    path = geotiff(tmp_path / "1.tif", numbers, "32767", items, planarconfig=planes, **cut)
    values = SEEN * scales[:, None, None] - 3
    layout = check(path, values).layout
    assert (layout.samples, layout.attrs["units"]) == ({"band": 6}, "K")
    check(path, values.reshape(6, -1).T, sample_dims=["y", "x"])
    check(tmp_path, np.moveaxis(values, 0, -1)[None])


def test_a_geotiff_s_mask_marks_gaps(tmp_path):
    path = geotiff(tmp_path / "x.tif", N.astype("u1"), planarconfig="separate")
    tifffile.imwrite(path, ~GAPS[0], append=True, subfiletype=4, photometric="mask", metadata=None)
    check(path, np.where(GAPS[0], np.nan, N))


@pytest.mark.parametrize(
    ("unit", "rate"), [("ms", 20), ("\\u00B5s", 20_000), ("min", 1 / 3000), ("sec", 0.02)]
)
def test_imagej_s_unit_of_time(tmp_path, unit, rate):
    about = {"axes": "TYX", "finterval": 50, "tunit": unit}
    tifffile.imwrite(tmp_path / "x.tif", N.astype("u1"), imagej=True, metadata=about)
    assert check(tmp_path / "x.tif", N).layout.attrs["frame_rate"] == pytest.approx(rate)


@pytest.mark.parametrize(
    ("dtype", "mark", "attrs"),
    [
        ("i2", 250, {"valid_range": np.array([0, 100], "i2")}),
        ("u1", 250, {"valid_max": np.uint8(100)}),
        ("f4", -1, {"valid_min": 0.0}),
        ("i1", -5, {"valid_range": np.array([0, -6], "i1"), "_Unsigned": "true"}),
        ("i2", 250, {"valid_range": np.array([0, 100], "i2"), "scale_factor": 0.5, "add_offset": 300.0}),
        ("i2", 250, {"valid_range": [300.0, 350.0], "scale_factor": 0.5, "add_offset": 300.0}),
        ("i2", 250, {"valid_min": 250.0, "scale_factor": -0.5, "add_offset": 300.0}),
    ],
)
def test_values_outside_the_valid_range_are_gaps(tmp_path, dtype, mark, attrs):
    path = netcdf(tmp_path / "x.nc", np.where(GAPS, mark, N).astype(dtype), **attrs)
    values = SEEN * attrs.get("scale_factor", 1) + attrs.get("add_offset", 0)
    check(path, values)
    with xr.open_dataset(path) as opened:
        check(opened, values)


def test_the_default_fill_value_of_a_variable_that_is_not_filled(tmp_path):
    numbers = np.where(GAPS, netCDF4.default_fillvals["f4"], N).astype("f4")
    check(netcdf(tmp_path / "x.nc", numbers, fill_value=False), SEEN)


def test_a_time_with_an_offset(tmp_path):
    with netCDF4.Dataset(netcdf(tmp_path / "x.nc", N), "a") as file:
        file["time"].setncatts({"units": "days since 2000-01-01", "add_offset": 366.5})
    times = check(tmp_path / "x.nc", N).found_coords["time"]
    np.testing.assert_array_equal(times, pd.date_range("2001-01-01 12:00", periods=6))


@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize("steps", [6, None])
def test_a_classic_file_that_lacks_its_last_byte_is_refused(tmp_path, format, steps):
    path = netcdf(tmp_path / "x.nc", N.astype("f4"), format, steps=steps, note="odd", limits=[1.0, 2.0])
    check(path, N)
    path.write_bytes(path.read_bytes()[:-1])
    refused(path, "shorter than its header says")


def test_grids_may_differ_by_rounding_but_not_by_a_shift(tmp_path):
    y = 40 + np.arange(20) / 12
    for name, own in ("a", y), ("b", y.astype("f4")), ("c", y.round(4)):
        xr.DataArray(N, {"y": own}, ("time", "y", "x"), "v").to_netcdf(tmp_path / f"{name}.nc")
    check(tmp_path, np.vstack([N] * 3))
    xr.DataArray(N, {"y": y + 1 / 24}, ("time", "y", "x"), "v").to_netcdf(tmp_path / "d.nc")
    refused(tmp_path, "its y labels differ")


@pytest.mark.filterwarnings("ignore")  # anndata's, about the versions of zarr
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix])
def test_anndata_as_zarr(tmp_path, form):
    import anndata

    counts = N[0].astype("f4")
    cells = anndata.AnnData(form(counts), obsm={"X_pca": counts[:, :3]}, layers={"twice": form(2 * counts)})
    cells.write_zarr(path := tmp_path / "cells.zarr")
    source = check(path, counts)
    assert source.found_coords["obs"][3] == source.layout.coords["var"].values[3] == "3"
    check(path, 2 * counts, var="twice")
    check(path, counts[:, :3], var="obsm/X_pca")


def test_ome_zarr_applies_the_level_s_transformations_and_then_the_pyramid_s(tmp_path):
    def moved(scale, translation):
        steps = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": translation}]
        return {"coordinateTransformations": steps}

    group = zarr.open_group(tmp_path / "x.zarr")
    group.create_array("0", data=N.astype("u1"))
    axes = [{"name": "t", "unit": "millisecond"}, *({"name": name, "unit": "micrometer"} for name in "yx")]
    level = {"path": "0"} | moved([1, 2, 2], [0, 1, 0])
    group.attrs["multiscales"] = [{"axes": axes, "datasets": [level]} | moved([50, 3, 1], [1000, 10, 0])]
    with open_source(tmp_path / "x.zarr") as source:
        assert source.layout.attrs["frame_rate"] == pytest.approx(20)
        np.testing.assert_allclose(source.sample_coords(0, 2)["time"], [1, 1.05])
        np.testing.assert_allclose(source.layout.coords["y"][:2], [13, 19])


def test_packing_restores_each_number_and_never_makes_a_gap_of_a_value():
    attrs = {
        "scale_factor": np.float32(1e-4),
        "add_offset": 1e5,
        "_FillValue": 0,
        "valid_max": np.int16(30_000),
    }
    packing, numbers = Packing.of(np.dtype("i2"), attrs), np.arange(-32768, 30_001, dtype="i2")
    packing.unpack(numbers, values := np.empty(len(numbers)))
    np.testing.assert_array_equal(packing.pack(values), numbers)
    assert packing.pack(np.array([1e5, 2e5, 0])).tolist() == [-1, 30_000, -32768]
