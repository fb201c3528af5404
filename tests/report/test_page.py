import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from PIL import Image
from report.report_data import HOSTILE, drawn_words

from ormf.errors import OrmfError
from ormf.pipeline import apply, denoise, factorize, open_result
from ormf.pipeline.jobs.networks.jobs import learn
from ormf.pipeline.report.page import write_report
from ormf.pipeline.report.pictures import save_panels
from ormf.pipeline.results.summary import percent
from ormf.pipeline.store.places import RECORD


def report(result, folder, unusual=1):
    write_report(result, folder / "report.html", unusual=unusual)
    return (folder / "report.html").read_text(encoding="utf-8")


def low_rank(rng, n_samples, n_features=16):
    values = rng.normal(size=(n_samples, 2)) @ rng.normal(size=(2, n_features))
    return values + 0.01 * rng.normal(size=values.shape)


@pytest.fixture(scope="module")
def table_page(table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    report(table[1], folder, unusual=2)
    return folder / "report.html"


def test_a_table_is_summed_up_with_its_labels_as_text(table_page, table):
    page = table_page.read_text(encoding="utf-8")
    assert "<strong>Settled</strong>" in page and "<strong>2</strong> <span>Chosen from the data" in page
    assert f"1. id {HOSTILE[0]}" in html.unescape(page) and "<script" not in page
    assert {HOSTILE[1], HOSTILE[2], "Input"} <= set(drawn_words(page))
    assert str(table[1].parent) not in page
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)"', page))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_draws_every_picture_and_runs_no_label(table_page, tmp_path):
    # Without the page's own policy, which would stop both the probe and a label that had become a script.
    page = re.sub('<meta http-equiv="Content-Security-Policy"[^>]*>', "", table_page.read_text("utf-8"))
    probe = """<script>onload = () => document.body.dataset.found = [document.title, document.scripts.length,
        [...document.images].filter(image => image.naturalWidth > 100).length, document.images.length,
        document.documentElement.scrollWidth <= innerWidth].join("|")</script>"""
    (tmp_path / "probed.html").write_text(page + probe, "utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.run(
        [*command, (tmp_path / "probed.html").as_uri()], capture_output=True, encoding="utf-8", timeout=120
    ).stdout
    count = page.count("<figure>")
    assert count >= 6 and f'data-found="table.zarr · ormf report|1|{count}|{count}|true"' in dom
    assert f"1. id {html.escape(HOSTILE[0], quote=False)}" in dom


def test_a_field_is_drawn_as_maps(field, tmp_path):
    page = report(field[1], tmp_path)
    assert "1. time 2020-02-10" in page and "expected: lat 15, lon 117.5 is" in page
    share = float(open_result(field[1]).modes()["explained_variance_ratio"][0])
    assert {"Mean", f"Mode 1 · {percent(share)}"} <= set(drawn_words(page))
    assert {"lat (degrees north)", "lon (degrees east)", "K"} <= set(drawn_words(page))


def test_each_variable_is_drawn_and_an_unusual_sample_shows_the_one_at_fault(tmp_path):
    values = low_rank(np.random.default_rng(0), 200, 126).reshape(200, 3, 6, 7)
    values[50, 2, 1:3, 1:3] += 30
    units = {"u": "m/s", "v": "knots", "warmth": "kelvin"}
    arrays = {
        name: (("time", "lat", "lon"), values[:, k], {"units": units[name]}) for k, name in enumerate(units)
    }
    xr.Dataset(arrays, {"lat": np.arange(6.0), "lon": np.arange(7.0)}).to_netcdf(tmp_path / "in.nc")
    factorize(tmp_path / "in.nc", tmp_path / "out.zarr", var=list(units))
    page = report(tmp_path / "out.zarr", tmp_path)
    assert all(f">{name}</h3>" in page for name in units)
    assert re.search(r"1\. time 50 · score \S+ · warmth", page)
    assert "kelvin" in str(drawn_words(page)) and "knots" not in str(drawn_words(page))


def test_the_features_behind_a_sample_are_named(table_page, table):
    value = f"{table[0].iloc[123, 0]:.5g}"
    assert f"expected: {HOSTILE[0]} is {value}, not " in html.unescape(table_page.read_text("utf-8"))


