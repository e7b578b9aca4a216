import numpy as np
import pytest

from ddl_mpi.runtime.launcher import join_world


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("items", [0, 3])
def test_a_one_way_chain_carries_values_downstream(items):
    world = join_world()
    sources = [world.rank - 1] if world.rank else []
    targets = [world.rank + 1] if world.rank + 1 < world.size else []
    transfer = world.link(sources, targets)
    sent = np.full(items * len(targets), world.rank + 1, np.uint8)
    received = np.zeros(items * len(sources), np.uint8)
    transfer(sent, np.full(len(targets), items), received, np.full(len(sources), items))
    world.close()
    assert received.tolist() == [world.rank] * items * len(sources)


@pytest.mark.mpi(min_size=2)
def test_links_can_be_asked_for_more_often_than_there_are_communicators():
    world = join_world()
    before, after = (world.rank - 1) % world.size, (world.rank + 1) % world.size
    for _ in range(2100):
        world.link([before], [after])
    transfer = world.link([after], [before])
    received = np.zeros(1, np.uint8)
    transfer(np.full(1, world.rank, np.uint8), np.ones(1, int), received, np.ones(1, int))
    world.close()
    assert received.tolist() == [after]
