"""Online robust matrix factorization: X ≈ W H + S, for data larger than memory."""

from typing import TYPE_CHECKING, Any

from ormf.errors import OrmfError

if TYPE_CHECKING:
    from ormf.estimator import ORMF

__all__ = ["ORMF", "OrmfError"]


def __getattr__(name: str) -> Any:
    # Imported on demand: scikit-learn and numba take seconds that `ormf --help` does not have.
    if name == "ORMF":
        from ormf.estimator import ORMF

        return ORMF
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
