"""Ways to learn a dictionary: one file per method, written from a node's point of view."""

from importlib import import_module
from typing import TYPE_CHECKING

from ddl_mpi.errors import InputError, called, unknown

if TYPE_CHECKING:
    from ddl_mpi.methods.base import DictionaryMethod

DEFAULT_METHOD = "block-admm"
MASKED_METHOD = "block-tree"
"""The one that `[privacy]` applies to."""
METHODS = {
    "block-admm": "ddl_mpi.methods.block_admm:BlockAdmm",
    "block-tree": "ddl_mpi.methods.block_tree:BlockTree",
    "block-push": "ddl_mpi.methods.block_push:BlockPush",
    "walk": "ddl_mpi.methods.walk:Walk",
    "atom-admm": "ddl_mpi.methods.atom_admm:AtomAdmm",
    "cloud-ksvd": "ddl_mpi.methods.cloud_ksvd:CloudKsvd",
    "diffusion": "ddl_mpi.methods.diffusion:Diffusion",
    "ksvd": "ddl_mpi.methods.references:PooledKsvd",
    "mod": "ddl_mpi.methods.references:PooledMod",
    "local": "ddl_mpi.methods.references:Local",
}


def spelled_plainly(name: str) -> str:
    """A choice in its usual spelling. A Python class, `module:Class`, is left as it is."""
    return name if ":" in name else name.strip().lower().replace("_", "-")


def find_method(name: str) -> type[DictionaryMethod]:
    """A built-in method by name, or the user's own as `module:Class`."""
    from ddl_mpi.methods.base import DictionaryMethod

    if ":" not in name and name not in METHODS:
        raise unknown(called("method.name"), name, METHODS)
    module, _, attribute = METHODS.get(name, name).partition(":")
    try:
        method = getattr(import_module(module), attribute, None)
    except (ModuleNotFoundError, ValueError) as error:
        raise InputError(
            f"{called('method.name')} = {name!r}: {error}; is its folder on PYTHONPATH?"
        ) from error
    if not (isinstance(method, type) and issubclass(method, DictionaryMethod)):
        raise InputError(f"{called('method.name')} = {name!r} is not a subclass of DictionaryMethod")
    return method
