"""Where a store lives: the few things that a disk and S3 do differently."""

from __future__ import annotations

import copy
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import fsspec
from filelock import FileLock, Timeout
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore

from ormf.errors import OrmfError
from ormf.pipeline.sources import require
from ormf.pipeline.sources.files import redact
from ormf.pipeline.store.atomic import make_folder, replacing, sync_folder

ROOT = "zarr.json"
STATES = "state"
RECORD = f"{STATES}/record.json"


def write_durably(path: Path, data: bytes | memoryview) -> None:
    with replacing(path) as file:
        file.write(data)


class Place:
    """Anywhere that fsspec can read. Only its subclasses can be written."""

    writers = 3
    """Chunks that are written at once, so that one compresses while others wait."""

    def __init__(self, url: str) -> None:
        self.url, self.label = url, redact(url)

    @property
    def fs(self) -> Any:
        # A cached listing would hide what another process has committed.
        return fsspec.url_to_fs(self.url, use_listings_cache=False)[0]

    @property
    def path(self) -> str:
        return str(self.fs._strip_protocol(self.url)).rstrip("/")

    def within(self, key: str) -> Self:
        """A place inside this one, under its lock and its label."""
        inner = copy.copy(self)
        inner.url = f"{self.url}/{key}"
        return inner

    def zarr_store(self) -> Store:
        return FsspecStore.from_url(self.url, {"use_listings_cache": False}, read_only=True)

    def get(self, key: str) -> bytes | None:
        try:
            return bytes(self.fs.cat_file(f"{self.path}/{key}"))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def names(self, folder: str = "") -> list[str]:
        """What lies directly in a folder. Where the place is a file, that is the file itself."""
        try:
            found = self.fs.ls(f"{self.path}/{folder}".rstrip("/"), detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [each.rstrip("/").rsplit("/", 1)[-1] for each in found]

    def delete(self, keys: list[str]) -> None:
        """Files, or folders with all that they hold."""
        raise NotImplementedError

    def delete_if_empty(self, folder: str) -> None:
        """Only a disk has empty folders."""

    def copy(self, key: str, new_key: str) -> None:
        raise NotImplementedError

    def put(self, key: str, data: bytes | memoryview) -> None:
        raise NotImplementedError

    def replace_record(self, data: bytes) -> None:
        """In one step, and only once all that was written before it is safe."""
        raise NotImplementedError

    def replace_root(self, data: bytes) -> None:
        """It is safe before anything that follows is done."""
        self.put(ROOT, data)

    def damaged(self, key: str) -> OrmfError:
        return OrmfError(f"{key} of {self.label} is missing or damaged; restore it, or give --overwrite.")

    def lock(self) -> AbstractContextManager[None]:
        raise OrmfError(f"Cannot write to {self.label}: a result goes to a folder or to s3://.")

    def check_lock(self) -> None:
        """Raise if the lock may have passed to another writer."""

    def second_writer(self) -> OrmfError:
        return OrmfError(f"Another run is writing {self.label}; wait until it ends, or stop it.")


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
