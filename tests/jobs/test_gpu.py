"""The programs that a GPU runs, against the fused kernels. Where there is no GPU, JAX runs them on the CPU."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from planted import plant, relative_error

from ormf import ORMF, OrmfError
from ormf.batches import compressed
from ormf.learner.counts.em import CountCoder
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
    code_counts = traced.code_counts
    monkeypatch.setattr(
        traced, "code_counts", lambda *given: counts.append(len(given[0])) or code_counts(*given)
    )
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


def counts(depths):
    """With bursts, gaps, an empty sample, an unknown feature and a negative value."""
    rng = np.random.default_rng(0)
    rates = rng.gamma(0.5, 2, (1500, 3)) @ rng.gamma(0.5, 1, (3, 120)) * depths ** rng.random((1500, 1))
    data = rng.poisson(rates * (rng.gamma(5, 0.2, rates.shape) if depths > 1 else 1)).astype(np.float32)
    data[rng.random(data.shape) < 0.002] += 400 * depths
    data[rng.random(data.shape) < 0.05], data[900], data[:, 7], data[1100, 3] = np.nan, 0, np.nan, -5
    return data


@pytest.mark.parametrize("depths", [1, 30], ids=["even", "uneven and overdispersed"])
def test_counts_are_coded_on_the_device_as_by_the_fused_kernel(tiles, depths):
    batch = compressed(counts(depths))
    model = ORMF(3, noise="poisson").fit(batch)._encoder.model

    def found(coder):
        blocks = coder.each_block(batch, lambda block, coded: (block.data[coded.bursts], coded))
        bursts, (units, codes, sums, deviances, _) = (
            np.concatenate([each[0] for each in blocks]),
            zip(*(each[1] for each in blocks), strict=True),
        )
        return bursts, *map(np.concatenate, (units, codes, deviances)), *sum(sums).T

    for ours, theirs in zip(found(gpu.GpuCountCoder(model)), found(CountCoder(model)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=2e-3)
    assert sum(tiles) >= batch.shape[0]


@pytest.mark.parametrize("depths", [1, 30], ids=["even", "uneven and overdispersed"])
def test_counts_on_the_device_agree_with_those_on_the_cpu(tiles, tmp_path, depths):
    data = counts(depths)
    cpu, device = (
        factorize(data, tmp_path / name, device=name, noise="poisson", rank=3) for name in ("cpu", "cuda")
    )
    assert (
        sum(tiles) > 1.5 * len(data)
        and abs(float(device.facts["Explained"][:4]) - float(cpu.facts["Explained"][:4])) < 0.3
    )
    cpu, device = (open_result(each.output).load() for each in (cpu, device))
    assert (
        np.count_nonzero(cpu.outliers) > 300 and np.mean((cpu.outliers != 0) != (device.outliers != 0)) < 1e-4
    )
    for name in "dictionary", "codes", "outlier_score", "outliers", "fills":
        assert relative_error(device[name].fillna(0), cpu[name].fillna(0)) < 0.02


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (sensors()[:100], {}),
        (sensors(), {"rank": 3, "sparsity": 1}),
        (
            scipy.sparse.random_array((3000, 1000), density=0.02, rng=0).ceil(),
            {"noise": "poisson", "rank": 2},
        ),
    ],
    ids=["small", "sparse codes", "sparse counts"],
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
