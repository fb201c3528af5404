import json
import subprocess
import sys

import pytest
import xarray as xr
from report.report_data import HOSTILE

from ormf.errors import OrmfError
from ormf.pipeline import open_result


def test_a_result_is_still_a_dataset(field, tmp_path):
    result = open_result(field[1])
    assert isinstance(result, xr.Dataset) and result["low_rank"].chunks
    part = xr.concat([result[["codes"]].isel(time=[0]), result[["codes"]].isel(time=[5])], "time")
    xr.testing.assert_equal(part["codes"], result["codes"][[0, 5]])
    assert "Explained" in result._repr_html_() and "Explained" not in part._repr_html_()
    with pytest.raises(OrmfError, match="whole result"):
        part.plot_scores()


def test_the_summary_keeps_labels_as_text(table):
    page = open_result(table[1])._repr_html_()
    assert "Chosen from the data" in page and HOSTILE[0] not in page and HOSTILE[3] not in page


@pytest.mark.parametrize("name", ["atoms", "sample", "scores", "codes", "learning", "drift", "rank"])
def test_each_plot_shows_itself(table, name):
    assert getattr(open_result(table[1]), f"plot_{name}")()._repr_png_().startswith(b"\x89PNG")


def test_events_are_a_data_frame(clip):
    assert open_result(clip[2]).events()[["first_frame", "last_frame"]].values.tolist() == [[20, 39]]


def test_a_result_goes_to_netcdf_whole(field, table, clip, tmp_path):
    for path in field[1], table[1], clip[2]:
        result = open_result(path)
        result.to_netcdf(tmp_path / "out.nc")
        with xr.open_dataset(tmp_path / "out.nc") as written:
            xr.testing.assert_equal(written, xr.Dataset(result.data_vars, result.coords))
            assert json.loads(written.attrs["settings"]) == result.attrs["settings"]


def test_options_import_nothing_heavy():
    code = "import sys, ormf.pipeline.exports.options, ormf.pipeline.report.options; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "matplotlib", "av"} & set(modules.split())
