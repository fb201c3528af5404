"""A scheduled job goes on through what ordinarily happens to its input, and ends with every row once."""

import os
import shutil
from contextlib import suppress
from unittest.mock import patch

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from jobs.copying import Copying, assert_holds, copied, copy, learned, rows
from sources.source_checks import age
from sources.test_video import write as write_clip
from stores import KillAfter, Killed, disk_full, dying_at_write, load, save, snapshot

from ormf import OrmfError
from ormf.pipeline import events, open_result, verify
from ormf.pipeline.engine.run import run_job
from ormf.pipeline.options import StoreOptions
from ormf.pipeline.results.stored import Stored
from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.store.places import place_of

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "project" / "days").mkdir(parents=True)
    return tmp_path / "project" / "days"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "project" / "out.zarr"


def deliver(folder, *days, columns="abcd"):
    for day in days:
        rows(10 * day, 10 * day + 10, columns).to_csv(folder / f"day-{day}.csv")


def numbers(start, stop):
    return list(range(start + 1, stop + 1))


def counts(outcome):
    return outcome.figures["new_samples"], outcome.figures["corrected_samples"]


def test_retention_a_late_file_and_a_correction(folder, output):
    deliver(folder, 0, 1, 3)
    copy(folder, output)
    (folder / "day-0.csv").unlink()
    deliver(folder, 2, 4)
    table = rows(0, 50)
    table.iloc[[12, 13, 17], 2] += 1e-3
    table[10:20].to_csv(folder / "day-1.csv")
    before = open_result(output)
    outcome = copy(folder, output)
    assert counts(outcome) == (20, 3)
    for name, event in ("day-2.csv", "late"), ("day-1.csv", "changed"), ("day-0.csv", "no longer"):
        assert any(name in note and event in note for note in outcome.notes)
    assert_holds(output, table.astype(np.float32))
    assert learned(output) == numbers(0, 50)
    np.testing.assert_array_equal(before.outliers, pd.concat([rows(0, 20), rows(30, 40)]))
    plain = load(output)
    assert plain.isel(time=np.concatenate([np.arange(*run) for run in plain.order])).outliers.equals(
        open_result(output).outliers
    )
    files = snapshot(output)
    assert counts(copy(folder, output)) == (0, 0)
    assert snapshot(output) == files
    verify(output)


@pytest.mark.parametrize("how", ["folder", "project", "project, whose old files are gone"])
def test_an_input_that_was_moved_or_restored(folder, output, tmp_path, how):
    deliver(folder, 0, 1)
    copy(folder, output)
    moved = shutil.copytree(folder.parent, tmp_path / "restored", copy_function=shutil.copy) / "days"
    if how != "folder":
        shutil.rmtree(folder.parent)
        output = moved.parent / output.name
        assert "match" in verify(output).facts["Samples"]
    for old in moved.iterdir() if "gone" in how else ():
        old.unlink()
    deliver(moved, 2)
    outcome = copy(moved, output)
    assert counts(outcome) == (10, 0)
    assert any("moved" in note for note in outcome.notes)
    assert_holds(output, rows(0, 30))


def test_another_data_set_is_refused(folder, output, tmp_path):
    deliver(folder, 1, 2)
    copy(folder, output)
    files, other = snapshot(output), tmp_path / "other"
    other.mkdir()

    def refused(input, cause):
        with pytest.raises(OrmfError, match=cause):
            copy(input, output)
        assert snapshot(output) == files

    deliver(other, 3)
    refused(other, "another input")
    for each, cause in (other, "another input"), (folder, "rewritten"):
        for day in (1, 2):
            (-rows(10 * day, 10 * day + 10)).to_csv(each / f"day-{day}.csv")
        refused(each, cause)
    deliver(folder, 1, 2, 3, columns="awxyz")
    refused(folder, "only 1 of its 5 features")
    refused(rows(10, 40, "awxyz"), "such as 'w'")


