"""Single files that a job writes: whole or not at all, and never over anything but its own earlier output."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ormf.errors import OrmfError

Location = str | os.PathLike[str]

_HEAD_BYTES = 1 << 20


def checked_output(
    output: Location, inputs: Iterable[Location | None], is_ours: Callable[[bytes], bool]
) -> Path:
    """The path to write to. `is_ours` is shown the start of any file that is there already."""
    if "://" in os.fspath(output):
        raise OrmfError("This output must be a local file; write it here and then upload it")
    path = Path(output).expanduser().resolve()
    for each in inputs:
        if each is not None and path.is_relative_to(Path(each).expanduser().resolve()):
            raise OrmfError(f"{output} is in use by this job as {each}; choose another name for the output")
    if path.exists():
        if not path.is_file():
            raise OrmfError(f"{output} is not a plain file; give the name of the file to write")
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if head and not is_ours(head):
            raise OrmfError(
                f"{output} exists and is not an earlier output of this kind; remove it or choose another name"
            )
    folder = next(parent for parent in path.parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise OrmfError(f"Cannot write into {folder}; choose another place for {path.name}")
    return path


@contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """An empty folder that takes the place of `folder` once it is complete."""
    draft, old = (folder.with_name(f".{secrets.token_hex(8)}.tmp") for _ in range(2))
    draft.mkdir(parents=True)
    try:
        yield draft
        if folder.exists():
            shutil.copymode(folder, draft)
            folder.rename(old)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)
