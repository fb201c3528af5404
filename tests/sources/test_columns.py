"""No measurement of a table is dropped, shifted or invented."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sources.source_checks import check, coords, refused, values

from ormf.pipeline.sources import open_source

TIMES = pd.date_range("2025-03-13", periods=48, freq="15min", name="time")
X = np.random.default_rng(0).normal(20, 3, (48, 6)).round(2)
X[:, 1::2] = np.random.default_rng(1).integers(1400, 1410, (48, 3))
WIDE = pd.DataFrame(X, TIMES, list("abcdef"))
LONG = WIDE[["a", "c", "e"]].reset_index().melt("time", var_name="sensor")
MACHINES = pd.DataFrame(
    {
        "time": TIMES.repeat(3),
        "machine": ["m1", "m2", "m3"] * 48,
        "temp": X[:, ::2].ravel(),
        "rpm": X[:, 1::2].ravel().astype(int),
    }
)


def names(source):
    return source.layout.coords["feature"].values.tolist()


def saved(folder, text, name="x.csv"):
    (folder / name).write_text(text)
    return folder / name


@pytest.mark.parametrize("key", ["machine", "press", "id"])
def test_a_long_table_has_a_feature_for_each_sensor_and_column(tmp_path, key):
    frame = MACHINES.rename(columns={"machine": key}).assign(
        **({"id": [1, 2, 3] * 48} if key == "id" else {})
    )
    source = check(saved(tmp_path, frame.to_csv(index=False)), X)
    assert names(source)[:2] == [f"{frame[key][0]} temp", f"{frame[key][0]} rpm"]
    check(frame, X[:, 1::2], var="rpm")


def test_a_long_table_needs_no_names(tmp_path):
    check(saved(tmp_path, LONG.to_csv(index=False, header=False)), X[:, ::2])
    check(LONG.set_index(["time", "sensor"]).rename_axis([None, None]), X[:, ::2])


def test_facts_above_the_header_are_no_rows(tmp_path):
    source = check(saved(tmp_path, "Station,North\nSerial,123\n" + WIDE[["a"]].to_csv()), X[:, :1])
    assert names(source) == ["a"]


def test_whole_numbers_that_are_measurements_name_no_sensors():
    for times in TIMES, TIMES.floor("h"):
        for name in "humidity", "signal":
            check(pd.DataFrame({"time": times, "temp": X[:, 0], name: X[:, 1].astype(int)}), X[:, :2])


@pytest.mark.parametrize("cut", ["sensor", "sensor day", "time", "rows", "file names", "machine"])
def test_a_long_table_is_one_table_however_it_is_cut(tmp_path, cut):
    frame, expected = (MACHINES, X) if cut == "machine" else (LONG, X[:, ::2])
    if cut == "rows":
        for number, first in enumerate(range(0, 144, 50)):
            frame.sort_values("time")[first : first + 50].to_csv(tmp_path / f"{number}.csv", index=False)
    elif cut == "file names":
        for sensor, rows in frame.groupby("sensor"):
            rows[["time", "value"]].to_csv(tmp_path / f"{sensor}.csv", index=False)
    else:
        frame = frame.assign(day=frame.time.dt.hour // 6) if "day" in cut else frame
        if cut == "time":
            frame, expected = (
                frame.assign(time=frame.time.dt.strftime("%Y%m%dT%H%M"))[frame.time < TIMES[4]],
                expected[:4],
            )
        frame.to_parquet(tmp_path, partition_cols=cut.split(), index=False)
    source = check(tmp_path, expected)
    np.testing.assert_array_equal(source.found_coords["time"], TIMES[: len(expected)])
    assert list(source.found_coords) == ["time"]
    assert len(source.parts) == {"sensor day": 2, "time": 4}.get(cut, 1)
    known = {
        "known_parts": source.parts,
        "conventions": source.status.conventions,
        "known_features": names(source),
    }
    assert check(tmp_path, expected, **known).parts == source.parts


@pytest.mark.parametrize("seconds", [(0, 20), (-20, 20), "staggered"])
@pytest.mark.parametrize("frame", [LONG, LONG.rename(columns={"sensor": "room"}), MACHINES])
def test_sensors_that_report_at_their_own_moments_get_a_common_step(frame, seconds):
    turns = pd.factorize(frame.iloc[:, 1])[0] * 290
    late = turns if seconds == "staggered" else np.random.default_rng(0).uniform(*seconds, len(frame))
    source = check(
        frame.assign(time=frame.time + pd.to_timedelta(late, "s")), X if "rpm" in frame else X[:, ::2]
    )
    np.testing.assert_array_equal(source.found_coords["time"], TIMES)
    assert "common step of 0:15:00" in source.notes[1]


def test_sensors_of_different_rates_keep_every_reading():
    slow = LONG[(LONG.sensor == "a") | (LONG.time.dt.minute == 0)]
    expected = np.where((TIMES.minute == 0)[:, None] | [True, False, False], X[:, ::2], np.nan)
    assert len(check(slow, expected).notes) == 1
    check(slow.assign(time=slow.time + pd.to_timedelta(np.arange(len(slow)) % 7, "s")), expected)


@pytest.mark.parametrize("order", ["sensor", "utc", "time", "newest"])
@pytest.mark.parametrize("step", ["15min", "h"])
def test_the_hour_that_is_repeated_when_clocks_go_back_keeps_both_readings(order, step):
    utc = pd.date_range("2025-10-25 20:00", periods=48, freq=step, tz="UTC")
    local = utc.tz_convert("Europe/Berlin").tz_localize(None)
    frame = LONG.assign(time=np.tile(local, 3), utc=np.tile(np.arange(48), 3))
    frame = frame.sort_values("utc")[::-1] if order == "newest" else frame.sort_values(order, kind="stable")
    np.testing.assert_array_equal(check(frame.drop(columns="utc"), X[:, ::2]).found_coords["time"], local)


def test_exports_that_overlap_keep_the_repeated_hour_too(tmp_path):
    local = pd.date_range("2025-11-02", periods=48, freq="15min", tz="UTC").tz_convert("America/New_York")
    frame, row = LONG.assign(time=np.tile(local.tz_localize(None), 3)), np.tile(np.arange(48), 3)
    frame[row < 36].to_csv(tmp_path / "1.csv", index=False)
    frame[row > 8].to_csv(tmp_path / "2.csv", index=False)
    check(tmp_path, X[:, ::2])


def test_a_reading_that_is_sent_again_replaces_the_first():
    again = LONG[LONG.time == TIMES[8]].assign(value=0.5)
    source = check(
        pd.concat([LONG, again], ignore_index=True), np.where(np.c_[TIMES[8] == TIMES], 0.5, X[:, ::2])
    )
    assert "the later row counts" in source.notes[1]


def test_a_sensor_that_differs_only_in_a_column_that_was_constant_stays_apart():
    with open_source(first := LONG.assign(host="north")) as source:
        both = pd.concat([first, LONG.assign(host="south")], ignore_index=True)
        later = check(both, np.tile(X[:, ::2], 2), conventions=source.status.conventions)
    assert names(later) == ["a", "c", "e", "south a", "south c", "south e"]


@pytest.mark.parametrize("ending", [",", ",,", ", "])
@pytest.mark.parametrize("index", [TIMES, pd.RangeIndex(48, name="id")])
def test_separators_that_end_each_row_shift_nothing(tmp_path, ending, index):
    header, *rows = WIDE.set_axis(index).to_csv().splitlines()
    source = check(saved(tmp_path, "\n".join([header, *(row + ending for row in rows), ""])), X)
    assert names(source) == list("abcdef")


@pytest.mark.parametrize("name", ["x.dat", "x.csv"])
def test_campbell_s_toa5(tmp_path, name):
    head = '"TOA5","site","CR1000","1","Std.32","CPU:x.CR1","7","Table15"\n'
    head += '"TIMESTAMP","RECORD","a","b","c","d","e","f"\n'
    head += '"TS","RN","Deg C","rpm","Deg C","rpm","Deg C",""\n"","","Avg","Avg","Avg","Smp","Smp","Smp"\n'
    rows = (
        WIDE.assign(record=range(48))[["record", *"abcdef"]]
        .to_csv(header=False)
        .replace(str(X[3, 0]), '"NAN"')
    )
    saved(tmp_path, "Read me\n", "README.txt")
    for input in saved(tmp_path, head + rows, name), tmp_path:
        source = check(input, np.where(X[3, 0] == X, np.nan, X))
        assert (names(source), source.layout.coords["units"].values[0]) == (list("abcdef"), "Deg C")


def test_influxdb_s_exports(tmp_path):
    head = "#group,false,false,true,true,false,false,true,true\n"
    head += "#datatype,string,long,dateTime:RFC3339,dateTime:RFC3339,dateTime:RFC3339,double,string,string\n"
    head += "#default,_result,,,,,,,\n,result,table,_start,_stop,_time,_value,_field,_measurement\n"
    tables = [
        head
        + "".join(
            f",,{n},2025-01-01T00:00:00Z,2026-01-01T00:00:00Z,{t:%Y-%m-%dT%H:%M:%SZ},{v},{name},plant\n"
            for t, v in WIDE[name].items()
        )
        for n, name in enumerate(WIDE)
    ]
    version_1 = "name,tags,time,value\n" + "".join(
        f"cpu,host={name},{t.value},{v}\n" for name in WIDE for t, v in WIDE[name].items()
    )
    for text in "\n".join(tables), version_1:
        source = check(saved(tmp_path, text), X)
        np.testing.assert_array_equal(source.found_coords[source.layout.sample_dim], TIMES)
        assert not source.alerts


@pytest.mark.parametrize(("name", "place"), [("n", 0), ("Seq No", 6), ("RecNbr", 3)])
def test_a_record_counter_is_no_sensor(name, place):
    frame = WIDE.copy()
    frame.insert(place, name, np.arange(48) + 700)
    assert name in check(frame, X).found_coords


def test_fluxnet_s_mark_of_a_gap():
    frame = WIDE.assign(a=WIDE.a.mask(WIDE.a > 22, -9999)).rename_axis("TIMESTAMP_START")
    np.testing.assert_array_equal(np.isnan(values(frame)[:, 0]), WIDE.a > 22)


def test_var_chooses_columns(tmp_path):
    frame = WIDE.rename(columns={"b": "Temp, °C", "c": "id"}).assign(remark="fine")
    frame.to_csv(tmp_path / "x.csv")
    frame.to_parquet(tmp_path / "x.parquet")
    frame.to_excel(tmp_path / "x.xlsx", sheet_name="Data")
    for input in frame, *tmp_path.iterdir():
        source = check(input, X[:, :3], var=["a", "Temp, °C", "id"])
        assert list(source.found_coords) == ["time"] and source.status.roles["Left out"] == "d, e, f, remark"
        refused(input, "no column 'z'; choose with --var from .*a, Temp", var=["a", "z"])
    check(tmp_path / "x.xlsx", X[:, [0, 3]], var=["Data", "a", "d"])


def test_a_workbook_s_text_cell_puts_no_other_in_doubt(tmp_path):
    frame = WIDE.astype(object).assign(a=1.234)
    frame.iloc[5, 1], frame.iloc[6, 1] = "1,5", "1.000,5"
    frame.to_excel(tmp_path / "x.xlsx")
    expected = np.c_[np.full(48, 1.234), X[:, 1:]]
    expected[5:7, 1] = 1.5, 1000.5
    assert not check(tmp_path / "x.xlsx", expected).alerts
    frame.iloc[5:7, 1], expected[5:7, 1] = ["1,234", "7"], [np.nan, 7]
    frame.to_excel(tmp_path / "x.xlsx")
    assert "'1,234' in column b" in check(tmp_path / "x.xlsx", expected).alerts[0]


def test_a_long_table_with_spaces_in_its_dates_and_an_empty_column(tmp_path):
    text = LONG.assign(remark="").to_csv(index=False, date_format="%d %b %Y %H:%M")
    assert names(check(saved(tmp_path, text), X[:, ::2])) == ["a", "c", "e"]


def test_the_whole_file_decides_what_a_column_is(tmp_path):
    frame = pd.concat([WIDE] * 10, ignore_index=True).astype(object).assign(remark="")
    frame.iloc[:250, 0], frame.iloc[300, -1] = "Calibrating", "door open"
    source = check(
        saved(tmp_path, frame.to_csv(index=False)), frame.iloc[:, :6].apply(pd.to_numeric, errors="coerce")
    )
    assert source.found_coords["remark"][300] == "door open"


def test_one_long_remark_costs_what_it_weighs(tmp_path):
    path = saved(tmp_path, "remark,a,b\n" + "x" * 5000 + ",1,2\n" + "ok,3,4\n" * 5000)
    with open_source(path) as source:
        tracemalloc.start()
        remarks, peak = coords(source)["remark"], tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert len(remarks[0]) == 5000 and peak < 5e6
