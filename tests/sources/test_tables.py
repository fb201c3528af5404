import csv
import gzip
import json
import re
from dataclasses import astuple

import numpy as np
import pandas as pd
import pytest
from sources.source_checks import check, refused

from ormf import OrmfError
from ormf.pipeline.sources import Part, open_source

X = np.round(np.random.default_rng(4).normal(size=(30, 3)) * 900, 2)
X[4, 1] = X[0, 2] = np.nan
TIMES = pd.date_range("2024-01-05", periods=30, freq="D")
FRAME = pd.DataFrame(X, pd.Index(TIMES, name="time"), ["a", "b °C", "c"])
CLEAN = FRAME.to_csv(lineterminator="\n")
HEADER, BODY = CLEAN.split("\n", 1)


def saved(folder, text, name="x.csv"):
    (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder / name


VARIANTS = {
    "clean": CLEAN,
    "semicolons": FRAME.to_csv(sep=";"),
    "decimal commas": FRAME.to_csv(sep=";", decimal=",", date_format="%d.%m.%Y"),
    "quoted decimal commas": FRAME.to_csv(decimal=","),
    "tabs": FRAME.to_csv(sep="\t", na_rep="NA"),
    "spaces": FRAME.to_csv(sep=" ", na_rep="nan").replace("1 ", "1   "),
    "thousands": FRAME.to_csv(float_format="{:,.2f}".format, date_format="%m/%d/%Y"),
    "continental thousands": FRAME.to_csv(
        sep=";", float_format=lambda x: f"{x:_.2f}".replace(".", ",").replace("_", ".")
    ),
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "title": "Station 12, north field\nExported,2024\n\n" + CLEAN,
    "padded title": "Readings,,,\n,,,\n" + CLEAN,
    "units": f"{HEADER}\n,m,K,s\n{BODY}",
    "comments": f"# made by a logger\n{HEADER}\n{BODY}# end\n",
    "a comment as wide": "# one, two, three, four\n" + CLEAN,
    "commented header": "#" + CLEAN + "#end\n",
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "margins": "".join(f",{line},\n" for line in CLEAN.splitlines()),
    "padding": CLEAN.replace(",", " , "),
    "repeated header": CLEAN.replace("2024-01-20", f"{HEADER}\n2024-01-20"),
    "footer": CLEAN + "Total,1,2,3\n\nSource: the logger\n",
    "brackets": FRAME.to_csv(float_format=lambda x: f"({-x})" if x < 0 else str(x)),
    "no last newline": CLEAN.rstrip("\n"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "UTF-16": FRAME.to_csv(sep="\t", lineterminator="\r\n").encode("utf-16"),
    "all in quotes": FRAME.to_csv(quoting=csv.QUOTE_ALL),
    "quoted labels": FRAME.to_csv(quoting=csv.QUOTE_NONNUMERIC).replace('""', "NA"),
    "percent": FRAME.to_csv(float_format="{}%".format),
    "time zone": FRAME.tz_localize("UTC").tz_convert("Asia/Tokyo").to_csv(),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("block_cells", [4, 1000])
def test_a_csv_as_people_save_it(tmp_path, monkeypatch, variant, block_cells):
    monkeypatch.setattr("ormf.pipeline.sources.text.table.BLOCK_CELLS", block_cells)
    source = check(saved(tmp_path, VARIANTS[variant]), X)
    assert source.layout.samples == {"time": 30}
    assert source.layout.coords["feature"].values.tolist() == ["a", "b °C", "c"]
    np.testing.assert_array_equal(source.found_coords["time"], TIMES)


def test_the_ways_that_programs_write_a_bare_matrix(tmp_path):
    path = tmp_path / "x.csv"
    for write in (
        lambda: np.savetxt(path, X),
        lambda: np.savetxt(path, X, delimiter=",", header="a,b,c"),
        lambda: np.savetxt(path, X, header="a b c"),
        lambda: np.savetxt(path, X, header="Two words", comments=""),
        lambda: pd.DataFrame(X).to_csv(path),
        lambda: pd.DataFrame(X).to_csv(path, index=False),
        lambda: pd.DataFrame(X).to_csv(path, index=False, header=False),
        lambda: pd.DataFrame(X).to_csv(path, index=False, header=False, sep=";", decimal=","),
        lambda: pd.DataFrame(X, columns=list("abc")).to_csv(path, index_label=False),
        lambda: pd.DataFrame(X, TIMES, [400, 410, 420]).to_csv(path),
        lambda: pd.DataFrame(X, TIMES).to_csv(path, header=False),
        lambda: pd.DataFrame(X, [f"Site {n}" for n in range(30)], [*"abc"]).to_csv(
            path, sep="\t", na_rep="NA"
        ),
        lambda: pd.DataFrame(X, [f"s{n}" for n in range(30)], [400, 410, 420]).to_csv(path),
        lambda: pd.DataFrame(X, [f"s{n}" for n in range(30)], [400, 410, 420]).to_csv(
            path, index_label="site"
        ),
    ):
        write()
        check(path, X)
        check(path, X.T, sample_dims=["1"])


def test_wavelengths_as_column_names(tmp_path):
    pd.DataFrame(X.T, columns=np.arange(30) * 2.5 + 400).to_csv(tmp_path / "x.csv", index=False)
    assert check(tmp_path / "x.csv", X.T).layout.coords["feature"].values[1] == "402.5"


def test_labels_are_coordinates_wherever_they_stand(tmp_path):
    text = 'sample_id,x,site,y,Time (s)\n007,1,"two\nlines",2,0\n008,3,"a,b",4,1\n#9,5,c,6,2\n'
    source = check(saved(tmp_path, text), [[1, 2], [3, 4], [5, 6]])
    assert source.layout.sample_dim == "Time (s)"
    found = {name: labels.tolist() for name, labels in source.found_coords.items()}
    assert found == {
        "sample_id": ["007", "008", "#9"],
        "site": ["two\nlines", "a,b", "c"],
        "Time (s)": [0, 1, 2],
    }


def test_names_are_never_taken_for_patterns(tmp_path):
    names = ["\\\\plant\\Energy (kWh) [1]+", "b °C"]
    source = check(saved(tmp_path, f"{','.join(names)}\n1,2\n" * 2 + "3,4\n"), [[1, 2], [1, 2], [3, 4]])
    assert source.layout.coords["feature"].values.tolist() == names


def test_a_capital_t_is_a_temperature(tmp_path):
    check(saved(tmp_path, "T,p\n1,2\n3,4\n"), [[1, 2], [3, 4]])
    check(saved(tmp_path, "t,p,q\n1,2,3\n3,4,5\n"), [[2, 3], [4, 5]])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n9,9,9\n", "Line 3 .* 2 cells"),
        ("a,b,c\n1,2\n4,5,6\n6,7,8\n9,9,9\n", "Line 2 .* 2 cells"),
        ("a,b\n1,2\n3,4,5\n6,7\n8,9\n", "Line 3 .* 3 cells"),
        ("a,b,c\n1,2,$5\n3,4,$7\n", r"Column c .* '\$5'"),
        ("a;b\n1.234;2\n5.678;3\n", "'1.234' may have a decimal point"),
        ("a;b\n1,5;2\n2,5;3\n3.5;4\n", "Line 4 .* '3.5' in column a"),
        ('a,b,c\n1,2,x\n3,4,"y\n5,6,z\n7,8,z\n', "Line 3 .* never closed"),
        pytest.param(
            "a,b\n" + "1,2\n" * 300 + '3,"4\n' + "5,6\n" * 40_000, "Line 302 .* never closed", id="far"
        ),
        ("a,b\n1,2\nTotal,2\n3,4\n5,6\n", "Line 3 .* not a row"),
        ("a\tb\n1,234\t2\n5,678\t3\n", "'1,234' may have a decimal comma"),
        ("day,a,b\n01/02/2024,1,2\n01/03/2024,3,4\n", "day or its month first"),
        ("a,b\nx,y\n", "no rows of numbers"),
        (CLEAN.encode("utf-16-le"), "not text"),
    ],
)
def test_a_csv_that_is_wrong_or_ambiguous_names_the_cause(tmp_path, text, cause):
    refused(saved(tmp_path, text), cause)


@pytest.mark.parametrize("text", [CLEAN, FRAME.assign(date=TIMES).to_csv(index=False, lineterminator="\n")])
def test_a_last_line_that_is_cut_short_is_never_taken_for_certain(tmp_path, text):
    for end in range(text.rindex("\n", 0, -1) + 2, len(text)):
        with open_source(saved(tmp_path, text[:end])) as source:
            assert source.layout.n_samples - source.unsettled == 29
            assert source.unsettled or "cut short" in source.notes[0]


def test_rows_that_arrive_during_a_run_are_left_alone(tmp_path):
    path = saved(tmp_path, "a,b\n1,2\n3,4")
    with open_source(path) as source:
        path.write_text("a,b\n1,2\n3,45\n6,7\n")
        assert source.read(0, 2).tolist() == [[1, 2], [3, 4]]


def test_a_folder_of_tables(tmp_path):
    FRAME[:10].to_csv(tmp_path / "1.csv")
    FRAME[10:].to_csv(tmp_path / "2.csv", sep=";")
    np.testing.assert_array_equal(check(tmp_path, X).found_coords["time"], TIMES)
    FRAME.iloc[:, ::-1].to_csv(tmp_path / "3.csv")
    check(tmp_path, np.vstack([X[:10], X, X[10:]]))
    FRAME.add_prefix("other ").to_csv(tmp_path / "3.csv")
    refused(tmp_path, "3.csv cannot be joined")


@pytest.mark.parametrize(
    "frame", [FRAME, FRAME.reset_index(), FRAME.convert_dtypes(), FRAME.tz_localize("UTC")]
)
def test_data_frames_and_parquet(tmp_path, frame):
    frame = frame.assign(site=pd.Categorical(["north", "south"] * 15))
    frame.to_parquet(tmp_path / "x.parquet", row_group_size=7)
    for input in frame, tmp_path / "x.parquet":
        source = check(input, X)
        assert source.layout.samples == {"time": 30}
        assert source.layout.coords["feature"].values.tolist() == ["a", "b °C", "c"]
        np.testing.assert_array_equal(source.found_coords["time"], TIMES)
        assert source.found_coords["site"].tolist() == ["north", "south"] * 15


def test_integers_with_gaps_and_no_labels(tmp_path):
    frame = pd.DataFrame({"a": pd.array([1, None, 3]), "b": [True, False, None], "c": [4, 5, 6]})
    frame.to_parquet(tmp_path / "x.parquet")
    for input in frame, tmp_path / "x.parquet":
        assert not check(input, [[1, 1, 4], [np.nan, 0, 5], [3, np.nan, 6]]).found_coords
    refused(pd.DataFrame({"a": ["x"]}), "no column of numbers")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\n1,2\n3,oops\n5,6\n", "Line 3 .* 'oops' in column b"),
        ("a,b\n1,oops\n3,4\n5,6\n", "Line 2 .* 'oops' in column b"),
        ("a,b,c\noops,2,3\n3,4,5\n5,6,7\n", "Line 2 .* 'oops' in column a"),
        ("1,2,3\n#DIV/0!,4,5\n5,6,7\n", "Line 2 .* '#DIV/0!' in column 1"),
        ("oops,2,3\n3,4,5\n5,6,7\n", "Line 1 .* 'oops' in column 1"),
        ("a,b,c\n1,Bad Input,3\n3,Bad Input,5\n", "Line 2 .* 'Bad Input' in column b. It and 1 more"),
        ("a,b\n" + "1,Unplugged\n" * 9 + "3,4\n5,6\n", "Line 2 .* 'Unplugged' in column b"),
    ],
)
def test_a_cell_that_is_no_number_is_a_gap_and_is_named(tmp_path, text, cause):
    rows = [line.split(",") for line in text.splitlines() if not line.startswith("a")]
    source = check(
        saved(tmp_path, text), [[float(c) if c.isdigit() else np.nan for c in row] for row in rows]
    )
    assert re.search(cause, source.alerts[0])


