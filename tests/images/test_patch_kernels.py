import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ormf.patches import reference
from ormf.patches.holes import fill_smoothly
from ormf.patches.picture import tiles
from ormf.patches.prediction import Predictor


@pytest.mark.parametrize(
    ("shape", "size", "shift"), [((19, 24, 1), 4, 0), ((6, 11, 1), 6, 1), ((9, 8, 3), 5, 2)]
)
def test_the_fused_kernel_agrees_with_one_regression_for_each_value(shape, size, shift):
    rng = np.random.default_rng(0)
    dictionary = rng.normal(size=(20, size, size, shape[2]))
    values = rng.normal(100, 10, shape).cumsum(axis=0).astype(np.float32)
    ignored = np.float32(0.1) * (rng.random(shape) < 0.2)
    found = Predictor(dictionary).predict(values, ignored, 1.5, shift)
    expected = reference.predict(dictionary, values.astype(float), ignored, 1.5, shift)
    np.testing.assert_allclose(found.from_others, expected.from_others, atol=0.5)
    np.testing.assert_allclose(found.approximation, expected.approximation, atol=0.5)
    np.testing.assert_allclose(found.variance, expected.variance, rtol=0.01)


@settings(max_examples=30)
@given(st.integers(1, 300), st.integers(1, 300), st.integers(16, 100))
def test_tiles_cover_each_pixel_once(height, width, side):
    covered = np.zeros((height, width), int)
    for box in tiles(covered.shape, side):
        covered[box] += 1
        assert min(side // 2, height, width) <= min(covered[box].shape) <= max(covered[box].shape) <= side
    assert (covered == 1).all()


def test_a_large_hole_in_a_ramp_is_filled_with_the_ramp():
    ramp = np.tile(np.arange(101, dtype=np.uint16) * 500, (91, 1))[..., None]
    image, holes = ramp.copy(), np.zeros((91, 101), bool)
    holes[20:70, 25:80] = True
    image[holes] = 65535
    fill_smoothly(image, holes)
    np.testing.assert_array_equal(image[~holes], ramp[~holes])
    assert np.abs(image.astype(float) - ramp).max() < 0.05 * ramp.max()
