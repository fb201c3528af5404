"""Libraries that come with an extra."""

import importlib
from typing import Any

from ormf.errors import OrmfError


def require(module: str, extra: str) -> Any:
    """Import an optional library, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise OrmfError(f"This needs {module}, which is missing: pip install 'ormf[{extra}]'") from error
