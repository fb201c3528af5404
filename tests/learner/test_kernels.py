import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import nnls

from ormf.kernels import fused, reference
from ormf.kernels.small import solve_codes
from ormf.kernels.threads import limit_threads

seeded = settings(max_examples=25, derandomize=True, deadline=None)


def problem(n, d, rank, dtype, seed):
    rng = np.random.default_rng(seed)
    atoms, codes = rng.random((rank, d), np.float32), rng.random((n, rank), np.float32) * 100 / rank
    batch = (codes @ atoms + rng.laplace(0, 4, (n, d))).clip(0, 255).astype(dtype)
    if dtype == np.float32:
        batch[rng.random((n, d)) < 0.1] = np.nan
        batch[rng.random((n, d)) < 0.02] = -np.inf
    noise = 1 + rng.random(d, np.float32)
    metric = rng.random(d, np.float32) * (rng.random(d) < 0.9)
    clip = 1 + 2 * rng.random(n, np.float32)
    reject = np.where(rng.random(n) < 0.5, 2.5 * clip, np.inf).astype(np.float32)
    return batch, codes, atoms, noise, metric, clip, reject


problems = st.builds(
    problem,
    n=st.sampled_from([1, 3, 17, 70]),
    d=st.sampled_from([1, 5, 256, 300, 16_500]),
    rank=st.integers(1, 9),
    dtype=st.sampled_from([np.uint8, np.uint16, np.float32]),
    seed=st.integers(0, 1000),
)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3 * max(np.abs(expected).max(), 1))


@seeded
@given(problems)
def test_sweep_and_curvature_match_the_reference(case):
    batch, codes, atoms, noise, metric, clip, reject = case
    rows = np.arange(len(batch))[::-2].copy()
    arguments = (batch, rows, codes[rows], atoms, noise, metric, clip[rows], reject[rows])
    for found, expected in zip(fused.sweep(*arguments), reference.sweep(*arguments), strict=True):
        assert_close(found, expected)
    assert_close(fused.curvature(*arguments), reference.curvature(*arguments))


@seeded
@given(problems)
def test_summarise_matches_the_reference(case):
    batch, codes, atoms, noise, _, clip, reject = case
    arguments = (batch, codes, atoms, noise, clip, reject, codes[:, ::-1] / 7, 1 / clip)
    (change, sums), (expected_change, expected_sums) = (
        fused.summarise(*arguments),
        reference.summarise(*arguments),
    )
    assert_close(change, expected_change)
    assert np.abs(sums[1] - expected_sums[1]).sum() <= 3  # a count, which rounding may tip
    for k in (0, 2, 3, 4):
        assert_close(sums[k], expected_sums[k])


@seeded
@given(problems)
def test_split_matches_the_reference(case):
    arguments = (*case[:4], 4.0, 64.0)
    (outliers, sums), (expected_outliers, expected_sums) = (
        fused.split(*arguments),
        reference.split(*arguments),
    )
    assert np.count_nonzero(np.abs(outliers - expected_outliers) > 1e-3) <= 3
    for k in range(6):
        assert_close(sums[:, k], expected_sums[:, k])


def test_the_number_of_threads_changes_no_bit():
    batch, codes, atoms, noise, metric, clip, reject = problem(130, 40_000, 5, np.uint8, 0)
    arguments = (batch, np.arange(130), codes, atoms, noise, metric, clip, reject)
    with limit_threads(1):
        alone = fused.sweep(*arguments)[0]
    np.testing.assert_array_equal(fused.sweep(*arguments)[0], alone)


@pytest.mark.parametrize("seed", range(3))
def test_nonneg_solve_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    atoms, samples = rng.normal(size=(6, 30)), rng.normal(size=(5, 30))
    found = solve_codes(atoms @ atoms.T, samples @ atoms.T, np.zeros((5, 6)), nonneg=True)
    np.testing.assert_allclose(found, [nnls(atoms.T, sample)[0] for sample in samples], atol=1e-3)


def test_a_second_run_compiles_nothing_and_rounds_as_the_first(tmp_path):
    script = """
import numpy as np
from ormf.kernels import fused
values = np.random.default_rng(0).random((40, 300), np.float32)
pull = fused.sweep(values, np.arange(40), values[:, :5], values[:5], *(1 + values[:2]), *(1 + values.T[:2]))[0]
print(len(fused._row_sums.stats.cache_misses), pull.tobytes().hex())
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    first, second = (
        subprocess.check_output([sys.executable, "-P", "-c", script], env=environment).split()
        for _ in range(2)
    )
    assert (first[0], second[0]) == (b"1", b"0")
    assert first[1] == second[1]
