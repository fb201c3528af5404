"""Index arithmetic for reading a range of a flattened array."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence

Box = tuple[slice, ...]

# One task reads about this much: enough to hide its overhead, little enough to have a few in flight.
TILE_BYTES = 4 << 20
PAGE_BYTES = 4096  # the least that a disk reads


def extent(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def boxes(start: int, stop: int, shape: Sequence[int]) -> Iterator[tuple[slice, Box]]:
    """Cut positions `start:stop` of a C-ordered array into boxes, each with its place within that range."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    at = start
    while at < stop:
        axis = next(a for a, stride in enumerate(strides) if at % stride == 0 and at + stride <= stop)
        corner = [at // stride % size for stride, size in zip(strides, shape, strict=True)]
        steps = min((stop - at) // strides[axis], shape[axis] - corner[axis])
        sides = [1] * axis + [steps, *shape[axis + 1 :]]
        end = at + steps * strides[axis]
        yield slice(at - start, end - start), tuple(map(_side, corner, sides))
        at = end


def tiles(box: Box, chunks: Sequence[int], most_values: int) -> Iterator[Box]:
    """Cut a box along chunk edges into tiles of at most `most_values`, or of one chunk if that is more."""
    sides = list(chunks)
    for axis in reversed(range(len(box))):
        spanned = -(-box[axis].stop // chunks[axis]) - box[axis].start // chunks[axis]
        sides[axis] *= max(1, min(spanned, most_values // math.prod(sides)))
    cuts = [
        [
            slice(max(at, side.start), min(at + step, side.stop))
            for at in range(side.start - side.start % chunk, side.stop, step)
        ]
        for side, chunk, step in zip(box, chunks, sides, strict=True)
    ]
    return itertools.product(*cuts)


def overlaps(starts: Sequence[int], rows: slice) -> Iterator[tuple[int, slice]]:
    """The blocks under `rows`, each with the range of its own rows. `starts` ends with the last block's end."""
    for block in range(bisect.bisect_right(starts, rows.start) - 1, bisect.bisect_left(starts, rows.stop)):
        first, end = max(rows.start, starts[block]), min(rows.stop, starts[block + 1])
        if first < end:
            yield block, slice(first - starts[block], end - starts[block])


def overlap(one: Box, other: Box) -> Box:
    return tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))


def within(inner: Box, outer: Box) -> Box:
    """Where `inner` lies in an array that holds `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))


def stored_together(shape: Sequence[int], chunks: Sequence[int]) -> int:
    """The shortest run of C-ordered positions that takes in whole chunks."""
    for axis, (size, chunk) in enumerate(zip(shape, chunks, strict=True)):
        if min(size, chunk) > 1:
            return min(size, chunk) * math.prod(shape[axis + 1 :])
    return 1


def _side(start: int, length: int) -> slice:
    return slice(start, start + length)
