"""Several variables, labelled microscopy formats, and HDF5 files that are linked or still open."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import fsspec
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import tifffile
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from sources.source_checks import check, refused

from ormf.pipeline.sources import arrays, open_source

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

X = np.random.default_rng(7).normal(size=(20, 3, 4)).astype(np.float32)
TIMES = pd.date_range("2021-03-01", periods=20)


def saved(data, folder):
    data.to_netcdf(folder / "4.nc")
    data.to_netcdf(folder / "3.nc", format="NETCDF3_CLASSIC")
    data.to_zarr(folder / "x.zarr")
    return [data, data.chunk(), *folder.iterdir()]


def test_several_variables_keep_their_names_and_units(tmp_path):
    grid = "time", "lat", "lon"
    variables = {
        "u": (grid, X, {"units": "m/s"}),
        "t": (grid, X + 280, {"units": "K"}),
        "p": ("time", X[:, 0, 0]),
    }
    data = xr.Dataset(variables | {"land": (grid[1:], X[0])}, {"time": TIMES, "lat": [1, 2, 3]})
    for input in saved(data, tmp_path):
        source = check(input, np.stack([X, X + 280], 1), var=["u", "t"])
        assert source.layout.features == {"variable": 2, "lat": 3, "lon": 4}
        labels = {name: coord.values.tolist() for name, coord in source.layout.coords.items()}
        assert labels == {"variable": ["u", "t"], "units": ["m/s", "K"], "lat": [1, 2, 3]}
        np.testing.assert_array_equal(source.found_coords["time"], TIMES)
        mixed = check(input, np.hstack([X[:, 0, :1], X.reshape(20, -1)]), var="p,u")
        assert mixed.layout.coords["variable"].values.tolist() == ["p"] + ["u"] * 12
        refused(input, "land runs along lat", var=["u", "land"])
        refused(input, "no variable 'w'", var=["u", "w"])


WIND = xr.Dataset(
    {
        name: (("time", "lat", "lon"), X * scale, {"units": "m/s"})
        for name, scale in (("u", 1), ("v", 2), ("w", 3))
    },
    {"time": TIMES, "lat": [1, 2, 3]},
)


@pytest.mark.parametrize(("suffix", "save"), [("nc", "to_netcdf"), ("zarr", "to_zarr")])
@pytest.mark.parametrize("data", [WIND, WIND.drop_vars("time")], ids=["times", "none"])
def test_variables_in_separate_files_are_as_if_in_one(tmp_path, data, suffix, save):
    for name in data:
        for number in range(3):
            getattr(data[[name]].isel(time=slice(8 * number, 8 * number + 8)), save)(
                tmp_path / f"{name}{number}.{suffix}"
            )
    layout = check(tmp_path, np.stack([2 * X, X], 1), var=["v", "u"]).layout
    assert layout.features == {"variable": 2, "lat": 3, "lon": 4}
    assert layout.coords["variable"].values.tolist() == ["v", "u"]
    assert check(tmp_path, 3 * X, var="w").layout.features == {"lat": 3, "lon": 4}
    refused(tmp_path, "holds v, not u; choose with --var")
    refused(tmp_path, "no variable 'x'", var="x")
    refused(tmp_path, "No files hold u and x", var=["u", "x"])
    (tmp_path / f"v1.{suffix}").rename(tmp_path / ".away")
    assert "u1" in check(tmp_path, np.stack([X, 2 * X], 1)[np.r_[:8, 16:20]], var=["u", "v"]).notes[0]


def test_separate_files_must_share_their_times_but_not_their_grid(tmp_path):
    WIND.u.to_netcdf(tmp_path / "u.nc")
    WIND.v[:, ::-1].to_netcdf(tmp_path / "v.nc")
    members = check(tmp_path, np.stack([X, 2 * X[:, ::-1]], 1), var="u,v").layout.members
    assert members["v"].coords["lat_v"].values.tolist() == [3, 2, 1]
    WIND.v[::2].to_netcdf(tmp_path / "v.nc")
    refused(tmp_path, "time of u.nc and v.nc differs", var="u,v")
    WIND.v[:10].to_netcdf(tmp_path / "v.nc")
    WIND.v[10:].to_netcdf(tmp_path / "v2.nc")
    refused(tmp_path, "v2.nc begins in the middle of u.nc", var="u,v")


def test_a_variable_for_each_sensor(tmp_path):
    sensors = {name: ("time", X[:, 0, number]) for number, name in enumerate("abcd")}
    sensors["a_qc"] = "time", np.zeros(20, "i1"), {"flag_meanings": "good bad"}
    for input in saved(xr.Dataset(sensors | {"height": 2.0}, {"time": TIMES}), tmp_path):
        source = check(input, X[:, 0])
        assert source.layout.coords["variable"].values.tolist() == list("abcd")
        np.testing.assert_array_equal(source.found_coords["time"], TIMES)


def test_a_file_for_each_sensor(tmp_path):
    for number, name in enumerate("abcd"):
        xr.DataArray(X[:, 0, number], {"time": TIMES}, name=name).to_netcdf(tmp_path / f"{name}.nc")
    assert check(tmp_path, X[:, 0], var=list("abcd")).layout.features == {"variable": 4}


def test_samples_run_along_dates_whatever_their_name(tmp_path):
    xr.DataArray(X[None], {"valid_time": TIMES}, ("member", "valid_time", "y", "x")).to_netcdf(
        tmp_path / "x.nc"
    )
    assert check(tmp_path / "x.nc", X).layout.sample_dim == "valid_time"


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("channels", [1, 2])
def test_ome_zarr_gives_its_finest_level(tmp_path, version, channels):
    movie = np.random.default_rng(0).integers(1, 999, (5, channels, 1, 6, 8), np.uint16)
    root = zarr.create_group(tmp_path, zarr_format=version)
    root.create_array("0", data=movie, chunks=(2, 1, 1, 4, 8))
    root.create_array("1", data=movie[..., ::2, ::2])
    axes = [{"name": "t", "unit": "millisecond"}, *({"name": name} for name in "czyx")]
    scale = [{"type": "scale", "scale": [50, 1, 1, 1, 1]}]
    ome = {
        "multiscales": [
            {"axes": axes, "datasets": [{"path": p, "coordinateTransformations": scale} for p in "01"]}
        ]
    }
    root.attrs.update(ome if version == 2 else {"ome": ome})
    source = check(tmp_path, np.moveaxis(movie, 1, -1))
    assert [*source.layout.samples, *source.layout.features] == ["frame", "y", "x", "channel"][: 2 + channels]
    assert source.layout.attrs == {"frame_rate": 20}
    check(tmp_path, np.moveaxis(movie, 1, -1)[..., ::2, ::2, :], var="1")


def test_hyperspy_gives_a_spectrum_for_each_position(tmp_path):
    with h5py.File(tmp_path / "x.hspy", "w") as root:
        root["Experiments/map/data"] = X
        for number, name in enumerate(["y", "_None_", "Energy"]):
            axis = {"name": name, "navigate": number < 2, "offset": 1.0, "scale": 0.5, "units": "keV"}
            root.create_group(f"Experiments/map/axis-{number}").attrs.update(axis)
    layout = check(tmp_path / "x.hspy", X.reshape(60, 4)).layout
    assert (layout.samples, layout.features) == ({"y": 20, "navigation_1": 3}, {"Energy": 4})
    assert layout.coords["Energy"].values.tolist() == [1, 1.5, 2, 2.5]


@pytest.mark.parametrize(
    ("dtype", "attrs"),
    [("f4", {}), ("u2", {}), ("u4", {}), ("i2", {"scale_factor": 0.5}), ("i2", {"_Unsigned": "true"})],
)
def test_what_netcdf_never_wrote_is_a_gap_here_and_remotely(tmp_path, dtype, attrs):
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as root:
        root.createDimension("a", 2)
        root.createDimension("b", 2)
        variable = root.createVariable("x", dtype, ("a", "b"))
        variable.setncatts(attrs)
        variable[0] = np.array([1, 40000 if "_Unsigned" in attrs else 2], "u2")
    expected = [[1, 40000 if "_Unsigned" in attrs else 2], [np.nan, np.nan]]
    fsspec.filesystem("memory").put(str(tmp_path / "x.nc"), "/unwritten.nc")
    check(tmp_path / "x.nc", expected)
    check("memory://unwritten.nc", expected)


def test_an_offset_far_above_the_signal_keeps_the_signal(tmp_path):
    data = X[:, 0].astype(float) + 1e9
    table = pd.DataFrame(data, columns=list("abcd"))
    table.to_parquet(tmp_path / "x.parquet")
    for input in data, table, tmp_path / "x.parquet":
        assert check(input, data).layout.dtype == np.float64


def test_hdf5_links_are_followed(tmp_path):
    with h5py.File(tmp_path / "frames.h5", "w") as root:
        root["data"] = X
    with h5py.File(tmp_path / "master.h5", "w") as root:
        root["entry/data"], root["entry/top"] = h5py.ExternalLink("frames.h5", "/data"), h5py.SoftLink("/")
    check(tmp_path / "master.h5", X)
    with h5py.File(tmp_path / "master.h5", "a") as root:
        root["mask"], root["alias"] = X[0], h5py.SoftLink("/mask")
    refused(tmp_path / "master.h5", "choose with --var from entry/data .*, mask")
    check(tmp_path / "master.h5", X[0], var="alias")
    (tmp_path / "frames.h5").unlink()
    refused(tmp_path / "master.h5", "kept in frames.h5")
    check(tmp_path / "master.h5", X[0], var="mask")


@pytest.mark.parametrize("name", ["x.h5", "x.nc"])
def test_a_producer_can_open_a_file_that_is_being_read(tmp_path, name):
    xr.DataArray(X, name="x").to_netcdf(tmp_path / name, engine="netcdf4")
    with open_source(tmp_path / name):
        subprocess.run(
            [sys.executable, "-c", f"import h5py; h5py.File({name!r}, 'a')"], cwd=tmp_path, check=True
        )
    with h5py.File(tmp_path / name):
        check(tmp_path / name, X)


def test_a_file_with_a_swmr_writer(tmp_path):
    script = """
