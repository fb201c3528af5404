"""Jobs from files to stores, in this process. `ormf.flows` runs the same jobs under Prefect."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ormf.pipeline.api import apply, factorize, separate
    from ormf.pipeline.exports.export import export
    from ormf.pipeline.jobs.images.denoising import denoise
    from ormf.pipeline.report.page import write_report
    from ormf.pipeline.store.result import open_result
    from ormf.pipeline.store.verification import verify

# Imported on demand, so that `ormf --help` is quick. A module of one of these names would hide the function.
_HOMES = {
    "apply": "api",
    "denoise": "jobs.images.denoising",
    "export": "exports.export",
    "factorize": "api",
    "open_result": "store.result",
    "separate": "api",
    "verify": "store.verification",
    "write_report": "report.page",
}
__all__ = ["apply", "denoise", "export", "factorize", "open_result", "separate", "verify", "write_report"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
