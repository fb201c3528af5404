import shutil
import warnings

import anndata
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import xarray as xr
import zarr
from sources.source_checks import check, refused

from ormf.pipeline.sources import open_source, sparse

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

X = np.random.default_rng(1).normal(size=(23, 5, 6)).astype(np.float32)
SPARSE = scipy.sparse.random_array((40, 13), density=0.2, rng=0, format="csr")
TIMES = pd.date_range("2021-03-01", periods=23, freq="6h")


def dataset(values=X, times=TIMES):
    variables = {
        "sst": (("time", "lat", "lon"), values, {"units": "K"}),
        "lat_bnds": (("lat", "side"), np.zeros((5, 2))),
    }
    return xr.Dataset(variables, {"time": times, "lat": np.arange(5.0), "lon": list("abcdef")})


WRITERS = {
    "v2.zarr": lambda data, path, **options: data.to_zarr(path, zarr_format=2, **options),
    "v3.zarr": lambda data, path, **options: data.drop_vars("lon").to_zarr(path, zarr_format=3, **options),
    "v4.nc": lambda data, path, **options: data.to_netcdf(path, **options),
    "v3.nc": lambda data, path, **options: data.to_netcdf(path, format="NETCDF3_CLASSIC", **options),
    "v4.h5": lambda data, path, **options: data.to_netcdf(path, engine="netcdf4", **options),
}


@pytest.mark.parametrize("name", WRITERS)
def test_labelled_formats_keep_their_labels_and_decode_packing(tmp_path, name):
    truth = np.round(X * 4) / 4 + 280
    truth[3, 2] = np.nan
    packing = {"dtype": "int16", "scale_factor": 0.25, "add_offset": 280.0, "_FillValue": -999}
    WRITERS[name](dataset(truth), tmp_path / name, encoding={"sst": packing})
    source = check(tmp_path / name, truth)
    assert source.identity == f"{tmp_path / name}#sst"
    assert (source.layout.features, source.layout.attrs) == ({"lat": 5, "lon": 6}, {"units": "K"})
    assert source.layout.coords["lat"].values.tolist() == [0, 1, 2, 3, 4]
    assert name == "v3.zarr" or source.layout.coords["lon"].values.tolist() == list("abcdef")
    np.testing.assert_array_equal(source.found_coords["time"], TIMES)
    assert (source.notes, source.unsettled) == ((), 0)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("attr", ["missing_value", "_FillValue"])
def test_a_marked_value_is_a_gap(tmp_path, name, attr):
    truth = np.where(X > 1, np.nan, X)
    WRITERS[name](dataset(truth), tmp_path / name, encoding={"sst": {"_FillValue": None, attr: 1e20}})
    check(tmp_path / name, truth)


def test_zarr_bare_sharded_zipped_and_by_the_path_of_its_array(tmp_path):
    zarr.create_array(tmp_path / "bare", data=X, chunks=(4, 5, 3), shards=(8, 5, 6))
    check(tmp_path / "bare", X)
    check(zarr.open_array(tmp_path / "bare"), X)
    check(shutil.make_archive(tmp_path / "inside", "zip", tmp_path, "bare"), X)
    dataset().to_zarr(tmp_path / "group.zarr", zarr_format=2)
    check(shutil.make_archive(tmp_path / "top.zarr", "zip", tmp_path / "group.zarr"), X)
    np.testing.assert_array_equal(check(tmp_path / "group.zarr" / "sst", X).found_coords["time"], TIMES)
    check(xr.open_zarr(tmp_path / "group.zarr", chunks=None), X)


def test_a_damaged_chunk_is_refused(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(8, 5, 6))
    (tmp_path / "x.zarr/c/1/0/0").write_bytes(b"not a chunk")
    refused(tmp_path / "x.zarr", "damaged")


def test_a_glob_joins_in_natural_order_with_each_file_in_its_own_units(tmp_path):
    for number, rows in (2, slice(0, 9)), (10, slice(9, 10)), (11, slice(10, 23)):
        dataset().isel(time=rows).to_netcdf(tmp_path / f"part_{number}.nc")
    source = check(tmp_path / "part_*.nc", X)
    assert [(part.name, part.n_samples) for part in source.parts] == [
        ("part_2.nc", 9),
        ("part_10.nc", 1),
        ("part_11.nc", 13),
    ]
    np.testing.assert_array_equal(source.found_coords["time"], TIMES)
    dataset().isel(lat=slice(None, None, -1)).to_netcdf(tmp_path / "part_12.nc")
    refused(tmp_path, "part_12.nc cannot be joined to part_2.nc: its lat labels")
    with open_source(tmp_path, known_parts=source.parts) as later:  # a job that has begun goes on without it
        assert later.parts == source.parts
        assert "part_12.nc cannot be joined" in later.alerts[0]


def test_a_model_calendar_is_joined_in_the_first_file_s_units(tmp_path):
    times = xr.date_range("2000-02-20", periods=23, calendar="noleap", use_cftime=True)
    dataset(times=times).isel(time=slice(0, 12)).to_netcdf(tmp_path / "a.nc")
    dataset(times=times).isel(time=slice(12, 23)).to_netcdf(tmp_path / "b.nc")
    for input in tmp_path, dataset(times=times):
        with open_source(input) as source:
            decoded = xr.decode_cf(xr.Dataset(source.sample_coords(0, 23)))
        assert decoded.time.values.tolist() == list(times)


def test_netcdf_values_that_were_never_written_are_gaps(tmp_path):
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as root:
        root.createDimension("a", 2)
        root.createDimension("b", 2)
        root.createGroup("inner").createVariable("x", "f4", ("a", "b"))[0] = [1, 2]
    check(tmp_path / "x.nc", [[1, 2], [np.nan, np.nan]])


