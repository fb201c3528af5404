"""A generated plant, run a day at a time."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from sensors import DAY, HISTORY, HOURS, Plant

from ormf import OrmfError
from ormf.flows.cli import main
from ormf.monitoring import channels
from ormf.pipeline import apply, export, factorize, mark, open_result, verify
from ormf.pipeline.engine import deliveries, loop
from ormf.pipeline.jobs import matrix_plans, watching


def replay(plant, folder, days, job="factorize"):
    """Each day's alerts."""
    assert not factorize(plant.until(0), folder / "factorize").alerts
    if job == "factorize":
        return [factorize(plant.until(day + 1), folder / job).alerts for day in range(days)]
    inputs = (plant.until(day + 1)[HISTORY * DAY :] for day in range(days))
    return [apply(folder / "factorize", each, folder / job).alerts for each in inputs]


def exported(store):
    return pd.read_csv(export(store, store.with_suffix(".alerts.csv")).output, dtype=str).fillna("")


@pytest.mark.parametrize(("sensors", "job"), [(40, "factorize"), (200, "apply")])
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
    [(one_sensor_shifts, "factorize"), (one_sensor_gets_noisy, "apply"), (another_plant, "factorize")],
)
def test_a_lasting_change_alerts_once_is_adopted_and_hides_nothing(tmp_path, change, job):
    plant = Plant(40)
    change(plant)
    plant.day(5)[HOURS, 7] += 12 * plant.noise[7]
    alerts = replay(plant, tmp_path, 6, job)
    assert [len(each) for each in alerts] == [1, 0, 0, 0, 0, 1], alerts
    assert alerts[0][0].startswith("from time 2025-01-06T10:00 on, ") and "s007 was" in alerts[5][0]
    assert exported(tmp_path / job).status.tolist() == ["adopted", "ended"]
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


def test_missing_rows_alert_unless_they_are_a_whole_delivery(tmp_path):
    data = Plant(10).until(3)
    data = data.drop_isel(time=np.r_[HISTORY * DAY + np.r_[HOURS], (HISTORY + 1) * DAY + np.arange(DAY)])
    _, rows, delivery = (
        factorize(data.sel(time=slice(f"2025-01-0{day}")), tmp_path / "out") for day in (5, 6, 8)
    )
    assert rows.alerts == ("there are no samples for 4 hours, between 2025-01-06T08:10 and 2025-01-06T12:20",)
    assert not delivery.alerts and "A delivery was missed" in delivery.notes[0]
    assert len(exported(tmp_path / "out")) == 2


def test_an_incident_is_told_as_it_opens_and_ends_and_is_kept_alike_however_runs_cut_it(tmp_path):
    plant = Plant(10)
    plant.day(0)[HOURS, 7] += 40 * plant.noise[7]
    plant.day(0)[120:, 3] = np.nan
    data, first = plant.until(1).assign_coords(sensor=[f"={each}" for each in "abcdefghij"]), HISTORY * DAY
    stops = (first, first + 50, first + 62, first + 63, first + 80, first + 110, len(data))
    runs = [factorize(data[:stop], tmp_path / "cut") for stop in stops]
    told = [[(each["event"], each["incident"]) for each in run.figures["incidents"]] for run in runs]
    assert told == [[], [], [("opened", 1)], [], [], [("ended", 1)], [("opened", 2)]]
    assert [len(each.alerts) for each in runs] == [0, 0, 1, 0, 0, 0, 1]
    assert runs[5].notes[0].startswith("It is over: from time 2025-01-06T08:20 to 2025-01-06T12:10, =h was")
    # To a first run, only what goes on is news.
    assert factorize(data, tmp_path / "whole").alerts == ("from time 2025-01-06T20:00 on, =d had no values",)
    table = exported(tmp_path / "cut")
    assert table.equals(exported(tmp_path / "whole"))
    assert table[["start", "end", "features", "status"]].values.tolist() == [
        ["2025-01-06 08:20:00", "2025-01-06 12:10:00", "'=h", "ended"],
        ["2025-01-06 20:00:00", "", "'=d", "open"],
    ]
    assert (table.severity.astype(float) > 1).all()


def test_sizes_in_the_text_are_sane(tmp_path):
    plant = Plant(10)
    plant.values[:, 2] = 0
    plant.day(0)[10:20, 2] = 3.5
    plant.day(0)[90:95, 5] = -1e20
    (switched, wild), *_ = replay(plant, tmp_path, 1)
    assert switched.endswith("s002 was 3.5 kPa, though it is usually constant")
    assert wild.endswith("s005 was 1e+20 kPa below its expected value (over 10,000 noise levels)")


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
    assert exported(tmp_path / "whole").equals(exported(tmp_path / "killed"))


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
    assert 3.3 > whole[fault + 24] > whole[fault + 32] > 1.2


def test_values_that_agree_but_are_sudden_or_untimely_score_high_wherever_a_range_begins(
    tmp_path, monkeypatch
):
    rng, times = np.random.default_rng(0), pd.date_range("2025-01-06", periods=10 * DAY, freq="10min")
    load, night = 1 - np.cos(np.arange(len(times)) * 2 * np.pi / DAY), 9 * DAY
    load[night : night + 6] = 1  # as on any morning
    values = np.outer(load, rng.uniform(1, 2, 12)) + rng.normal(0, 0.02, (len(times), 12))
    table = pd.DataFrame(values, times.rename("time"))
    factorize(table[: 8 * DAY], tmp_path / "model")
    apply(tmp_path / "model", table, tmp_path / "whole")
    for stop in (night, night + 3, len(table)):
        apply(tmp_path / "model", table[:stop], tmp_path / "runs")
    monkeypatch.setattr(matrix_plans, "minibatch_size", lambda *_: DAY)
    apply(tmp_path / "model", table, tmp_path / "days")
    whole, *cut = (open_result(tmp_path / name).outlier_score.values for name in ("whole", "runs", "days"))
    np.testing.assert_allclose(cut, [whole, whole], rtol=1e-3)
    assert whole[:night].max() < 1.7 and 2 < whole[night] < whole[night + 5] > 4 > whole[night + 6]


