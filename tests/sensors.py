"""A generated plant."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy.signal import lfilter

from ormf.learner.time.series import Series

DAY, HISTORY = 144, 5
HOURS = slice(50, 74)


class Plant:
    """Its sensors have unlike units and offsets, and follow a daily cycle and three states that wander."""

    def __init__(self, sensors, seed=0, days=HISTORY + 12):
        rng, count = np.random.default_rng(seed), days * DAY
        states = lfilter([0.3], [1, -0.95], rng.normal(size=(count, 4)), axis=0)
        states[:, 0] = np.sin(np.arange(count) * 2 * np.pi / DAY)
        self.noise = 10 ** rng.uniform(-2, 1, sensors)
        signal = states @ rng.normal(0, 10, (4, sensors)) + rng.uniform(-300, 300, sensors)
        self.values = (signal + rng.normal(size=signal.shape)) * self.noise
        self.times = pd.date_range("2025-01-01", periods=count, freq="10min")

    def day(self, number):
        return self.values[(HISTORY + number) * DAY :][:DAY]

    def onward(self, number):
        return self.values[(HISTORY + number) * DAY + 60 :]

    def until(self, number):
        stop, names = (HISTORY + number) * DAY, [f"s{each:03}" for each in range(len(self.noise))]
        return xr.DataArray(
            self.values[:stop], {"time": self.times[:stop], "sensor": names}, attrs={"units": "kPa"}
        )

    def rows(self, first=-HISTORY, stop=None):
        """Some days, as the detector takes them."""
        days = slice((HISTORY + first) * DAY, None if stop is None else (HISTORY + stop) * DAY)
        return timed(self.values[days], self.times[days])


def timed(values, times):
    seconds = times.values.astype("M8[s]").astype(float)
    return Series(values, seconds, seconds)


def building(weeks, seed=0, open_days=5):
    """Twelve meters, a row every half hour from a Monday on, that are high in working hours."""
    rng, times = np.random.default_rng(seed), pd.date_range("2025-01-06", periods=weeks * 336, freq="30min")
    is_open = (times.hour >= 8) & (times.hour < 18) & (times.weekday < open_days)
    load = 1 + 4 * is_open + lfilter([0.03], [1, -0.95], rng.normal(size=len(times)))
    sizes = rng.uniform(1, 9, 12)
    return pd.DataFrame(sizes * (load[:, None] + rng.normal(0, 0.1, (len(times), 12))), times), 4 * sizes