def test_hdf5_groups_scales_and_a_last_sample_axis(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as root:
        root["raw/movie"] = X
        root.create_dataset("packed", data=X, chunks=(23, 1, 2), compression="gzip")
        root["seconds"] = np.arange(23) / 4
        root["seconds"].make_scale()
        root["packed"].dims[0].attach_scale(root["seconds"])
    refused(tmp_path / "x.h5", r"--var from packed .*raw/movie")
    check(tmp_path / "x.h5", np.moveaxis(X, 2, 0), var="/raw/movie", sample_dims=["-1"])
    assert check(tmp_path / "x.h5", X, var="packed").found_coords["seconds"][-1] == 5.5


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_numpy_files(tmp_path, order, axis):
    array = np.asarray(np.random.default_rng(0).normal(size=(3, 1500, 4)), ">f8", order=order)
    np.save(tmp_path / "x.npy", array)
    np.savez(tmp_path / "plain.npz", steps=np.arange(3), x=array)
    np.savez_compressed(tmp_path / "small.NPZ.npz", x=array)
    for file in tmp_path.iterdir():
        check(file, np.moveaxis(array, axis, 0), sample_dims=[str(axis)])


@pytest.mark.parametrize("kind", ["csr", "csc", "coo"])
@pytest.mark.parametrize("is_one_strip", [True, False])
def test_sparse_npz(tmp_path, monkeypatch, kind, is_one_strip):
    if not is_one_strip:
        monkeypatch.setattr(sparse, "_STRIP_VALUES", 1)
        monkeypatch.setattr(sparse, "_SPOOLED_BYTES", 1)
    scipy.sparse.save_npz(tmp_path / "x.npz", SPARSE.asformat(kind))
    check(tmp_path / "x.npz", SPARSE.toarray())
    check(tmp_path / "x.npz", SPARSE.toarray().T, sample_dims=["1"])


def test_matlab_states_its_size_before_loading(tmp_path, monkeypatch):
    variables = {"Y": X.astype(float), "S": SPARSE, "B": X > 0, "Z": X * 1j, "rows": 23, "note": "text"}
    scipy.io.savemat(tmp_path / "x.mat", variables, do_compression=True)
    assert "rows" not in refused(tmp_path / "x.mat", r"Y \(23 × 5 × 6\), S ")
    check(tmp_path / "x.mat", X, var="Y")
    check(tmp_path / "x.mat", X > 0, var="B")
    check(tmp_path / "x.mat", SPARSE.toarray().T, var="S", sample_dims=["1"])
    refused(tmp_path / "x.mat", "complex", var="Z")
    monkeypatch.delattr(scipy.io, "loadmat")
    with open_source(tmp_path / "x.mat", var="Y") as source:
        assert source.overhead_bytes > X.size * 8


def test_matlab_7_3_has_matlab_s_axes(tmp_path):
    columns = SPARSE.tocsc()
    with h5py.File(tmp_path / "x.mat", "w", userblock_size=512) as root:
        root["Y"] = X.T
        root["S/data"], root["S/ir"], root["S/jc"] = columns.data, columns.indices, columns.indptr
        root["S"].attrs["MATLAB_sparse"] = 40
    with (tmp_path / "x.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    check(tmp_path / "x.mat", X, var="Y")
    check(tmp_path / "x.mat", SPARSE.toarray(), var="S")


def test_anndata(tmp_path):
    cells, genes = [f"cell{n}" for n in range(40)], [f"gene{n}" for n in range(13)]
    with warnings.catch_warnings(action="ignore"):
        data = anndata.AnnData(SPARSE, pd.DataFrame(index=cells), pd.DataFrame(index=genes))
        data.raw = data
        data = data[:, :5].copy()
        data.layers["dense"], data.layers["columns"] = data.X.toarray() + 1, data.X.tocsc() * 2
        data.write_h5ad(tmp_path / "x.h5ad")
    dense = SPARSE.toarray()
    assert check(tmp_path / "x.h5ad", dense[:, :5]).found_coords["obs"].tolist() == cells
    assert check(tmp_path / "x.h5ad", dense, var="raw/X").layout.coords["var"].values.tolist() == genes
    check(tmp_path / "x.h5ad", dense[:, :5] + 1, var="dense")
    check(tmp_path / "x.h5ad", dense[:, :5] * 2, var="layers/columns")
    refused(tmp_path / "x.h5ad", "raw/X.*layers/dense", var="counts")


@pytest.mark.parametrize(
    "suffix", ["npy", "npz", "nc", "h5", "h5ad", "mat", "tif", "mp4", "parquet", "csv", "zip", "xlsx"]
)
def test_a_missing_empty_or_foreign_file_is_refused_by_name(tmp_path, suffix):
    file = tmp_path / f"x.{suffix}"
    refused(file, "does not exist")
    for content in b"", np.random.default_rng(0).bytes(3000):
        file.write_bytes(content)
        refused(file, file.name)


def test_truncated_files_and_pickles_are_refused(tmp_path):
    np.save(tmp_path / "x.npy", X)
    dataset().to_netcdf(tmp_path / "x.nc", format="NETCDF3_CLASSIC")
    for file in tmp_path.iterdir():
        file.write_bytes(file.read_bytes()[:-1500])
        refused(file, "shorter than its header")
    np.save(tmp_path / "objects.npy", np.array([[{}, {}]]))
    refused(tmp_path / "objects.npy", "real numbers")
    refused(tmp_path / "*.zarr", "no file")
    (tmp_path / "x.docx").touch()
    refused(tmp_path / "x.docx", "does not tell its format")
