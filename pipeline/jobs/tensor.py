"""What `factorize --tensor` adds to a matrix job: the shape that the learner is given, and the stored factors."""

from __future__ import annotations

import math
import re

import numpy as np

from ormf.errors import OrmfError
from ormf.learner.constraints.outer import factors_of
from ormf.pipeline.sources import Layout
from ormf.pipeline.store.arrays import Slot
from ormf.pipeline.store.schema import Variable, folded


def feature_shape(layout: Layout) -> tuple[int, ...]:
    if sum(size > 1 for size in layout.features.values()) < 2:
        found = " × ".join(f"{size:,} {dim}" for dim, size in layout.features.items())
        raise OrmfError(
            f"A tensor needs two or more feature dimensions, and a sample here is {found}; "
            "drop --tensor, or check --var and --sample-dim."
        )
    return tuple(layout.features.values())


def extra_bytes(shape: tuple[int, ...] | None, rank: int) -> int:
    """Fitting factors takes several matrices for each index of a dimension, and sums over the longest."""
    return 8 * rank**2 * (8 * max(*shape, 512) + 4 * math.prod(shape) // max(shape)) + 2**26 if shape else 0


def factor_variables(layout: Layout) -> dict[str, Variable]:
    found: dict[str, Variable] = {}
    for dim in layout.features:
        name = "factor_" + re.sub(r"[^\w-]", "_", dim)
        while folded(f"{name}_history") in map(folded, found):
            name += "_"
        description = f"every version of the atoms' factors along {dim}"
        found[f"{name}_history"] = Variable("version", ("atom", dim), "float32", description, latest=name)
    return found


def write_factors(slots: dict[str, Slot], layout: Layout, dictionary: np.ndarray) -> None:
    factors = factors_of(dictionary.astype(np.float64), feature_shape(layout))
    for name, factor in zip(factor_variables(layout), factors, strict=True):
        slots[name].write(factor.T[None].astype(np.float32))
