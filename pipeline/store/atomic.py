"""Writing a file whole or not at all."""

from __future__ import annotations

import errno
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

UNFINISHED = ".partial"


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """An empty file to write, which takes the place of `path` once it is complete and on the disk.

    Even if the power fails, `path` is then the old file or the new. `sync_folder` settles which.
    """
    make_folder(path.parent)
    draft = path.with_name(f".{secrets.token_hex(8)}{UNFINISHED}")
    try:
        draft.touch(exist_ok=False)
        if path.exists():  # no more readable than the old file, from its first byte on
            draft.chmod(path.stat().st_mode | 0o600)
        yield draft
        with draft.open("r+b") as file:
            if path.exists():
                draft.chmod(path.stat().st_mode)
            sync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """`drafting`, as an open file."""
    with drafting(path) as draft, draft.open("wb") as file:
        yield file


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def sync(descriptor: int) -> None:
    """On macOS, fsync leaves the data in the drive's own cache. Its network disks may know nothing better."""
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY):
                raise
    os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)
