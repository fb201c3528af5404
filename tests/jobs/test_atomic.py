import errno
import os
import sys
from contextlib import nullcontext

import pytest

from ormf.pipeline.store.atomic import replacing

fcntl = pytest.importorskip("fcntl")


@pytest.mark.parametrize(
    ("error", "expected"), [(0, ["full"]), (errno.ENOTSUP, ["full", "fsync"]), (errno.EIO, None)]
)
def test_macos_flushes_the_drive_s_cache_where_it_can(tmp_path, monkeypatch, error, expected):
    def flush(descriptor, command):
        calls.append({51: "full"}[command])
        if error:
            raise OSError(error, os.strerror(error))

    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", flush)
        patch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
        with (
            pytest.raises(OSError) if expected is None else nullcontext(),
            replacing(tmp_path / "file") as file,
        ):
            file.write(b"new")
    assert (calls if (tmp_path / "file").exists() else None) == expected