@pytest.mark.parametrize("rows_above", [1, 300])
@pytest.mark.parametrize("other", ["2", "2,5"])
def test_points_between_thousands_in_a_semicolon_table(tmp_path, rows_above, other):
    text = "a;b\n" + "900;1\n" * rows_above + f"1.000;{other}\n1.100;3\n"
    check(
        saved(tmp_path, text), [[900, 1]] * rows_above + [[1000, float(other.replace(",", "."))], [1100, 3]]
    )


@pytest.mark.parametrize(("name", "step"), [("date", "D"), ("time", "h")])
def test_a_spreadsheet_s_day_numbers_are_dates(tmp_path, name, step):
    times = pd.date_range("2024-01-05", periods=30, freq=step)
    FRAME.set_axis((times - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)).to_csv(
        tmp_path / "x.csv", index_label=name
    )
    np.testing.assert_array_equal(check(tmp_path / "x.csv", X).found_coords[name], times)
    FRAME.set_axis(np.arange(30) / 4 + 45000).to_csv(tmp_path / "x.csv", index_label="time")
    assert check(tmp_path / "x.csv", X).found_coords["time"][1] == 45000.25


def test_compressed_tables_and_workbooks(tmp_path):
    saved(tmp_path, gzip.compress(CLEAN.encode()), "x.CSV.gz")
    FRAME.to_csv(tmp_path / "x.csv.zip")
    FRAME.to_csv(tmp_path / "x.tsv.bz2", sep="\t")
    with pd.ExcelWriter(tmp_path / "x.xlsx") as book:
        pd.DataFrame({"About": ["Readings of 2024"]}).to_excel(book, sheet_name="Notes")
        FRAME.to_excel(book, sheet_name="Data", startrow=2, startcol=1)
    for file in tmp_path.iterdir():
        source = check(file, X)
        assert source.layout.coords["feature"].values.tolist() == ["a", "b °C", "c"]
        np.testing.assert_array_equal(source.found_coords["time"], TIMES)
    with pd.ExcelWriter(tmp_path / "x.xlsx", mode="a") as book:
        (-FRAME).to_excel(book, sheet_name="Other")
    refused(tmp_path / "x.xlsx", "choose with --var from Data .*, Other")
    check(tmp_path / "x.xlsx", -X, var="Other")
    refused(saved(tmp_path, gzip.compress(CLEAN.encode())[:-30], "cut.csv.gz"), "Cannot read")


