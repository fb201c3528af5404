"""The few things that a disk and S3 do differently."""

from __future__ import annotations

import copy
from contextlib import AbstractContextManager
from typing import Any, Self

import fsspec
from zarr.abc.store import Store
from zarr.storage import FsspecStore

from ormf.errors import OrmfError
from ormf.pipeline.sources.files import redact

ROOT = "zarr.json"
STATES = "state"
RECORD = f"{STATES}/record.json"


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
        return str(fsspec.url_to_fs(self.url, use_listings_cache=False)[1]).rstrip("/")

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
