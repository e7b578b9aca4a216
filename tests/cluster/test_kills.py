"""Real signals to real ranks. The tests without `ulfm` in their name hold for every MPI library."""

import random
import re
import signal
from importlib.metadata import distributions

import pytest

from benchmarks import resilience
from ddl_mpi.cli.main import main
from tests.cluster.runs import DYING, IMPORTABLE, WAITING, arguments, has_unbroken_bits, summary
from tests.program import PATH, ROOT, wait_for

pytestmark = pytest.mark.system

ULFM = {"ranks": 4, "launcher_options": ("--with-ft", "ulfm")}


def test_the_workstation_script_stops_on_a_signal_and_resumes_on_other_ranks(ddl, tmp_path):
    script, words = ROOT / "launch" / "workstation.sh", arguments(tmp_path / "run", WAITING)
    job = ddl.start_command(script, 2, *words, env=IMPORTABLE, cwd=tmp_path)
    wait_for((tmp_path / "waiting").exists, job)
    job.send_signal(signal.SIGUSR1)
    assert ddl.finish(job, status=75).stderr.count("continue with --resume") == 1
    ddl.command(script, 3, *words, "--resume", env=IMPORTABLE, cwd=tmp_path)
    assert has_unbroken_bits(tmp_path / "run")


@pytest.mark.parametrize(("ranks", "in_write"), [(None, True), (2, True), (3, False)])
def test_a_job_killed_at_a_random_moment_resumes_to_the_same_bits(ddl, tmp_path, ranks, in_write):
    _, is_same = resilience.kill_and_resume(ddl, tmp_path / "run", random.Random(ranks or 1), ranks, in_write)
    assert is_same


def test_a_dead_rank_ends_the_job_which_can_be_resumed(ddl, tmp_path):
    words = ["run", *arguments(tmp_path, DYING, "checkpoint.seconds=0")]
    assert ddl(*words, ranks=3, env=IMPORTABLE | {"VICTIMS": "1"}, status=None).returncode
    assert not (tmp_path / "summary.json").exists()
    assert main([*words, "--resume"]) == 0
    assert has_unbroken_bits(tmp_path)


@pytest.mark.parametrize("victims", [[2], [0, 1]])
def test_under_ulfm_the_survivors_finish_and_name_the_lost(ddl, tmp_path, victims):
    env = IMPORTABLE | {"VICTIMS": " ".join(map(str, victims))}
    done = ddl("run", *arguments(tmp_path, DYING), "--overwrite", env=env, **ULFM)
    assert "Lost with their rank" in done.stdout
    assert summary(tmp_path)["lost_nodes"] == victims
    assert summary(tmp_path)["converged"]
    assert len(list(tmp_path.glob("nodes/*"))) == 4 - len(victims)

    # The lost nodes come back as late joiners.
    assert main(["run", *arguments(tmp_path, DYING, "iterations=40"), "--resume"]) == 0
    assert summary(tmp_path)["lost_nodes"] == []


def test_under_ulfm_a_death_that_splits_the_network_is_a_failure(ddl, tmp_path):
    words = arguments(tmp_path, DYING, "network.topology=star")
    assert "NO CONSENSUS" in ddl("run", *words, env=IMPORTABLE | {"VICTIMS": "0"}, status=1, **ULFM).stdout


def test_under_ulfm_bad_input_keeps_its_status(ddl, tmp_path):
    done = ddl("run", *arguments(tmp_path, "model.atomz=3"), status=2, **ULFM)
    assert done.stderr.count("model.atomz") == 1


def test_under_ulfm_a_death_before_mpi_has_started_does_not_hang(ddl):
    code = """
import os, ddl_mpi.runtime.launcher as module
module._SECONDS_FOR_ALL_TO_START = 3
os.kill(os.getpid(), 9) if module.launch().rank == 1 else module.join_world()
"""
    assert "a_rank_died_while_starting" in ddl(program=("-c", code), status=1, **ULFM).stderr


def test_the_time_limit_saves_a_checkpoint_under_an_mpirun_that_is_a_shell_script(ddl, tmp_path):
    for name, line in {"wrapped": 'mpirun "$@"\nexit $?', "scontrol": 'echo "$@" >asked'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    env = IMPORTABLE | {"LAUNCHER": "wrapped -n 2", "SLURM_JOB_ID": "7", "PATH": f"{tmp_path}:{PATH}"}
    job = ddl.start_command(ROOT / "launch/slurm-run.sh", *arguments("run", WAITING), env=env, cwd=tmp_path)
    wait_for((tmp_path / "waiting").exists, job)
    job.send_signal(signal.SIGUSR1)
    ddl.finish(job, status=75)
    assert any(tmp_path.glob("run/checkpoints/iteration-*"))
    assert (tmp_path / "asked").read_text() == "requeue 7\n"


@pytest.mark.parametrize(
    ("victim", "how"), [(0, "os.kill(os.getpid(), signal.SIGSTOP)"), (1, "time.sleep(999)")]
)
def test_a_silent_rank_is_named(ddl, victim, how):
    code = f"""
import os, signal, time
from ddl_mpi.runtime import launcher, silence
silence.SECONDS = 4
world = launcher.join_world()
world.wait_for_all()
if world.rank == {victim}:
    {how}
world.wait_for_all()
"""
    job = ddl.start(program=("-c", code), ranks=3)
    said = next(line for line in job.stderr if "still waiting" in line)
    assert re.findall(r"rank (\d)", said) == [str(victim)]


def test_values_past_2_gib_are_gathered(ddl):
    code = """
import numpy as np
from ddl_mpi.runtime.launcher import join_world
world = join_world()
mine = np.zeros(2**31 + 9 if world.rank else 1, np.uint8)
mine[-1] = 7
print(*((len(part), int(part[-1])) for part in world.gather(mine)), end="")
"""
    assert ddl(program=("-c", code), ranks=2).stdout == f"(1, 7) ({2**31 + 9}, 7)"


if any(distributions(name="mpich")):

    def test_a_launch_through_a_pmi_port_is_one_world(ddl, tmp_path):
        ddl("run", *arguments(tmp_path), ranks=2, launcher_options=["-pmi-port"])
        assert summary(tmp_path)["ranks"] == 2
