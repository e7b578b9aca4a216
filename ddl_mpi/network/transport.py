"""Moving bytes along links: within a process, or over the MPI graph communicator."""

import numpy as np

from ddl_mpi.network.graph import Graph
from ddl_mpi.network.mail import HEADER, Mail
from ddl_mpi.runtime.jit import kernel
from ddl_mpi.runtime.world import World

_HEADER_BYTES = HEADER.itemsize


@kernel
def _copy(source: np.ndarray, target: np.ndarray, size: int) -> None:
    for byte in range(size):
        target[byte] = source[byte]


@kernel
def copy_payloads(
    source: np.ndarray, starts: np.ndarray, sizes: np.ndarray, target: np.ndarray, places: np.ndarray
) -> None:
    for message in range(len(starts)):
        _copy(source[starts[message] :], target[places[message] :], sizes[message])


@kernel
def _frame(
    links: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    data: np.ndarray,
    sequences: np.ndarray,
    now: int,
    reverse: np.ndarray,
    destinations: np.ndarray,
    totals: np.ndarray,
) -> np.ndarray:
    """Each message behind its header, by destination. Fills in the bytes for each destination."""
    totals[:] = 0
    for message, link in enumerate(links):
        totals[destinations[link]] += _HEADER_BYTES + sizes[message]
    places, size = np.empty(len(totals), np.int64), 0
    for destination, total in enumerate(totals):
        places[destination], size = size, size + total
    frames = np.empty(size, np.uint8)
    for message, link in enumerate(links):
        frame = frames[places[destinations[link]] :]
        words = reverse[link], sizes[message], sequences[message] | now % 2**16 << 16
        for byte in range(_HEADER_BYTES):
            frame[byte] = words[byte // 4] >> 8 * (byte % 4) & 255
        _copy(data[starts[message] :], frame[_HEADER_BYTES:], sizes[message])
        places[destinations[link]] += _HEADER_BYTES + sizes[message]
    return frames


@kernel
def _unframe(frames: np.ndarray, first_link: int, n_links: int) -> np.ndarray:
    """The links, starts, sizes and sequence numbers. A link brings at most one message."""
    table, count, place = np.zeros((4, n_links), np.int64), 0, 0
    while place < len(frames):
        for byte in range(4):
            table[0, count] |= np.int64(frames[place + byte]) << 8 * byte
            table[2, count] |= np.int64(frames[place + 4 + byte]) << 8 * byte
        table[0, count] -= first_link
        table[1, count] = place + _HEADER_BYTES
        table[3, count] = frames[place + 8] + 256 * np.int64(frames[place + 9])
        count, place = count + 1, place + _HEADER_BYTES + table[2, count]
    return table[:, :count]


class Transport:
    """For the `links` of one rank. `host` is each node's rank, or -1 if that has died."""

    def __init__(self, graph: Graph, links: range, host: np.ndarray, world: World) -> None:
        self._first, self._reverse = links.start, graph.reverse[links.start : links.stop]
        peer = host[graph.target[links.start : links.stop]]
        remote = (peer != world.rank) & (peer >= 0)
        targets = sorted(set(peer[remote & graph.can_send[links.start : links.stop]].tolist()))
        sources = sorted(set(peer[remote & graph.can_send[self._reverse]].tolist()))
        self._transfer = world.link(sources, targets)
        # This rank is the last destination.
        self._destinations = np.where(remote, np.searchsorted(targets, peer), len(targets))
        self._totals, self._coming = np.zeros(len(targets) + 1, np.int64), np.zeros(len(sources), np.int64)
        self._ones = [1] * len(targets), [1] * len(sources)

    def move(self, mail: Mail, sequences: np.ndarray, now: int) -> tuple[Mail, np.ndarray]:
        """What the hosted nodes get, with its sequence numbers. Every rank must call this."""
        if self._transfer:
            arrived, sequences = self._swap(mail, sequences, now)
        elif len(mail.links) == len(self._reverse):  # every link gets its opposite's message
            order = self._reverse - self._first
            return Mail(mail.links, mail.starts[order], mail.sizes[order], mail.data), sequences[order]
        else:
            arrived = Mail(self._reverse[mail.links] - self._first, *mail[1:])
        order = arrived.links.argsort()  # the same in every placement
        return arrived.take(order), sequences[order]

    def _swap(self, mail: Mail, sequences: np.ndarray, now: int) -> tuple[Mail, np.ndarray]:
        assert self._transfer
        frames = _frame(*mail, sequences, now, self._reverse, self._destinations, self._totals)
        self._transfer(self._totals[:-1], self._ones[0], self._coming, self._ones[1])
        (*going, own), coming = self._totals.tolist(), self._coming.tolist()
        sent, received = len(frames) - own, np.empty(own + sum(coming), np.uint8)
        received[:own] = frames[sent:]
        self._transfer(frames[:sent], going, received[own:], coming)
        links, starts, sizes, sequences = _unframe(received, self._first, len(self._reverse))
        return Mail(links, starts, sizes, received), sequences
