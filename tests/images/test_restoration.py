import numpy as np
import pytest
from scipy import ndimage

from ormf.kernels.threads import limit_threads
from ormf.patches.picture import Picture
from ormf.patches.prediction import Predictor
from ormf.patches.restoration import cosine_dictionary

COSINES = cosine_dictionary(6, 1)


def grey(scene):
    return np.rint(255 * scene).astype(np.uint8)[..., None]


def hit(image, pepper=0.0, salt=0.0, random=0.0):
    rng = np.random.default_rng(1)
    draw = rng.random(image.shape)
    kinds = [draw < pepper, draw < pepper + salt, draw < pepper + salt + random]
    return np.select(kinds, [0, 255, rng.integers(0, 256, image.shape)], image).astype(np.uint8)


def error(image, clean):
    return np.sqrt(np.mean(np.square(image.astype(float) - clean)))


@pytest.mark.parametrize(
    "rates", [(0.05, 0.05, 0), (0, 0, 0.1), (0.2, 0, 0), (0.01, 0.04, 0.05), (0.25, 0.25, 0)]
)
def test_the_rates_are_measured(scene, rates):
    noise = Picture(hit(np.tile(grey(scene), (3, 3, 1)), *rates), None, 6).noise
    assert (noise.pepper, noise.salt, noise.random) == pytest.approx(rates, rel=0.15, abs=0.005)


def test_impulses_that_hit_whole_pixels_are_told_from_those_that_hit_channels(scene):
    clean = np.tile(grey(scene), (2, 2, 1))
    whole = Picture(hit(clean, 0.05, 0.05).repeat(3, axis=2), None, 5).noise
    apart = Picture(hit(clean.repeat(3, axis=2), 0.05, 0.05), None, 5).noise
    assert whole.whole > 0.07
    assert apart.whole < 0.01


@pytest.mark.parametrize(("channels", "size"), [(1, 6), (3, 5)])
def test_threads_change_no_pixel_and_tiles_only_the_rounding(scene, channels, size):
    noisy = hit(np.tile(grey(scene)[:60], (1, 2, channels)), 0.03, 0.03, 0.1)
    holes = np.zeros(noisy.shape[:2], bool)
    holes[20:45, 60:170] = True
    picture, cosines = Picture(noisy, holes, size), cosine_dictionary(size, channels)
    with limit_threads(1):
        whole, tiled = picture.restored(cosines, 1000), picture.restored(cosines, 75)
    np.testing.assert_array_equal(picture.restored(cosines, 75), tiled)
    assert np.abs(tiled.astype(int) - whole).sum() <= 3  # values within a thousandth of a half


def test_threads_within_a_tile_change_no_bit():
    rng = np.random.default_rng(0)
    predictor, (values, ignored) = Predictor(COSINES), rng.random((2, 120, 90, 1), np.float32)
    with limit_threads(1):
        alone = predictor.predict(50 * values, ignored / 10, 0.1)
    np.testing.assert_array_equal(predictor.predict(50 * values, ignored / 10, 0.1), alone)


def test_a_black_frame_and_a_white_highlight_are_not_noise(scene):
    clean = grey(scene)
    clean[0], clean[:, 50], clean[70:90, 10:40] = 0, 0, 255
    restored = Picture(hit(clean, 0.05, 0.05), None, 6).restored(COSINES, 512)
    for part in (np.s_[0], np.s_[:, 50], np.s_[70:90, 10:40]):
        assert np.mean(np.abs(restored[part].astype(int) - clean[part]) < 30) > 0.88


def test_a_few_hot_pixels_are_found_and_nothing_else_is_touched(scene):
    clean = grey(scene)
    noisy, hot = clean.copy(), (np.array([10, 80, 85]), np.array([10, 20, 55]))
    noisy[hot] = 255
    restored = Picture(noisy.copy(), None, 6).restored(COSINES, 512)
    assert np.count_nonzero(restored != noisy) == 3
    assert np.abs(restored.astype(int) - clean).max() <= 4


def test_dense_noise_is_removed_better_than_by_a_wide_median(scene):
    clean = grey(scene)
    noisy = hit(clean, 0.25, 0.25)
    restored = Picture(noisy, None, 6).restored(COSINES, 512)
    assert error(restored, clean) < 0.6 * error(ndimage.median_filter(noisy, (5, 5, 1)), clean)


def test_a_patch_depends_only_on_its_number_and_the_seed(scene):
    noisy = hit(grey(scene), 0.05, 0.05)
    patches = Picture(noisy, None, 6, seed=2).patches(0, 300)
    np.testing.assert_array_equal(Picture(noisy, None, 6, seed=2).patches(123, 200), patches[123:200])
    assert (Picture(noisy, None, 6, seed=3).patches(0, 300) != patches).any()
