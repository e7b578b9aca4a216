"""The simulator's side of the network: which process hosts which nodes, the clock, faults and accounts.

Methods never see it. They get its `neighbourhood`.
"""

import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.network.delays import DelayLine
from ddl_mpi.network.faults import Faults
from ddl_mpi.network.graph import Graph
from ddl_mpi.network.mail import ACKNOWLEDGEMENT_BYTES, HEADER, Arrivals, Mail
from ddl_mpi.network.neighbourhood import Neighbourhood, Radio
from ddl_mpi.network.recording import Recorder
from ddl_mpi.network.state import Stateful
from ddl_mpi.network.transport import Transport
from ddl_mpi.runtime.jit import kernel
from ddl_mpi.runtime.world import World

_NEVER = 2**62
_HEADER_BYTES = HEADER.itemsize


def hosted_nodes(nodes: int, world: World, rank: int | None = None) -> range:
    """The nodes of a rank, by default this one. They stay the same when other ranks die."""
    if world.launched > nodes:
        raise InputError(f"{world.launched} ranks for {nodes} nodes; start at most one rank per node")
    place = world.members[world.rank if rank is None else rank]
    return range(place * nodes // world.launched, (place + 1) * nodes // world.launched)


@kernel
def _charge(
    links: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    data: np.ndarray,
    owner: np.ndarray,
    broadcast: bool,
    account: np.ndarray,
) -> None:
    """With `broadcast`, a node pays once for a payload that it sends on several links in a row."""
    for message in range(len(links)):
        last = message - 1
        is_echo = broadcast and message > 0 and owner[links[last]] == owner[links[message]]
        is_echo = is_echo and sizes[last] == sizes[message]
        for byte in range(sizes[message] if is_echo and starts[last] != starts[message] else 0):
            is_echo &= data[starts[last] + byte] == data[starts[message] + byte]
        account[links[message]] += 0 if is_echo else sizes[message] + _HEADER_BYTES


@kernel
def _charge_arrivals(
    sent: np.ndarray,
    acknowledged: np.ndarray,
    heard: np.ndarray,
    sizes: np.ndarray,
    answer_bytes: int,
    bytes_sent: np.ndarray,
    bytes_received: np.ndarray,
) -> None:
    for message, link in enumerate(heard):
        bytes_received[link] += sizes[message] + _HEADER_BYTES
        bytes_sent[link] += answer_bytes
    for message, link in enumerate(sent):
        bytes_received[link] += answer_bytes * acknowledged[message]


class Network(Stateful):
    """The part of the network that one process hosts: one node, several or all."""

    per_link = ("bytes_sent", "bytes_received")

    def __init__(self, graph: Graph, faults: Faults, world: World, broadcast: bool = False) -> None:
        self.graph, self.faults, self.world, self._broadcast = graph, faults, world, broadcast
        self.nodes = hosted_nodes(graph.nodes, world)
        self.links = self.links_of(self.nodes)
        self.rounds = 0
        self.bytes_sent = np.zeros(len(self.links), np.int64)
        self.bytes_received = np.zeros(len(self.links), np.int64)

        host = np.full(graph.nodes, -1)
        for rank in range(world.size):
            host[hosted_nodes(graph.nodes, world, rank)] = rank
        self.lost = host < 0
        """The nodes whose rank has died."""
        self._transport = Transport(graph, self.links, host, world)
        self._hosted = slice(self.links.start, self.links.stop)
        self._own, self._neighbour = graph.source[self._hosted], graph.target[self._hosted]
        self._inward = graph.reverse[self._hosted]
        self._acknowledges = not graph.directed
        self._lines: list[DelayLine] = []
        self._streams = 0
        self.recorder: Recorder | None = None
        radio = Radio(
            self._open, self._carry, self._drop, self._in_range, self._wait, self._longest, self._poll
        )
        self.neighbourhood = Neighbourhood(
            self.nodes,
            graph.offsets[self.nodes.start : self.nodes.stop + 1] - self.links.start,
            self._neighbour.copy(),
            graph.can_send[self._hosted].copy(),
            radio,
            lambda: self.rounds,
            one_way=graph.directed,
            moving=graph.in_range is not None,
            bits=faults.settings.bits,
        )
        self.enter(0)

    def links_of(self, nodes: range) -> range:
        return range(self.graph.offsets[nodes.start], self.graph.offsets[nodes.stop])

    def enter(self, iteration: int) -> None:
        """Apply the departures, arrivals, partitions and slow steps that hold during this iteration."""
        self._iteration, self.present = iteration, self.faults.present(iteration) & ~self.lost
        mine = slice(self.nodes.start, self.nodes.stop)
        self.neighbourhood.present[:] = self.present[mine]
        self.neighbourhood.ready[:] = (self.present & ~self.faults.lagging(iteration))[mine]
        sides, source, target = self.faults.sides(iteration), self.graph.source, self.graph.target
        self._sound = self.present[source] & self.present[target] & (sides[source] == sides[target])
        settings = self.faults.settings
        self._is_flawless = self._sound.all() and not (settings.link_loss or settings.sleep)

    def parts(self) -> list[list[int]]:
        """The groups of present nodes that can reach each other, sooner or later. The largest is first."""
        if self._sound.all():
            return [list(range(self.graph.nodes))]
        import networkx as nx

        groups = sorted(map(sorted, nx.strongly_connected_components(self.graph.to_networkx(self._sound))))
        return sorted((group for group in groups if self.present[group[0]]), key=len, reverse=True)

    def _open(self, capacity: int) -> int:
        if self.faults.settings.delay:
            self._lines.append(DelayLine(len(self.links), self.faults.settings.delay, capacity))
            setattr(self, f"delay_line_{len(self._lines)}", self._lines[-1])  # where `state` finds it
        self._streams += 1
        return self._streams - 1

    def _drop(self, stream: int) -> None:
        if self.recorder:
            self.recorder.restart((self._iteration, self.rounds), stream)
        if self._lines:
            self._lines[stream].clear()

    def _in_range(self) -> np.ndarray:
        assert self.graph.in_range
        return self.graph.in_range(self._own, self._neighbour, self.rounds)

    def _carry(
        self, stream: int, mail: Mail, sequences: np.ndarray, is_new_round: bool
    ) -> tuple[Arrivals, np.ndarray]:
        self.rounds += is_new_round
        acknowledged = np.full(len(mail.links), self._acknowledges)
        transmitted = delivered = mail
        if not self._is_flawless:
            sends, arrives, returns = self._fates(mail.links)
            transmitted, delivered, sequences = mail.take(sends), mail.take(arrives), sequences[arrives]
            acknowledged &= returns
        if self.recorder:
            self.recorder.add((self._iteration, self.rounds), stream, transmitted, self._own, self._neighbour)
        _charge(*transmitted, self._own, self._broadcast, self.bytes_sent)
        sent, (mail, sequences) = mail, self._transport.move(delivered, sequences, self.rounds)
        accounts = self._acknowledges * ACKNOWLEDGEMENT_BYTES, self.bytes_sent, self.bytes_received
        _charge_arrivals(sent.links, acknowledged, mail.links, mail.sizes, *accounts)
        if not self._lines:
            return Arrivals(mail, sequences, np.zeros(len(sequences), sequences.dtype)), acknowledged
        delays = self.faults.delays(self._inward[mail.links], self.rounds)
        return self._lines[stream].pass_through(mail, sequences, delays, self.rounds), acknowledged

    def _fates(self, links: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which messages leave, which of those arrive, and whose acknowledgements come back."""
        faults, now, own = self.faults, self.rounds, self._own[links]
        sends = self.present[own] & ~faults.asleep(own, now)
        arrives = sends & self._sound[self._hosted][links] & ~faults.asleep(self._neighbour[links], now)
        arrives &= ~faults.lost(self.links.start + links, now)
        return sends, arrives, arrives & ~faults.lost(self._inward[links], now)

    def _longest(self, count: int) -> int:
        return int(self.world.maximum(np.array([count]))[0])

    def _wait(self, due: int | None, streams: tuple[int, ...]) -> bool:
        if self._lines and not all(self._lines[stream].is_empty for stream in streams):
            due = 0
        earliest = -self._longest(-(_NEVER if due is None else due))
        if earliest < _NEVER:
            self.rounds = max(self.rounds, earliest - 1)
        return earliest < _NEVER

    def _poll(self, objects: bool, rounds: int) -> bool:
        self.bytes_sent += self.present[self._own]
        self.bytes_received += self._sound[self._hosted]
        objection, rounds = self.world.maximum(np.array([objects, rounds])).tolist()
        self.rounds += 0 if objection else rounds
        return not objection
