"""Building the graph that `[network]` describes."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np

from ddl_mpi.errors import InputError, called
from ddl_mpi.network.graph import Graph
from ddl_mpi.network.motion import Timetable, Wanderers
from ddl_mpi.network.node_names import NodeMatcher, NodeOrigin
from ddl_mpi.network.settings import NetworkSettings

MAX_EDGES = 2_000_000
_ONE_WAY = ("ring", "erdos-renyi", "edges", "timetable")
_ROUNDS_TO_CROSS_THE_RANGE = 10
_DRAWS = 200


def build_graph(
    settings: NetworkSettings, nodes: int, seed: int, origins: Sequence[NodeOrigin | None] = ()
) -> Graph:
    """`origins` are what the names in the user's graph are matched to."""
    if settings.directed and settings.topology not in _ONE_WAY:
        raise InputError(f"network.directed goes with the topologies {', '.join(_ONE_WAY)}")
    if settings.topology in _NAMED_BUILDERS:
        matcher = NodeMatcher(nodes, origins, settings.path or called("network.edges"))
        graph = _NAMED_BUILDERS[settings.topology](settings, matcher)
    else:
        graph = _BUILDERS[settings.topology](settings, nodes, np.random.default_rng([seed, 1]))
    graph.remove_edges_from(list(nx.selfloop_edges(graph)))
    if len(parts := _parts(graph)) > 1:
        cure = "raise network.radius" if settings.topology == "positions" else "add edges"
        fault = "not strongly connected" if settings.directed else "disconnected"
        raise InputError(
            f"the graph of {settings.path or called('network.edges')} is {fault}: it has {len(parts)} "
            f"parts, and nodes {sorted(parts[0])[:8]} (from 0) cannot both reach and hear the rest; {cure}"
        )
    pairs = np.array(graph.edges, np.int64).reshape(-1, 2)
    forward, backward = pairs @ [nodes, 1], pairs @ [1, nodes]
    links = np.union1d(forward, backward)
    can_send = np.isin(links, forward) | (not settings.directed)
    places = nx.get_node_attributes(graph, "pos")
    positions = np.array([places[node] for node in range(nodes)], float) if places else None
    return Graph(nodes, *np.divmod(links, nodes), can_send, positions, graph.graph.get("in_range"))


def _parts(graph: Any) -> list[set[int]]:
    find = nx.strongly_connected_components if graph.is_directed() else nx.connected_components
    return sorted(find(graph), key=len)


def _kind(settings: NetworkSettings) -> Any:
    return nx.DiGraph if settings.directed else nx.Graph


def _limit_edges(expected: float) -> None:
    if expected > MAX_EDGES:
        raise InputError(
            f"{called('network.topology')} would have about {expected:,.0f} edges; the limit is {MAX_EDGES:,}"
        )


def _within(points: np.ndarray, radius: float) -> Any:
    graph = nx.Graph()
    graph.add_nodes_from((node, {"pos": point}) for node, point in enumerate(points))
    edges = 0
    for node, point in enumerate(points):
        near = np.flatnonzero(np.square(points[:node] - point).sum(axis=1) <= radius**2)
        _limit_edges(edges := edges + len(near))
        graph.add_edges_from((node, other) for other in near.tolist())
    return graph


def _first_connected(draw: Callable[[], Any], key: str) -> Any:
    for _ in range(_DRAWS):
        graph = draw()
        if len(_parts(graph)) == 1:
            return graph
        if nx.number_of_isolates(graph) > 30:  # no draw will be lucky enough
            break
    raise InputError(f"the random graph is disconnected in every draw; raise network.{key}")


def _geometric(settings: NetworkSettings, nodes: int, random: np.random.Generator) -> Any:
    radius = settings.radius or math.sqrt((math.log(nodes) + 3) / (math.pi * nodes))
    return _first_connected(lambda: _within(random.random((nodes, 2)), radius), "radius")


def _erdos_renyi(settings: NetworkSettings, nodes: int, random: np.random.Generator) -> Any:
    chance = settings.probability or min(1.0, (math.log(nodes) + 2) / nodes)
    _limit_edges(chance * nodes**2 / 2)
    return _first_connected(
        lambda: nx.fast_gnp_random_graph(nodes, chance, int(random.integers(2**31)), settings.directed),
        "probability",
    )


