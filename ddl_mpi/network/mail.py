"""The messages of one round, as bytes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

HEADER = np.dtype([("link", "<u4"), ("size", "<u4"), ("sequence", "<u2"), ("round", "<u2")])
"""What precedes each payload: the two addresses, its length, its number on the link, and when it left."""
ACKNOWLEDGEMENT_BYTES = 4


class Mail(NamedTuple):
    """Message i goes along the hosted link `links[i]`, or came from its far end. Links are in order."""

    links: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    data: np.ndarray

    @classmethod
    def of_rows(cls, links: np.ndarray, table: np.ndarray, rows: np.ndarray) -> Mail:
        """Each link gets one of a table's rows."""
        size = table.nbytes // max(1, len(table))
        data = np.ascontiguousarray(table).reshape(-1).view(np.uint8)
        return cls(links, rows * size, np.full(len(links), size), data)

    @classmethod
    def of(cls, links: Sequence[int] | np.ndarray, payloads: Sequence[bytes]) -> Mail:
        sizes = np.array([len(payload) for payload in payloads], np.int64)
        data = np.frombuffer(bytearray().join(payloads), np.uint8)
        return cls(np.asarray(links, np.int64), sizes.cumsum() - sizes, sizes, data)

    def take(self, chosen: np.ndarray) -> Mail:
        return Mail(self.links[chosen], self.starts[chosen], self.sizes[chosen], self.data)

    def payloads(self) -> list[tuple[int, bytes]]:
        """Each message's link and bytes."""
        spans = zip(self.links.tolist(), self.starts.tolist(), self.sizes.tolist(), strict=True)
        return [(link, self.data[start : start + size].tobytes()) for link, start, size in spans]


class Arrivals(NamedTuple):
    """A link that was held up may deliver several messages at once, oldest first."""

    mail: Mail
    sequences: np.ndarray
    ages: np.ndarray
    """Rounds since each was sent."""
