"""`exchange`: arrays of one shape between neighbours."""

from typing import Any

import numpy as np

from ddl_mpi.network.codec import Quantiser, Section, add_change, encode_change
from ddl_mpi.network.mail import Mail
from ddl_mpi.network.neighbourhood import Neighbourhood
from ddl_mpi.network.state import Stateful
from ddl_mpi.network.transport import copy_payloads
from ddl_mpi.runtime.jit import kernel

_ROUNDS_BETWEEN_PROBES = 4  # of a link whose neighbour seems dead
_FIRST_MESSAGE_BITS = 4  # more, for a message that is far from the last: a first one, or after an absence


@kernel
def _encode(
    links: np.ndarray,
    outgoing: np.ndarray,
    references: np.ndarray,
    parities: np.ndarray,
    sections: np.ndarray,
    extra_bits: np.ndarray,
    dead_bands: np.ndarray,
    data: np.ndarray,
) -> np.ndarray:
    ends, size = np.empty(len(links), np.int64), 0
    for message, link in enumerate(links):
        new, old = outgoing[link], references[link]
        moved = whole = new.dtype.type(0)
        for place in range(sections[0, 0] * sections[0, 1]):
            moved += (new[place] - old[place]) ** 2
            whole += new[place] ** 2
        extra = extra_bits[link] + _FIRST_MESSAGE_BITS * (2 * moved > whole)
        data[size] = parities[link]
        size += 1 + encode_change(new, old, sections, extra, dead_bands[link], 0, data[size + 1 :])
        ends[message] = size
    return ends


@kernel
def _confirm(
    links: np.ndarray,
    starts: np.ndarray,
    data: np.ndarray,
    sections: np.ndarray,
    references: np.ndarray,
    parities: np.ndarray,
) -> None:
    for message, link in enumerate(links):
        add_change(data[starts[message] + 1 :], sections, references[link])
        parities[link] ^= 1


@kernel
def _decode(
    links: np.ndarray,
    starts: np.ndarray,
    data: np.ndarray,
    sections: np.ndarray,
    decoded: np.ndarray,
    incoming: np.ndarray,
) -> None:
    for message, link in enumerate(links):
        parity, value = data[starts[message]], incoming[link]
        base, latest = decoded[link, parity], decoded[link, 1 - parity]
        for place in range(len(value)):
            value[place] = base[place]
        add_change(data[starts[message] + 1 :], sections, value)
        for place in range(len(value)):
            latest[place] = value[place]


class Channel(Stateful):
    """A stream of messages of one shape, `rows` by `columns`, between neighbours.

    With a `codec`, or on radios with few bits, the sender codes each message as its change from the last
    one that was acknowledged. The rounding error then shrinks as the messages settle. An acknowledgement
    may be lost, so the receiver keeps two messages, and a parity bit names the one that was built on.
    """

    per_link = ("_sent", "_parities", "_decoded", "_skipped")

    def __init__(
        self, network: Neighbourhood, rows: int, columns: int, dtype: Any, codec: Quantiser | None = None
    ) -> None:
        if codec is None and network.bits:
            codec = Quantiser(Section(rows, columns, network.bits), dtype=dtype)
        codec = codec if codec and codec.sections[:, 2].any() else None
        if codec:
            network.require(two_way=True)
        self.network, self._codec = network, codec
        self.layout = codec or Quantiser(Section(rows, columns), dtype=dtype)
        links, length = len(network.links), rows * columns
        self.outgoing = np.zeros((links, rows, columns), dtype)
        """A buffer that callers may fill and pass to `exchange`."""
        self.extra_bits = np.zeros(len(network.nodes), np.int64)
        """By how many bits each node raises the codec's precision."""
        self._incoming = np.zeros_like(self.outgoing)
        self._size = 1 + codec.capacity if codec else length * self.outgoing.itemsize
        self.stream = network.open(self._size)
        self._data = np.empty(links * self._size if codec else 0, np.uint8)
        self._sent = np.zeros((links, length if codec else 0), dtype)
        self._decoded = np.zeros((links, 2, self._sent.shape[1]), dtype)
        self._parities, self._skipped = np.zeros((2, links), np.uint8)

    def exchange(
        self, outgoing: np.ndarray, sending: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Send one message per hosted link, or only where `sending` is true. Only those are paid for.

        Returns what each link's neighbour sent, and whether it arrived. Both arrays are valid until the
        next call. A message that did not arrive holds no meaning.
        """
        chosen = self.network.usable() if sending is None else self.network.usable() & sending
        if np.count_nonzero(alive := self.alive) < len(alive):
            self._skipped[:] = (self._skipped + (chosen & ~alive)) % _ROUNDS_BETWEEN_PROBES
            chosen &= alive | (self._skipped == 0)
        (links,) = chosen.nonzero()
        table = np.ascontiguousarray(outgoing, self.outgoing.dtype).reshape(len(outgoing), self._width)
        incoming = self._incoming.reshape(table.shape)
        if self._codec:
            mail = self._exchange_coded(self._codec, links, table, incoming)
        else:
            mail, _ = self.network.send(self.stream, Mail.of_rows(links, table, links))
            copy_payloads(
                mail.data,
                mail.starts,
                mail.sizes,
                incoming.reshape(-1).view(np.uint8),
                mail.links * self._size,
            )
        arrived = np.zeros(len(table), bool)
        arrived[mail.links] = True
        return self._incoming, arrived

    @property
    def _width(self) -> int:
        return self.outgoing.shape[1] * self.outgoing.shape[2]

    def _exchange_coded(
        self, codec: Quantiser, links: np.ndarray, table: np.ndarray, incoming: np.ndarray
    ) -> Mail:
        extra = self.extra_bits[self.network.link_node]
        coding = codec.sections, extra, codec.dead_band * 0.5**extra, self._data
        ends = _encode(links, table, self._sent, self._parities, *coding)
        sizes = np.diff(ends, prepend=0)
        sent = Mail(links, ends - sizes, sizes, self._data[: sizes.sum()])
        mail, acknowledged = self.network.send(self.stream, sent)
        _confirm(*sent.take(acknowledged)[:2], sent.data, codec.sections, self._sent, self._parities)
        _decode(mail.links, mail.starts, mail.data, codec.sections, self._decoded, incoming)
        return mail

    @property
    def alive(self) -> np.ndarray:
        """For each link, whether its neighbour has answered lately enough to count as there."""
        return self.network.quality.alive()

    def restart(self) -> None:
        """Begin a new subject: messages that are still under way about the old one are dropped."""
        self.network.drop(self.stream)
        self._sent[:] = self._decoded[:] = 0
