"""A row is known by its time and its labels, wherever it lies. One with no time is never lost."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from jobs.copying import assert_holds, copied, copy, learned, rows
from stores import KillAfter, Killed

from ormf import OrmfError
from ormf.pipeline import events, open_result, verify
from ormf.pipeline.changes import diff
from ormf.pipeline.results.stored import Stored

TABLE = rows(0, 50)
FIXED = TABLE.assign(c=np.where(TABLE.a.between(21, 30), -1, TABLE.c))


class Nightly:
    """A folder and its job."""

    def __init__(self, root):
        self.folder, self.output = root / "in", root / "out.zarr"
        self.folder.mkdir()

    def __call__(self, *deleted, **written):
        """Return the new and the corrected samples. An index with no name is not written."""
        for name in deleted:
            (self.folder / f"{name}.csv").unlink()
        for name, table in written.items():
            table.to_csv(self.folder / f"{name}.csv", index=table.index.name is not None)
        outcome = copy(self.folder, self.output)
        self.notes, self.alerts = " ".join(outcome.notes), outcome.alerts
        return outcome.figures["new_samples"], outcome.figures["corrected_samples"]

    @property
    def numbers(self):
        return (copied(self.output)["a"] - 1).tolist()


@pytest.fixture
def night(tmp_path):
    return Nightly(tmp_path)


def days(*numbers, table=TABLE):
    return {f"d{day}": table.iloc[10 * day : 10 * day + 10] for day in numbers}


HISTORIES = {
    "rolling": [([], {"e1": TABLE[:30]}), (["e1"], {"e2": TABLE[10:40]}), (["e2"], {"e3": TABLE[20:]})],
    "merged": [([], days(0, 1, 2)), (["d0", "d1", "d2"], {"all": TABLE[:40]} | days(4))],
    "merged and kept": [([], days(0, 1, 2)), ([], {"all": TABLE[:30]} | days(3, 4))],
    "split": [([], {"all": TABLE[:40]}), (["all"], days(0, 1, 2, 3, 4))],
    "archived": [
        ([], {"archive": TABLE[:20], "current": TABLE[20:30]}),
        ([], {"archive": TABLE[:35], "current": TABLE[35:]}),
    ],
    "rotated": [
        ([], {"today": TABLE[:10]}),
        ([], {"yesterday": TABLE[:20], "today": TABLE[20:30]}),
        ([], {"yesterday": TABLE[20:40], "today": TABLE[40:]}),
    ],
    "a row deleted": [([], {"log": TABLE[:30]}), ([], {"log": TABLE.drop(TABLE.index[7])})],
    "overwritten": [([], {"latest": TABLE[a : a + 10]}) for a in range(0, 50, 10)],
    "shrunk and restored": [([], {"log": TABLE[part]}) for part in (slice(30), slice(20, 40), slice(50))],
}


@pytest.mark.parametrize("index", ["time", "none", "counter"])
@pytest.mark.parametrize("history", HISTORIES)
def test_each_row_is_in_the_result_once(night, history, index):
    if index != "time" and history == "merged and kept":
        history = "merged"  # without times, a copy cannot be told from more of the same
    for deleted, written in HISTORIES[history]:
        if index != "time":
            names = {"none": None, "counter": "index"}
            written = {k: t.reset_index(drop=True).rename_axis(names[index]) for k, t in written.items()}
        night(*deleted, **written)
    assert night.numbers == list(range(50))
    assert learned(night.output) == list(range(1, 51))
    assert night() == (0, 0)
    verify(night.output)


@pytest.mark.parametrize(
    ("name", "deleted"), [("d2_v2", ["d2"]), ("d2_v2", []), ("again", ["d2"]), ("d2", [])]
)
def test_other_values_are_a_correction(night, name, deleted):
    night(**days(0, 1, 2, 3, 4))
    assert night(*deleted, **{name: FIXED[20:30]}) == (0, 10)
    for path in night.folder.iterdir():  # an outdated file does not undo it
        path.rename(path.with_stem(f"old {path.stem}"))
    assert night() == (0, 0)
    assert_holds(night.output, FIXED)
    assert learned(night.output) == list(range(1, 51))
    with Stored.at(night.output).input() as source:
        np.testing.assert_array_equal(source.read(0, 50), FIXED)


def test_a_correction_is_undone_though_another_file_has_the_old_values(night):
    night(archive=TABLE, **days(2))
    assert night(d2=FIXED[20:30]) == (0, 10)
    assert night(**days(2)) == (0, 10)
    assert_holds(night.output, TABLE)


@pytest.mark.parametrize("names", [("e_2025-01-01", "e_2025-01-02"), ("part1", "part2")])
def test_the_next_export_corrects_the_end_of_the_last(night, names):
    table, shared = rows(0, 80), 10 if "-" in names[0] else 2
    assert (
        night(**{names[0]: table[:40] + (table[:40] > 40.5 - shared), names[1]: table[40 - shared :]})[0]
        == 80
    )
    assert_holds(night.output, table)
    assert learned(night.output) == list(range(1, 81))


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
@pytest.mark.parametrize("is_kept", [False, True])
def test_a_preliminary_map_gives_way_to_the_final_one(night, calendar, is_kept):
    times = xr.date_range("2025-01-01", periods=3, calendar=calendar)
    maps = xr.DataArray(np.arange(18.0).reshape(3, 2, 3), {"time": times}, ("time", "y", "x"), "sst")
    for day in range(3):
        for draft in () if is_kept else night.folder.glob("*"):
            draft.unlink()
        for name, values in [(f"{day}_preliminary", maps[[day]] + 0.5), (day - 1, maps[[day - 1]])][
            : day + 1
        ]:
            values.to_netcdf(night.folder / f"sst.{name}.nc")
        assert night() == (1, min(day, 1))
    np.testing.assert_array_equal(
        open_result(night.output).outliers, maps + np.reshape([0, 0, 0.5], (3, 1, 1))
    )


@pytest.mark.parametrize("is_first_run", [False, True])
def test_a_copy_with_other_last_digits_is_no_second_site(night, monkeypatch, is_first_run):
    monkeypatch.setattr("ormf.pipeline.changes.survey._MANY_ROWS", 20)
    copy = TABLE * (1 + 1e-15)
    if not is_first_run:
        night(**days(0, 1, 2))
    assert night(**days(0, 1, 2), all=copy[:30]) == (30 * is_first_run, 0)
    assert night(**days(3, 4), all=copy) == (20, 0)
    night(*days(0, 1, 2, 3, 4), all=copy)
    np.testing.assert_allclose(copied(night.output), TABLE)
    assert learned(night.output) == list(range(1, 51))


def as_long(table):
    return table.rename_axis(columns="sensor").stack().dropna().rename("value").reset_index("sensor")


@pytest.mark.parametrize("form", [as_long, pd.DataFrame])
@pytest.mark.parametrize(("name", "is_kept"), [("e_2025-01-01", False), ("e", False), ("e_2025-01-02", True)])
def test_an_export_that_has_dropped_a_sensor_takes_no_readings_back(night, form, name, is_kept):
    night(**{"e_2025-01-01": form(TABLE[:30])})
    assert night(*["e_2025-01-01"] * (not is_kept), **{name: form(TABLE.iloc[10:, :3])}) == (20, 0)
    assert_holds(night.output, TABLE.assign(d=TABLE.d[:30]))


def test_a_long_table_loses_a_reading_only_from_among_others(night):
    night(log=as_long(TABLE[:30]))
    assert night(log=as_long(TABLE)[42:]) == (20, 0)
    blanked = TABLE.assign(c=TABLE.c.drop(TABLE.index[25]))
    assert night(log=as_long(blanked)[42:]) == (0, 1)
    assert_holds(night.output, blanked)


def test_rows_with_no_time_keep_their_order_when_their_file_is_rotated(night):
    for start in range(0, 30, 10):
        for path in night.folder.glob("today.csv"):
            path.replace(path.with_stem("yesterday"))
        night(today=TABLE[start : start + 10].reset_index(drop=True))
    assert night.numbers == list(range(30))


def test_late_rows_take_their_places_in_time(night):
    late = TABLE.index[[5, 6, 17, 33]]
    night(**{name: table.drop(late, errors="ignore") for name, table in days(0, 1, 2, 3, 4).items()})
    assert night("d0", patch=TABLE.loc[late]) == (4, 0)
    assert_holds(night.output, TABLE)


def test_rows_that_are_sent_again_are_nothing_new_but_those_of_a_coarse_clock_are(night):
    night(log=TABLE[:20])
    assert night(log=pd.concat([TABLE[:20], TABLE[15:30]])) == (10, 0)
    coarse = TABLE.iloc[[30, 30, 31, 31]].set_axis(TABLE.index[[40] * 4])
    assert [night(other=coarse[:stop])[0] for stop in (3, 4)] == [3, 1]


@pytest.mark.parametrize("label", [None, "site", "site_id"])
def test_two_sites_that_share_their_times_stay_apart(night, label):
    def site(number, day):
        table = rows(10 * day, 10 * day + 10)
        table = (
            table + 100 * number
            if not label
            else table.assign(**{label: "NS"[number] if label == "site" else number + 1})
        )
        table.iloc[:6, :4] = 0  # at night
        return {f"{['north', 'south'][number]}-{day}": table}

    assert night(**site(0, 0), **site(1, 0), **site(0, 1)) == (30, 0)
    assert ("both are kept" in night.notes) == (not label)
    if not label:  # the same values under another label are a corrected label once the first are gone
        assert night("north-0", "north-1", **site(0, 2)) == (10, 0)
    assert night(**site(1, 1)) == (10, 0)
    ((name, table),) = site(1, 1).items()
    table.iloc[8, 2] = -1
    assert night(name, again=table) == (0, 1)
    assert (copied(night.output)["c"] == -1).sum() == 1


def test_sites_that_take_turns_leave_the_order_short(night):
    night(north=rows(0, 400)[::2])
    assert night(south=rows(0, 400)[1::2]) == (200, 0)
    assert len(open_result(night.output).attrs["order"]) == 1


@pytest.mark.parametrize("name", ["d1", "again"])
def test_a_corrected_label_is_taken_up(night, name):
    table = TABLE.assign(status="ok")
    night(**days(0, 1, 2, table=table))
    table.iloc[[12, 15], 4], table.iloc[15, 2] = "faulty", 0
    assert night("d1", **{name: table[10:20]}) == (0, 2)
    np.testing.assert_array_equal(open_result(night.output).status, table.status[:30])
    assert_holds(night.output, table[:30].drop(columns="status"))


@pytest.mark.parametrize("names", [["log"] * 4, ["a", "b", "c", "d"]])
def test_the_hour_that_comes_twice_is_there_twice(night, names):
    times = pd.date_range("2024-10-27 01:00", periods=24, freq="10min", tz="Europe/Berlin", name="time")
    table = rows(0, 24).set_axis(times.tz_localize(None))
    for hour, name in enumerate(names):
        earlier = [path.stem for path in night.folder.iterdir()]
        assert night(*earlier, **{name: table[6 * hour * (name != "log") : 6 * hour + 6]}) == (6, 0)
    assert night(name, all=table) == (0, 0)
    assert_holds(night.output, table)


def test_times_that_are_plain_numbers(night):
    table = TABLE.set_axis(pd.Index(np.arange(50) / 2, name="time"))
    night(**days(0, 1, 2, table=table))
    assert night(all=table) == (20, 0)
    assert night(restarted=table.iloc[:10] + 100) == (10, 0)


def test_rows_with_no_time_that_are_overwritten_stay_with_a_note(night):
    table = TABLE.reset_index(drop=True)
    night(history=table[:30], latest=table[30:40])
    assert night(latest=table[40:]) == (10, 0)
    assert "10 sample(s) of latest.csv are no longer in the input" in night.notes
    with pytest.raises(OrmfError, match="rewritten"):
        night(history=-table[:30], latest=-table[40:])


def test_rows_with_no_time_are_aligned_through_rows_of_zeros(tmp_path):
    data = TABLE.values * (np.arange(50) % 5 < 2)[:, None]
    copy(data[:40], tmp_path / "out.zarr")
    data[26, 1] += 1
    figures = copy(np.insert(np.delete(data, 10, 0), 30, -1, 0), tmp_path / "out.zarr").figures
    assert (figures["new_samples"], figures["corrected_samples"]) == (11, 1)
    np.testing.assert_array_equal(copied(tmp_path / "out.zarr"), np.insert(data, 31, -1, 0))


def test_a_lone_file_that_is_rotated_or_sorted(night):
    path = night.folder / "today.csv"
    for table in TABLE[:20], TABLE.iloc[[*range(20, 25), *range(26, 50), 25]], TABLE[20:]:
        table.to_csv(path)
        copy(path, night.output)
    assert_holds(night.output, TABLE)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_zarr_array_s_times_are_corrected_without_its_values(tmp_path):
    xr.Dataset({"x": xr.DataArray(TABLE.values, {"time": TABLE.index}, ("time", "s"))}).to_zarr(
        tmp_path / "in.zarr"
    )
    copy(tmp_path / "in.zarr", tmp_path / "out.zarr")
    zarr.open_array(tmp_path / "in.zarr/time")[-1] = 60
    assert copy(tmp_path / "in.zarr", tmp_path / "out.zarr").figures["corrected_samples"] == 1
    assert list(copied(tmp_path / "out.zarr").index.minute[-2:]) == [48, 0]


def test_one_changed_value_of_an_array_in_memory_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr("ormf.pipeline.changes.reader._VALUES_AT_ONCE", 4)
    data = rows(0, 100).values.copy()
    copy(data, tmp_path / "out.zarr")
    data[57, 3] += 1e-9
    assert copy(data, tmp_path / "out.zarr").figures["corrected_samples"] == 1


@pytest.mark.parametrize("is_merged", [False, True])
def test_a_first_run_that_has_encoded_nothing_follows_its_input(night, commit_often, is_merged):
    with pytest.raises(Killed), events.listening(KillAfter(1)):
        night(**days(0, 1, 2, 3, 4))
    night.folder = night.folder.rename(night.folder.with_name("moved"))
    assert (night(*days(0, 1), all=TABLE[:20]) if is_merged else night()) == (50, 0)
    assert learned(night.output) == list(range(1, 51))


def test_rows_that_a_stopped_run_has_learned_are_not_learned_again_in_another_file(night, commit_often):
    night(**days(0))
    with pytest.raises(Killed), events.listening(KillAfter(4)):
        night(**days(1, 2))
    night("d0", "d1", "d2", all=TABLE)
    assert_holds(night.output, TABLE)
    assert learned(night.output) == list(range(1, 51))


def test_deleted_files_leave_nothing_in_the_ledger(night):
    sizes = []
    for day in range(12):
        night(*[f"d{day - 1}"] * bool(day), **days(day, table=rows(0, 120)))
        sizes += [path.stat().st_size for path in night.output.glob("state/*/ledger.npz")]
    assert sizes[-1] < sizes[2] + 20


def test_large_files_are_matched_without_holding_each_row(night, monkeypatch):
    monkeypatch.setattr("ormf.pipeline.changes.survey._MANY_ROWS", 20)
    sizes, table, matched = [], rows(0, 400), diff.match
    monkeypatch.setattr(diff, "match", lambda *given: sizes.append(len(given[1].rows)) or matched(*given))
    sites = {"north-0": table[:201], "north-1": table[200:], "south": table + 1000}
    assert night(**sites) == (800, 0)
    assert "both are kept" in night.notes
    assert night(**{"north-1": rows(210, 410)}) == (10, 0)
    assert sorted(night.numbers) == [*range(410), *range(1000, 1400)]
    assert max(sizes) < 100
