"""What the set-up and the results tell a rank other than the root."""

import h5py
import numpy as np

from ddl_mpi.runs.folder import RunFolder
from ddl_mpi.runtime.world import World
from ddl_mpi.storage.shards import open_shard
from tests.learning.helpers import run


class Overheard(World):
    def __init__(self):
        self.told = []

    def allgather(self, value):
        self.told.append(value)
        return [value]

    def broadcast(self, value):
        self.told.append(value)
        return value


def test_no_shards_name_peak_or_checksum_goes_to_all_ranks(tmp_path):
    paths, world = [tmp_path / f"clinic-{node}.h5" for node in range(3)], Overheard()
    for node, path in enumerate(paths):
        with h5py.File(path, "w") as file:
            file["Y"] = np.random.default_rng(node).normal(size=(200, 6))
    run("iterations=2", paths, world=world, folder=RunFolder(tmp_path / "run"))
    told = repr(world.told)
    assert "samples=600" in told and "clinic" not in told
    for shard in map(open_shard, paths):
        assert repr(shard.peak) not in told and f"{shard.checksum():08x}" not in told
