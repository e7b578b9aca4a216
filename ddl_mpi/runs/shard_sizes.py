"""The error for a run in which disclosure control has withheld every coefficient."""

from ddl_mpi.errors import InputError
from ddl_mpi.methods.base import DictionaryMethod
from ddl_mpi.network.hosting import Network


def check_shard_sizes(method: DictionaryMethod, network: Network) -> None:
    """Raise on all ranks if the shards are too small for the model.

    Shards that are large enough but consist of near-duplicates are valid input. Such a run returns its start
    dictionary, and its summary reports that all coefficients were withheld.
    """
    required = method.required_samples
    is_large = method.counts - method.held_out >= required
    has_duplicates = any(is_large[node] and method.is_suppressed(node) for node in method.nodes)
    if not network.world.combine(has_duplicates, any):
        raise InputError(
            "no node could share anything without disclosing its samples: with "
            f"{method.features} features, a node needs {required} distinct samples plus the 5% that it holds "
            f"out, and {method.settings.min_samples} of them must use the same atom. Use fewer and larger "
            "shards, fewer features or atoms, or block-tree with privacy.secure_sums = true; if the data are "
            "not private, set method.min_samples = 1"
        )
