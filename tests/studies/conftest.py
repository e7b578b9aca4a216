"""A study that takes a moment, and a way to run one without starting processes."""

import pytest

from ddl_mpi.studies.plan import load_plan
from ddl_mpi.studies.running import attempt
from ddl_mpi.studies.store import StudyFolder

TINY = """
iterations = 4
[network]
nodes = 4
[data]
source = "synthetic"
features = 8
samples = 150
[model]
atoms = 10
sparsity = 2
"""


def _write(folder, text):
    path = folder / "study.toml"
    path.write_text(TINY + text, encoding="utf-8")
    return path


@pytest.fixture
def config(tmp_path):
    return lambda text: _write(tmp_path, text)


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    def run(text, *assignments):
        home = tmp_path_factory.mktemp("study")
        plan, folder = load_plan(_write(home, text), assignments), StudyFolder(home / "out")
        folder.adopt(plan)
        for trial in plan.trials():
            attempt(trial, folder)
        return folder

    return run
