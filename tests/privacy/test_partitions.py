"""With differential privacy, removing one row must not move another row to a different node."""

import json
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

from ddl_mpi import DistributedKSVD, InputError
from ddl_mpi.cli.main import main
from ddl_mpi.methods import private_tree
from ddl_mpi.methods.private_tree import PrivateTree
from ddl_mpi.privacy.gaussian import allowed_cost, epsilon_of
from ddl_mpi.readers.samples import Samples
from ddl_mpi.tasks.sharding import partition_samples

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROWS = np.random.default_rng(0).laplace(size=(2000, 6)).round(3)


@pytest.fixture(autouse=True)
def write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", ROWS)
    pd.DataFrame(ROWS).add_prefix("x").assign(site=np.arange(2000) % 7).to_csv("rows.csv", index=False)


def fit_private(X, faults=None, **parameters):
    settings = {"privacy.epsilon": 1000} | (faults or {})
    return DistributedKSVD(8, 2, method="block-tree", max_iter=1, settings=settings, **parameters).fit(X)


def write_shards(arguments, output_directory="shards"):
    assert main(["shard", *arguments.split(), "--out", output_directory]) == 0
    return sorted(Path(output_directory).glob("*.h5"))


def remove_partition_attribute(paths):
    """Version 0.2.0 wrote the same files without it."""
    for path in paths:
        with h5py.File(path, "r+") as file:
            del file.attrs["count_dependent"]


@pytest.fixture
def compute_total(monkeypatch):
    """The released total of one iteration, with equal noise in every run and little rounding."""
    totals, release = [], PrivateTree.release
    monkeypatch.setattr(private_tree, "standard_noise", np.zeros)

    def release_and_record(self, iteration, stage, deviation):
        opened = release(self, iteration, stage, 1e-5)
        totals.extend(opened.values())
        return opened

    def compute(*arguments, **parameters):
        totals.clear()
        fit_private(*arguments, **parameters)
        return np.concatenate(totals)

    monkeypatch.setattr(PrivateTree, "release", release_and_record)
    return compute


@pytest.mark.parametrize("faults", [{"faults.leave": [2], "faults.leave_at": 0}, {"faults.slow": [1, 2]}])
@pytest.mark.parametrize(("row_count", "n_nodes"), [(2000, None), (1000, None), (700, 5), (5, 5)])
def test_removing_one_row_changes_released_total_by_at_most_1(compute_total, faults, row_count, n_nodes):
    rows = ROWS[:row_count]
    total = compute_total(rows, faults, n_nodes=n_nodes)
    distances = [
        np.linalg.norm(total - compute_total(np.delete(rows, index, 0), faults, n_nodes=n_nodes))
        for index in range(4)
    ]
    assert 0 < max(distances) <= 1.001


def test_estimator_partitions_as_shard_with_hash(compute_total):
    write_shards("rows.npy --nodes 5 --hash --seed 3")
    faults = {"faults.leave": [2], "faults.leave_at": 0}
    expected = compute_total("shards", faults, random_state=3)
    np.testing.assert_array_equal(compute_total(ROWS, faults, n_nodes=5, random_state=3), expected)
    assert not np.allclose(compute_total(ROWS, faults, n_nodes=5, random_state=4), expected)


def test_default_node_count_is_independent_of_row_count():
    assert [fit_private(ROWS[:count]).summary_["nodes"] for count in (2, 999, 2000)] == [4, 4, 4]


@pytest.mark.parametrize("seed", range(3))
def test_hash_partition_is_balanced_and_independent_of_other_rows(seed):
    def get_nodes(rows):
        return partition_samples(Samples.of_rows("X", rows), 5, seed, by_hash=True).sample_nodes

    rows, subset = (ROWS * 100).round(), np.random.default_rng(seed).permutation(2000)[:700]
    np.testing.assert_array_equal(get_nodes(rows[subset].astype(np.int16)), get_nodes(rows)[subset])
    assert np.bincount(get_nodes(rows)).tolist() == pytest.approx([400] * 5, abs=70)


def test_hash_partition_of_groups_is_independent_of_other_groups():
    pd.read_csv("rows.csv").query("site > 0").to_csv("fewer.csv", index=False)
    members = []
    for name in ("rows", "fewer"):
        write_shards(f"{name}.csv --by site --nodes 3 --hash", name)
        entries = json.loads(Path(name, "shards.json").read_text())["shards"].values()
        members.append([set(entry["source"].split(", ")) - {"0", ""} for entry in entries])
    assert members[0] == members[1] and set().union(*members[0]) == set("123456")


def test_empty_shard_of_hash_partition_looks_like_others():
    np.save("three.npy", ROWS[:3])
    write_shards("three.npy --nodes 6 --hash")
    assert fit_private("shards").summary_["nodes"] == 6


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize(
    "arguments", ["rows.npy --nodes 4", "rows.npy --nodes 4 --in-order", "rows.csv --by site --nodes 6"]
)
def test_count_dependent_shards_are_rejected_until_hashed(arguments, is_released):
    paths = write_shards(arguments)
    remove_partition_attribute(paths if is_released else [])
    write_shards("shards", "copied")
    for X in ("shards", paths, "copied"):
        with pytest.raises(InputError, match="--nodes K --hash"):
            fit_private(X)
    write_shards("shards --nodes 4 --hash", "hashed")
    assert fit_private("hashed").summary_["epsilon"] == pytest.approx(1000)


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize("arguments", ["rows.npy --nodes 1", "rows.csv --by site", "cities.csv --by site"])
def test_count_independent_shards_are_accepted(arguments, is_released):
    pd.read_csv("rows.csv").assign(site=["Dijon, France", "Arles, France"] * 1000).to_csv("cities.csv")
    paths = write_shards(arguments)
    remove_partition_attribute(paths if is_released else [])
    assert fit_private("shards").summary_["nodes"] == len(paths)


def test_file_listed_twice_is_rejected():
    Path("link.npy").symlink_to("rows.npy")
    with pytest.raises(InputError, match="several nodes read"):
        fit_private(["rows.npy", "link.npy"])


@pytest.mark.parametrize(("row_count", "expected"), [(1, 1.0), (10, 14.4), (100, 473)])
def test_group_privacy_of_k_rows_at_epsilon_1(row_count, expected):
    """k rows have sensitivity k, and so k squared times the cost."""
    assert epsilon_of(row_count**2 * allowed_cost(1, 1e-5), 1e-5) == pytest.approx(expected, rel=3e-3)
