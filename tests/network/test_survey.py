import networkx as nx
import numpy as np
import pytest

from ddl_mpi.consensus.maximum import wins
from ddl_mpi.consensus.push_sum import PushSum
from ddl_mpi.consensus.tree import Tree
from tests.learning.helpers import network_of


def links_as_graph(network, links):
    return network.graph.to_networkx(links).to_undirected()


@pytest.mark.parametrize("faults", ["", "faults.link_loss=0.3 faults.delay=2"])
@pytest.mark.parametrize("topology", ["ring", "random", "erdos-renyi", "grid", "star", "complete"])
def test_nodes_learn_the_size_a_bound_on_the_diameter_and_a_tree(topology, faults):
    network = network_of(f"network.topology={topology} {faults}", 31, surveyed=True)
    survey, graph = network.neighbourhood.survey, links_as_graph(network, True)
    assert set(survey.size) == {31}
    assert survey.diameter.min() >= nx.diameter(graph)
    assert nx.is_tree(links_as_graph(network, survey.to_parent))
    assert np.array_equal(survey.to_children, survey.to_parent[network.graph.reverse])
    assert np.array_equal(survey.backbone, survey.backbone[network.graph.reverse])
    if not faults:
        spectrum = nx.laplacian_spectrum(graph)
        assert set(survey.depth) == {nx.eccentricity(graph, 0)}
        assert 1 / 3 < survey.mixing_rounds[0] / np.sqrt(spectrum[-1] / spectrum[1]) < 3
        assert network.rounds == 3 * survey.depth[0] + 2


@pytest.mark.parametrize("seed", range(6))
def test_one_winner_on_large_random_graphs(seed):
    network = network_of(f"network.topology=random seed={seed}", 150, surveyed=True)
    scores = np.random.default_rng(seed).random((150, 400))
    assert (wins(network.neighbourhood, scores).sum(axis=0) == 1).all()


def test_a_survey_costs_a_node_of_a_long_ring_little_more():
    short, long = (network_of("", nodes, surveyed=True).bytes_sent.sum() / nodes for nodes in (100, 1000))
    assert long < 3 * short


@pytest.mark.parametrize("faults", ["", "faults.link_loss=0.3 faults.burst_rounds=4 faults.delay=2"])
def test_the_tree_is_mended_when_its_root_dies(faults):
    network = network_of(
        f"network.topology=grid faults.leave=[0,4] faults.leave_at=1 {faults}", 9, surveyed=True
    )
    tree = Tree(network.neighbourhood, 8, 8)
    for iteration in range(1, 8):
        network.enter(iteration)
        network.neighbourhood.survey.update(iteration)
        tree.total(values := 2.0 ** np.arange(9)[:, None])
    assert set(values[network.present, 0]) == {511 - 1 - 16}


def test_push_sum_finds_the_mean_over_one_way_links_that_lose_messages():
    network = network_of("network.topology=erdos-renyi network.directed=true faults.link_loss=0.4", 12)
    values = np.random.default_rng(0).normal(size=(12, 2, 3))
    mean = values.mean(axis=0)
    PushSum(network.neighbourhood, 2, 3).mix(values, 300)
    assert network.graph.directed
    assert np.abs(values - mean).max() < 1e-8
