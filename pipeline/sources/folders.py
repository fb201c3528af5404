"""Which files of a folder or a glob make up the input, and which adapter reads them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress

from ormf.errors import OrmfError
from ormf.pipeline.sources.files import File, children, relative_name

# Each adapter is a module with `open_file(file, request, resources)`, imported when it is first needed.
_SUFFIXES = {
    "zarr_stores": ".zarr .zip",
    "netcdf": ".nc .nc4 .nc3 .cdf .netcdf",
    "hdf5": ".h5 .hdf5 .hdf .he5 .nwb .nxs",
    "anndata": ".h5ad",
    "hyperspy": ".hspy",
    "matlab": ".mat",
    "numpy_files": ".npy .npz",
    "tiff": ".tif .tiff .btf",
    "images": ".png .apng .jpg .jpeg .bmp .pgm .ppm .pbm .pnm .webp .jp2 .avif",
    # FFmpeg is asked about any other suffix. These are video even when they are too damaged for it to tell.
    "video": ".mp4 .m4v .mov .avi .mkv .webm .mpg .mpeg .ts .mts .wmv .flv .gif",
    "parquet": ".parquet .pq .parq",
    "csv_files": ".csv .tsv .txt .tab",
    "excel": ".xlsx .xlsm .xlsb .xls .ods",
}
_ADAPTERS = {suffix: adapter for adapter, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_PARTITION = re.compile(r"[^\W_]\w*=.*|\d[\d\-_. T]*|.*(19|20)\d\d-?[01]\d-?[0-3]\d.*")
_MOST_PROBED = 3  # files of one unknown suffix
_PROBED_BYTES = 4096


def adapter_for(file: File) -> str | None:
    """What its name says."""
    if file.is_folder:
        return "zarr_stores" if file.is_zarr else None
    packed = re.search(r"(\.\w+)\.(gz|bz2|xz|zip)$", file.name.lower())
    if packed and _ADAPTERS.get(packed[1]) == "csv_files":
        return "csv_files"
    return _ADAPTERS.get(file.suffix)


def adapter_by_content(file: File) -> str | None:
    """For a suffix that does not tell. Loggers write text as `.dat`, and some recorders video."""
    if file.suffix == ".dat":
        with suppress(OSError), file.open() as handle:
            if (head := handle.read(_PROBED_BYTES)) and b"\0" not in head:
                return "csv_files"
    return "video" if _is_video(file) else None


def _is_video(file: File) -> bool:
    from ormf.pipeline.sources.formats import video_index

    return video_index.is_video(file)


def with_subfolders(listed: list[File], is_chosen: bool = False) -> list[File]:
    """Folders named by a date, a number or `key=value` are entered. Others may hold anything, such as masks.

    They are entered only where there is nothing else to read, and they are alone or `is_chosen`: in a
    folder that was entered, or matched by a glob.
    """
    folders = [f for f in listed if f.is_folder and not f.is_zarr and not f.name.startswith((".", "_", "@"))]
    is_bare = not any(adapter_for(file) for file in listed if file.suffix != ".txt")
    entered = {folder.path for folder in folders if _PARTITION.fullmatch(folder.name)}
    if is_bare and not entered and (is_chosen or len(folders) == 1):
        entered = {folder.path for folder in folders}
    files = []
    for file in listed:
        if file.path in entered and not file.is_temporary:
            files += with_subfolders(children(file), is_chosen or bool(_PARTITION.fullmatch(file.name)))
        else:
            files.append(file)
    return files


def sort_out(
    place: File, matches: list[File], known_names: Collection[str]
) -> tuple[str, list[File], tuple[str, ...]]:
    """The adapter for most of the files, those files, and notes on the others."""
    matches = list({file.path: file for file in matches}.values())
    by_kind = _by_kind([file for file in matches if not file.is_temporary])
    if not by_kind:
        inner = [file.name for file in matches if file.is_folder]
        remedy = f"give a subfolder such as {inner[0]}, or a glob" if inner else "check the path or the glob"
        raise OrmfError(f"{place.label} has no file of a format that ormf reads; {remedy}")
    kind = _main_kind(place, by_kind, known_names)
    files = by_kind.pop(kind)
    strays = [file for others in by_kind.values() for file in others]
    if kind == "images":  # such as cover.jpg among numbered PNG frames
        usual = Counter(file.suffix for file in files).most_common(1)[0][0]
        odd = [f for f in files if f.suffix != usual and not re.search(r"\d", f.name[: -len(f.suffix)])]
        files, strays = [file for file in files if file not in odd], strays + odd
    waiting = [file for file in matches if file.is_temporary and not file.name.startswith(".")]
    notes = tuple(
        f"{len(left)} file(s) {why} are left out, such as {left[0].name}"
        for left, why in ((strays, "of another format"), (waiting, "with a temporary name"))
        if left
    )
    return kind.replace("logger", "csv_files"), files, notes


def _by_kind(files: list[File]) -> dict[str, list[File]]:
    kinds = [adapter_for(file) for file in files]
    counts, unknown = Counter(filter(None, kinds)), dict[str, list[File]]()
    for file, kind in zip(files, kinds, strict=True):
        if kind is None and not file.is_folder:
            unknown.setdefault(file.suffix, []).append(file)
    # A README among tables is not worth loading FFmpeg for.
    fewest = 0 if counts.keys() & {"video", "images"} else max(counts.values(), default=0) / 2
    probed = {
        suffix: next(
            filter(None, map(adapter_by_content, sorted(group, key=lambda f: -f.n_bytes)[:_MOST_PROBED])),
            None,
        )
        for suffix, group in unknown.items()
        if len(group) >= fewest
    }
    by_kind: dict[str, list[File]] = {}  # a logger's files are kept apart from other text beside them
    for file, kind in zip(files, kinds, strict=True):
        if kind := kind or (None if file.is_folder else probed.get(file.suffix)):
            by_kind.setdefault(
                {".txt": "notes", ".dat": kind.replace("csv_files", "logger")}.get(file.suffix, kind), []
            ).append(file)
    notes = by_kind.pop("notes", [])
    return by_kind or ({_ADAPTERS[".txt"]: notes} if notes else {})


def _main_kind(place: File, by_kind: dict[str, list[File]], known_names: Collection[str]) -> str:
    ranked = sorted(by_kind, key=lambda kind: -len(by_kind[kind]))
    for kind in ranked if known_names and len(ranked) > 1 else ():
        if any(relative_name(file, place) in known_names for file in by_kind[kind]):
            return kind
    # A recorder keeps snapshots and logs beside its clips.
    largest = max(ranked, key=lambda kind: sum(file.n_bytes for file in by_kind[kind]))
    if largest == "video" and len(by_kind[largest]) > 1:
        return largest
    if len(ranked) > 1 and len(by_kind[ranked[0]]) < 2 * len(by_kind[ranked[1]]):
        first, second = (by_kind[kind][0].suffix for kind in ranked[:2])
        raise OrmfError(
            f"{place.label} mixes {first} and {second} files; choose with a glob such as '*{first}'"
        )
    return ranked[0]
