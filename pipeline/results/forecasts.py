"""The next values of a result whose samples run along time."""

from __future__ import annotations

from numbers import Integral

import numpy as np
import pandas as pd
import xarray as xr

from ormf.errors import OrmfError
from ormf.kernels.threads import serial_blas
from ormf.learner.gaussian_encoder import GaussianEncoder
from ormf.learner.time.series import DAY
from ormf.learner.time.timeline import Timeline
from ormf.pipeline.results import matrix_states
from ormf.pipeline.results.stored import Stored
from ormf.pipeline.sources.times import ANY_YEAR

_MOST_VALUES = 2**24


def _next_times(timeline: Timeline, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the times at which the next rows are due, and the same on the local clock."""
    dynamics, recent = timeline.timing.dynamics, timeline.recent
    assert dynamics is not None
    last = int(recent.times.argmax())
    time, ahead = recent.times[last], recent.clock[last] - recent.times[last]
    if np.isfinite(ahead) and dynamics.step > 27 * DAY:  # months are not of one length
        months = [pd.DateOffset(months=round(dynamics.step / DAY / 30.44) * k) for k in range(1, steps + 1)]
        day = pd.Timestamp(time, unit="s")
        times = np.array(
            [
                ((day + each) + pd.offsets.MonthEnd(0) if day.is_month_end else day + each).timestamp()
                for each in months
            ]
        )
        return times, times + ahead
    times, tried = np.zeros(0), 0
    while len(times) < steps:
        some = time + dynamics.step * np.arange(tried + 1, 2 * tried + steps + 1)
        is_due = dynamics.calendar.is_attended(some + ahead) | (tried > 100 * steps + 7 * DAY / dynamics.step)
        times, tried = np.r_[times, some[is_due]], 2 * tried + steps
    return times[:steps], times[:steps] + ahead


def forecast(stored: Stored, steps: int) -> xr.Dataset:
    """Return `expected` and its standard `error` for the next `steps` samples."""
    most = max(_MOST_VALUES // stored.record.n_features, 1)
    if not (isinstance(steps, Integral) and 1 <= steps <= most):
        raise OrmfError(f"A forecast takes a whole number of steps from 1 to {most:,}, not {steps!r}.")
    encoder, timeline = (
        matrix_states.stored_timeline(stored) if stored.record.kind == "matrix" else (None, Timeline())
    )
    if not (isinstance(encoder, GaussianEncoder) and timeline.timing.dynamics and len(timeline.recent)):
        raise OrmfError(
            f"{stored.place.label} has no model of time. That takes 16 or more samples of one site along time, with "
            "Gaussian noise and no --exact, --sparsity or table of atoms; a store from an earlier release gets one "
            "with its next samples."
        )
    times, clock = _next_times(timeline, int(steps))
    with serial_blas():
        found = timeline.forecast(encoder, times, clock)
    dim, features = next(iter(stored.samples)), stored.features
    labels = np.round(times * 1e6).astype(np.int64).astype("M8[us]") if np.isfinite(clock).all() else times
    is_counted = dim in stored and stored.coordinate(dim, slice(1)).dtype.kind != "M"
    coords = {dim: xr.Variable(dim, labels, stored.record.arrays[dim]["attributes"] if is_counted else {})}
    coords |= {name: xr.Variable(name, stored.coordinate(name)) for name in features if name in stored}
    attrs = {"units": stored.units} if stored.units else {}
    variables = {
        name: ((dim, *features), values.reshape(-1, *features.values()), attrs | {"long_name": description})
        for name, values, description in zip(
            ("expected", "error"), found, ("the expected value", "its standard error"), strict=True
        )
    }
    return xr.decode_cf(xr.Dataset(variables, coords), mask_and_scale=False, decode_times=ANY_YEAR)
