"""How nodes find out, by messages, whether their models agree."""

import numpy as np

from ddl_mpi.consensus.maximum import Maximum
from ddl_mpi.network.neighbourhood import Neighbourhood
from ddl_mpi.network.state import Stateful

_SKETCH = 16


class Spread(Stateful):
    """Max- and min-consensus (Yadav and Salapaka, 2007), on a count sketch of each model."""

    def __init__(self, network: Neighbourhood) -> None:
        self.maximum = Maximum(network, 2 * _SKETCH + 1, np.float64)

    def measure(self, models: np.ndarray, objections: np.ndarray | bool = False) -> np.ndarray:
        """For each node, about the root mean square difference of the two most distant models.

        It is infinite if any node objects.
        """
        flat = models.reshape(len(models), -1)
        signs = np.random.default_rng(0).integers(2, size=flat.shape[1], dtype=np.int8) * 2 - 1
        buckets = np.arange(flat.shape[1]) % _SKETCH
        sketches = np.array([np.bincount(buckets, model * signs, _SKETCH) for model in flat])
        extremes = np.c_[sketches, -sketches, np.broadcast_to(objections, len(flat))]
        self.maximum.run(extremes)
        ranges = extremes[:, :_SKETCH] + extremes[:, _SKETCH:-1]
        return np.where(extremes[:, -1], np.inf, np.linalg.norm(ranges, axis=1) / np.sqrt(flat.shape[1]))