@pytest.mark.parametrize("kind", ["folder", "file", "frame"])
def test_features_are_matched_by_name(folder, output, kind):
    table = rows(0, 40, "abcde")
    table.iloc[:30, 4] = table.iloc[20:, 1] = np.nan
    notes = []
    for day, columns in enumerate(["abcd", "dbac", "acd", "eadc"]):
        deliver(folder, day, columns=columns)
        whole = table[list(columns)][: 10 * day + 10]
        whole.to_csv(folder.parent / "all.csv")
        outcome = copy({"folder": folder, "file": folder.parent / "all.csv", "frame": whole}[kind], output)
        assert counts(outcome) == (10, 0)
        notes.append(" ".join(outcome.notes))
    assert ["no longer has b" in each for each in notes] == [False, False, True, False]
    assert "gained e" in notes[3]
    assert_holds(output, table)
    assert learned(output) == numbers(0, 40)
    result = open_result(output)
    assert list(result.feature.values) == list("abcde")
    np.testing.assert_array_equal(result.low_rank.isnull().sum("time"), [0, 0, 0, 0, 30])
    if kind == "folder":
        copy(folder, folder.parent / "at-once.zarr")
        assert_holds(folder.parent / "at-once.zarr", table)


@pytest.mark.parametrize("where", ["head", "middle"])
@pytest.mark.parametrize("earlier", [0, 1])
def test_a_corrupt_file_is_set_aside_until_it_is_mended(folder, output, commit_often, where, earlier):
    def write(day):
        zarr.create_array(
            folder / f"{day}.zarr", data=rows(20 * day, 20 * day + 20).values, chunks=(4, 4), overwrite=True
        )

    for day in range(4):
        write(day)
        if day < earlier:
            copy(folder, output)
    (folder / "2.zarr" / ("zarr.json" if where == "head" else "c/2/0")).write_text("corrupt")
    (alert,) = copy(folder, output).alerts
    assert "2.zarr" in alert
    assert learned(output) == numbers(0, 40) + numbers(60, 80)
    if where == "head":
        project = folder.parent.rename(folder.parent.with_name("moved"))
        folder, output = project / folder.name, project / output.name
    again = copy(folder, output)
    assert not again.alerts
    assert any("2.zarr" in note for note in again.notes)
    write(2)
    mended = copy(folder, output)
    assert (counts(mended), mended.alerts) == ((20, 0), ())
    np.testing.assert_array_equal(copied(output), rows(0, 80))
    assert learned(output) == numbers(0, 80)


def test_a_bad_cell_is_named_and_taken_up_when_it_is_mended(folder, output):
    deliver(folder, 0, 1)
    path = folder / "day-1.csv"
    path.write_text(path.read_text().replace("15.125", "Bad Input"))
    (alert,) = copy(folder, output).alerts
    assert "day-1.csv" in alert
    deliver(folder, 1)
    assert counts(copy(folder, output)) == (0, 1)
    assert_holds(output, rows(0, 20))


def test_an_alert_outlasts_a_run_that_dies_at_any_write(folder, output, tmp_path):
    deliver(folder, 0)
    copy(folder, output)
    deliver(folder, 1, 2)
    (folder / "day-1.csv").write_bytes(b"\0" * 99)
    for write in range(5, 99, 3):
        store = shutil.copytree(output, tmp_path / "project" / f"{write}.zarr")
        with suppress(OSError), dying_at_write(write, disk_full()):
            copy(folder, store)
            break
        assert ["day-1.csv" in alert for alert in copy(folder, store).alerts] == [True]
    assert write > 20
    assert not copy(folder, store).alerts


def test_a_model_is_applied_by_name_and_stored_once_for_each_of_its_versions(folder, output, tmp_path):
    model = tmp_path / "model.zarr"
    for day, known in enumerate(["abcd", "abcd", "abcde"]):
        copy(rows(0, 10 + day, known), model)
        deliver(folder, day, columns="zedca")
        outcome = run_job(Copying, folder, output, StoreOptions(), place_of(model))
        assert any("model lacks" in note for note in outcome.notes)
    table = rows(0, 30, "abcde").assign(b=np.nan)
    table.iloc[:20, 4] = np.nan
    assert_holds(output, table)
    np.testing.assert_array_equal(open_result(output).dictionary_version, [0] * 20 + [1] * 10)


def test_rows_are_known_by_their_times_within_a_file(output, tmp_path):
    path, table = tmp_path / "window.csv", rows(0, 50)
    for part, expected in (table[:20].drop(table.index[5:8]), 17), (table[3:30], 13), (table[25:50], 20):
        part.to_csv(path)
        assert counts(copy(path, output)) == (expected, 0)
    assert_holds(output, table)
    assert learned(output) == numbers(0, 50)


