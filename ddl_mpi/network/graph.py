"""The simulator's graph as plain arrays, which every rank holds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Graph:
    """Each edge is two links, one from each end. Links are sorted by source, then by target."""

    nodes: int
    source: np.ndarray
    target: np.ndarray
    can_send: np.ndarray
    """False for the link that runs against a one-way edge."""
    positions: np.ndarray | None = None
    in_range: Callable[[np.ndarray, np.ndarray, int], np.ndarray] | None = None
    """If the graph changes: which pairs of sources and targets are linked in a given round."""

    @cached_property
    def offsets(self) -> np.ndarray:
        """Node k's links are offsets[k] to offsets[k + 1]."""
        return np.searchsorted(self.source, np.arange(self.nodes + 1))

    @cached_property
    def reverse(self) -> np.ndarray:
        """For each link, the link that runs the other way."""
        return np.lexsort((self.source, self.target))

    @property
    def directed(self) -> bool:
        return not self.can_send.all()

    def to_networkx(self, links: np.ndarray | bool = True) -> Any:
        """A directed graph of these links, as far as they can send."""
        import networkx as nx

        graph, chosen = nx.empty_graph(self.nodes, nx.DiGraph), self.can_send & links
        graph.add_edges_from(zip(self.source[chosen].tolist(), self.target[chosen].tolist(), strict=True))
        return graph
