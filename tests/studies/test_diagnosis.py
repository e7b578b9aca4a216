import numpy as np
import pandas as pd
import pytest

from ddl_mpi.config.parsing import parse_config
from ddl_mpi.errors import InputError
from ddl_mpi.methods.block_tree import BlockTree
from ddl_mpi.runs.learning import learn
from ddl_mpi.runs.sources import arrays_or_files
from ddl_mpi.runs.synthetic import Synthetic
from ddl_mpi.runs.verdict import describe_run, is_sound

KEYS = {
    "network.nodes": 5,
    "data": {"source": "synthetic", "features": 16, "samples": 400},
    "model": {"atoms": 20, "sparsity": 2},
    "method.name": "block-tree",
}
DATA = Synthetic.of(parse_config(KEYS))
SHARDS = [next(DATA.blocks(node)) for node in range(5)]


def summary_of(keys, shards=None):
    return learn(parse_config(KEYS | keys), shards and arrays_or_files(shards)).summary


def verdict(summary):
    return "\n".join(describe_run(summary))


@pytest.mark.parametrize(
    ("kind", "named"),
    [
        ({}, []),
        ({"data.groups": 3}, []),
        ({"data.loud_nodes": [3], "data.snr_db": 10}, []),
        ({"data.outliers": 0.02}, []),
        ({"data.noise_nodes": [3]}, [3]),
        ({"data.noise_nodes": [0, 3], "data.noise_gain": 0.1}, [0, 3]),
        ({"data.noise_nodes": [3], "data.units_ratio": 30}, [3]),
    ],
)
def test_only_broken_nodes_are_named(kind, named):
    summary = summary_of(kind)
    assert summary["diagnosis"]["misfit_nodes"] == named
    assert ("POOR FIT at node" in verdict(summary)) == bool(named) != is_sound(summary)
    assert summary["diagnosis"]["gained"] and "of held-out samples" in verdict(summary)


def test_white_noise_gains_nothing():
    summary = summary_of({"data.noise_nodes": [0, 1, 2, 3, 4], "iterations": 30})
    assert "GAINED NOTHING" in verdict(summary) and not summary["diagnosis"]["misfit_nodes"]


def test_the_figures_match_a_count_by_hand():
    rng = np.random.default_rng(0)
    shards = [rng.normal(size=(60, 16)) for _ in range(4)]
    shards = [level * rows / np.linalg.norm(rows, axis=1)[:, None] for level, rows in enumerate(shards, 1)]
    keys = {"model": {"atoms": 20, "sparsity": 1}, "method.name": "ksvd", "iterations": 2}
    result = learn(parse_config(KEYS | keys), arrays_or_files([*shards, np.empty((0, 16))]))
    found = result.summary["diagnosis"]
    kept = [np.square(rows @ result.model.T).max(axis=1).mean() for rows in shards]
    energies = np.square([1, 2, 3, 4])
    assert found["node_energy"][:4] == pytest.approx(energies / 16) and found["node_energy"][4] is None
    assert found["node_error"][:4] == pytest.approx(np.sqrt((energies - kept) / 16))
    assert found["explained"] == pytest.approx(np.mean(kept / energies))
    assert "of training samples" in verdict(result.summary)


def test_one_huge_value_decides_nothing():
    shards = [rows[:200].copy() for rows in SHARDS]
    clean = summary_of({}, shards)["diagnosis"]
    shards[2][7, 3] = 1e37
    found = summary_of({}, shards)["diagnosis"]
    assert found["node_energy"] == pytest.approx(clean["node_energy"], rel=0.05)
    assert found["node_explained"] == pytest.approx(clean["node_explained"], abs=0.08)
    assert not found["misfit_nodes"]


def test_the_verdict_admits_an_unsettled_run_and_a_global_test(monkeypatch):
    monkeypatch.setattr(BlockTree, "max_iterations", 3)
    summary = summary_of({})
    assert verdict(summary).startswith("NOT SETTLED") and not summary["converged"]
    for stop_early in (True, False):
        keys = {"method.name": "atom-admm", "method.rounds": 8, "method.stop_early": stop_early}
        assert ("global stop test" in verdict(summary_of(keys | {"iterations": 1}))) == stop_early


def test_true_atoms_of_ones_own_are_matched_by_column(tmp_path):
    names, path = [f"sensor {number}" for number in range(16)], tmp_path / "truth.csv"
    pd.DataFrame(-7 * DATA.truth, columns=names)[names[::-1]].to_csv(path, index=False)
    keys = {"data": {"truth": str(path)}}
    own = summary_of(keys, [pd.DataFrame(rows, columns=names) for rows in SHARDS])
    assert own["recovery"] == summary_of({})["recovery"] > 0.8
    with pytest.raises(InputError, match=r"data\.truth.*of 15 features"):
        summary_of(keys, [rows[:, 1:] for rows in SHARDS])
    with pytest.raises(InputError, match="your own shards"):
        summary_of({"data.truth": str(path)})
