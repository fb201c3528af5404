"""The recursions in time against dense linear algebra."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ormf.learner.time.calendar import Calendar
from ormf.learner.time.components import LAGS, Components, Filter, find_periods
from ormf.learner.time.series import DAY

COMPONENTS = Components(np.array([7.3]))


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_the_filter_is_kriging_at_any_times_and_with_any_gaps(seed):
    rng = np.random.default_rng(seed)
    times, values = np.cumsum(rng.exponential(1, 40) * (rng.random(40) > 0.1)), rng.normal(size=(40, 3))
    variances, extra = rng.random((7, 3)) + 0.01, rng.choice([0, 0, 0.5, np.inf], (40, 3))
    found = Filter(COMPONENTS.moves(np.diff(times, prepend=0)), variances, extra)
    lags = np.abs(times[:, None] - times)[..., None]
    spans = lags / np.array([0.7, 2, 6, 18, 128])
    cycle = np.exp(-lags / (20 * 7.3)) * np.cos(2 * np.pi * lags / 7.3)
    kernels = np.concatenate([np.eye(40)[..., None], (1 + spans) * np.exp(-spans), cycle], axis=2)
    for j, covariance in enumerate((kernels @ variances).T):
        seen = np.isfinite(extra[:, j])
        inverse = np.zeros((40, 40))
        inverse[np.ix_(seen, seen)] = np.linalg.inv(covariance[seen][:, seen] + np.diag(extra[seen, j]))
        np.testing.assert_allclose(found.multiply(values)[:, j], covariance @ values[:, j], atol=1e-8)
        np.testing.assert_allclose(found.solve(values)[:, j], inverse @ values[:, j], atol=1e-3)
        expected = np.diag(covariance - covariance @ inverse @ covariance)
        np.testing.assert_allclose(found.posterior_variances()[:, j], expected, atol=1e-3)


def test_variances_are_recovered_from_their_variogram():
    variances = np.random.default_rng(0).random((7, 4)) + 0.1
    variogram = COMPONENTS.variograms(LAGS) @ variances
    np.testing.assert_allclose(
        COMPONENTS.fitted(np.full(variogram.shape, 1e7), variogram), variances, atol=0.01
    )


def test_a_tide_is_found_through_gaps_and_noise_has_no_cycle():
    rng, steps = np.random.default_rng(0), np.arange(2000.0)
    noise = np.where(rng.random((2000, 2)) < 0.2, np.nan, rng.normal(size=(2000, 2)).cumsum(axis=0) / 5)
    assert not len(find_periods(noise, steps))
    assert abs(find_periods(noise + np.sin(2 * np.pi * steps / 12.42)[:, None], steps)[0] - 12.42) < 0.05


@settings(max_examples=10)
@given(st.integers(1, 599))
def test_calendars_add(cut):
    clock, values = np.arange(600) * DAY / 24, np.random.default_rng(cut).normal(size=(600, 2))
    values[::7, 0] = np.nan
    empty = Calendar.empty(DAY / 24, 2)
    whole, parts = (
        empty.with_rows(values, clock),
        empty.with_rows(values[:cut], clock[:cut]).with_rows(values[cut:], clock[cut:]),
    )
    for name in "counts", "sums", "squares":
        np.testing.assert_allclose(getattr(parts, name), getattr(whole, name), atol=1e-9)