@pytest.mark.parametrize("order", [["time"], ["key"], ["value"]])
@pytest.mark.parametrize(
    ("key", "sensors"), [("tag", ["a", "b", "c"]), ("sensor", [2, 10, 11]), ("k", [1, 2, 3])]
)
def test_a_long_table_equals_the_wide_one(tmp_path, monkeypatch, order, key, sensors):
    monkeypatch.setattr("ormf.pipeline.sources.tables.keys.ROWS_AT_ONCE", 25)
    long = (
        FRAME.set_axis(sensors, axis=1).reset_index().melt("time", var_name="key").dropna().sort_values(order)
    )
    long = long.rename(columns={"key": key}).infer_objects().assign(unit="K")
    long.to_csv(tmp_path / "x.csv")
    long.to_parquet(tmp_path / "x.parquet")
    for input in long, *tmp_path.iterdir():
        source = check(input, X)
        assert source.layout.coords["feature"].values.tolist() == list(map(str, sensors))
        np.testing.assert_array_equal(source.found_coords["time"], TIMES)


def test_a_folder_of_long_tables_is_noted_once_with_sensors_that_look_alike(tmp_path):
    for number, rows in enumerate((FRAME[:10], FRAME[10:])):
        long = rows.set_axis(["Flow", "flow", "p"], axis=1).reset_index().melt("time", var_name="sensor")
        long.to_csv(tmp_path / f"{number}.csv", index=False)
    is_long, are_alike = check(tmp_path, X).notes
    assert "long table" in is_long and "'Flow' and 'flow' are two sensors" in are_alike


