"""The inputs of the stores in `format-1.tar.xz` and `format-2.tar.xz`, which earlier releases wrote.

They come from NumPy's legacy generator, whose stream never changes.
"""

from contextlib import suppress

import numpy as np
import pandas as pd
import scipy.sparse
from PIL import Image

from ormf.pipeline import denoise, events, networks

MATRIX_OPTIONS = {"matrix": {}, "nonneg": {"nonneg": True}, "exact": {"rank": 2, "exact": (0.01, 3.0)}}
SAMPLED = {
    "image": lambda store: denoise("noisy.png", "restored.png", store=store, rank=16, patch_size=4),
    "network": lambda store: networks.learn("clubs.csv", store, rank=4, motif_size=5),
}


def matrix():
    """The noisy matrix, and the clean one."""
    rng = np.random.RandomState(0)
    clean = rng.randint(1, 9, (300, 2)) @ rng.randint(0, 9, (2, 24))
    return (clean + rng.randint(-1, 2, clean.shape)).astype(np.float32), clean


def write_days(folder, days):
    """The matrix as tables of 50 rows."""
    folder.mkdir(exist_ok=True)
    times = pd.date_range("2020-01-01", periods=300, freq="min", name="time")
    table = pd.DataFrame(matrix()[0], times, [f"s{number}" for number in range(24)]).assign(Shift="early")
    for day in days:
        table[50 * day : 50 * day + 50].to_csv(folder / f"day-{day}.csv")
    return folder


def video():
    """The frames, and the mask of a square that crosses them."""
    rng = np.random.RandomState(0)
    y, x = np.mgrid[:24, :32]
    frames = 60 + 3 * x + 2 * y + rng.randint(-2, 3, (90, 24, 32))
    masks = np.array([(abs(x - frame % 30) < 4) & (abs(y - 12) < 4) for frame in range(90)])
    return np.where(masks, 250, frames).astype(np.uint8), masks


def write_image(path):
    """Returns the image without its impulses."""
    rng, (y, x) = np.random.RandomState(0), np.mgrid[:24, :24]
    clean = (128 + 90 * np.sin(x / 3 + y / 7)).astype(np.uint8)
    Image.fromarray(np.where(rng.random_sample(clean.shape) < 0.1, 255, clean).astype(np.uint8)).save(path)
    return clean


def write_graph(path):
    """Three clubs of ten."""
    club = np.arange(30) // 10
    chance = np.where(club[:, None] == club, 0.8, 0.02)
    edges = np.argwhere(np.triu(np.random.RandomState(0).random_sample(chance.shape) < chance, 1))
    np.savetxt(path, edges, "%d", ",", header="source,target", comments="")
    return path


class StopEarly(events.Listener):
    def progress(self, progress):
        if progress.phase == "learning":
            events.stop_requested.set()


def stop_early(job, *paths, **options):
    with suppress(events.Stopped), events.listening(StopEarly()):
        job(*paths, **options)
    events.stop_requested.clear()


def counts():
    rng = np.random.RandomState(0)
    return rng.poisson(rng.dirichlet([0.3] * 2, 300) @ rng.dirichlet([0.2] * 40, 2) * 60).astype(np.float32)


FORMAT_2 = {
    **{name: (matrix()[0], options) for name, options in MATRIX_OPTIONS.items()},
    "sparse-codes": (matrix()[0], {"rank": 3, "sparsity": 0.5}),
    "counts": (scipy.sparse.csr_array(counts()), {"noise": "poisson"}),
    "tensor": (matrix()[0].reshape(-1, 4, 6), {"tensor": True}),
}
