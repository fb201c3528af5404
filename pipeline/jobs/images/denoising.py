"""`ormf denoise`."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from ormf.errors import OrmfError
from ormf.kernels.threads import limit_threads
from ormf.patches.noise import Noise
from ormf.patches.picture import Picture
from ormf.pipeline.budget import Budget
from ormf.pipeline.events import Outcome, checkpoint
from ormf.pipeline.jobs.images.loading import SMALLEST_SIDE, ImageFile
from ormf.pipeline.jobs.images.options import DenoiseOptions
from ormf.pipeline.jobs.images.tiling import tilings
from ormf.pipeline.jobs.images.writing import OUTLIERS, RESTORED, check_format, marked, write_image
from ormf.pipeline.jobs.sampled import BATCH, DrawnSamples, SampledJob
from ormf.pipeline.options import FactorizeOptions
from ormf.pipeline.output_files import Location, checked_output
from ormf.pipeline.sources.files import locate, opening, redact
from ormf.settings import LearnerSettings

_RANK = 128
_MINIBATCHES = 32
# This penalty leaves a patch of unit length a dozen atoms. Its impulses have been screened out already.
_PENALTIES = (0.2, math.inf)
_SIZES = range(SMALLEST_SIDE, 13)
_ROWS = 256
_KINDS = {1: "grey", 3: "colour"}


class PatchJob(SampledJob):
    kind = "image"


def denoise(image: Location, output: Location, **options: Any) -> Outcome:
    """Remove the impulse noise from `image`, fill in any masked pixels, and write the result to `output`."""
    given = DenoiseOptions.parse(options)
    file = ImageFile.at(image)
    file.check_restorable()
    path, outliers_path = _checked_outputs(file, output, given)
    mask = ImageFile.at(given.mask) if given.mask else None
    if mask and mask.extent != file.extent:
        raise OrmfError(f"The mask is {mask.extent} and the image {file.extent}; make them the same size")
    teacher, dictionary = _teacher_or_dictionary(file, given)
    size, rank = _patch_size(file, teacher, given), LearnerSettings(given.rank, seed=given.seed).rank or _RANK
    if dictionary is not None:
        rank, size = dictionary.shape[:2]
    budget = Budget(given.memory)
    side, threads = budget.first_fitting(tilings(file, mask, teacher, size, rank, outliers_path is not None))
    facts = {
        "Image": f"{file.extent}, {_KINDS[file.channels]}, {8 * file.dtype.itemsize} bits",
        "Dictionary": f"{rank} atoms of {size}×{size} pixels",
    }
    figures: dict[str, Any] = {
        "rank": rank,
        "patch_size": size,
        "tile_side": side,
        "peak_memory": budget.peak,
    }
    if given.dry_run:
        facts["Peak memory"] = str(budget)
        return Outcome(str(path), facts, figures)

    with limit_threads(threads):
        if teacher:
            dictionary = _learn(Picture(teacher.read()[0], None, size, given.seed), teacher.name, rank, given)
        holes = mask.read_as_mask() if mask else None
        pixels, alpha = file.read()
        picture = Picture(pixels, holes, size, given.seed)
        if dictionary is None:
            dictionary = _learn(picture, file.name, rank, given)
        restored = picture.restored(
            dictionary, side, given.rebuild, partial(checkpoint, "restoring", unit="tiles")
        )
    noise, changed = picture.noise, _turn_into_outliers(pixels, restored, holes)
    del picture
    if outliers_path:
        write_image(outliers_path, pixels, OUTLIERS)
    del pixels
    write_image(path, restored if alpha is None else np.dstack([restored, alpha]), RESTORED, file.profile)

    facts |= {"Impulses": _describe(noise), "Changed": f"{changed:,} pixels ({changed / file.n_pixels:.2%})"}
    figures |= {"pepper": noise.pepper, "salt": noise.salt, "random": noise.random, "changed": changed}
    if holes is not None:
        figures["filled"] = int(np.count_nonzero(holes))
        facts["Filled in"] = f"{figures['filled']:,} pixels"
    notes = ["Only impulses are removed; grain, blur and JPEG artefacts stay"] * (
        noise.rate < 1e-3 and not mask
    )
    return Outcome(str(path), facts, figures, () if given.rebuild else tuple(notes))


def _checked_outputs(file: ImageFile, output: Location, given: DenoiseOptions) -> tuple[Path, Path | None]:
    in_use = [file.location, given.mask, given.dictionary, given.store]
    path = checked_output(output, in_use, marked(RESTORED))
    check_format(path, file.dtype, file.has_alpha)
    if not given.outliers:
        return path, None
    outliers = checked_output(given.outliers, [*in_use, output], marked(OUTLIERS))
    check_format(outliers, file.dtype, has_alpha=False)
    return path, outliers


def _teacher_or_dictionary(
    file: ImageFile, given: DenoiseOptions
) -> tuple[ImageFile | None, np.ndarray | None]:
    """What `--dictionary` names: another image to learn from, or a stored dictionary."""
    if not given.dictionary:
        return None, None
    with opening(redact(str(given.dictionary))):
        is_store = locate(given.dictionary)[0].is_folder
    teacher, dictionary = None, None
    if is_store:
        if given.store or given.rank or given.patch_size:
            raise OrmfError(
                "A stored dictionary is used as it is; leave out --store, --rank and --patch-size"
            )
        dictionary = PatchJob.stored_dictionary(given.dictionary, "ormf denoise --store")
        dictionary = dictionary.reshape(*dictionary.shape[:3], -1)
        size, channels = dictionary.shape[2:]
        if size > min(file.height, file.width):
            raise OrmfError(
                f"{file.name} is smaller than the dictionary's {size}×{size} patches; leave out --dictionary"
            )
    else:
        teacher = ImageFile.at(given.dictionary)
        teacher.check_restorable()
        channels = teacher.channels
    if channels != file.channels:
        raise OrmfError(
            f"The dictionary is {_KINDS[channels]} and the image is not; give one of the same kind"
        )
    return teacher, dictionary


def _patch_size(file: ImageFile, teacher: ImageFile | None, given: DenoiseOptions) -> int:
    room = min(min(each.height, each.width) for each in (file, teacher or file))
    if given.patch_size is None:
        return min(6 if file.channels == 1 else 5, room)
    if not isinstance(given.patch_size, Integral) or given.patch_size not in _SIZES:
        raise OrmfError(
            f"The patch size must be a whole number from {_SIZES[0]} to {_SIZES[-1]}, not {given.patch_size}"
        )
    if given.patch_size > room:
        raise OrmfError(
            f"The image has no room for patches of {given.patch_size} pixels; give at most {room}"
        )
    return int(given.patch_size)


def _learn(picture: Picture, name: str, rank: int, given: DenoiseOptions) -> np.ndarray:
    size, channels = picture.patch_size, picture.image.shape[2]
    features = {"y": size, "x": size} | ({"channel": channels} if channels > 1 else {})
    source = DrawnSamples(
        picture.patches,
        {"patch": _MINIBATCHES * BATCH},
        features,
        name,
        [picture.image],
        {"patch_size": size},
    )
    picture.patches(0, 1)  # screens the crops now, on this job's threads rather than on the reader's
    options = FactorizeOptions(rank=rank, seed=given.seed, exact=_PENALTIES, memory=given.memory)
    if given.store:
        PatchJob.into_store(source, given.store, replace(options, overwrite=given.overwrite))
        atoms = PatchJob.stored_dictionary(given.store, "ormf denoise --store")
    else:
        atoms = PatchJob.in_memory(source, options)
    return atoms.reshape(rank, size, size, channels)


def _turn_into_outliers(pixels: np.ndarray, restored: np.ndarray, holes: np.ndarray | None) -> int:
    """Replace `pixels` by how far each was changed, outside the holes. Returns how many were."""
    changed = 0
    for start in range(0, len(pixels), _ROWS):
        rows = slice(start, start + _ROWS)
        pixels[rows] = np.maximum(pixels[rows], restored[rows]) - np.minimum(pixels[rows], restored[rows])
        if holes is not None:
            pixels[rows][holes[rows]] = 0
        changed += int(np.count_nonzero(pixels[rows].any(axis=2)))
    return changed


def _describe(noise: Noise) -> str:
    rates = {"pepper": noise.pepper, "salt": noise.salt, "random values": noise.random}
    found = [f"{100 * rate:.2g}% {kind}" for kind, rate in rates.items() if rate > noise.rate / 50]
    return "about " + ", ".join(found) if found else "none found"
