"""A generated plant, run a day at a time."""

import shutil

import numpy as np
import pytest
from sensors import DAY, HISTORY, HOURS, Plant

from ormf.pipeline import apply, factorize, open_result
from ormf.pipeline.engine import deliveries, loop
from ormf.pipeline.jobs import watching


def replay(plant, folder, days, job="factorize"):
    """Each day's alerts."""
    assert not factorize(plant.until(0), folder / "factorize").alerts
    if job == "factorize":
        return [factorize(plant.until(day + 1), folder / job).alerts for day in range(days)]
    inputs = (plant.until(day + 1)[HISTORY * DAY :] for day in range(days))
    return [apply(folder / "factorize", each, folder / job).alerts for each in inputs]


@pytest.mark.parametrize(("sensors", "job"), [(40, "factorize"), (400, "apply")])
def test_each_fault_alerts_by_name_and_the_days_between_do_not(tmp_path, sensors, job):
    plant = Plant(sensors)
    plant.day(0)[HOURS, 7] += 12 * plant.noise[7]
    plant.day(1)[HOURS, 8] = np.nan
    plant.day(2)[HOURS, 9] = plant.day(2)[50, 9]
    plant.day(4)[HOURS] = plant.day(4)[50]
    plant.day(6)[:] = np.nan
    plant.day(8)[:] = 0
    plant.day(10)[HOURS, 7] += 12 * plant.noise[7]
    alerts = replay(plant, tmp_path, 11, job)
    assert [len(each) for each in alerts] == [1, 1, 1, 0, 1, 0, 1, 0, 1, 0, 1], alerts
    assert alerts[0][0].startswith("from time 2025-01-06T08:20 to 2025-01-06T12:10, s007")
    size = float(alerts[0][0].split("s007 was ")[1].split(" kPa above its expected value")[0])
    assert size == pytest.approx(12 * plant.noise[7], rel=0.2)
    assert alerts[1][0] == "from time 2025-01-07T08:20 to 2025-01-07T12:10, s008 had no values"
    assert f"s009 stayed at {plant.day(2)[50, 9]:.6g} kPa" in alerts[2][0]
    for day, words in (4, "stood still"), (6, "had no values"), (8, "stayed at 0"):
        assert alerts[day][0].endswith(f"all {sensors} features {words}")
    assert "s007 was" in alerts[10][0]


def one_sensor_shifts(plant):
    plant.onward(0)[:, 7] += 20 * plant.noise[7]


def one_sensor_gets_noisy(plant):
    plant.onward(0)[:, 3] += np.random.default_rng(1).normal(0, 10 * plant.noise[3], len(plant.onward(0)))


def another_plant(plant):
    other = Plant(len(plant.noise), seed=1)
    plant.onward(0)[:] = other.onward(0) / other.noise * plant.noise


@pytest.mark.parametrize(
    ("change", "job"),
    [
        (one_sensor_shifts, "factorize"),
        (one_sensor_gets_noisy, "apply"),
        (another_plant, "factorize"),
        (another_plant, "apply"),
    ],
)
def test_a_lasting_change_alerts_for_three_runs_at_most_and_hides_nothing(tmp_path, change, job):
    plant = Plant(40)
    change(plant)
    plant.day(5)[HOURS, 7] += 12 * plant.noise[7]
    alerts = replay(plant, tmp_path, 6, job)
    assert alerts[0] and not any(alerts[3:5]), alerts
    assert "s007 was" in alerts[5][0]
    if job == "factorize":
        quiet_day = open_result(tmp_path / job).isel(time=slice(-2 * DAY, -DAY))
        assert (quiet_day.outliers != 0).mean("time").max() < 0.05
        assert 0.7 < np.median(quiet_day.outlier_score) < 1.4


def test_no_data_alerts_when_some_is_due(tmp_path, monkeypatch):
    plant, clock = Plant(40), [0.0]
    monkeypatch.setattr(deliveries, "time", lambda: 1.8e9 + 86400 * clock[0])

    def run(day, delivered):
        clock[0] = day
        return factorize(plant.until(delivered), tmp_path / "out").alerts

    assert not any(run(day, day) for day in range(4))
    assert not run(3.3, 3)
    assert run(4, 3) == (
        "no new data has come since the run of 2027-01-18 08:00 UTC; it usually comes every 24 hours",
    )
    assert [len(run(day, 3)) for day in (5, 6, 7)] == [1, 1, 0]


def test_missing_rows_alert_unless_such_a_pause_is_usual(tmp_path):
    data = Plant(40).until(3)
    is_kept = data.time.dt.hour.values >= 2  # the logger is off every night
    is_kept[(HISTORY + 1) * DAY :][HOURS] = False
    alerts = [
        factorize(data[:stop][is_kept[:stop]], tmp_path / "out").alerts
        for stop in range(HISTORY * DAY, len(data) + 1, DAY)
    ]
    told = [[each for each in run if "no samples" in each] for run in alerts]
    assert told == [
        [],
        [],
        ["there are no samples for 4 hours, between 2025-01-07T08:10 and 2025-01-07T12:20"],
        [],
    ]


def test_a_run_that_dies_while_it_judges_gives_the_same_alerts_again(tmp_path, monkeypatch):
    plant = Plant(40)
    plant.day(0)[HOURS, 7] += 12 * plant.noise[7]
    factorize(plant.until(0), tmp_path / "whole")
    shutil.copytree(tmp_path / "whole", tmp_path / "killed")
    judge = loop.Loop.alerts
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop.Loop, "alerts", lambda self: (judge(self), 1 / 0))
        factorize(plant.until(1), tmp_path / "killed")
    whole, killed = (factorize(plant.until(1), tmp_path / name).alerts for name in ("whole", "killed"))
    assert len(whole) == 1 and whole == killed


def test_scores_use_the_past_and_not_the_future_however_runs_cut_the_input(tmp_path):
    plant = Plant(40)
    factorize(plant.until(0), tmp_path / "model")
    plant.day(1)[HOURS] += 4 * plant.noise * np.random.default_rng(0).normal(size=(24, 40))
    data, fault = plant.until(2), (HISTORY + 1) * DAY + 50
    apply(tmp_path / "model", data, tmp_path / "whole")
    for stop in (fault, fault + 10, len(data)):
        apply(tmp_path / "model", data[:stop], tmp_path / "cut")
    whole, cut = (open_result(tmp_path / name).outlier_score.values for name in ("whole", "cut"))
    np.testing.assert_allclose(cut, whole, rtol=1e-4)
    assert 0.85 < whole[:fault].min() < whole[:fault].max() < 1.2
    assert whole[fault] < whole[fault + 5] < whole[fault + 23] > 3
    assert 2.4 > whole[fault + 24] > whole[fault + 32] > 1.2


@pytest.mark.parametrize("is_in_order", [True, False])
def test_dates_under_any_name_make_a_series_if_they_rise(tmp_path, is_in_order):
    data = Plant(40).until(0).rename(time="created_at")
    data = data if is_in_order else data[np.random.default_rng(0).permutation(len(data))]
    scores = open_result(factorize(data, tmp_path / "out").output).outlier_score.values
    assert (np.corrcoef(scores[1:], scores[:-1])[0, 1] > 0.7) == is_in_order


def test_data_too_wide_to_watch_still_alerts_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "_MOST_FEATURES", 10)
    plant = Plant(40)
    plant.day(1)[50, 7] += 1e4 * plant.noise[7]
    quiet, (alert,) = replay(plant, tmp_path, 2)
    assert (
        not quiet
        and alert.startswith("at time 2025-01-07T08:20, the outlier score is")
        and "s007 was" in alert
    )
