"""Spreading a record to every node. Where two meet, the one with the higher stamp wins."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ddl_mpi.network.mail import Mail
from ddl_mpi.network.neighbourhood import Neighbourhood
from ddl_mpi.network.outbox import Outbox
from ddl_mpi.network.state import Stateful

_STAMP_BYTES = 6
_NODE_BITS = 16
_LINGER_ROUNDS = 300  # for which news waits for links that are out of range


def stamp_of(time: int, node: int) -> int:
    """Later wins, and then the lower node number."""
    return (time + 1 << _NODE_BITS) + (2**_NODE_BITS - 1 - node)


def time_of(stamp: Any) -> Any:
    return (stamp >> _NODE_BITS) - 1


class Flood(Stateful):
    """Records are bytes, at most `capacity` of them, and never empty.

    A `frugal` flood first offers the stamp alone, and a node asks one neighbour for the record. That takes
    three times the rounds, but sends each record once per node and not once per link.
    """

    per_node = ("stamps", "_records", "_sizes", "_asked_for")
    per_link = ("heard", "_wanted")

    def __init__(self, network: Neighbourhood, capacity: int, frugal: bool = False) -> None:
        self.network, self._frugal = network, frugal
        self.outbox = Outbox(network, _STAMP_BYTES + capacity)
        self.stamps, self._sizes, self._asked_for = np.zeros((3, len(network.nodes)), np.int64)
        self._records = np.zeros((len(network.nodes), capacity), np.uint8)
        self.heard = np.zeros(len(network.links), np.int64)
        """The newest stamp that each neighbour has sent."""
        self._wanted = np.zeros(len(network.links), bool)

    def record(self, node: int) -> bytes:
        return self._records[node, : self._sizes[node]].tobytes()

    def publish(self, node: int, stamp: int, record: bytes) -> None:
        links = self.network.links_of(node)
        self.stamps[node], self._sizes[node] = stamp, len(record)
        self._records[node, : len(record)] = np.frombuffer(record, np.uint8)
        self.outbox.post(links)
        self._wanted[links] = not self._frugal

    def round(self, links: np.ndarray, same_round: bool = False) -> list[int]:
        """One round, on the outbox's due links. Returns the hosted nodes that have got a newer record."""
        owner, news = self.network.link_node, {}
        payloads = [
            int(self.stamps[node]).to_bytes(_STAMP_BYTES) + (self.record(node) if is_wanted else b"")
            for node, is_wanted in zip(owner[links], self._wanted[links], strict=True)
        ]
        for link, payload in self.outbox.send(Mail.of(links, payloads), same_round).payloads():
            node, stamp = int(owner[link]), int.from_bytes(payload[:_STAMP_BYTES])
            self.heard[link] = max(self.heard[link], stamp)
            if len(payload) > _STAMP_BYTES and stamp > self.stamps[node]:
                self.publish(node, stamp, payload[_STAMP_BYTES:])
                news[node] = True
            elif stamp > max(self.stamps[node], self._asked_for[node]):  # its own, older stamp is the request
                self._asked_for[node], self._wanted[link] = stamp, False
                self.outbox.post(link)
            elif stamp < self.stamps[node] and self._frugal:
                self._wanted[link] = True
                self.outbox.post(link)
        self.outbox.pending &= self.heard != self.stamps[owner]
        return list(news)

    def drain(self, on_news: Callable[[int], None], with_dead: bool = False) -> None:
        """Go on until every node's neighbours have its record. `on_news` may publish an answer."""

        def exchange(links: np.ndarray) -> None:
            for node in self.round(links):
                on_news(node)

        self.outbox.drain(exchange, with_dead, _LINGER_ROUNDS)
