import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from planted import plant, relative_error
from stores import grow, load, rebuilt, save, snapshot

from ormf import OrmfError
from ormf.pipeline import factorize, open_result, verify
from ormf.pipeline.store.places import place_of

TRUTH = plant(n=1500, d=120)


def test_only_new_rows_are_taken_and_old_rows_stay(tmp_path):
    source, output = save(tmp_path / "in.zarr", TRUTH.data[:700]), tmp_path / "out.zarr"
    factorize(source, output)
    first, files = load(output), snapshot(output)
    assert factorize(source, output).figures["new_samples"] == 0
    assert snapshot(output) == files
    grow(source, TRUTH.data[700:])
    assert factorize(source, output).figures["new_samples"] == 800
    second = load(output)
    for name in ("codes", "outliers", "outlier_score"):
        np.testing.assert_array_equal(second[name][:700], first[name])
    assert second.sizes["version"] == 1  # more of the same changes too little
    assert relative_error(rebuilt(second), TRUTH.clean) < 0.005


def test_encoding_again_puts_all_rows_under_the_latest_dictionary(tmp_path):
    truth, output = plant(n=1200, d=120, by_class=True, outliers=0.02), tmp_path / "out.zarr"
    for stop in (600, 1200):
        factorize(truth.data[:stop], output)
    np.testing.assert_array_equal(load(output).dictionary_version, np.arange(1200) >= 600)
    n_files = len(list((output / "outliers").iterdir()))
    factorize(truth.data, output, reencode=True)
    factorize(truth.data, output)
    assert (load(output).dictionary_version == 1).all()
    assert relative_error(rebuilt(load(output)), truth.clean) < 0.01
    assert len(list((output / "outliers").iterdir())) == n_files
    verify(output, truth.data)


def test_the_model_takes_up_a_new_sensor(tmp_path):
    table, output = pd.DataFrame(TRUTH.data).add_prefix("s"), tmp_path / "out.zarr"
    factorize(table.iloc[:500, 2:], output)
    assert factorize(table.iloc[:500, 1:], output).figures["corrected_samples"] == 500  # with its history
    table.iloc[:500, 0] = np.nan
    assert factorize(table, output).figures["new_samples"] == 1000
    found = open_result(output).low_rank.to_pandas()[table.columns].values
    assert np.isnan(found[:500, 0]).all()
    assert relative_error(found[500:, :2], TRUTH.clean[500:, :2]) < 0.01
    verify(output, table)


def test_many_small_runs_leave_a_store_like_one_runs(tmp_path):
    for stop in range(300, 1501, 60):
        factorize(TRUTH.data[:stop], tmp_path / "many.zarr")
    factorize(TRUTH.data, tmp_path / "one.zarr")
    files = (snapshot(tmp_path / name).items() for name in ("many.zarr", "one.zarr"))
    many, one = (sum(len(data) for name, data in each if not name.endswith(".npz")) for each in files)
    assert many < 1.25 * one
    assert len(list((tmp_path / "many.zarr").glob("state/*/state.npz"))) == 1


def test_rows_that_are_not_written_yet_wait(tmp_path):
    source, output = save(tmp_path / "in.zarr", TRUTH.data[:700]), tmp_path / "out.zarr"
    factorize(source, output)
    array = zarr.open_array(source, mode="r+")
    array.resize((1500, 120))
    array[700:900] = TRUTH.data[700:900]
    assert factorize(source, output).figures["samples"] == 900
    array[900:] = TRUTH.data[900:]
    assert factorize(source, output).figures["samples"] == 1500
    assert relative_error(rebuilt(load(output)), TRUTH.clean) < 0.005


@pytest.mark.parametrize(
    "times",
    [
        [
            pd.date_range("2020-01-01", periods=60, freq="D"),
            pd.date_range("2020-03-01 00:00:00.000000001", periods=60, freq="1001ms"),
        ],
        [np.arange(60), 60 + np.arange(60) / 4],
        [np.arange(60), [f"run {i}" for i in range(60)]],
        [
            xr.date_range(start, periods=60, freq=step, calendar="360_day", use_cftime=True)
            for start, step in (("0850-01-01", "D"), ("0851-02-30", "s"))
        ],
        [
            np.arange(60).astype("M8[D]").astype("M8[us]"),
            (np.arange(60) + 200_000).astype("M8[D]").astype("M8[us]"),
        ],
    ],
    ids=["finer", "fractions", "text", "calendar", "distant"],
)
@pytest.mark.filterwarnings("ignore:Unable to decode time axis")
def test_appended_times_are_exact(tmp_path, times):
    text = isinstance(times[1][0], str)
    joined = np.concatenate([np.asarray(each).astype(str) if text else np.asarray(each) for each in times])
    for labels in (times[0], joined):
        factorize(
            xr.DataArray(TRUTH.data[: len(labels)], {"time": labels}, ("time", "x")),
            tmp_path / "out.zarr",
            rank=4,
        )
    assert load(tmp_path / "out.zarr").time.values.tolist() == joined.tolist()


def test_an_unusual_run_raises_an_alert(tmp_path):
    data = plant(n=1500, d=120, outliers=0).data
    data[1400] += np.random.default_rng(0).normal(size=120)
    outcomes = [factorize(data[:stop], tmp_path / "out.zarr") for stop in (900, 1200, 1500)]
    assert [len(outcome.alerts) for outcome in outcomes] == [0, 0, 1]
    assert outcomes[2].facts["Most unusual"].startswith("sample 1400")
    assert outcomes[2].figures["drift"] < 0.001


def test_refusals_name_the_cause_and_change_nothing(tmp_path):
    source, output = save(tmp_path / "in.zarr", TRUTH.data[:300]), tmp_path / "out.zarr"
    factorize(source, output)
    files = snapshot(output)

    def refused(cause, given=source, **options):
        with pytest.raises(OrmfError, match=cause):
            factorize(given, output, **options)
        assert snapshot(output) == files

    refused("another input", save(tmp_path / "other.zarr", TRUTH.data[300:600]))
    refused("rank=None, not 3", rank=3)
    refused("did you mean rank", rnak=3)
    with place_of(output).lock():
        refused("Another run is writing")
    refused("rewritten", save(source, TRUTH.data[300:700]))
    refused("features", save(source, TRUTH.data[:300, :100]))
    assert factorize(source, output, overwrite=True).figures["new_samples"] == 300

    root = json.loads((output / "zarr.json").read_text())
    root["attributes"]["format_version"] += 1
    (output / "zarr.json").write_text(json.dumps(root))
    files = snapshot(output)
    refused("newer", overwrite=True)
