"""`released/` holds checkpoints that version 0.1.0 wrote after the 30 iterations of its `run.toml`."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from ddl_mpi.config.parsing import load_config
from ddl_mpi.network.hosting import Network
from ddl_mpi.runs.folder import RunFolder
from ddl_mpi.runs.learning import learn
from ddl_mpi.training.checkpoints import Checkpoints
from tests.learning.helpers import run

RELEASED = Path(__file__).parent / "released"


@pytest.mark.parametrize("iterations", [30, 35])
@pytest.mark.parametrize("method", ["block-admm", "diffusion"])
def test_a_released_checkpoint_goes_on_from_its_atoms(tmp_path, method, iterations):
    (tmp_path / "checkpoints").mkdir()
    shutil.copy(RELEASED / f"{method}.h5", tmp_path / "checkpoints/iteration-0000030.h5")
    config = load_config(RELEASED / "run.toml", [f"method.name={method}", f"iterations={iterations}"])
    result = learn(config, folder=RunFolder(tmp_path, resume=True))
    with h5py.File(RELEASED / f"{method}.h5") as file:
        atoms, sent = file["atoms"][0], file["network.bytes_sent"][()].sum()
    assert result.summary["converged"]
    assert np.median((result.model * atoms).sum(axis=1)) > 0.99
    assert len(result.history["error"]) == iterations
    assert np.isfinite(result.history["error"]).all()
    assert result.summary["bytes_sent"] > sent


@pytest.mark.parametrize("method", ["block-admm", "block-tree", "walk", "diffusion"])
@pytest.mark.parametrize("length", ["", "iterations=25"])
def test_nodes_lost_with_their_rank_are_learned_from_or_stay_missing(tmp_path, monkeypatch, method, length):
    keys, enter = f"network.nodes=4 data.samples=400 method.name={method} {length}", Network.enter

    def without_node_3(self, iteration):
        self.lost[3] = True
        enter(self, iteration)

    with monkeypatch.context() as patch:
        patch.setattr(Network, "enter", without_node_3)
        patch.setattr(Checkpoints, "is_due", lambda self: False)
        first = run(keys, folder=RunFolder(tmp_path)).summary
    second = run(keys, folder=RunFolder(tmp_path, resume=True)).summary
    assert (first["lost_nodes"], first["samples"]) == ([3], 1200)
    if length or method == "diffusion":
        assert (second["lost_nodes"], second["samples"]) == ([3], 1200)
    else:
        assert (second["lost_nodes"], second["samples"]) == ([], 1600)
        assert second["iterations"] > first["iterations"]
    assert second["converged"]
