"""A store on S3, where a lease keeps a second writer out and a conditional PUT makes each commit."""

from __future__ import annotations

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

import psutil
from botocore.exceptions import BotoCoreError

from ormf.errors import OrmfError
from ormf.pipeline.store.places import ROOT, Place

LEASE_SECONDS = 60.0
_RENEWALS_PER_LEASE = 6
_RENEWING = threading.Lock()


def _this_machine() -> str:
    """Containers may share a host name, but then not their process numbers."""
    processes = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {psutil.boot_time():.0f} {processes.stat().st_ino if processes.exists() else 0}"


class Bucket(Place):
    def __init__(self, url: str) -> None:
        super().__init__(url.rstrip("/"))
        if self.label != self.url:
            raise OrmfError(
                f"The URL of {self.label} holds credentials; give them in the environment instead."
            )
        self._root_tag: str | None = None
        self._lease_tag: str | None = None
        self._renewed: float | None = None

    def _call(self, method: str, path: str, **arguments: Any) -> Any:
        bucket, key, _ = self.fs.split_path(path)
        return self.fs.call_s3(method, Bucket=bucket, Key=key, **arguments)

    def _head(self, path: str) -> Any:
        try:
            return self._call("head_object", path)
        except FileNotFoundError:
            return None

    def _put_if_unchanged(self, path: str, data: bytes, tag: str | None, **arguments: Any) -> str:
        condition = {"IfMatch": tag} if tag else {"IfNoneMatch": "*"}
        try:
            return str(self._call("put_object", path, Body=data, **condition, **arguments)["ETag"])
        except OSError:
            # The answer to our own write may have been lost, and its repeat refused.
            head = self._head(path)
            if head and self.fs.cat_file(path) == data:
                return str(head["ETag"])
            if (head and head["ETag"]) != tag:
                raise self.second_writer() from None
            raise

    def put(self, key: str, data: bytes | memoryview) -> None:
        self.check_lock()
        self.fs.pipe_file(f"{self.path}/{key}", bytes(data))

    def replace_root(self, data: bytes) -> None:
        self.check_lock()
        self._root_tag = self._put_if_unchanged(f"{self.path}/{ROOT}", data, self._root_tag)

    def check_lock(self) -> None:
        if self._renewed is not None and time.time() - self._renewed > LEASE_SECONDS / 2:
            self._renew()

    def _renew(self) -> None:
        began, owner = (
            time.time(),
            {"machine": _this_machine(), "process": os.getpid(), "nonce": uuid.uuid4().hex},
        )
        with _RENEWING:
            self._lease_tag = self._put_if_unchanged(
                f"{self.path}.lock", json.dumps(owner).encode(), self._lease_tag
            )
            self._renewed = began

    def _abandoned_lease(self) -> str | None:
        """The tag of a lease that may be taken over, or None if there is no lease."""
        head = self._head(f"{self.path}.lock")
        if head is None:
            return None
        # Both times are the server's, so our own clock does not matter.
        now = parsedate_to_datetime(head["ResponseMetadata"]["HTTPHeaders"]["date"].split(" GMT")[0] + " GMT")
        owner = json.loads(self.fs.cat_file(f"{self.path}.lock"))
        has_died = owner["machine"] == _this_machine() and not psutil.pid_exists(owner["process"])
        if not has_died and (now - head["LastModified"]).total_seconds() < LEASE_SECONDS:
            raise self.second_writer()
        return str(head["ETag"])

    @contextmanager
    def lock(self) -> Iterator[None]:
        try:
            self._lease_tag = self._abandoned_lease()
            self._renew()
        except (OSError, BotoCoreError) as error:
            cause = type(error).__name__ if isinstance(error, BotoCoreError) else error
            raise OrmfError(
                f"Cannot write to {self.label} ({cause}); check the bucket and the credentials."
            ) from None
        root = self._head(f"{self.path}/{ROOT}")
        self._root_tag, ended = root and root["ETag"], threading.Event()

        def keep_renewing() -> None:
            while not ended.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
                with suppress(OSError, OrmfError, BotoCoreError):  # `check_lock` raises it where it matters
                    self._renew()

        renewer = threading.Thread(target=keep_renewing, name="ormf-lease", daemon=True)
        renewer.start()
        try:
            yield
        finally:
            ended.set()
            renewer.join()
            with suppress(OSError, OrmfError, BotoCoreError):  # a lease that stays behind runs out
                self._renew()
                self.fs.rm_file(f"{self.path}.lock")
            self._renewed = None
