"""`apply` with a table of the user's own atoms."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from planted import plant, relative_error
from planted_counts import plant_counts

from ormf import OrmfError
from ormf.flows.cli import main
from ormf.pipeline import apply, export, factorize, open_result

RNG = np.random.default_rng(0)
BANDS = [f"band{number}" for number in range(40)]
SPECTRA = pd.DataFrame(7 * RNG.random((3, 40)), pd.Index(["salt", "sand", "clay"], name="material"), BANDS)
AMOUNTS = RNG.random((300, 3)) * (RNG.random((300, 3)) < 0.7)
MIXTURES = pd.DataFrame(AMOUNTS @ SPECTRA.to_numpy() + RNG.normal(0, 0.02, (300, 40)), columns=BANDS)


@pytest.mark.parametrize("in_columns", [False, True])
def test_spectra_are_matched_by_name_and_keep_their_scale(tmp_path, in_columns):
    table, data = SPECTRA[BANDS[::-1]].drop(columns="band7").assign(other=1.0), MIXTURES.copy()
    (table.T.rename_axis("band") if in_columns else table).to_csv(tmp_path / "atoms.csv")
    data.loc[5, "band3"] += 9
    outcome = apply(tmp_path / "atoms.csv", data, tmp_path / "out")
    result = open_result(tmp_path / "out")
    np.testing.assert_allclose(result.codes, AMOUNTS, atol=0.01)
    assert result.codes.min() >= 0
    assert result.outliers.values[5, 3] == pytest.approx(9, abs=0.1)
    assert "salt, sand, clay" in outcome.notes[0] and outcome.notes[1].startswith("1 feature")


def test_a_later_run_keeps_the_noise_and_finds_an_atom_that_the_first_samples_lacked(tmp_path):
    order = np.argsort(AMOUNTS[:, 2] > 0, kind="stable")
    data, path = MIXTURES.to_numpy()[order], tmp_path / "atoms.csv"
    pd.DataFrame(SPECTRA.to_numpy().T, pd.Index(400 + 2.5 * np.arange(40), name="nm")).to_csv(path)
    apply(path, data[:60], tmp_path / "out")
    assert apply(path, data, tmp_path / "out").figures["new_samples"] == 240
    result = open_result(tmp_path / "out")
    assert result.sizes["version"] == 1
    np.testing.assert_allclose(result.codes, AMOUNTS[order], atol=0.015)


@pytest.mark.parametrize(("count", "form"), [(3, np.asarray), (200, scipy.sparse.csr_array)])
def test_signatures_give_each_sample_its_counts(tmp_path, count, form):
    truth = plant_counts(count, 96, 5, depth=5000, evenness=0.5)
    apply(truth.atoms.T, form(truth.data), tmp_path / "out")
    result = open_result(tmp_path / "out")
    assert result.attrs["details"]["noise"] == "poisson"
    assert relative_error(result.codes, truth.codes) < 0.04


@pytest.mark.parametrize("kind", ["field", "counts"])
def test_an_exported_dictionary_goes_back_in(tmp_path, kind):
    data = plant_counts(300, 48, 3).data if kind == "counts" else plant(300, 48, 3).data + 280
    if kind == "field":
        data[:, 5] = np.nan
        data = xr.DataArray(data.reshape(300, 6, 8), {"lat": np.arange(6) / 2}, ["day", "lat", "lon"])
    factorize(data, tmp_path / "first")
    export(tmp_path / "first", tmp_path / "dictionary.csv")
    apply(tmp_path / "dictionary.csv", data, tmp_path / "second")
    first, second = (open_result(tmp_path / name) for name in ("first", "second"))
    np.testing.assert_allclose(second.dictionary, first.dictionary, atol=1e-6)
    np.testing.assert_allclose(
        second.low_rank, first.low_rank, atol=0.02 * float(first.low_rank.std()), rtol=0.02
    )


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (SPECTRA.rename(columns=str.upper), "name them alike"),
        (SPECTRA.to_numpy()[:, :30], "a row or a column for each feature"),
        (SPECTRA * 0, "no values where the atoms"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(tmp_path, table, cause):
    with pytest.raises(OrmfError, match=cause):
        apply(table, MIXTURES, tmp_path / "out")


def test_the_command_takes_a_table(tmp_path):
    SPECTRA.to_csv(tmp_path / "atoms.csv")
    MIXTURES.to_parquet(tmp_path / "data.parquet")
    assert not main(["apply", *(str(tmp_path / name) for name in ("atoms.csv", "data.parquet", "out"))])
    np.testing.assert_allclose(open_result(tmp_path / "out").codes, AMOUNTS, atol=0.01)
