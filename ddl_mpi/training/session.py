"""A method on the simulator's network: all the state of a run."""

import numpy as np

from ddl_mpi.methods.base import Method
from ddl_mpi.network.hosting import Network
from ddl_mpi.network.state import Stateful


class Session(Stateful):
    def __init__(self, network: Network, method: Method) -> None:
        self.network, self.method = network, method
        self.stateless = np.zeros(network.graph.nodes, bool)
        """The nodes whose rank had died before the checkpoint, until they have joined again."""

    def step(self, iteration: int) -> None:
        self.network.enter(iteration)
        self.stateless[:] = False
        if self.method.decentralised and self.method.surveys:
            self.network.neighbourhood.survey.update(iteration)
        self.method.step(iteration)

    def leave_out_idle_nodes(self, iteration: int) -> None:
        """Nodes that have not joined again are still lost."""
        self.network.lost |= self.stateless
        self.network.enter(iteration)