import h5py, numpy
root = h5py.File("x.h5", "w", libver="latest")
root.create_dataset("x", data=numpy.ones((4, 3)), maxshape=(None, 3))
root.swmr_mode = True
print(flush=True)
input()
"""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdin=pipe, stdout=pipe) as writer:
        writer.stdout.readline()
        check(tmp_path / "x.h5", np.ones((4, 3)))
        writer.communicate(b"\n")


def test_a_box_of_a_chunk_s_size_across_chunks(tmp_path):
    data = np.arange(1200, dtype="f4").reshape(30, 40)
    zarr.create_array(tmp_path, data=data, chunks=(10, 20))
    with open_source(tmp_path) as source:
        for row, column in (5, 0), (10, 7), (10, 20):
            found = source.read(row, row + 10, slice(column, column + 20))
            np.testing.assert_array_equal(found, data[row : row + 10, column : column + 20])


def _written(kind, path, data, chunks):
    """Write `data`, and return what the format's own library reads back."""
    if kind == "zarr":
        return zarr.create_array(path, data=data, chunks=chunks)[:]
    if kind == "npy":
        np.save(path, np.asfortranarray(data) if chunks[0] % 2 else data)
        return np.load(path)
    if kind == "npz":
        np.savez_compressed(path, x=data)
        return np.load(path)["x"]
    if kind == "tif":
        tifffile.imwrite(path, data[:, None], photometric="minisblack", compression="zlib")
        return tifffile.imread(path)
    if kind in ("nc", "h5"):
        packing = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": 7, "chunksizes": chunks}
        xr.DataArray(data, name="x").to_netcdf(path, engine="netcdf4", encoding={"x": packing})
        return xr.load_dataarray(path, engine="netcdf4").values
    table = pd.DataFrame(data).add_prefix("s")
    if kind == "csv":
        table.to_csv(path, index=False)
        return pd.read_csv(path).values
    table.to_parquet(path, row_group_size=chunks[0])
    return pd.read_parquet(path).values


