from pathlib import Path

import numpy as np
import pytest

from ddl_mpi.errors import InputError, StorageError
from ddl_mpi.runs.folder import RunFolder
from ddl_mpi.runs.learning import learn
from tests.cluster.runs import config

pytestmark = pytest.mark.mpi(min_size=2)

SETTINGS = ("network.nodes=5", "network.topology=random", "faults.link_loss=0.2", "faults.delay=1")


@pytest.fixture
def folder(world, tmp_path):
    return Path(world.broadcast(str(tmp_path)))


def go_on(folder, iterations, world=None, *settings):
    settings = config(*SETTINGS, *settings, f"iterations={iterations}")
    return learn(settings, world=world, folder=RunFolder(folder, resume=True)).model


def test_checkpoints_pass_between_rank_counts(world, folder):
    go_on(folder, 3, world)
    world.on_root(lambda: go_on(folder, 6))
    assert np.array_equal(go_on(folder, 9, world), learn(config(*SETTINGS, "iterations=9")).model)


def test_a_refusal_to_resume_reaches_every_rank(world, folder):
    go_on(folder, 2, world)
    with pytest.raises(InputError, match="seed was 0"):
        go_on(folder, 4, world, "seed=1")


def test_a_failed_checkpoint_reaches_every_rank(world, folder):
    world.on_root((folder / "checkpoints").touch)
    with pytest.raises(StorageError, match="cannot write"):
        go_on(folder, 2, world)
