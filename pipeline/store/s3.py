"""A store on S3, where a lease keeps a second writer out and a conditional PUT makes each commit."""

from __future__ import annotations

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil
from botocore import exceptions

from ormf.errors import OrmfError
from ormf.pipeline.store.places.base import RECORD, STATES, Place

T = TypeVar("T")

LEASE_SECONDS = 60.0
RETRY_SECONDS = (0.2, 1.0, 4.0)
_RENEWALS_PER_LEASE = 6
_DELETED_AT_ONCE = 1000
_RENEWING = threading.Lock()


def _this_machine() -> str:
    """Containers may share a host name, but then not their process numbers."""
    processes = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {psutil.boot_time():.0f} {processes.stat().st_ino if processes.exists() else 0}"


def _status(error: Exception) -> int:
    """The HTTP status behind one of s3fs's errors, or 0."""
    response = getattr(error.__cause__, "response", None) or {}
    return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def _persistently(request: Callable[[], T]) -> T:
    """Try again after a broken connection, a conflict or a server's error. What lasts is an OSError."""
    waits = iter(RETRY_SECONDS)
    while True:
        try:
            return request()
        except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
            failure: OSError = ConnectionError(f"S3 cannot be reached ({type(error).__name__})")
        except OSError as error:
            is_passing = isinstance(error, ConnectionError | TimeoutError) or _status(error) == 409
            if not is_passing and _status(error) < 500:
                raise
            failure = error
        if (wait := next(waits, None)) is None:
            raise failure from None
        time.sleep(wait)


