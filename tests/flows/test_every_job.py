"""Each kind of job once, through the command. `.ci/run` repeats this on the newest and the lowest dependencies."""

from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster
from inputs import MATRIX_WRITERS, write_clubs, write_matrix, write_noisy_image, write_video
from PIL import Image
from planted import plant, relative_error
from stores import grow, load, rebuilt, save

from ormf.flows.cli import main
from ormf.video.scene import generate_scene

pytestmark = pytest.mark.xdist_group("prefect")
TRUTH = plant(n=600, d=100, outliers=0.02)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ormf(command):
    assert main(command.split()) == 0


@pytest.fixture(params=["alone", "flow"])
def job(request, monkeypatch, capsys):
    if request.param == "flow":
        monkeypatch.setenv("PREFECT_API_URL", request.getfixturevalue("server"))

    def run(command):
        ormf(command)
        assert "Prefect" not in capsys.readouterr().out  # as a note would say, had the run gone unrecorded

    return run


def assert_finds_the_truth(store):
    assert relative_error(rebuilt(load(store)).reshape(TRUTH.clean.shape), TRUTH.clean) < 0.02


@pytest.mark.parametrize("suffix", MATRIX_WRITERS)
def test_factorize_each_format(suffix):
    write_matrix(Path(f"in.{suffix}"), TRUTH.data)
    ormf(f"factorize in.{suffix} out.zarr")
    ormf("verify out.zarr")
    assert_finds_the_truth("out.zarr")


def test_append_and_apply(job):
    save("in.zarr", TRUTH.data[:400])
    job("factorize in.zarr out.zarr")
    grow("in.zarr", TRUTH.data[400:])
    job("factorize in.zarr out.zarr")
    job("apply out.zarr in.zarr applied.zarr")
    assert_finds_the_truth("out.zarr")
    assert_finds_the_truth("applied.zarr")


def test_report_and_export_a_matrix():
    save("in.zarr", TRUTH.data)
    ormf("factorize in.zarr out.zarr")
    for command in (
        "report out.zarr page.html",
        "export out.zarr scores.csv",
        "export out.zarr codes.parquet",
    ):
        ormf(command)
    assert "data:image" in Path("page.html").read_text("utf-8")
    assert len(pd.read_csv("scores.csv")) == len(pd.read_parquet("codes.parquet")) == 600


def test_factorize_on_a_cluster():
    source = save(Path("in.zarr").resolve(), TRUTH.data)
    with LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        ormf(f"factorize {source} out.zarr --cluster {cluster.scheduler_address}")
    assert_finds_the_truth("out.zarr")


def test_separate_and_export_twice(job):
    frames, masks = generate_scene(120, 96, 128)
    write_video("in.mp4", frames)
    job("separate in.mp4 out.zarr")
    found = load("out.zarr").mask.values.astype(bool)
    assert 2 * (found & masks).sum() / (found.sum() + masks.sum()) > 0.6
    for _ in range(2):
        ormf("export out.zarr moving.mp4")
    with av.open("moving.mp4") as container:
        assert sum(1 for _ in container.decode(video=0)) == 120


def test_denoise(job):
    clean = write_noisy_image("noisy.png", 64)
    job("denoise noisy.png restored.png --rank 16")
    assert relative_error(np.asarray(Image.open("restored.png")), clean) < 0.05  # from 0.3


def test_networks(job):
    write_clubs("edges.csv", 120)
    pairs = [(node, node + step) for step in (10, 60) for node in range(10)]
    pd.DataFrame(pairs, columns=["source", "target"]).to_csv("pairs.csv", index=False)
    job("network learn edges.csv model.zarr --motif-size 9 --rank 9")
    job("network reconstruct model.zarr edges.csv rebuilt.csv")
    job("network score model.zarr edges.csv pairs.csv scores.csv")
    job("network score edges.csv likeliest.csv --top 5")
    assert len(Path("likeliest.csv").read_text().splitlines()) == 11
    edges, scores = pd.read_csv("rebuilt.csv"), pd.read_csv("scores.csv").score
    assert (edges.source // 20 == edges.target // 20).mean() > 0.9
    assert scores[:10].mean() > scores[10:].mean()
