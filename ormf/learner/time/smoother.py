"""The expectation of each value given the readings on both sides of it, and its variance.

Given the codes, the features are independent series, which Kalman recursions solve exactly. What is left is a linear
system in the codes of all rows, which conjugate gradients solve. In wide data each row all but fixes its own codes, and
the first guess is the solution.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ormf.kernels.threads import map_pieces
from ormf.learner.model import Model
from ormf.learner.time.components import Filter
from ormf.learner.time.dynamics import Coded, Dynamics

WINDOW_ENTRIES = 2**18
"""How many are smoothed at once. Each takes about 200 bytes."""
_NARROW = 32  # features for each code, under which a feature's own course has a say in the codes
_MOST_NARROW = 1024
_TOLERANCE, _MOST_ITERATIONS = 1e-3, 60

Operator = Callable[[np.ndarray], np.ndarray]


def is_narrow(dynamics: Dynamics) -> bool:
    return len(dynamics.scales) <= min(_NARROW * len(dynamics.lift), _MOST_NARROW)


def _conjugate_gradients(precision: Operator, nearly_inverse: Operator, gradient: np.ndarray) -> np.ndarray:
    """Stop when what is left is small beside the posterior's own spread. SciPy's can only stop on the plain norm."""
    found, direction = np.zeros_like(gradient), nearly_inverse(gradient)
    energy = np.vdot(gradient, direction)
    for _ in range(_MOST_ITERATIONS):
        if not energy > _TOLERANCE * gradient.size:
            break
        pulled = precision(direction)
        length = energy / np.vdot(direction, pulled)
        found, gradient = found + length * direction, gradient - length * pulled
        step, before = nearly_inverse(gradient), energy
        energy = np.vdot(gradient, step)
        direction = step + energy / before * direction
    return found


def smooth(model: Model, dynamics: Dynamics, window: Coded) -> tuple[np.ndarray, np.ndarray]:
    """Return the expectations and their standard errors in the input's units, as (rows, features)."""
    series, basis, rank = window.series, dynamics.basis(model), len(dynamics.lift)
    moves = dynamics.components.moves(np.diff(series.times, prepend=series.times[0]) / dynamics.step)
    centre, is_seen = dynamics.origin @ model.atoms, series.values == series.values
    rhythm = dynamics.calendar.at(series.clock, slice(rank)) + np.zeros((len(series), rank))

    def residuals(features: slice, u: np.ndarray) -> tuple[Filter, np.ndarray, np.ndarray]:
        """Return the filter of these features' own courses, what else is expected of them, and what is left."""
        own = slice(rank + features.start, rank + features.stop)
        expected = (u + rhythm) @ basis[:, features] + dynamics.calendar.at(series.clock, own)
        left = np.nan_to_num(
            (series.values[:, features] - centre[features]) / dynamics.scales[features] - expected
        )
        variances = np.ascontiguousarray(dynamics.own_variances[:, features])
        return Filter(moves, variances, np.where(is_seen[:, features], 0, np.inf)), expected, left

    # A row's own estimate of u is u, plus the features' noise that leaks into it, plus more noise for its gaps.
    prior = Filter(moves, dynamics.code_variances, np.zeros(rhythm.shape))
    leaked = replace(prior, variances=dynamics.own_variances @ dynamics.leakage.T**2)
    gains, full = (
        is_seen.astype(np.float32) @ (basis.T**2).astype(np.float32),
        np.vecdot(basis * model.known, basis),
    )
    steps = dynamics.components.variograms(np.ones(1)) @ leaked.variances
    extra = steps * np.maximum(full / (gains + 1e-9 * full) - 1, 0)
    estimates = Filter(moves, prior.variances + leaked.variances, extra)
    u = prior.multiply(estimates.solve(dynamics.whiten(window.codes) - rhythm)) if rank else rhythm
    if is_narrow(dynamics):
        own, _, left = residuals(slice(0, len(centre)), u)
        u = u + _conjugate_gradients(
            lambda each: prior.solve(each) + own.solve(each @ basis) @ basis.T,
            lambda each: prior.multiply(estimates.solve(leaked.multiply(each) + extra * each)),
            own.solve(left) @ basis.T - prior.solve(u),
        )
    common = estimates.posterior_variances() if rank else rhythm
    means, errors = (
        np.empty(is_seen.shape, np.result_type(series.values, np.float32)),
        np.empty(is_seen.shape, np.float32),
    )

    def finish(first: int) -> None:
        features = slice(first, min(first + width, len(centre)))
        own, expected, left = residuals(features, u)
        scales = dynamics.scales[features]
        means[:, features] = centre[features] + scales * (expected + own.multiply(own.solve(left)))
        errors[:, features] = scales * np.sqrt(own.posterior_variances() + common @ basis[:, features] ** 2)

    width = int(np.clip(WINDOW_ENTRIES // len(series), 16, 128))
    map_pieces(finish, range(0, len(centre), width))
    return means, errors
