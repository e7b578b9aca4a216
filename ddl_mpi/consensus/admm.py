"""The network's mean of one matrix per node, by relaxed per-link ADMM (Bastianello et al., 2021).

Node k holds a target u, and a variable z per link. Each round:

    v = (u + sum of z) / (1 + rho * degree)       its estimate of the mean
    send 2 rho v - z along each link              the estimate and the link's multiplier in one
    z += 0.9 * (message - z)                      if the neighbour's message arrived

The fixed point is the mean whatever z was, so targets may change between rounds, and loss leaves no bias.
"""

from typing import Any, ClassVar

import numpy as np

from ddl_mpi.consensus import Stamps
from ddl_mpi.network.channel import Channel
from ddl_mpi.network.codec import Quantiser
from ddl_mpi.network.neighbourhood import Neighbourhood
from ddl_mpi.network.state import Stateful
from ddl_mpi.runtime.jit import kernel

_RELAXATION = 0.9
_WANTED, _COUPLED = 1, 2


@kernel
def _estimate(
    targets: np.ndarray,
    z: np.ndarray,
    roles: np.ndarray,
    offsets: np.ndarray,
    rho: np.ndarray,
    mean: np.ndarray,
    outgoing: np.ndarray,
) -> None:
    """A link is coupled once its neighbour has been heard. Until then, it carries the estimate alone."""
    for node in range(len(targets)):
        target, value, degree = targets[node], mean[node], 0
        for place in range(len(value)):
            value[place] = target[place]
        for link in range(offsets[node], offsets[node + 1]):
            degree += roles[link] == _COUPLED
            for place in range(len(value) if roles[link] == _COUPLED else 0):
                value[place] += z[link, place]
        shrink, penalty = mean.dtype.type(1 / (1 + rho[node] * degree)), mean.dtype.type(rho[node])
        for place in range(len(value)):
            value[place] *= shrink
        for link in range(offsets[node], min(offsets[node + 1], len(outgoing))):
            for place in range(len(value) if roles[link] == _WANTED else 0):
                z[link, place] = penalty * value[place]
            for place in range(len(value) if roles[link] else 0):
                outgoing[link, place] = (penalty + penalty) * value[place] - z[link, place]


@kernel
def _relax(z: np.ndarray, incoming: np.ndarray, arrived: np.ndarray) -> None:
    share = z.dtype.type(_RELAXATION)
    for link in range(len(z)):
        if arrived[link]:
            for place in range(z.shape[1]):
                z[link, place] += share * (incoming[link, place] - z[link, place])


def _flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), array.shape[1] * array.shape[2])


class AdmmAverage(Stateful):
    """Write each hosted node's matrix into `targets`, call `run`, and read its estimate from `mean`.

    The mean is over the nodes that can be reached. A `lean` average uses only the survey's backbone. A
    `stiffness` above 1 raises rho, so that the estimates follow noisy targets more smoothly.
    """

    per_node: ClassVar[tuple[str, ...]] = ("targets", "mean", "_rho")
    per_link = ("z", "_coupled")

    def __init__(
        self,
        network: Neighbourhood,
        rows: int,
        columns: int,
        dtype: Any = np.float64,
        codec: Quantiser | None = None,
        lean: bool = False,
        stiffness: float = 1.0,
    ) -> None:
        network.require(two_way=True)
        self.network, self._lean, self._stiffness = network, lean, stiffness
        self.channel = Channel(network, rows, columns, dtype, codec)
        self.targets = np.zeros((len(network.nodes), rows, columns), dtype)
        self.mean = np.zeros_like(self.targets)
        self.z = np.zeros((len(network.links), rows, columns), dtype)
        self._coupled = np.zeros(len(network.links), bool)
        self._rho = np.zeros(len(network.nodes))
        self._chosen = np.ones(len(network.links), bool)

    def mix(self, values: np.ndarray, rounds: int | np.ndarray) -> None:
        self.targets[:] = values
        values[:] = self.run(rounds)

    def run(self, rounds: int | np.ndarray) -> np.ndarray:
        self.begin()
        for speaking in self.network.speaking(rounds):
            self.round(speaking)
        return self.estimate()

    def begin(self) -> None:
        """Follow the survey. The best rho is 1 / sqrt(the product of the Laplacian's extreme modes)."""
        survey = self.network.survey
        rho = self._stiffness * survey.mixing_rounds / (survey.max_degree + 2)
        for link in np.flatnonzero((rho != self._rho)[self.network.link_node] & self._coupled):
            node = self.network.link_node[link]
            self.z[link] += (rho[node] - self._rho[node]) * self.mean[node]  # the multiplier stays
        self._rho[:] = rho
        if self._lean:
            self._chosen = survey.backbone

    def round(self, speaking: np.ndarray | None, stamps: Stamps | None = None) -> None:
        wanted = self._chosen & self.network.usable()
        # A link that is gone loses its multiplier, or it would pull towards a node that is not there.
        self._coupled &= wanted & self.channel.alive
        self._estimate(wanted + self._coupled.astype(np.int8), self.channel.outgoing)
        sending = wanted if speaking is None else wanted & speaking
        if stamps:
            self.channel.outgoing[:, -1, -1] = stamps.sent
        incoming, arrived = self.channel.exchange(self.channel.outgoing, sending)
        arrived &= wanted & (incoming[:, -1, -1] >= stamps.required) if stamps else wanted
        _relax(_flat(self.z), _flat(incoming), arrived)
        self._coupled |= arrived

    def estimate(self) -> np.ndarray:
        self._estimate(_COUPLED * self._coupled.astype(np.int8), self.z[:0])
        return self.mean

    def _estimate(self, roles: np.ndarray, outgoing: np.ndarray) -> None:
        links = _flat(self.z), roles, self.network.offsets
        _estimate(_flat(self.targets), *links, self._rho, _flat(self.mean), _flat(outgoing))

    def uncouple(self) -> None:
        """Drop the multipliers, for targets that have nothing to do with the last ones."""
        self._coupled[:] = False

    def replace(self, node: int, places: Any, values: np.ndarray) -> None:
        """Begin afresh at some places of a node's flattened matrix. Every node should do the same."""
        _flat(self.targets)[node, places] = _flat(self.mean)[node, places] = values
        _flat(self.z)[self.network.links_of(node), places] = self._rho[node] * values
