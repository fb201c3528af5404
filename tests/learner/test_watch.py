"""The watch alone, on more plants and more kinds of run than whole jobs have time for."""

import numpy as np
import pytest
from sensors import DAY, HISTORY, HOURS, Plant

from ormf.learner.choosing import start_learner
from ormf.learner.watch import Watch
from ormf.settings import LearnerSettings


def chiefs(plant, days, rows=DAY, history=HISTORY):
    """For each run, the chief feature of each incident."""
    first = HISTORY * DAY
    known = plant.values[first - history * DAY : first]
    watch = Watch.begun(start_learner(LearnerSettings(), known), DAY, known)
    runs = (
        watch.run([(at, plant.values[at : at + rows])])[0] for at in range(first, first + days * DAY, rows)
    )
    return [[incident.findings()[0].feature for incident in run] for run in runs]


@pytest.mark.parametrize(("sensors", "history"), [(40, 1), (120, 2), (400, 5)])
def test_a_month_of_ordinary_days_with_scattered_gaps_is_quiet(sensors, history):
    plant = Plant(sensors, seed=sensors, days=HISTORY + 30)
    plant.values[np.random.default_rng(0).random(plant.values.shape) < 0.02] = np.nan
    assert not any(chiefs(plant, 30, history=history))


def test_faults_on_days_in_a_row_hide_nothing():
    plant = Plant(40)
    plant.day(0)[HOURS] = plant.day(0)[50]
    plant.day(1)[:], plant.day(2)[:] = np.nan, 0
    plant.day(3)[HOURS, 7] += 12 * plant.noise[7]
    *before, fault, after = chiefs(plant, 5)
    assert all(before) and fault == [7] and not after


def test_a_sensor_that_comes_back_is_watched_at_once():
    plant = Plant(40)
    plant.onward(0)[: 6 * DAY, 7] = 0
    plant.day(7)[HOURS, 7] += 12 * plant.noise[7]
    assert chiefs(plant, 8) == [[7], [7], [7], [], [], [], [], [7]]


@pytest.mark.parametrize("rows", [2, 6])
def test_short_runs_alert_three_times_for_a_lasting_change(rows):
    plant = Plant(40)
    plant.onward(0)[:, 7] += 20 * plant.noise[7]
    plant.day(1)[HOURS, 7] += 12 * plant.noise[7]
    runs = chiefs(plant, 2, rows)
    for day in runs[: DAY // rows], runs[DAY // rows :]:
        assert [each for each in day if each] in ([[7]] * count for count in (1, 2, 3))
