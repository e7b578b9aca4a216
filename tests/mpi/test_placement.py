"""Run by `make test` under mpirun. Every rank checks every result."""

import numpy as np
import pytest

from ddl_mpi.errors import InputError
from ddl_mpi.network.hosting import hosted_nodes
from ddl_mpi.runs.job import connect
from ddl_mpi.runs.learning import learn
from ddl_mpi.runs.sources import Source
from ddl_mpi.storage.shards import Shard
from tests.learning.helpers import DECENTRALISED, EVERY_FAULT, SMALL, config_of, run

pytestmark = pytest.mark.mpi(min_size=2)


def assert_same_bits(world, keys):
    spread, alone = run(keys, world=world), run(keys)
    copies = world.broadcast(spread.copies)
    assert all(np.array_equal(copies[node], atoms) for node, atoms in alone.copies.items())
    for key in ("rounds", "bytes_sent", "iterations", "disagreement", "error", "joules"):
        assert spread.summary[key] == alone.summary[key], key


@pytest.mark.parametrize("method", [*DECENTRALISED, "ksvd", "mod", "local"])
@pytest.mark.parametrize("one_node_per_rank", [True, False])
def test_placement_changes_no_bit(world, method, one_node_per_rank):
    shape = f"network.nodes={world.size}" if one_node_per_rank else "network.nodes=7 network.topology=random"
    assert_same_bits(world, f"{SMALL} {shape} method.name={method} iterations={1 if 'atom' in method else 3}")


@pytest.mark.parametrize("method", DECENTRALISED)
def test_faults_are_the_same_in_any_placement(world, method):
    assert_same_bits(
        world,
        f"{SMALL} {EVERY_FAULT} model.atoms=4 method.name={method} iterations=7"
        + " method.rounds=6" * (method not in ("block-tree", "walk")),
    )


def test_renewal_and_the_stop_rule_with_empty_nodes(world):
    assert_same_bits(world, "data.samples=[0,900,3,2000,0] network.topology=star")


@pytest.mark.parametrize(
    "keys",
    [
        "network.directed=true method.name=block-push faults.link_loss=0.2",
        "network.topology=mobile faults.slow=2",
        "method.name=block-tree faults.leave=[0] faults.leave_at=3 observe=false",
        "method.name=walk network.topology=random network.broadcast=true",
        "method.name=diffusion method.renewal=true method.bits=6 iterations=7",
    ],
)
def test_other_networks_and_parts(world, keys):
    assert_same_bits(world, f"{SMALL} {keys}")


@pytest.mark.parametrize("method", ["block-push", "block-push network.directed=true", "walk"])
def test_heterogeneous_nodes_give_the_same_bits_in_any_placement(world, method):
    data_keys = "model.atoms=24 network.nodes=8 data.groups=8 data.group_share=0.125"
    assert_same_bits(world, f"{SMALL} {data_keys} method.name={method} iterations=17")


def test_a_rank_loads_only_its_own_nodes(world):
    asked = []

    def load(node):
        asked.append(node)
        return Shard(np.random.default_rng(node).normal(size=(60, 4)), "")

    learn(config_of("iterations=1"), Source(9, load), world)
    assert asked == list(hosted_nodes(9, world))
    assert [node for nodes in world.allgather(asked) for node in nodes] == list(range(9))


def test_the_graph_communicator_is_the_topology(world):
    connect(config_of("network.topology=star"), world.size, world)
    sources, targets, _ = world._graphs[-1].Get_dist_neighbors()
    assert sources == targets == (list(range(1, world.size)) if world.is_root else [0])


@pytest.mark.parametrize(("last", "words"), [([[np.nan] * 4], "NaN"), ([[1.0] * 5], "features")])
def test_one_ranks_bad_input_is_raised_on_all(world, last, words):
    with pytest.raises(InputError, match=words):
        run("", [*np.ones((world.size - 1, 9, 4)), last], world=world)


def test_more_ranks_than_nodes(world):
    with pytest.raises(InputError, match=f"{world.size} ranks for {world.size - 1} nodes"):
        run(f"network.nodes={world.size - 1}", world=world)