def test_only_samples_in_sequence_are_joined_by_a_line(table, field):
    for path, style in (table[1], "None"), (field[1], "-"):
        result = open_result(path)
        assert {
            chart.axes[0].lines[0].get_linestyle() for chart in (result.plot_scores(), result.plot_codes())
        } == {style}


def test_a_scenes_scores_are_a_map(tmp_path):
    values = low_rank(np.random.default_rng(0), 300).reshape(15, 20, 16)
    factorize(values, tmp_path / "out.zarr", sample_dim=("0", "1"))
    result = open_result(tmp_path / "out.zarr")
    (image,) = result.plot_scores().axes[0].images
    np.testing.assert_array_equal(image.get_array(), result["outlier_score"])


def test_a_sensor_table_shows_each_incident_once_with_its_sensors_over_time(tmp_path):
    values, times = (
        low_rank(np.random.default_rng(0), 900),
        pd.date_range("2025-01-01", periods=900, freq="h"),
    )
    values[96:104, 3] += 9
    values[600:604, 5] += 0.3
    table = pd.DataFrame(values, times.rename("time"), [f"pump {each}" for each in range(16)])
    table.to_csv(tmp_path / "pumps.csv")
    factorize(tmp_path / "pumps.csv", tmp_path / "out.zarr")
    page = report(tmp_path / "out.zarr", tmp_path, unusual=2)
    assert "1. time 2025-01-05" in page and "2. time 2025-01-26" in page
    assert {"pump 3", "pump 5", "Input", "Expected"} <= set(drawn_words(page))


@pytest.mark.parametrize("kind", ["nonneg", "counts"])
def test_topics_are_listed_by_their_words(tmp_path, kind):
    rng, words = (
        np.random.default_rng(0),
        [f"{topic}{each}" for topic in ("sea", "sky") for each in range(20)],
    )
    topics = np.kron(np.eye(2), 0.8 ** np.arange(20))
    values = (rng.exponential(size=(300, 2)) * (rng.random((300, 2)) < 0.6)) @ topics
    values = rng.poisson(2 * values) if kind == "counts" else values
    factorize(pd.DataFrame(values, columns=words), tmp_path / "out.zarr", nonneg=kind == "nonneg", rank=2)
    page = report(tmp_path / "out.zarr", tmp_path)
    assert "<td>sea0, sea1, sea2, " in page and "<td>sky0, sky1, sky2, " in page


def test_a_video_lists_its_events(clip, tmp_path):
    page = report(clip[2], tmp_path)
    assert "<td>20</td><td>39</td><td>0.8</td><td>2.6</td>" in page
    assert "stands in" not in page


def test_panels_show_the_object_in_the_input_and_the_outliers_only(clip, tmp_path):
    for _ in range(2):
        save_panels(clip[2], tmp_path / "panels.png")
    pixels = np.asarray(Image.open(tmp_path / "panels.png").convert("RGB")).astype(int)
    is_red = np.abs(pixels - [240, 30, 30]).max(axis=2) < 10
    first, second, third = (part.sum() for part in np.array_split(is_red, 3, axis=1))
    assert first > 1000 and second == 0 and third == pytest.approx(first, rel=0.1)
    with pytest.raises(OrmfError, match="no sample 60"):
        save_panels(clip[2], tmp_path / "panels.png", frame=60)


@pytest.mark.parametrize("change", ["deleted", "rewritten"])
def test_a_stand_in_for_the_input_is_labelled(tmp_path, change):
    rng, path = np.random.default_rng(0), tmp_path / "data.npy"
    np.save(path, low_rank(rng, 200))
    factorize(path, tmp_path / "out.zarr", rank=1)
    path.unlink() if change == "deleted" else np.save(path, low_rank(rng, 200))
    page = report(tmp_path / "out.zarr", tmp_path)
    assert "Low-rank part + outliers" in drawn_words(page) and "Input" not in drawn_words(page)
    assert "stands in" in page and "Given with --rank" in page and "were left out" in page


