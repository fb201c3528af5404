"""Where a store lives: on a disk, on S3, or anywhere that fsspec can read."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
from filelock import FileLock, Timeout
from zarr.abc.store import Store
from zarr.storage import LocalStore

from ormf.errors import OrmfError
from ormf.pipeline.sources import require
from ormf.pipeline.store.atomic import make_folder, replacing, sync_folder
from ormf.pipeline.store.places.base import RECORD, ROOT, STATES, Place

__all__ = ["RECORD", "ROOT", "STATES", "Folder", "Place", "place_of"]


def write_durably(path: Path, data: bytes | memoryview) -> None:
    with replacing(path) as file:
        file.write(data)


class Folder(Place):
    def __init__(self, path: str) -> None:
        super().__init__(str(Path(path).expanduser().resolve()))

    @property
    def folder(self) -> Path:
        return Path(self.url)

    @property
    def fs(self) -> Any:
        return fsspec.filesystem("file")

    def zarr_store(self) -> Store:
        return LocalStore(self.folder, read_only=True)

    def put(self, key: str, data: bytes | memoryview) -> None:
        write_durably(self.folder / key, data)

    def copy(self, key: str, new_key: str) -> None:
        """A link will do, since no file of a store is ever changed in place."""
        old, new = self.folder / key, self.folder / new_key
        make_folder(new.parent)
        new.unlink(missing_ok=True)
        try:
            new.hardlink_to(old)
        except OSError:  # FAT and some network disks have no links
            self.put(new_key, old.read_bytes())

    def replace_record(self, data: bytes) -> None:
        for folder in (*self.folder.glob("*/"), *self.folder.glob(f"{STATES}/*/")):
            sync_folder(folder)
        self.put(RECORD, data)
        sync_folder(self.folder / STATES)

    def replace_root(self, data: bytes) -> None:
        super().replace_root(data)
        sync_folder(self.folder)

    def delete(self, keys: list[str]) -> None:
        # Not through fsspec, which would read brackets in the path as a pattern.
        for path in (self.folder / key for key in keys):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    def delete_if_empty(self, folder: str) -> None:
        with suppress(OSError):
            (self.folder / folder).rmdir()

    @contextmanager
    def lock(self) -> Iterator[None]:
        """The system releases this lock when its process ends, however it ends."""
        lock = FileLock(self.folder.with_name(f".{self.folder.name}.lock"), timeout=0, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            raise self.second_writer() from None
        except OSError as error:
            raise OrmfError(
                f"Cannot write to {self.label} ({error.strerror}); choose another output."
            ) from None
        try:
            yield
        finally:
            lock.release()


def place_of(location: str | os.PathLike[str]) -> Place:
    text = os.fspath(location)
    protocol, path = fsspec.core.split_protocol(text)
    if protocol in (None, "file", "local"):
        return Folder(path)
    if protocol in ("s3", "s3a"):
        require("s3fs", "s3")
        from ormf.pipeline.store.s3 import Bucket

        return Bucket(text)
    return Place(text)
