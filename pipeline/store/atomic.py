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
def _renaming(path: Path) -> Iterator[IO[bytes]]:
    """A new file, which takes the place of `path` unless there is an error. It is never more readable than the old."""
    folder, mode = os.path.dirname(path), None  # noqa: PTH120 - pathlib would hold the GIL for longer than all the rest
    draft = f"{folder or '.'}/.{secrets.token_hex(8)}{UNFINISHED}"
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        if not os.access(folder, os.F_OK):
            make_folder(path.parent)
    file = open(draft, "xb")  # noqa: PTH123, SIM115
    try:
        with file:
            if mode is not None:
                Path(draft).chmod(mode | 0o600)
            yield file
        if mode is not None:
            Path(draft).chmod(mode)
        os.replace(draft, path)  # noqa: PTH105
    except BaseException:
        Path(draft).unlink(missing_ok=True)
        raise


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """An empty file to write, which takes the place of `path` once it is complete and on the disk.

    Even if the power fails, `path` is then the old file or the new. `sync_folder` settles which.
    """
    with _renaming(path) as file:
        yield file
        file.flush()
        sync(file.fileno())


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """`replacing`, for a library that opens the file itself."""
    with _renaming(path) as file:
        file.close()
        yield (draft := Path(file.name))
        with draft.open("r+b") as written:
            sync(written.fileno())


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