def test_times_that_were_wrong_are_corrected(folder, output):
    deliver(folder, 0)
    rows(10, 20).shift(3, "h").to_csv(folder / "day-1.csv")
    copy(folder, output)
    deliver(folder, 1)
    assert counts(copy(folder, output)) == (0, 10)
    assert_holds(output, rows(0, 20))
    assert learned(output) == numbers(0, 20)


def test_a_log_that_is_rotated(folder, output):
    rows(0, 6).to_csv(folder / "current.csv")
    copy(folder, output)
    deliver(folder, 0)
    rows(10, 15).to_csv(folder / "current.csv")
    assert counts(copy(folder, output)) == (9, 0)
    assert_holds(output, rows(0, 15))
    assert learned(output) == numbers(0, 15)


def allocate(kind, path, fill):
    """What to give the job, and a function that writes rows into an array of 60."""
    data = np.full((60, 4), fill)
    if kind == "zarr":
        return path, zarr.create_array(
            path, shape=data.shape, dtype="f8", chunks=(8, 4), fill_value=fill
        ).__setitem__

    def write(where, values):
        data[where] = values
        if kind == "npy":
            np.save(path, data)
        elif kind == "h5":
            with h5py.File(path, "w") as root:
                root["x"] = data

    return data if kind == "memory" else path, write


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(
    ("kind", "fill"), [("zarr", 0.0), ("zarr", np.nan), ("npy", 0.0), ("h5", np.nan), ("memory", 0.0)]
)
def test_an_array_that_is_filled_in(tmp_path, output, kind, fill, live):
    input, write = allocate(kind, tmp_path / f"in.{kind}", fill)
    so_far = []
    for start, stop in (0, 13), (13, 21), (43, 50), (21, 43), (50, 60):
        write(slice(start, stop), rows(start, stop).values)
        copy(input, output, live=live)
        so_far += numbers(start, stop)
        assert learned(output) == sorted(so_far)
    np.testing.assert_array_equal(copied(output), rows(0, 60))


def test_a_first_run_does_not_learn_a_hole(tmp_path, output):
    input, write = allocate("zarr", tmp_path / "in.zarr", 0.0)
    write(slice(13), rows(0, 13).values)
    write(slice(35, 50), rows(35, 50).values)
    copy(input, output)
    assert learned(output) == numbers(0, 13) + numbers(35, 50)
    np.testing.assert_array_equal(load(output).outliers, zarr.open_array(input)[:])


def test_a_day_of_gaps_that_comes_with_its_times_is_taken(tmp_path, output):
    def series(table):
        return xr.Dataset({"x": xr.DataArray(table, dims=("time", "sensor"))})

    series(rows(0, 10)).to_zarr(tmp_path / "in.zarr")
    copy(tmp_path / "in.zarr", output, live=True)
    series(rows(10, 20) * np.nan).to_zarr(tmp_path / "in.zarr", append_dim="time")
    assert counts(copy(tmp_path / "in.zarr", output, live=True)) == (10, 0)


