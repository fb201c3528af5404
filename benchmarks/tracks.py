"""The IDF1 of `export tracks.csv`, and the events, crossings and stores of real clips.

    python benchmarks/tracks.py           generated scenes, beside trackpy on the same masks
    python benchmarks/tracks.py FOLDER    walkers.mp4 with walkers.csv, cars.mp4 and road.mp4

In generated scenes a position agrees with the truth within a particle's radius, or a walker's width. trackpy links
the centroids of the masks' regions, and is given its best search range and memory for each scene, with or without
prediction. walkers.csv has `frame`, `person`, `left`, `top`, `width` and `height`, and a position agrees inside a box.
"""

import itertools
import sys
import tempfile
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import trackpy
from scipy import ndimage
from scipy.optimize import linear_sum_assignment
from support import row

# isort: split
from known_paths import idf1, particles, street

from ormf.pipeline import export, open_result, separate

SEEDS = range(10, 15)
LINES = {"cars": "a:0,216,768,216", "road": "a:200,200,640,200", "walkers": "a:560,0,560,576"}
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


def box_idf1(people: pd.DataFrame, tracks: pd.DataFrame) -> float:
    pairs = people.merge(tracks[["track", "frame", "x", "y"]], on="frame")
    inside = pairs.query("left <= x <= left + width and top <= y <= top + height")
    agreed = pd.crosstab(inside["person"], inside["track"]).to_numpy()
    return 2 * float(agreed[linear_sum_assignment(agreed, maximize=True)].sum()) / (len(people) + len(tracks))


def real_clips(data: Path) -> None:
    row("Clip", "IDF1", "Events", "Crossings", "Alerts", "File, MB", "Store, MB", "Of that, outliers; state")
    for name, line in LINES.items():
        with tempfile.TemporaryDirectory() as folder:
            clip, store = data / f"{name}.mp4", Path(folder, "out.zarr")
            alerts = separate(clip, store).alerts
            export(store, f"{folder}/tracks.csv")
            tracks, truth = pd.read_csv(f"{folder}/tracks.csv"), clip.with_suffix(".csv")
            score = box_idf1(pd.read_csv(truth), tracks) if truth.exists() else ""
            crossings = export(store, f"{folder}/crossings.csv", line=line).facts["Line a"]
            sizes = (
                megabytes(clip),
                megabytes(store),
                f"{megabytes(store / 'outliers')}; {megabytes(store / 'state')}",
            )
            row(name, score, tracks["track"].nunique(), crossings, len(alerts), *sizes)


def megabytes(path: Path) -> float:
    """A file with two names counts once."""
    files = {each.stat().st_ino: each.stat().st_size for each in [path, *path.rglob("*")] if each.is_file()}
    return round(sum(files.values()) / 1e6, 1)


def generated_scenes() -> None:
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
    real_clips(Path(sys.argv[1])) if sys.argv[1:] else generated_scenes()