def test_tables_that_only_look_long():
    counts = np.random.default_rng(0).integers(0, 500, 30)
    for times in TIMES, TIMES[:10].repeat(3):
        check(pd.DataFrame({"time": times, "visits": counts, "load": X[:, 0]}), np.c_[counts, X[:, 0]])


def test_an_unchanged_table_is_not_parsed_again(tmp_path, monkeypatch):
    from ormf.pipeline.sources.text import table

    monkeypatch.setattr(table, "BLOCK_CELLS", 2)
    kept = json.dumps([astuple(part) for part in check(saved(tmp_path, CLEAN), X).parts])
    monkeypatch.delattr(table.TextTable, "_scan")
    source = check(tmp_path / "x.csv", X, known_parts=[Part(*each) for each in json.loads(kept)])
    np.testing.assert_array_equal(source.found_coords["time"], TIMES)


def test_a_table_of_thousands_of_columns(tmp_path):
    wide = np.tile(X[:5], 8000)
    pd.DataFrame(wide, [f"a, {n}" for n in range(5)]).add_prefix("gene").to_csv(
        tmp_path / "x.csv", quoting=csv.QUOTE_NONNUMERIC
    )
    assert check(tmp_path / "x.csv", wide).found_coords["sample"][4] == "a, 4"


def test_the_files_of_a_folder_are_parsed_once(tmp_path, monkeypatch):
    for name in "abc":
        (tmp_path / f"{name}.csv").write_text(CLEAN)
    with open_source(tmp_path) as source:
        monkeypatch.delattr("ormf.pipeline.sources.text.parsing.Parser.parse")
        np.testing.assert_array_equal(source.read(0, 3 * len(X)), np.tile(X, (3, 1)))


def test_blocks_that_the_temporary_folder_has_no_room_for_are_parsed_again(tmp_path, monkeypatch):
    monkeypatch.setattr("ormf.pipeline.sources.text.table.BLOCK_CELLS", 20)
    monkeypatch.setattr("ormf.pipeline.sources.text.spill._MOST_BYTES", 1000)
    np.testing.assert_array_equal(check(saved(tmp_path, VARIANTS["footer"]), X).found_coords["time"], TIMES)
    monkeypatch.setattr("ormf.pipeline.sources.text.table.BLOCK_CELLS", 2000)
    long = CLEAN + BODY * 400  # more than Python's read buffer holds
    with open_source(saved(tmp_path, long)) as source, pytest.raises(OrmfError, match="shorter"):
        saved(tmp_path, CLEAN)
        source.read(0, source.layout.n_samples)
