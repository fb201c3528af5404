import os
import signal

import dask
import numpy as np
import pytest
import scipy.sparse
from distributed import Client, LocalCluster, Status
from planted import plant, plant_tensor, relative_error
from planted_counts import plant_counts
from stores import KillAfter, Killed, assert_same_arrays, load, rebuilt, save

from ormf import OrmfError
from ormf.pipeline import apply, events, factorize, open_result, separate
from ormf.pipeline.changes.arranged import Arranged
from ormf.pipeline.jobs.matrix import MatrixJob
from ormf.video.scene import generate_scene

pytestmark = pytest.mark.xdist_group("cluster")


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as started:
        yield started


@pytest.fixture(params=["by samples", "by features"])
def case(request, tmp_path, monkeypatch):
    """An input, and a local run on it."""
    monkeypatch.setattr("ormf.learner.sizes.MINIBATCH_ENTRIES", 2**18)
    monkeypatch.setattr("ormf.pipeline.jobs.matrix_plans._CHUNK_ENTRIES", 1)
    shape = {"n": 9000, "d": 300} if request.param == "by samples" else {"n": 1300, "d": 3000}
    source = save(tmp_path / "in.zarr", plant(**shape, gaps=0.02).data, rows=64)
    factorize(source, tmp_path / "local.zarr")
    if request.param == "by features":
        peak = MatrixJob._peak

        def too_much(job, *sizes):
            return peak(job, *sizes) + 10**12 * (job.executor.is_remote and type(job) is MatrixJob)

        monkeypatch.setattr(MatrixJob, "_peak", too_much)
    return source, load(tmp_path / "local.zarr")


def assert_agrees(output, local):
    result = load(output)
    assert relative_error(rebuilt(result), rebuilt(local)) < 1e-3
    assert relative_error(result.outliers, local.outliers) < 1e-3
    assert np.quantile(np.abs(result.outlier_score / local.outlier_score - 1), 0.99) < 0.05


class KillAWorker(events.Listener):
    """Once in each pass."""

    def __init__(self, cluster):
        self.cluster, self.phases = cluster, {"learning", "encoding"}

    def progress(self, progress):
        if progress.phase in self.phases:
            self.phases.remove(progress.phase)
            with Client(self.cluster, set_as_default=False) as client:
                client.wait_for_workers(2)
                os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)


