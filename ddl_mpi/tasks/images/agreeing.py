"""What every node can learn of all sources from its neighbours. Arrays have the hosted nodes first.

All nodes end with the same answer, so one copy of it is returned.
"""

from collections.abc import Sequence

import numpy as np

from ddl_mpi.consensus.maximum import maximum, sum_to_first
from ddl_mpi.network.neighbourhood import Neighbourhood

PerNode = Sequence[np.ndarray] | Sequence[float] | np.ndarray


def largest(network: Neighbourhood, values: PerNode) -> np.ndarray:
    return maximum(network, np.array(values, np.float32))[0]


def spread(network: Neighbourhood, values: PerNode) -> np.ndarray:
    """The largest less the smallest."""
    return largest(network, values) + largest(network, np.negative(values))


def of_first(network: Neighbourhood, values: PerNode) -> np.ndarray:
    """Node 0's value."""
    bids = np.array(values, np.float32)
    bids[np.array(network.nodes) != 0] = -np.inf
    return largest(network, bids)


def total(network: Neighbourhood, values: PerNode) -> np.ndarray:
    sums = np.array(values, np.float32)
    sum_to_first(network, sums)
    return of_first(network, sums)
