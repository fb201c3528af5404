"""A long input whose model settles early is encoded as it is learned."""

import itertools
import shutil
from collections import Counter

import numpy as np
import pytest
from planted import plant
from stores import KillAfter, Killed, assert_same_arrays, dying_at_write, grow, load, rebuilt, save

from ormf.pipeline import events, factorize
from ormf.pipeline.engine.ahead import Ahead
from ormf.pipeline.engine.loop import Loop
from ormf.pipeline.jobs import matrix_plans
from ormf.pipeline.jobs.reading import JobReader
from ormf.pipeline.store.places import place_of
from ormf.pipeline.store.record import read_record

BATCH, N = 1024, 60_000


@pytest.fixture(autouse=True)
def small_minibatches(monkeypatch):
    monkeypatch.setattr(matrix_plans, "minibatch_size", lambda *_: BATCH)


@pytest.fixture
def reads(monkeypatch):
    """How often each minibatch is read."""
    counts, read = Counter(), JobReader.read

    def counted(self, start, stop):
        counts[start] += 1
        return read(self, start, stop)

    monkeypatch.setattr(JobReader, "read", counted)
    return counts


def steady():
    return plant(n=N, d=40, rank=2, outliers=0.01)


def with_a_late_atom():
    """Too short for the start to draw any of it."""
    data, rng = steady().data, np.random.default_rng(1)
    data[-3100:-2900] += np.outer(rng.normal(size=200), rng.normal(0, data.std(), 40))
    return data


def with_a_late_gap():
    data = steady().data
    data[-3000, 5] = np.nan
    return data


CASES = {"steady": lambda: steady().data, "late atom": with_a_late_atom, "late gap": with_a_late_gap}


def in_two_passes(*paths):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matrix_plans.MatrixPlanner, "lanes_ahead", 0)
        return factorize(*paths)


def test_a_steady_input_is_read_once_after_its_beginning(tmp_path, reads):
    truth = steady()
    factorize(save(tmp_path / "in.zarr", truth.data, BATCH), tmp_path / "out.zarr")
    assert {reads[start] for start in range(8 * BATCH, N - BATCH, BATCH)} == {
        1
    }  # the alerts look at the last again
    result = load(tmp_path / "out.zarr")
    assert len(result.version) == 1
    assert np.linalg.norm(rebuilt(result) - truth.clean) < 0.005 * np.linalg.norm(truth.clean)


@pytest.mark.parametrize("case", CASES)
def test_the_result_is_that_of_two_passes(tmp_path, reads, case):
    source = save(tmp_path / "in.zarr", CASES[case](), BATCH)
    once = factorize(source, tmp_path / "once.zarr")
    assert (reads[30 * BATCH] == 1) == (case == "steady")
    assert in_two_passes(source, tmp_path / "twice.zarr").figures == once.figures
    assert_same_arrays(tmp_path / "once.zarr", tmp_path / "twice.zarr")
    result = load(tmp_path / "once.zarr")
    assert (len(result.version), len(result.atom)) == (1, 3 if case == "late atom" else 2)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("first", [1500, 20_500])
def test_so_is_that_of_a_long_append(tmp_path, reads, case, first):
    data = CASES[case]()
    factorize(source := save(tmp_path / "in.zarr", data[:first], BATCH), tmp_path / "once.zarr")
    shutil.copytree(tmp_path / "once.zarr", tmp_path / "twice.zarr")
    grow(source, data[first:])
    factorize(source, tmp_path / "once.zarr")
    assert (reads[40 * BATCH] == 1) == (case == "steady")
    in_two_passes(source, tmp_path / "twice.zarr")
    assert_same_arrays(tmp_path / "once.zarr", tmp_path / "twice.zarr")
    assert len({read_record(place_of(tmp_path / each)).totals for each in ("once.zarr", "twice.zarr")}) == 1


@pytest.mark.parametrize("case", CASES)
def test_a_run_that_is_killed_again_and_again_keeps_what_it_encoded_ahead(tmp_path, monkeypatch, case):
    source, output = save(tmp_path / "in.zarr", CASES[case](), BATCH), tmp_path / "out.zarr"
    kept = set()
    monkeypatch.setattr("ormf.learner.stream._LONGEST_STRIDE", 4)
    whole = factorize(source, tmp_path / "whole.zarr")
    monkeypatch.setattr(Loop, "_is_time_to_commit", lambda self: self.position.minibatches % 2)
    for attempt in itertools.count():
        try:
            with events.listening(KillAfter(1)) if attempt % 2 else dying_at_write(20 + 3 * attempt):
                outcome = factorize(source, output)
            break
        except Killed:
            record = read_record(place_of(output))
            if record and record.run and record.run.ahead:
                kept.add(record.run.ahead.stop)
                assert record.arrays["codes"]["shape"][0] == 0  # no reader sees those rows yet
    assert len(kept) > 1 and outcome.figures == whole.figures
    assert_same_arrays(output, tmp_path / "whole.zarr")


def test_rows_that_were_encoded_ahead_are_given_up_before_another_input_writes_over_them(
    tmp_path, monkeypatch
):
    folder, output, files = tmp_path / "in", tmp_path / "out.zarr", np.split(steady().data, 12)
    folder.mkdir()
    np.save(folder / "00.npy", files[0])
    factorize(folder, output)
    for number, rows in enumerate(files[1:], 1):
        np.save(folder / f"{number:02}.npy", rows)
    factorize(folder, shutil.copytree(output, tmp_path / "whole.zarr"))
    with monkeypatch.context() as patch, events.listening(KillAfter(1)), pytest.raises(Killed):
        patch.setattr(Loop, "_is_time_to_commit", lambda self: self.position.learned > N / 2)
        factorize(folder, output)
    assert read_record(place_of(output)).run.ahead.stop > N / 2
    away = (folder / "02.npy").rename(tmp_path / "away.npy")
    with dying_at_write(30), pytest.raises(Killed):
        factorize(folder, output)
    away.rename(folder / "02.npy")
    factorize(folder, output)
    assert_same_arrays(output, tmp_path / "whole.zarr")


def test_after_an_error_no_more_minibatches_are_taken():
    ahead = Ahead(lambda start, stop, batch: 1 / start, 1, 100)
    for start in range(20):
        ahead.offer(start, start + 1, None)
    ahead.close()
    assert [start for start in range(20) if (start, start + 1) in ahead] == [0]
    with pytest.raises(ZeroDivisionError):
        list(ahead.taken([(0, 1)], list, waits=True))
