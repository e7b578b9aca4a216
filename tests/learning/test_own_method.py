"""The method of docs/extending.md gets everything else with no further code."""

import json
import re

import numpy as np
import pytest

from ddl_mpi.runs.folder import RunFolder
from ddl_mpi.storage.dictionaries import load_dictionary
from tests.learning.helpers import EVERY_FAULT, SMALL, run
from tests.program import ROOT

KEYS = f"{SMALL} {EVERY_FAULT} method.name=averaging:Averaging"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    page = (ROOT / "docs/extending.md").read_text()
    for name, code in re.findall(r"cat > (\S+) <<'END'\n(.*?)END\n", page, re.DOTALL):
        (tmp_path / name).write_text(code)
    (tmp_path / "own.toml").write_text('[data]\nsource = "synthetic"\n')
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_faults_checkpoints_and_placement(ddl, folder):
    unbroken = run(f"{KEYS} iterations=12")
    assert unbroken.summary["converged"]
    assert unbroken.summary["absent_nodes"]
    assert unbroken.summary["error"] < 0.8 * unbroken.history["error"][0]

    run(f"{KEYS} iterations=5", folder=RunFolder(folder / "out"))
    keys = [f"--set={key}" for key in f"{KEYS} iterations=12".split()]
    said = ddl("run", "own.toml", "--out", "out", "--resume", *keys, ranks=3, cwd=folder).stderr
    assert "resuming after iteration 5" in said
    assert np.array_equal(load_dictionary(folder / "out")[0], unbroken.model)
    assert (
        json.loads((folder / "out/summary.json").read_text())["bytes_sent"] == unbroken.summary["bytes_sent"]
    )


def test_gradient_tracking_gets_renewal_from_documented_names(folder):
    results = [
        run(f"network.nodes=4 method.name=tracking:Tracking iterations=60 seed={seed}") for seed in range(3)
    ]
    assert all(result.summary["converged"] and np.nansum(result.history["renewed"]) for result in results)
    assert np.mean([result.summary["recovery"] for result in results]) > 0.96


def test_studies(ddl, folder):
    sweep = '[study]\nseeds = 2\n[sweep]\nmethod.name = ["averaging:Averaging", "block-admm"]\n'
    (folder / "study.toml").write_text(
        f'iterations = 5\n{sweep}[data]\nsource = "synthetic"\nsamples = 100\n'
    )
    ddl("study", "study.toml", "--out", "study", cwd=folder)
    assert (folder / "study/trials.csv").read_text().count("averaging:Averaging") == 2
