"""A start that takes long: its progress, a stop, and what a dry run foretells."""

import time

import pytest
from planted import plant
from planted_counts import plant_counts
from scipy.sparse import csr_array

from ormf.learner import search
from ormf.pipeline import events, factorize, open_result


def test_it_shows_its_progress_and_can_be_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr("ormf.pipeline.engine.run._PATIENCE", 0)
    data, phases = plant(300, 40).data, []

    class Impatient(events.Listener):
        def progress(self, progress):
            phases.append(progress.phase)
            if progress.phase.startswith("trying rank"):
                events.stop_requested.set()

    try:
        with events.listening(Impatient()), pytest.raises(events.Stopped):
            factorize(data, tmp_path / "out")
    finally:
        events.stop_requested.clear()
    assert phases[-1].startswith("trying rank") and "learning" not in phases
    factorize(data, tmp_path / "out")
    assert open_result(tmp_path / "out").sizes["atom"] == 4


@pytest.mark.parametrize("data", [plant(300, 40).data, csr_array(plant_counts(300, 200, 3).data)], ids=type)
def test_a_dry_run_counts_the_start(tmp_path, monkeypatch, data):
    """Each comparison of two ranks is made to take a second on the clock."""
    trials, net, clock = [], search.Rule.net, time.perf_counter
    monkeypatch.setattr(search.Rule, "net", lambda *given: trials.append(1) or net(*given))
    monkeypatch.setattr(time, "perf_counter", lambda: clock() / 100 + len(trials))
    foretold = factorize(data, tmp_path / "out", dry_run=True).figures["seconds"]
    trials.clear()
    factorize(data, tmp_path / "out")
    assert len(trials) / 3 < foretold < 3 * len(trials)
