import google_crc32c
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from planted import relative_error
from planted_counts import plant_counts
from stores import KillAfter, Killed, assert_same_arrays, load, rebuilt

from ormf import OrmfError
from ormf.learner import sizes
from ormf.pipeline import apply, events, export, factorize, open_result, verify, write_report
from ormf.pipeline.engine import loop
from ormf.pipeline.sources import open_source
from ormf.pipeline.sources.arrays import ArraySource
from ormf.pipeline.sources.matching import Columns
from ormf.pipeline.store import checksums

TRUTH = plant_counts(1500, 300, 3, bursts=0.001)
COUNTS = scipy.sparse.csr_array(TRUTH.data)


def saved(path, matrix):
    scipy.sparse.save_npz(path, matrix)
    return path


def noise_of(outcome):
    return outcome.facts.get("Noise", "Gaussian").split(",")[0]


@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
def test_a_sparse_file_is_never_made_dense(tmp_path, monkeypatch, form):
    source, output, read = (
        saved(tmp_path / "in.npz", COUNTS.asformat(form)),
        tmp_path / "out.zarr",
        ArraySource.read,
    )

    def read_one(self, start, stop, *features):
        assert stop - start <= 1
        return read(self, start, stop, *features)

    monkeypatch.setattr(ArraySource, "read", read_one)
    assert noise_of(factorize(source, output)) == "Poisson"
    assert "outliers" not in load(output)
    result = open_result(output)
    assert relative_error(result.low_rank, TRUTH.clean) < 0.2
    np.testing.assert_array_equal(result.outliers != 0, TRUTH.is_outlier)
    whole = (result.low_rank + result.outliers).values
    np.testing.assert_allclose(whole[TRUTH.is_outlier], TRUTH.data[TRUTH.is_outlier], rtol=1e-4)
    verify(output)


def test_listed_outliers_are_reported_and_exported(tmp_path):
    output = tmp_path / "out.zarr"
    factorize(saved(tmp_path / "in.npz", COUNTS), output)
    write_report(output, tmp_path / "report.html")
    export(output, tmp_path / "outliers.csv")
    table = pd.read_csv(tmp_path / "outliers.csv")
    assert len(table) == TRUTH.is_outlier.sum()
    np.testing.assert_allclose(table["value"], TRUTH.data[table.iloc[:, 0], table.iloc[:, 1]], rtol=1e-4)
    export(output, tmp_path / "cleaned.csv")
    cleaned = pd.read_csv(tmp_path / "cleaned.csv").filter(regex=r"\d$")
    assert cleaned.shape == TRUTH.data.shape
    assert relative_error(cleaned.values.sum(), TRUTH.clean.sum()) < 0.02


def test_a_store_keeps_its_noise_model_and_finds_a_corrected_count(tmp_path):
    source, output = saved(tmp_path / "in.npz", COUNTS[:900]), tmp_path / "out.zarr"
    factorize(source, output, noise="poisson")
    changed = TRUTH.data.copy()
    changed[7, 11] += 500
    saved(source, scipy.sparse.csr_array(changed))
    with pytest.raises(OrmfError, match="has poisson noise, not gaussian"):
        factorize(source, output, noise="gaussian")
    assert noise_of(factorize(source, output)) == "Poisson"
    result = open_result(output)
    assert result.outliers[7, 11] == pytest.approx(500, abs=10)
    assert relative_error(result.low_rank, TRUTH.clean) < 0.2
    factorize(source, output, reencode=True)
    np.testing.assert_array_equal(open_result(output).outliers[8:] != 0, TRUTH.is_outlier[8:])
    verify(output)


def test_a_gaussian_store_stays_gaussian_and_its_model_applies_to_sparse_input(tmp_path):
    source, output = saved(tmp_path / "in.npz", COUNTS[:300, :60]), tmp_path / "out.zarr"
    factorize(source, output, noise="gaussian", rank=3)
    saved(source, COUNTS[:400, :60])
    assert noise_of(factorize(source, output, rank=3)) == "Gaussian"
    apply(output, source, tmp_path / "applied.zarr")
    factorize(source, output, rank=3, reencode=True)
    for name in ("codes", "outliers"):
        np.testing.assert_allclose(
            open_result(tmp_path / "applied.zarr")[name], load(output)[name], atol=1e-3
        )


def test_dense_counts_are_recognised(tmp_path):
    np.save(tmp_path / "in.npy", TRUTH.data.astype(np.uint16).reshape(30, 50, 300))
    outcome = factorize(tmp_path / "in.npy", tmp_path / "out.zarr", sample_dim=("0", "1"))
    assert noise_of(outcome) == "Poisson"
    assert (
        relative_error(open_result(tmp_path / "out.zarr").low_rank.values.reshape(1500, 300), TRUTH.clean)
        < 0.2
    )
    verify(tmp_path / "out.zarr")


def test_a_folder_in_many_minibatches_resumes_to_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(sizes, "SPARSE_VALUES", 6000)
    monkeypatch.setattr(loop, "COMMIT_SECONDS", 0)
    (folder := tmp_path / "days").mkdir()
    for day in range(3):
        saved(folder / f"{day}.npz", COUNTS[500 * day : 500 * (day + 1)])
    factorize(folder, tmp_path / "whole.zarr")
    for stretches in (2, 5):
        with pytest.raises(Killed), events.listening(KillAfter(stretches)):
            factorize(folder, tmp_path / "out.zarr")
    factorize(folder, tmp_path / "out.zarr")
    assert_same_arrays(tmp_path / "whole.zarr", tmp_path / "out.zarr")
    assert relative_error(rebuilt(load(tmp_path / "out.zarr")), TRUTH.clean) < 0.2


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32, np.float64])
@pytest.mark.parametrize("width", [20, 601])
def test_sparse_rows_have_the_checksums_of_dense_ones(dtype, width):
    rng = np.random.default_rng(0)
    rows = (rng.uniform(1, 250, (40, width)) * (rng.random((40, width)) < rng.random((40, 1)) ** 6)).astype(
        dtype
    )
    np.testing.assert_array_equal(checksums.of_rows(scipy.sparse.csr_array(rows)), checksums.of_rows(rows))


def test_named_features_are_matched_in_a_sparse_read():
    table = pd.DataFrame(TRUTH.data[:50, :4], columns=list("abcd"))
    with open_source(table) as source:
        columns = Columns(list("dxba"))
        columns.add(source.layout)
        matched = columns.matched(source)
        np.testing.assert_array_equal(matched.read_sparse(3, 40).toarray(), matched.read(3, 40))


@pytest.mark.parametrize("shape", [(1, 513), (4, 1000), (5, 1027)])
def test_long_rows_have_their_crc32c(shape):
    rows = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    assert checksums.of_rows(rows).tolist() == [google_crc32c.value(row.tobytes()) for row in rows]
