import numpy as np
import pytest
from scipy import ndimage


@pytest.fixture(scope="session")
def scene():
    """A 96×112 grey picture with shading, an edge and stripes, in floats from 0 to 1."""
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:96, :112]
    shading = 2 * ndimage.gaussian_filter(rng.normal(size=y.shape), 6)
    disc = np.hypot(y - 40, x - 35) < 24
    stripes = (x > 68) * np.sin(1.3 * x + 0.7 * y)
    picture = ndimage.gaussian_filter(0.4 + shading + 0.25 * disc + 0.2 * stripes, 0.6)
    return np.clip(picture + rng.normal(0, 0.003, y.shape), 0.03, 0.97)
