"""Averaging over one-way links, by push-sum with running sums (Hadjicostis et al., 2016).

Each round, a node keeps one share of its mass and gives one to each link. It sends the total that it has
ever given to that link, so the next message that arrives makes up for the lost ones. A last column holds
each row's weight, and the estimate is mass over weight.
"""

from typing import Any

import numpy as np

from ddl_mpi.consensus import Stamps
from ddl_mpi.network.channel import Channel
from ddl_mpi.network.codec import Quantiser, Section
from ddl_mpi.network.neighbourhood import Neighbourhood
from ddl_mpi.network.state import Stateful
from ddl_mpi.runtime.jit import kernel


@kernel
def _give(mass: np.ndarray, given: np.ndarray, sending: np.ndarray, offsets: np.ndarray) -> None:
    for node in range(len(mass)):
        mass[node] /= 1 + sending[offsets[node] : offsets[node + 1]].sum()
        for link in range(offsets[node], offsets[node + 1]):
            if sending[link]:
                given[link] += mass[node]


class PushSum(Stateful):
    per_node = ("mass",)
    per_link = ("_given", "_taken")

    def __init__(self, network: Neighbourhood, rows: int, columns: int, dtype: Any = np.float64) -> None:
        exact = Quantiser(Section(rows, columns + 1), dtype=dtype)  # running sums would outgrow few bits
        self.network, self.channel = network, Channel(network, rows, columns + 1, dtype, exact)
        self.mass = np.zeros((len(network.nodes), rows, columns + 1), dtype)
        self._given, self._taken = np.zeros((2, *self.channel.outgoing.shape), dtype)

    def mix(self, values: np.ndarray, rounds: int | np.ndarray) -> None:
        """Mass that is still under way from an earlier call joins this one."""
        self.mass[..., :-1], self.mass[..., -1] = values, 1
        for speaking in self.network.speaking(rounds):
            self.round(speaking)
        values[:] = self.estimate()

    def round(self, speaking: np.ndarray | None, stamps: Stamps | None = None) -> None:
        """Of a message that is out of date, only the weight is taken."""
        sending = self.network.usable() & self.channel.alive & (True if speaking is None else speaking)
        _give(self.mass, self._given, sending, self.network.offsets)
        if stamps:
            self._given[:, -1, -2] = stamps.sent
        incoming, arrived = self.channel.exchange(self._given, speaking)
        for link in np.flatnonzero(arrived):
            mass, share = self.mass[self.network.link_node[link]], incoming[link] - self._taken[link]
            is_current = not stamps or incoming[link, -1, -2] >= stamps.required[link]
            mass += share if is_current else mass * share[:, -1:] / mass[:, -1:]
            self._taken[link] = incoming[link]

    def estimate(self) -> np.ndarray:
        return self.mass[..., :-1] / np.maximum(self.mass[..., -1:], 1e-30)
