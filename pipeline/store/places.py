"""Where a store lives: the few things that a disk and S3 do differently."""

from __future__ import annotations

import asyncio
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import fsspec
from filelock import FileLock, Timeout
from zarr.abc.store import Store
from zarr.core.buffer import Buffer
from zarr.storage import FsspecStore, LocalStore

from ormf.errors import OrmfError
from ormf.pipeline.sources import require
from ormf.pipeline.sources.files import redact

ROOT = "zarr.json"
UNFINISHED = ".partial"


def write_durably(path: Path, data: bytes | memoryview) -> None:
    """Even if the power fails, the file holds all of `data` or what it held. `_sync_folder` settles which."""
    if not path.parent.is_dir():
        _make_folder(path.parent)
    unfinished = path.with_name(f".{uuid.uuid4().hex}{UNFINISHED}")
    try:
        with unfinished.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _make_folder(folder: Path) -> None:
    if not folder.parent.is_dir():
        _make_folder(folder.parent)
    folder.mkdir(exist_ok=True)
    _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class _DurableStore(LocalStore):
    """zarr's own writes are never synced."""

    async def set(self, key: str, value: Buffer) -> None:
        await asyncio.to_thread(write_durably, self.root / key, value.as_numpy_array().data)


class Place:
    """Anywhere that fsspec can read. Only its subclasses can be written."""

    def __init__(self, url: str) -> None:
        self.url, self.label = url, redact(url)

    @property
    def fs(self) -> Any:
        # A cached listing would hide what another process has committed.
        return fsspec.url_to_fs(self.url, use_listings_cache=False)[0]

    @property
    def path(self) -> str:
        return str(self.fs._strip_protocol(self.url)).rstrip("/")

    def zarr_store(self, read_only: bool = False) -> Store:
        return FsspecStore.from_url(self.url, {"use_listings_cache": False}, read_only=read_only)

    def get(self, key: str) -> bytes | None:
        try:
            return bytes(self.fs.cat_file(f"{self.path}/{key}"))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def keys(self, folder: str = "") -> list[str]:
        path = self.path
        return [found[len(path) + 1 :] for found in self.fs.find(f"{path}/{folder}".rstrip("/"))]

    def names(self, folder: str = "") -> list[str]:
        """What lies directly in a folder. Where the place is a file, that is the file itself."""
        try:
            found = self.fs.ls(f"{self.path}/{folder}".rstrip("/"), detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [each.rstrip("/").rsplit("/", 1)[-1] for each in found]

    def delete(self, keys: list[str]) -> None:
        """Files, or folders with all that they hold."""
        if keys:
            self.fs.rm([f"{self.path}/{key}" for key in keys], recursive=True)

    def put(self, key: str, data: bytes | memoryview) -> None:
        raise NotImplementedError

    def replace_root(self, data: bytes) -> None:
        """In one step, and only once all that was written before it is safe."""
        raise NotImplementedError

    def lock(self) -> AbstractContextManager[None]:
        raise OrmfError(f"Cannot write to {self.label}: a result goes to a folder or to s3://.")

    def check_lock(self) -> None:
        """Raise if the lock may have passed to another writer."""

    def second_writer(self) -> OrmfError:
        return OrmfError(f"Another run is writing {self.label}; wait until it ends, or stop it.")


class Folder(Place):
    def __init__(self, path: str) -> None:
        self.folder = Path(path).expanduser().resolve()
        super().__init__(str(self.folder))

    @property
    def fs(self) -> Any:
        return fsspec.filesystem("file")

    def zarr_store(self, read_only: bool = False) -> Store:
        return _DurableStore(self.folder, read_only=read_only)

    def put(self, key: str, data: bytes | memoryview) -> None:
        write_durably(self.folder / key, data)

    def replace_root(self, data: bytes) -> None:
        if self.folder.is_dir():
            for folder in (*self.folder.glob("*/"), *self.folder.glob("state/*/")):
                _sync_folder(folder)
        self.put(ROOT, data)
        _sync_folder(self.folder)

    def delete(self, keys: list[str]) -> None:
        # Not through fsspec, which would read brackets in the path as a pattern.
        for path in (self.folder / key for key in keys):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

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
