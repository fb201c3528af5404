import json
import platform
import re
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import zarr
from inputs import write_noisy_image
from planted import plant

from ormf import OrmfError
from ormf.batches import batches
from ormf.pipeline import factorize
from ormf.pipeline.engine.executor import Executor, Work
from ormf.pipeline.store.fields import Plan
from ormf.recycling import Recycler

MEASURE = """
import ctypes, json, pathlib, pkgutil, sys
from ormf.pipeline.budget import Budget

def status(name):
    return 1024 * int(pathlib.Path("/proc/self/status").read_text().split(name)[1].split()[0])

for name, *paths in json.loads(sys.argv[1]):
    job = pkgutil.resolve_name(f"ormf.pipeline.{name}")
    planned = job(*paths, memory="800MB", dry_run=True).figures["peak_memory"]
    ctypes.CDLL(None).malloc_trim(0)
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    before = status("VmRSS:")
    job(*paths, memory="800MB")
    print(planned, status("VmHWM:"), planned - Budget(None).libraries, status("VmHWM:") - before)
"""

on_linux = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads the peak from /proc")


def assert_within_their_plans(jobs, warm_up=()):
    """After a warm-up the libraries are loaded, and each job's own rise is held to its own part of the plan."""
    command = [sys.executable, "-P", "-c", MEASURE, json.dumps([*warm_up, *jobs], default=str)]
    lines = subprocess.check_output(command).splitlines()[len(warm_up) :]
    planned, peak, own, rise = np.array([line.split() for line in lines], int).T
    assert len(lines) == len(jobs)
    assert all(planned / 3 < peak) and all(peak < planned) and all(planned <= 800e6)
    if warm_up:
        assert 0.2 < max(rise / own) < 1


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
    assert_within_their_plans([(job, tmp_path / "in.zarr", tmp_path / "out.zarr")])


@on_linux
def test_denoise_keeps_to_its_plan(tmp_path):
    def job(side):
        write_noisy_image(tmp_path / f"{side}.png", side)
        return "denoise", tmp_path / f"{side}.png", tmp_path / "out.png"

    assert_within_their_plans([job(768)], warm_up=[job(16)])


@on_linux
def test_the_network_jobs_keep_to_their_plans(tmp_path):
    def jobs(n_nodes):
        graph, pairs, model = (tmp_path / f"{n_nodes}{end}" for end in (".csv", ".txt", ".zarr"))
        sources, steps = np.random.default_rng(0).integers([n_nodes, 30], size=(8 * n_nodes, 2)).T
        np.savetxt(graph, np.c_[sources, sources + steps + 1], "%d", delimiter=",")
        np.savetxt(pairs, np.c_[sources, sources + 2][:2000], "%d")
        return [
            ("networks.learn", graph, model),
            ("networks.reconstruct", model, graph, tmp_path / "edges.csv"),
            ("networks.score", model, graph, pairs, tmp_path / "scores.csv"),
        ]

    assert_within_their_plans(jobs(30_000), warm_up=jobs(100))


def test_a_budget_that_suits_two_threads_gives_the_same_plan_with_sixty_four(tmp_path, monkeypatch):
    data, plans = np.ones((1100, 8000), np.float32), []
    monkeypatch.setattr("ormf.pipeline.jobs.matrix.MatrixJob.rehearsed", lambda job, cost: cost)
    for cores in 2, 64:
        monkeypatch.setattr("ormf.kernels.threads._cores", lambda cores=cores: cores)
        figures = factorize(data, tmp_path / "out.zarr", memory="1GB", dry_run=True).figures
        assert figures["peak_memory"] <= 1e9
        plans.append([figures[name] for name in ("batch", "pilot", "max_rank")])
    assert plans[0] == plans[1]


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


def test_recycled_zeros_are_erased_by_their_last_user():
    recycler, shape = Recycler(), (2000, 1000)
    first = recycler.zeros(shape, np.int16, lambda used: used[7].fill(0))
    first[7], address = 1, first.ctypes.data
    del first
    second = recycler.zeros((1900, 1000), np.int16, lambda used: None)
    assert second.ctypes.data == address and not second.any()


@pytest.mark.parametrize("lanes", [1, 2])
def test_the_graph_reads_one_range_ahead_of_its_lanes(lanes):
    held, most = set(), []

    def read(job, start, stop):
        held.add(start)
        most.append(len(held))

    def compute(job, start, stop, batch):
        time.sleep(0.005)
        held.remove(start)
        return [start]

    job = SimpleNamespace(
        lanes=lanes,
        threads=2,
        reads_in_turn=False,
        source=SimpleNamespace(reads_at_once=lambda batch: True),
        plan=Plan(10, 10, 1),
    )
    assert Executor().total(job, Work(read, compute), list(batches(5, 200, 10))) == [5, *range(10, 200, 10)]
    assert max(most) <= lanes + 1
