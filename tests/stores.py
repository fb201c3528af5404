"""Small helpers for tests that run jobs."""

import errno
import sys
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import xarray as xr
import zarr
from hypothesis import HealthCheck, Phase, settings

from ormf.pipeline import events
from ormf.pipeline.store import places

ORMF = [sys.executable, "-P", "-m", "ormf.flows"]


def save(path, data, rows=256):
    zarr.create_array(str(path), data=data, chunks=(rows, *data.shape[1:]), overwrite=True)
    return str(path)


def grow(path, rows):
    zarr.open_array(str(path), mode="r+").append(rows)


def load(path):
    """With plain xarray, as a user without ormf would."""
    return xr.open_zarr(str(path), chunks=None).load()


def rebuilt(result):
    atoms = result.dictionary_history.values[result.dictionary_version.values]
    return np.einsum("ik,ik...->i...", result.codes.values, atoms)


def assert_same_arrays(first, second):
    xr.testing.assert_equal(load(first), load(second))


def snapshot(path):
    return {str(file): file.read_bytes() for file in Path(path).rglob("*") if file.is_file()}


class Killed(BaseException):
    pass


class KillAfter(events.Listener):
    """Ends a run between two commits, after `stretches` of them."""

    def __init__(self, stretches):
        self.left = stretches

    def stretch(self, work):
        if not self.left:
            raise Killed
        self.left -= 1
        return work()


@contextmanager
def dying_at_write(number, error=Killed):
    """From this write on, nothing more reaches the disk."""
    writes, write = count(), places.write_durably

    def faulty(path, data):
        if next(writes) >= number:
            raise error
        write(path, data)

    with patch.object(places, "write_durably", faulty):
        yield


def disk_full():
    return OSError(errno.ENOSPC, "No space left on device")


def as_test(machine, runs, steps):
    """Each step of such a state machine is a whole job, too slow for Hypothesis to shrink a failure."""
    slow = {"phases": [Phase.generate], "suppress_health_check": list(HealthCheck)}
    machine.TestCase.settings = settings(max_examples=runs, stateful_step_count=steps, **slow)
    return machine.TestCase
