"""Results of runs in which disclosure control suppresses nodes."""

import numpy as np
import pytest

from ddl_mpi import DistributedKSVD
from tests.learning.helpers import mixtures, run, unit


def test_shards_of_few_repeated_records_return_start_dictionary():
    rng = np.random.default_rng(0)
    shards = rng.normal(size=(2, 3, 10, 30)).repeat(8, axis=2) + 1e-3 * rng.normal(size=(2, 3, 80, 30))
    first, second = (run("iterations=10", list(each)) for each in shards)
    assert first.summary["withheld"] == 1
    assert np.array_equal(first.model, second.model)


def test_isolated_node_does_not_memorize_samples():
    rng = np.random.default_rng(0)
    few, shards = rng.normal(size=(8, 20)), list(rng.normal(size=(2, 200, 20)))
    result = run("faults.partition=[0] faults.partition_at=0 iterations=20", [few, *shards])
    assert np.abs(result.copies[0] @ unit(few).T).max() < 0.85


@pytest.mark.filterwarnings("ignore")
def test_small_shard_leaves_learned_start_unchanged():
    rng = np.random.default_rng(0)
    start = unit(rng.normal(size=(12, 20)))
    model = DistributedKSVD(n_nonzero_coefs=2, dict_init=start).fit(mixtures(unit(start + 0.1), 2, 15, rng))
    np.testing.assert_allclose(model.components_, start, atol=2e-3)
