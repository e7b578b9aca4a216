"""What the traffic would cost on radios, and what sending the data to a centre would.

The first-order radio model of Heinzelman, Chandrakasan and Balakrishnan (2000): 50 nJ for each bit sent
or received, and 100 pJ more per bit and square metre of distance to send it.
"""

import math
from collections.abc import Iterable

import numpy as np

from ddl_mpi.network.graph import Graph
from ddl_mpi.network.hosting import Network
from ddl_mpi.network.settings import NetworkSettings

_ELECTRONICS = 50e-9
_AMPLIFIER = 100e-12
# The centre is placed by searches from so many nodes, and from fewer if that would visit too many links.
_MOST_SEARCHES, _MOST_VISITS = 200, 10_000_000


def link_metres(graph: Graph, settings: NetworkSettings) -> np.ndarray:
    if settings.topology == "positions" and graph.positions is not None:
        return np.linalg.norm(graph.positions[graph.source] - graph.positions[graph.target], axis=1)
    return np.full(len(graph.source), settings.link_metres)


def _link_joules(sent: np.ndarray, received: np.ndarray, metres: np.ndarray) -> np.ndarray:
    return 8 * (sent * (_ELECTRONICS + _AMPLIFIER * np.square(metres)) + received * _ELECTRONICS)


def radio_joules(graph: Graph, sent: np.ndarray, metres: np.ndarray) -> np.ndarray:
    """Each node's energy, if so many bytes are sent on each link and all of them arrive."""
    return np.bincount(graph.source, _link_joules(sent, sent[graph.reverse], metres), graph.nodes)


class Meter:
    """What the hosted nodes have spent so far."""

    def __init__(self, network: Network, settings: NetworkSettings) -> None:
        graph, links = network.graph, slice(network.links.start, network.links.stop)
        self._network, self._owner = network, graph.source[links] - network.nodes.start
        self._metres = link_metres(graph, settings)[links]
        if settings.broadcast:  # a transmission is for all neighbours, so it must reach the farthest
            farthest = np.zeros(len(network.nodes))
            np.maximum.at(farthest, self._owner, self._metres)
            self._metres = farthest[self._owner]

    def node_joules(self) -> np.ndarray:
        network = self._network
        joules = _link_joules(network.bytes_sent, network.bytes_received, self._metres)
        return np.bincount(self._owner, joules, len(network.nodes)).astype(np.float64)

    def read(self) -> tuple[int, np.ndarray]:
        return int(self._network.bytes_sent.sum()), self.node_joules()

    @staticmethod
    def total(readings: Iterable[tuple[int, np.ndarray]]) -> dict[str, float]:
        """Of all ranks' readings. The sum is exact, so that it does not depend on the ranks."""
        sent, joules = zip(*readings, strict=True)
        return {"bytes_sent": sum(sent), "joules": math.fsum(np.concatenate(joules))}


def traffic_to_centre(graph: Graph, node_bytes: np.ndarray) -> np.ndarray:
    """Bytes on each link if every node's data went by a shortest path to the node where that costs least."""
    from scipy.sparse import csgraph, csr_matrix

    ends = graph.source[graph.can_send], graph.target[graph.can_send]
    links = csr_matrix((np.ones(len(ends[0])), ends), (graph.nodes, graph.nodes))
    senders, weights = np.arange(graph.nodes), node_bytes
    if graph.nodes > (searches := min(_MOST_SEARCHES, 1 + _MOST_VISITS // (links.nnz + 1))):
        senders = np.random.default_rng(0).choice(graph.nodes, searches, p=node_bytes / node_bytes.sum())
        weights = np.ones(searches)
    centre = (weights @ csgraph.dijkstra(links, indices=senders, unweighted=True)).argmin()
    order, parents = csgraph.breadth_first_order(links.T, centre)
    load, sent = node_bytes.astype(np.int64), np.zeros(len(graph.source), np.int64)
    for node in order[:0:-1]:
        first, last = graph.offsets[node : node + 2]
        sent[first + np.searchsorted(graph.target[first:last], parents[node])] = load[node]
        load[parents[node]] += load[node]
    return sent
