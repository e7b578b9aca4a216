"""Repeating a node's latest news on each link until the neighbour has it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ddl_mpi.network.mail import Mail
from ddl_mpi.network.state import Stateful

if TYPE_CHECKING:
    from ddl_mpi.network.neighbourhood import Neighbourhood


class Outbox(Stateful):
    """On one-way links nothing is acknowledged, so news is repeated until its loss is unlikely."""

    per_link = ("pending", "_tries")

    def __init__(self, network: Neighbourhood, capacity: int) -> None:
        self.network, self.stream = network, network.open(capacity)
        self.pending = np.zeros(len(network.links), bool)
        self._tries = np.zeros(len(network.links), np.int64)

    def post(self, links: np.ndarray | slice | int) -> None:
        self.pending[links], self._tries[links] = True, 0

    def due(self, with_dead: bool = False) -> np.ndarray:
        """The links that have something to send in the next round."""
        links = np.flatnonzero(self.pending & self.network.usable())
        return links if with_dead else links[self.network.quality.alive(links)]

    def send(self, mail: Mail, same_round: bool = False) -> Mail:
        arrived, is_done = self.network.send(self.stream, mail, same_round)
        if self.network.one_way:
            self._tries[mail.links] += 1
            is_done = (
                self._tries[mail.links] >= self.network.quality.patience[self.network.link_node[mail.links]]
            )
        self.pending[mail.links[is_done]] = False
        return arrived

    def drain(
        self, exchange: Callable[[np.ndarray], object], with_dead: bool = False, linger: int = 0
    ) -> None:
        """Call `exchange` with each round's links, until every node's news has reached its neighbours.

        `with_dead` tries dead links once more. For `linger` rounds, nodes wait for links out of range.
        """
        network = self.network
        deadline = network.now + linger * network.moving
        while True:
            links, with_dead = self.due(with_dead), False
            is_waiting = network.now < deadline and (self.pending & self._awaited()).any()
            if not network.wait(0 if len(links) or is_waiting else None, self.stream):
                return
            exchange(links)

    def _awaited(self) -> np.ndarray:
        return self.network.present[self.network.link_node] & self.network.quality.alive()
