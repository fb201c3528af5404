"""Paths, globs and URLs: which files they stand for, and how to name them without their secrets."""

from __future__ import annotations

import hashlib
import os
import posixpath
import re
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from natsort import natsort_keygen, ns

from ormf.errors import OrmfError
from ormf.pipeline.sources.base import Part
from ormf.pipeline.sources.extras import require

ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")

# Hidden files, editors' locks, and the names under which producers write before they rename.
_TEMPORARY = re.compile(r"^[.~]|~$|\.(temp|crdownload)$|\.(tmp|part|partial)(\.\w+)?$", re.IGNORECASE)
_STREAM_URL = re.compile(r"^(rtsps?|rtmp\w*|s?rtp|srt|udp|tcp|mms\w?)://|\.(m3u8|mpd)($|\?)", re.IGNORECASE)
_natural = natsort_keygen(alg=ns.IGNORECASE | ns.PATH)

# The most that fsspec keeps of a remote file. Its default for S3 is 50 MB.
_REMOTE_BLOCK_BYTES = 4 << 20
_THREAD_BYTES = 256 << 10


def natural_order(path: str) -> tuple[Any, str]:
    return _natural(path), path


def redact(text: str) -> str:
    """`text` without the user, password and query of any URL in it."""
    if "://" not in text:
        return text
    text = re.sub(r"(?<=://)([^/\s]*|[^/:\s]+:(?!\d+/|:)[^\s@:]*)@", "", text)
    return re.sub(r"((?:https?://[^\s?]*)(?=\?)|://[^\s?]*(?=\?\S*=))\?[^\s'\"]*", r"\1", text)


@dataclass(frozen=True)
class File:
    """A file or a folder, here or remote."""

    fs: Any
    path: str
    label: str
    """The absolute path or URL, fit to be stored and shown."""
    is_folder: bool = False
    n_bytes: int = 0
    modified_ns: int = 0
    etag: str = ""

    @cached_property
    def name(self) -> str:
        return posixpath.basename(redact(self.path).rstrip("/"))

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1].lower()

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def is_temporary(self) -> bool:
        return bool(_TEMPORARY.search(self.name))

    @property
    def is_worth_a_thread(self) -> bool:
        """A small local file takes mostly Python's own time, which threads only fight over."""
        return self.is_folder or self.n_bytes >= _THREAD_BYTES or not self.is_local

    def open(self) -> IO[bytes]:
        if self.is_local:
            return Path(self.path).open("rb")
        return self.fs.open(self.path, "rb", block_size=_REMOTE_BLOCK_BYTES)

    @cached_property
    def is_zarr(self) -> bool:
        return self.is_folder and any(self.fs.exists(f"{self.path}/{name}") for name in ZARR_MARKERS)

    @cached_property
    def tag(self) -> str:
        """What else changes with its content. A folder's own size and time say nothing of the files in it."""
        return str(sum(stamps_under(self.fs, self.path).values())) if self.is_folder else self.etag

    @property
    def stamp(self) -> str:
        return f"{self.n_bytes} {self.modified_ns} {self.tag}"

    def is_as(self, part: Part) -> bool:
        """Whether it surely has not changed since it was counted as `part`."""
        return self.stamp == part.stamp and bool(self.modified_ns or self.tag)

    def has_changed(self) -> bool:
        """Whether the file was written to since it was listed."""
        self.fs.invalidate_cache(self.path)
        info = self.fs.info(self.path)
        return (info["size"] or 0, modified_ns(info)) != (self.n_bytes, self.modified_ns)


def as_one(files: list[File]) -> File:
    """The first, with a stamp that changes with any of them."""
    stamp = " ".join(file.stamp for file in files)
    stamp = stamp if len(files) < 8 else hashlib.sha256(stamp.encode()).hexdigest()
    return replace(files[0], is_folder=False, etag=stamp) if len(files) > 1 else files[0]


def modified_ns(info: dict[str, Any]) -> int:
    """When a file was last written, from its fsspec details; 0 where the file system does not say."""
    when = info.get("mtime") or info.get("LastModified") or info.get("last_modified") or 0
    if isinstance(when, datetime):
        when = when.timestamp()
    return round(when * 1e6) * 1000 if isinstance(when, int | float) else 0


def _etag(info: dict[str, Any]) -> str:
    return str(info.get("ETag") or info.get("etag") or "")


def stamps_under(fs: Any, folder: str) -> dict[str, int]:
    """For each file below a folder, a number that changes with its size, its time and its ETag."""
    found = fs.find(folder := folder.rstrip("/"), detail=True)
    details = ((path.removeprefix(f"{folder}/"), info) for path, info in found.items())
    return {key: zlib.crc32(f"{key} {i['size']} {modified_ns(i)} {_etag(i)}".encode()) for key, i in details}


