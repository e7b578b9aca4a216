"""A study never averages trials from different versions of a method."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

from ddl_mpi.cli.main import main
from ddl_mpi.errors import InputError
from ddl_mpi.studies import plan as plan_module
from ddl_mpi.studies.method_code import fingerprint_method
from ddl_mpi.studies.plan import load_plan
from ddl_mpi.studies.running import Part, attempt
from ddl_mpi.studies.store import StudyFolder
from ddl_mpi.studies.tables import Study

STUDY = '[study]\nseeds = 2\n[sweep]\nmethod.name = ["local", "lab.method:Scaled"]'
SOURCES = {
    "lab/__init__.py": "",
    "lab/method.py": """
import importlib
import numpy
from ddl_mpi.methods.references import Local
from . import constants

class Scaled(Local):
    def step(self, iteration):
        import lab_tools.inner.lazy
        importlib.import_module("lab_plugin")
        super().step(iteration)
        self.atoms[:, :, 0] *= constants.FACTOR
""",
    "lab/constants.py": "from lab_base import *\n",
    "lab/unused.py": "",
    "lab_base.py": "FACTOR = 1\n",
    "lab_plugin.py": "import lab.method\n",
    "lab_tools/inner/lazy.py": "",
}


@pytest.fixture(autouse=True)
def write_method(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in SOURCES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    unload_method()


def unload_method():
    for name in [name for name in sys.modules if name.partition(".")[0].partition("_")[0] == "lab"]:
        del sys.modules[name]
    importlib.invalidate_caches()


def edit_file(name):
    Path(name).write_text(Path(name).read_text() + "FACTOR = 0.5\n")
    unload_method()


def run_pending_trials(config_path, part=None, overwrite=False):
    """Return the method of each trial that ran."""
    plan, study = load_plan(config_path), StudyFolder(Path("out"))
    study.adopt(plan, overwrite)
    trials = study.reopen(part.of(plan) if part else plan.trials())
    for trial in trials:
        attempt(trial, study)
    study.conclude(plan)
    return [trial.setting.levels["method.name"] for trial in trials]


def read_errors():
    return [cell.values("error").tolist() for cell in Study.load(StudyFolder(Path("out"))).cells]


@pytest.mark.parametrize("name", SOURCES)
def test_digest_covers_exactly_the_imported_modules(name):
    before = fingerprint_method("lab.method:Scaled")
    edit_file(name)
    assert (fingerprint_method("lab.method:Scaled").digest == before.digest) == (name == "lab/unused.py")
    assert len(before.file_digests) == len(SOURCES) - 1


@pytest.mark.parametrize("name", ["local", "ddl_mpi.methods.references:Local"])
def test_built_in_method_has_no_code_digest(name):
    assert fingerprint_method(name) is None


def test_edit_reruns_only_that_method_and_revert_restores_its_trials(config):
    run_pending_trials(config(STUDY))
    before = read_errors()
    edit_file("lab_base.py")
    assert run_pending_trials(config(STUDY)) == ["lab.method:Scaled"] * 2
    assert read_errors()[0] == before[0] and np.all(np.greater(read_errors()[1], before[1]))
    Path("lab_base.py").write_text(SOURCES["lab_base.py"])
    assert run_pending_trials(config(STUDY)) == []
    assert read_errors() == before
    run_pending_trials(config(STUDY), overwrite=True)
    assert len(list(Path("out/trials").iterdir())) == 4


def test_half_finished_study_omits_trials_of_earlier_code(config):
    run_pending_trials(config(STUDY))
    edit_file("lab_base.py")
    assert run_pending_trials(config(STUDY), Part(1, 2)) == ["lab.method:Scaled"]
    assert list(map(len, read_errors())) == [2, 1]


def test_edit_during_study_fails_trial_instead_of_storing_it(config):
    plan, study = load_plan(config(STUDY)), StudyFolder(Path("out"))
    study.adopt(plan)
    edit_file("lab_base.py")
    attempt(trial := plan.trials()[1], study)
    assert "lab_base.py changed while the study was running" in study.outcome(trial).failure.message


def test_trials_without_code_digest_run_again(config, monkeypatch):
    """Version 0.2.0 stored a user's method as it did a built-in one."""
    with monkeypatch.context() as patch:
        patch.setattr(plan_module, "fingerprint_method", lambda name: None)
        run_pending_trials(config(STUDY))
    assert run_pending_trials(config(STUDY)) == ["lab.method:Scaled"] * 2


def test_other_version_is_rejected_and_stays_readable(config, monkeypatch):
    run_pending_trials(config(STUDY))
    before = read_errors()
    monkeypatch.setattr(plan_module, "__version__", "99.0")
    with pytest.raises(InputError, match="version of ddl-mpi"):
        run_pending_trials(config(STUDY))
    assert read_errors() == before


def test_ranks_rerun_edited_method(config, ddl, tmp_path):
    run_pending_trials(config(STUDY))
    before = read_errors()
    edit_file("lab_base.py")
    environment = {"PYTHONPATH": ":".join(sys.path)}
    process = ddl("study", config(STUDY), "--out", "out", ranks=2, env=environment)
    assert process.stdout.count("2 trials of lab.method:Scaled were not run with its current code") == 1
    assert read_errors()[0] == before[0] and np.all(np.greater(read_errors()[1], before[1]))


def test_setting_depends_on_how_names_match_shards():
    for name in "abc":
        np.save(f"{name}.npy", np.ones((30, 4)))
    Path("edges.csv").write_text("source,target\na,b\na,c\n")
    Path("named.toml").write_text('[network]\ntopology = "edges"\npath = "edges.csv"\n')
    setting_ids = []
    for order in ("abc", "bac"):
        assert main(["shard", *(f"{name}.npy" for name in order), "--out", "shards", "--overwrite"]) == 0
        setting_ids.append(load_plan(Path("named.toml")).settings[0].id)
    Path("shards/shards.json").unlink()
    assert setting_ids[1] != setting_ids[0] == load_plan(Path("named.toml")).settings[0].id
