"""Plain consensus averaging, with Metropolis weights."""

from typing import Any

import numpy as np

from ddl_mpi.network.channel import Channel
from ddl_mpi.network.codec import Quantiser
from ddl_mpi.network.neighbourhood import Neighbourhood
from ddl_mpi.network.state import Stateful
from ddl_mpi.runtime.jit import kernel


@kernel
def _mix(
    values: np.ndarray,
    sent: np.ndarray,
    heard: np.ndarray,
    arrived: np.ndarray,
    owner: np.ndarray,
    weights: np.ndarray,
) -> None:
    for link in range(len(arrived)):
        if arrived[link]:  # a lost message's weight stays with the node's own value
            for row in range(values.shape[1]):
                value = values[owner[link], row]
                for column in range(len(value)):
                    value[column] += weights[link] * (heard[link, row, column] - sent[link, row, column])


class Gossip(Stateful):
    def __init__(
        self,
        network: Neighbourhood,
        rows: int,
        columns: int,
        dtype: Any = np.float64,
        codec: Quantiser | None = None,
    ) -> None:
        network.require(two_way=True)
        self.network, self.channel = network, Channel(network, rows, columns, dtype, codec)

    def run(self, values: np.ndarray, rounds: int | np.ndarray) -> None:
        """Move each hosted node's matrix towards its neighbours', in place."""
        network, sent, weights = self.network, self.channel.outgoing, None
        for speaking in network.speaking(rounds):
            if weights is None or network.moving:
                degree = network.sum_over_links(network.usable())[network.link_node]
                weights = (1 / (1 + np.maximum(degree, network.survey.neighbour_degree))).astype(sent.dtype)
            sent[:] = values[network.link_node]
            _mix(values, sent, *self.channel.exchange(sent, speaking), network.link_node, weights)

    mix = run
