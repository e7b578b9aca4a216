import networkx as nx
import numpy as np
import pytest

from ddl_mpi.errors import InputError
from ddl_mpi.network.topologies import build_graph
from tests.learning.helpers import config_of


def graph_of(keys, nodes, seed=0):
    return build_graph(config_of(keys).network, nodes, seed)


@pytest.mark.parametrize(
    ("topology", "expected"),
    [
        ("ring", nx.cycle_graph(12)),
        ("grid", nx.grid_2d_graph(3, 4)),
        ("star", nx.star_graph(11)),
        ("complete", nx.complete_graph(12)),
    ],
)
def test_fixed_shapes(topology, expected):
    assert nx.is_isomorphic(
        graph_of(f"network.topology={topology}", 12).to_networkx().to_undirected(), expected
    )


@pytest.mark.parametrize("topology", ["ring", "random", "erdos-renyi", "grid", "star", "complete"])
@pytest.mark.parametrize("nodes", [1, 2, 3, 31])
def test_connected_and_symmetric_at_any_size(topology, nodes):
    graph = graph_of(f"network.topology={topology}", nodes)
    assert nx.is_connected(graph.to_networkx().to_undirected())
    assert np.array_equal(graph.source[graph.reverse], graph.target)
    assert (graph.source != graph.target).all()


def test_random_graphs_follow_the_seed():
    first, again, other = (graph_of("network.topology=random", 30, seed).target for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("text", ["0 1\n1 2\n2 1\n", "from;to\n1;2\n\n2;10\n", "a,b\nb,c\n"])
def test_edge_lists_number_their_nodes_in_natural_order(tmp_path, text):
    (tmp_path / "edges.txt").write_text(text)
    graph = graph_of(f"network.topology=edges network.path={tmp_path}/edges.txt", 3)
    assert sorted(graph.to_networkx().to_undirected().edges) == [(0, 1), (1, 2)]


def test_positions_link_nodes_within_the_radius(tmp_path):
    (tmp_path / "motes.txt").write_text("x y\n0 0\n3 4\n6 8\n")
    keys = f"network.topology=positions network.path={tmp_path}/motes.txt network.radius="
    assert sorted(graph_of(f"{keys}5", 3).to_networkx().to_undirected().edges) == [(0, 1), (1, 2)]
    with pytest.raises(InputError, match=r"motes\.txt is disconnected"):
        graph_of(f"{keys}4.9", 3)


@pytest.mark.parametrize(
    ("keys", "nodes", "words"),
    [
        ("network.topology=edges network.edges=[[0,1],[2,3]]", 4, "disconnected"),
        ("network.topology=edges network.edges=[[0,1],[1,2]]", 4, "links 3 nodes, but there are 4"),
        ("network.topology=random network.radius=0.01", 30, "network.radius"),
        ("network.topology=complete", 5000, "the limit is"),
    ],
)
def test_bad_graphs(keys, nodes, words):
    with pytest.raises(InputError, match=words):
        graph_of(keys, nodes)
