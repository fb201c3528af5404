"""`factorize --tensor` is a job like any other, whose store and report also have the factors."""

from contextlib import suppress

import numpy as np
import pytest
import xarray as xr
from planted import plant_tensor, relative_error
from stores import KillAfter, Killed, assert_same_arrays, load, rebuilt

from ormf import OrmfError
from ormf.flows.cli import main
from ormf.pipeline import apply, events, factorize, verify
from ormf.pipeline.report.factors import draw_factors
from ormf.pipeline.results.stored import Stored

EARLY, LATE = plant_tensor((1500, 9, 7), 2, outliers=0.03, gaps=0.05), plant_tensor((1500, 9, 7), 1, seed=1)
EXTRA = LATE.clean * (np.arange(1500) >= 1200)[:, None, None]
COORDS = {"depth/m": np.arange(9) * 5.0, "site": list("abcde$g")}
FIELD, CLEAN = xr.DataArray(EARLY.data + EXTRA, COORDS, ["time", *COORDS]), EARLY.clean + EXTRA


def assert_factors_give_the_atoms(result):
    xr.testing.assert_allclose(result.factor_depth_m * result.factor_site, result.dictionary, atol=1e-6)
    history = result.factor_depth_m_history * result.factor_site_history
    xr.testing.assert_allclose(history, result.dictionary_history, atol=1e-6)


def test_an_append_adds_a_term_and_the_model_serves_other_data(tmp_path):
    model, other = tmp_path / "model.zarr", tmp_path / "other.zarr"
    assert [factorize(FIELD[:stop], model, tensor=True).figures["rank"] for stop in (1200, 1500)] == [2, 3]
    apply(model, FIELD[1100:], other)
    verify(model)
    for result, clean in (load(model), CLEAN), (load(other), CLEAN[1100:]):
        assert relative_error(rebuilt(result), clean) < 0.01
        assert_factors_give_the_atoms(result)
    with pytest.raises(OrmfError, match="made with tensor=True"):
        factorize(FIELD, model)


def test_it_resumes_to_the_bit(tmp_path, commit_often, monkeypatch):
    monkeypatch.setattr("ormf.learner.sizes.MINIBATCH_ENTRIES", 2**14)
    factorize(FIELD, tmp_path / "whole.zarr", tensor=True)
    for stops in range(30):  # noqa: B007
        with suppress(Killed), events.listening(KillAfter(2)):
            factorize(FIELD, tmp_path / "out.zarr", tensor=True)
            break
    assert stops > 2
    assert_same_arrays(tmp_path / "out.zarr", tmp_path / "whole.zarr")


def test_the_report_draws_each_factor(tmp_path):
    output = tmp_path / "out.zarr"
    factorize(FIELD[:50], output, tensor=True)
    result, panels = load(output), draw_factors(Stored.at(output), np.array([0.1, 0.9])).axes
    for panel, factor in zip(panels, (result.factor_depth_m, result.factor_site), strict=True):
        np.testing.assert_array_equal([line.get_ydata() for line in panel.lines], factor[::-1])
    np.testing.assert_array_equal(panels[0].lines[0].get_xdata(), COORDS["depth/m"])
    assert main(["report", str(output), str(tmp_path / "page.html")]) == 0
    assert "The factors" in (tmp_path / "page.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("shape", "options", "words"),
    [
        ((20, 6), {}, "two or more"),
        ((20, 1, 6), {}, "two or more"),
        ((20, 3, 6), {"sparsity": 1}, "sparsity"),
    ],
)
def test_what_is_no_tensor_is_refused_in_one_line(tmp_path, shape, options, words):
    with pytest.raises(OrmfError, match=f"^[^\n]*{words}[^\n]*$"):
        factorize(np.ones(shape), tmp_path / "out.zarr", tensor=True, **options)
    assert not (tmp_path / "out.zarr").exists()
