"""Whole jobs under mpirun: one message, the right status, and no hang."""

import numpy as np

from tests.learning.test_shards import save
from tests.program import ROOT


def test_one_bad_shard_ends_every_rank_with_one_message(ddl, tmp_path):
    (tmp_path / "shards").mkdir()
    for node in range(3):
        save(tmp_path / f"shards/node-{node}.h5", np.full((9, 4), np.nan if node == 2 else 1))
    (tmp_path / "run.toml").touch()
    said = ddl("run", "run.toml", "--out", "out", ranks=3, status=2, cwd=tmp_path).stderr
    assert said.count("node-2.h5 holds NaN") == 1
    assert "Traceback" not in said


def test_an_exception_on_one_rank_aborts_the_world(ddl, tmp_path):
    method = "method.name=tests.learning.crashing_method:Crashing"
    said = ddl(
        "run", "configs/synthetic.toml", "--out", tmp_path, "--set", method, ranks=3, status=1, cwd=ROOT
    )
    assert "a fault in the method" in said.stderr
    assert not (tmp_path / "summary.json").exists()
