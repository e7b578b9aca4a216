"""`block-push` and `walk` on nodes whose samples use different atoms."""

import h5py
import numpy as np
import pytest

from ddl_mpi.errors import InputError
from ddl_mpi.methods.block_push import BlockPush
from ddl_mpi.methods.walk import Walk
from ddl_mpi.runs.folder import RunFolder
from ddl_mpi.training import checkpoints
from tests.learning.helpers import SMALL, run

TEN_DISJOINT_NODES = "network.nodes=10 data.groups=10 data.group_share=0.1"
THREE_GROUPS = "network.nodes=12 data.groups=3 data.group_share=0.34"
DISJOINT_ATOMS = f"{SMALL} model.atoms=24 network.nodes=8 data.groups=8 data.group_share=0.125"


def compute_mean(keys, name, seed_count):
    return np.mean([run(f"observe=false seed={seed} {keys}").summary[name] for seed in range(seed_count)])


def run_and_get_method(method_class, keys, monkeypatch):
    instances, prepare = [], method_class.prepare
    monkeypatch.setattr(method_class, "prepare", lambda self: (instances.append(self), prepare(self)))
    run(f"observe=false {keys}")
    return instances[0]


@pytest.mark.parametrize(
    "keys",
    [TEN_DISJOINT_NODES, THREE_GROUPS, f"{THREE_GROUPS} network.directed=true faults.link_loss=0.2"],
)
def test_block_push_recovers_atoms_of_heterogeneous_nodes(keys):
    assert compute_mean(f"{keys} method.name=block-push", "recovery", 1) > 0.8


@pytest.mark.parametrize("topology", ["ring", "star"])
def test_walk_recovers_atoms_of_heterogeneous_nodes(topology):
    keys = f"{TEN_DISJOINT_NODES} method.name=walk network.topology={topology}"
    assert compute_mean(keys, "recovery", 2) > 0.6


@pytest.mark.parametrize(
    ("data_keys", "min_rounds", "max_rounds"), [("network.nodes=10", 2, 2), (TEN_DISJOINT_NODES, 24, 41)]
)
def test_block_push_adds_rounds_only_for_heterogeneous_nodes(data_keys, min_rounds, max_rounds, monkeypatch):
    """On a ring of 10, a round multiplies a difference by 0.873, so 24 rounds leave 4% of it."""
    rounds = run_and_get_method(
        BlockPush, f"{data_keys} method.name=block-push iterations=19", monkeypatch
    ).rounds()
    assert min_rounds <= rounds.min() <= rounds.max() <= max_rounds


def test_configured_rounds_override_the_controller():
    history = run(f"{DISJOINT_ATOMS} method.name=block-push method.rounds=3 iterations=14").history
    assert set(np.diff(history["rounds"])[:-1]) == {3}


@pytest.mark.parametrize(
    ("data_keys", "expected"),
    [("network.nodes=10", False), ("network.nodes=10 data.imbalance=0.9", False), (TEN_DISJOINT_NODES, True)],
)
def test_walk_distinguishes_different_atoms_from_different_shard_sizes(data_keys, expected, monkeypatch):
    method = run_and_get_method(Walk, f"{data_keys} method.name=walk iterations=20", monkeypatch)
    assert {method._is_heterogeneous(node) for node in method.nodes} == {expected}


@pytest.mark.parametrize("method", ["block-push", "block-push network.directed=true", "walk"])
def test_resumed_run_equals_uninterrupted_run(method, tmp_path):
    keys = f"{DISJOINT_ATOMS} faults.link_loss=0.1 method.name={method}"
    run(f"{keys} iterations=8", folder=RunFolder(tmp_path))
    resumed = run(f"{keys} iterations=18", folder=RunFolder(tmp_path, resume=True))
    uninterrupted = run(f"{keys} iterations=18")
    np.testing.assert_array_equal(resumed.model, uninterrupted.model)
    assert resumed.summary["bytes_sent"] == uninterrupted.summary["bytes_sent"]


@pytest.mark.parametrize("version", [2, 3])
def test_only_older_checkpoints_may_lack_the_round_controller(version, tmp_path, monkeypatch):
    keys, get_state = f"{SMALL} method.name=block-push", BlockPush.state
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT_VERSION", version)
        patch.setattr(
            BlockPush,
            "state",
            lambda *args: (entry for entry in get_state(*args) if "round_controller" not in entry.name),
        )
        first = run(f"{keys} iterations=8", folder=RunFolder(tmp_path))
    if version == 3:
        with pytest.raises(InputError, match="keeps other state"):
            run(f"{keys} iterations=14", folder=RunFolder(tmp_path, resume=True))
        return
    resumed = run(f"{keys} iterations=14", folder=RunFolder(tmp_path, resume=True))
    np.testing.assert_array_equal(resumed.history["seconds"][:8], first.history["seconds"])
    with h5py.File(tmp_path / "checkpoints/iteration-0000014.h5") as file:
        assert file.attrs["format_version"] == 3
        assert file["method.round_controller.probes.stamps"][()].all()
