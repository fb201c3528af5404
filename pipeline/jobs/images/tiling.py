"""The ways to cut an image into tiles, and the memory that each takes."""

from __future__ import annotations

from collections.abc import Iterator

from ormf.kernels.threads import thread_count
from ormf.patches.restoration import margin
from ormf.pipeline.jobs.images.loading import ImageFile
from ormf.pipeline.jobs.sampled import learning_bytes

_TILE_VALUE = 130  # about thirty float32 arrays over a tile are alive at once
_SIDES = (512, 384, 256, 128)
_COMPILER_BYTES = 120_000_000  # the part of the libraries that is not in use before the first kernel runs


def _reading(file: ImageFile) -> int:
    """The decoder's copy, and two more on the way from it to an array."""
    return file.codec_bytes + 2 * file.n_bytes


def tilings(
    file: ImageFile,
    mask: ImageFile | None,
    teacher: ImageFile | None,
    size: int,
    rank: int,
    writes_outliers: bool,
) -> Iterator[tuple[tuple[int, int], int]]:
    """A tile's side and a number of threads, the fastest first."""
    n_features = size * size * file.channels
    holes = file.n_pixels if mask else 0
    reading = max(
        _reading(file) + holes, *(_reading(each) + holes for each in (mask or file, teacher or file))
    )
    writing = file.codec_bytes + holes + file.n_bytes * (1 + (writes_outliers or file.has_alpha))
    learning = max(file.n_bytes, (teacher or file).n_bytes) + holes + learning_bytes(n_features, rank)
    fixed = max(reading - (0 if teacher else _COMPILER_BYTES), writing, learning)
    products = 2 * n_features**2 * max(rank, n_features)  # three of them while they are made
    for threads in range(thread_count(), 0, -1):
        # An image that would leave threads idle is cut finer, though its margins then cost more.
        busy = [side for side in _SIDES if side <= 256 or file.n_pixels >= threads * side**2]
        for side in busy if threads == 1 else busy[:-1]:
            span = max(side + 2 * margin(size) + size, 256)
            tile = min(span, file.height) * min(span, file.width) * file.channels * _TILE_VALUE
            restoring = 2 * file.n_bytes + holes + threads * (tile + 256 * n_features**2) + 3 * products
            yield (side, threads), max(fixed, restoring)
