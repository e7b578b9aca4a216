"""Messages up and down the survey's spanning tree. A round costs time only for the nodes that speak in it."""

import heapq
from collections.abc import Callable

import numpy as np

from ddl_mpi.network.courier import Courier
from ddl_mpi.network.neighbourhood import Neighbourhood
from ddl_mpi.network.state import Stateful

_NOTHING, _REPORT = b"n", b"r"
_ROUNDS_PER_HOP = 2  # allowed to a subtree, before its parent asks whether it is alive


class Tree(Stateful):
    """A node that finds its parent dead starts a new survey, which mends the tree for the next sweep."""

    def __init__(self, network: Neighbourhood, upward_bytes: int, downward_bytes: int) -> None:
        network.require(two_way=True, fixed=True)
        self.network = network
        self._streams = network.open(1 + upward_bytes), network.open(downward_bytes)

    def up(self, report: Callable[[int, dict[int, bytes]], bytes]) -> None:
        """Each node calls `report` with its children's messages by link, and sends the result to its parent.

        A parent waits for a child as long as that answers its pings, which are empty messages.
        """
        network, survey, owner = self.network, self.network.survey, self.network.link_node.tolist()
        courier = Courier(network, self._streams[0])
        reports: list[dict[int, bytes]] = [{} for _ in network.nodes]
        parents = {owner[link]: link for link in np.flatnonzero(survey.to_parent).tolist()}
        awaited = survey.to_children & network.usable() & network.quality.alive()
        missing = network.sum_over_links(awaited).astype(np.int64).tolist()
        waits = network.paced(_ROUNDS_PER_HOP * (survey.depth + 1)).tolist()
        pings = [(network.now + waits[owner[link]], link) for link in np.flatnonzero(awaited).tolist()]
        heapq.heapify(pings)
        ready = [node for node, count in enumerate(missing) if not count and network.present[node]]
        while True:
            for node in ready:
                payload = report(node, dict(sorted(reports[node].items())))
                reports[node] = {}
                if node in parents:
                    courier.post(parents[node], _REPORT + payload)
            while pings and (not awaited[pings[0][1]] or pings[0][0] <= network.now + 1):
                if awaited[link := heapq.heappop(pings)[1]]:
                    courier.post(link, b"")
                    heapq.heappush(pings, (network.now + 1 + waits[owner[link]], link))
            if not courier.wait(pings[0][0] if pings else None):
                return
            arrived, dead = courier.round()
            ready = []
            for link, payload in [*arrived, *((link, _NOTHING) for link in dead)]:
                if payload == b"":
                    if link not in courier.waiting and not (
                        missing[owner[link]] and parents.get(owner[link]) == link
                    ):
                        courier.post(link, _NOTHING)  # it has given its parent up, or has another
                elif awaited[link]:
                    awaited[link], missing[owner[link]] = False, missing[owner[link]] - 1
                    reports[owner[link]] |= {link: payload[1:]} if payload != _NOTHING else {}
                    ready += [] if missing[owner[link]] else [owner[link]]

    def down(self, relay: Callable[[int, bytes | None], Callable[[int], bytes]]) -> None:
        """Each node calls `relay` with its parent's message, or None at the root.

        The result gives the message for each link to a child.
        """
        network, owner = self.network, self.network.link_node.tolist()
        courier = Courier(network, self._streams[1])
        children: list[list[int]] = [[] for _ in network.nodes]
        for link in np.flatnonzero(network.survey.to_children & network.quality.alive()).tolist():
            children[owner[link]].append(link)
        waiting = network.survey.to_parent
        ready = dict.fromkeys(np.flatnonzero(network.survey.is_root & network.present).tolist())
        while True:
            for node, payload in ready.items():
                message_for = relay(node, payload)
                for link in children[node]:
                    courier.post(link, message_for(link))
            if not courier.wait():
                return
            heard = {link: payload for link, payload in courier.round()[0] if waiting[link]}
            waiting[list(heard)] = False
            ready = {owner[link]: payload for link, payload in heard.items()}

    def sum_to_root(self, values: np.ndarray) -> None:
        """In place: each node's row becomes the sum over its subtree."""

        def add(node: int, reports: dict[int, bytes]) -> bytes:
            for payload in reports.values():
                values[node] += np.frombuffer(payload, values.dtype)
            return values[node].tobytes()

        self.up(add)

    def total(self, values: np.ndarray) -> None:
        """In place: every node that the root can reach gets the same sum over all."""

        def adopt(node: int, payload: bytes | None) -> Callable[[int], bytes]:
            if payload is not None:
                values[node] = np.frombuffer(payload, values.dtype)
            return lambda link: values[node].tobytes()

        self.sum_to_root(values)
        self.down(adopt)
