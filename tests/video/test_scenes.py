"""Masks and backgrounds on generated scenes, each with one of the things that make separation hard."""

import numpy as np
import pytest
from footage import BLUE, HEIGHT, RED, STILL, WIDTH, X, Y, disc, film, passer_by, scenery, separate
from scipy import ndimage

from ormf.kernels.threads import limit_threads
from ormf.video.scene import generate_scene


@pytest.fixture(scope="module")
def street():
    return generate_scene(130, 90, 120, seed=2)


def test_street_from_the_first_frame(street):
    frames, truth = street
    result = separate(frames)
    assert result.f_measure(truth) > 0.93
    assert result.f_measure(truth, slice(5)) > 0.93
    assert np.abs(frames - result.backgrounds)[~truth].mean() < 2.2
    assert np.abs(frames - result.backgrounds - result.outliers)[result.masks].max() <= 0.51


def test_scene_depends_on_its_seed_alone():
    first, again, other = (generate_scene(3, 30, 40, seed)[0] for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_someone_who_stands_for_most_of_the_clip_is_foreground():
    frames, truth = film(90, lambda _: STILL, lambda time: disc(36, 25 + 3 * max(time - 70, 0), 14))
    result = separate(frames)
    assert result.f_measure(truth) > 0.97
    assert np.abs(result.backgrounds[0] - STILL).max() < 12


def test_a_bag_stays_foreground_until_it_is_absorbed():
    frames, truth = film(450, lambda _: STILL, lambda time: disc(36, 50) & (time >= 100))
    result = separate(frames, absorb_after=150)
    assert result.f_measure(truth, slice(100 + 150)) > 0.97
    assert not result.masks[100 + 150 + 2 * 64 :].any()


def test_what_is_taken_away_leaves_no_ghost():
    frames, _ = film(330, lambda _: STILL, lambda time: disc(36, 50) & (time < 240))
    result = separate(frames)
    assert not result.masks[240:].any()
    assert np.abs(result.backgrounds[-1] - STILL).max() < 15


def test_a_scene_that_is_hidden_most_of_the_time():
    rng = np.random.default_rng(0)
    places, phases = rng.uniform(0, 1, (26, 2)) * (HEIGHT, WIDTH), rng.uniform(0, 6, (26, 2))
    frames, truth = film(90, lambda _: STILL, lambda _: X < 0)
    for time, (frame, mask) in enumerate(zip(frames, truth, strict=True)):
        for leaf, (y, x) in enumerate(places + 20 * np.sin(phases + time / np.array([5, 8]))):
            frame[disc(y, x, 12)] = (20 + leaf, 50 + 2 * leaf + 12 * np.sin(time / 3 + leaf), 25)
            mask |= disc(y, x, 12)
    assert truth.mean() > 0.6
    assert separate(frames).f_measure(truth) > 0.88


def test_leaves_and_their_shadows_do_not_become_the_scene():
    rng = np.random.default_rng(0)
    leaves = ndimage.gaussian_filter(rng.normal(size=(120, HEIGHT, WIDTH)), (1.5, 9, 9))
    leaves = leaves / leaves.std() - 0.1 - 4 * np.sin(np.arange(120) * np.pi / 72)[:, None, None] ** 24
    shaded = STILL * (1 - 0.4 * np.clip(1 + leaves, 0, 1))[..., None]
    veins = 1 + 0.3 * np.sin(9 * leaves)[..., None]
    frames, _ = film(
        120, np.where(leaves[..., None] > 0, veins * (50, 70, 35), shaded).__getitem__, lambda _: X < 0
    )
    truth = leaves > 0
    result = separate(frames)
    assert result.f_measure(truth) > 0.9
    assert np.abs(result.backgrounds[36] - STILL).mean() < 4


@pytest.mark.parametrize("planes", [slice(None), 1], ids=["colour", "grey"])
def test_foliage_in_gusts_is_background(planes):
    rng = np.random.default_rng(0)
    leaves = (ndimage.gaussian_filter(rng.normal(size=(HEIGHT, WIDTH)), 1.5) > 0.03) & (Y < 26)
    sky = np.where(Y[..., None] < 30, (215, 225, 240), STILL)
    wind = ndimage.gaussian_filter(rng.normal(size=(128, 2, HEIGHT, WIDTH)), (0.7, 0, 12, 12))
    wind *= (0.3 + 1.5 * np.sin(np.arange(128) / 20) ** 8)[:, None, None, None] / wind.std()

    def tree(time):
        cover = ndimage.map_coordinates(1.0 * leaves, np.array([Y, X]) + wind[time], order=1)[..., None]
        return (1 - cover) * sky + cover * (60, 70, 25)

    frames, truth = film(128, tree, lambda time: np.roll(passer_by(time), 14, axis=0))
    assert separate(frames[..., planes]).f_measure(truth) > 0.95


def test_a_lamp_that_is_switched_off():
    dim = (0.3 + 0.7 * np.exp(-((X / 60) ** 2)))[..., None] * (1, 0.95, 0.8)
    frames, truth = film(
        260, lambda time: STILL * (dim if time > 170 else 1), lambda time: disc(36, 70) & (time > 140), BLUE
    )
    assert separate(frames).f_measure(truth, slice(160, None)) > 0.95


def test_a_patch_of_sun_that_comes_and_goes():
    shade = np.where((abs(X - 45) < 25) & (Y < 50), 0.35, 1)[..., None]
    frames, truth = film(
        300, lambda time: STILL * (shade if time > 150 and time % 60 < 30 else 1), colour=BLUE
    )
    assert separate(frames).f_measure(truth) > 0.95


def test_soft_shadows_are_not_foreground():
    def shaded(time):
        shadow = ndimage.gaussian_filter(1.0 * np.roll(passer_by(time), 20, axis=0), 2)
        return STILL * (1 - 0.3 * shadow[..., None])

    frames, truth = film(90, shaded)
    assert separate(frames).f_measure(truth) > 0.97


def test_a_shaking_camera():
    shifts = np.random.default_rng(0).normal(0, 1.2, (130, 2))
    frames, truth = film(130, lambda time: ndimage.shift(STILL, (*shifts[time], 0), order=1, mode="nearest"))
    assert separate(frames).f_measure(truth) > 0.95


@pytest.mark.parametrize("planes", [slice(None), 1], ids=["colour", "grey"])
def test_rippling_water(planes):
    waves = ndimage.gaussian_filter(
        np.random.default_rng(0).normal(size=(130, HEIGHT, WIDTH, 1)), (0.7, 0.5, 2, 0)
    )
    waves *= 22 / waves.std()
    frames, truth = film(130, lambda time: STILL + waves[time])
    result = separate(frames[..., planes])
    assert result.f_measure(truth) > 0.9
    assert np.mean(result.outliers[~result.masks] != 0) < 0.002


def test_the_noise_level_follows_the_noise_down():
    frames = film(450, lambda _: STILL, noise=1.0)[0].astype(float)
    frames[:128] += np.random.default_rng(0).normal(0, 14, frames[:128].shape)
    frames[[100, 440], 5] += 32
    outliers = separate(frames.clip(0, 255).astype(np.uint8)).outliers
    assert np.mean(outliers[100, 5] != 0) < 0.1
    assert outliers[440, 5].all()


@pytest.mark.parametrize("cut", [41, 128, 201])
def test_a_cut_ends_a_segment_at_its_very_frame(cut):
    other = scenery(seed=5)
    frames, truth = film(260, lambda time: STILL if time < cut else other)
    result = separate(frames)
    assert cut in result.stops
    assert result.f_measure(truth, slice(cut - 10, cut + 10)) > 0.97


def spoiled(result, truth):
    return np.flatnonzero((result.masks != truth).mean(axis=(1, 2)) > 0.03)


@pytest.mark.parametrize(("start", "length"), [(10, 12), (70, 25), (150, 25), (185, 40)])
def test_a_dissolve_spoils_few_frames(start, length):
    other = scenery(seed=5, size=6)[..., ::-1] * (1.3, 0.6, 1)
    frames, truth = film(
        300, lambda time: STILL + (other - STILL) * np.clip((time - start) / length, 0, 1), colour=BLUE
    )
    assert len(spoiled(separate(frames), truth)) <= 3


@pytest.mark.parametrize("switch", [30, 170])
@pytest.mark.parametrize("way", [1, -1], ids=["dusk", "dawn"])
def test_a_switch_to_night_vision_spoils_few_frames(switch, way):
    frames, truth = film(240, lambda _: STILL, colour=(20, 10, 40))
    vignette = 1 - ((X - WIDTH / 2) ** 2 + (Y - HEIGHT / 2) ** 2) / WIDTH**2
    night = frames[switch:].mean(axis=3) * vignette + np.random.default_rng(0).normal(
        0, 6, truth[switch:].shape
    )
    frames[switch:] = night.clip(0, 255)[..., None]
    assert len(spoiled(separate(frames[::way]), truth[::way])) <= 3


def test_frames_that_are_mostly_hidden_are_named():
    frames, truth = film(130, lambda _: STILL, lambda time: min(10 * (time - 40), 70, 10 * (80 - time)) > X)
    result = separate(frames)
    np.testing.assert_array_equal(result.stored["trusted"], truth.mean(axis=(1, 2)) <= 0.5)
    assert "frames 45 to 75 cannot be trusted" in result.alerts[-1]


@pytest.mark.parametrize("size", [(2, 3), (6, 6)])
def test_a_small_fast_dot(size):
    plain = np.full((240, 320, 3), 150.0) + 10 * np.sin(np.arange(320) / 9)[:, None]
    truth = np.zeros((30, 240, 320), bool)
    for time, mask in enumerate(truth):
        mask[100 + time :, 10 + 10 * time :][: size[0], : size[1]] = True
    frames, _ = film(30, lambda _: plain, truth.__getitem__, colour=(40, 40, 40))
    assert separate(frames).f_measure(truth) > 0.95


def test_sixty_particles_are_sixty_objects():
    rng, truth = np.random.default_rng(0), np.zeros((30, 150, 250), bool)
    for row, column in np.ndindex(6, 10):
        for mask, (y, x) in zip(truth, rng.integers(0, 18, (30, 2)), strict=True):
            mask[25 * row + y :, 25 * column + x :][:3, :3] = True
    frames, _ = film(30, lambda _: np.full((150, 250, 3), 40), truth.__getitem__, colour=(200, 200, 200))
    assert (np.count_nonzero(separate(frames).stored["objects"].values[..., 4], axis=1) == 60).all()


def test_a_small_object_is_kept_in_a_large_frame():
    """Here a cell is two pixels wide, and the mask is still right to the pixel."""
    frames = np.random.default_rng(0).integers(100, 106, (12, 451, 601, 3), np.uint8)
    truth = np.zeros(frames.shape[:3], bool)
    for time in range(12):
        truth[time, 201:214, 3 + 7 * time : 16 + 7 * time] = True
    frames[truth] = RED
    assert separate(frames).f_measure(truth) > 0.97


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        (np.uint16, 257, 0),
        (np.uint16, 1, 9000),
        (np.float32, 1e-20, 0),
        (np.float32, 1e20, 0),
        (np.float32, 1, -130),
    ],
)
def test_any_range_of_values(street, dtype, scale, offset):
    frames, truth = street
    values = (frames[:70, ..., 0] * np.float64(scale) + offset).astype(dtype)
    result = separate(values)
    assert result.f_measure(truth[:70]) > 0.88
    assert np.abs(values - result.backgrounds - result.outliers).mean() < 3 * scale


