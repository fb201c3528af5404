"""The cache that keeps the kernels' machine code between runs, and the compiler that makes it.

Both rest on parts of numba that are not public. `compiling` does without them if they are renamed.
"""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

import numpy as np
from llvmlite import binding as llvm
from numba.core.caching import FunctionCache
from numba.core.compiler import Compiler

_LIBRARIES = ("numpy", "numba", "llvmlite")


class KernelCompiler(Compiler):
    """From version 18, LLVM checks for overlap once for a whole nest of loops. Rows of one array then seem to
    overlap, and the loop runs its scalar copy, up to seven times slower. The switch belongs to the process,
    so it is off only while one of our kernels holds numba's compiler lock.
    """

    depth = 0  # a kernel compiles its callees on the way

    def compile_extra(self, func: Any) -> Any:
        self._nest(+1)
        try:
            return super().compile_extra(func)
        finally:
            self._nest(-1)

    @classmethod
    def _nest(cls, step: int) -> None:
        cls.depth += step
        if llvm.llvm_version_info[0] >= 18:
            llvm.set_option("", f"--hoist-runtime-checks={'false' if cls.depth else 'true'}")


class KernelCache(FunctionCache):
    """numba watches a kernel's own file only, but compiles in the callees and constants of other files too."""

    def __init__(self, dispatcher: Any) -> None:
        super().__init__(inspect.unwrap(dispatcher))
        self._dispatcher = dispatcher

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        ingredients = repr(list(_ingredients(self._dispatcher, {}, (), set())))
        return *super()._index_key(sig, codegen), hashlib.sha256(ingredients.encode()).hexdigest()


def _ingredients(value: Any, scope: dict[str, Any], names: tuple[str, ...], seen: set[Any]) -> Iterator[Any]:
    """All that `value` puts into machine code. `names` are those that the code which refers to it looks up."""
    if isinstance(value, bool | int | float | complex | str | bytes | np.generic | None):
        yield value
    elif isinstance(value, np.ndarray):
        yield value.dtype, value.shape, value.tobytes()
    elif isinstance(value, tuple):
        for item in value:
            yield from _ingredients(item, scope, names, seen)
    elif isinstance(value, type):
        yield value.__qualname__, getattr(value, "_fields", None)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names
        named = tuple(scope.get(name) for name in value.co_names)
        yield from _ingredients(value.co_consts + named, scope, value.co_names, seen)
    elif isinstance(value, ModuleType):
        if not value.__name__.startswith(_LIBRARIES) and (value, names) not in seen:
            seen.add((value, names))
            yield from _ingredients(tuple(map(vars(value).get, names)), scope, names, seen)
    elif inspect.isfunction(function := inspect.unwrap(value)) and function not in seen:
        seen.add(function)
        if not function.__module__.startswith(_LIBRARIES):
            options = getattr(value, "targetoptions", {})
            yield {name: sorted(flag) if isinstance(flag, set) else flag for name, flag in options.items()}
            enclosed = tuple(cell.cell_contents for cell in function.__closure__ or ())
            parts = (function.__code__, function.__defaults__, enclosed)
            yield from _ingredients(parts, function.__globals__, (), seen)
