"""What the tests of every format share."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ormf.errors import OrmfError
from ormf.pipeline.sources import open_source


def values(input, **options):
    with open_source(input, **options) as source:
        return source.read(0, source.layout.n_samples)


def coords(source):
    steps = source.layout.samples[source.layout.sample_dim]
    return {name: variable.values for name, variable in source.sample_coords(0, steps).items()}


def check(input, expected, **options):
    """Whole, by rows, and in blocks from several threads, the input reads as `expected`. Returns its source."""
    expected = np.asarray(expected).reshape(len(expected), -1)
    n, d = expected.shape
    random = np.random.default_rng(0)
    with open_source(input, **options) as source:
        assert (source.layout.n_samples, source.layout.n_features) == (n, d)
        whole = source.read(0, n)
        assert whole.dtype == source.layout.dtype
        assert whole.flags.c_contiguous
        expected = expected.astype(whole.dtype)
        np.testing.assert_array_equal(whole, expected)

        def compare(rows, columns):
            np.testing.assert_array_equal(source.read(*rows), expected[slice(*rows)])
            found = source.read(*rows, slice(*columns))
            np.testing.assert_array_equal(found, expected[slice(*rows), slice(*columns)])

        ranges = [np.sort(random.integers(0, size + 1, (5, 2))).tolist() for size in (n, d)]
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(compare, *ranges))
        rows = np.unique(random.integers(0, n, 7))
        np.testing.assert_array_equal(source.read_rows(rows), expected[rows])
        source.found_coords = coords(source)
    return source


def refused(input, pattern, **options):
    with pytest.raises(OrmfError, match=pattern) as caught:
        values(input, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def age(path, seconds):
    """Make a file, or everything in a folder, older."""
    for file in path.rglob("*") if path.is_dir() else [path]:
        then = file.stat().st_mtime - seconds
        os.utime(file, (then, then))
