"""Score the masks of `ormf separate` beside OpenCV's subtractors, and SuBSENSE where pybgs is installed.

    python benchmarks/video_quality.py FOLDER [--only ormf MOG2]
    python benchmarks/video_quality.py FOLDER/highway --crops

FOLDER holds sequences, each with `input/` and `groundtruth/`, where a frame and its mask share the last
number in their names. That is the layout of CDnet (Goyette and others, 2012); SBI (Maddalena and Petrosino,
2015) has masks by Wang, Luo and Jodoin (2017). In a mask 255 is foreground, 0 and 50 (shadow) are background,
and other values are ignored. F = 2 TP / (2 TP + FP + FN), with the counts summed over a sequence.

--crops films the labelled part of a sequence through a window of 70% of its size: still, hand-held and panning.
"""

from __future__ import annotations

import argparse
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import zarr
from scipy import ndimage

from ormf.pipeline import separate

Method = Callable[[list[Path]], Iterator[np.ndarray]]


def numbered(folder: Path) -> dict[int, Path]:
    images = (path for path in folder.iterdir() if path.suffix.lower() in (".png", ".jpg", ".jpeg", ".bmp"))
    return dict(sorted((int(re.findall(r"\d+", path.stem)[-1]), path) for path in images))


def ormf_masks(frames: list[Path]) -> Iterator[np.ndarray]:
    with tempfile.TemporaryDirectory() as scratch:
        separate(frames[0].parent, f"{scratch}/out.zarr", keep="masks")
        masks = zarr.open_array(f"{scratch}/out.zarr/mask", mode="r")
        for start in range(0, len(frames), 64):
            yield from np.asarray(masks[start : start + 64])


def peer_masks(make: Callable[[], Any], frames: list[Path]) -> Iterator[np.ndarray]:
    """With default settings, then a 5×5 median. Shadows count as foreground, which suits the peers better."""
    subtractor = make()
    for path in frames:
        mask = subtractor.apply(cv2.imread(str(path)))
        yield cv2.medianBlur(np.atleast_3d(mask)[..., 0].copy(), 5) > 0


def methods() -> dict[str, Method]:
    peers: dict[str, Callable[[], Any]] = {
        "MOG2": cv2.createBackgroundSubtractorMOG2,
        "KNN": cv2.createBackgroundSubtractorKNN,
    }
    if hasattr(cv2, "bgsegm"):  # in opencv-contrib-python-headless
        peers["GSOC"] = cv2.bgsegm.createBackgroundSubtractorGSOC
    if find_spec("pybgs"):
        import pybgs

        peers["SuBSENSE"] = pybgs.SuBSENSE
    return {"ormf": ormf_masks} | {name: partial(peer_masks, make) for name, make in peers.items()}


def f_measure(masks: Iterable[np.ndarray], truths: list[Path | None]) -> float:
    hits = errors = 0
    for mask, path in zip(masks, truths, strict=True):
        if path:
            truth = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
            hits += np.count_nonzero(mask & (truth == 255))
            errors += np.count_nonzero(np.where(mask, (truth == 0) | (truth == 50), truth == 255))
    return 2 * hits / (2 * hits + errors) if hits or errors else 1.0


def crops(sequence: Path, scratch: Path) -> Iterator[Path]:
    frames, truths = numbered(sequence / "input"), numbered(sequence / "groundtruth")
    size = np.array(cv2.imread(str(frames[min(truths)])).shape[1::-1])
    window = (0.7 * size).astype(int)
    room = np.append(size - window, 0)
    shake = ndimage.gaussian_filter1d(np.random.default_rng(0).normal(size=(len(truths), 3)), 4, axis=0)
    places = {  # of the window's corner, and its angle
        "still": np.tile(room / 2, (len(truths), 1)),
        "hand-held": room / 2 + shake / shake.std(axis=0) * (0.02 * size[0], 0.02 * size[0], 0.01),
        "pan": np.linspace(room * (0, 0.5, 0), room * (1, 0.5, 0), len(truths)),
    }
    for name, path in places.items():
        folder = scratch / f"{sequence.name}, {name}"
        for part, images, flags in (
            ("input", frames, cv2.INTER_LINEAR),
            ("groundtruth", truths, cv2.INTER_NEAREST),
        ):
            (folder / part).mkdir(parents=True)
            for number, (x, y, angle) in zip(truths, path, strict=True):
                motion = np.array([[np.cos(angle), -np.sin(angle), x], [np.sin(angle), np.cos(angle), y]])
                image = cv2.imread(str(images[number]))
                seen = cv2.warpAffine(
                    image, motion, window, None, flags | cv2.WARP_INVERSE_MAP, cv2.BORDER_REPLICATE
                )
                cv2.imwrite(str(folder / part / f"{number:06}.png"), seen)
        yield folder


def main() -> None:
    known = methods()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=list(known), default=list(known))
    parser.add_argument("--crops", action="store_true", help="score a moving window on each sequence")
    arguments = parser.parse_args()
    sequences = sorted(path.parent for path in arguments.folder.rglob("groundtruth") if path.is_dir())
    if not sequences:
        parser.error(f"{arguments.folder} holds no sequence with input/ and groundtruth/")

    print(f"| Sequence | {' | '.join(arguments.only)} |\n|{' --- |' * (len(arguments.only) + 1)}")
    scores = []
    scratch = tempfile.TemporaryDirectory()
    if arguments.crops:
        sequences = [crop for sequence in sequences for crop in crops(sequence, Path(scratch.name))]
    for sequence in sequences:
        frames, truths = numbered(sequence / "input"), numbered(sequence / "groundtruth")
        paired = [truths.get(number) for number in frames]
        scores.append([f_measure(known[name](list(frames.values())), paired) for name in arguments.only])
        print(f"| {sequence.name} | {' | '.join(f'{score:.3f}' for score in scores[-1])} |", flush=True)
    print(f"| **mean** | {' | '.join(f'{score:.3f}' for score in np.mean(scores, axis=0))} |")
    scratch.cleanup()


if __name__ == "__main__":
    main()