@pytest.mark.parametrize("kind", ["zarr", "npy"])
def test_one_value_rewritten_anywhere_in_a_large_array_is_noticed(tmp_path, output, monkeypatch, kind):
    monkeypatch.setattr(
        "ormf.pipeline.changes.reader._VALUES_AT_ONCE", 4
    )  # so that spot checks miss most rows
    data, path = rows(0, 100).values, tmp_path / f"in.{kind}"
    save(path, data, rows=10) if kind == "zarr" else np.save(path, data)
    copy(path, output)
    array = zarr.open_array(path, mode="r+") if kind == "zarr" else np.load(path, "r+")
    array[57, 3] += 1e-9
    if kind == "npy":
        os.utime(path)
    with pytest.raises(OrmfError, match=r"1 sample.* rewritten"):
        verify(output)
    with patch.object(ArraySource, "read", autospec=True, side_effect=ArraySource.read) as read:
        assert counts(copy(path, output)) == (0, 1)
    assert kind == "npy" or {call.args[1] // 10 for call in read.call_args_list} == {5}


def test_encoding_again_keeps_the_rows_that_have_left_the_input(folder, output):
    deliver(folder, 0, 1, 2)
    copy(folder, output)
    (folder / "day-1.csv").unlink()
    deliver(folder, 3, columns="abcde")
    copy(folder, output, reencode=True)
    assert_holds(output, pd.concat([rows(0, 30), rows(30, 40, "abcde")]))
    np.testing.assert_array_equal(open_result(output).dictionary_version, np.repeat([1, 0, 1, 1], 10))


def test_a_file_that_is_deleted_under_a_stopped_run(folder, output, commit_often):
    deliver(folder, 0)
    copy(folder, output)
    deliver(folder, 1, 2, 3)
    with pytest.raises(Killed), events.listening(KillAfter(2)):
        copy(folder, output)
    (folder / "day-3.csv").unlink()
    assert counts(copy(folder, output)) == (20, 0)
    assert learned(output) == numbers(0, 30)


def test_a_first_axis_of_one_is_only_a_wrapping(output):
    for stop in (20, 30):
        copy(rows(0, stop).values[None], output)
    np.testing.assert_array_equal(load(output).outliers.squeeze(), rows(0, 30))


def test_a_huge_declared_shape_is_answered_without_reading_it(tmp_path, output, monkeypatch):
    zarr.create_array(tmp_path / "wide.zarr", shape=(100, 10**11), chunks=(10, 1000), dtype="f4")
    zarr.create_array(tmp_path / "long.zarr", shape=(10**8, 50), chunks=(1000, 50), dtype="f4")[-1] = 1
    with patch.object(ArraySource, "read", autospec=True, side_effect=ArraySource.read) as read:
        with pytest.raises(OrmfError, match="100,000,000,000 features"):
            copy(tmp_path / "wide.zarr", output)
        assert copy(tmp_path / "long.zarr", output, dry_run=True).figures["new_samples"] == 10**8
    assert sum(call.args[2] - call.args[1] for call in read.call_args_list) <= 2000


def test_a_variable_that_comes_after_its_companion_and_is_corrected(folder, output):
    def deliver_variable(name, day, change=0):
        values = xr.DataArray(rows(10 * day, 10 * day + 10, "ab" if name == "u" else "cd"), name=name)
        (values.drop_vars("dim_1") + change).to_netcdf(folder / f"{name}-{day}.nc")

    deliver_variable("u", 0), deliver_variable("v", 0), deliver_variable("u", 1)
    assert counts(copy(folder, output, var=["u", "v"])) == (10, 0)
    deliver_variable("v", 1)
    assert counts(copy(folder, output, var=["u", "v"])) == (10, 0)
    deliver_variable("v", 0, change=np.eye(10, 2))
    assert counts(copy(folder, output, var=["u", "v"])) == (0, 2)
    expected = rows(0, 20).values + np.eye(20, 4, 2)
    np.testing.assert_allclose(open_result(output).outliers.values.reshape(20, 4), expected, rtol=1e-6)


def test_rows_that_another_file_repeats_are_taken_once(folder, output):
    for day in range(3):
        rows(max(10 * day - 3, 0), 10 * day + 10).to_csv(folder / f"day-{day}.csv")
        if day:
            assert "3 sample(s) of day-" in copy(folder, output).notes[0]
    shutil.copy(folder / "day-1.csv", folder / "day-1 (1).csv")
    shutil.copy(folder / "day-2.csv", folder / "day-2_again.csv")
    assert counts(copy(folder, output)) == (0, 0)
    (folder / "day-0.csv").unlink()
    rows(17, 35).to_csv(folder / "day-2_again.csv")
    assert counts(copy(folder, output)) == (5, 0)
    assert not copy(folder, output).notes
    assert_holds(output, rows(0, 35))
    assert learned(output) == numbers(0, 35)
    verify(output)


def test_a_recorders_folder(folder, output):
    def record(minute, frames=6, size=(32, 64)):
        write_clip(folder / f"2024-05-01_09.{minute:02}.00.mp4", range(minute, minute + frames), size=size)
        age(folder, 3600 - minute)

    record(0), record(10), record(30, frames=4)
    copy(folder, output)
    min(folder.iterdir()).unlink()
    record(20), record(30), record(40, size=(64, 128))
    assert copy(folder, output).figures["new_samples"] == 14
    for old in sorted(folder.iterdir())[:-1]:
        old.unlink()
    record(50, size=(64, 128))
    assert counts(copy(folder, output)) == (6, 0)
    result = open_result(output)
    np.testing.assert_array_equal(result.clock.dt.minute, np.repeat([0, 10, 20, 30, 40, 50], 6))
    np.testing.assert_allclose(result.time, np.arange(36) / 25)
    with Stored.at(output).input() as source:
        assert list(source.present) == [(24, 36)]
        np.testing.assert_array_equal(source.read(24, 36), result.outliers[24:].values.reshape(12, -1))
