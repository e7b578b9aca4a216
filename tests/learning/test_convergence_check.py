"""A run that stops where its nodes could fit much better does not pass as converged."""

import numpy as np
import pytest

from ddl_mpi.methods.block import BlockLearner
from ddl_mpi.runs import learning
from ddl_mpi.runs.verdict import describe_run
from tests.learning.helpers import BLOCK_METHODS, mixtures, run, unit


def make_disjoint_shards(seed, node_count=8, atoms_per_node=5):
    rng = np.random.default_rng(seed)
    atoms = unit(rng.standard_normal((node_count * atoms_per_node, 20)))
    return atoms, [mixtures(own, 3, 600, rng) for own in np.split(atoms, node_count)]


@pytest.mark.parametrize("method", BLOCK_METHODS)
def test_premature_stop_is_not_converged(method, monkeypatch):
    step = BlockLearner.step

    def step_and_finish(self, iteration):
        step(self, iteration)
        if iteration == 4:
            self.close(iteration + 1, is_final=True)
            self.finished[:] = True

    monkeypatch.setattr(BlockLearner, "step", step_and_finish)
    result = run(f"data.samples=400 network.nodes=4 method.name={method}")
    assert result.summary["settled"] and result.summary["recovery"] < 0.5
    assert result.summary["attainable_gain"] > 0.2
    assert not (result.summary["converged"] or result.attributes["converged"])
    assert describe_run(result.summary)[0].startswith("NOT CONVERGED")


@pytest.mark.parametrize("seed", range(3))
def test_walk_on_disjoint_atoms_recovers_or_is_not_converged(seed):
    atoms, shards = make_disjoint_shards(seed)
    result = run(f"model.atoms={len(atoms)} model.sparsity=3 method.name=walk", shards)
    recovery = np.mean(np.abs(atoms @ result.model.T).max(axis=1) > 0.99)
    assert recovery > 0.6 or not result.summary["converged"]


def test_too_few_atoms_for_disjoint_nodes_is_converged():
    """Each node alone could fit exactly, but no shared dictionary of this size can."""
    summary = run("model.atoms=16 model.sparsity=3", make_disjoint_shards(0)[1]).summary
    assert summary["diagnosis"]["explained"] < 0.9
    assert summary["converged"] and summary["attainable_gain"] == 0


def test_check_leaves_result_and_traffic_unchanged(monkeypatch):
    keys = "data.samples=400 data.snr_db=10 network.nodes=4"
    checked = run(keys)
    monkeypatch.setattr(learning, "measure_attainable_gain", lambda *arguments: 0.0)
    unchecked = run(keys)
    np.testing.assert_array_equal(checked.model, unchecked.model)
    for key in ("bytes_sent", "error", "withheld", "diagnosis"):
        assert checked.summary[key] == unchecked.summary[key]
