import re
import subprocess
import sys

import numpy as np
import pytest
import zarr
from planted import plant

from ormf import OrmfError
from ormf.pipeline import factorize
from ormf.pipeline.engine.overlap import batches, read_ahead
from ormf.recycling import Recycler

MEASURE = """
import sys, psutil
from ormf import pipeline
job = getattr(pipeline, sys.argv[1])
planned = job(*sys.argv[2:4], memory=sys.argv[4], dry_run=True).figures["peak_memory"]
job(*sys.argv[2:4], memory=sys.argv[4])
print(planned, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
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
    command = [sys.executable, "-P", "-c", MEASURE, job, tmp_path / "in.zarr", tmp_path / "out.zarr", "800MB"]
    planned, peak_kb = map(int, subprocess.run(command, check=True, capture_output=True).stdout.split())
    assert planned / 3 < peak_kb * 1024 < planned <= 800e6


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
