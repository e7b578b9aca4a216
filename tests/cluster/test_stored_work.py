"""No input and no earlier result is lost, whatever the command and however it ends."""

import os
import shutil
import signal
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

from ddl_mpi import DistributedKSVD
from ddl_mpi.cli.main import main
from ddl_mpi.errors import InputError
from ddl_mpi.methods.block_admm import BlockAdmm
from ddl_mpi.runtime import input_files, interrupts
from ddl_mpi.storage.atomic import discard, write_text
from ddl_mpi.storage.replacement import Replacement
from tests.cluster.runs import arguments, contents, has_unbroken_bits, summary

STOPPING = f"method.name={__name__}:Stopping"
SYNTHETIC = "[network]\nnodes = 3\n[data]\nsource = 'synthetic'\nfeatures = 8\nsamples = 200\n"
SMALL = "iterations = 3\ntolerance = 1\n[model]\natoms = 6\nsparsity = 2\n"


class Stopping(BlockAdmm):
    def step(self, iteration):
        if iteration == 4 and Path("stop").exists():
            signal.raise_signal(signal.SIGUSR1)
        super().step(iteration)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.random.default_rng(0).normal(size=(600, 8)))
    Path("r.toml").write_text(SMALL)
    Path("s.toml").write_text(SMALL + SYNTHETIC)
    Path("study.toml").write_text(SMALL + SYNTHETIC + "[study]\nseeds = 2\n")
    assert command("shard x.npy --nodes 3 --out shards") == 0


def command(line):
    return main(line.split())


def visible(folder):
    return {path: data for path, data in contents(Path(folder)).items() if ".replacement" not in path.parts}


def assert_refused(line, capsys, words):
    before = contents(Path())
    capsys.readouterr()
    assert command(line) == 2
    assert words in capsys.readouterr().err
    assert contents(Path()) == before


@pytest.mark.parametrize(
    "line",
    [
        "run s.toml --set model.start=run/nodes/node-1.h5 --out run",
        "run s.toml --set model.start=run --out link",
        "run s.toml --set model.start=alias.h5 --out run",
        "run run/config.toml --set seed=1 --out run",
        "classify fit run/history.csv --label iteration --out run",
        "encode x.npy --dictionary link --out run/dictionary.h5",
        "encode x.npy --dictionary run --label-file labels.csv --out labels.csv",
    ],
)
def test_no_input_is_replaced(capsys, line):
    assert command("run s.toml --out run") == 0
    Path("link").symlink_to("run")
    Path("alias.h5").symlink_to("run/dictionary.h5")
    Path("labels.csv").write_text("label\n" + "a\nb\n" * 300)
    assert_refused(f"{line} --overwrite", capsys, "is an input")


def test_a_file_is_an_input_once_anything_has_read_it():
    Path("a").write_text("mine")
    Path("b").symlink_to("a")
    with input_files.protected():
        write_text(Path("own"), Path("b").read_text())
        write_text(Path("own"), Path("own").read_text() * 2)
        for harm in (lambda: write_text(Path("a"), ""), lambda: discard([Path("own"), Path("b")])):
            with pytest.raises(InputError, match="is an input"):
                harm()
    assert (Path("b").read_text(), Path("own").read_text()) == ("mine", "minemine")
    write_text(Path("a"), "the job is over")


def test_a_stored_config_can_run_again_in_its_own_folder():
    assert command("run s.toml --out run") == 0
    stamp = Path("run/config.toml").stat().st_mtime_ns
    for flag in ("--overwrite", "--resume"):
        assert command(f"run run/config.toml --out run {flag}") == 0
    assert Path("run/config.toml").stat().st_mtime_ns == stamp


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("name", ["history.csv", "summary.json", "details.h5", "nodes/node-7.h5"])
def test_a_users_file_with_the_name_of_a_result_is_never_replaced(capsys, name, has_run):
    assert not has_run or command("run r.toml --out run") == 0
    Path("run/nodes").mkdir(parents=True, exist_ok=True)
    shutil.copy("shards/node-0.h5", Path("run", name))
    assert_refused("run r.toml --out run --overwrite", capsys, name)


def test_overwriting_leaves_what_is_not_a_result():
    assert command("run s.toml --set network.nodes=5 --out run") == 0
    mine = [Path("run", name) for name in ("notes.txt", "report.html", "nodes/best.h5", "checkpoints/a.h5")]
    for path in mine:
        path.write_text("mine")
    write_text(Path("run/.replacement/nodes/node-9.h5"), "from a killed run")
    assert command("run s.toml --out run --overwrite") == 0
    assert all(path.read_text() == "mine" for path in mine)
    assert len(list(Path("run").glob("*/node-*.h5"))) == 3 + 3
    assert not list(Path("run").glob(".*"))


