"""How nodes learn the network's size, diameter and mixing time, and build a spanning tree.

Each node tells its neighbours whenever its record changes. The record names the best root that it has
heard of, its distance from that root, and the largest distance, node number and degree heard of so far.
"""

from typing import TYPE_CHECKING

import numpy as np

from ddl_mpi.network.mail import Mail
from ddl_mpi.network.outbox import Outbox
from ddl_mpi.network.state import Stateful
from ddl_mpi.runtime.jit import kernel

if TYPE_CHECKING:
    from ddl_mpi.network.neighbourhood import Neighbourhood

_FIELDS = _EPOCH, _SINCE, _ROOT, _HOPS, _DEPTH, _SIZE, _MAX_DEGREE, _DEGREE, _PARENT = range(9)
_NOBODY = 2**16 - 1
_ITERATIONS_BETWEEN_PROBES = 5
_SPARE_LINKS = 2  # about so many links of each node are kept beside the tree's


@kernel
def _rank(record: np.ndarray) -> int:
    """Lower is better: the newest election, then the longest-serving root, then a hash that favours node 0.

    With the hash, a node changes its mind about log(size) times, however the nodes are numbered.
    """
    lot = np.int64(record[_ROOT]) * 40503 % 2**16
    return int((_NOBODY - np.int64(record[_EPOCH])) << 32 | np.int64(record[_SINCE]) << 16 | lot)


