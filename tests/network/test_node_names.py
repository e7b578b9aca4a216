"""Names in a graph are matched to the nodes' sources."""

from pathlib import Path

import numpy as np
import pytest

from ddl_mpi.errors import InputError
from ddl_mpi.network.node_names import NodeMatcher, NodeOrigin
from ddl_mpi.network.settings import NetworkSettings
from ddl_mpi.network.topologies import build_graph

SITES = "west.csv north.csv south.csv"


def make_origins(sources):
    return [NodeOrigin(Path(f"shards/node-{node}.h5"), name) for node, name in enumerate(sources.split())]


def match_labels(sources, labels):
    matched = NodeMatcher(len(sources.split()), make_origins(sources), "edges.csv").match(labels.split())
    return [matched[label] for label in labels.split()]


def build_from_table(tmp_path, text, **settings):
    (tmp_path / "graph.csv").write_text(text)
    return build_graph(
        NetworkSettings(path=str(tmp_path / "graph.csv"), **settings), 3, 0, make_origins(SITES)
    )


@pytest.mark.parametrize(
    ("sources", "labels", "expected"),
    [
        (SITES, "north south west", [1, 2, 0]),
        (SITES, "NORTH south.csv West north", [1, 2, 0, 1]),
        (SITES, "node-2 node-0 node-1", [2, 0, 1]),
        ("west/log.csv north/log.csv", "north west", [1, 0]),
        ("north/west.csv north/north.csv", "north west", [1, 0]),
        ("b/log.csv a/log.csv", "a/log.csv b/log.csv", [1, 0]),
        ("a A", "A a", [1, 0]),
        ("Z\u00fcrich Bern", "bern zu\u0308rich", [1, 0]),
        ("1.csv 10.csv 2.csv", "1 2 10", [0, 2, 1]),
        ("3.csv 1.csv 2.csv", "1 2 3", [1, 2, 0]),
        ("node-1.csv node-0.csv", "node-0 node-1", [1, 0]),
        # Labels that name no source go by their natural order.
        (SITES, "0 1 2", [0, 1, 2]),
        (SITES, "n3 n1 n2", [2, 0, 1]),
        (SITES, "node-1 node-2 node-3", [0, 1, 2]),
        ("1 2 3", "0 1 2", [0, 1, 2]),
        ("0 1 2", "1 2 3", [0, 1, 2]),
        ("all.csv all.csv all.csv", "hall attic roof", [1, 0, 2]),
        ("site-1.csv site-2.csv site-10.csv", "10 2 1", [2, 1, 0]),
    ],
)
def test_labels_match_expected_nodes(sources, labels, expected):
    assert match_labels(sources, labels) == expected


@pytest.mark.parametrize(
    ("sources", "labels", "message"),
    [
        (SITES, "north south wset", "no node has the source 'wset', and it omits 'west.csv'"),
        (SITES, "north south", "omits 'west.csv'"),
        (SITES, "north south west east", "no node has the source 'east'$"),
        ("a/log.csv b/log.csv c.csv", "log c", "'log' is ambiguous"),
        ("101 107 112", "101 107 113", "no node has the source '113'"),
        ("2 3 4", "1 2 3", "no node has the source '1'"),
        (SITES, "hall attic roof", "their sources are 'west.csv', 'north.csv'"),
        ("site-3.csv site-1.csv site-2.csv", "1 2 3", "use the names of the sources"),
    ],
)
def test_partial_or_ambiguous_match_names_cause(sources, labels, message):
    with pytest.raises(InputError, match=message):
        match_labels(sources, labels)


@pytest.mark.parametrize("seed", range(3))
def test_match_recovers_any_order_of_sources(seed):
    order = np.random.default_rng(seed).permutation(200)
    sources = " ".join(f"data/Site_{number}.csv" for number in order)
    assert match_labels(sources, " ".join(f"site_{n}" for n in range(200))) == np.argsort(order).tolist()


def test_array_within_file_matches_file_name():
    origins = [NodeOrigin(Path("node-0.h5"), "Y in west.npz"), NodeOrigin(Path("node-1.h5"), "Y in east.npz")]
    assert NodeMatcher(2, origins, "edges.csv").match(["east", "west"]) == {"east": 1, "west": 0}


@pytest.mark.parametrize(
    "text",
    [
        "north,1,0\nsouth,2,0\nwest,0,0\n",
        "site,x,y\nnorth,1,0\nsouth,2,0\nwest,0,0\n",
        "id,town,x,y\n1,north,1,0\n2,south,2,0\n3,west,0,0\n",
        "room,x,y\nhall,0,0\nattic,1,0\nroof,2,0\n",
    ],
)
def test_positions_follow_sources(tmp_path, text):
    graph = build_from_table(tmp_path, text, topology="positions", radius=1.5)
    assert graph.positions.tolist() == [[0, 0], [1, 0], [2, 0]]


def test_timetable_follows_sources(tmp_path):
    text = "source,target,start,end\nnorth,west,0,1\nnorth,south,1,2\n"
    graph = build_from_table(tmp_path, text, topology="timetable")
    is_linked = graph.in_range(graph.source, graph.target, 1)
    assert np.c_[graph.source, graph.target][is_linked].tolist() == [[1, 2], [2, 1]]


def test_integer_pairs_from_0_are_indices_whatever_the_sources():
    settings = NetworkSettings(topology="edges", edges=[(0, 1), (0, 2)])
    assert np.bincount(build_graph(settings, 3, 0, make_origins("2 0 1")).source).tolist() == [2, 1, 1]


def test_named_pairs_require_named_nodes():
    with pytest.raises(InputError, match="the nodes have no file names"):
        build_graph(NetworkSettings(topology="edges", edges=[("a", "b")]), 2, 0)
