"""Measure `ormf denoise` against median filters.

    python benchmarks/images.py quality FOLDER      PSNR on every PNG in FOLDER, such as Set12
    python benchmarks/images.py speed IMAGE         time against OpenCV's non-local means
    python benchmarks/images.py large IMAGE         time and peak memory on IMAGE tiled to --side pixels

Set12 was collected by Zhang and others (2017).
"""

from __future__ import annotations

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy import ndimage

from ormf.patches.picture import Picture
from ormf.patches.restoration import cosine_dictionary
from ormf.pipeline.jobs.images.denoising import denoise

KINDS = ("salt and pepper", "random values")


def corrupt(clean: np.ndarray, kind: str, rate: float, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    impulses = (
        255 * rng.integers(0, 2, clean.shape) if kind == KINDS[0] else rng.integers(0, 256, clean.shape)
    )
    return np.where(rng.random(clean.shape) < rate, impulses, clean).astype(np.uint8)


def psnr(image: np.ndarray, clean: np.ndarray) -> float:
    error = np.mean(np.square(image.astype(float) - clean))
    return float(10 * np.log10(255**2 / error)) if error else np.inf


def median(image: np.ndarray, side: int = 3) -> np.ndarray:
    return ndimage.median_filter(image, side, axes=(0, 1))


def adaptive_median(image: np.ndarray, widest: int = 7) -> np.ndarray:
    """Hwang and Haddad (1995): widen the window until its median is no extreme; replace only extremes."""
    result, waiting = image.copy(), np.ones(image.shape, bool)
    for side in range(3, widest + 1, 2):
        low, high = (
            extreme(image, side, axes=(0, 1)) for extreme in (ndimage.minimum_filter, ndimage.maximum_filter)
        )
        middle = median(image, side)
        settled = waiting & (((low < middle) & (middle < high)) | (side == widest))
        result = np.where(settled & ((image == low) | (image == high)), middle, result)
        waiting &= ~settled
    return result


def with_cosines(image: np.ndarray) -> np.ndarray:
    """The same restoration with nothing learned."""
    pixels = np.atleast_3d(image)
    size = 6 if image.ndim == 2 else 5
    return (
        Picture(pixels, None, size)
        .restored(cosine_dictionary(size, pixels.shape[2]), 512)
        .reshape(image.shape)
    )


def with_ormf(image: np.ndarray, **options: Any) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        Image.fromarray(image).save(f"{folder}/in.png")
        denoise(f"{folder}/in.png", f"{folder}/out.png", **options)
        return np.array(Image.open(f"{folder}/out.png"))


def quality(folder: Path, rates: list[float]) -> None:
    images = [np.array(Image.open(path)) for path in sorted(folder.glob("*.png"))]
    methods = {
        "3×3 median": median,
        "Adaptive median": adaptive_median,
        "Cosines": with_cosines,
        "ormf": with_ormf,
    }
    print(f"Mean PSNR in dB over {len(images)} images\n")
    print("| Noise |", " | ".join(methods), "| Gain over median | Least gain |\n|" + " --- |" * 7)
    for rate in rates:
        for kind in KINDS:
            scores = defaultdict(list)
            for seed, clean in enumerate(images):
                noisy = corrupt(clean, kind, rate, seed)
                for name, method in methods.items():
                    scores[name].append(psnr(method(noisy), clean))
            gains = np.subtract(scores["ormf"], scores["3×3 median"])
            figures = [*map(np.mean, scores.values()), gains.mean(), gains.min()]
            print(
                f"| {rate:.0%} {kind} |", " | ".join(f"{figure:.2f}" for figure in figures), "|", flush=True
            )
    returned = [(with_ormf(clean), clean) for clean in images]
    changed = [np.mean(result != clean) for result, clean in returned]
    print(
        f"\nClean images: {changed.count(0)} of {len(images)} come back identical; "
        f"at most {max(changed):.4%} of the values change, "
        f"and the lowest PSNR is {min(psnr(*pair) for pair in returned):.1f} dB"
    )


def speed(path: Path) -> None:
    import cv2

    noisy = corrupt(np.array(Image.open(path).convert("L")), KINDS[0], 0.1, 0)
    seconds = {}
    for name, method in {"ormf": with_ormf, "fastNlMeansDenoising": cv2.fastNlMeansDenoising}.items():
        method(noisy)  # loads libraries and compiled kernels
        runs = []
        for _ in range(3):
            start = time.perf_counter()
            method(noisy)
            runs.append(time.perf_counter() - start)
        seconds[name] = float(np.median(runs))
        print(f"{name}: {seconds[name]:.3f} s, the median of 3, on {noisy.shape[1]}×{noisy.shape[0]}")
    print(f"Ratio: {seconds['ormf'] / seconds['fastNlMeansDenoising']:.1f}")


def large(path: Path, side: int, memory: str) -> None:
    small = np.array(Image.open(path))
    padding = [(0, max(side - length, 0)) for length in small.shape[:2]] + [(0, 0)] * (small.ndim - 2)
    clean = np.pad(small, padding, "symmetric")[:side, :side]
    noisy = np.stack([corrupt(row, KINDS[0], 0.1, seed) for seed, row in enumerate(clean)])
    script = "import sys, ormf.pipeline.images as i; i.denoise(*sys.argv[1:3], memory=sys.argv[3])"
    with tempfile.TemporaryDirectory() as folder:
        Image.fromarray(noisy).save(f"{folder}/in.png", compress_level=1)
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-c", script, f"{folder}/in.png", f"{folder}/out.png", memory], check=True
        )
        seconds = time.perf_counter() - start
        restored = np.array(Image.open(f"{folder}/out.png"))
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
    print(
        f"{side}×{side} within {memory}: {seconds:.0f} s, peak {peak:.0f} MB, {psnr(restored, clean):.2f} dB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["quality", "speed", "large"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--rates", type=float, nargs="+", default=[0.1])
    parser.add_argument("--side", type=int, default=8000)
    parser.add_argument("--memory", default="1GB")
    given = parser.parse_args()
    if given.measure == "quality":
        quality(given.data, given.rates)
    elif given.measure == "speed":
        speed(given.data)
    else:
        large(given.data, given.side, given.memory)


if __name__ == "__main__":
    main()
