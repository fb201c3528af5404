import subprocess
import sys

import dask.array as da
import numcodecs
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from sources.source_checks import check, refused, values

from ormf.errors import OrmfError
from ormf.pipeline.sources import arrays, open_source, require
from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.fields import Field
from ormf.pipeline.sources.views import View

X = np.random.default_rng(0).normal(size=(23, 5, 6)).astype(np.float32)


def counting_source(data, chunks):
    """A source, and how often it has decoded each chunk."""
    counts = np.zeros([-(-size // chunk) for size, chunk in zip(data.shape, chunks, strict=True)], int)

    def read(box):
        counts[tuple(slice(s.start // c, -(-s.stop // c)) for s, c in zip(box, chunks, strict=True))] += 1
        return data[box]

    return ArraySource(Field(View(data.shape, data.dtype, read), chunks=chunks), "data", threads=1), counts


@settings(max_examples=40)
@given(st.data())
def test_any_chunking_and_any_sample_axes_give_the_same_matrix(data):
    shape = data.draw(st.lists(st.integers(1, 6), min_size=2, max_size=4))
    chunks = tuple(data.draw(st.integers(1, 7)) for _ in shape)
    order = data.draw(st.permutations(range(len(shape))))
    axes = order[: data.draw(st.integers(1, len(shape) - 1))]
    array = np.arange(np.prod(shape), dtype=np.uint16).reshape(shape)
    expected = np.moveaxis(array, axes, range(len(axes))).reshape(np.prod([shape[a] for a in axes]), -1)
    asked = [str(axis) for axis in axes]
    check(array, expected, sample_dims=asked)
    check(ArraySource(Field(array, chunks=chunks), "data", asked), expected)
    check(da.from_array(array, chunks), expected, sample_dims=asked)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("compressor", ["blosc", "zstd"])
def test_whole_chunks_are_read_as_zarr_reads_them(tmp_path, zarr_format, compressor):
    codecs = {
        "blosc": (numcodecs.Blosc, zarr.codecs.BloscCodec),
        "zstd": (numcodecs.Zstd, zarr.codecs.ZstdCodec),
    }
    options = {
        "chunks": (2, 600_000),
        "zarr_format": zarr_format,
        "compressors": codecs[compressor][zarr_format - 2](),
    }
    data = np.random.default_rng(0).random((7, 600_000), np.float32)
    data[2:4] = 0  # a chunk that is not stored
    zarr.create_array(tmp_path / "in.zarr", data=data, **options)
    with open_source(tmp_path / "in.zarr") as source:
        np.testing.assert_array_equal(source.read(0, 7), data)
    zarr.create_array(tmp_path / "short.zarr", data=data[:1], **options | {"chunks": (1, 600_000)})
    key = "0.0" if zarr_format == 2 else "c/0/0"
    (tmp_path / "short.zarr" / key).replace(tmp_path / "in.zarr" / key)
    with pytest.raises(OrmfError), open_source(tmp_path / "in.zarr") as source:
        source.read(0, 2)


def test_small_reads_decode_each_chunk_once():
    source, counts = counting_source(X, (8, 2, 6))
    rows = [source.read(start, min(start + 3, 23)) for start in range(0, 23, 3)]
    np.testing.assert_array_equal(np.concatenate(rows), X.reshape(23, -1))
    assert (counts == 1).all()
    assert (source.chunk_samples, source.chunk_features) == (8, 12)
    source.read_rows([0, 3, 7, 9, 12])
    assert counts[:, 0, 0].tolist() == [2, 2, 1]


def test_changing_a_result_does_not_change_the_next_read():
    source, _ = counting_source(X, (8, 5, 6))
    source.read(1, 3)[:] = 0
    np.testing.assert_array_equal(source.read(1, 3), X[1:3].reshape(2, -1))


def test_a_band_too_large_to_keep_is_read_by_features(monkeypatch):
    monkeypatch.setattr(arrays, "BAND_BYTES", 100)
    source, counts = counting_source(X, (23, 1, 2))
    assert source.needs_restaging
    assert (source.chunk_samples, source.chunk_features) == (23, 2)
    source.read(0, 23, slice(8, 12))
    assert np.argwhere(counts).tolist() == [[0, 1, 1], [0, 1, 2]]
    counts[:] = 0
    np.testing.assert_array_equal(source.read_rows([1, 9, 20]), X[[1, 9, 20]].reshape(3, -1))
    assert (counts == 1).all()


def test_shrinking_gives_up_a_large_band():
    source = open_source(da.zeros((4000, 4000), chunks=(4000, 10), dtype="f4"))
    before = source.overhead_bytes
    assert not source.needs_restaging
    source.shrink()
    assert source.needs_restaging
    assert source.overhead_bytes <= before - 4000 * 4000 * 4


def test_a_dask_graph_is_computed_only_where_it_is_read():
    computed = []

    def block(values, block_id=None):
        computed.append(block_id[0])
        return values + block_id[0]

    array = da.zeros((3000, 2), chunks=(1, 2)).map_blocks(block, meta=np.empty((0, 0)))
    source = open_source(array)
    assert not computed
    assert source.read(1022, 1026)[:, 0].tolist() == [1022, 1023, 1024, 1025]
    assert sorted(computed) == [1022, 1023, 1024, 1025]


def test_uneven_dask_chunks():
    check(da.from_array(X, ((1, 0, 15, 7), (4, 1), 6)) * 2, X * 2)


@pytest.mark.parametrize(
    ("stored", "read"),
    [("u1", "u1"), (">u2", "u2"), ("i2", "f4"), ("u4", "f8"), ("f2", "f4"), ("f8", "f8"), ("?", "f4")],
)
def test_values_come_in_the_smallest_type_that_holds_them(stored, read):
    array = np.arange(12).reshape(4, 3).astype(stored)
    assert check(array, array).layout.dtype == read


def test_masks_become_gaps_and_infinities_pass():
    masked = np.ma.masked_equal(np.array([[1, 2], [3, 4]], np.uint8), 3)
    check(masked, [[1, 2], [np.nan, 4]])
    check(da.from_array(masked, 1), [[1, 2], [np.nan, 4]])
    check([[np.inf, 1.0], [2.0, -np.inf]], [[np.inf, 1], [2, -np.inf]])


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "lil"])
def test_sparse_matrices(kind):
    matrix = scipy.sparse.random_array((20, 9), density=0.3, rng=0).asformat(kind)
    check(matrix, matrix.toarray())
    check(matrix, matrix.toarray().T, sample_dims=["1"])


def test_xarray_keeps_names_coordinates_and_units():
    times = pd.date_range("2020-01-01", periods=6, freq="h")
    labels = {"Time": times, "lat": ("lat", np.arange(23.0), {"units": "degrees_north"}), "height": 2.0}
    array = xr.DataArray(X, labels, ("lat", "lon", "Time"), "t2m", {"units": "K"})
    for input in array, array.chunk(Time=4), array.to_dataset():
        source = check(input, np.moveaxis(X, 2, 0))
        assert (source.layout.samples, source.layout.features) == ({"Time": 6}, {"lat": 23, "lon": 5})
        assert source.layout.attrs == {"units": "K"}
        assert source.layout.coords["lat"].attrs == {"units": "degrees_north"}
        assert source.layout.coords["height"].values == 2
        np.testing.assert_array_equal(source.found_coords["Time"], times)


def test_several_sample_dimensions():
    cube = xr.DataArray(X, {"y": np.arange(5) * 2, "x": np.arange(6)}, ("band", "y", "x"))
    source = check(cube, X.reshape(23, 30).T, sample_dims=["y", "x"])
    assert source.layout.line == 6
    assert list(source.layout.coords) == ["x"]
    assert source.found_coords["y"].tolist() == [0, 2, 4, 6, 8]


def test_unnamed_dimensions():
    assert open_source(X).layout.features == {"dim_1": 5, "dim_2": 6}
    layout = open_source(X[0], sample_dims=["-1"]).layout
    assert (layout.samples, layout.features) == ({"sample": 6}, {"feature": 5})


def test_a_source_passes_through():
    source = open_source(X)
    assert open_source(source) is source


def test_refusals():
    refused(X.astype(complex), "complex")
    refused(np.array([["a", "b"]]), "text")
    refused(X[0, 0], "no dimension left")
    refused(np.float32(1), "no dimension left")
    refused(X[:, :0], "empty")
    refused(X, "no dimension 'depth'.*sample, dim_1, dim_2", sample_dims=["depth"])
    refused(X, "twice", sample_dims=["0", "-3"])
    refused([[1, 2], [3]], "differ in length")
    refused({"a": 1}, "Cannot read a dict")
    lazy = da.from_array(X[0])
    refused(lazy[lazy[:, 0] > 0], "compute_chunk_sizes")
    two = xr.Dataset({"u": (("t", "y", "x"), X), "v": (("t", "y", "x"), -X)})
    refused(two, r"--var from u \(23 × 5 × 6\), v ")
    refused(two, "no variable 'w'", var="w")
    np.testing.assert_array_equal(values(two, var="v"), -X.reshape(23, -1))
    with pytest.raises(OrmfError, match=r"ormf\[hdf5\]"):
        require("a_library_that_is_not_installed", "hdf5")


def test_a_failure_that_may_pass_stays_an_oserror(tmp_path, monkeypatch):
    zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(8, 5, 6), compressors=None)
    source = open_source(tmp_path / "x.zarr")

    def fail(*arguments, **keywords):
        raise OSError(5, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(zarr.Array, "get_basic_selection", fail)
        with pytest.raises(OSError, match="Input/output"):
            source.read(0, 3)
    np.testing.assert_array_equal(source.read(0, 3), X[:3].reshape(3, -1))


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's accounting of mapped pages")
def test_a_pass_over_a_file_or_a_map_leaves_no_pages_and_imports_no_other_format(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (4000, 8000)).flush()
    script = """
import sys, numpy, psutil
from ormf.pipeline.sources import open_source
for input in sys.argv[1], numpy.load(sys.argv[1], mmap_mode="r"):
    source = open_source(input)
    before = psutil.Process().memory_info().rss
    for start in range(0, 4000, 100):
        source.read(start, start + 100)
    assert psutil.Process().memory_info().rss - before < 32e6
assert not {"av", "h5py", "netCDF4", "tifffile", "PIL"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "x.npy"], check=True)