@pytest.mark.parametrize("seed", [0, 1], ids=["the earlier run", "its replacement"])
def test_a_stopped_overwrite_keeps_the_earlier_run_and_either_can_be_resumed(seed):
    assert main(["run", *arguments("run", STOPPING, "iterations=8")]) == 0
    before = visible("run")
    Path("stop").touch()
    assert main(["run", *arguments("run", STOPPING, "seed=1"), "--overwrite"]) == 75
    assert visible("run") == before
    assert main(["run", *arguments("run", STOPPING, f"seed={seed}"), "--resume"]) == 0  # else it stops again
    assert has_unbroken_bits(Path("run"), f"seed={seed}")
    assert main(["run", *arguments("run", STOPPING, f"seed={seed}", "iterations=14"), "--resume"]) == 0
    assert not list(Path("run").glob(".*"))


@pytest.mark.parametrize("moves", [0, 4])
def test_a_death_while_replacing_is_made_good_by_the_next_start(monkeypatch, moves):
    def move_a_few(source, target):
        if len(moved) == moves:
            raise SystemExit
        moved.append(source.replace(target))

    assert command("run s.toml --out run") == 0
    moved = []
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(shutil, "move", move_a_few)
        command("run s.toml --set network.nodes=4 --out run --overwrite")
    assert not Path("run/summary.json").exists()
    assert command("run s.toml --out run") == 2
    assert summary(Path("run"))["nodes"] == len(list(Path("run/nodes").iterdir())) == 4


def test_a_study_is_replaced_only_by_a_complete_one(monkeypatch):
    assert command("study study.toml --out out --jobs 1") == 0
    before = visible("out")
    assert (
        command("study study.toml --out out --jobs 1 --set model.atoms=1 --set data.sparsity=1 --overwrite")
        == 2
    )
    assert visible("out") == before
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Replacement, "complete", lambda *_: sys.exit())
        command("study study.toml --out out --jobs 1 --set study.seeds=1 --overwrite")
    assert visible("out") == before
    assert command("study study.toml --out out --jobs 1 --set study.seeds=1") == 0
    assert len(list(Path("out/trials").iterdir())) == 1
    assert len(Path("out/trials.csv").read_text().splitlines()) == 2


def test_a_study_keeps_an_edge_list_with_the_name_of_a_table(capsys):
    Path("out").mkdir()
    Path("out/curves.csv").write_text("0,1\n1,2\n")
    edges = "--set network.topology=edges --set network.path=out/curves.csv"
    assert_refused(f"study study.toml --out out {edges} --overwrite", capsys, "is an input")


def test_the_next_writer_removes_what_a_killed_one_left_but_not_what_a_living_one_has(ddl):
    code = """
import pathlib, time
from ddl_mpi.storage.atomic import atomic_path
with atomic_path(pathlib.Path("out/codes.npz")) as temporary:
    temporary.touch(), print(temporary, flush=True), time.sleep(200)
"""
    killed, living = (ddl.start(program=("-c", code)) for _ in range(2))
    left, held = (Path(process.stdout.readline().strip()) for process in (killed, living))
    killed.kill(), killed.wait()
    assert left.exists()
    write_text(Path("out/other.txt"), "")
    assert not left.exists() and held.exists()


class InterruptedWhileFreed:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)


@pytest.fixture
def terminal():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("seconds", [0, 100])
def test_ctrl_c_in_a_finaliser_is_not_lost(terminal, seconds):
    slept = False
    with pytest.raises(KeyboardInterrupt), interrupts.never_lost():
        InterruptedWhileFreed()
        time.sleep(seconds)
        slept = True
    assert not (slept and seconds)
    with interrupts.never_lost():
        time.sleep(0.3)


def test_ctrl_c_waits_for_files_to_be_put_in_place(terminal):
    with pytest.raises(KeyboardInterrupt), interrupts.postponed():
        os.kill(os.getpid(), signal.SIGINT)
        Path("done").touch()
    assert Path("done").exists()


def test_a_python_call_keeps_its_inputs_too():
    assert command("run s.toml --out run") == 0
    before, model = contents(Path("run")), DistributedKSVD(6, n_nonzero_coefs=1, max_iter=2)
    with pytest.raises(InputError, match="is an input"):
        model.fit(["run/history.csv"], out="run", overwrite=True)
    with pytest.raises(InputError, match="is an input"):
        model.set_params(settings={"model.start": "run"}).fit("shards", out="run", overwrite=True)
    assert contents(Path("run")) == before


def test_the_target_of_a_link_inside_an_hdf5_file_is_an_input(capsys):
    assert command("run s.toml --out run") == 0
    with h5py.File("linked.h5", "w") as file:
        file["Y"] = h5py.ExternalLink("shards/node-0.h5", "Y")
    assert_refused(
        "encode linked.h5 --dictionary run --out shards/node-0.h5 --overwrite", capsys, "is an input"
    )
