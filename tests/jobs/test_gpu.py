"""The programs that a GPU runs, against the fused kernels. Where there is no GPU, JAX runs them on the CPU."""

import numpy as np
import pandas as pd
import pytest
from planted import plant, relative_error
from planted_counts import plant_counts

from ormf import OrmfError
from ormf.pipeline import factorize, open_result

jax = pytest.importorskip("jax")
from ormf.kernels import traced  # noqa: E402
from ormf.learner import gpu  # noqa: E402

pytestmark = pytest.mark.xdist_group("jax")  # so that one process compiles


@pytest.fixture
def tiles(monkeypatch):
    """The numbers of samples in the tiles that reach the device."""
    counts, code = [], traced.code
    monkeypatch.setattr(gpu, "PLATFORM", jax.default_backend().replace("gpu", "cuda"))
    monkeypatch.setattr(gpu, "LEAST_ENTRIES", 140 * 200)
    monkeypatch.setattr(gpu, "TILE_ENTRIES", 2**17)
    monkeypatch.setattr(traced, "code", lambda *given: counts.append(given[2]) or code(*given))
    monkeypatch.setattr(traced, "_SOME_ROWS", 64)
    monkeypatch.setattr("ormf.learner.stream.pilot_rows", lambda _, count, *rest: np.arange(min(count, 600)))
    yield counts
    gpu.device.cache_clear()


def sensors():
    data = plant(n=1900, d=200, rank=3, outliers=0.03, gaps=0.1).data
    data[::14, :125], data[1000], data[:, 7] = np.nan, np.nan, np.nan
    data[1200] *= 40
    return data


def in_time(data):
    """Sorted by their means, so that neighbouring rows are alike."""
    times = pd.date_range("2025", periods=len(data), freq="h", name="time")
    return pd.DataFrame(data[np.argsort(np.ma.masked_invalid(data).mean(axis=1).filled(0))], times)


@pytest.mark.parametrize(
    ("data", "options"),
    [(sensors(), {}), (sensors(), {"nonneg": True}), (in_time(sensors()), {})],
    ids=["gaps", "nonneg", "time"],
)
def test_a_job_on_the_device_agrees_with_one_on_the_cpu(tiles, tmp_path, data, options):
    cpu, device = (
        open_result(factorize(data, tmp_path / name, device=name, rank=3, **options).output).load()
        for name in ("cpu", "cuda")
    )
    assert sum(tiles) > 1.5 * len(data)
    noise = cpu.noise_history.values[0]
    for name in "low_rank", "outliers", "fills":
        apart = np.abs(device[name] - cpu[name]).values / noise
        assert np.nanquantile(apart, 0.99) < 0.2 and (np.isnan(apart) == cpu[name].isnull()).all() | (
            name == "outliers"
        )
    assert np.nanmedian(np.abs(device.fill_error / cpu.fill_error - 1)) < 0.02
    assert np.nanquantile(np.abs(device.outlier_score - cpu.outlier_score), 0.99) < 0.05
    assert relative_error(device.dictionary, cpu.dictionary) < 1e-3


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (sensors()[:100], {}),
        (sensors(), {"rank": 3, "sparsity": 1}),
        (plant_counts(900, 60, 3).data, {"noise": "poisson"}),
    ],
    ids=["small", "sparse codes", "counts"],
)
def test_other_work_stays_on_the_cpu(tiles, tmp_path, monkeypatch, data, options):
    monkeypatch.setattr("ormf.learner.stream.pilot_rows", lambda n, count, *rest: np.arange(min(n, count)))
    cpu, device = (
        open_result(factorize(data, tmp_path / name, device=name, **options).output)
        for name in ("cpu", "cuda")
    )
    assert not tiles
    np.testing.assert_array_equal(device.low_rank, cpu.low_rank)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="there is a GPU")
def test_without_a_gpu_the_job_is_refused(tmp_path):
    with pytest.raises(OrmfError, match="no CUDA GPU"):
        factorize(sensors(), tmp_path / "out.zarr", device="cuda")
