"""How well each node's dictionary fits its own samples. The measure is the same for every method."""

import math

import numpy as np

from ddl_mpi.methods.base import DictionaryMethod
from ddl_mpi.network.hosting import Network
from ddl_mpi.runs.node_reports import EvaluationSet
from ddl_mpi.training.observer import Gauge, pooled_error

FINAL_SAMPLES = 6000
# In each iteration, the observer codes as many samples as take so many multiplications, within these bounds.
_OBSERVED_WORK, _OBSERVED_SAMPLES = 1e7, (64, 2000)


def error_gauge(method: DictionaryMethod, network: Network, nodes: np.ndarray, samples: int | None) -> Gauge:
    """The error at full sparsity, on fixed samples that these nodes give in proportion to their shards."""
    work = method.atoms[0].size * method.problem.sparsity
    requested_count = samples or np.clip(_OBSERVED_WORK / work, *_OBSERVED_SAMPLES)
    total = network.world.combine(int(method.counts @ np.isin(network.nodes, nodes)), sum)
    evaluation_sets: dict[int, EvaluationSet] = {}

    def measure_error(node: int) -> tuple[float, int]:
        if node not in evaluation_sets:
            size = math.ceil(requested_count * method.counts[node] / max(1, total))
            evaluation_sets[node] = EvaluationSet.from_first_samples(method, node, size)
        report = evaluation_sets[node].measure_fit(method.atoms[node])
        return (report.rms_error, report.sample_count) if report else (0.0, 0)

    return measure_error


def final_error(method: DictionaryMethod, network: Network) -> float:
    gauge = error_gauge(method, network, np.flatnonzero(network.present), FINAL_SAMPLES)
    own = [gauge(node) for node in np.flatnonzero(network.neighbourhood.present).tolist()]
    return network.world.combine(np.reshape(own, (-1, 2)), lambda ranks: pooled_error(*np.vstack(ranks).T))
