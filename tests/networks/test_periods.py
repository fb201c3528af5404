import numpy as np
import pandas as pd
import pytest
import xarray as xr

from ormf.errors import OrmfError
from ormf.pipeline.jobs.networks.changing import read_history
from ormf.pipeline.jobs.networks.options import LearnOptions
from ormf.pipeline.networks import learn
from ormf.pipeline.report.page import write_report

SMALL = {"motif_size": 6, "rank": 4, "period": "4h"}
START, FLOOD = pd.Timestamp("2024-05-01"), slice(170, 176)


@pytest.fixture(autouse=True)
def _in_a_folder_with_short_learning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ormf.pipeline.jobs.networks.jobs._MINIBATCHES", 4)


def traffic():
    """Teams talk by day, and at night all back up to one server. For a day, a stranger floods p7."""
    rng, rows = np.random.default_rng(0), []
    for period in range(180):
        people = rng.integers(40, size=rng.poisson(300))
        others = people // 8 * 8 + rng.integers(8, size=len(people))
        ends = [(f"p{a}", f"p{b}" if period % 6 else "server") for a, b in zip(people, others, strict=True)]
        ends += [("<b>=eve", "p7")] * 200 * (FLOOD.start <= period < FLOOD.stop)
        rows += [(a, b, START + pd.Timedelta(hours=4 * period, minutes=len(a))) for a, b in ends]
    return pd.DataFrame(rows, columns=["source", "target", "time"])


def test_a_flood_is_scored_alerted_and_drawn_with_its_nodes_however_the_edges_arrive(tmp_path):
    edges, folder = traffic(), tmp_path / "log"
    cut = edges["time"].searchsorted(START + pd.Timedelta(days=27)) + 100  # within a period
    folder.mkdir()
    edges[:cut].to_parquet(folder / "0.parquet")
    first = learn(folder, "out.zarr", live=True, **SMALL)
    assert first.figures["new_samples"] == 162 and not first.alerts
    motifs = xr.open_zarr("out.zarr")["motifs"].values
    edges[cut:].to_csv(folder / "1.csv", index=False)
    second, result = learn(folder, "out.zarr", **SMALL), xr.open_zarr("out.zarr").load()
    assert second.figures["new_samples"] == 18
    assert second.alerts and all("<b>=eve has 200 connections, not 0" in alert for alert in second.alerts)
    np.testing.assert_array_equal(result["motifs"], motifs)
    np.testing.assert_array_equal(result["time"], pd.date_range(START, periods=180, freq="4h"))
    scores, shares = result["outlier_score"].values, result["shares"].values
    assert scores[FLOOD].min() > 2 * np.delete(scores, FLOOD).max()
    assert [bool(each) for each in result["nodes"].values] == [170 <= at < 176 for at in range(180)]
    assert shares.sum(axis=1) == pytest.approx(1, abs=1e-5)
    assert np.abs(shares[::6].mean(axis=0) - shares[3::6].mean(axis=0)).sum() > 0.5  # a star against teams

    edges[::-1].to_parquet("whole.parquet")
    learn("whole.parquet", "whole.zarr", **SMALL)
    np.testing.assert_array_equal(xr.open_zarr("whole.zarr")["outlier_score"], scores)
    write_report("out.zarr", "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "Motifs over time" in page and "&lt;b&gt;=eve has 200" in page
    for options, cause in [
        ({"rank": 5}, "4 motifs of 6 nodes"),
        ({"period": "1d"}, "period"),
        ({"period": "1"}, "length"),
    ]:
        with pytest.raises(OrmfError, match=cause):
            learn(folder, "out.zarr", **SMALL | options)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("when,from,to,bytes\n", "{time:%Y-%m-%dT%H:%M:%SZ},{a},{b},7\n"),
        ("Source;Target;Date;Time\n", "{a};{b};{time:%d.%m.%Y};{time:%H:%M}\n"),
        ("% KONECT\n", "{a} {b} 1 {unix}\n"),
        ("", "{a}\t{b}\t{time:%Y-%m-%d %H:%M}\n"),
    ],
)
def test_times_as_people_save_them(tmp_path, header, row):
    times = pd.to_datetime(["2024-05-20 00:10", "2024-05-20 00:59", "2024-05-20 03:00", "2024-05-21 00:00"])
    lines = (row.format(a=a, b=a + 1, time=time, unix=int(time.timestamp())) for a, time in enumerate(times))
    (tmp_path / "edges.txt").write_text(header + "".join(lines))
    periods = read_history("edges.txt", LearnOptions(period="hour"), lambda *sizes: None).periods
    assert (periods.numbers - periods.numbers[0]).tolist() == [0, 3, 24]
    assert periods.connections.tolist() == [2, 1, 1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("source,target\na,b\n", "source,target,time"),
        ("source,target,time\na,b,2024-05-20\nb,c,\n", "Row 2"),
        ("source,target,time\na,b,01/02/2024\nb,c,03/02/2024\n", "--date-order"),
    ],
)
def test_refusals_name_the_cause(tmp_path, text, cause):
    (tmp_path / "edges.csv").write_text(text)
    with pytest.raises(OrmfError, match=cause):
        learn("edges.csv", "out.zarr", **SMALL)
