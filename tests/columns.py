"""Twelve sound sensors, and columns of other kinds to put beside them."""

import numpy as np


def sound(n=2000, seed=0):
    """The readings, and the same without noise. They lie around 300."""
    rng = np.random.default_rng(seed)
    clean = 300 + rng.normal(size=(n, 3)) @ rng.normal(size=(3, 12))
    return clean + rng.normal(0, 0.1, clean.shape), clean


def other(kind, n=2000, seed=0):
    rng = np.random.default_rng(seed + 100)
    return {
        "rain": lambda: np.round((rng.random(n) < 0.1) * rng.gamma(0.7, 4, n), 1),
        "showers": lambda: (rng.random(n) < 0.4) * rng.lognormal(0, 1, n),
        "prices": lambda: rng.lognormal(3, 1, n),
        "modes": lambda: (rng.random(n) < 0.015) * rng.choice([1, 2, 7], n),
        "heater": lambda: (rng.random(n) < 0.05) * rng.normal(2000, 20, n),
        "counter": lambda: np.cumsum(rng.poisson(1000, n)),
    }[kind]()