def test_changed_data_shows_drift_and_the_runs_alerts(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "data.npy"
    values = np.vstack([low_rank(rng, 300), low_rank(rng, 300)])
    values[500:520, 3] += 50 * rng.random(20)
    for stop in 300, 600:
        np.save(path, values[:stop])
        outcome = factorize(path, tmp_path / "out.zarr")
    page = html.unescape(report(tmp_path / "out.zarr", tmp_path))
    assert "Drift between versions" in page and f"Going on now: {outcome.alerts[0]}" in page
    apply(tmp_path / "out.zarr", path, tmp_path / "applied.zarr")
    assert "<strong>Frozen</strong>" in report(tmp_path / "applied.zarr", tmp_path)


@pytest.mark.parametrize(
    ("shape", "options", "words"),
    [
        ((30, 1), {}, "each of 1 value."),
        ((1, 5), {}, "1 sample,"),
        ((30, 5, 6, 7), {}, "step 2 of 5"),
        ((9, 8, 20), {"sample_dim": ("0", "1")}, "72 samples"),
    ],
)
def test_odd_shapes(tmp_path, shape, options, words):
    factorize(np.random.default_rng(0).normal(size=shape), tmp_path / "out.zarr", **options)
    assert words in report(tmp_path / "out.zarr", tmp_path)


def test_a_result_that_is_not_encoded_yet_says_so(field, tmp_path):
    shutil.copytree(field[1], tmp_path / "out.zarr")
    root = json.loads((tmp_path / "out.zarr" / RECORD).read_text())
    root["attributes"]["position"]["encoded"], root["attributes"]["totals"] = 0, {}
    root["attributes"]["order"] = []
    for array in root["consolidated_metadata"]["metadata"].values():
        array["shape"][0] *= array["dimension_names"][0] != "time"
    (tmp_path / "out.zarr" / RECORD).write_text(json.dumps(root))
    assert "unfinished, at 0 of 80 samples" in report(tmp_path / "out.zarr", tmp_path)


def test_what_is_amber_is_said_by_the_job_and_by_the_report(tmp_path):
    outcome = factorize(5 + np.random.default_rng(0).normal(size=(200, 9)), tmp_path / "out.zarr")
    assert any("no better than each feature's mean" in note for note in outcome.notes)
    assert set(write_report(tmp_path / "out.zarr", tmp_path / "report.html").notes) <= set(outcome.notes)
    assert "ormf-finding ormf-doubt" in (tmp_path / "report.html").read_text("utf-8")


def test_data_that_keeps_changing_is_not_called_settled(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "data.npy"
    values = low_rank(rng, 1200)
    values[900:] += 0.03 * rng.normal(size=(300, 16))
    for stop in 300, 600, 900, 1200:
        np.save(path, values[:stop])
        notes = factorize(path, tmp_path / "out.zarr").notes
        assert any("Not settled" in note for note in notes) == (stop == 1200)


def test_zeros(tmp_path):
    factorize(np.zeros((20, 4, 5)), tmp_path / "out.zarr")
    assert "Not measured" in report(tmp_path / "out.zarr", tmp_path)


def test_patches_and_motifs(tmp_path):
    y, x = np.mgrid[:40, :40]
    Image.fromarray((120 + 80 * np.sin(x / 3) * np.cos(y / 5)).astype(np.uint8)).save(tmp_path / "in.png")
    denoise(tmp_path / "in.png", tmp_path / "out.png", store=str(tmp_path / "image.zarr"), rank=6)
    assert "small patch" in report(tmp_path / "image.zarr", tmp_path)
    (tmp_path / "ring.txt").write_text("".join(f"{i} {(i + d) % 30}\n" for i in range(30) for d in (1, 2)))
    learn(tmp_path / "ring.txt", tmp_path / "network.zarr", motif_size=5, rank=3)
    page = report(tmp_path / "network.zarr", tmp_path)
    assert "chain of nodes" in page and "most unusual" not in page


def test_nothing_else_is_overwritten(table, tmp_path):
    (tmp_path / "index.html").write_text("<p>mine</p>")
    for output in tmp_path / "index.html", table[1] / "report.html", table[1].with_suffix(".csv"), tmp_path:
        with pytest.raises(OrmfError):
            write_report(table[1], output)
    with pytest.raises(OrmfError, match=r"\.html"):
        write_report(table[1], tmp_path / "report.pdf")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["<p>mine</p>"]
