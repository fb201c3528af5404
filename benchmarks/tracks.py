"""The IDF1 of `export tracks.csv` on generated scenes, beside trackpy on the same masks.

python benchmarks/tracks.py

A position agrees with the truth within a particle's radius, or a walker's width. trackpy links the centroids
of the masks' regions, and is given its best search range and memory for each scene, with or without prediction.
"""

import itertools
import tempfile
import warnings
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd
import trackpy
from scipy import ndimage
from support import row

# isort: split
from known_paths import idf1, particles, street

from ormf.pipeline import export, open_result, separate

SEEDS = range(10, 15)
SCENES = {
    "street": (street, 10),
    "street with a pillar, 24 pixels wide": (partial(street, post=24), 10),
    "60 particles that drift, 1.5 pixels a frame on each axis": (particles, 3.5),
    "the same at 3 pixels": (partial(particles, drift=3), 3.5),
    "60 Brownian particles, steps of 1 pixel": (partial(particles, drift=0, diffusion=1), 3.5),
    "the same with steps of 2": (partial(particles, drift=0, diffusion=2), 3.5),
}


def centroids(masks: np.ndarray) -> pd.DataFrame:
    rows = []
    for frame, mask in enumerate(masks):
        labels, count = ndimage.label(mask, np.ones((3, 3)))
        rows += [(frame, y, x) for y, x in ndimage.center_of_mass(mask, labels, range(1, count + 1))]
    return pd.DataFrame(rows, columns=["frame", "y", "x"])


def trackpy_scores(masks: np.ndarray, paths: np.ndarray, within: float) -> pd.Series:
    scores, points = {}, centroids(masks)
    for setting in itertools.product((False, True), (5, 8, 12, 20), (5, 20)):
        predicts, search_range, memory = setting
        link = trackpy.predict.NearestVelocityPredict().link_df if predicts else trackpy.link
        with suppress(trackpy.SubnetOversizeException):
            linked = link(points, search_range, memory=memory, pos_columns=["y", "x"])
            scores[setting] = idf1(paths, linked[["particle", "frame", "y", "x"]].to_numpy(), within)
    return pd.Series(scores)


def main() -> None:
    trackpy.quiet()
    warnings.filterwarnings("ignore", module="trackpy")
    row("Scene", "ormf, mean", "ormf, worst seed", "trackpy, mean")
    for name, (scene, within) in SCENES.items():
        ours, theirs = [], []
        for frames, _, paths in map(scene, SEEDS):
            with tempfile.TemporaryDirectory() as folder:
                separate(frames, f"{folder}/out.zarr")
                export(f"{folder}/out.zarr", f"{folder}/tracks.csv")
                found = pd.read_csv(f"{folder}/tracks.csv")[["track", "frame", "y", "x"]].to_numpy()
                ours.append(idf1(paths, found, within))
                theirs.append(trackpy_scores(open_result(f"{folder}/out.zarr")["mask"].values, paths, within))
        row(name, float(np.mean(ours)), float(min(ours)), float(pd.DataFrame(theirs).mean().max()))


if __name__ == "__main__":
    main()
