"""Dictionary learning across a network whose nodes never share their data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from ddl_mpi.errors import InputError as InputError
    from ddl_mpi.estimators.classifier import LocalityADLClassifier as LocalityADLClassifier
    from ddl_mpi.estimators.dictionary import DistributedKSVD as DistributedKSVD
    from ddl_mpi.sparse.encode import sparse_encode as sparse_encode
    from ddl_mpi.tasks.images.denoising import denoise as denoise
    from ddl_mpi.tasks.images.fusion import fuse as fuse
    from ddl_mpi.tasks.images.inpainting import inpaint as inpaint

# Loaded on first use: numba and scikit-learn take over a second to import.
_HOMES = {
    "DistributedKSVD": "estimators.dictionary",
    "InputError": "errors",
    "LocalityADLClassifier": "estimators.classifier",
    "denoise": "tasks.images.denoising",
    "fuse": "tasks.images.fusion",
    "inpaint": "tasks.images.inpainting",
    "sparse_encode": "sparse.encode",
}


def __getattr__(name: str) -> Any:
    if name == "metrics":
        return import_module("ddl_mpi.metrics")
    if name in _HOMES:
        return getattr(import_module(f"ddl_mpi.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'ddl_mpi' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_HOMES, "metrics", "__version__"]
