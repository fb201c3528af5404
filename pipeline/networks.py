"""The three network jobs, as Python functions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ormf.pipeline.jobs.networks.jobs import learn, reconstruct, score

__all__ = ["learn", "reconstruct", "score"]


def __getattr__(name: str) -> Any:
    """Imported on demand, so that reading the options loads no library."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("ormf.pipeline.jobs.networks.jobs"), name)