@pytest.mark.parametrize("kind", ["zarr", "npy", "npz", "tif", "nc", "h5", "csv", "parquet"])
@settings(max_examples=8)
@given(st.data())
def test_any_read_from_any_thread_equals_the_library_s_own(tmp_path_factory, kind, data):
    n, d = data.draw(st.integers(8, 30)), data.draw(st.integers(6, 12))
    chunks = data.draw(st.integers(2, 8)), data.draw(st.integers(2, 6))
    path = tmp_path_factory.mktemp("any") / f"x.{kind}"
    expected = _written(kind, path, np.arange(n * d, dtype="f4").reshape(n, d) + 0.5, chunks).reshape(n, d)
    corners = data.draw(st.lists(st.tuples(st.integers(0, n), st.integers(0, d)), min_size=6, max_size=6))
    boxes = [
        (slice(row, min(row + height, n)), slice(*columns))
        for row, left in corners
        for height, columns in ((chunks[0], (left, left + chunks[1])), (3, (0, d)), (n, (0, left)))
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "TILE_BYTES", data.draw(st.sampled_from([64, 1 << 20])))
        with open_source(path) as source, ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda box: source.read(box[0].start, box[0].stop, box[1]), boxes))
    for box, values in zip(boxes, found, strict=True):
        np.testing.assert_array_equal(values, expected[box])
