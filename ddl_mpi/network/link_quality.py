"""What a node learns about loss, delay and dead neighbours from the messages that it gets."""

import numpy as np

from ddl_mpi.network.mail import Arrivals
from ddl_mpi.network.state import Stateful
from ddl_mpi.runtime.jit import kernel

_ARRIVED, _MISSED, _GAPS, _STALENESS, _AGE = range(5)
_MEMORY = 0.995  # per arrival, so that a node follows its last few hundred messages
_LONGEST_GAP = 30  # a longer one is an absence, and says nothing about loss
# A node treats a silent neighbour as dead. It waits until mere loss is this unlikely to be the cause.
_CHANCE_OF_FALSE_ALARM = 1e-7
_PATIENCE = (10, 500)
_SEQUENCES = 2**16


@kernel
def _learn(
    sent: np.ndarray,
    acknowledged: np.ndarray,
    heard: np.ndarray,
    sequences: np.ndarray,
    ages: np.ndarray,
    owner: np.ndarray,
    silence: np.ndarray,
    last_heard: np.ndarray,
    tallies: np.ndarray,
    patience: np.ndarray,
) -> None:
    for message, link in enumerate(sent):
        silence[link] = 0 if acknowledged[message] else silence[link] + 1
    for message, link in enumerate(heard):
        gap = (sequences[message] - last_heard[link] - 1) % _SEQUENCES if last_heard[link] else 0
        gap = gap if gap <= _LONGEST_GAP else 0
        silence[link], last_heard[link] = 0, sequences[message] + _SEQUENCES
        tally = tallies[owner[link]]
        for place, value in enumerate((1, gap, min(gap, 1), gap * (gap + 1) // 2, ages[message])):
            tally[place] = _MEMORY * tally[place] + value
        patience[owner[link]] = 0


@kernel
def _refresh(tallies: np.ndarray, patience: np.ndarray) -> None:
    for node in range(len(patience)):
        if not patience[node]:
            tally = tallies[node]
            rate = (tally[_ARRIVED] + 4) / (
                tally[_ARRIVED] + tally[_MISSED] + 5
            )  # wary while it knows little
            burst = max(1.0, rate * tally[_MISSED] / max(1.0, tally[_GAPS]))
            tries = burst * np.log(_CHANCE_OF_FALSE_ALARM) / np.log(1 - rate * rate)
            patience[node] = min(max(tries, _PATIENCE[0]), _PATIENCE[1])


@kernel
def _alive(
    links: np.ndarray, owner: np.ndarray, silence: np.ndarray, tallies: np.ndarray, patience: np.ndarray
) -> np.ndarray:
    alive = np.ones(len(links), np.bool_)
    for place, link in enumerate(links):
        if silence[link] >= _PATIENCE[0]:
            if not patience[owner[link]]:
                _refresh(tallies, patience)
            alive[place] = silence[link] < patience[owner[link]]
    return alive


@kernel
def _number(links: np.ndarray, last_sent: np.ndarray) -> np.ndarray:
    sequences = np.empty(len(links), np.int64)
    for message, link in enumerate(links):
        sequences[message] = last_sent[link] = (last_sent[link] + 1) & (_SEQUENCES - 1)
    return sequences


class LinkQuality(Stateful):
    """Gaps in sequence numbers show loss. On two-way links, missing acknowledgements show a dead node."""

    per_node = ("_tallies", "_patience")
    per_link = ("silence", "_last_sent", "_last_heard")

    def __init__(self, link_node: np.ndarray, nodes: int, acknowledged: bool) -> None:
        self._link_node, self._acknowledged = link_node, acknowledged
        self._links = np.arange(len(link_node))
        self.silence, self._last_sent, self._last_heard = np.zeros((3, len(link_node)), np.int64)
        """Tries since the neighbour last answered."""
        self._tallies = np.zeros((nodes, 5))
        self._patience = np.zeros(nodes, np.int64)  # 0 while it is out of date

    def number(self, links: np.ndarray) -> np.ndarray:
        return _number(links, self._last_sent)

    def learn(self, sent: np.ndarray, acknowledged: np.ndarray, arrivals: Arrivals) -> None:
        outcome = sent[: len(sent) * self._acknowledged], acknowledged, arrivals.mail.links, *arrivals[1:]
        _learn(*outcome, self._link_node, self.silence, self._last_heard, self._tallies, self._patience)

    @property
    def patience(self) -> np.ndarray:
        """For each node, after how many tries in vain it gives up on a link."""
        _refresh(self._tallies, self._patience)
        return self._patience

    def alive(self, links: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Whether these links' neighbours have answered lately."""
        return _alive(self._links[links], self._link_node, self.silence, self._tallies, self._patience)

    @property
    def slowdown(self) -> np.ndarray:
        """For each node, about how many rounds do the work of one on a sound network."""
        arrived, missed, _, staleness, age = self._tallies.T
        sent = np.maximum(arrived + missed, 1e-9)
        tries = np.maximum(1, sent / np.maximum(arrived, sent / 20))
        # Losses in bursts leave a link's news staler than scattered ones do.
        return tries + age / sent + 0.12 * np.maximum(0, 1 + staleness / sent - tries)