def test_gaps_are_neither_outliers_nor_foreground():
    frames, truth = film(70, lambda _: STILL)
    frames = frames.astype(np.float32)
    frames[:, :8, :8], frames[20], frames[30, 60:], frames[40, 5, 50] = np.nan, np.nan, np.nan, np.inf
    truth[20] = False
    result = separate(frames)
    assert result.f_measure(truth) > 0.97
    assert np.isfinite(result.backgrounds).all()
    assert not result.outliers[~np.isfinite(frames)].any()


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 20, 30, 3), (2, 1, 17, 4), (3, 9, 1, 2), (100, 2, 2, 3)])
@pytest.mark.parametrize("top", [1, 256], ids=["black", "noise"])
def test_tiny_inputs(shape, top):
    frames = np.random.default_rng(0).integers(0, top, shape, np.uint8)
    result = separate(frames, sample_dim=("0",))
    left_out = np.abs(frames - result.backgrounds - result.outliers)
    assert left_out[result.outliers != 0].max(initial=0) <= 0.51
    assert left_out.mean() <= frames.std() + 0.5
    assert len(frames) > 1 or not result.masks.any()


@pytest.mark.parametrize("rank", [1, 3, 20, 70])
def test_any_rank(rank):
    frames, truth = film(130, lambda time: STILL * (1 + time / 500))
    result = separate(frames, rank=rank)
    assert result.f_measure(truth) > 0.97
    assert result.stored.sizes["atom"] == rank


@pytest.mark.parametrize("n_lamps", [0, 1, 3])
def test_the_rank_is_found(n_lamps):
    lamps = np.stack([np.exp(-((X - x) ** 2 + (Y - 10) ** 2) / 150) for x in (15, 48, 80)])[
        :n_lamps, ..., None
    ]
    powers = 0.08 * np.sin(np.arange(200)[:, None] / np.array([3.1, 4.7, 7.3])[:n_lamps])
    backgrounds = STILL * (1 + np.tensordot(powers, lamps, 1))
    result = separate(film(200, backgrounds.__getitem__)[0])
    assert result.stored.sizes["atom"] == 1 + n_lamps
    assert np.abs(result.backgrounds - backgrounds)[100:].mean() < 0.6


def test_threads_do_not_change_the_result(street):
    with limit_threads(1):
        alone = separate(street[0][:70])
    shared = separate(street[0][:70])
    np.testing.assert_array_equal(alone.backgrounds, shared.backgrounds)
    np.testing.assert_array_equal(alone.masks, shared.masks)
