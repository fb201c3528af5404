import csv

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from report.report_data import CLIP_TIMES, HOSTILE

from ormf.errors import OrmfError
from ormf.pipeline import factorize, open_result
from ormf.pipeline.exports import naming, tables
from ormf.pipeline.exports.export import export
from ormf.pipeline.jobs import matrix_plans
from ormf.pipeline.results import stored


def read(path):
    return pd.read_csv(path) if path.suffix == ".csv" else pd.read_parquet(path)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_codes_and_scores_keep_dates_and_every_digit(field, tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(tables, "_MOST_ROWS", 32)
    result = open_result(field[1])
    for _ in range(2):
        export(field[1], tmp_path / f"codes{suffix}")
        export(field[1], tmp_path / f"out{suffix}")
    codes, scores = read(tmp_path / f"codes{suffix}"), read(tmp_path / f"out{suffix}")
    assert list(codes) == ["time", "dictionary_version", "atom_0", "atom_1"]
    np.testing.assert_array_equal(pd.to_datetime(codes["time"]), field[0]["time"])
    np.testing.assert_array_equal(codes.iloc[:, 2:].astype("float32"), result["codes"])
    np.testing.assert_array_equal(scores["outlier_score"].astype("float32"), result["outlier_score"])


def test_the_dictionary_times_the_codes_is_the_data(field, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_MOST_POINTS", 100)
    for name in "dictionary.csv", "dictionary.csv", "codes.csv":
        export(field[1], tmp_path / name)
    atoms = read(tmp_path / "dictionary.csv").set_index(["lon", "lat"])
    data = field[0].to_series().unstack(["lon", "lat"])[atoms.index]
    product = read(tmp_path / "codes.csv")[atoms.columns].to_numpy() @ atoms.to_numpy().T
    np.testing.assert_allclose(product[:40], data[:40], atol=0.1)  # land is NaN in both


@pytest.mark.parametrize(
    ("name", "what"),
    [
        ("out.csv", "scores"),
        ("Outlier_Scores.CSV", "scores"),
        ("2020 atoms.parquet", "dictionary"),
        ("event.csv", "events"),
        ("clip1.mp4", "foreground"),
        ("race-track.mp4", "foreground"),
        ("road-events-mask.mp4", "mask"),
        ("clip_masks/", "mask"),
        ("v1.background/", "background"),
    ],
)
def test_a_name_says_what_is_written(name, what):
    assert naming.choose(name, None)[0] == what


def test_outliers_name_their_place_and_formulas_stay_text(table, tmp_path):
    frame, path = table
    export(path, tmp_path / "outliers.csv", top=2)
    with (tmp_path / "outliers.csv").open(encoding="utf-8", newline="") as file:
        first, second = csv.DictReader(file)
    assert (first["id"], first["feature"]) == (HOSTILE[0], HOSTILE[0])
    assert (second["id"], second["feature"]) == (f"'{HOSTILE[1]}", f"'{HOSTILE[1]}")
    assert float(second["outlier"]) == pytest.approx(-25, abs=0.1)
    assert float(second["value"]) == pytest.approx(frame.iloc[456, 1], abs=1e-4)
    export(path, tmp_path / "outliers.parquet", top=2)
    assert read(tmp_path / "outliers.parquet")["id"].tolist() == HOSTILE[:2]


def test_outliers_rank_by_noise_levels_whatever_their_units(tmp_path):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(400, 1)) + 0.01 * rng.normal(size=(400, 8))
    values[[10, 20], [0, 1]] += 1, 3
    factorize(values * [1000, *[1] * 7], tmp_path / "out.zarr")
    export(tmp_path / "out.zarr", tmp_path / "outliers.csv", top=2)
    found = read(tmp_path / "outliers.csv")
    assert found["sample"].tolist() == [20, 10] and found["noise_levels"].is_monotonic_decreasing


def test_the_largest_outliers_are_found_across_chunks_and_sample_dimensions(tmp_path, monkeypatch):
    monkeypatch.setattr(matrix_plans, "_CHUNK_ENTRIES", 1)
    monkeypatch.setattr(stored, "_BLOCK_VALUES", 1)
    rng = np.random.default_rng(0)
    values = rng.normal(size=(50, 12, 1, 1)) + 0.01 * rng.normal(size=(50, 12, 60, 40))
    places = rng.choice(values.size, 20, replace=False)
    values.flat[places] += 40 * 0.7 ** np.arange(20) * rng.choice([-1, 1], 20)
    height = rng.normal(size=(60, 40))
    data = xr.DataArray(values, {"height": (("value", "x"), height)}, ("day", "site", "value", "x"))
    factorize(data, tmp_path / "out.zarr", sample_dim=("day", "site"), rank=1)
    assert open_result(tmp_path / "out.zarr")["outliers"].data.numblocks[2] > 1
    export(tmp_path / "out.zarr", tmp_path / "outliers.csv", top=15)
    found = read(tmp_path / "outliers.csv")
    index = found[["day", "site", "input_value", "x"]].to_numpy().T
    np.testing.assert_array_equal(np.ravel_multi_index(index, values.shape), places[:15])
    np.testing.assert_allclose(found["value"], values.flat[places[:15]], rtol=1e-5)
    np.testing.assert_allclose(found["height"], height[index[2], index[3]])


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_no_outliers_give_an_empty_table(tmp_path, suffix):
    coords = {
        "x": list("abc"),
        "y": pd.date_range("2020", periods=2),
        "height": (("x", "y"), np.ones((3, 2))),
    }
    factorize(xr.DataArray(np.ones((20, 3, 2)), coords, ("time", "x", "y")), tmp_path / "out.zarr")
    export(tmp_path / "out.zarr", tmp_path / f"outliers{suffix}")
    found = read(tmp_path / f"outliers{suffix}")
    assert found.empty and "outlier" in found


def test_events_have_frames_times_and_a_box(clip, tmp_path):
    (tmp_path / "events.csv").write_bytes(
        b"first_frame,last_frame,first_time,last_time,x,y,width,height,pixels\r\n"
    )
    export(clip[2], tmp_path / "events.csv")
    ((_, event),) = read(tmp_path / "events.csv").iterrows()
    assert event["first_frame":"last_time"].tolist() == pytest.approx([20, 39, 0.8, 2.6])
    assert event["x":"height"].tolist() == pytest.approx([4, 18, 52, 14], abs=2)


def test_tracks_give_the_centre_in_each_frame(clip, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_MOST_ROWS", 7)
    export(clip[2], tmp_path / "tracks.csv")
    found = read(tmp_path / "tracks.csv")
    assert set(found["track"]) == {1} and found["frame"].tolist() == list(range(20, 40))
    truth = [np.argwhere(mask).mean(axis=0) for mask in clip[1][20:40]]
    np.testing.assert_allclose(found[["y", "x"]], truth, atol=0.25)
    np.testing.assert_allclose(found[["width", "area"]], np.tile([14, 196], (20, 1)), rtol=0.1)
    np.testing.assert_allclose(found["time"], CLIP_TIMES[20:40])


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("mine.csv", {}, "not an earlier output"),
        ("mine.parquet", {}, "not an earlier output"),
        ("out.xlsx", {}, "end its name"),
        ("out.csv", {"what": "mask"}, "mp4"),
        ("out.csv", {"what": "events"}, "no events"),
        ("out.csv", {"what": "all"}, "choose from"),
        ("out.csv", {"top": 0}, "--top"),
        ("codes and scores.csv", {}, "--what"),
        ("tracks.csv", {}, "no events or tracks"),
        ("mask.csv", {}, "like mask.mp4"),
        ("smoothed.csv", {}, "does not say what to export"),
        ("anomalies 2024.parquet", {}, "does not say what to export"),
        ("noise.csv", {}, "“noise” cannot be exported"),
        ("dictionary.mp4", {}, "like dictionary.csv"),
        ("out.mp4", {}, "does not hold frames"),
    ],
)
def test_refusals_write_nothing(table, tmp_path, name, options, words):
    table[0].to_csv(tmp_path / "mine.csv")
    table[0].to_parquet(tmp_path / "mine.parquet")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(OrmfError, match=words):
        export(table[1], tmp_path / name, **options)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("input", ["days", "days/*.csv"])
def test_an_export_never_becomes_input(table, tmp_path, input):
    (tmp_path / "days").mkdir()
    table[0].to_csv(tmp_path / "days" / "1.csv")
    factorize(tmp_path / input, tmp_path / "out.zarr")
    for output in "days/1.csv", "days/scores.csv", "out.zarr/scores.csv":
        with pytest.raises(OrmfError):
            export(tmp_path / "out.zarr", tmp_path / output)
    assert [path.name for path in (tmp_path / "days").iterdir()] == ["1.csv"]
