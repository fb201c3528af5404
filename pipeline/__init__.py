"""Jobs from files to stores, in this process. `ormf.flows` runs the same jobs under Prefect."""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ormf.pipeline.api import apply, factorize, separate
    from ormf.pipeline.dataset import open_result
    from ormf.pipeline.estimators import load_estimator
    from ormf.pipeline.exports.export import export
    from ormf.pipeline.jobs.images.denoising import denoise
    from ormf.pipeline.jobs.marking import mark
    from ormf.pipeline.report.page import write_report
    from ormf.pipeline.results.verification import verify

__all__ = [
    "apply",
    "denoise",
    "export",
    "factorize",
    "load_estimator",
    "mark",
    "open_result",
    "separate",
    "verify",
    "write_report",
]


def __getattr__(name: str) -> Any:
    # Imported on demand, so that `ormf --help` is quick. A module of one of these names would hide the function.
    if name in __all__:
        from ormf.pipeline.catalog import JOBS, TOOLS

        targets = [entry.target for entry in (JOBS | TOOLS).values()]
        for target in [
            *targets,
            "ormf.pipeline.dataset:open_result",
            "ormf.pipeline.estimators:load_estimator",
        ]:
            if target.endswith(f":{name}"):
                return pkgutil.resolve_name(target)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
