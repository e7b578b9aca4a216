"""All that nodes know of the network: their own links, a clock, and what their messages have told them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.network.link_quality import LinkQuality
from ddl_mpi.network.mail import Arrivals, Mail
from ddl_mpi.network.state import Stateful
from ddl_mpi.network.survey import Survey


class Radio(NamedTuple):
    """The simulator's services. `Neighbourhood` describes them."""

    open: Callable[[int], int]
    carry: Callable[[int, Mail, np.ndarray, bool], tuple[Arrivals, np.ndarray]]
    drop: Callable[[int], None]
    in_range: Callable[[], np.ndarray]
    wait: Callable[[int | None, tuple[int, ...]], bool]
    longest: Callable[[int], int]
    poll: Callable[[bool, int], bool]


class NeedsOtherLinksError(InputError):
    """A part of a method cannot work on this kind of graph."""


class Neighbourhood(Stateful):
    """Arrays have the hosted `nodes`, or their `links`, on the first axis.

    Rounds are synchronous. Each node decides how long it speaks, and a phase ends when the last has ended.
    Every rank must make the same calls.
    """

    def __init__(
        self,
        nodes: range,
        offsets: np.ndarray,
        neighbour: np.ndarray,
        can_send: np.ndarray,
        radio: Radio,
        clock: Callable[[], int],
        *,
        one_way: bool,
        moving: bool,
        bits: int | None,
    ) -> None:
        self.nodes, self.links = nodes, range(len(neighbour))
        self.offsets = offsets
        """The i-th hosted node's links are offsets[i] to offsets[i + 1]."""
        self.degree = np.diff(offsets)
        self.link_node = np.repeat(np.arange(len(nodes)), self.degree)
        """For each link, the place of its node among the hosted ones."""
        self.neighbour = neighbour
        """For each link, the number of the node at its far end."""
        self.one_way, self.moving, self.bits = one_way, moving, bits
        self.present, self.ready = np.ones((2, len(nodes)), bool)
        """Which nodes are switched on, and which of those finish a local step in this iteration."""
        self._can_send, self._radio, self._clock = can_send, radio, clock
        self.quality = LinkQuality(self.link_node, len(nodes), acknowledged=not one_way)
        self.survey = Survey(self)

    @property
    def now(self) -> int:
        """The number of rounds so far."""
        return self._clock()

    def require(self, *, two_way: bool = False, fixed: bool = False) -> None:
        if two_way and self.one_way:
            raise NeedsOtherLinksError("needs two-way links, but the graph is directed; use block-push")
        if fixed and self.moving:
            raise NeedsOtherLinksError("needs links that stay, but the graph changes; use block-admm")

    def usable(self) -> np.ndarray:
        """The links on which a node can send in the next round."""
        usable = self._can_send & self.present[self.link_node]
        return usable & self._radio.in_range() if self.moving else usable

    def sum_over_links(self, link_values: np.ndarray) -> np.ndarray:
        """Each node's sum over its links."""
        return np.bincount(self.link_node, link_values, len(self.nodes))

    def links_of(self, node: int) -> slice:
        return slice(self.offsets[node], self.offsets[node + 1])

    def open(self, capacity: int) -> int:
        """A new stream, for messages of at most `capacity` bytes."""
        return self._radio.open(capacity)

    def drop(self, stream: int) -> None:
        """Forget a stream's messages that are still under way."""
        self._radio.drop(stream)

    def send(self, stream: int, mail: Mail, same_round: bool = False) -> tuple[Mail, np.ndarray]:
        """One round, or one more message in the last. Returns what came, and which were acknowledged."""
        arrivals, acknowledged = self._radio.carry(
            stream, mail, self.quality.number(mail.links), not same_round
        )
        self.quality.learn(mail.links, acknowledged, arrivals)
        return arrivals.mail, acknowledged

    def speaking(self, rounds: int | np.ndarray) -> Iterator[np.ndarray | None]:
        """For each round of a phase, the links that speak in it. `rounds` is for all nodes, or for each."""
        if isinstance(rounds, np.ndarray):
            limits = (rounds * self.present)[self.link_node]
            return (done < limits for done in range(self.longest(limits)))
        return (None for _ in range(rounds))

    def paced(self, rounds: float | np.ndarray) -> np.ndarray:
        """For each node, `rounds` stretched to make up for the lost and late messages that it has seen."""
        return np.maximum(1, np.ceil(rounds * self.quality.slowdown - 0.1)).astype(np.int64)

    def longest(self, counts: np.ndarray) -> int:
        """How often the clock must repeat a phase, of which each node wants so many."""
        return self._radio.longest(int(counts.max(initial=0)))

    def wait(self, due: int | None, *streams: int) -> bool:
        """Sleep until the round `due`, or until another node acts. False once all are done."""
        return self._radio.wait(due, streams)

    def poll(self, objections: np.ndarray) -> bool:
        """Whether no node objects: the global test of Liang et al., and the one call that is not local.

        It is charged as a flood: a byte on every link, and when it passes, the rounds to cross the network.
        """
        return self._radio.poll(bool(objections.any()), int(self.survey.diameter.max()))
