"""Where a token goes next: laps of a depth-first search, from what the token and its holder know.

The token carries two sets of node numbers: those that it has heard of, and those visited in this lap.
"""

import numpy as np

from ddl_mpi.network.neighbourhood import Neighbourhood
from ddl_mpi.network.settings import MAX_NODES
from ddl_mpi.network.state import Stateful

_NO_LINK = -1


class Tour(Stateful):
    per_node = ("_sets", "_sizes", "laps", "_way_back")
    per_link = ("_last_used",)
    capacity = 4 + 2 * -(-MAX_NODES // 8)

    def __init__(self, network: Neighbourhood) -> None:
        self.network, nodes = network, len(network.nodes)
        self._sets = np.zeros((nodes, 2, -(-MAX_NODES // 8)), np.uint8)
        self._sizes, self.laps = np.zeros((2, nodes), np.int64)
        self._way_back = np.full(nodes, _NO_LINK)  # among the node's own links
        self._last_used = np.zeros(len(network.links), np.int64)

    def _unpacked(self, node: int, size: int) -> np.ndarray:
        return np.unpackbits(self._sets[node, :, : -(-size // 8)], axis=1, count=size).astype(bool)

    def size(self, node: int) -> int:
        """One more than the largest node number heard of."""
        neighbours = self.network.neighbour[self.network.links_of(node)]
        return int(max(self._sizes[node], self.network.nodes[node] + 1, neighbours.max(initial=0) + 1))

    def next_link(self, node: int, hop: int) -> int | None:
        network, own = self.network, self.network.nodes[node]
        links = np.arange(network.offsets[node], network.offsets[node + 1])
        self._sizes[node] = self.size(node)
        known, visited = sets = self._unpacked(node, self._sizes[node])
        neighbours, is_alive = network.neighbour[links], network.quality.alive(links)
        known[neighbours] = known[own] = visited[own] = visited[neighbours[~is_alive]] = True
        is_open, back = is_alive & network.usable()[links], self._way_back[node]
        can_go_back = back != _NO_LINK and is_open[back]
        if (known <= visited).all() or not (network.moving or can_go_back or (~visited[neighbours]).any()):
            self.laps[node], self._way_back[node], can_go_back = self.laps[node] + 1, _NO_LINK, False
            visited[:] = np.arange(len(visited)) == own
        self._sets[node, :, : -(-len(known) // 8)] = np.packbits(sets, axis=1)
        choices = links[is_open & ~visited[neighbours]]
        if not len(choices):
            choices = links[[back]] if can_go_back and not network.moving else links[is_open]
        if not len(choices):
            return None
        link = int(choices[self._last_used[choices].argmin()])
        self._last_used[link] = hop
        return link

    def encode(self, node: int) -> bytes:
        head = np.array([self._sizes[node], min(self.laps[node], 2**16 - 1)], "<u2")
        return head.tobytes() + self._sets[node, :, : -(-self._sizes[node] // 8)].tobytes()

    def arrive(self, link: int, hop: int, payload: bytes) -> bytes:
        """Take in the head of a payload that came on `link`, and return its rest."""
        node = int(self.network.link_node[link])
        self._sizes[node], self.laps[node] = np.frombuffer(payload, "<u2", 2)
        length = -(-self._sizes[node] // 8)
        self._sets[node] = 0
        self._sets[node, :, :length] = np.frombuffer(payload, np.uint8, 2 * length, 4).reshape(2, -1)
        if not self._unpacked(node, self.size(node))[1, self.network.nodes[node]]:
            self._way_back[node] = link - self.network.offsets[node]
        self._last_used[link] = hop
        return payload[4 + 2 * length :]
