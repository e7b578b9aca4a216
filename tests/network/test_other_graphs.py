"""Graphs with one-way links, and graphs that change."""

import networkx as nx
import numpy as np
import pytest

from ddl_mpi.errors import InputError
from ddl_mpi.network.channel import Channel
from tests.learning.helpers import SMALL, network_of, run

CHORDS = [[k, (k + 1) % 12] for k in range(12)] + [[k, (k + 5) % 12] for k in range(0, 12, 3)]
DIRECTED = f"network.topology=edges network.directed=true network.edges={str(CHORDS).replace(' ', '')}"


@pytest.mark.parametrize("loss", [0, 0.2])
@pytest.mark.parametrize(
    "keys",
    [
        f"{DIRECTED} method.name=block-push",
        "network.topology=mobile",
        "network.topology=mobile method.name=block-push",
    ],
    ids=["directed", "mobile", "mobile push"],
)
def test_the_dictionary_is_recovered(keys, loss):
    summary = run(f"network.nodes=12 observe=false faults.link_loss={loss} {keys}").summary
    assert summary["converged"]
    assert summary["recovery"] >= 0.94


def test_messages_go_one_way_only():
    network = network_of(DIRECTED, 12)
    channel = Channel(network.neighbourhood, 1, 1, float)
    _, arrived = channel.exchange(channel.outgoing)
    graph = network.graph
    assert sorted(np.c_[graph.target, graph.source][arrived].tolist()) == sorted(CHORDS)
    assert np.array_equal(network.bytes_sent > 0, graph.can_send)


@pytest.mark.parametrize(
    "method", ["block-admm", "block-tree", "walk", "atom-admm", "cloud-ksvd", "diffusion"]
)
def test_a_method_that_needs_two_way_links_says_so(method):
    with pytest.raises(InputError, match=f"{method} needs two-way links.*block-push"):
        run(f"{SMALL} network.directed=true method.name={method}")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (
            "network.topology=edges network.edges=[[0,1],[1,2]] network.nodes=3 network.directed=true",
            "not strongly",
        ),
        ("network.topology=grid network.directed=true", "network.directed goes with"),
        ("network.topology=mobile method.name=block-tree", "block-tree needs links that stay"),
        ("network.topology=timetable", "needs network.path"),
    ],
)
def test_what_cannot_work_is_refused(keys, words):
    with pytest.raises(InputError, match=words):
        run(f"{SMALL} {keys}")


def test_mobile_nodes_are_often_split_but_all_meet():
    graph = network_of("network.topology=mobile", 30).graph
    moments = [graph.in_range(graph.source, graph.target, now) for now in range(0, 2000, 20)]
    assert np.mean([not nx.is_strongly_connected(graph.to_networkx(links)) for links in moments]) > 0.5
    assert nx.is_strongly_connected(graph.to_networkx(np.any(moments[:10], axis=0)))


@pytest.mark.parametrize("head", ["", "Source,Target,Start,End\n", "Plan\n\nfrom,to,start,end\n"])
def test_a_timetable_holds_and_repeats(tmp_path, head):
    (tmp_path / "links.csv").write_text(f"{head}0,1,0,3\n1,2,3,5\n2,3,1,4\n")
    keys = f"network.topology=timetable network.path={tmp_path}/links.csv"
    graph = network_of(keys, 4).graph
    linked = [graph.in_range(np.array([1, 1, 2]), np.array([0, 2, 3]), now).tolist() for now in (0, 3, 4, 6)]
    assert linked == [[True, False, False], [False, True, True], [False, True, False], [True, False, True]]
    if not head:
        assert run(f"{SMALL} network.nodes=4 {keys}").summary["converged"]


@pytest.mark.parametrize(
    ("text", "words"), [("0,1,5,2\n1,2,0,1\n", "end after the start"), ("0,1\n1,2\n", "four columns")]
)
def test_a_bad_timetable_is_refused(tmp_path, text, words):
    (tmp_path / "links.csv").write_text(text)
    with pytest.raises(InputError, match=words):
        network_of(f"network.topology=timetable network.path={tmp_path}/links.csv", 3)


def test_slow_nodes_step_less_often_and_nobody_waits():
    network = network_of("faults.slow=[1,2] faults.slow_factor=4")
    ready = [(network.enter(iteration), network.neighbourhood.ready.copy())[1] for iteration in range(8)]
    assert np.sum(ready, axis=0).tolist() == [8, 2, 2, 8, 8, 8, 8, 8]
