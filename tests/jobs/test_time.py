"""Fills, their errors and forecasts, on series whose truth is known."""

import numpy as np
import pandas as pd
import pytest
from planted import plant
from scipy.signal import lfilter
from stores import KillAfter, Killed, assert_same_arrays, load

from ormf import OrmfError
from ormf.pipeline import apply, events, export, factorize, open_result, verify, write_report


def wander(rng, shape, memory):
    return lfilter([np.sqrt(1 - memory**2)], [1, -memory], rng.normal(size=shape), axis=0)


def stations(days=40, seed=0):
    """Hourly: two slow causes, a daily rhythm that is weaker at weekends, and each station's own course."""
    rng, times = (
        np.random.default_rng(seed),
        pd.date_range("2025-01-06", periods=24 * days, freq="h", name="time"),
    )
    rhythm = np.maximum(np.sin((times.hour.values - 6) * np.pi / 12), 0) * np.where(times.dayofweek < 5, 3, 1)
    values = 50 + np.c_[wander(rng, (len(times), 2), 0.97), rhythm] @ rng.uniform(1, 3, (3, 16))
    values += wander(rng, values.shape, 0.9) / 2 + rng.normal(0, 0.05, values.shape)
    return pd.DataFrame(values, times).add_prefix("s")


def with_gaps(truth, seed=1):
    rng = np.random.default_rng(seed)
    hidden = (rng.random(truth.shape) < 0.1) | np.repeat(rng.random(len(truth) // 4) < 0.05, 4)[:, None]
    return truth.mask(hidden)


def error(fills, truth):
    return float(np.sqrt(np.nanmean((np.asarray(fills) - truth.values) ** 2)))


TRUTH = stations()
DATA = with_gaps(TRUTH)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return factorize(DATA, tmp_path_factory.mktemp("time") / "out.zarr").output


def test_fills_beat_both_interpolation_and_each_row_by_itself(store, tmp_path):
    result, plain = open_result(store), open_result(factorize(DATA.values, tmp_path / "plain.zarr").output)
    linear = DATA.interpolate(limit_direction="both").where(DATA.isna())
    assert (result.fills.notnull() == DATA.isna().values).all()
    assert error(result.fills, TRUTH) < 0.7 * min(error(linear, TRUTH), error(plain.fills, TRUTH))
    assert error(result.low_rank.where(result.fills.notnull()), TRUTH) < 0.6 * error(plain.fills, TRUTH)
    np.testing.assert_allclose(result.low_rank, result.codes.values @ result.dictionary.values, rtol=1e-5)
    for each in result, plain:
        inside = (abs(each.fills - TRUTH.values) < 1.645 * each.fill_error).values[DATA.isna()]
        assert 0.84 < inside.mean() < 0.96
    is_empty = DATA.isna().all(axis=1).values
    assert result.fill_error[is_empty].mean() > 2 * result.fill_error[~is_empty].mean()
    assert result.attrs["details"]["held_out"][0] == pytest.approx(error(result.fills, TRUTH), rel=0.4)
    verify(store, DATA)


def test_the_errors_hold_where_each_feature_has_few_readings(tmp_path):
    rng = np.random.default_rng(0)
    truth = wander(rng, (40, 30), 0.7) / np.arange(1, 31) @ rng.normal(size=(30, 1500))
    data = np.where(wander(rng, truth.shape, 0.5) < 0.25, np.nan, truth)
    result = open_result(factorize(data, tmp_path / "out.zarr").output)
    assert 0.84 < (abs(result.fills - truth) < 1.645 * result.fill_error).values[np.isnan(data)].mean() < 0.97


def test_shuffled_rows_are_filled_as_without_times(tmp_path):
    values = plant(n=800, d=20, outliers=0.01, gaps=0.1).data
    timed = pd.DataFrame(values, pd.date_range("2025", periods=800, freq="h", name="time"))
    results = [
        open_result(factorize(each, tmp_path / f"{k}.zarr").output) for k, each in enumerate((timed, values))
    ]
    np.testing.assert_array_equal(*(each.fills for each in results))


def test_a_peak_stays_and_a_spike_goes(tmp_path):
    data = TRUTH.copy()
    data.iloc[500:507, 3] += [1, 3, 5, 6, 5, 3, 1]
    data.iloc[700, 3] += 6
    outliers = open_result(factorize(data, tmp_path / "out.zarr").output).outliers.values
    assert not outliers[500:507, 3].any() and outliers[700, 3] > 4
    verify(tmp_path / "out.zarr", data)


def test_a_gap_at_the_end_of_a_run_is_filled_again_though_its_rows_are_gone(store, tmp_path):
    data, folder, output = DATA.copy(), tmp_path / "in", tmp_path / "out.zarr"
    data.iloc[714:720] = np.nan
    folder.mkdir()
    data[:720].to_parquet(folder / "1.parquet")
    first = open_result(factorize(folder, output).output).fill_error[714:720].load()
    data[720:].to_parquet(folder / "2.parquet")
    (folder / "1.parquet").unlink()
    assert open_result(factorize(folder, output).output).fill_error[719].mean() < 0.7 * first[-1].mean()


def test_a_corrected_day_is_filled_from_its_neighbours_and_not_from_its_old_readings(store, tmp_path):
    day, wrong = slice(48, 72), DATA.copy()
    wrong.iloc[day] += 5
    for data in wrong, DATA:
        data.to_parquet(tmp_path / "in.parquet")
        factorize(tmp_path / "in.parquet", tmp_path / "out.zarr")
    corrected, sound = (open_result(each).fills[day] for each in (tmp_path / "out.zarr", store))
    assert error(corrected, TRUTH[day]) < 1.25 * error(sound, TRUTH[day])


def test_many_small_runs_end_as_good_as_one(store, tmp_path):
    for stop in range(48, len(DATA) + 1, 48):
        factorize(DATA[:stop], tmp_path / "out.zarr")
    assert error(open_result(tmp_path / "out.zarr").fills, TRUTH) < 1.1 * error(
        open_result(store).fills, TRUTH
    )


def test_a_kill_changes_no_fill(tmp_path, commit_often, monkeypatch):
    monkeypatch.setattr("ormf.learner.sizes.MINIBATCH_ENTRIES", 2**12)
    for data in DATA[:500].fillna(TRUTH[:400]), DATA.fillna(TRUTH[:400]):
        factorize(data, tmp_path / "whole.zarr")
        for _ in range(2):
            with pytest.raises(Killed), events.listening(KillAfter(1)):
                factorize(data, tmp_path / "killed.zarr")
        factorize(data, tmp_path / "killed.zarr")
    assert_same_arrays(tmp_path / "killed.zarr", tmp_path / "whole.zarr")


def test_fills_are_stored_once_there_is_a_gap_and_a_frozen_model_makes_them_too(tmp_path):
    model = factorize(TRUTH[:720], tmp_path / "model.zarr").output
    assert "fills" not in load(model) and open_result(model).fills.isnull().all()
    apply(model, TRUTH[720:800], tmp_path / "out.zarr")
    result = open_result(apply(model, DATA[720:].fillna(TRUTH[:800]), tmp_path / "out.zarr").output)
    assert result.fills[:80].isnull().all() and error(result.fills, TRUTH[720:]) < 0.8
    assert result.forecast(1).time[0] == TRUTH.index[-1] + pd.Timedelta(hours=1)


def test_a_forecast_follows_the_rhythm_and_grows_less_sure(store):
    found, future = open_result(store).forecast(30), stations(42)[960:990]
    assert list(found.time.values) == list(future.index) and list(found.feature.values) == list(TRUTH)
    assert found.error[0].mean() < 0.5 * found.error[-1].mean()
    rise = (found.expected[12] - found.expected[3]).mean()  # from the night to the noon of a Saturday
    assert 0.5 < rise < 4


def test_a_forecast_passes_over_the_nights_and_takes_months(tmp_path):
    open_hours = TRUTH.between_time("06:00", "20:00")
    times = open_result(factorize(open_hours, tmp_path / "days.zarr").output).forecast(16).time
    assert list(times.dt.hour.values) == [*range(6, 21), 6]
    months = TRUTH[:60].set_axis(pd.date_range("2020-01-31", periods=60, freq="ME", name="time"))
    times = open_result(factorize(months, tmp_path / "months.zarr").output).forecast(2).time
    assert list(times.dt.strftime("%F").values) == ["2025-01-31", "2025-02-28"]


def test_a_forecast_needs_time(tmp_path):
    with pytest.raises(OrmfError, match="no model of time"):
        open_result(factorize(TRUTH.values[:100], tmp_path / "out.zarr").output).forecast(2)


def test_nothing_negative_fills_a_feature_that_never_is(tmp_path):
    truth = np.exp(2 * (TRUTH - TRUTH.mean()) / TRUTH.std())
    for name, data in ("timed", with_gaps(truth)), ("plain", with_gaps(truth).values):
        assert open_result(factorize(data, tmp_path / name).output).fills.min() >= 0


def test_filled_changes_no_reading_and_cleaned_says_what_it_changed(tmp_path):
    data = DATA.copy()
    data.iloc[300, 5], data.iloc[40:900:100, 2] = 500, -9999
    data.to_parquet(tmp_path / "in.parquet")
    outcome = factorize(tmp_path / "in.parquet", tmp_path / "out.zarr")
    assert (
        outcome.facts["No reading"].startswith("-9999 in 1 feature")
        and "time of day" in outcome.facts["Follows"]
    )
    result = open_result(outcome.output)
    export(outcome.output, tmp_path / "filled.parquet")
    filled = pd.read_parquet(tmp_path / "filled.parquet").set_index("time")
    np.testing.assert_array_equal(filled[data.columns], np.where(data.isna(), result.fills, data))
    np.testing.assert_array_equal(filled[data.columns + "_error"], result.fill_error)
    changed = export(outcome.output, tmp_path / "cleaned.csv").facts["Changed most"]
    assert changed.startswith("s2: 9 values") and "; s5: " in changed
    assert np.abs(pd.read_csv(tmp_path / "cleaned.csv")[data.columns].values - TRUTH.values).max() < 6


def test_a_forecast_is_exported_and_the_report_shows_fills_and_cycles(store, tmp_path):
    export(store, tmp_path / "forecast.csv", steps=3)
    table = pd.read_csv(tmp_path / "forecast.csv")
    assert list(table) == ["time", "feature", "expected", "error"]
    np.testing.assert_allclose(table.expected, open_result(store).forecast(3).expected.values.ravel())
    write_report(store, tmp_path / "report.html")
    assert all(each in (tmp_path / "report.html").read_text() for each in ("Fills", "Memory and cycles"))
