import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import numpy as np
import pandas as pd
import pytest
import tifffile
import xarray as xr
import zarr
from moto.server import ThreadedMotoServer
from PIL import Image
from sources.source_checks import check, refused
from sources.test_video import decoded, write

from ormf.pipeline.sources.files import redact

X = np.random.default_rng(5).integers(1, 255, (9, 6, 8), dtype=np.uint8)


@pytest.fixture
def s3(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    settings = {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
    monkeypatch.setitem(fsspec.config.conf, "s3", settings)
    bucket = fsspec.filesystem("s3")
    bucket.mkdir("inputs")
    yield bucket
    server.stop()


def test_every_kind_of_file_on_s3(tmp_path, s3):
    data = xr.DataArray(X, {"time": np.arange(9)}, ("time", "y", "x"), "v")
    data.to_zarr(tmp_path / "x.zarr", zarr_format=2)
    shutil.make_archive(tmp_path / "x", "zip", tmp_path, "x.zarr")
    data.to_netcdf(tmp_path / "4.nc")
    data.astype("f4").to_netcdf(tmp_path / "3.nc", format="NETCDF3_CLASSIC")
    np.save(tmp_path / "x.npy", X)
    tifffile.imwrite(tmp_path / "x.tif", X)
    table = pd.DataFrame(X.reshape(9, -1)).add_prefix("pixel")
    table.to_parquet(tmp_path / "x.parquet")
    table.to_csv(tmp_path / "x.csv")
    (tmp_path / "frames").mkdir()
    for number, frame in enumerate(X):
        Image.fromarray(frame).save(tmp_path / "frames" / f"{number}.png")
    names = [file.name for file in tmp_path.iterdir()]
    clip = write(tmp_path / "x.mp4", range(40))
    s3.put(f"{tmp_path}/", "inputs/", recursive=True)
    for name in [*names, "frames/*.png"]:
        assert check(f"s3://inputs/{name}", X).identity.removesuffix("#v") == f"s3://inputs/{name}"
    check("s3://inputs/x.mp4", decoded(clip))
    refused("s3://inputs/missing.zarr", "does not exist")


def test_zarr_on_a_web_server_that_lists_no_folders(tmp_path):
    class Handler(SimpleHTTPRequestHandler):
        def list_directory(self, path):
            self.send_error(404)

    xr.DataArray(X, name="v").to_zarr(tmp_path / "group", zarr_format=2)
    zarr.create_array(tmp_path / "bare", data=X)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name in "group", "bare":
            check(f"http://127.0.0.1:{server.server_port}/{name}", X)
        server.shutdown()


def test_a_store_behind_any_fsspec_url(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=X)
    assert check(f"file://{tmp_path}/x.zarr", X).identity == str(tmp_path / "x.zarr")
    memory = fsspec.filesystem("memory")
    memory.put(str(tmp_path / "x.zarr"), "/remote.zarr", recursive=True)
    check("memory://remote.zarr", X)
    memory.rm("/remote.zarr", recursive=True)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://ann:p@ss@host/x.nc?token=secret&a=b", "https://host/x.nc"),
        ("https://host/x.nc?secret", "https://host/x.nc"),
        ("s3://key:sec/ret@bucket/x.zarr", "s3://bucket/x.zarr"),
        ("s3://bucket/part_?.nc", "s3://bucket/part_?.nc"),
        ("https://host:8080/me@2x/x.nc", "https://host:8080/me@2x/x.nc"),
        ("zip://a.csv::sftp://ann:secret@host/b.zip", "zip://a.csv::sftp://host/b.zip"),
        ("404, url='https://host/x?sig=secret' failed", "404, url='https://host/x' failed"),
    ],
)
def test_secrets_are_cut_from_urls(url, shown):
    assert redact(url) == shown


def test_no_secret_reaches_an_identity_or_a_message():
    url = "memory://ann:secret@host/x.npy"
    assert "secret" not in refused(url, "does not exist")
    with fsspec.open(url, "wb") as file:
        np.save(file, X)
    assert check(url, X).identity == "memory://host/x.npy"
    fsspec.filesystem("memory").rm(url)
