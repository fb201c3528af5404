"""The detector alone, on more plants and more kinds of run than whole jobs have time for."""

from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sensors import DAY, HISTORY, HOURS, Plant, building, timed

from ormf.learner.state import to_arrays
from ormf.learner.time.series import Series
from ormf.monitoring.detector import update
from ormf.monitoring.hindsight import mark
from ormf.monitoring.incidents import Status
from ormf.monitoring.marks import BAD, FINE, Mark
from ormf.monitoring.signs import DISAGREES, DRIFTS, STILL, UNTIMELY
from ormf.monitoring.state import Detector

FIRST = HISTORY * DAY


def run(rows, state=None):
    return update(state or Detector.blank(rows.values.shape[1]), rows)


def found(plant):
    """Each incident's day, chief channel and status."""
    return [
        (each.first // DAY - HISTORY, each.findings[0].channel, each.status) for each in run(plant.rows())[1]
    ]


@cache
def eventful():
    """Every kind of incident, and every way for one to end."""
    plant = Plant(16, days=HISTORY + 9)
    plant.values[np.random.default_rng(0).random(plant.values.shape) < 0.02] = np.nan
    plant.day(0)[HOURS, 7] += 12 * plant.noise[7]
    plant.onward(1)[: 5 * DAY, 2] += 20 * plant.noise[2]
    plant.onward(2)[:, 4] = 0
    plant.day(3)[10:14, 2] += 500 * plant.noise[2]
    plant.day(8)[-30:, 1] = np.nan
    rows = plant.rows()[np.r_[: FIRST + 1100, FIRST + 1130 : len(plant.values)]]
    return rows, run(rows)


@settings(max_examples=6, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 1980), st.integers(1, 12)), max_size=10))
def test_nothing_depends_on_how_the_rows_are_cut(bursts):
    rows, (whole, incidents) = eventful()
    assert {each.status for each in incidents} == set(Status) - {Status.RECURRING}
    state, latest = None, {}
    cuts = sorted(
        {0, len(rows), *(min(at + step, len(rows)) for at, count in bursts for step in range(count))}
    )
    for start, stop in pairwise(cuts):
        state, news = run(rows[start:stop], state)
        latest |= {each.number: each for each in news}
    assert [latest[number] for number in sorted(latest)] == incidents
    arrays = (to_arrays(replace(each, traces=(), incidents=())) for each in (state, whole))
    np.testing.assert_equal(*arrays)


def test_a_call_leaves_its_state_as_it_was():
    rows, _ = eventful()
    state, _ = run(rows[: FIRST + 60])
    assert state.traces and run(rows[FIRST + 60 :], state)[1] == run(rows[FIRST + 60 :], state)[1]


@pytest.mark.parametrize("sensors", [1, 3, 40, 200])
def test_ordinary_days_with_scattered_gaps_are_quiet_from_the_first_on(sensors):
    plant = Plant(sensors, seed=sensors, days=30)
    plant.values[np.random.default_rng(0).random(plant.values.shape) < 0.02] = np.nan
    assert not found(plant)


def test_an_incident_has_the_rows_and_the_size_of_its_fault():
    plant = Plant(40, days=HISTORY + 1)
    plant.day(0)[HOURS, 7] -= 12 * plant.noise[7]
    (incident,) = run(plant.rows())[1]
    (finding,) = incident.findings
    assert (incident.first, incident.last) == (FIRST + HOURS.start, FIRST + HOURS.stop - 1)
    assert (finding.channel, finding.sign) == (7, DISAGREES)
    assert finding.deviation == pytest.approx(-12 * plant.noise[7], rel=0.25)


@pytest.mark.parametrize(("sensor", "delay"), [(7, 10), (3, 10), (7, 200), (3, 200)])
def test_a_jump_while_an_incident_lasts_is_another_and_is_more_severe(sensor, delay):
    plant = Plant(40, days=HISTORY + 3)
    plant.onward(0)[: 2 * DAY, 7] += 12 * plant.noise[7]
    plant.onward(0)[delay : delay + 3, sensor] += 500 * plant.noise[sensor]
    lasting, jump = run(plant.rows())[1]
    assert (lasting.first, lasting.last) == (FIRST + 60, FIRST + 59 + 2 * DAY)
    assert (jump.first, jump.last, jump.findings[0].channel) == (
        FIRST + 60 + delay,
        FIRST + 62 + delay,
        sensor,
    )
    assert jump.severity > lasting.severity > 1


def test_faults_on_days_in_a_row_hide_nothing():
    plant = Plant(40, days=HISTORY + 7)
    plant.day(0)[HOURS] = plant.day(0)[50]
    plant.day(1)[:], plant.day(2)[:] = np.nan, 0
    plant.day(4)[HOURS, 7] += 12 * plant.noise[7]
    plant.day(5)[HOURS, 7] += 12 * plant.noise[7]
    *before, fourth, fifth = found(plant)
    assert {day for day, _, _ in before} >= {0, 1}
    assert [fourth, fifth] == [(4, 7, "ended"), (5, 7, "ended")]