def locate(location: str | os.PathLike[str]) -> tuple[File, list[File] | None]:
    """What `location` names and, if it is a glob, the folder before its first wildcard and the matches."""
    text = os.fspath(location)
    if _is_stream(text):
        raise _not_a_file(text)
    if "://" not in text:
        fs, path = LocalFileSystem(), os.path.abspath(Path(text).expanduser())  # noqa: PTH100 - keeps links
        label = path
    else:
        if re.search(r"(^|::)s3a?://", text):
            require("s3fs", "s3")
        fs, path = fsspec.core.url_to_fs(text, use_listings_cache=False)
        label = path if isinstance(fs, LocalFileSystem) else redact(text).rstrip("/")
    if re.search(r"[*?[]", label) and not fs.exists(path):
        pattern = File(fs, path, label, is_folder=True)
        return pattern, _listed(pattern, fs.glob(path, detail=True))
    folder = File(fs, path.rstrip("/"), label, is_folder=True)
    if "http" in fs.protocol and "?" not in path and folder.is_zarr:  # a web server has no folders
        return folder, None
    info = fs.info(path)
    if "http" in fs.protocol and info["size"] is None:
        raise _not_a_file(text)
    return _described(fs, path, label, info), None


def _is_stream(text: str) -> bool:
    if "://" in text:
        return bool(_STREAM_URL.search(text))
    path = Path(text)
    return text == "-" or (path.exists() and not path.is_file() and not path.is_dir())


def _not_a_file(text: str) -> OrmfError:
    return OrmfError(
        f"{redact(text)} is a pipe or a live stream, which cannot be read twice; record it to a folder of "
        "clips (ffmpeg -f segment) or to files, and give that"
    )


def children(folder: File) -> list[File]:
    return _listed(folder, {info["name"]: info for info in folder.fs.ls(folder.path, detail=True)})


def relative_name(file: File, container: File) -> str:
    """The name of a file within its folder, or from the first wildcard of its glob."""
    fixed = container.path
    if not file.path.startswith(fixed.rstrip("/") + "/"):
        fixed = posixpath.dirname(re.split(r"[*?[]", fixed)[0])
    return redact(file.path).removeprefix(redact(fixed)).lstrip("/")


def _listed(container: File, infos: dict[str, dict[str, Any]]) -> list[File]:
    fs = container.fs
    files = []
    for path in sorted(infos, key=natural_order):
        label = path if container.is_local else redact(fs.unstrip_protocol(path))
        is_special = infos[path]["type"] == "other" and not infos[path].get("islink")  # a pipe or a socket
        if path.rstrip("/") != container.path.rstrip("/") and not is_special:
            files.append(_described(fs, path, label, infos[path]))
    return files


def _described(fs: Any, path: str, label: str, info: dict[str, Any]) -> File:
    if info.get("islink") and fs.exists(target := os.path.realpath(path)):
        info = fs.info(target)
    return File(
        fs, path, label, info["type"] == "directory", info["size"] or 0, modified_ns(info), _etag(info)
    )


class UnreadableError(OrmfError):
    """A file that its library cannot make sense of: damaged, or not fully written."""


class UnlikeError(OrmfError):
    """A file that holds other data than the files beside it."""


class AmbiguousDatesError(OrmfError):
    """Another file of the folder may show their order."""


@contextmanager
def opening(label: str) -> Iterator[None]:
    """Turn whatever a format's library raises on a bad file into one line."""
    try:
        yield
    except (OrmfError, MemoryError):
        raise
    except FileNotFoundError:
        raise OrmfError(f"{label} does not exist; check the path") from None
    except PermissionError:
        raise OrmfError(f"No permission to read {label}; check its access rights or credentials") from None
    except Exception as error:
        message = f"Cannot read {label} ({_cause(error)}); check that it is whole and can be reached"
        raise UnreadableError(message) from (error if "://" not in label else None)


@contextmanager
def reading(label: str) -> Iterator[None]:
    """Let through the I/O failures that a retry may cure, and refuse data that cannot be decoded."""
    try:
        yield
    except (OrmfError, MemoryError):
        raise
    except Exception as error:
        # Decoders raise OSError too, but with no error number; so do some remote file systems.
        from_network = type(error).__module__.startswith(("aiohttp", "botocore", "aiobotocore"))
        numbered = isinstance(error, OSError) and (error.errno or 0) > 0
        if from_network or ("://" in label and isinstance(error, OSError)):
            raise OSError(f"Reading {label} failed ({_cause(error)})") from None
        if numbered or isinstance(error, ConnectionError | TimeoutError):
            raise
        message = f"{label} is damaged ({_cause(error)}); restore it from a copy"
        raise UnreadableError(message) from (error if "://" not in label else None)


def failing(file: File, is_known: bool) -> AbstractContextManager[None]:
    """A file that was opened before fails as a read does, so that it is tried again."""
    return (reading if is_known else opening)(file.label)


def _cause(error: Exception) -> str:
    return " ".join(redact(str(error)).split())[:200] or type(error).__name__
