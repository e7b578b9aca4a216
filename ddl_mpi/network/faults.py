"""Which messages are lost or late, and which nodes are away.

Every draw is a hash of the seed, the link or node, and the round, so it is the same in any placement.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from ddl_mpi.errors import InputError
from ddl_mpi.network.graph import Graph
from ddl_mpi.runtime.jit import kernel

_Share = Annotated[float, Meta(ge=0, le=1)]
_Rounds = Annotated[int, Meta(ge=1, le=10_000)]
_Natural = Annotated[int, Meta(ge=0)]
_Nodes = _Natural | list[_Natural]

_LOSS, _SLEEP, _DELAY = range(3)


class FaultSettings(Struct, frozen=True, kw_only=True):
    """The `[faults]` section. Groups of nodes are a list, or a number of them to be drawn."""

    link_loss: _Share = 0.0
    burst_rounds: _Rounds = 1
    delay: Annotated[int, Meta(ge=0, le=100)] = 0
    sleep: _Share = 0.0
    sleep_rounds: _Rounds = 5
    bits: Annotated[int, Meta(ge=2, le=24)] | None = None
    leave: _Nodes = 0
    leave_at: _Natural = 20
    join: _Nodes = 0
    join_at: _Natural = 20
    partition: _Nodes = 0
    partition_at: _Natural = 20
    heal_at: _Natural | None = None
    slow: _Nodes = 0
    slow_factor: Annotated[int, Meta(ge=1, le=1000)] = 5


@kernel
def _uniform(seed: int, purpose: int, keys: np.ndarray, now: int, spell: int) -> np.ndarray:
    """A number in [0, 1) per key that holds for `spell` rounds. The keys' spells are out of step."""
    draws = np.empty(len(keys))
    for place, key in enumerate(keys):
        state = np.uint64(0)
        for word in (seed, purpose, key, (now + key * 7919) // spell):  # SplitMix64 over the words
            state += np.uint64(word) + np.uint64(0x9E3779B97F4A7C15)
            state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            state ^= state >> np.uint64(31)
        draws[place] = (state >> np.uint64(11)) / 2.0**53
    return draws


@dataclass(frozen=True)
class Faults:
    """Settings with their groups of nodes chosen, as masks over all nodes."""

    settings: FaultSettings
    seed: int
    leaving: np.ndarray
    joining: np.ndarray
    cut_off: np.ndarray
    slow: np.ndarray

    def present(self, iteration: int) -> np.ndarray:
        gone = self.leaving & (iteration >= self.settings.leave_at)
        return ~(gone | self.joining & (iteration < self.settings.join_at))

    def lagging(self, iteration: int) -> np.ndarray:
        """The slow nodes that finish no local step in this iteration. They take turns."""
        return self.slow & ((iteration + np.arange(len(self.slow))) % self.settings.slow_factor > 0)

    def sides(self, iteration: int) -> np.ndarray:
        """Links work only between nodes on the same side."""
        healed = self.settings.heal_at is not None and iteration >= self.settings.heal_at
        return self.cut_off & (iteration >= self.settings.partition_at and not healed)

    def events(self) -> list[int]:
        """The iterations at which the graph changes."""
        settings = self.settings
        times = (settings.leave_at, settings.join_at, settings.partition_at, settings.heal_at)
        groups = (self.leaving, self.joining, self.cut_off, self.cut_off)
        return [time for time, group in zip(times, groups, strict=True) if time is not None and group.any()]

    def lost(self, links: np.ndarray, now: int) -> np.ndarray:
        return _uniform(self.seed, _LOSS, links, now, self.settings.burst_rounds) < self.settings.link_loss

    def asleep(self, nodes: np.ndarray, now: int) -> np.ndarray:
        return _uniform(self.seed, _SLEEP, nodes, now, self.settings.sleep_rounds) < self.settings.sleep

    def delays(self, links: np.ndarray, now: int) -> np.ndarray:
        return (_uniform(self.seed, _DELAY, links, now, 1) * (self.settings.delay + 1)).astype(np.int64)


def plan_faults(settings: FaultSettings, graph: Graph, seed: int) -> Faults:
    if settings.heal_at is not None and settings.heal_at <= settings.partition_at:
        raise InputError("faults.heal_at must be later than faults.partition_at")
    random = np.random.default_rng([seed, 2])
    nobody = np.zeros(graph.nodes, bool)
    leaving = _group("leave", settings.leave, graph, random, nobody)
    joining = _group("join", settings.join, graph, random, leaving)
    if (leaving | joining).all():
        raise InputError("faults.leave and faults.join name every node; one must stay throughout")
    cut_off = _group("partition", settings.partition, graph, random, nobody)
    return Faults(
        settings, seed, leaving, joining, cut_off, _group("slow", settings.slow, graph, random, nobody)
    )


def _group(
    key: str, wanted: int | list[int], graph: Graph, random: np.random.Generator, away: np.ndarray
) -> np.ndarray:
    group = np.zeros(graph.nodes, bool)
    if isinstance(wanted, list):
        if max(wanted, default=0) >= graph.nodes:
            raise InputError(f"faults.{key} names node {max(wanted)}, but nodes are 0 to {graph.nodes - 1}")
        group[wanted] = True
    elif key == "slow" and wanted <= graph.nodes:
        group[random.choice(graph.nodes, wanted, replace=False)] = True
    elif wanted:
        import networkx as nx

        rest = graph.to_networkx().to_undirected()
        rest.remove_nodes_from(np.flatnonzero(away).tolist())
        if wanted >= len(rest):
            raise InputError(f"faults.{key} = {wanted} leaves none of the {graph.nodes} nodes")
        if key == "partition":
            group[list(nx.bfs_tree(rest, int(random.integers(graph.nodes))))[:wanted]] = True
        else:
            for _ in range(wanted):  # drawn so that the others stay connected
                node = int(random.choice(sorted(set(rest) - set(nx.articulation_points(rest)))))
                rest.remove_node(node)
                group[node] = True
    return group
