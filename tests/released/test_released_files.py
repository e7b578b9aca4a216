"""Files that release 0.2.0 (commit 8a725e8) wrote with `write_archive.py` open whole, and its runs resume."""

import json
import shutil
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

from ddl_mpi import DistributedKSVD, LocalityADLClassifier
from ddl_mpi.cli.main import main
from ddl_mpi.network.recording import read_messages
from ddl_mpi.runs.store import load_run
from ddl_mpi.sparse.packing import unpack_codes
from ddl_mpi.studies.store import StudyFolder
from ddl_mpi.training.checkpoints import Checkpoints
from tests.released.write_archive import CLASSIFIER_KEYS, ITERATION_COUNT, RUN_KEYS

RESUME_COMMANDS = (
    {name: ("run run.toml", [*keys, f"iterations={ITERATION_COUNT}"]) for name, keys in RUN_KEYS.items()}
    | {"epsilon": ("run run.toml", ["privacy.epsilon=50"])}
    | {
        f"stopped-{name}": ("classify fit shards", [*keys, "method.n_components=40"])
        for name, keys in CLASSIFIER_KEYS.items()
    }
)


@pytest.fixture(scope="module")
def archive_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).with_name("0.2.0.tar.xz")) as archive:
        archive.extractall(directory)
    return directory


@pytest.fixture(autouse=True)
def enter_copy_of_archive(archive_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(archive_directory, tmp_path / "copy"))


@pytest.fixture
def expected():
    with np.load("expected.npz") as arrays:
        return dict(arrays)


@pytest.fixture
def table(expected):
    return pd.DataFrame(expected["samples"]).add_prefix("x")


def resume_run(name, *extra_keys):
    command, keys = RESUME_COMMANDS[name]
    options = [word for key in (*keys, *extra_keys) for word in ("--set", key)]
    assert main([*command.split(), "--out", name, "--resume", *options]) in (0, 1)
    return load_run(Path(name))


def read_atoms(path):
    with h5py.File(path) as file:
        return file["D"][()]


def compute_median_cosine(rows, atoms):
    return np.median(np.abs(rows @ atoms.T).max(axis=1))


@pytest.mark.parametrize("name", RESUME_COMMANDS)
def test_resume_restores_every_stored_array(name, monkeypatch):
    """Arrays are matched by content, so a migration may rename them."""
    with h5py.File(max(Path(name).glob("checkpoints/*.h5"))) as file:
        stored = {key: dataset[()].tobytes() for key, dataset in file.items() if key != "run"}
    restore, restored = Checkpoints.restore, set()

    def restore_and_record(self, session, iterations):
        history = restore(self, session, iterations)
        assert history, "the run started over"
        restored.update(entry.array.tobytes() for entry in session.state())
        return history

    monkeypatch.setattr(Checkpoints, "restore", restore_and_record)
    resume_run(name)
    assert stored
    assert [key for key, content in stored.items() if content not in restored] == []


@pytest.mark.parametrize("name", RUN_KEYS)
def test_resume_extends_history_without_losing_atoms(name, expected):
    before, atoms_before = load_run(Path(name)), read_atoms(f"{name}/dictionary.h5")
    after = resume_run(name, "iterations=35")
    assert after.summary["iterations"] == 35
    for column in ("error", "rounds", "bytes_sent")[: 1 if before.summary["pooled"] else 3]:
        np.testing.assert_array_equal(after.history[column][:ITERATION_COUNT], before.history[column])
    cosine_before = compute_median_cosine(expected["true_atoms"], atoms_before)
    cosine_after = compute_median_cosine(expected["true_atoms"], read_atoms(f"{name}/dictionary.h5"))
    assert cosine_after > cosine_before - 0.02


def test_resume_spends_remaining_epsilon():
    summary = resume_run("epsilon").summary
    assert summary["iterations"] == 40
    assert summary["epsilon"] == pytest.approx(50)


@pytest.mark.parametrize("name", CLASSIFIER_KEYS)
def test_resumed_classifier_predicts_as_uninterrupted_fit(name, table, expected):
    assert resume_run(f"stopped-{name}").summary["converged"]
    scores = LocalityADLClassifier.load(f"stopped-{name}").decision_function(table)
    assert np.mean(scores.argmax(axis=1) == expected[f"{name} scores"].argmax(axis=1)) > 0.85


@pytest.mark.parametrize("name", ["banks-classifier.h5", "paper-classifier.h5", *CLASSIFIER_KEYS])
def test_classifier_keeps_scores_and_probabilities(name, table, expected):
    classifier = LocalityADLClassifier.load(name)
    assert list(classifier.classes_) == ["high", "low", "middle"]
    np.testing.assert_allclose(classifier.decision_function(table), expected[f"{name} scores"], atol=1e-3)
    if (probabilities := expected.get(f"{name} probabilities")) is not None:
        np.testing.assert_allclose(classifier.predict_proba(table), probabilities, atol=1e-3)


def test_dictionary_keeps_atoms_columns_and_codes(table, expected):
    model = DistributedKSVD.load("dictionary.h5")
    np.testing.assert_array_equal(model.components_, expected["components"])
    assert list(model.feature_names_in_) == list(table)
    assert (model.n_components, model.n_nonzero_coefs_, model.summary_["samples"]) == (10, 2, 1200)
    assert len(model.history_["error"]) == model.n_iter_
    np.testing.assert_allclose(model.transform(table), expected["codes"], atol=1e-5)


@pytest.mark.parametrize("name", RUN_KEYS)
def test_run_directory_loads_as_estimator(name):
    model, summary = DistributedKSVD.load(name), json.loads(Path(name, "summary.json").read_text())
    np.testing.assert_array_equal(model.components_, read_atoms(f"{name}/dictionary.h5"))
    assert model.summary_ == summary
    assert len(model.history_["iteration"]) == ITERATION_COUNT


def test_update_continues_run_directory(expected):
    assert main(["update", "block-admm", "shards", "--out", "updated"]) == 0
    assert load_run(Path("updated")).summary["remembered"] == pytest.approx(0.8 * 1200 + 1200)
    assert compute_median_cosine(expected["true_atoms"], read_atoms("updated/dictionary.h5")) > 0.99


def test_packed_codes_keep_values(expected):
    codes = unpack_codes(Path("codes.bits").read_bytes())
    np.testing.assert_allclose(codes @ expected["components"], expected["decompressed"], atol=1e-6)


def test_recording_keeps_every_message(expected):
    messages = list(read_messages("messages/rank-0-part-1.h5"))
    np.testing.assert_array_equal([message[:5] for message in messages], expected["message_headers"])
    values = np.concatenate([message.values for message in messages], dtype=np.float64)
    np.testing.assert_array_equal(values, expected["message_values"])


def test_study_keeps_every_trial():
    study, trial_table = StudyFolder(Path("study")), pd.read_csv("study/trials.csv")
    summaries = [study.outcome(trial).summary for trial in study.plan().trials()]
    assert sorted(summary["bytes_sent"] for summary in summaries) == sorted(trial_table["bytes_sent"])
    assert len(summaries) == 4


@pytest.mark.parametrize("name", ["study", "block-admm"])
def test_report_opens_stored_results(name):
    assert main(["report", name]) == 0
    assert "block-admm" in Path(name, "report.html").read_text()
