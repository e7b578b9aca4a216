import numpy as np
import pytest

pytestmark = pytest.mark.mpi(min_size=2)


@pytest.mark.parametrize("large_ranks", [{0}, {1}, {0, 1, 2, 3}])
def test_values_too_large_for_one_call_arrive_whole(world, monkeypatch, large_ranks):
    monkeypatch.setattr("ddl_mpi.runtime.mpi._BYTES_PER_CALL", 10_000)
    values = [{"atoms": np.arange(5000 if rank in large_ranks else 2) + rank} for rank in range(world.size)]
    np.testing.assert_equal(world.allgather(values[world.rank]), values)
    np.testing.assert_equal(world.gather(values[world.rank]), values if world.is_root else [])
    received = world.broadcast(values[world.rank])
    np.testing.assert_equal(received, values[0])
    assert received["atoms"].flags.writeable