def test_a_cluster_agrees_on_sparse_counts(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("ormf.learner.sizes.SPARSE_VALUES", 6000)
    scipy.sparse.save_npz(
        source := tmp_path / "in.npz", scipy.sparse.csr_array(plant_counts(1500, 200, 3, bursts=0.001).data)
    )
    factorize(source, tmp_path / "local.zarr")
    factorize(source, tmp_path / "out.zarr", cluster=cluster.scheduler_address)
    local, shared = (open_result(tmp_path / name) for name in ("local.zarr", "out.zarr"))
    for name in ("low_rank", "outliers"):
        assert relative_error(shared[name], local[name]) < 1e-3


def test_a_cluster_agrees_on_a_tensor(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("ormf.learner.sizes.MINIBATCH_ENTRIES", 2**15)
    source = save(tmp_path / "in.zarr", plant_tensor((1600, 12, 10), 3, outliers=0.02).data, rows=64)
    factorize(source, tmp_path / "local.zarr", tensor=True)
    factorize(source, tmp_path / "out.zarr", tensor=True, cluster=cluster.scheduler_address)
    assert_agrees(tmp_path / "out.zarr", load(tmp_path / "local.zarr"))


def test_a_cluster_agrees_with_a_local_run(cluster, case, tmp_path):
    source, local = case
    factorize(source, tmp_path / "out.zarr", cluster=cluster.scheduler_address)
    assert_agrees(tmp_path / "out.zarr", local)
    with Client(cluster):
        apply(tmp_path / "local.zarr", source, tmp_path / "applied.zarr")
    assert_agrees(tmp_path / "applied.zarr", local)


def test_a_killed_worker_changes_nothing(cluster, case, tmp_path, commit_often):
    source, local = case
    killer = KillAWorker(cluster)
    with events.listening(killer):
        factorize(source, tmp_path / "out.zarr", cluster=cluster.scheduler_address)
    assert not killer.phases
    assert_agrees(tmp_path / "out.zarr", local)


def test_a_store_moves_between_a_cluster_and_one_process(cluster, case, tmp_path, commit_often):
    source, local = case
    for address in (cluster.scheduler_address, None, cluster.scheduler_address):
        with pytest.raises(Killed), events.listening(KillAfter(1 + (address is None))):
            factorize(source, tmp_path / "out.zarr", cluster=address)
    factorize(source, tmp_path / "out.zarr")
    assert_agrees(tmp_path / "out.zarr", local)


def watch_the_driver(monkeypatch):
    """The lengths of the ranges that this process reads from now on."""
    read, rows = Arranged.read, []
    monkeypatch.setattr(Arranged, "read", lambda view, *at: rows.append(at[1] - at[0]) or read(view, *at))
    monkeypatch.setattr(Arranged, "read_rows", lambda *_: pytest.fail("the driver read the pilot"))
    return rows


def test_video_is_learned_and_encoded_on_the_workers(cluster, tmp_path, monkeypatch):
    source = save(tmp_path / "in.zarr", generate_scene(420, 48, 64, seed=0)[0], rows=16)
    separate(source, tmp_path / "local.zarr")
    rows = watch_the_driver(monkeypatch)
    separate(source, tmp_path / "out.zarr", cluster=cluster.scheduler_address)
    assert not rows
    assert_same_arrays(tmp_path / "out.zarr", tmp_path / "local.zarr")


def test_no_minibatch_passes_through_the_driver(cluster, case, tmp_path, monkeypatch):
    source, rows = case[0], watch_the_driver(monkeypatch)
    factorize(source, tmp_path / "out.zarr", cluster=cluster.scheduler_address)
    assert not rows


def test_a_plan_respects_the_workers_memory_and_a_paused_worker_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("ormf.pipeline.engine.cluster._WAIT_SECONDS", 1)
    source = save(tmp_path / "in.zarr", plant(n=300).data)
    local = {
        "n_workers": 1,
        "processes": False,
        "protocol": "tcp",
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with (
        dask.config.set({"distributed.worker.memory.pause": False}),
        LocalCluster(**local) as cluster,
        Client(cluster) as client,
    ):
        worker = cluster.workers[0]
        cluster.scheduler.workers[worker.address].memory_limit = 300e6
        with pytest.raises(OrmfError, match="higher --memory-limit"):
            factorize(source, tmp_path / "out.zarr")
        cluster.scheduler.workers[worker.address].memory_limit = 1e12
        client.run(lambda dask_worker: setattr(dask_worker, "status", Status.paused))
        with pytest.raises(OrmfError, match=f"{worker.address} is paused"):
            factorize(source, tmp_path / "out.zarr")


def test_problems_are_named_before_any_work(cluster, tmp_path, free_port, monkeypatch):
    monkeypatch.setattr("ormf.pipeline.engine.cluster._CONNECT_SECONDS", 1)
    data, output = np.ones((20, 5), np.float32), tmp_path / "out.zarr"
    with pytest.raises(OrmfError, match="No dask scheduler answers"):
        factorize(save(tmp_path / "in.zarr", data), output, cluster=f"tcp://127.0.0.1:{free_port()}")
    with pytest.raises(OrmfError, match="storage that all of them share"):
        factorize(save("memory://only-here.zarr", data), output, cluster=cluster.scheduler_address)
    with pytest.raises(OrmfError, match="object in this process"):
        factorize(data, output, cluster=cluster.scheduler_address)
    assert not output.exists()