@pytest.mark.parametrize("is_in_order", [True, False])
def test_dates_under_any_name_make_a_series_if_they_rise(tmp_path, is_in_order):
    data = Plant(40).until(0).rename(time="created_at")
    data = data if is_in_order else data[np.random.default_rng(0).permutation(len(data))]
    scores = open_result(factorize(data, tmp_path / "out").output).outlier_score.values
    assert (np.corrcoef(scores[1:], scores[:-1])[0, 1] > 0.7) == is_in_order


def test_features_that_share_a_channel_are_told_apart_by_their_outliers(tmp_path, monkeypatch):
    monkeypatch.setattr(channels, "_MOST_CHANNELS", 10)
    plant = Plant(40)
    plant.day(0)[50, 7] += 1e4 * plant.noise[7]
    ((alert,),) = replay(plant, tmp_path, 1)
    assert alert.startswith("at time 2025-01-06T08:20, s007 was")


@pytest.mark.parametrize(("kind", "named"), [("counts", "feature 33"), ("tensor", "dim_1 2, dim_2 3")])
def test_counts_and_tensors_are_watched(tmp_path, kind, named):
    rng = np.random.default_rng(0)
    atoms = np.einsum("ki,kj->kij", *rng.gamma(1, 1, (2, 2, 15))).reshape(2, -1)
    values = rng.poisson(rng.gamma(4, 0.1, (500, 2)) @ atoms).astype(np.float32)
    values[450:460, 33] += 60
    data, options = (
        (csr_array(values), {}) if kind == "counts" else (values.reshape(-1, 15, 15), {"tensor": True})
    )
    first, second = (factorize(data[:stop], tmp_path / "out", rank=2, **options) for stop in (400, 500))
    assert not first.alerts and len(second.alerts) == 1
    assert second.alerts[0].startswith("from sample 450 to 459, ")
    assert exported(tmp_path / "out").features[0].split("; ")[0] == named


def test_a_large_first_run_and_a_backfill_leave_most_rows_unjudged(tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "_MOST_PERIODS", 3)
    monkeypatch.setattr(watching, "_TAIL_ENTRIES", 10 * DAY)
    plant = Plant(10)
    for day in (1, 4):
        plant.day(day)[HOURS, 7] += 12 * plant.noise[7]
    with monkeypatch.context() as patch:
        patch.setattr(watching, "update", None)
        factorize(plant.until(0), tmp_path / "out")
    outcome = factorize(plant.until(5), tmp_path / "out")
    assert [each[:26] for each in outcome.alerts] == ["from time 2025-01-10T08:20"]
    assert "only the last 144 were watched" in outcome.notes[0]


def test_a_period_marked_fine_alerts_no_more(tmp_path):
    plant, store = Plant(10), tmp_path / "out"
    for day, sensor in (0, 7), (1, 7), (1, 3):
        plant.day(day)[HOURS.start + 50 * (sensor == 3) :][:24, sensor] += 12 * plant.noise[sensor]
    factorize(plant.until(1), store)
    assert (
        main(["mark", str(store), "fine", "--from", "2025-01-06", "--to", "2025-01-06", "--feature", "s007"])
        == 0
    )
    (alert,) = factorize(plant.until(2), store).alerts
    assert "s003 was" in alert and exported(store)["mark"].tolist() == ["fine", ""]


def test_the_dictionary_forgets_a_period_marked_bad_and_never_learns_one_to_come(tmp_path):
    plant, rng = Plant(40), np.random.default_rng(0)
    for day in (-3, -2, 0):  # a pattern of its own, which is worth an atom
        plant.day(day)[:] += np.outer(rng.normal(0, 15, DAY), np.resize([1, -1, 0], 40) * plant.noise)
    found = []
    for name in ("plain", "marked"):
        factorize(plant.until(0), tmp_path / name)
        if name == "marked":
            mark(tmp_path / name, "bad", from_="2025-01-03", to="2025-01-04")
            mark(tmp_path / name, "bad", **{"from": "2025-01-06T00:00", "to": "2025-01-06T23:50"})
        factorize(plant.until(1), tmp_path / name)
        found.append(np.median(open_result(tmp_path / name).outlier_score[-DAY:].values))
    verify(tmp_path / "marked", plant.until(1))
    assert found[0] < 1.5 and found[1] > 3


def test_a_mark_that_makes_no_sense_is_refused(tmp_path):
    factorize(Plant(10).until(-4), tmp_path / "out")
    period = {"from_": "2025-01-01", "to": "2025-01-02"}
    for verdict, options, words in [
        ("good", period, "either bad or fine"),
        ("bad", {"to": "2025-01-02"}, "give --from and --to"),
        ("bad", period | {"to": "01/02/2025"}, "write it like 2025-03-07T08:00"),
        ("bad", period | {"from_": "2025-02-01"}, "swap them"),
        ("fine", period | {"feature": "s07"}, "no feature 's07'; give one such as 's007'"),
    ]:
        with pytest.raises(OrmfError, match=words):
            mark(tmp_path / "out", verdict, **options)