class _Lease:
    """Its holder renews it. A worker has a copy, and only looks whether the holder is still the same."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket, self.path = bucket, f"{bucket.path}.lock"
        self.holder, self.confirmed = uuid.uuid4().hex, 0.0
        self.tag: str | None = None
        self.is_copy = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"is_copy": True}

    def _owner(self) -> dict[str, Any]:
        with suppress(FileNotFoundError):
            return dict(json.loads(self.bucket.read(self.path)))
        return {}

    def renew(self) -> None:
        began = time.time()
        if self.is_copy and self._owner().get("holder") != self.holder:
            raise self.bucket.second_writer()
        if not self.is_copy:
            with _RENEWING:
                self.tag = self.bucket.put_if_unchanged(self.path, self._text(), self.tag)
        self.confirmed = began

    def _text(self) -> bytes:
        owner = {"machine": _this_machine(), "process": os.getpid(), "holder": self.holder}
        return json.dumps(owner | {"nonce": uuid.uuid4().hex}).encode()

    def take(self) -> None:
        if head := self.bucket.head(self.path):
            # Both times are the server's, so our own clock does not matter.
            date = head["ResponseMetadata"]["HTTPHeaders"]["date"]
            now, owner = parsedate_to_datetime(date.split(" GMT")[0] + " GMT"), self._owner()
            has_died = owner.get("machine") == _this_machine() and not psutil.pid_exists(owner["process"])
            if not has_died and (now - head["LastModified"]).total_seconds() < LEASE_SECONDS:
                raise self.bucket.second_writer()
            self.tag = head["ETag"]
        self.renew()
        for false_condition in {"IfNoneMatch": "*"}, {"IfMatch": '"' + "0" * 32 + '"'}:
            try:
                self.bucket.call("put_object", self.path, Body=self._text(), **false_condition)
            except OSError as error:
                if _status(error) == 412:
                    continue
                raise
            self.release()
            raise OrmfError(
                f"The service behind {self.bucket.label} ignores conditional PUT, so two runs could damage the "
                "result; write to a disk, or to a service that honours it."
            )

    def release(self) -> None:
        self.bucket.call("delete_object", self.path)


class Bucket(Place):
    writers = 16

    def __init__(self, url: str) -> None:
        super().__init__(url.rstrip("/"))
        if self.label != self.url:
            raise OrmfError(
                f"The URL of {self.label} holds credentials; give them in the environment instead."
            )
        self._record_tag: str | None = None
        self._lease: _Lease | None = None

    def within(self, key: str) -> Self:
        inner = super().within(key)
        inner._note_record()
        return inner

    def _note_record(self) -> None:
        head = self.head(f"{self.path}/{RECORD}")
        self._record_tag = head and head["ETag"]

    def call(self, method: str, path: str, **arguments: Any) -> Any:
        """Not fsspec's methods, many of which read brackets in a path as a pattern."""
        bucket, key, _ = self.fs.split_path(path)
        named = {"Key": key} if key else {}
        return _persistently(partial(self.fs.call_s3, method, Bucket=bucket, **named, **arguments))

    def head(self, path: str) -> Any:
        with suppress(FileNotFoundError):
            return self.call("head_object", path)
        return None

    def read(self, path: str) -> bytes:
        return bytes(_persistently(partial(self.fs.cat_file, path)))

    def put_if_unchanged(self, path: str, data: bytes, tag: str | None) -> str:
        condition = {"IfMatch": tag} if tag else {"IfNoneMatch": "*"}
        try:
            return str(self.call("put_object", path, Body=data, **condition)["ETag"])
        except OSError:
            # The answer to our own write may have been lost, and its repeat refused.
            head = self.head(path)
            if head and self.read(path) == data:
                return str(head["ETag"])
            if (head and head["ETag"]) != tag:
                raise self.second_writer() from None
            raise

    def get(self, key: str) -> bytes | None:
        return _persistently(partial(super().get, key))

    def names(self, folder: str = "") -> list[str]:
        """Without the empty object, named like the folder itself, that S3's console makes for one."""
        path = f"{self.path}/{folder}".rstrip("/")
        with suppress(FileNotFoundError):
            found = _persistently(partial(self.fs.ls, path, detail=False))
            return [each.rstrip("/").rsplit("/", 1)[-1] for each in found if each != f"{path}/"]
        return []

    def put(self, key: str, data: bytes | memoryview) -> None:
        self.check_lock()
        _persistently(partial(self.fs.pipe_file, f"{self.path}/{key}", bytes(data)))

    def copy(self, key: str, new_key: str) -> None:
        self.check_lock()
        _persistently(partial(self.fs.cp_file, f"{self.path}/{key}", f"{self.path}/{new_key}"))

    def delete(self, keys: list[str]) -> None:
        paths = [f"{self.path}/{key}" for key in keys]
        folders = [path for path, key in zip(paths, keys, strict=True) if key.startswith(f"{STATES}/")]
        paths += [found for folder in folders for found in _persistently(partial(self.fs.find, folder))]
        objects = [{"Key": self.fs.split_path(path)[1]} for path in dict.fromkeys(paths)]
        for start in range(0, len(objects), _DELETED_AT_ONCE):
            self.check_lock()
            some = {"Objects": objects[start : start + _DELETED_AT_ONCE], "Quiet": True}
            self.call("delete_objects", self.fs.split_path(self.path)[0], Delete=some)

    def replace_record(self, data: bytes) -> None:
        self.check_lock()
        self._record_tag = self.put_if_unchanged(f"{self.path}/{RECORD}", data, self._record_tag)

    def check_lock(self) -> None:
        if self._lease and time.time() - self._lease.confirmed > LEASE_SECONDS / 2:
            self._lease.renew()

    @contextmanager
    def lock(self) -> Iterator[None]:
        lease, ended = _Lease(self), threading.Event()
        try:
            lease.take()
        except ConnectionError:
            raise
        except (OSError, exceptions.BotoCoreError) as error:
            cause = error if isinstance(error, OSError) else type(error).__name__
            raise OrmfError(
                f"Cannot write to {self.label} ({cause}); check the bucket and the credentials."
            ) from None

        def keep_renewing() -> None:
            while not ended.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
                with suppress(OSError, OrmfError):  # `check_lock` raises it where it matters
                    lease.renew()

        renewer = threading.Thread(target=keep_renewing, name="ormf-lease", daemon=True)
        renewer.start()
        try:
            self._lease = lease
            self._note_record()
            yield
        finally:
            ended.set()
            renewer.join()
            self._lease = None
            with suppress(OSError, OrmfError):  # a lease that stays behind runs out
                lease.renew()
                lease.release()