def _grid(settings: NetworkSettings, nodes: int, random: np.random.Generator) -> Any:
    columns = math.ceil(math.sqrt(nodes))
    return _within(np.array([divmod(node, columns)[::-1] for node in range(nodes)], float), 1.0)


def _complete(settings: NetworkSettings, nodes: int, random: np.random.Generator) -> Any:
    _limit_edges(nodes**2 / 2)
    return nx.complete_graph(nodes)


def _listed(settings: NetworkSettings, matcher: NodeMatcher) -> Any:
    if settings.path:
        from ddl_mpi.readers.edge_lists import read_edges

        pairs = read_edges(Path(settings.path))
    else:
        pairs = [(str(one), str(other)) for one, other in settings.edges or []]
    labels = {label for pair in pairs for label in pair}
    if {end for pair in settings.edges or () for end in pair} == set(range(matcher.node_count)):
        matched = {str(node): node for node in range(matcher.node_count)}  # indices, whatever the sources
    else:
        matched = matcher.match(labels, allow_unmatched=bool(settings.path))
    return _link_nodes(pairs, matched, settings, matcher.node_count)


def _link_nodes(
    pairs: list[tuple[str, str]], matched: dict[str, int], settings: NetworkSettings, node_count: int
) -> Any:
    graph = nx.empty_graph(node_count, _kind(settings))
    graph.add_edges_from((matched[source], matched[target]) for source, target in pairs)
    return graph


def _timetabled(settings: NetworkSettings, matcher: NodeMatcher) -> Any:
    from ddl_mpi.readers.timetables import read_timetable

    named, times = read_timetable(Path(settings.path or ""))
    matched = matcher.match({label for pair in named for label in pair})
    rows = np.hstack([[(matched[source], matched[target]) for source, target in named], times])
    graph = _link_nodes(named, matched, settings, matcher.node_count)
    graph.graph["in_range"] = Timetable(
        *(rows if settings.directed else np.vstack([rows, rows[:, [1, 0, 2, 3]]])).T
    )
    return graph


def _mobile(settings: NetworkSettings, nodes: int, random: np.random.Generator) -> Any:
    """Any two nodes may meet. The default range is too short to link them all at most moments."""
    radius = settings.radius or math.sqrt((math.log(nodes) + 1) / (math.pi * nodes))
    speed = settings.speed or radius / _ROUNDS_TO_CROSS_THE_RANGE
    starts, headings = random.random((nodes, 2)), random.uniform(0, 2 * math.pi, nodes)
    velocities = speed * random.uniform(0.5, 1.5, (nodes, 1)) * np.c_[np.cos(headings), np.sin(headings)]
    graph = _complete(settings, nodes, random)
    nx.set_node_attributes(graph, dict(enumerate(starts)), "pos")
    graph.graph["in_range"] = Wanderers(starts, velocities, radius)
    return graph


def _placed(settings: NetworkSettings, matcher: NodeMatcher) -> Any:
    from ddl_mpi.readers.edge_lists import read_position_table

    points, ids, name_columns = read_position_table(Path(settings.path or ""))
    if len(points) != matcher.node_count:
        raise InputError(
            f"{settings.path} has {len(points)} positions, but there are {matcher.node_count} nodes"
        )
    labels = next((column for column in name_columns if any(map(matcher.find_nodes, column))), ids) or []
    matched = matcher.match(labels) if labels else {}
    rows = np.argsort([matched[label] for label in labels]) if labels else slice(None)
    graph = _within(points[rows], settings.radius or 0.0)
    return graph


_BUILDERS: dict[str, Callable[[NetworkSettings, int, np.random.Generator], Any]] = {
    "ring": lambda settings, nodes, random: nx.cycle_graph(nodes, _kind(settings)),
    "random": _geometric,
    "erdos-renyi": _erdos_renyi,
    "grid": _grid,
    "star": lambda settings, nodes, random: nx.star_graph(nodes - 1),
    "complete": _complete,
    "mobile": _mobile,
}
_NAMED_BUILDERS: dict[str, Callable[[NetworkSettings, NodeMatcher], Any]] = {
    "edges": _listed,
    "positions": _placed,
    "timetable": _timetabled,
}
