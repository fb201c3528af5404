import re
import subprocess
import sys

import numpy as np
import pytest
import zarr
from PIL import Image
from planted import plant

from ormf import OrmfError
from ormf.pipeline import factorize
from ormf.pipeline.engine.overlap import batches, read_ahead
from ormf.recycling import Recycler

MEASURE = """
import pkgutil, sys
job = pkgutil.resolve_name(f"ormf.pipeline.{sys.argv[1]}")
planned = job(*sys.argv[2:], memory="800MB", dry_run=True).figures["peak_memory"]
job(*sys.argv[2:], memory="800MB")
print(planned, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")


def assert_within_its_plan(job, *paths):
    command = [sys.executable, "-P", "-c", MEASURE, job, *paths]
    planned, peak_kb = map(int, subprocess.run(command, check=True, capture_output=True).stdout.split())
    assert planned / 3 < peak_kb * 1024 < planned <= 800e6


@on_linux
@pytest.mark.parametrize(
    ("job", "shape", "chunks", "dtype"),
    [
        ("factorize", (3000, 10_000), (100, 10_000), "float32"),
        ("factorize", (7000, 10_000), (7000, 100), "float32"),
        ("factorize", (100, 150_000), (10, 50_000), "uint8"),
        ("separate", (300, 240, 320, 3), (16, 240, 320, 3), "uint8"),
    ],
    ids=["rows", "columns", "wide", "video"],
)
def test_the_measured_peak_is_under_the_planned_one(tmp_path, job, shape, chunks, dtype):
    some = 20 * plant(n=100, d=np.prod(shape[1:]) // 10, rank=3, outliers=0.01).data.clip(0)
    data = np.tile(some.astype(dtype), (shape[0] // 100, 10)).reshape(shape)
    zarr.create_array(
        tmp_path / "in.zarr", data=data, chunks=chunks, compressors=zarr.codecs.BloscCodec(cname="lz4")
    )
    assert_within_its_plan(job, tmp_path / "in.zarr", tmp_path / "out.zarr")


@on_linux
def test_denoise_keeps_to_its_plan(tmp_path):
    rng = np.random.default_rng(0)
    pixels = (128 + 100 * np.outer(np.sin(np.arange(1200) / 40), np.cos(np.arange(1100) / 25))).astype(
        np.uint8
    )
    pixels[rng.random(pixels.shape) < 0.05] = 255
    Image.fromarray(pixels).save(tmp_path / "in.png")
    assert_within_its_plan("denoise", tmp_path / "in.png", tmp_path / "out.png")


@on_linux
def test_the_network_jobs_keep_to_their_plans(tmp_path):
    rng, graph, model = np.random.default_rng(0), tmp_path / "edges.csv", tmp_path / "model.zarr"
    sources = rng.integers(10_000, size=80_000)
    np.savetxt(graph, np.c_[sources, sources + rng.integers(1, 30, 80_000)], "%d", delimiter=",")
    assert_within_its_plan("networks.learn", graph, model)
    assert_within_its_plan("networks.reconstruct", model, graph, tmp_path / "out.csv")


def test_a_job_that_cannot_fit_is_refused_with_a_size_that_will_do(tmp_path):
    data = np.ones((40, 50_000), np.float32)
    with pytest.raises(OrmfError, match="300MB is allowed") as refusal:
        factorize(data, tmp_path / "out.zarr", memory="300MB")
    enough = re.search(r"--memory (\S+)\.", str(refusal.value))[1]
    assert factorize(data, tmp_path / "out.zarr", memory=enough, dry_run=True).figures["new_samples"] == 40
    assert not (tmp_path / "out.zarr").exists()


@pytest.mark.parametrize("memory", ["lots", "2", "GB", "-1GB"])
def test_a_budget_must_be_a_size(tmp_path, memory):
    with pytest.raises(OrmfError, match="like 800MB"):
        factorize(np.ones((4, 4)), tmp_path / "out.zarr", memory=memory)


def test_memory_is_recycled_only_once_no_view_of_it_is_left():
    recycler, shape, dtype = Recycler(), (2000, 1000), np.dtype("float32")
    row = recycler.empty(shape, dtype)[0].reshape(10, 100)
    address, other = row.ctypes.data, recycler.empty(shape, dtype)
    assert not np.shares_memory(row, other)
    del row
    assert recycler.empty(shape, dtype).ctypes.data == address


def test_reading_runs_a_bounded_distance_ahead():
    started = []
    for (start, stop), value in read_ahead(lambda a, b: started.append(a) or b, batches(5, 100, 10), depth=2):
        assert value == stop
        assert max(started) <= start // 10 * 10 + 20
    assert started == [5, *range(10, 100, 10)]
