"""A node with fewer samples than features must not reveal their span, also in an update."""

import numpy as np
import pytest

from ddl_mpi import DistributedKSVD, InputError
from ddl_mpi.methods.base import DictionaryMethod
from ddl_mpi.network.recording import read_messages
from ddl_mpi.privacy.guard import has_revealing_span
from tests.learning.helpers import DECENTRALISED, mixtures, run, unit

TRUTH = unit(np.random.default_rng(0).normal(size=(8, 40)))


def draw_shards(rng, shard_count, count):
    return [mixtures(TRUTH, 2, count, rng) + rng.normal(0, 0.01, (count, 40)) for _ in range(shard_count)]


def record_messages(directory, keys, shards):
    """Return the messages from node 0 to node 1."""
    run(f"{keys} record={directory} observe=false tolerance=1", shards)
    messages = read_messages(directory / "rank-0-part-1.h5")
    return [message for message in messages if (message.source, message.target) == (0, 1)]


def test_span_attack_on_recorded_messages_fails(tmp_path, monkeypatch):
    """At sparsity 1, cloud-ksvd's products are linear combinations of the samples."""
    rng = np.random.default_rng(0)
    members = rng.normal(size=(30, 40))
    shards = [members, *draw_shards(rng, 2, 200)]
    keys = "model.atoms=8 model.sparsity=1 method.name=cloud-ksvd method.rounds=1 iterations=40"

    def measure_distances(directory):
        """Return each member's distance from the span of the products."""
        values = [message.values for message in record_messages(directory, keys, shards)]
        _, spectrum, basis = np.linalg.svd([row for row in values if len(row) == 40], full_matrices=False)
        basis = basis[spectrum > 1e-10 * spectrum[0]]
        assert len(basis) <= 30
        return np.linalg.norm(unit(members) - unit(members) @ basis.T @ basis, axis=1)

    assert measure_distances(tmp_path / "default").min() > 0.999
    monkeypatch.setattr(DictionaryMethod, "is_suppressed", lambda *_: False)
    assert np.median(measure_distances(tmp_path / "without-span-rule")) < 1e-6


@pytest.mark.parametrize("method", DECENTRALISED)
def test_messages_are_independent_of_fewer_samples_than_features(method, tmp_path):
    rng = np.random.default_rng(0)
    others = draw_shards(rng, 2, 200)
    keys = f"model.atoms=8 model.sparsity=2 method.name={method} iterations=7"
    keys += " method.rounds=2" * (method == "atom-admm")

    def record_payloads(name, count):
        shards = [*draw_shards(rng, 1, count), *others]
        return [bytes(message.payload) for message in record_messages(tmp_path / name, keys, shards)]

    assert record_payloads("a", 39) == record_payloads("b", 39)
    assert record_payloads("c", 45) != record_payloads("d", 45)


def test_span_of_redundant_rows_is_not_revealing():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(30, 5)) @ rng.normal(size=(5, 100))
    assert not has_revealing_span(rows)
    assert not has_revealing_span(rows.astype(np.float32))
    assert has_revealing_span(np.vstack([rows, rng.normal(size=100)]))
    assert has_revealing_span(rows + 1e-6 * rng.normal(size=rows.shape))


def test_wide_shards_need_secure_sums_and_enough_samples_in_total():
    rng, keys = np.random.default_rng(0), "model.atoms=8 model.sparsity=2 observe=false"
    shards = draw_shards(rng, 5, 38)
    with pytest.raises(InputError, match="secure"):
        run(keys, shards)
    atoms = run(f"{keys} privacy.secure_sums=true", shards).model
    assert np.median(np.abs(TRUTH @ atoms.T).max(axis=1)) > 0.99
    with pytest.raises(InputError, match="no node could share"):
        run(f"{keys} privacy.secure_sums=true", draw_shards(rng, 4, 9))


def test_small_nodes_recover_atoms_in_unlike_units():
    keys = "network.nodes=40 data.samples=60 data.units_ratio=30 method.name=block-tree observe=false"
    assert run(keys).summary["recovery"] > 0.95


def test_one_shard_update_does_not_memorize_record():
    rng = np.random.default_rng(1)
    record, start = unit(rng.normal(size=40)), np.vstack([TRUTH, unit(rng.normal(size=(4, 40)))])
    shard = np.vstack([*draw_shards(rng, 1, 200), record + 1e-3 * rng.normal(size=(40, 40))])

    def measure_cosine(settings):
        model = DistributedKSVD(n_nonzero_coefs=2, dict_init=start, settings=settings).fit([shard])
        return np.abs(model.components_ @ record).max()

    assert measure_cosine({}) < 0.7
    assert measure_cosine({"method.min_samples": 1}) > 0.95
