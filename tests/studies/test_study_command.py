from pathlib import Path

import pandas as pd
import pytest

from ddl_mpi.cli.main import main
from ddl_mpi.errors import InputError
from ddl_mpi.studies.plan import load_plan
from ddl_mpi.studies.tables import Study

SWEEP = "[study]\nseeds = 3\n[sweep]\nfaults.link_loss = [0, 0.3]\n"
HERE = {"PYTHONPATH": str(Path(__file__).parent)}


def results(out):
    return pd.read_csv(out / "trials.csv").drop(columns=["learn_seconds", "cpu_seconds"])


def stamps(out):
    return {file.name: file.stat().st_mtime_ns for file in out.glob("trials/*.h5")}


@pytest.fixture(scope="module")
def in_one_process(finished):
    folder = finished(SWEEP)
    Study.load(folder).write_tables()
    return results(folder.path)


def test_ranks_give_the_results_of_one_process(ddl, config, tmp_path, in_one_process):
    ddl("study", config(SWEEP), "--out", tmp_path / "out", ranks=2)
    pd.testing.assert_frame_equal(results(tmp_path / "out"), in_one_process)


def test_parts_at_once_give_the_results_of_one_process(ddl, config, tmp_path, in_one_process):
    words = ("study", config(SWEEP), "--out", tmp_path / "out", "--jobs", 1, "--part")
    for process in [ddl.start(*words, f"{index}/2") for index in range(2)]:
        ddl.finish(process)
    pd.testing.assert_frame_equal(results(tmp_path / "out"), in_one_process)


def test_an_error_and_a_killed_process_lose_no_other_trial(ddl, config, tmp_path):
    text = '[study]\nseeds = 3\n[sweep]\nmethod.name = ["troubled_methods:Raises", "troubled_methods:Dies"]'
    done = ddl("study", config(text), "--out", tmp_path / "out", "--jobs", 1, status=1, env=HERE)
    table = results(tmp_path / "out")
    assert table["status"].tolist() == ["done", "failed", "done"] * 2
    assert "ZeroDivisionError: a bug" in done.stdout and "SIGKILL" in done.stdout


def test_a_stopped_study_goes_on_where_it_was(ddl, config, tmp_path):
    out, text = tmp_path / "out", '[study]\nseeds = 3\n[method]\nname = "troubled_methods:IsStopped"'
    words = ("study", config(text), "--out", out, "--jobs", 1)
    ddl(*words, status=75, env=HERE | {"STOP_THE_STUDY": "1"})
    before = stamps(out)
    ddl(*words, env=HERE)
    assert len(before) == 1 and before.items() < stamps(out).items()
    assert results(out)["status"].tolist() == ["done"] * 3


def test_a_study_may_grow_but_not_drop_results(finished):
    folder = finished(SWEEP)
    source, before = folder.path.parent / "study.toml", stamps(folder.path)
    for change in ("iterations=5", "study.seeds=2"):
        with pytest.raises(InputError, match="finished trials that this study lacks"):
            folder.adopt(load_plan(source, [change]))
    larger = load_plan(source, ["study.seeds=4"])
    folder.adopt(larger)
    assert stamps(folder.path) == before
    assert [trial.seed for trial in folder.reopen(larger.trials())] == [3, 3]
    folder.adopt(larger, overwrite=True)
    assert not stamps(folder.path)
    assert stamps(source.parent / "out") == before


@pytest.mark.parametrize(
    "options", [("--part", "2/2"), ("--part", "1"), ("--jobs", "0"), ("--part", "0/2", "--overwrite")]
)
def test_bad_options_are_refused_before_any_work(config, tmp_path, options):
    assert main(["study", str(config(SWEEP)), "--out", str(tmp_path / "out"), *options]) == 2
    assert not (tmp_path / "out").exists()


def test_a_table_from_another_program_is_left_alone(config, tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    assert main(["study", str(config(SWEEP)), "--out", str(tmp_path)]) == 2
    assert (tmp_path / "summary.csv").read_text() == "mine"
