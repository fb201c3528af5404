"""Scenes whose objects have known paths, and the IDF1 of tracks against them.

A scene is a function of a seed. It returns frames, masks, and the paths as rows of (object, frame, y, x).
"""

import numpy as np
from scipy import ndimage
from scipy.optimize import linear_sum_assignment

from ormf.video import scene


def _centre(mask):
    return [each.mean() for each in np.nonzero(mask)]


def street(seed, n_frames=400, height=180, width=240, post=0):
    """The demo's street. `post` is the width of a pillar in front of everything."""
    frames, masks = scene.generate_scene(n_frames, height, width, seed)
    rng, paths, pillar = np.random.default_rng(seed), [], np.s_[..., width // 2 : width // 2 + post]
    scene._street(height, width, rng)  # draws its random numbers first
    for number, mover in enumerate(scene._movers(height, width, rng)):
        for time in range(n_frames):
            mask = np.zeros((height, width), bool)
            mover.draw(np.empty((height, width, 3)), mask, time)
            mask[pillar] = False
            lap = int((mover.start + mover.speed * time) // mover.lap)
            paths += [(1000 * lap + number, time, *_centre(mask))] if mask.any() else []
    frames[(*pillar, slice(None))], masks[pillar] = 70, False
    return frames, masks, np.array(paths)


def particles(seed, n_frames=200, height=240, width=320, drift=1.5, diffusion=0.3, radius=3.5):
    """Sixty like discs that pass through each other and bounce off the walls."""
    rng, room = np.random.default_rng(seed), np.array([height, width]) - 2 * radius - 2
    steps = rng.normal(0, drift, (60, 2)) + rng.normal(0, diffusion, (n_frames, 60, 2))
    free = rng.uniform(0, room, (60, 2)) + steps.cumsum(axis=0)
    places = radius + 1 + room - np.abs(free % (2 * room) - room)
    masks, near = np.zeros((n_frames, height, width), bool), np.mgrid[-8:9, -8:9].reshape(2, -1).T
    for time, centres in enumerate(places):
        pixels = centres.astype(int)[:, None] + near
        masks[time][tuple(pixels[np.linalg.norm(pixels - centres[:, None], axis=2) <= radius].T)] = True
    ground = 180 + ndimage.gaussian_filter(rng.normal(0, 30, (height, width)), 3).astype(np.float32)
    frames = np.where(masks, 60, ground) + 2 * rng.standard_normal(masks.shape, np.float32)
    times, numbers = np.indices(places.shape[:2]).reshape(2, -1)
    return frames.round().astype(np.uint8), masks, np.c_[numbers, times, places.reshape(-1, 2)]


def objects_of(masks):
    """The `objects` variable of perfect masks."""
    objects = np.zeros((len(masks), 64, 5), np.int32)
    for rows, mask in zip(objects, masks, strict=True):
        labels, count = ndimage.label(mask, np.ones((3, 3)))
        rows[:count, 4] = np.bincount(labels.ravel())[1:]
        for row, (y, x) in zip(rows, ndimage.find_objects(labels), strict=False):
            row[:4] = y.start, x.start, y.stop, x.stop
    return objects


def idf1(truth, found, within):
    """Ristani and others, 2016: the F1 of the best pairing of whole paths with whole tracks."""
    (paths, path_of), (tracks, track_of) = (
        np.unique(each[:, 0], return_inverse=True) for each in (truth, found)
    )
    agreed = np.zeros((len(paths), len(tracks)))
    for frame in np.unique(truth[:, 1]):
        here, there = truth[:, 1] == frame, found[:, 1] == frame
        distances = np.linalg.norm(truth[here, None, 2:] - found[there, 2:], axis=2)
        agreed[np.ix_(path_of[here], track_of[there])] += distances <= within
    return 2 * agreed[linear_sum_assignment(agreed, maximize=True)].sum() / (len(truth) + len(found))
