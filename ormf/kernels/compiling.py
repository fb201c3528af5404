"""The decorators that compile every kernel, and the form in which a kernel takes its input."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numba import njit

try:
    from ormf.kernels.caching import KernelCache, KernelCompiler
except ImportError:  # every process then compiles for itself, with numba's own compiler
    KernelCache = KernelCompiler = None  # type: ignore[assignment, misc]


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit(nogil=True, **options)`, cached wherever numba finds a folder to write to."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher: Any = njit(nogil=True, pipeline_class=KernelCompiler, **options)(function)
        with suppress(RuntimeError, TypeError, AttributeError):  # there is no such folder, or no such cache
            dispatcher._cache = KernelCache(dispatcher)
        return dispatcher

    return decorate


_FAST: dict[str, Any] = {
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    # Every flag but the two that assume away NaN and infinity, which mark gaps.
    "fastmath": {"contract", "reassoc", "arcp", "nsz"},
    # Otherwise the run that compiles a kernel calls another copy of it than later runs do, and rounds otherwise.
    "forceinline": True,
}
kernel = compiled(**_FAST)
leaf = compiled(**_FAST, _nrt=False, no_cpython_wrapper=True)
"""For a kernel that makes no array, and that only kernels call. Its views need no atomic reference counts."""


def read_only(array: np.ndarray) -> np.ndarray:
    """Return a read-only view in C order. numba compiles again for each other kind, so input is always passed so."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
