"""Where a minibatch's arrays live, and which kernels run on them."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from ormf.errors import OrmfError
from ormf.kernels import fused, reference
from ormf.kernels.reference import Array


@dataclass(frozen=True)
class Device:
    """The CPU with the compiled kernels."""

    block_entries: ClassVar[int] = 2**19
    """How much of a minibatch is worked on at a time."""

    @property
    def xp(self) -> Any:
        return np

    @property
    def kernels(self) -> ModuleType:
        return fused

    def put(self, array: Array) -> Array:
        """The array on this device, in its own dtype."""
        return np.ascontiguousarray(array)  # a kernel is compiled again for each layout

    def floats(self, array: np.ndarray) -> Array:
        return self.put(np.ascontiguousarray(array, np.float32))

    def get(self, array: Array) -> np.ndarray:
        return np.asarray(array)


@dataclass(frozen=True)
class ArrayLibrary(Device):
    """The reference kernels on any library that follows the array API."""

    module: str = "numpy"

    @property
    def xp(self) -> Any:
        return import_module(self.module)

    @property
    def kernels(self) -> ModuleType:
        return reference

    def put(self, array: Array) -> Array:
        return self.xp.asarray(array)

    def get(self, array: Array) -> np.ndarray:
        return np.from_dlpack(array)


@dataclass(frozen=True)
class Cuda(ArrayLibrary):
    module: str = "array_api_compat.cupy"
    block_entries: ClassVar[int] = 2**26

    def get(self, array: Array) -> np.ndarray:
        return np.asarray(array.get())


def find_device(name: str) -> Device:
    if name == "cpu":
        return Device()
    if name != "cuda":
        raise OrmfError(f"There is no device {name!r}; choose cpu or cuda.")
    try:
        found = import_module("cupy").cuda.runtime.getDeviceCount()
    except ImportError:
        raise OrmfError(
            "Device cuda needs CuPy: install ormf's cuda12 or cuda13 extra, or use device cpu."
        ) from None
    except RuntimeError:  # CuPy's error when there is no driver
        found = 0
    if not found:
        raise OrmfError("No CUDA GPU was found; check the NVIDIA driver, or use device cpu.")
    return Cuda()