@kernel
def _rounded_up(count: int) -> int:
    """To five significant bits, so that a growing count is news only log(count) times."""
    step = 1
    while count > 32 * step:
        step *= 2
    return -(-count // step) * step


@kernel
def _stand(record: np.ndarray, epoch: int, node: int, since: int) -> None:
    record[_EPOCH], record[_SINCE], record[_ROOT], record[_PARENT] = epoch, since, node, _NOBODY
    record[_HOPS] = record[_DEPTH] = 0
    record[_SIZE] = max(record[_SIZE], _rounded_up(node + 1))


@kernel
def _merge(
    links: np.ndarray,
    starts: np.ndarray,
    data: np.ndarray,
    owner: np.ndarray,
    neighbour: np.ndarray,
    offsets: np.ndarray,
    first_node: int,
    since: np.ndarray,
    records: np.ndarray,
    heard: np.ndarray,
) -> np.ndarray:
    """Returns the links of the nodes whose records have changed."""
    news = np.zeros(len(owner) if len(links) else 0, np.bool_)
    for message, link in enumerate(links):
        node, theirs = owner[link], heard[link]
        for field in range(len(theirs)):
            theirs[field] = data[starts[message] + 2 * field] + 256 * data[starts[message] + 2 * field + 1]
        own, changed = records[node], False
        if theirs[_EPOCH] > own[_EPOCH]:
            _stand(own, np.int64(theirs[_EPOCH]), first_node + node, since[node])
            changed = True
        if _rank(theirs) < _rank(own) or (_rank(theirs) == _rank(own) and theirs[_HOPS] + 1 < own[_HOPS]):
            own[_SINCE], own[_ROOT], own[_PARENT] = theirs[_SINCE], theirs[_ROOT], neighbour[link]
            own[_HOPS] = theirs[_HOPS] + 1
            own[_DEPTH], changed = _rounded_up(np.int64(own[_HOPS])), True
        for field in range(_DEPTH if _rank(theirs) == _rank(own) else _SIZE, _DEGREE):
            if theirs[field] > own[field]:
                own[field], changed = theirs[field], True
        if changed:
            news[offsets[node] : offsets[node + 1]] = True
    return np.flatnonzero(news)


class Survey(Stateful):
    """Every answer is one node's own. Counts above 32 are rounded up, by at most 6%."""

    per_node = ("_records", "_since")
    per_link = ("_heard",)

    def __init__(self, network: Neighbourhood) -> None:
        self.network = network
        self._records = np.zeros((len(network.nodes), len(_FIELDS)), "<u2")
        self._heard = np.zeros((len(network.links), len(_FIELDS)), "<u2")
        self._records[:, _PARENT] = self._heard[:, _PARENT] = _NOBODY
        self._since = np.zeros(len(network.nodes), np.int64)
        self.has_news = np.zeros(len(network.nodes), bool)
        """Which nodes have heard of a change in this iteration's survey."""
        self.outbox = Outbox(network, self._records[0].nbytes)

    def update(self, iteration: int) -> None:
        """Survey the network if a node is new, or has lost its parent. Otherwise this takes no round."""
        network, records, began = self.network, self._records, self.network.now
        is_new = network.present & (records[:, _SIZE] == 0)
        is_orphan = network.sum_over_links(self.to_parent & ~network.quality.alive()) > 0
        standing = is_new | (is_orphan & network.present & (not network.moving))
        self.has_news[:] = standing
        self._since[is_new] = min(iteration, _NOBODY)
        for node in np.flatnonzero(standing).tolist():
            # A node that joins late may shorten paths, and only a new election lowers the depth.
            epoch = int(records[node, _EPOCH]) + (iteration > 0 and not network.moving)
            _stand(records[node], epoch, network.nodes[node], self._since[node])
            self.outbox.post(network.links_of(node))
        if is_new.any():
            degrees = network.sum_over_links(network.usable())[is_new]
            records[is_new, _DEGREE] = records[is_new, _MAX_DEGREE] = degrees
        self.outbox.drain(self._exchange, with_dead=iteration % _ITERATIONS_BETWEEN_PROBES == 0)
        # News of a node one hop deeper than any known would have come by now, unless it is being repeated.
        ends = began + (3 * self.depth + 2)[standing & (network.degree > 0)]
        if end := network.longest(ends):
            network.wait(end + 1)

    def _exchange(self, links: np.ndarray) -> None:
        network = self.network
        mail = self.outbox.send(
            Mail.of_rows(links, self._records[network.link_node[links]], np.arange(len(links)))
        )
        self.has_news[network.link_node[mail.links]] = True
        places = network.link_node, network.neighbour, network.offsets, network.nodes.start
        self.outbox.post(
            _merge(mail.links, mail.starts, mail.data, *places, self._since, self._records, self._heard)
        )

    def _field(self, field: int) -> np.ndarray:
        return self._records[:, field].astype(np.int64)

    @property
    def size(self) -> np.ndarray:
        """The number of nodes: they are numbered from 0, so one more than the largest number."""
        return np.maximum(1, self._field(_SIZE))

    @property
    def depth(self) -> np.ndarray:
        """The most hops from the root to any node."""
        return self._field(_DEPTH)

    @property
    def diameter(self) -> np.ndarray:
        """An upper bound on the hops between any two nodes."""
        return self.size - 1 if self.network.one_way else np.minimum(2 * self.depth, self.size - 1)

    @property
    def max_degree(self) -> np.ndarray:
        return self._field(_MAX_DEGREE)

    @property
    def mixing_rounds(self) -> np.ndarray:
        """An estimate of the square root of the Laplacian's condition number. It is exact for a long ring."""
        return np.maximum(1, self.depth * np.sqrt(2 * self.max_degree) / np.pi)

    @property
    def is_root(self) -> np.ndarray:
        return self._field(_PARENT) == _NOBODY

    @property
    def neighbour_degree(self) -> np.ndarray:
        return self._heard[:, _DEGREE].astype(np.int64)

    @property
    def to_parent(self) -> np.ndarray:
        return self._field(_PARENT)[self.network.link_node] == self.network.neighbour

    @property
    def to_children(self) -> np.ndarray:
        return self._heard[:, _PARENT] == self.network.link_node + self.network.nodes.start

    @property
    def backbone(self) -> np.ndarray:
        """A connected part of the links, alike at both ends: the tree, and a few others drawn by a hash."""
        network = self.network
        own = network.link_node + network.nodes.start
        low, high = np.minimum(own, network.neighbour), np.maximum(own, network.neighbour)
        lot = (low * 7919 + high) * (high + 104729) * 2654435761 % 2**32 / 2**32
        fewest = np.minimum(self._field(_DEGREE)[network.link_node], self.neighbour_degree)
        return self.to_parent | self.to_children | (lot * fewest < _SPARE_LINKS) | network.moving
