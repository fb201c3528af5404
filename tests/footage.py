"""Generated footage with its true masks, and `separate` with segments short enough for it."""

import tempfile
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np
from scipy import ndimage

from ormf import pipeline
from ormf.pipeline.api import open_run
from ormf.pipeline.engine import loop
from ormf.pipeline.jobs import video as video_job
from ormf.video.settings import VideoSettings

HEIGHT, WIDTH = 72, 96
Y, X = np.mgrid[:HEIGHT, :WIDTH]
RED, BLUE = (210, 40, 50), (30, 60, 200)


@dataclass
class Result:
    masks: np.ndarray
    backgrounds: np.ndarray
    outliers: np.ndarray
    stops: list
    stored: object
    alerts: tuple

    def f_measure(self, truth, frames=slice(None)):
        found, truth = self.masks[frames], truth[frames]
        return 2 * (found & truth).sum() / (found.sum() + truth.sum())


def separate(frames, **options):
    short = partial(VideoSettings, segment_frames=64, look_ahead=128)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(video_job, "VideoSettings", short):
        outcome = pipeline.separate(frames, f"{folder}/out.zarr", **options)
        stored = pipeline.open_result(f"{folder}/out.zarr").load()
    values = (stored[name].values if name in stored else None for name in ("mask", "low_rank", "outliers"))
    return Result(*values, stored["learned_samples"].values.tolist(), stored, outcome.alerts)


def separate_in_steps(input, output):
    """A new run for each step. Returns how many it took."""
    with mock.patch.object(loop, "COMMIT_SECONDS", 0.0):
        for count in range(1, 100):
            with closing(open_run("separate", input, output)) as run:
                if run.advance():
                    return count
    raise AssertionError("the run does not end")


def scenery(seed=0, size=2.0):
    rng = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(rng.normal(size=(HEIGHT, WIDTH, 3)), (size, size, 1))
    return 135 + 22 * field / field.std() + rng.normal(0, 3, (HEIGHT, WIDTH, 1))


def disc(y, x, radius=10):
    return radius**2 >= (Y - y) ** 2 + (X - x) ** 2


def passer_by(time):
    return disc(40, 2 * time % (WIDTH + 40) - 20)


def film(n_frames, background, where=passer_by, colour=RED, noise=2.0):
    rng = np.random.default_rng(1)
    truth = np.stack([where(time) for time in range(n_frames)])
    frames = np.stack([background(time) for time in range(n_frames)]).astype(np.float32)
    frames[truth] = colour
    frames += noise * rng.standard_normal(frames.shape, np.float32)
    return np.rint(frames).clip(0, 255).astype(np.uint8), truth


STILL = scenery()
