"""The compiled kernels against their definitions in plain array code."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from planted import plant
from scipy.optimize import nnls

from ormf import ORMF
from ormf.kernels import energy, fused, order, reference, splitting
from ormf.kernels.small import solve_codes
from ormf.kernels.threads import limit_threads, map_pieces
from ormf.kernels.tiles import padded
from ormf.learner.backends import Cpu
from ormf.learner.coder import UNCONVERGED_SHARE, Coder
from ormf.learner.summaries import summarise

seeded = settings(max_examples=15)
shapes = st.tuples(st.integers(1, 70), st.integers(1, 1200), st.integers(0, 1000))


def problem(n, d, seed):
    """z, fit, weights and variance, with gaps and outliers."""
    rng = np.random.default_rng(seed)
    fit = rng.normal(0, 30, (n, d))
    z = fit + rng.standard_t(2, (n, d))
    z[rng.random((n, d)) < 0.1] = np.nan
    weights, variance = rng.random((n, d)) ** 0.1, rng.random((n if seed % 2 else 1, d)) * 0.9
    return [each.astype(np.float32) for each in (z, fit, weights, variance)]


def assert_same(name, *arguments, tolerance=1e-3):
    expected = getattr(reference, name)(*arguments)
    found = getattr(fused, name)(
        *(np.copy(each) if isinstance(each, np.ndarray) else each for each in arguments)
    )
    for ours, theirs in zip(
        *((each if isinstance(each, tuple) else [each]) for each in (found, expected)), strict=True
    ):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
    return expected


@seeded
@given(shapes)
def test_a_sweep_matches_the_reference(shape):
    z, fit, weights, variance = problem(*shape)
    clip = np.linspace(2.5, 40, len(z), dtype=np.float32)
    influence, weights, sums = assert_same("weigh", z, fit, weights, variance, clip, 2.5)
    assert_same("column_sums", z, influence, weights, variance, 1 / clip)
    assert_same("narrow", clip, sums, clip**3, clip < 20, (2.5, 30.0, 0.1, 50.0))


@seeded
@given(shapes, st.sampled_from([np.uint8, np.float32, np.float64]))
def test_standardising_and_splitting_match_the_reference(shape, dtype):
    z, _, _, _ = problem(*shape)
    noise, centre = np.linspace(0.5, 1, z.shape[1]), np.full(z.shape[1], 128.0)
    batch = z * noise + centre
    if dtype == np.uint8:
        batch = np.nan_to_num(batch).clip(0, 255)
    else:
        batch[0, 0], batch[-1, -1] = np.inf, 1e30
    limits = np.random.default_rng(0).random((4, len(noise))) * [[0.1], [0.1], [9], [9]]
    batch, rng = batch.astype(dtype), np.random.default_rng(0)
    u, basis = (rng.normal(0, 3, size).astype(np.float32) for size in ((len(z), 5), (5, len(noise))))
    limits, scales = limits.astype(np.float32), rng.random((4, len(noise)), np.float32)
    centre[1::7] = np.nan
    z, outliers = assert_same("standardise", batch, centre, noise), np.empty(z.shape, np.float32)
    terms = splitting.padded_terms(scales, limits, noise, 30 * noise)
    found = splitting.split(batch, centre, noise, u, padded(basis), terms, outliers, True)
    expected = (
        *reference.split(batch, u @ basis, centre, noise, 30 * noise, limits),
        energy.reference_sums(z, u @ basis, scales),
        energy.reference_positions(z, u @ basis, scales),
    )
    for ours, theirs in zip((outliers, *found), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("shape", [(301, 30), (300, 1500)])
@pytest.mark.parametrize("gaps", [0, 0.33])
def test_a_digest_in_one_call_is_that_of_the_coded_entries(shape, gaps):
    data = plant(*shape, rank=4, outliers=0.1, gaps=gaps).data
    model = ORMF().fit(data)._encoder.model
    data[:: 9 if gaps else 99] *= 20  # codes so rare that they look like outliers at first
    backend = Cpu(model, UNCONVERGED_SHARE)
    (found, losses), coding = backend.digest(data), backend.coder(data)
    np.testing.assert_allclose(losses, coding.loss, rtol=1e-3)
    for name, expected in vars(summarise(coding)).items():
        share = 0.02 if name == "neg_gradient" else 1e-3  # each part shrinks by its own mean weights
        np.testing.assert_allclose(getattr(found, name), expected, atol=share * np.abs(expected).max())
    np.testing.assert_allclose(Cpu(model).codes(data), Coder(model)(data).codes, rtol=1e-3, atol=1e-3)


@seeded
@given(st.integers(1, 150), st.integers(1, 25))
def test_many_small_systems_are_solved_and_inverted(count, size):
    rng = np.random.default_rng(count)
    roots = rng.normal(size=(count, size, 2 * size + 2)).astype(np.float32)
    vectors = rng.normal(size=(count, size)).astype(np.float32)
    solutions, _ = assert_same("solve", reference.pack(roots @ roots.mT), vectors)
    np.testing.assert_allclose((roots @ roots.mT @ solutions[..., None])[..., 0], vectors, atol=1e-3)


def test_narrowing_on_a_few_features_first_ends_at_the_same_codes(monkeypatch):
    data = plant(n=300, d=3000, rank=6, outliers=0.2, gaps=0.1).data
    coder = Coder(ORMF().fit(data)._encoder.model)
    assert coder._coarse
    warm = coder(data)
    monkeypatch.setattr(Coder, "_coarse", None)
    assert np.abs(warm.fit() - Coder(coder.model)(data).fit()).max() < 0.2  # noise levels


def test_order_statistics_leave_out_gaps_and_outliers():
    rng = np.random.default_rng(0)
    samples = rng.normal(5, 2, (4000, 3))
    samples[:1200, 0], samples[::3, 1], samples[:, 2] = 60, np.nan, np.round(samples[:, 2] * 4) / 4
    ordered = order.sorted_columns(samples)
    np.testing.assert_allclose(order.medians(ordered), np.nanmedian(samples, axis=0))
    np.testing.assert_allclose(order.dense_moments(ordered), [[5] * 3, [2] * 3], atol=0.15)
    assert order.rounding_steps(ordered).tolist() == [0, 0, 0.25]


def test_the_number_of_threads_changes_no_bit():
    data = plant(n=5000, d=300).data
    with limit_threads(1):
        alone = ORMF().fit_transform(data)
    np.testing.assert_array_equal(ORMF().fit_transform(data), alone)


def test_pieces_that_share_out_their_own_work_never_wait_for_the_pool():
    def inner(number):
        with limit_threads(64):
            return sum(map_pieces(lambda each: number * each, range(5)))

    assert map_pieces(inner, range(40)) == [10 * number for number in range(40)]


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
z, fit, weights, variance = np.random.default_rng(0).random((4, 40, 300), np.float32)
sums = fused.weigh(9 * z, fit, weights, variance, 2 + z[:, 0], 2.5)[2]
print(len(fused.weigh.stats.cache_misses), sums.tobytes().hex())
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    first, second = (
        subprocess.check_output([sys.executable, "-P", "-c", script], env=environment).split()
        for _ in range(2)
    )
    assert (first[0], second[0]) == (b"1", b"0")
    assert first[1] == second[1]
