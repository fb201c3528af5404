"""`ormf demo`: a generated street, separated by the Prefect flow, and a picture of the result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import xarray as xr

from ormf.errors import OrmfError
from ormf.pipeline.events import Outcome
from ormf.pipeline.report.pictures import save_panels
from ormf.video.scene import generate_scene

_MARK = ".ormf-demo"
_FRAMES, _FRAME_RATE = 400, 25.0


def _write_scene(path: Path) -> None:
    frames, _ = generate_scene(_FRAMES, 180, 320, seed=0)
    times = {"time": ("frame", np.arange(_FRAMES) / _FRAME_RATE)}
    scene = xr.DataArray(frames, times, ("frame", "y", "x", "channel"), "frames", {"frame_rate": _FRAME_RATE})
    scene.to_zarr(
        path, mode="w", consolidated=False, encoding={"frames": {"chunks": (16, *frames.shape[1:])}}
    )


def run_demo(folder: str, separate: Callable[..., Outcome]) -> Outcome:
    home = Path(folder).expanduser().resolve()
    scene, result, picture = home / "scene.zarr", home / "result.zarr", home / "demo.png"
    if not (home / _MARK).exists() and (
        home.is_file() or any(path.exists() for path in (scene, result, picture))
    ):
        raise OrmfError(f"{home} already holds files that the demo would replace; give another folder.")
    home.mkdir(parents=True, exist_ok=True)
    (home / _MARK).touch()
    _write_scene(scene)
    outcome = separate(scene, result, overwrite=True)
    picture.unlink(missing_ok=True)
    save_panels(result, picture)
    return replace(outcome, facts=outcome.facts | {"Picture": str(picture)})
