"""A camera that moves over a generated scene, whose true path and background are known."""

import numpy as np
import pytest
import xarray as xr
from footage import HEIGHT, RED, STILL, WIDTH, X, Y, disc, film, passer_by, separate, separate_in_steps
from scipy import ndimage

from ormf import pipeline

_FIELD = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(200, 400, 3)), (2, 2, 1))
WORLD = 135 + 25 * _FIELD / _FIELD.std()
SHAKE = 22 * ndimage.gaussian_filter1d(np.random.default_rng(1).normal(size=(200, 2)), 5, axis=0)
# For each frame: how far the view is from the middle of the world's left part, and its scale.
PATHS = {
    "hand-held": lambda time: (*SHAKE[time], 1.0),
    "pan": lambda time: (0, 1.3 * time, 1.0),
    "zoom": lambda time: (0, 0, 1.6 * 0.995**time),
    "pan between rests": lambda time: (0, 1.5 * np.clip(time - 70, 0, 40), 1.0),
}


def view(down, across, scale):
    places = 100 + down + scale * (Y - HEIGHT / 2), 100 + across + scale * (X - WIDTH / 2)
    return np.stack([ndimage.map_coordinates(WORLD[..., k], places, order=1) for k in range(3)], axis=-1)


def shoot(name, n_frames=150):
    backgrounds = np.stack([view(*PATHS[name](time)) for time in range(n_frames)])
    return *film(n_frames, backgrounds.__getitem__), backgrounds


@pytest.mark.parametrize("name", PATHS)
def test_masks_and_backgrounds(name):
    frames, truth, backgrounds = shoot(name)
    result = separate(frames)
    assert result.f_measure(truth) > 0.94
    assert np.abs(result.backgrounds - backgrounds).mean() < 2
    assert np.abs(frames - result.backgrounds - result.outliers)[result.masks].max() <= 0.51
    assert np.mean(result.outliers[~result.masks] != 0) < 0.005
    assert result.stored["trusted"].all()


def test_the_stored_transforms_follow_the_true_path():
    transforms = separate(shoot("hand-held", 60)[0]).stored["transform"].values
    middles = np.linalg.inv(transforms[0]) @ transforms @ (WIDTH / 2, HEIGHT / 2, 1)
    shifts = (middles[:, :2] / middles[:, 2:] - (WIDTH / 2, HEIGHT / 2))[:, ::-1]
    np.testing.assert_allclose(shifts, SHAKE[:60] - SHAKE[0], atol=0.3)


def test_large_frames_of_floats_with_a_gap():
    frames, truth, backgrounds = (each.repeat(6, 1).repeat(6, 2) for each in shoot("pan", 14))
    frames = frames[..., 0] / np.float32(255)
    frames[:, :5, :5] = np.nan
    result = separate(frames)
    assert result.f_measure(truth) > 0.85
    assert np.abs(255 * result.backgrounds - backgrounds[..., 0]).mean() < 5


def test_a_caption_goes_with_the_camera():
    frames, truth, _ = shoot("pan", 60)
    frames[:, 5:12, 8:40], frames[:, 7:10, 10:38:3], frames[:, -6:] = 0, 255, 0
    assert separate(frames).f_measure(truth) > 0.9


def test_a_large_textured_object_is_not_taken_for_the_camera():
    frames, truth = film(60, lambda _: STILL, lambda time: disc(36, time, 26))
    for time, (frame, mask) in enumerate(zip(frames, truth, strict=True)):
        frame[mask] = (view(0, -time, 1) * RED / 135).clip(0, 255)[mask]
    result = separate(frames)
    assert (result.stored["transform"] == np.eye(3)).all()
    assert result.f_measure(truth) > 0.95


def test_a_model_is_applied_to_frames_that_it_has_not_seen(tmp_path):
    frames, truth, backgrounds = shoot("hand-held", 80)
    pipeline.separate(frames, tmp_path / "model.zarr")
    others, truth = film(40, lambda time: backgrounds[79 - time], lambda time: passer_by(time + 12))
    pipeline.apply(tmp_path / "model.zarr", others, tmp_path / "out.zarr")
    assert np.mean(xr.open_zarr(tmp_path / "out.zarr")["mask"].values != truth) < 0.005


def test_a_few_frames_are_added_at_a_time(tmp_path):
    frames, truth, _ = shoot("pan", 44)
    for count in (40, 41, 44):
        np.save(tmp_path / "pan.npy", frames[:count])
        pipeline.separate(tmp_path / "pan.npy", tmp_path / "out.zarr")
    assert np.mean(xr.open_zarr(tmp_path / "out.zarr")["mask"].values[40:] != truth[40:]) < 0.01


def test_a_run_that_is_stopped_at_every_step_gives_the_same_store(tmp_path):
    np.save(tmp_path / "pan.npy", shoot("pan", 90)[0])
    pipeline.separate(tmp_path / "pan.npy", tmp_path / "whole.zarr")
    assert separate_in_steps(tmp_path / "pan.npy", tmp_path / "out.zarr") > 3
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "out.zarr"), xr.open_zarr(tmp_path / "whole.zarr"))
    pipeline.verify(tmp_path / "out.zarr")