def test_a_long_fault_is_adopted_and_its_end_is_no_incident():
    plant = Plant(40)
    plant.onward(0)[: 6 * DAY, 7] += 20 * plant.noise[7]
    plant.day(5)[HOURS, 7] += 12 * plant.noise[7]
    plant.day(8)[HOURS, 7] += 12 * plant.noise[7]
    state, (adopted,) = run(plant.rows(stop=4))
    assert adopted.status == "adopted"
    returned, *others = run(plant.rows(4), state)[1]
    assert (returned.status, returned.last) == ("returned", FIRST + 59 + 6 * DAY)
    assert [(each.first - FIRST) // DAY for each in others] == [5, 8]


def test_a_sensor_that_comes_back_is_watched_at_once():
    plant = Plant(40)
    plant.onward(0)[: 6 * DAY, 7] = 0
    plant.day(6)[100:124, 7] += 12 * plant.noise[7]
    assert found(plant) == [(0, 7, "adopted"), (6, 7, "ended")]


@pytest.mark.parametrize("days", [4, 14, 40])
def test_a_slow_drift_is_found_early(days):
    plant = Plant(20, days=HISTORY + days)
    drift = np.linspace(0, 14, days * DAY)
    plant.values[FIRST:, 7] += drift * plant.noise[7]
    first, *_ = run(plant.rows())[1]
    assert first.findings[0].channel == 7 and first.findings[0].sign in (DRIFTS, DISAGREES)
    assert first.first > FIRST and drift[first.first - FIRST] < 7


def test_a_column_that_never_moved_is_not_stuck_and_has_no_noise_level():
    plant = Plant(10, days=HISTORY + 2)
    plant.values[:, 7], plant.values[:, 8] = 1, 0
    plant.day(0)[HOURS] = plant.day(0)[50]
    plant.day(1)[HOURS, 8] = 3.5
    frozen, switched = run(plant.rows())[1]
    assert {(each.channel, each.sign) for each in frozen.findings} == {(j, STILL) for j in (*range(7), 9)}
    assert [(each.channel, each.value, each.levels) for each in switched.findings] == [(8, 3.5, None)]


@pytest.mark.parametrize("open_days", [5, 6])
def test_a_building_is_judged_by_the_time_of_the_week(open_days):
    meters, working = building(6, open_days=open_days)
    periods = [("2025-02-04 18:00", "2025-02-05 07:30"), ("2025-02-09 08:00", "2025-02-09 17:30")]
    for first, last in periods:
        meters[first:last] += working
    incidents = [each for each in run(timed(meters.values, meters.index))[1] if each.first > 3 * 336]
    assert [
        tuple(f"{meters.index[row]:%Y-%m-%d %H:%M}" for row in (each.first, each.last)) for each in incidents
    ] == periods
    assert all(each.findings[0].sign == UNTIMELY for each in incidents)


def test_a_new_buildings_first_weekend_is_no_incident():
    meters, _ = building(4)
    assert not run(timed(meters.values, meters.index))[1]


def test_a_standstill_that_comes_every_weekend_becomes_usual_and_says_so():
    plant = Plant(10, days=40)
    plant.values[(plant.times.weekday >= 5) & (plant.times.dayofyear > 7), 3] = 0
    assert found(plant) == [(5, 3, "ended"), (12, 3, "recurring")]


def test_missing_rows_are_an_incident_unless_such_a_pause_is_usual():
    rows = Plant(10, days=HISTORY + 3).rows()
    is_kept = np.arange(len(rows)) % DAY >= 12  # the logger is off every night
    is_kept[FIRST + DAY :][HOURS] = False
    (pause,) = [each for each in run(rows[is_kept])[1] if each.start > rows.times[FIRST]]
    assert (pause.start, pause.end, pause.findings) == (*rows.times[[FIRST + DAY + 49, FIRST + DAY + 74]], ())


def test_the_state_stays_bounded_and_rows_need_no_dates():
    values = np.random.default_rng(0).normal(size=(9000, 100))
    values[8000:8020, 5] += 12
    state, (incident,) = run(Series.counted(values))
    assert (incident.first, incident.last) == (8000, 8019)
    assert len(state.history.rows) <= 1.5 * state.history.capacity < len(values)


def test_a_new_channel_is_watched_after_a_few_periods():
    plant = Plant(12, days=HISTORY + 5)
    plant.day(4)[HOURS, 11] += 12 * plant.noise[11]
    earlier = plant.rows(stop=0)
    state, _ = run(replace(earlier, values=earlier.values[:, :10]))
    assert [(each.first, each.findings[0].channel) for each in run(plant.rows(0), state)[1]] == [
        (FIRST + 4 * DAY + 50, 11)
    ]


def span_of(plant, first, stop):
    return plant.rows(first, stop).times[[0, -1]].tolist()


def test_the_like_of_a_fine_incident_is_none_but_anything_else_is():
    plant = Plant(20)
    for day, sensor, levels in (0, 7, 12), (2, 7, 12), (3, 7, -12), (4, 3, 12), (5, 7, 60):
        plant.day(day)[HOURS, sensor] += levels * plant.noise[sensor]
    state, _ = mark(run(plant.rows(stop=1))[0], Mark(FINE, *span_of(plant, 0, 1)))
    assert [each.first // DAY - HISTORY for each in run(plant.rows(1), state)[1]] == [3, 4, 5]


def test_a_bad_period_is_forgotten_in_hindsight():
    plant = Plant(20, days=HISTORY + 2)
    plant.values[: 3 * DAY : 2, 7] += 20 * plant.noise[7]  # it was faulty from the start
    plant.day(1)[HOURS, 7] += 12 * plant.noise[7]
    state, _ = run(plant.rows(stop=0))
    marked, _ = mark(state, Mark(BAD, *span_of(plant, -HISTORY, -2), (7,)))
    assert [len(run(plant.rows(0), each)[1]) for each in (state, marked)] == [0, 1]


def test_a_change_that_is_marked_bad_is_not_adopted_or_no_longer():
    plant = Plant(20)
    plant.onward(0)[: 8 * DAY, 7] += 20 * plant.noise[7]
    bad = Mark(BAD, *span_of(plant, 0, 9))
    for day in (1, 5):
        state, _ = mark(run(plant.rows(stop=day))[0], bad)
        (incident,) = run(plant.rows(day), state)[1]
        assert (incident.status, incident.last) == ("ended", FIRST + 59 + 8 * DAY)
