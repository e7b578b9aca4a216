"""Messages that the simulator holds back at their receiver."""

import numpy as np

from ddl_mpi.network.mail import Arrivals, Mail
from ddl_mpi.network.state import Stateful
from ddl_mpi.network.transport import copy_payloads


class DelayLine(Stateful):
    """For one stream. Order is kept: a message that is due brings the older ones of its link along."""

    per_link = ("_data", "_sizes", "_sequences", "_sent", "_due")

    def __init__(self, links: int, longest: int, capacity: int) -> None:
        self._data = np.zeros((links, longest + 2, capacity), np.uint8)
        # A due round of 0 marks a free slot.
        self._sizes, self._sequences, self._sent, self._due = np.zeros((4, links, longest + 2), np.int64)

    @property
    def is_empty(self) -> bool:
        return not self._due.any()

    def clear(self) -> None:
        self._due[:] = 0

    def pass_through(self, mail: Mail, sequences: np.ndarray, delays: np.ndarray, now: int) -> Arrivals:
        slots = mail.links, self._due[mail.links].argmin(axis=1)
        copy_payloads(mail.data, mail.starts, mail.sizes, self._data.reshape(-1), self._starts(*slots))
        self._sizes[slots], self._sequences[slots] = mail.sizes, sequences
        self._sent[slots], self._due[slots] = now, now + delays

        held = self._due > 0
        newest = np.where(held & (self._due <= now), self._sent, 0).max(axis=1, keepdims=True)
        links, places = np.nonzero(held & (self._sent <= newest))
        order = np.lexsort((self._sent[links, places], links))
        slots = links[order], places[order]
        self._due[slots] = 0
        mail = Mail(slots[0], self._starts(*slots), self._sizes[slots], self._data.reshape(-1))
        return Arrivals(mail, self._sequences[slots], now - self._sent[slots])

    def _starts(self, links: np.ndarray, places: np.ndarray) -> np.ndarray:
        return (links * self._data.shape[1] + places) * self._data.shape[2]
